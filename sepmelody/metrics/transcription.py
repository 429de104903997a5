"""Metrics for notes, beats, tempo, key and words. The reference is the first argument."""

import warnings
from collections.abc import Sequence
from itertools import combinations

import numpy as np
lazy from mir_eval.beat import f_measure, trim_beats
lazy from mir_eval.key import weighted_score
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import maximum_bipartite_matching

from sepmelody.metrics.registry import NOTE_STATISTICS
from sepmelody.types import Array, Note

_TIME_DECIMALS = 4  # as in mir_eval, so that a note exactly at the tolerance matches
_LOOSE_ONSET_TOLERANCE_S = 0.15
_MIN_LINE_NOTES = 4
_REPEAT_TOLERANCE_S = 0.09  # chart timing is manual, on a fine grid
_TONICS = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")


def score_notes(
    reference: Sequence[Note], estimate: Sequence[Note], *, loose: bool = False
) -> dict[str, float]:
    """Return precision, recall and F under three criteria, each with a 50 cent pitch tolerance.

    ``onset50ms`` and ``offset`` equal mir_eval's, which has no pitch-class criterion.
    ``class150ms`` ignores the octave and allows 150 ms; with ``loose``, it is the only one.
    """
    expected, actual = (np.array(notes, float).reshape(-1, 3) for notes in (reference, estimate))
    onsets, offsets, semitones = np.moveaxis(expected[:, None] - actual, -1, 0)
    onsets, offsets = (np.abs(errors_s).round(_TIME_DECIMALS) for errors_s in (onsets, offsets))
    onset_match = (onsets <= 0.05) & (np.abs(semitones) <= 0.5)
    offset_match = offsets <= np.maximum(0.2 * (expected[:, 1] - expected[:, 0]), 0.05)[:, None]
    class_match = (onsets <= _LOOSE_ONSET_TOLERANCE_S) & (np.abs((semitones + 6) % 12 - 6) <= 0.5)
    criteria = {} if loose else {"onset50ms": onset_match, "offset": onset_match & offset_match}
    return {
        f"{statistic}_{criterion}": value
        for criterion, matches in (criteria | {"class150ms": class_match}).items()
        for statistic, value in zip(NOTE_STATISTICS, _score_matching(matches), strict=True)
    }


def _score_matching(matches: Array) -> tuple[float, float, float]:
    """Return the precision, recall and F of a maximum matching in (references, estimates)."""
    reference_count, estimate_count = matches.shape
    if not matches.size:
        return (0.0, 0.0, 0.0) if reference_count else (np.nan, np.nan, np.nan)
    hit_count = int((maximum_bipartite_matching(csr_array(matches)) >= 0).sum())
    f_score = 2 * hit_count / (reference_count + estimate_count)
    return hit_count / estimate_count, hit_count / reference_count, f_score


def compute_foreign_fraction(reference: Sequence[Note], estimate: Sequence[Note]) -> float:
    """Return the fraction of estimated notes whose pitch class is absent from the reference."""
    pitch_classes = {round(note.midi) % 12 for note in reference}
    is_foreign = [round(note.midi) % 12 not in pitch_classes for note in estimate]
    return float(np.mean(is_foreign)) if is_foreign else np.nan


def score_repeats(
    lines: Sequence[Sequence[Note]], estimate: Sequence[Note], ticks: Sequence[tuple[int, int]]
) -> dict[str, float]:
    """Count the ``pairs`` of identical reference ``lines``, and score their consistency.

    ``ticks`` holds each estimated note's quantized start and end. ``pitches`` is the fraction of
    pairs with equal estimated pitches, and ``whole`` the fraction with equal rhythm as well.
    """
    onsets, _, midi = np.reshape(estimate, (-1, 3)).T
    edges = np.reshape(ticks, (-1, 2))
    starts = [line[0].onset_s - _LOOSE_ONSET_TOLERANCE_S for line in lines]
    phrases = []
    for line, start, next_start in zip(lines, starts, [*starts[1:], np.inf], strict=False):
        end = min(max(line[-1].offset_s, line[-1].onset_s + _LOOSE_ONSET_TOLERANCE_S), next_start)
        in_line = (onsets >= start) & (onsets < end)
        # The last note's duration depends on what follows the line, so it is excluded.
        rhythm = np.diff(edges[in_line].ravel()[:-1])
        if len(line) >= _MIN_LINE_NOTES:
            phrases.append((np.array(line), np.rint(midi[in_line]).tolist(), rhythm.tolist()))
    agreements = [
        (bool(pitches_a) and pitches_a == pitches_b, rhythm_a == rhythm_b)
        for (line_a, pitches_a, rhythm_a), (line_b, pitches_b, rhythm_b) in combinations(phrases, 2)
        if np.array_equal(line_a[:, 2], line_b[:, 2])
        and np.ptp(line_a[:, 0] - line_b[:, 0]) <= _REPEAT_TOLERANCE_S
    ]
    fractions = np.cumprod(agreements, 1).mean(0).tolist() if agreements else (np.nan, np.nan)
    return {"pairs": len(agreements), "pitches": fractions[0], "whole": fractions[1]}


def compute_beat_f(reference: Array, estimate: Array) -> float:
    """Return mir_eval's F within 70 ms, after the first 5 s; NaN without reference beats there."""
    reference, estimate = trim_beats(reference), trim_beats(estimate)
    with warnings.catch_warnings(action="ignore"):  # an empty estimate warns, and scores 0
        return float(f_measure(reference, estimate)) if len(reference) else np.nan


def compute_tempo_accuracy(reference: float, estimate: float) -> float:
    """Return 1 for a tempo within 4%, else 0. Half and double tempo count as errors."""
    return float(abs(estimate - reference) <= 0.04 * reference)


def compute_word_accuracy(reference: Sequence[float], estimate: Sequence[float | None]) -> float:
    """Return the fraction of word onsets within 0.3 s. None stands for an unaligned word."""
    pairs = zip(reference, estimate, strict=True)
    hits = [actual is not None and abs(actual - expected) <= 0.3 for expected, actual in pairs]
    return sum(hits) / len(hits)


def compute_key_score(reference: tuple[int, bool], estimate: tuple[int, bool]) -> float:
    """Return mir_eval's weighted score. Each key is (tonic pitch class, is minor)."""
    keys = (reference, estimate)
    names = (f"{_TONICS[tonic]} {'minor' if minor else 'major'}" for tonic, minor in keys)
    return float(weighted_score(*names))
