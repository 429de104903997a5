"""Note tracking in two passes: from the vocals alone, then with the beats, harmony and repeats."""

from collections.abc import Callable, Sequence

import numpy as np

from sepmelody.transcription.notes.decode import ONSET_TOLERANCE_S, NoteSegment, decode_notes
from sepmelody.transcription.notes.features import VocalFeatures
from sepmelody.transcription.notes.repeats import find_repeat_frames
from sepmelody.transcription.notes.tuning import NoteSequence, build_notes, shrink_tuning
from sepmelody.transcription.rhythm.grid import BeatGrid
from sepmelody.transcription.rhythm.quantization import TimingModel, fit_timing
from sepmelody.types import Array

_PITCH_STEP_SEMITONES = 1 / 3
_OUTLIER_SEMITONES = 12.5
_MAX_CONSONANT_S, _MAX_VOICED_CONSONANT_S = 0.08, 0.04
_MIN_NOTE_S = 0.08  # that remains after an onset is moved to its syllable
_MIN_ONSET_STRENGTH = 0.5
_PITCH_MARGIN_SEMITONES = 0.3
# Second pass.
_HARMONY_WEIGHT = 0.6
_ANTICIPATION_S = 0.1  # by which a note may precede its chord
_HISTOGRAM_RADIUS_S = 10.0
_HISTOGRAM_FLOOR = 0.06  # the frequency that pitch errors alone can give a pitch class
_ZERO_COST_PROBABILITY = 1 / 7  # a pitch class that is at least this probable has no cost
_FULL_TIMING_GAIN = 0.3  # log likelihood ratio per onset at which the grid has full weight
# Splitting at the syllables of the lyrics.
_MIN_SPLIT_S = 0.1
_SYLLABLE_MATCH_S, _SYLLABLE_MISMATCH_S = 0.12, 0.15  # distances from a note's onset
_MAX_LEGATO_GAP_S = 0.12


def track_notes(features: VocalFeatures, reference_tuning: float | None = None) -> NoteSequence:
    """First pass: segment at syllable onsets and pitch changes, and estimate the tuning."""
    if not features.voiced.any():
        return NoteSequence.from_pitches(np.zeros((0, 2)), np.zeros(0), reference_tuning)
    min_midi, max_midi = _estimate_vocal_range(features)
    pitches = np.arange(min_midi, max_midi + _PITCH_STEP_SEMITONES, _PITCH_STEP_SEMITONES)
    spans_s, measured_midi = _measure_notes(features, decode_notes(features, pitches))
    return NoteSequence.from_pitches(spans_s, measured_midi, reference_tuning)


def refine_notes(
    features: VocalFeatures,
    first_pass: NoteSequence,
    grid: BeatGrid,
    pitch_prior: Callable[[Array], Array],
    accompaniment_presence: float,
) -> NoteSequence:
    """Second pass: decode on semitones, with metrical and harmonic priors and pooled repeats.

    ``pitch_prior`` maps times to pitch class probabilities (times, 12). The metrical prior is
    weighted by ``accompaniment_presence``: at 0, ``grid`` was fitted to ``first_pass`` itself.
    """
    if not first_pass.notes:
        return first_pass
    onsets_s = np.array([note.onset_s for note in first_pass.notes])
    timing, cost = fit_timing(onsets_s, grid.beats, grid.metre.beat_ticks, grid.swing)
    grid_weight = accompaniment_presence * np.clip(-cost / len(onsets_s) / _FULL_TIMING_GAIN, 0, 1)
    times_s = np.arange(len(features.midi)) / features.frame_rate
    histograms = _compute_local_histograms(first_pass, times_s)
    prior = np.maximum(pitch_prior(times_s + _ANTICIPATION_S), histograms - _HISTOGRAM_FLOOR)
    class_costs = -_HARMONY_WEIGHT * np.log(np.minimum(prior / _ZERO_COST_PROBABILITY, 1))
    class_costs += grid_weight * timing.compute_onset_costs(times_s)[:, None]

    min_midi, max_midi = _estimate_vocal_range(features)
    pitches, tuning = np.arange(min_midi, max_midi + 1), first_pass.tuning
    repeat_frames = find_repeat_frames(features, grid, accompaniment_presence)
    segments = decode_notes(features, pitches, shrink_tuning(tuning), class_costs, repeat_frames)
    spans_s, measured_midi = _measure_notes(features, segments)
    if segments:
        starts = np.array([segment.start for segment in segments])
        is_repeated = (repeat_frames[starts] >= 0).sum(1) > 1
        pooled_s = np.minimum(times_s[starts], spans_s[:, 1] - 1 / features.frame_rate)
        pooled_s = np.where(is_repeated, pooled_s, spans_s[:, 0])
        spans_s = _apply_pooled_onsets(spans_s, pooled_s, timing)
    notes = build_notes(spans_s, pitches[[segment.pitch_index for segment in segments]])
    second_pass = NoteSequence(notes, measured_midi, tuning)
    return match_notes_to_syllables(second_pass, times_s[features.is_lyric_onset])


def match_notes_to_syllables(sequence: NoteSequence, syllables_s: Array) -> NoteSequence:
    """Split notes at the sorted onsets ``syllables_s``, and merge equal pitches in a syllable."""
    if not sequence.notes or not len(syllables_s):
        return sequence
    onsets_s = np.array([note.onset_s for note in sequence.notes])
    lacks_syllable = _compute_nearest_distance(onsets_s, syllables_s) > _SYLLABLE_MISMATCH_S
    unmatched_s = syllables_s[_compute_nearest_distance(syllables_s, onsets_s) > _SYLLABLE_MATCH_S]
    rows: list[list[float]] = []  # onset_s, offset_s, midi, measured_midi
    for index, (onset_s, offset_s, midi) in enumerate(sequence.notes):
        is_legato = rows and rows[-1][2] == midi and onset_s - rows[-1][1] < _MAX_LEGATO_GAP_S
        if is_legato and lacks_syllable[index]:
            rows[-1][1] = offset_s
        else:
            rows.append([onset_s, offset_s, midi, sequence.measured_midi[index]])
        start, stop = np.searchsorted(unmatched_s, [onset_s, offset_s - _MIN_SPLIT_S])
        for split_s in unmatched_s[start:stop]:
            # A note with no syllable at its onset anticipates this syllable, and is not split.
            has_syllable = _compute_nearest_distance(rows[-1][0], syllables_s) <= _SYLLABLE_MATCH_S
            if has_syllable and split_s - rows[-1][0] >= _MIN_SPLIT_S:
                rows[-1][1] = split_s
                rows.append([split_s, offset_s, midi, sequence.measured_midi[index]])
    table = np.array(rows)
    notes = build_notes(table[:, :2], table[:, 2].astype(int))
    return NoteSequence(notes, table[:, 3], sequence.tuning)


def _estimate_vocal_range(features: VocalFeatures) -> tuple[int, int]:
    """Return the minimum and maximum MIDI pitch, excluding outliers such as bass leakage."""
    midi = features.midi[features.voiced]
    low, high = np.percentile(midi, [15, 85])
    midi = midi[(midi > low - _OUTLIER_SEMITONES) & (midi < high + 1.5 * _OUTLIER_SEMITONES)]
    return int(np.floor(midi.min())), int(np.ceil(midi.max()))


def _measure_notes(features: VocalFeatures, segments: Sequence[NoteSegment]) -> tuple[Array, Array]:
    """Return the onsets and offsets (notes, 2) in seconds, and the weighted median pitches."""
    spans = np.array([segment[:2] for segment in segments], int).reshape(-1, 2)
    pitches, previous_pitch, min_start = np.empty(len(spans)), np.inf, 0
    radius, min_length = map(features.count_frames, (ONSET_TOLERANCE_S, _MIN_NOTE_S))
    for index, (start, stop, _) in enumerate(segments):
        order = start + np.argsort(features.midi[start:stop])  # np.quantile is 9 times slower
        cdf = np.cumsum(features.weights[order] + 1e-9)
        pitches[index] = pitch = features.midi[order[np.searchsorted(cdf, cdf[-1] / 2)]]
        # The grid or the repeats may have moved the decoded onset away from its syllable.
        frames = np.arange(max(min_start, start - radius), stop - min_length)
        frames = frames[frames <= start + radius]
        if features.onset_strength[frames].max(initial=0) > _MIN_ONSET_STRENGTH:
            start = frames[features.onset_strength[frames].argmax()]
        spans[index, 0] = max(_find_pitch_onset(features, start, pitch, previous_pitch), min_start)
        previous_pitch = pitch
        min_start = spans[index, 0] + features.count_frames(_MAX_CONSONANT_S)
    spans[:-1, 1] = np.minimum(spans[:-1, 1], spans[1:, 0])
    return spans / features.frame_rate, pitches


def _find_pitch_onset(features: VocalFeatures, start: int, pitch: float, previous: float) -> int:
    """Move ``start`` past an unvoiced consonant, or back into a voiced one that is at ``pitch``."""
    voiced, midi = features.voiced, features.midi
    if not voiced[start]:
        return start + int(voiced[start:][: features.count_frames(_MAX_CONSONANT_S)].argmax())
    for frame in reversed(range(start)[-features.count_frames(_MAX_VOICED_CONSONANT_S) :]):
        is_closer = abs(midi[frame] - pitch) + _PITCH_MARGIN_SEMITONES < abs(midi[frame] - previous)
        if not (voiced[frame] and is_closer):
            break
        start = frame
    return start


def _compute_local_histograms(sequence: NoteSequence, times_s: Array) -> Array:
    """Return (times, 12): local pitch class frequencies, which cover modulations and modes."""
    onsets_s, offsets_s, midi = np.array(sequence.notes).T
    weights = np.cos(np.pi * sequence.intonation) * np.minimum(offsets_s - onsets_s, 1)
    totals = np.insert((np.eye(12)[midi.astype(int) % 12] * weights[:, None]).cumsum(0), 0, 0, 0)
    start, stop = np.searchsorted(onsets_s, times_s + _HISTOGRAM_RADIUS_S * np.array([[-1], [1]]))
    histograms = totals[stop] - totals[start]
    return histograms / (histograms.sum(1, keepdims=True) + 1)


def _apply_pooled_onsets(spans_s: Array, pooled_s: Array, timing: TimingModel) -> Array:
    """Move an onset to its time in ``pooled_s`` only if the two quantize to different ticks."""
    is_equal = timing.quantize_onsets(spans_s[:, 0]) == timing.quantize_onsets(pooled_s)
    onsets_s = np.where(is_equal, spans_s[:, 0], pooled_s)
    return np.column_stack([onsets_s, np.minimum(spans_s[:, 1], [*onsets_s[1:], np.inf])])


def _compute_nearest_distance(times_s: Array | float, sorted_s: Array) -> Array:
    padded = np.concatenate([[-np.inf], sorted_s, [np.inf]])
    next_index = np.searchsorted(padded, times_s)
    return np.minimum(padded[next_index] - times_s, times_s - padded[next_index - 1])
