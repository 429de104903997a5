"""The beta-divergence, its multiplicative updates, and non-negative matrix factorization.

Beta 0 is Itakura-Saito, 1 is Kullback-Leibler, and 2 is half the squared error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sepmelody.dsp.blocks import split_frames
from sepmelody.errors import SettingsError

EPSILON = 1e-20

type GradientParts = tuple[Tensor, Tensor]
"""Non-negative ``(grad_neg, grad_pos)``, where the gradient is ``grad_pos - grad_neg``."""


def beta_divergence(power: Tensor, variance: Tensor, beta: float = 0.0) -> Tensor:
    """Return the elementwise ``d(power | variance)``. Both arguments must be positive."""
    if beta == 0:
        ratio = power / variance
        return ratio.sub(ratio.log()).sub_(1)
    if beta == 1:
        return torch.addcmul(variance - power, power, (power / variance).log_())
    variance_terms = variance ** (beta - 1) * ((beta - 1) * variance - beta * power)
    return (power**beta + variance_terms) / (beta * (beta - 1))


def split_divergence_gradient(power: Tensor, variance: Tensor, beta: float) -> GradientParts:
    """Return ``P T^(beta - 2)`` and ``T^(beta - 1)``, for ``P = power`` and ``T = variance``.

    For beta 1 the second is constant, and its last axis has size 1.
    """
    if beta == 1:
        return power / variance, torch.ones_like(variance[..., :1])
    grad_pos = variance.reciprocal() if beta == 0 else variance ** (beta - 1)
    product = power * grad_pos
    return product.mul_(grad_pos) if beta == 0 else product.div_(variance), grad_pos


def get_monotonic_exponent(beta: float, has_penalties: bool = False) -> float:
    """Return the majorization-minimization exponent (Févotte and Idier, 2011).

    The built-in penalties are majorized by ``a theta + b / theta``, which can reduce it.
    """
    if has_penalties:
        return 1 / (max(beta, 1) + max(1 - beta, 1))
    return 1 / max(2 - beta, 1, beta - 1)


def apply_update(factor: Tensor, grad_neg: Tensor, grad_pos: Tensor, exponent: float) -> Tensor:
    """Return ``factor * (grad_neg / grad_pos) ** exponent``, where 0 / 0 is 1."""
    ratio = (grad_neg + EPSILON) / (grad_pos + EPSILON)
    return (factor * ratio**exponent).clamp_min_(1e-12)  # subnormal products are slow on CPUs


class Factors(NamedTuple):
    """The factors of an NMF."""

    dictionary: Tensor  # W (..., bins, rank)
    activations: Tensor  # H (..., rank, frames)

    @property
    def variance(self) -> Tensor:
        """``W H`` (..., bins, frames)."""
        return (self.activations.mT @ self.dictionary.mT).mT


def nmf_step(
    power: Tensor,
    factors: Factors,
    *,
    beta: float = 0.0,
    exponent: float | None = None,
    weights: Tensor | None = None,
    bin_weights: Tensor | None = None,
) -> Factors:
    """Update ``H``, then ``W``, for a positive ``power`` (..., bins, frames).

    With ``V = W H``, and for beta 0::

        H <- H * ((W^T (P / V^2)) / (W^T (1 / V))) ^ exponent
        W <- W * (((P / V^2) H^T) / ((1 / V) H^T)) ^ exponent

    The default ``exponent`` never increases the divergence; 1 usually converges twice as fast.
    ``weights`` (..., frames) scale each frame in the update of ``W``, and are 0 for padding.
    ``bin_weights`` (..., bins, frames) scale each bin in both updates, and are 0 for missing data.
    """
    exponent = get_monotonic_exponent(beta) if exponent is None else exponent
    atoms = factors.dictionary.mT.contiguous()
    total_neg, total_pos = torch.zeros_like(atoms), torch.zeros_like(atoms)
    activation_blocks = []

    def split_gradient(block: slice, activations: Tensor) -> list[Tensor]:
        target = power[..., block].mT
        parts = split_divergence_gradient(target, activations @ atoms, beta)
        if bin_weights is None:
            return [part.expand_as(target) for part in parts]
        return [part * bin_weights[..., block].mT for part in parts]

    # Frames are independent given W, so both updates share one pass over each cached block.
    for block in split_frames(power.shape[-1], power.shape[:-1].numel(), power.device):
        activations = factors.activations[..., block].mT
        grad_neg, grad_pos = (x @ factors.dictionary for x in split_gradient(block, activations))
        activations = apply_update(activations, grad_neg, grad_pos, exponent)
        grad_neg, grad_pos = split_gradient(block, activations)
        weighted = activations.mT if weights is None else activations.mT * weights[..., None, block]
        total_neg += weighted @ grad_neg
        total_pos += weighted @ grad_pos
        activation_blocks.append(activations)
    atoms = apply_update(atoms, total_neg, total_pos, exponent)
    return Factors(atoms.mT, torch.cat(activation_blocks, -2).mT)


def nmf(
    power: Tensor,
    rank: int,
    *,
    iterations: int = 50,
    beta: float = 0.0,
    exponent: float | None = None,
    weights: Tensor | None = None,
    bin_weights: Tensor | None = None,
    seed: int = 0,
) -> Factors:
    """Factorize a non-negative ``power`` (..., bins, frames) of any scale with :func:`nmf_step`.

    >>> dictionary, activations = nmf(torch.rand(65, 200), rank=4)
    """
    if rank < 1:
        raise SettingsError(f"rank is {rank}. Use 1 or more.")
    weights = torch.ones_like(power[..., 0, :]) if weights is None else weights.to(power.dtype)
    scale = (power.mean(-2) * weights).sum(-1) / weights.sum(-1).clamp_min(1e-6)
    scale = torch.where(scale > 0, scale, 1.0)[..., None, None]
    imputed = target = (power / scale).mT.contiguous().mT.clamp_min(1e-9)
    if bin_weights is not None:  # for initialization, replace missing bins by their row's mean
        sums = [x @ weights[..., None] + EPSILON for x in (target * bin_weights, bin_weights)]
        imputed = torch.lerp(sums[0] / sums[1], target, bin_weights.clamp_max(1))
    factors = _initialize_factors(imputed, rank, weights > 0, seed)
    del imputed
    for _ in range(iterations):
        factors = nmf_step(
            target, factors, beta=beta, exponent=exponent, weights=weights, bin_weights=bin_weights
        )
    return Factors(factors.dictionary, factors.activations * scale)


def _initialize_factors(power: Tensor, rank: int, valid: Tensor, seed: int) -> Factors:
    """Initialize the dictionary with evenly spaced ``valid`` (..., frames) frames, plus noise."""
    counts = valid.cumsum(-1)
    ordinals = (2 * torch.arange(rank, device=power.device) + 1) * counts[..., -1:] // (2 * rank)
    indices = torch.searchsorted(counts, ordinals + 1).clamp_max(power.shape[-1] - 1)
    mean = power @ (valid / counts[..., -1:].clamp_min(1)).to(power.dtype)[..., None]
    # Sampled once on the CPU, so the result is independent of the device and the batch.
    noise = torch.rand(power.shape[-2], rank, generator=torch.Generator().manual_seed(seed))
    dictionary = power.take_along_dim(indices[..., None, :], -1) + 0.2 * mean * noise.to(power)
    activations = (power.mean(-2, keepdim=True) / rank).expand(*power.shape[:-2], rank, -1)
    return Factors(dictionary / dictionary.mean(-2, keepdim=True), activations)
