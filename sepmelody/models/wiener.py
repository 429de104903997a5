"""The posterior-weighted Wiener filter, and the multichannel Wiener filter."""

import torch
from torch import Tensor

from sepmelody.dsp.blocks import allocate_tensor, split_frames
from sepmelody.dsp.stft import compute_power
from sepmelody.models.objective import iter_frame_blocks, sum_over_states
from sepmelody.models.parameters import Parameters, Posterior

_DIAGONAL_LOADING = 1e-3  # keeps the covariance of identical or silent channels invertible
_EIGENVALUE_GAP = 2e-5  # eigenvectors are not differentiable at repeated eigenvalues
_SPATIAL_WEIGHT = 0.3  # of the spatial log likelihood ratio, relative to the logit of the mask


def wiener_mask(parameters: Parameters, posterior: Posterior) -> Tensor:
    """Return the vocal mask ``sum gamma V^a / (V^a + D^a)`` (..., bins, frames).

    ``V = S + U`` is the vocal variance of a state, and ``a`` is ``wiener_exponent``.
    """
    exponent = parameters.structure.wiener_exponent

    def compute_ratio(vocals: Tensor, accompaniment: Tensor) -> Tensor:
        ratio = vocals / (vocals + accompaniment)
        if exponent == 1:
            return ratio
        ratio = ratio.clamp(1e-12, 1 - 1e-7)  # avoids infinite gradients and subnormal numbers
        return (exponent * (ratio / (1 - ratio)).log()).sigmoid()

    mask_blocks = []
    for block in iter_frame_blocks(parameters):
        voiced, unvoiced = (
            sum_over_states(gamma * compute_ratio(vocals, block.accompaniment))
            for gamma, vocals in zip(block.slice_posterior(posterior), block.vocals, strict=True)
        )
        mask_blocks.append((voiced + unvoiced).clamp_max(1))
    return torch.cat(mask_blocks, -2).mT


def wiener_filter(
    spectra: Tensor, parameters: Parameters, posterior: Posterior
) -> tuple[Tensor, Tensor]:
    """Split ``spectra`` (..., channels, bins, frames) into vocals and accompaniment."""
    vocals = spectra * wiener_mask(parameters, posterior).unsqueeze(-3)
    return vocals, spectra - vocals


def estimate_spatial_covariances(spectra: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``R_v`` and ``R_m`` (..., bins, channels, channels), with a trace near 1.

    Frames are weighted by ``mask ** 4`` for the vocals, and ``(1 - mask) ** 4`` otherwise.
    """
    *batch_shape, channel_count, bin_count, frame_count = spectra.shape
    totals = spectra.new_zeros(2, *batch_shape, channel_count, channel_count, bin_count)
    elements_per_frame = spectra.shape[:-1].numel() * channel_count
    for block in split_frames(frame_count, elements_per_frame, spectra.device):
        mixture, vocal_mask = spectra[..., block].mT, mask[..., None, None, :, block].mT
        products = torch.view_as_real(mixture.unsqueeze(-3) * mixture.conj().unsqueeze(-4))
        for index, source_mask in enumerate((vocal_mask, 1 - vocal_mask)):
            weights = source_mask.square().square().repeat_interleave(2, -1)
            sums = (products.flatten(-2) * weights).sum(-2)
            totals[index] += torch.view_as_complex(sums.unflatten(-1, (bin_count, 2)))
    covariances = totals.movedim(-1, -3)
    trace = covariances.diagonal(0, -2, -1).real.sum(-1)[..., None, None]
    loading = _DIAGONAL_LOADING * torch.eye(channel_count, device=spectra.device)
    vocals, accompaniment = covariances / (trace + 1e-20) + loading
    return vocals, accompaniment


def multichannel_wiener(
    spectra: Tensor, mask: Tensor, covariances: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Return the vocals in ``spectra`` (..., channels, bins, frames)::

        V = m R_v (m R_v + (1 - m) R_m)^-1 X

    ``m`` is ``mask``, with its logit shifted by the spatial log likelihood ratio. For identical
    channels the result is ``mask * spectra``. ``covariances`` defaults to
    :func:`estimate_spatial_covariances`. Diagonalizing both reduces the filter to scalar gains.
    """
    channel_count = spectra.shape[-3]
    covariances = covariances or estimate_spatial_covariances(spectra, mask)
    eigenvalues, *bases = _diagonalize_jointly(*(r.to(torch.complex128) for r in covariances))
    analysis, synthesis = (x.to(spectra.dtype).movedim(-3, -1).contiguous() for x in bases)
    eigenvalues = eigenvalues.to(mask.dtype).mT.contiguous().unsqueeze(-2)
    vocals = allocate_tensor(spectra.mT.shape, spectra.dtype, spectra.device).mT
    for block in split_frames(spectra.shape[-1], spectra.shape[:-1].numel(), spectra.device):
        components = _mix_channels(analysis, spectra[..., block].mT)
        power = compute_power(components) + 1e-20
        # The log ratio of two angular central Gaussian densities, which are scale-invariant.
        log_ratio = channel_count * (power.sum(-3) / (power / eigenvalues).sum(-3)).log()
        log_ratio = log_ratio - eigenvalues.log().sum(-3)
        block_mask = mask[..., block].mT
        variance = (block_mask * (_SPATIAL_WEIGHT * log_ratio).exp()).unsqueeze(-3) * eigenvalues
        gains = variance / (variance + (1 - block_mask).unsqueeze(-3))
        vocals[..., block] = _mix_channels(synthesis, components * gains).mT
    return vocals


def _diagonalize_jointly(vocals: Tensor, accompaniment: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``d``, ``A`` and ``A^-1`` such that ``A R_v A^H = diag(d)`` and ``A R_m A^H = I``."""
    cholesky = torch.linalg.cholesky_ex(accompaniment).L
    whitening = torch.linalg.inv_ex(cholesky).inverse
    scale = 1 + _EIGENVALUE_GAP * torch.arange(vocals.shape[-1], device=vocals.device)
    whitened = whitening @ vocals @ whitening.mH * (scale * scale[:, None])
    eigenvalues, eigenvectors = torch.linalg.eigh(whitened)
    return eigenvalues, eigenvectors.mH @ whitening, cholesky @ eigenvectors


def _mix_channels(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Apply (..., channels, channels, bins) to (..., channels, frames, bins), without ``bmm``."""
    result = matrices[..., :1, :] * vectors[..., :1, :, :]
    for column in range(1, vectors.shape[-3]):
        result.addcmul_(matrices[..., column, None, :], vectors[..., column, None, :, :])
    return result


def apply_stereo_wiener(spectra: Tensor, mask: Tensor) -> Tensor:
    """Return :func:`multichannel_wiener` of (..., 2, frames, bins), for a mask (..., frames, bins).

    The 2 x 2 matrices are inverted in closed form, so a GPU never synchronizes with the host. The
    covariances are constant with respect to ``mask``. A Hermitian matrix [[a, b], [b*, d]] is
    represented as (a, d, Re b, Im b).
    """
    (left_re, right_re), (left_im, right_im) = spectra.real.unbind(-3), spectra.imag.unbind(-3)
    outer = (
        left_re * left_re + left_im * left_im,
        right_re * right_re + right_im * right_im,
        left_re * right_re + left_im * right_im,
        left_im * right_re - left_re * right_im,
    )
    covariances, costs = [], []
    for source_mask in (mask.detach(), 1 - mask.detach()):
        weights = source_mask.square().square()
        a, d, b_re, b_im = ((entry * weights).sum(-2, keepdim=True) for entry in outer)
        trace = a + d + 1e-20
        a, d = a / trace + _DIAGONAL_LOADING, d / trace + _DIAGONAL_LOADING
        b_re, b_im = b_re / trace, b_im / trace
        quadratic = d * outer[0] + a * outer[1] - 2 * (b_re * outer[2] + b_im * outer[3])
        determinant = a * d - b_re * b_re - b_im * b_im
        costs.append(2 * (quadratic / determinant).clamp_min(1e-20).log() + determinant.log())
        covariances.append((a, d, b_re, b_im))
    weighted_mask = mask * (_SPATIAL_WEIGHT * (costs[1] - costs[0])).exp()
    mask = weighted_mask / (weighted_mask + 1 - mask + 1e-12)
    vocals = [mask * entry for entry in covariances[0]]
    a, d, b_re, b_im = (v + (1 - mask) * m for v, m in zip(vocals, covariances[1], strict=True))
    solution = _apply_hermitian(d, a, -b_re, -b_im, left_re, left_im, right_re, right_im)
    output = torch.stack(_apply_hermitian(*vocals, *solution), -3)
    output = output / (a * d - b_re * b_re - b_im * b_im).unsqueeze(-3)
    return torch.complex(output[..., 0::2, :, :], output[..., 1::2, :, :])


def _apply_hermitian(*entries: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Multiply (a, d, Re b, Im b) by (Re left, Im left, Re right, Im right)."""
    a, d, b_re, b_im, left_re, left_im, right_re, right_im = entries
    return (
        a * left_re + b_re * right_re - b_im * right_im,
        a * left_im + b_re * right_im + b_im * right_re,
        d * right_re + b_re * left_re + b_im * left_im,
        d * right_im + b_re * left_im - b_im * left_re,
    )
