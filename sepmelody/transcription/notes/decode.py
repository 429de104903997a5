"""Minimum-cost segmentation of the vocals into rests and notes, by dynamic programming.

A note is an optional portamento followed by a sustain. Its cost, in nats, is an onset cost plus
the cost of each frame's distance from its pitch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sepmelody.dsp.sequences import find_runs, get_sliding_windows
from sepmelody.transcription.notes.features import VocalFeatures, dilate_peaks
from sepmelody.types import Array

_ONSET_COST, _ONSET_STRENGTH_REWARD = 4.75, 6.0
_MIN_SUSTAIN_S = 0.1
_VOICING_MARGIN_S = 0.16  # by which a note may extend beyond the voiced frames
_REPEAT_JITTER_S = 0.1  # between the onsets of one syllable in two repeats
_MAX_PHRASE_S = 120.0  # bounds the memory
ONSET_TOLERANCE_S = 0.06  # between the onset of a note and that of its syllable
# Costs per second.
_REST_COST, _UNVOICED_COST, _PORTAMENTO_COST = 50.0, 25.0, 15.0
# Costs per second and semitone.
_PITCH_ERROR_COST, _PORTAMENTO_DEPTH_COST = 50.0, 4.0
# Distances in semitones.
_PITCH_TOLERANCE, _MAX_PITCH_ERROR, _MAX_PORTAMENTO_DEPTH = 0.1, 2.5, 4.0


class NoteSegment(NamedTuple):
    """A note's frame range, and the index of its pitch among the candidates."""

    start: int
    stop: int
    pitch_index: int


class FrameCosts(NamedTuple):
    """The costs of a phrase. ``rest`` is (frames,); the others broadcast to (frames, pitches)."""

    onset: Array
    portamento: Array
    sustain: Array
    rest: Array


def decode_notes(
    features: VocalFeatures,
    pitches: Array,
    tuning: float = 0.0,
    class_costs: Array | None = None,
    repeat_frames: Array | None = None,
) -> list[NoteSegment]:
    """Return the notes in order. Each is one of the MIDI ``pitches``, offset by ``tuning``.

    ``class_costs`` (frames, 12) is an additional onset cost for each pitch class. A frame's
    costs are averaged over its row of ``repeat_frames`` (frames, repeats), where -1 is padding.
    """
    if repeat_frames is None:
        repeat_frames = np.arange(len(features.midi))[:, None]
    strength = dilate_peaks(features.onset_strength, features.count_frames(_REPEAT_JITTER_S))
    tolerance, notes = features.count_frames(ONSET_TOLERANCE_S), []
    for start, stop in _split_phrases(features):
        frames = repeat_frames[start:stop, (repeat_frames[start:stop] >= 0).any(0)]
        pooling = (frames >= 0) / (frames >= 0).sum(1, keepdims=True)
        onset = _compute_onset_costs(strength[frames], pooling, tolerance)[:, None]
        if class_costs is not None:
            onset = onset + np.einsum("fr,frc->fc", pooling, class_costs[frames])[:, pitches % 12]
        costs = _compute_frame_costs(features, pitches + tuning, frames, pooling, onset)
        for note in find_optimal_notes(costs, features.count_frames(_MIN_SUSTAIN_S)):
            notes.append(NoteSegment(start + note.start, start + note.stop, note.pitch_index))
    return sorted(notes)


def _split_phrases(features: VocalFeatures) -> Iterator[tuple[int, int]]:
    """Yield the voiced frame ranges. One over ``_MAX_PHRASE_S`` is split at its minimum weight."""
    margin, max_length = map(features.count_frames, (_VOICING_MARGIN_S, _MAX_PHRASE_S))
    is_active = np.any(get_sliding_windows(features.voiced, margin, margin), -1)
    for start, stop in find_runs(is_active).tolist():
        while stop - start > max_length:
            middle = start + max_length // 2
            boundary = middle + int(features.weights[middle : start + max_length].argmin())
            yield start, boundary
            start = boundary
        yield start, stop


def _compute_onset_costs(strength: Array, pooling: Array, tolerance: int) -> Array:
    """Return (frames,) onset costs, given the onset ``strength`` (frames, repeats)."""
    # Missed onsets are more frequent than false ones, so pool by the RMS rather than the mean.
    pooled = np.sqrt((strength**2 * pooling).sum(1))
    # Without non-maximum suppression, one wide peak would reward two onsets.
    peaks = pooled * (pooled >= get_sliding_windows(pooled, tolerance, tolerance).max(-1))
    return _ONSET_COST - _ONSET_STRENGTH_REWARD * dilate_peaks(peaks, tolerance)


def _compute_frame_costs(
    features: VocalFeatures, pitches: Array, repeat_frames: Array, pooling: Array, onset: Array
) -> FrameCosts:
    """Add the other costs to ``onset``, averaged over the repeats with the weights ``pooling``."""
    durations_s = pooling / features.frame_rate
    weights = features.weights[repeat_frames] * durations_s
    unvoiced_s = (~features.voiced[repeat_frames] * durations_s).sum(1, keepdims=True)
    sustain, portamento = np.zeros((2, len(weights), len(pitches))) + _UNVOICED_COST * unvoiced_s
    for frames, weight in zip(repeat_frames.T, weights.T[..., None], strict=True):
        errors = features.midi[frames, None] - pitches
        error_cost = _PITCH_ERROR_COST * (abs(errors) - _PITCH_TOLERANCE).clip(0, _MAX_PITCH_ERROR)
        depth_cost = _PORTAMENTO_DEPTH_COST * np.minimum(-errors, _MAX_PORTAMENTO_DEPTH)
        sustain += weight * error_cost
        portamento += weight * (_PORTAMENTO_COST + np.where(errors < 0, depth_cost, error_cost))
    return FrameCosts(onset, portamento, sustain, _REST_COST * weights.sum(1))


def find_optimal_notes(costs: FrameCosts, min_sustain: int) -> Iterator[NoteSegment]:
    """Yield the minimum-cost notes, last first. Each sustains for ``min_sustain`` frames or more.

    With the cumulative costs P (portamento), S (sustain) and R (rest), and m = ``min_sustain``::

        best_onset[t + 1]   = min(best_onset[t],   best_offset[t] + R[t] + onset[t] - P[t])
        best_sustain[t + 1] = min(best_sustain[t], best_onset[t + 1] + P[t] - S[t])
        best_offset[t + m]  = min(best_offset[t + m - 1],
                                  min over pitches of (best_sustain[t + 1] + S[t + m]) - R[t + m])

    The feedback has a delay of m frames, so each iteration computes m frames by running minima.
    """
    portamento, sustain, rest = (np.insert(part.cumsum(0), 0, 0, 0) for part in costs[1:])
    onset_terms, sustain_terms = costs.onset - portamento[:-1], portamento - sustain
    best_onset, best_sustain = np.full((2, *sustain.shape), np.inf)
    best_offset, onset_count = np.zeros(len(rest)), len(rest) - min_sustain
    for start in range(0, onset_count, min_sustain):
        stop = min(start + min_sustain, onset_count)
        frames, rows = slice(start, stop), slice(start, stop + 1)
        ends = slice(start + min_sustain, stop + min_sustain)
        best_onset[rows][1:] = onset_terms[frames] + (best_offset[frames] + rest[frames])[:, None]
        np.minimum.accumulate(best_onset[rows], out=best_onset[rows])
        best_sustain[rows][1:] = best_onset[rows][1:] + sustain_terms[frames]
        np.minimum.accumulate(best_sustain[rows], out=best_sustain[rows])
        totals = (best_sustain[rows][1:] + sustain[ends]).min(1) - rest[ends]
        best_offset[ends] = np.minimum.accumulate(np.minimum(totals, best_offset[ends.start - 1]))

    onsets, sustains, stops = map(_find_argmin_rows, (best_onset, best_sustain, best_offset))
    stop = int(stops[-1])
    while stop:
        row = stop - min_sustain + 1
        pitch_index = int((best_sustain[row] + sustain[stop]).argmin())
        start = int(onsets[sustains[row, pitch_index], pitch_index]) - 1
        yield NoteSegment(start, stop, pitch_index)
        stop = int(stops[start])


def _find_argmin_rows(running_min: Array) -> Array:
    """Return, for each element of ``running_min``, the row at which it first had that value."""
    has_decreased = np.insert(running_min[1:] < running_min[:-1], 0, False, 0)
    return np.maximum.accumulate((has_decreased.T * np.arange(len(running_min))).T)
