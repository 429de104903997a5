"""The training targets, and the losses of the prior and of the refiners."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, interpolate, max_pool1d, pad

from sepmelody.dsp import high_band
from sepmelody.dsp.stft import compute_power, istft, stft
from sepmelody.models.wiener import apply_stereo_wiener
from sepmelody.prior import features
from sepmelody.prior.cascade import RefinerCascade
from sepmelody.prior.features import HOP, WINDOW
from sepmelody.prior.interface import encode_pitch
from sepmelody.prior.network import Prediction
from sepmelody.prior.refiner import REFINER_BIN_COUNT
from sepmelody.training.augmentation.renderer import MixtureBatch, compute_resampler_response
from sepmelody.training.recordings import SAMPLE_RATE

type Loss = Callable[[Prediction, Targets], Tensor]

_ERROR_FLOOR = 0.005  # relative to the mixture's energy; bounds the gradient of easy clips
_NOISE_GRID_SHAPES = ((6, 4), (24, 40))  # knots along time and frequency
_BAND_EDGES_HZ = (4_000, 8_000)
_VOCAL_MARGIN_FRAMES = 15


class MaskTarget(NamedTuple):
    """The terms of ``|mask X - V|^2``, summed over the channels: each (batch, frames, bands)."""

    mixture_power: Tensor  # |X|^2
    cross_power: Tensor  # Re(X V*)
    vocal_power: Tensor  # |V|^2

    @classmethod
    def from_spectra(cls, mixture: Tensor, vocals: Tensor, pool: Callable[..., Tensor]) -> Self:
        """Take complex (batch, channels, frames, bins). ``pool`` sums the bins of each band."""
        cross = (mixture.real * vocals.real).addcmul_(mixture.imag, vocals.imag)
        terms = compute_power(mixture), cross, compute_power(vocals)
        return cls(*(pool(term.sum(1)) for term in terms))

    @classmethod
    def from_signals(cls, mixture: Tensor, vocals: Tensor) -> Self:
        """Return the terms in the prior's bands, for (batch, channels, samples) at its rate."""
        bands = torch.arange(features.BANDS, device=mixture.device)
        widths = torch.where(bands < features.FINE_BINS, 1, features.POOLED)
        spectra = stft(mixture, WINDOW, HOP).mT, stft(vocals, WINDOW, HOP).mT
        return cls.from_spectra(*spectra, lambda term: features.bins_to_bands(term) * widths)

    def compute_error(self, mask: Tensor) -> Tensor:
        """Return each clip's squared error (batch,)."""
        cross_term = (mask * self.mixture_power - 2 * self.cross_power) * mask
        return (cross_term + self.vocal_power).sum((1, 2))


class Targets(NamedTuple):
    """The references for a batch of mixtures."""

    f0_hz: Tensor  # (batch, frames) of the lead: 0 if unvoiced, NaN if unknown
    mask: MaskTarget
    treble: MaskTarget  # the high band
    mixture: Tensor  # (batch, 2, samples), at the prior's sample rate
    voice: Tensor  # the vocals, likewise

    @classmethod
    def from_batch(cls, batch: MixtureBatch) -> Self:
        weights = high_band.build_analysis_weights(SAMPLE_RATE, batch.mixture.device)
        mixture = high_band.compute_high_band_spectra(batch.wideband_mixture, SAMPLE_RATE)
        vocals = high_band.compute_high_band_spectra(batch.wideband_vocals, SAMPLE_RATE)
        high_target = MaskTarget.from_spectra(mixture, vocals, lambda term: term @ weights)
        low_target = MaskTarget.from_signals(batch.mixture, batch.vocals)
        return cls(batch.f0_hz, low_target, high_target, batch.mixture, batch.vocals)


def pitch_loss(logits: Tensor, f0_hz: Tensor) -> Tensor:
    """Return the cross-entropy with a Gaussian at ``f0_hz``, or with the unvoiced class."""
    target = encode_pitch(f0_hz, features.build_pitch_grid(logits.shape[-1] - 1, logits.device))
    return -(target * logits.log_softmax(-1)).sum(-1).mean()


def mask_loss(logits: Tensor, target: MaskTarget) -> Tensor:
    """Return log10 of the relative error, plus a mask MSE weighted by the compressed power."""
    mask, weights = logits.sigmoid(), target.mixture_power**0.3
    relative_error = target.compute_error(mask) / target.mixture_power.sum((1, 2))
    ideal_mask = (target.cross_power / (target.mixture_power + 1e-12)).clamp(0, 1)
    mask_error = (weights * (mask - ideal_mask).square()).sum((1, 2)) / weights.sum((1, 2))
    return ((relative_error + _ERROR_FLOOR).log10() + 2 * mask_error).mean()


def prior_loss(prediction: Prediction, targets: Targets) -> Tensor:
    """Return the default loss, on the final, coarse and high-band masks and on the pitch."""
    assert prediction.mask is not None and prediction.treble is not None
    # A high band that is 50 dB below the low band has little weight.
    floor = 1e-5 * targets.mask.mixture_power.sum((1, 2))
    high_error = targets.treble.compute_error(prediction.treble.sigmoid()) + floor
    high_error = high_error / (targets.treble.mixture_power.sum((1, 2)) + floor)
    return (
        0.75 * compute_waveform_loss(prediction.mask, targets.mixture, targets.voice)
        + 0.25 * mask_loss(prediction.mask, targets.mask)
        + 0.15 * mask_loss(prediction.rough_mask, targets.mask)
        + 0.2 * (high_error + 0.01).log10().mean()
        + 0.3 * pitch_loss(prediction.pitch, targets.f0_hz)
    )


def compute_waveform_loss(logits: Tensor, mixture: Tensor, vocals: Tensor) -> Tensor:
    """Return the error loss of a mask after the stereo filter and the inverse STFT."""
    return compute_error_loss(filter_vocals(logits.sigmoid(), mixture) - vocals, mixture)


def filter_vocals(mask: Tensor, mixture: Tensor) -> Tensor:
    """Apply the stereo filter for ``mask`` (batch, frames, BANDS) to (batch, 2, samples)."""
    filtered = apply_stereo_wiener(stft(mixture, WINDOW, HOP).mT, features.bands_to_bins(mask))
    return istft(filtered.mT, HOP, mixture.shape[-1])


def compute_error_loss(error: Tensor, mixture: Tensor) -> Tensor:
    """Return ``0.75 log10(|error|_2^2 / |mixture|_2^2 + 0.003) + 1.2 |error|_1 / |mixture|_1``."""
    squared = error.square().sum((1, 2)) / (mixture.square().sum((1, 2)) + 1e-6)
    absolute = error.abs().sum((1, 2)) / (mixture.abs().sum((1, 2)) + 1e-6)
    return (0.75 * (squared + 0.003).log10() + 1.2 * absolute).mean()


def compute_refiner_loss(
    refiner: nn.Module,
    cascade: RefinerCascade | None,
    prediction: Prediction,
    targets: Targets,
    batch: MixtureBatch,
) -> Tensor:
    """Return the sum of the changes that the refiners make to the error loss.

    Each refiner takes the detached output of the previous one, so no gradient reaches the prior.
    """
    assert prediction.mask is not None
    with torch.no_grad():
        logits = _perturb_logits(prediction.mask, batch) if refiner.training else prediction.mask
        is_vocal = _detect_vocal_frames(prediction.mask, prediction.pitch, targets.mask)
        unrefined = filter_vocals(logits.sigmoid() * is_vocal, batch.mixture)
    estimates = [unrefined, *_iter_refinements(refiner, cascade, batch.mixture, unrefined)]
    losses = [compute_error_loss(estimate - batch.vocals, batch.mixture) for estimate in estimates]
    loss = torch.stack(losses[1:]).sum() - torch.stack(losses[:-1]).sum().detach()
    if cascade is None:
        return loss
    assert prediction.treble is not None
    with torch.no_grad():
        high_mask = prediction.treble.sigmoid() * is_vocal
        merged = _merge_bands(estimates[-1], high_mask, batch.wideband_mixture)
    refined = cascade.high_band(batch.wideband_mixture, merged, SAMPLE_RATE)
    mixture_energies = _compute_band_energies(batch.wideband_mixture)
    loss = loss + _compute_high_band_loss(refined - batch.wideband_vocals, mixture_energies)
    return loss - _compute_high_band_loss(merged - batch.wideband_vocals, mixture_energies)


def _iter_refinements(
    refiner: nn.Module, cascade: RefinerCascade | None, mixture: Tensor, vocals: Tensor
) -> Iterator[Tensor]:
    """Yield the vocals (batch, 2, samples) after each refiner that runs at the prior's rate."""
    spectra = (stft(x, WINDOW, HOP).mT[..., :REFINER_BIN_COUNT] for x in (mixture, vocals))
    correction = pad(refiner(*spectra), (0, WINDOW // 2 + 1 - REFINER_BIN_COUNT)).mT
    yield (vocals := vocals + istft(correction, HOP, vocals.shape[-1]))
    for stage in () if cascade is None else cascade.low_band:
        yield (vocals := stage(mixture, vocals.detach()))


def _merge_bands(vocals: Tensor, high_mask: Tensor, wideband_mixture: Tensor) -> Tensor:
    """Return 32 kHz vocals from 16 kHz ones and ``high_mask`` (batch, frames, bands)."""
    # Without one more frame, the inverse STFT would divide the last samples by a window near 0.
    spectra = high_band.compute_high_band_spectra(pad(wideband_mixture, (0, 1)), SAMPLE_RATE)
    weights = high_band.build_interpolation_weights(SAMPLE_RATE, vocals.device)
    mask = (torch.cat([high_mask, high_mask[:, -1:]], 1) @ weights.T).float().clamp(0, 1)
    hop_length = high_band.get_high_band_hop(SAMPLE_RATE)
    high = istft(apply_stereo_wiener(spectra, mask).mT, hop_length, wideband_mixture.shape[-1])
    high, low = (torch.fft.rfft(pad(signal, (0, 1))) for signal in (high, vocals))
    frequencies_hz = torch.linspace(0, SAMPLE_RATE / 2, high.shape[-1], device=vocals.device)
    low = pad(2 * low, (0, high.shape[-1] - low.shape[-1]))
    return torch.fft.irfft(low + high * (1 - compute_resampler_response(frequencies_hz)))[..., :-1]


def _perturb_logits(logits: Tensor, batch: MixtureBatch) -> Tensor:
    """Add smooth noise to half of the masks, since the prior's error is larger on unseen songs."""
    # The noise is a hash of the batch, so that a resumed run repeats it with no generator state.
    noise = (1e4 * batch.wideband_mixture[:, 0, 1000:3000]).sin()
    strength = (1.2 * noise[:, -1:, None]).clamp_min(0)
    for frame_count, band_count in _NOISE_GRID_SHAPES:
        knots = noise[:, None, : frame_count * band_count].unflatten(-1, (frame_count, band_count))
        logits = logits + strength * interpolate(knots, logits.shape[1:], mode="bilinear")[:, 0]
    return logits


def _detect_vocal_frames(mask_logits: Tensor, pitch_logits: Tensor, target: MaskTarget) -> Tensor:
    """Return (batch, frames, 1): 1 in the frames that the default segmenter would keep."""
    power = target.mixture_power
    vocal_ratio = (mask_logits.sigmoid().square() * power).sum(-1) / (power.sum(-1) + 1e-12)
    activity = torch.maximum(1 - pitch_logits.softmax(-1)[..., -1], 2 * vocal_ratio)
    is_vocal = (avg_pool1d(activity, 5, 1, 2) > 0.3).float()
    return max_pool1d(is_vocal, 2 * _VOCAL_MARGIN_FRAMES + 1, 1, _VOCAL_MARGIN_FRAMES)[..., None]


def _compute_band_energies(signal: Tensor) -> Tensor:
    """Return the energies (batch, 3) of a 32 kHz signal, split at ``_BAND_EDGES_HZ``."""
    power = compute_power(torch.fft.rfft(pad(signal, (0, 1)))).sum(1)
    edges = [round(edge_hz / SAMPLE_RATE * signal.shape[-1]) for edge_hz in _BAND_EDGES_HZ]
    return torch.stack([band.sum(-1) for band in power.tensor_split(edges, -1)], -1)


def _compute_high_band_loss(error: Tensor, mixture_energies: Tensor) -> Tensor:
    """Return log10 of the relative error above 4 kHz, with a floor 50 dB below the mixture."""
    floor = 1e-5 * mixture_energies.sum(-1, keepdim=True)
    relative_error = (_compute_band_energies(error) + floor) / (mixture_energies + floor)
    return (relative_error[:, 1:] + _ERROR_FLOOR).log10().mean()
