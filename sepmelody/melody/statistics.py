"""Descriptive statistics of singing: range, tuning, intonation and vibrato. See docs/corpus.md."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.settings import ModelSettings
from sepmelody.types import Array, Melody, Note

FRAME_RATE = 50
_VIBRATO_FRAMES = 25  # the window of each sinusoidal fit
_VIBRATO_RATES_HZ = np.arange(3.5, 9.01, 0.05)
_MIN_EXPLAINED_VARIANCE = 0.8
_MIN_EXTENT_CENTS = 10
_MIN_VIBRATO_FRAMES = 5  # a pair of note changes can resemble vibrato in fewer windows
_CORRECTED_EXTENTS_CENTS = (25, 50)  # the correction is full below this range, and zero above it
_MIN_VIBRATO_GAIN = 0.7  # bounds the correction for long analysis windows
_PITCH_QUANTILES = {
    "lowest_midi": 0.01,
    "tessitura_low_midi": 0.25,
    "median_midi": 0.5,
    "tessitura_high_midi": 0.75,
    "highest_midi": 0.99,
}


class Vibrato(NamedTuple):
    """The sinusoidal fits of the windows that contain vibrato."""

    times_s: Array  # of each window's center
    rate_hz: Array
    extent_cents: Array  # the amplitude: half the peak-to-peak deviation


def sample_pitch(melody: Melody) -> Array:
    """Return MIDI pitches at 50 frames per second from time 0, with NaN in unvoiced frames."""
    f0_hz = melody.at(np.arange(int(melody.times[-1] * FRAME_RATE) + 1) / FRAME_RATE)
    return hz_to_midi(np.where(f0_hz > 0, f0_hz, np.nan))


def detect_vibrato(midi: Array) -> Vibrato:
    """Fit a line plus a sinusoid to each voiced half second of :func:`sample_pitch`."""
    radius = _VIBRATO_FRAMES // 2
    windows = sliding_window_view(np.pad(midi, radius, constant_values=np.nan), _VIBRATO_FRAMES)
    centers = np.flatnonzero(~np.isnan(windows).any(1))
    time_s = np.arange(-radius, radius + 1) / FRAME_RATE
    line = np.column_stack([np.ones_like(time_s), time_s])
    detrend = np.eye(_VIBRATO_FRAMES) - line @ np.linalg.pinv(line)
    cents = 100 * windows[centers] @ detrend
    phase = 2 * np.pi * _VIBRATO_RATES_HZ[:, None] * time_s
    sinusoids = detrend @ np.stack([np.cos(phase), np.sin(phase)], -1)  # (rates, frames, 2)
    # One is even and one is odd, so they are orthogonal, and least squares is a projection.
    energies = np.square(sinusoids).sum(1)
    amplitudes = np.tensordot(cents, sinusoids, (1, 1)) / energies
    explained = (np.square(amplitudes) * energies).sum(-1)
    best = explained.argmax(1)
    extent_cents = np.linalg.norm(amplitudes[np.arange(len(best)), best], axis=-1)
    is_periodic = explained.max(1) > _MIN_EXPLAINED_VARIANCE * np.square(cents).sum(1)
    is_interior = (best > 0) & (best < len(_VIBRATO_RATES_HZ) - 1)
    accepted = is_periodic & is_interior & (extent_cents >= _MIN_EXTENT_CENTS)
    times_s = centers[accepted] / FRAME_RATE
    return Vibrato(times_s, _VIBRATO_RATES_HZ[best[accepted]], extent_cents[accepted])


def correct_vibrato_extent(vibrato: Vibrato, settings: ModelSettings) -> Vibrato:
    """Divide narrow extents by the gain of a pitch tracker that has ``settings``.

    At the rate ``r``, a Hann window of duration ``T`` and sharpening ``s`` at the hop ``h`` give::

        sinc(r T) / (1 - (r T)^2) * (1 + 4 s sin(pi r h)^2)

    The pitch network compensates for the window in wide vibrato, so that is left unchanged.
    """
    cycles = vibrato.rate_hz * settings.window / settings.sample_rate
    window_gain = np.sinc(cycles) + (np.sinc(cycles - 1) + np.sinc(cycles + 1)) / 2
    phase = np.pi * vibrato.rate_hz / settings.frame_rate
    gain = window_gain * (1 + 4 * settings.sharpening * np.sin(phase) ** 2)
    weight = np.interp(vibrato.extent_cents, _CORRECTED_EXTENTS_CENTS, (1, 0))
    corrected_cents = vibrato.extent_cents / np.maximum(gain, _MIN_VIBRATO_GAIN) ** weight
    return vibrato._replace(extent_cents=corrected_cents)


def describe_singing(
    midi: Array, notes: Sequence[Note], tracker_settings: ModelSettings | None = None
) -> tuple[dict[str, float], dict[str, Array]]:
    """Return a recording's statistics and its note table, with NaN for undefined values.

    ``midi`` is from :func:`sample_pitch`. ``notes`` have measured, fractional pitches.
    ``tracker_settings`` are those of the model that estimated ``midi``, and None for labels.
    """
    onsets_s, offsets_s, note_midi = np.array(notes, float).reshape(-1, 3).T
    durations_s, vibrato = offsets_s - onsets_s, detect_vibrato(midi)
    if tracker_settings is not None:
        vibrato = correct_vibrato_extent(vibrato, tracker_settings)
    sung_s = np.count_nonzero(~np.isnan(midi)) / FRAME_RATE
    quantiles, tuning = np.full(len(_PITCH_QUANTILES), np.nan), np.nan
    if len(notes):
        levels = list(_PITCH_QUANTILES.values())
        quantiles = np.quantile(note_midi, levels, weights=durations_s, method="inverted_cdf")
        tuning = np.angle(durations_s @ np.exp(2j * np.pi * note_midi)) / (2 * np.pi)
    errors_cents = 100 * ((note_midi - tuning + 0.5) % 1 - 0.5)
    total_s = durations_s.sum() or np.nan
    spans = list(map(slice, *np.searchsorted(vibrato.times_s, [onsets_s, offsets_s]), strict=True))
    statistics = {
        "sung_s": sung_s,
        **dict(zip(_PITCH_QUANTILES, quantiles, strict=True)),
        "range_semitones": quantiles[-1] - quantiles[0],
        "tuning_cents": 100 * tuning,
        "intonation_error_cents": durations_s @ np.abs(errors_cents) / total_s,
        "vibrato_s": len(vibrato.times_s) / FRAME_RATE,
        "vibrato_rate_hz": _compute_median(vibrato.rate_hz),
        "vibrato_extent_cents": _compute_median(vibrato.extent_cents),
        "note_count": len(notes),
        "notes_per_s": len(notes) / total_s,
    }
    note_table = {
        "onset_s": onsets_s,
        "offset_s": offsets_s,
        "midi": note_midi,
        "intonation_cents": errors_cents,
        "vibrato_rate_hz": np.array([_compute_median(vibrato.rate_hz[span]) for span in spans]),
        "vibrato_extent_cents": np.array([_compute_median(vibrato.extent_cents[s]) for s in spans]),
    }
    return statistics, note_table


def _compute_median(values: Array) -> float:
    return float(np.median(values)) if len(values) >= _MIN_VIBRATO_FRAMES else np.nan
