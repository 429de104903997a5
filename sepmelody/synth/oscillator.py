"""Harmonic and noise synthesis at 16 kHz, from control signals at 100 frames per second."""

import numpy as np
import torch
from numpy.random import Generator

from sepmelody.dsp.stft import istft, stft
from sepmelody.types import Array

SAMPLE_RATE = 16_000
CONTROL_RATE = 100
CONTROL_HOP = SAMPLE_RATE // CONTROL_RATE
ENVELOPE_WINDOW = 640
ENVELOPE_HZ = np.fft.rfftfreq(ENVELOPE_WINDOW, 1 / SAMPLE_RATE)
MAX_HARMONICS = 120
_WAVETABLE_LENGTH = 1024


def get_harmonic_numbers(f0_hz: Array) -> Array:
    """Return 1, 2, ... up to the last harmonic of ``min(f0_hz)`` below the Nyquist frequency."""
    return np.arange(1, min(int(SAMPLE_RATE / 2 / f0_hz.min()), MAX_HARMONICS) + 1)


def synthesize_harmonics(f0_hz: Array, amplitudes: Array, rng: Generator) -> Array:
    """Sum the harmonics of ``f0_hz`` (frames) with ``amplitudes`` (frames, harmonics).

    Each frame becomes a wavetable, so the cost is independent of the number of harmonics.
    """
    frame_count, harmonic_count = amplitudes.shape
    below_nyquist = f0_hz[:, None] * np.arange(1, harmonic_count + 1) < 0.49 * SAMPLE_RATE
    phasors = np.exp(2j * np.pi * rng.random(harmonic_count))
    spectra = np.zeros((frame_count, _WAVETABLE_LENGTH // 2 + 1), np.complex64)
    spectra[:, 1 : harmonic_count + 1] = amplitudes * below_nyquist * phasors
    wavetables = torch.fft.irfft(torch.from_numpy(spectra), norm="forward") / 2
    wavetables = torch.cat([wavetables, wavetables[:, :1]], 1)
    position = np.arange(frame_count * CONTROL_HOP) / CONTROL_HOP
    phase = np.cumsum(np.interp(position, np.arange(frame_count), f0_hz)) / SAMPLE_RATE % 1
    grid = torch.from_numpy(np.stack([phase, position / max(frame_count - 1, 1)], -1) * 2 - 1)
    return torch.nn.functional.grid_sample(
        wavetables[None, None], grid[None, None].float(), padding_mode="border", align_corners=True
    )[0, 0, 0].numpy()


def synthesize_noise(envelope: Array, rng: Generator) -> Array:
    """Return noise with the power spectral density ``envelope ** 2`` (frames, ENVELOPE_HZ)."""
    sample_count = len(envelope) * CONTROL_HOP
    white_noise = torch.from_numpy(rng.standard_normal(sample_count - 1, dtype=np.float32))
    gain = torch.from_numpy(envelope.T * np.sqrt(SAMPLE_RATE / 2)).float()
    spectra = stft(white_noise, ENVELOPE_WINDOW, CONTROL_HOP) * gain
    return istft(spectra, CONTROL_HOP, sample_count).numpy()


def generate_drift(count: int, knot_spacing: float, rng: Generator) -> Array:
    """Return ``count`` points of a piecewise linear curve through standard normal knots."""
    knots = rng.standard_normal(int(count / knot_spacing) + 3)
    return np.interp(np.arange(count) / knot_spacing + rng.random(), np.arange(len(knots)), knots)


def generate_vibrato(frame_count: int, depth: float, rng: Generator) -> Array:
    rate_hz = rng.uniform(4.5, 7) * (1 + 0.06 * generate_drift(frame_count, 30, rng))
    sinusoid = np.sin(2 * np.pi * (np.cumsum(rate_hz) / CONTROL_RATE + rng.random()))
    return depth * sinusoid * np.clip(1 + 0.3 * generate_drift(frame_count, 50, rng), 0, None)


def apply_saturation(signal: Array, drive: float) -> Array:
    level = rms(signal)
    saturated = np.tanh(signal * (drive / level))
    return saturated * (level / rms(saturated))


def db_to_amplitude(level_db: Array | float) -> Array:
    return np.asarray(np.exp(level_db * (np.log(10) / 20)))


def rms(signal: Array) -> float:
    return float(np.sqrt(np.mean(np.square(signal, dtype=np.float32)))) + 1e-9
