"""Splitting a mixture into the model's low band and the high band, and merging the vocals.

The high band is never resampled: a mask of a few coarse bands filters it at the input sample rate.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.dsp.blocks import split_frames
from sepmelody.dsp.clips import Clips, interpolate_axis
from sepmelody.dsp.high_band import (
    HIGH_BAND_COUNT,
    MAX_HZ,
    build_interpolation_weights,
    compute_high_band_features,
    compute_high_band_spectra,
    get_high_band_hop,
)
from sepmelody.dsp.resample import resample_tensor
from sepmelody.dsp.stft import istft
from sepmelody.io.stream import BLOCK_SAMPLES
from sepmelody.models import multichannel_wiener
from sepmelody.settings import GridSettings
from sepmelody.types import Audio

_EXTRAPOLATION_RANGE = (0.7, 0.95)  # as fractions of the model's Nyquist frequency


class BandSplit(NamedTuple):
    """A mixture and its two bands, on the mixture's device."""

    mixture: Audio
    low_band: Tensor  # (channels, samples) at the model's sample rate
    spectra: Tensor | None = None  # (channels, frames, bins) at the input sample rate
    high_band: Tensor | None = None  # one row of `Clips.high_band`


def split_bands(mixture: Audio, grid: GridSettings, *, with_high_band: bool) -> BandSplit:
    """Resample ``mixture`` to the rate of ``grid``, and optionally analyze the band above it."""
    samples, rate = mixture.samples, mixture.sample_rate
    # Resampling a DC offset would cause a click at each end.
    samples = samples - samples[:, :BLOCK_SAMPLES].double().mean(-1, keepdim=True).to(samples.dtype)
    low_band = resample_tensor(samples, rate, grid.sample_rate)
    low_band = low_band if low_band.shape[-1] else samples.new_zeros(len(samples), 1)
    if not with_high_band or rate <= grid.sample_rate:
        return BandSplit(mixture, low_band)
    # Complete the last hop, or the inverse STFT would divide it by a window near 0.
    samples = pad(samples, (0, -samples.shape[-1] % get_high_band_hop(rate)))
    spectra = compute_high_band_spectra(samples, rate)
    slices = split_frames(spectra.shape[1], spectra[:, 0].numel(), spectra.device)
    features = torch.cat([compute_high_band_features(spectra[None, :, s], rate)[0] for s in slices])
    frame_indices = torch.arange(low_band.shape[-1] // grid.hop + 1, dtype=torch.float64)
    positions = frame_indices * _get_frame_rate_ratio(rate, grid)
    return BandSplit(
        mixture, low_band, spectra, interpolate_axis(features.flatten(1).T, positions, -1)
    )


def extrapolate_high_band_mask(clips: Clips, mask: Tensor) -> Tensor:
    """Return (batch, HIGH_BAND_COUNT, frames): the power-weighted mean of the top of ``mask``."""
    bins = slice(*(int(edge * mask.shape[-2]) for edge in _EXTRAPOLATION_RANGE))
    power = clips.power[:, bins]
    mean = (mask[:, bins] * power).sum(-2, keepdim=True) / power.sum(-2, keepdim=True)
    return mean.expand(-1, HIGH_BAND_COUNT, -1)


def merge_bands(
    bands: BandSplit,
    low_band_vocals: Tensor,
    high_band_mask: Tensor,
    grid: GridSettings,
    *,
    spatial: bool,
) -> Audio:
    """Return the upsampled low band plus the high band under a mask (HIGH_BAND_COUNT, frames).

    ``spatial`` selects the multichannel Wiener filter. ``bands.spectra`` may be overwritten.
    """
    (channel_count, sample_count), rate = bands.mixture.samples.shape, bands.mixture.sample_rate
    if (spectra := bands.spectra) is None:
        vocals = low_band_vocals.new_zeros(channel_count, sample_count)
    else:
        frame_indices = torch.arange(spectra.shape[1], dtype=torch.float64)
        mask = interpolate_axis(
            high_band_mask, frame_indices / _get_frame_rate_ratio(rate, grid), -1
        )
        spatial = spatial and channel_count > 1
        spectra = _filter_high_band(spectra, mask.T, rate, grid.sample_rate, spatial)
        vocals = istft(spectra.mT, get_high_band_hop(rate), sample_count)
    upsampled = resample_tensor(low_band_vocals, grid.sample_rate, rate)[:, :sample_count]
    vocals[:, : upsampled.shape[-1]] += upsampled  # rounding can drop the last sample
    return Audio(vocals, rate)


def _filter_high_band(
    spectra: Tensor, mask: Tensor, input_rate: int, model_rate: int, spatial: bool
) -> Tensor:
    """Apply ``mask`` (frames, bands) to (channels, frames, bins), and zero the low band.

    The result overwrites ``spectra``, unless a gradient is required.
    """
    weights = build_interpolation_weights(input_rate).T.to(mask)
    gain = _compute_crossover_gain(input_rate, model_rate, spectra.real.dtype).to(mask)
    start = int((gain > 0).byte().argmax())
    max_spatial_bin = round(MAX_HZ * 2 * get_high_band_hop(input_rate) / input_rate)
    stop = max(start, max_spatial_bin) if spatial else start
    output = torch.empty_like(spectra) if spectra.requires_grad or mask.requires_grad else spectra
    output[..., :start] = 0
    if stop > start:
        bins = slice(start, stop)
        vocals = multichannel_wiener(spectra[..., bins].mT, (mask @ weights[:, bins]).clamp(0, 1).T)
        output[..., bins] = vocals.mT.mul_(gain[bins])
    for frames in split_frames(len(mask), spectra[:, 0].numel(), spectra.device):
        gains = mask[frames] @ (weights * gain)[:, stop:]
        output[:, frames, stop:] = spectra[:, frames, stop:] * gains
    return output


def _get_frame_rate_ratio(input_rate: int, grid: GridSettings) -> float:
    """Return the number of high-band frames per model frame."""
    return grid.hop / grid.sample_rate * input_rate / get_high_band_hop(input_rate)


@lru_cache(maxsize=8)
def _compute_crossover_gain(input_rate: int, model_rate: int, dtype: torch.dtype) -> Tensor:
    """Return 1 - |H| for each bin, where H is the response of downsampling and upsampling."""
    window_length = 2 * get_high_band_hop(input_rate)
    impulse = torch.zeros(1, 4 * window_length, dtype=dtype)
    impulse[0, 2 * window_length] = 1
    downsampled = resample_tensor(impulse, input_rate, model_rate)
    response = resample_tensor(downsampled, model_rate, input_rate)[0]
    gain = 1 - torch.fft.rfft(response, 4 * window_length)[::4].abs()
    return gain * (gain > 1e-3)
