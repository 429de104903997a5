"""Detection of melodic repeats, at lags of a whole number of beats."""

import numpy as np

from sepmelody.dsp.sequences import find_runs, get_sliding_windows
from sepmelody.transcription.notes.features import VocalFeatures, dilate_peaks
from sepmelody.transcription.rhythm.grid import BeatGrid, convert_to_beats, convert_to_seconds
from sepmelody.types import Array

_SAMPLES_PER_BEAT = 8
_MIN_LAG_BEATS, _MAX_LAG_S = 4, 300.0
_MAX_GROUP_SIZE = 16
# Frames of equal pitch have a similarity of 1. A repeat requires this integral of similarity,
_MIN_SIMILARITY_S = 0.8
_OFF_BAR_FACTOR = 3  # multiplied by this if its lag is not a whole number of bars
_ZERO_SIMILARITY_SEMITONES = 0.9
_ONSET_WEIGHT, _VOICING_MISMATCH_WEIGHT, _SIMILARITY_BIAS = 4.0, 0.4, 0.1
_ONSET_RADIUS_S = 0.08
# Two repeats have different notes where their pitches differ by this much for this long,
_VARIANT_SEMITONES, _VARIANT_S = 0.8, 0.28
_STABLE_SEMITONES, _STABLE_S = 0.5, 0.12  # or for this long if both are stable within this range
_RELIABLE_WEIGHT = 0.6  # a stable frame above this weight is not pooled with unvoiced repeats
_LYRIC_TOLERANCE_S = 0.2


def find_repeat_frames(
    features: VocalFeatures, grid: BeatGrid, accompaniment_presence: float
) -> Array:
    """Return (frames, repeats): each frame's index in every repeat, itself included, or -1.

    At ``accompaniment_presence=0`` the beats are unreliable, so the threshold is tripled.
    """
    beats, frames = grid.beats, np.arange(len(features.midi))
    positions = convert_to_beats(frames / features.frame_rate, beats)
    beat_indices = np.clip(positions.astype(int), 0, len(beats) - 2)
    repeats = _detect_repeats(features, grid, _MIN_SIMILARITY_S * (3 - 2 * accompaniment_presence))
    groups = _group_beats(repeats, len(beats) - 1)
    repeat_frames = np.empty((len(frames), groups.shape[1]), np.int32)
    for column, members in enumerate(groups.T):
        has_member = members[beat_indices] >= 0
        lags = has_member * (members[beat_indices] - beat_indices)
        paired = _convert_to_frames(features, positions + lags, beats)
        is_valid = has_member & ((paired == frames) | ~_detect_variants(features, paired))
        repeat_frames[:, column] = np.where(is_valid, paired, -1)
    return repeat_frames


def _convert_to_frames(features: VocalFeatures, positions: Array, beats: Array) -> Array:
    frames = np.rint(convert_to_seconds(positions, beats) * features.frame_rate)
    return frames.astype(int).clip(0, len(features.midi) - 1)


def _detect_repeats(
    features: VocalFeatures, grid: BeatGrid, threshold_s: float
) -> list[tuple[int, int, int]]:
    """Return each repeat's start, stop and lag in beats, by descending total similarity."""
    beat_count, period_s = len(grid.beats) - 1, float(np.median(np.diff(grid.beats)))
    lags = np.arange(_MIN_LAG_BEATS, min(beat_count, round(_MAX_LAG_S / period_s)))
    positions = np.arange(beat_count * _SAMPLES_PER_BEAT) / _SAMPLES_PER_BEAT
    frames = _convert_to_frames(features, positions.reshape(beat_count, -1), grid.beats)
    gains = period_s * _compute_lag_similarity(features, frames, len(lags))

    # Two-state Viterbi decoding of all lags at once. `margin` is the score of the state "repeat"
    # minus that of the state "no repeat".
    switch_cost = threshold_s / 2 * np.where(lags % grid.metre.beats_per_bar, _OFF_BAR_FACTOR, 1)
    margin, margins = -switch_cost, np.empty_like(gains)
    for beat in range(beat_count):
        margins[beat] = margin = np.clip(margin, -switch_cost, switch_cost) + gains[beat]
    is_repeat = np.zeros((beat_count + 1, len(lags)), bool)
    for beat in reversed(range(beat_count)):
        is_repeat[beat] = margins[beat] > np.where(is_repeat[beat + 1], -switch_cost, switch_cost)

    ranked = sorted(
        (-gains[start:stop, column].sum(), start, stop, int(lags[column]))
        for column in np.flatnonzero(is_repeat.any(0))
        for start, stop in find_runs(is_repeat[:, column]).tolist()
    )
    return [repeat[1:] for repeat in ranked]


def _compute_lag_similarity(features: VocalFeatures, frames: Array, lag_count: int) -> Array:
    """Return (beats, lags): similarity in pitch and onsets, at ``frames`` (beats, samples)."""
    radius = features.count_frames(_ONSET_RADIUS_S)
    onsets = dilate_peaks(features.onset_strength**2, radius)
    onsets -= get_sliding_windows(onsets, 4 * radius, 4 * radius).mean(-1)
    tracks = [features.midi, features.weights * features.voiced, features.voiced, onsets]
    samples = np.stack([track[frames] for track in tracks]).astype(np.float32)
    samples = np.pad(samples, ((0, 0), (0, _MIN_LAG_BEATS + lag_count), (0, 0)))
    similarity = np.empty((len(frames), lag_count), np.float32)
    for beat in range(len(frames)):
        midi, weight, voiced, onset = samples[:, beat]
        lagged = samples[:, beat + _MIN_LAG_BEATS :][:, :lag_count]
        lagged_midi, lagged_weight, lagged_voiced, lagged_onset = lagged
        score = np.maximum(1 - np.abs(lagged_midi - midi) / _ZERO_SIMILARITY_SEMITONES, -1)
        # Onsets count only where the pitches match; otherwise a transposed phrase is a repeat.
        score += _ONSET_WEIGHT * onset * lagged_onset * (score > 0)
        penalty = _VOICING_MISMATCH_WEIGHT * (weight + lagged_weight) * (voiced != lagged_voiced)
        similarity[beat] = (np.sqrt(weight * lagged_weight) * score - penalty).mean(1)
    return similarity - _SIMILARITY_BIAS


def _group_beats(repeats: list[tuple[int, int, int]], beat_count: int) -> Array:
    """Return (beats, repeats): the transitive closure of ``repeats``, sorted and padded with -1."""
    groups = [[beat] for beat in range(beat_count)]
    for start, stop, lag in repeats:
        for beat in range(start, min(stop, beat_count - lag)):
            group, lagged_group = groups[beat], groups[beat + lag]
            if group is not lagged_group and len(group) + len(lagged_group) <= _MAX_GROUP_SIZE:
                merged = sorted(group + lagged_group)
                for member in merged:
                    groups[member] = merged
    max_size = max(map(len, groups))
    return np.array([group + [-1] * (max_size - len(group)) for group in groups])


def _detect_variants(features: VocalFeatures, paired: Array) -> Array:
    """Return where each frame and its ``paired`` frame differ by more than a transient error."""
    voiced, midi, is_lyric_onset = features.voiced, features.midi, features.is_lyric_onset

    def get_windows(values: Array, duration_s: float) -> Array:
        radius = features.count_frames(duration_s / 2)
        return get_sliding_windows(values, radius, radius)

    def find_unmatched(has_event: Array, may_match: Array, window_s: float) -> Array:
        has_no_match = np.asarray(get_windows(~may_match, window_s).all(-1))
        return (has_event & has_no_match[paired]) | (has_no_match & has_event[paired])

    pitch_differs = np.abs(midi - midi[paired]) > _VARIANT_SEMITONES
    frame_differs = np.where(voiced & voiced[paired], pitch_differs, voiced != voiced[paired])
    is_stable = voiced & (np.ptp(get_windows(midi, _STABLE_S), axis=1) < _STABLE_SEMITONES)
    is_reliable = is_stable & (features.weights > _RELIABLE_WEIGHT)
    is_variant = find_unmatched(is_reliable, voiced, _STABLE_S)
    is_variant |= find_unmatched(is_lyric_onset, is_lyric_onset, 2 * _LYRIC_TOLERANCE_S)
    is_variant |= get_windows(frame_differs, _VARIANT_S).all(-1)
    is_variant |= get_windows(pitch_differs, _STABLE_S).all(-1) & is_stable & is_stable[paired]
    return np.asarray(get_windows(is_variant, _VARIANT_S).any(-1))
