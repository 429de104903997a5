"""Coarse features of the frequencies above the model's band, independent of the sample rate."""

from functools import lru_cache

import torch
from torch import Tensor

from sepmelody.dsp.filterbanks import build_triangular_filterbank
from sepmelody.dsp.stft import compute_power, stft

FRAME_RATE = 50
HIGH_BAND_COUNT = 32
MIN_HZ, MAX_HZ = 7_000, 16_000  # content above MAX_HZ depends on the codec's low-pass filter
_BANDWIDTH_HZ = (MAX_HZ - MIN_HZ) / HIGH_BAND_COUNT


def get_high_band_hop(sample_rate: int) -> int:
    """Return the hop length in samples. The window is twice as long."""
    return round(sample_rate / FRAME_RATE)


def compute_high_band_spectra(audio: Tensor, sample_rate: int) -> Tensor:
    """Return the complex STFT (..., frames, bins) of ``audio`` (..., samples)."""
    hop_length = get_high_band_hop(sample_rate)
    return stft(audio, 2 * hop_length, hop_length).mT


def compute_high_band_features(spectra: Tensor, sample_rate: int) -> Tensor:
    """Return the channel powers per band (batch, frames, HIGH_BAND_COUNT, 3) of ``spectra``."""
    bins = slice(*(int(2 * hz / FRAME_RATE) for hz in (0.95 * MIN_HZ, 1.05 * MAX_HZ)))
    weights = build_analysis_weights(sample_rate, spectra.device)[bins].to(spectra.real.dtype)
    powers = compute_channel_powers(spectra[..., bins])
    return torch.stack([power @ weights for power in powers], -1)


def compute_channel_powers(spectra: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return three powers (batch, ...) of ``spectra`` (batch, channels, ...).

    They are the mean over channels, the side power ``|L - R|^2 / 4``, and ``(|L|^2 - |R|^2) / 2``.
    """
    power = compute_power(spectra)
    right = min(1, spectra.shape[1] - 1)
    side_power = compute_power(spectra[:, 0] - spectra[:, right]) / 4
    return power.mean(1), side_power, (power[:, 0] - power[:, right]) / 2


@lru_cache(maxsize=8)
def build_analysis_weights(sample_rate: int, device: torch.device | str = "cpu") -> Tensor:
    """Return (bins, HIGH_BAND_COUNT) weights from bin power to power spectral density."""
    window_length = 2 * get_high_band_hop(sample_rate)
    bins_per_band = _BANDWIDTH_HZ * window_length / sample_rate
    scale = 16_000**2 / (bins_per_band * window_length * sample_rate)
    return (_build_band_weights(sample_rate, clamp=False) * scale).to(device)


@lru_cache(maxsize=8)
def build_interpolation_weights(sample_rate: int, device: torch.device | str = "cpu") -> Tensor:
    """Return (bins, HIGH_BAND_COUNT) weights that interpolate bands, and extend the outer two."""
    return _build_band_weights(sample_rate, clamp=True).to(device)


def _build_band_weights(sample_rate: int, *, clamp: bool) -> Tensor:
    frequencies_hz = torch.fft.rfftfreq(2 * get_high_band_hop(sample_rate), 1 / sample_rate)
    positions = (frequencies_hz - MIN_HZ) / _BANDWIDTH_HZ - 0.5
    positions = positions.clamp(0, HIGH_BAND_COUNT - 1) if clamp else positions
    return build_triangular_filterbank(positions, torch.arange(HIGH_BAND_COUNT)).T.contiguous()
