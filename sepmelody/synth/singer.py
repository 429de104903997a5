"""Source-filter synthesis of singing, from an F0 contour and a time-varying spectral envelope."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator

from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.dsp.sequences import smooth_curve
from sepmelody.dsp.stft import compute_power, stft
from sepmelody.synth import oscillator as osc
from sepmelody.synth.notes import rasterize_notes
from sepmelody.types import Array, Note

_MALE_FORMANTS_HZ = np.array(  # (formants, vowels)
    [
        (730, 530, 290, 520, 320, 660, 500),
        (1090, 1840, 2250, 860, 850, 1700, 1400),
        (2440, 2480, 2950, 2410, 2240, 2410, 2500),
        (3300,) * 7,
        (4200,) * 7,
    ]
)
_FORMANT_BANDWIDTHS_HZ = (90, 110, 160, 220, 300)


def interpolate_rows(table: Array, positions: Array) -> Array:
    """Interpolate each row of ``table`` linearly at the same row of fractional ``positions``."""
    positions = np.clip(positions, 0, table.shape[1] - 1.001)
    index = positions.astype(int)
    lower, upper = (np.take_along_axis(table, index + offset, 1) for offset in (0, 1))
    return lower + (upper - lower) * (positions - index)


def synthesize_voice(
    f0_hz: Array, voiced: Array, envelope: Array, breathiness: float, rng: Generator
) -> Array:
    """Excite ``envelope`` (frames, ENVELOPE_HZ) with harmonics where ``voiced``, else noise."""
    harmonics_hz = f0_hz[:, None] * osc.get_harmonic_numbers(f0_hz)
    gate = smooth_curve(voiced.astype(float), 1)[:, None]
    shimmer = 1 + 0.04 * rng.standard_normal(harmonics_hz.shape)
    amplitudes = interpolate_rows(envelope, harmonics_hz / osc.ENVELOPE_HZ[1])
    amplitudes = amplitudes * np.sqrt(2 * f0_hz[:, None]) * gate * shimmer
    aperiodicity = np.minimum(breathiness * (0.1 + (osc.ENVELOPE_HZ / 3000) ** 2), 1)
    noise = osc.synthesize_noise(envelope * (gate * aperiodicity + 0.7 * (1 - gate)), rng)
    return osc.synthesize_harmonics(f0_hz, amplitudes, rng) + noise


def measure_envelope(vocals: Array, f0_hz: Array) -> Array:
    """Return the envelope (frames, ENVELOPE_HZ) of ``vocals``, averaged over one F0 interval."""
    spectra = stft(torch.from_numpy(vocals), osc.ENVELOPE_WINDOW, osc.CONTROL_HOP).mT[: len(f0_hz)]
    window_energy = 0.375 * osc.ENVELOPE_WINDOW
    density = compute_power(spectra).double().numpy() / (window_energy * osc.SAMPLE_RATE / 2)
    f0_bins = f0_hz[:, None] / osc.ENVELOPE_HZ[1]
    # The envelope is unobserved below F0, so it is extrapolated as a constant.
    centers = np.maximum(np.arange(density.shape[1]), f0_bins) - 0.5
    cumulative = np.cumsum(density, 1)
    lower, upper = (interpolate_rows(cumulative, centers + side * f0_bins) for side in (-0.5, 0.5))
    return np.sqrt(np.abs(upper - lower) / f0_bins)


def synthesize_singing(
    notes: Sequence[Note], frame_count: int, rng: Generator, *, vibrato_depth: float = 0.35
) -> tuple[Array, Array]:
    """Return vocals with one syllable per note, and their F0 per frame (0 if unvoiced)."""
    note_index, midi, elapsed_s, is_active = rasterize_notes(notes, frame_count)
    portamento = -rng.exponential(0.6, len(notes))[note_index] * np.exp(-elapsed_s / 0.05)
    midi = smooth_curve(midi + portamento, int(rng.integers(3, 8)))
    midi += osc.generate_vibrato(frame_count, vibrato_depth, rng) * np.clip(elapsed_s / 0.3, 0.3, 1)
    drift_depth = rng.uniform(0.02, 0.1)
    drift, jitter = (osc.generate_drift(frame_count, spacing, rng) for spacing in (20, 2))
    f0_hz = midi_to_hz(midi + drift_depth * (drift + jitter / 2))

    is_consonant = elapsed_s < rng.choice([0, 0, 0.04, 0.07], len(notes))[note_index]
    voiced = is_active & ~is_consonant
    level = smooth_curve(voiced * (1 - 0.7 * np.exp(-elapsed_s / 0.04)), 3)
    level *= osc.db_to_amplitude(2.5 * osc.generate_drift(frame_count, 25, rng))
    envelope = _generate_vowel_envelope(note_index, f0_hz, rng) * level[:, None]
    fricative = np.exp(-0.5 * ((osc.ENVELOPE_HZ - rng.uniform(3500, 7000)) / 1200) ** 2)
    envelope += 0.15 * smooth_curve(1.0 * (is_consonant & is_active), 1)[:, None] * fricative
    return synthesize_voice(f0_hz, voiced, envelope, rng.uniform(0.03, 0.3), rng), f0_hz * voiced


def _generate_vowel_envelope(note_index: Array, f0_hz: Array, rng: Generator) -> Array:
    """Return the unit-power response of five cascaded formants, with a random vowel per note."""
    vowels = rng.integers(_MALE_FORMANTS_HZ.shape[1], size=note_index.max() + 1)[note_index]
    tract_scale = np.interp(np.median(f0_hz), [120, 400], [1.0, 1.18]) * rng.uniform(0.93, 1.07)
    hz = osc.ENVELOPE_HZ.astype(np.float32)
    envelope = (1 + (hz / 200) ** 2) ** -rng.uniform(0.3, 0.7)
    for formant_hz, bandwidth_hz in zip(_MALE_FORMANTS_HZ, _FORMANT_BANDWIDTHS_HZ, strict=True):
        center = smooth_curve(formant_hz[vowels] * tract_scale, 6)
        center *= 1 + 0.04 * osc.generate_drift(len(f0_hz), 15, rng)
        # Formant tuning: singers keep the first formant at or above F0.
        center = np.maximum(center, f0_hz)[:, None].astype(np.float32)
        envelope = envelope * center**2 / np.hypot(center**2 - hz**2, bandwidth_hz * hz)
    return envelope / np.sqrt(np.mean(envelope**2, 1, keepdims=True)) + 0.01
