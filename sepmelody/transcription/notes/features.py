"""The input of note tracking: each frame's pitch, its weight and its syllable onset strength."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.dsp.sequences import find_runs, get_sliding_windows
from sepmelody.types import Array, Melody

_FORMANT_BANDS = slice(3, 11)  # about 300 to 3,500 Hz
_NOISE_FLOOR = 0.01  # relative to the mean voiced power; below it lie reverberation and leakage
_PHRASE_RADIUS_S = 2.0
_MIN_SYLLABLE_S = 0.12
_FLUX_RADIUS_S = 0.04
_VIBRATO_FLUX_WEIGHT, _RIPPLE_WEIGHT = 0.6, 0.7
_SUSTAIN_RANGE_SEMITONES = 2.5
_STRONG_ONSET = 0.8
_LYRIC_RADIUS_S = 0.12
_LYRIC_ONSET_STRENGTH, _NON_LYRIC_ONSET_WEIGHT = 1.1, 0.5
_MIN_HALF_PERIOD_S, _MAX_HALF_PERIOD_S = 0.035, 0.135  # of vibrato
_MIN_EXTENT, _MAX_EXTENT = 0.7, 3.6  # of vibrato, in semitones; less does not affect decoding
_MIN_VIBRATO_HALF_CYCLES = 4


class VocalFeatures(NamedTuple):
    """Frame-level features of the vocals. Each array has the shape (frames,)."""

    midi: Array  # without vibrato
    weights: Array  # in [0, 1]: the reliability of `midi` as the pitch of a note
    voiced: Array
    onset_strength: Array  # in (0, 1] at a vowel onset, above 1 at a lyric onset, otherwise 0
    frame_rate: float

    @property
    def is_lyric_onset(self) -> Array:
        """Whether a syllable of the aligned lyrics starts at each frame."""
        return self.onset_strength > 1

    def count_frames(self, duration_s: float) -> int:
        return max(round(duration_s * self.frame_rate), 1)


def compute_vocal_features(
    melody: Melody, powers: Array, frame_rate: float, lyric_onsets_s: Sequence[float] | Array = ()
) -> VocalFeatures:
    """Compute the features from ``melody`` and the vocals' band ``powers`` (frames, bands)."""
    f0_midi, voiced = hz_to_midi(np.maximum(melody.f0_hz, 1)), melody.voiced
    midi = f0_midi.copy()
    for start, stop in find_runs(voiced):
        midi[start:stop] = _remove_vibrato(f0_midi[start:stop], frame_rate)

    def compute_local_max(values: Array, radius_s: float) -> Array:
        radius = round(radius_s * frame_rate)
        return get_sliding_windows(values, radius, radius).max(-1)

    power = powers[:, _FORMANT_BANDS.start - 1 : _FORMANT_BANDS.stop].mean(1) + 1e-12
    mean_power = power[voiced].mean() if voiced.any() else 1.0
    # In a quiet phrase the floor falls by half as many decibels as the level.
    phrase_power = np.minimum(compute_local_max(power, _PHRASE_RADIUS_S), mean_power)
    floor = _NOISE_FLOOR * np.sqrt(mean_power * phrase_power)
    # Consonants perturb the pitch, and have less power than the adjacent vowels.
    sonority = np.sqrt(power / compute_local_max(power, _MIN_SYLLABLE_S))
    weights = melody.confidence * sonority * power / (power + 2 * floor)

    # Vibrato sweeps the harmonics across the formants, which causes flux without an onset.
    flux = _compute_spectral_flux(powers[:, _FORMANT_BANDS] + floor[:, None], frame_rate)
    flux = flux * np.where(midi == f0_midi, 1, _VIBRATO_FLUX_WEIGHT)
    is_peak = flux >= compute_local_max(flux, _MIN_SYLLABLE_S / 2)
    flux -= _RIPPLE_WEIGHT * _estimate_flux_ripple(flux, midi, voiced, frame_rate)
    strength = np.sqrt(np.clip(flux, 0, 1)) * is_peak
    if len(lyric_onsets_s):
        strength = _apply_lyric_onsets(strength, np.asarray(lyric_onsets_s), frame_rate)
    is_onset = compute_local_max(strength, _FLUX_RADIUS_S) > _STRONG_ONSET
    midi = _correct_subharmonics(midi, voiced, is_onset)
    return VocalFeatures(midi, weights, voiced, strength, frame_rate)


def dilate_peaks(peaks: Array, radius: int) -> Array:
    """Dilate ``peaks`` with a parabolic kernel of ``radius`` frames, to tolerate timing errors."""
    kernel = 1 - (np.arange(-radius, radius + 1) / (radius + 1)) ** 2
    return (get_sliding_windows(peaks, radius, radius) * kernel).max(-1)


def _compute_spectral_flux(powers: Array, frame_rate: float) -> Array:
    """Return the half-wave rectified increase of log ``powers``, averaged over the bands."""
    radius = max(round(_FLUX_RADIUS_S * frame_rate), 1)
    levels = get_sliding_windows(np.log(powers), radius - 1, radius + 1)
    return np.maximum((levels[..., -radius:] - levels[..., :radius]).mean(-1), 0).mean(1)


def _estimate_flux_ripple(flux: Array, midi: Array, voiced: Array, frame_rate: float) -> Array:
    """Return the lower of the flux peaks before and after each frame of a sustained pitch."""
    radius = 2 * int(np.ceil(_MIN_SYLLABLE_S * frame_rate))
    flux, midi, voiced = (get_sliding_windows(x, radius, radius) for x in (flux, midi, voiced))
    side_length = 2 * radius // 3
    ripple = np.minimum(flux[:, :side_length].max(1), flux[:, -side_length:].max(1))
    return ripple * (np.ptp(midi, axis=1) < _SUSTAIN_RANGE_SEMITONES) * voiced.all(1)


def _apply_lyric_onsets(strength: Array, onsets_s: Array, frame_rate: float) -> Array:
    """Mark the best peak of ``strength`` near each of ``onsets_s``, and attenuate the others."""
    centers, radius = onsets_s * frame_rate, round(_LYRIC_RADIUS_S * frame_rate)
    frames = np.rint(centers).astype(int)[:, None] + np.arange(-radius, radius + 1)
    frames = frames.clip(0, len(strength) - 1)
    proximity = 1 - 0.5 * np.abs(frames - centers[:, None]) / (radius + 1)
    best = ((strength[frames] + 0.1) * proximity).argmax(1)
    strength = strength * _NON_LYRIC_ONSET_WEIGHT
    strength[frames[np.arange(len(frames)), best]] = _LYRIC_ONSET_STRENGTH
    return strength


def _correct_subharmonics(midi: Array, voiced: Array, is_onset: Array) -> Array:
    """Undo each one-frame octave drop within a syllable, up to the next pitch discontinuity."""
    steps = np.diff(midi, prepend=midi[0])
    boundaries = np.append(np.flatnonzero((np.abs(steps) > 1.5) | ~voiced), len(midi))
    is_drop = (np.abs(steps + 12) < 1) & voiced & np.roll(voiced, 1) & ~is_onset
    if is_drop.any():
        # If the drop ends in the singer's typical range, the octave error precedes it.
        is_drop &= midi < np.percentile(midi[voiced], 15)
    corrected = midi.copy()
    for start in np.flatnonzero(is_drop):
        corrected[start : boundaries[np.searchsorted(boundaries, start, "right")]] += 12
    return corrected


def _remove_vibrato(midi: Array, frame_rate: float) -> Array:
    """Replace each regular oscillation at 4 to 14 Hz by the midpoints of its extrema."""
    extrema = np.flatnonzero(np.diff(np.sign(np.diff(midi)))) + 1
    if len(extrema) < 4:
        return midi
    half_periods_s, extents = np.diff(extrema) / frame_rate, np.abs(np.diff(midi[extrema]))
    is_vibrato = (half_periods_s > _MIN_HALF_PERIOD_S) & (half_periods_s < _MAX_HALF_PERIOD_S)
    is_vibrato &= (extents > _MIN_EXTENT) & (extents < _MAX_EXTENT)
    # A note transition has a much larger extent than the adjacent half cycles.
    is_vibrato &= extents < 1.5 * np.median(get_sliding_windows(extents, 2, 2), -1) + 0.1
    smoothed = midi.copy()
    for start, stop in find_runs(is_vibrato):
        if stop - start >= _MIN_VIBRATO_HALF_CYCLES:
            left, right = extrema[start:stop], extrema[start + 1 : stop + 1]
            frames = np.arange(max(left[0] - 1, 0), min(right[-1] + 2, len(midi)))
            smoothed[frames] = np.interp(frames, (left + right) / 2, (midi[left] + midi[right]) / 2)
    return smoothed
