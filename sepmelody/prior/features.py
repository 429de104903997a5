"""The input features of the prior network, and its fixed frequency and pitch grids."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from sepmelody.dsp.autograd import safe_power
from sepmelody.dsp.high_band import compute_channel_powers
from sepmelody.dsp.stft import compute_power, stft

SAMPLE_RATE = 16_000
WINDOW = 1024
HOP = 320

LOWEST_MIDI = 34.0
STEPS_PER_SEMITONE = 3
PITCHES = 192  # 58 to 2,305 Hz

FINE_BINS = 256  # bins below 4 kHz keep their full resolution
POOLED = 4  # bins per band above that
BANDS = FINE_BINS + (WINDOW // 2 - FINE_BINS) // POOLED
SPECTRUM_FEATURES = 6
STEREO_FEATURES = 2
HIGH_BAND_FEATURES = 4

_LEVEL_FRAMES = 101
_POWER_FLOOR = 1e-6


class Features(NamedTuple):
    """The network's input, which is invariant to gain. ``treble`` is the high band."""

    spectrum: Tensor  # (batch, frames, BANDS, SPECTRUM_FEATURES), up to 8 kHz
    stereo: Tensor  # (batch, frames, BANDS, STEREO_FEATURES); 0 for mono
    treble: Tensor  # (batch, frames, HIGH_BAND_COUNT, HIGH_BAND_FEATURES), from 7 to 16 kHz


def build_pitch_grid(pitch_count: int = PITCHES, device: torch.device | str = "cpu") -> Tensor:
    """Return the network's output pitches as MIDI numbers."""
    return LOWEST_MIDI + torch.arange(pitch_count, device=device) / STEPS_PER_SEMITONE


def bins_to_bands(bins: Tensor) -> Tensor:
    """Average (..., 513) bins into (..., BANDS)."""
    pooled = bins[..., FINE_BINS:-1].unflatten(-1, (-1, POOLED)).mean(-1)
    return torch.cat([bins[..., :FINE_BINS], pooled], -1)


def bands_to_bins(bands: Tensor) -> Tensor:
    """Expand (..., BANDS) to (..., 513) bins, by repeating each band's value."""
    pooled = bands[..., FINE_BINS:, None].expand(*bands.shape[:-1], -1, POOLED).flatten(-2)
    return torch.cat([bands[..., :FINE_BINS], pooled, bands[..., -1:]], -1)


def compute_local_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Average (batch, frames, n) over the ``valid`` (batch, frames) frames within 1 s."""
    weights = valid[..., None].to(values.dtype)
    total, total_weight = (
        avg_pool1d(x.mT, _LEVEL_FRAMES, 1, _LEVEL_FRAMES // 2).mT
        for x in (values * weights, weights)
    )
    return total / total_weight.clamp_min(1e-6)


def is_stereo(audio: Tensor) -> Tensor:
    """Return (batch): whether the first two channels are linearly independent."""
    left, right = audio[:, 0], audio[:, min(1, audio.shape[1] - 1)]
    left_energy, right_energy, cross = (
        torch.linalg.vecdot(*pair) for pair in ((left, left), (right, right), (left, right))
    )
    return left_energy * right_energy - cross**2 > 1e-4 * (left_energy + right_energy) ** 2


def compute_features(audio: Tensor, high_band: Tensor, valid: Tensor, stereo: Tensor) -> Features:
    """Return the features of 16 kHz ``audio`` (batch, channels, samples) and its high band.

    The spectrum is log power under three windows, relative to the local level. The long window
    resolves low voices and steady partials; the short one resolves consonants and fast vibrato.
    Powers are averaged over channels, so the gain and the sign of a channel do not matter.
    ``high_band`` is from ``compute_high_band_features``, ``valid`` is (batch, frames), and
    ``stereo`` is from :func:`is_stereo`.
    """
    short, long = (
        compute_power(stft(audio, window, HOP).mT).mean(1) * (WINDOW / window)
        for window in (WINDOW // 2, WINDOW * 2)
    )
    main, *stereo_powers = compute_channel_powers(stft(audio, WINDOW, HOP).mT)
    level = compute_local_mean(main.mean(-1, keepdim=True), valid) + 1e-20
    main, side, pan = (bins_to_bands(power) / level for power in (main, *stereo_powers))
    low_stereo = _compute_stereo_cues(main, side, pan, stereo)
    short = torch.stack([short[..., :-1], (short[..., :-1] + short[..., 1:]) / 2], -1).flatten(-2)
    aligned = [torch.cat([short, short[..., -1:]], -1), long[..., ::2]]
    aligned.append(torch.cat([long[..., 1::2], long[..., -1:]], -1))
    short, on_bin, between_bins = (_compress_power(bins_to_bands(x) / level) for x in aligned)
    main = _compress_power(main)
    spectrum = [main, _emphasize_peaks(main), short, on_bin, between_bins, _whiten_spectrum(main)]

    high, side, pan = (high_band / (SAMPLE_RATE / WINDOW * level[..., None])).unbind(-1)
    high_stereo = _compute_stereo_cues(high, side, pan, stereo)
    high = _compress_power(high)
    return Features(
        torch.stack(spectrum, -1),
        torch.stack(low_stereo, -1),
        torch.stack([high + 1, 4 * _emphasize_peaks(high), *high_stereo], -1),
    )


def _compress_power(power: Tensor) -> Tensor:
    return (power + _POWER_FLOOR).log_().mul_(0.25).add_(1)


def _emphasize_peaks(log_power: Tensor) -> Tensor:
    """Return ``power ** 0.2`` from ``log_power``, to emphasize the strong partials."""
    return (log_power - 1).mul_(0.8).exp_()


def _compute_stereo_cues(power: Tensor, side: Tensor, pan: Tensor, stereo: Tensor) -> list[Tensor]:
    """Return each band's side-signal level and signed pan, or zeros if not ``stereo``."""
    scale = stereo[:, None, None] / (power + _POWER_FLOOR)
    return [safe_power(side * scale, 0.5).mul_(3), (pan * scale).mul_(2)]


def _whiten_spectrum(log_power: Tensor) -> Tensor:
    """Subtract the spectral envelope, a moving average over 17 bands."""
    return 2 * (log_power - avg_pool1d(log_power, 17, 1, 8, count_include_pad=False))
