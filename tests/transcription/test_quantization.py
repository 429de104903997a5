"""Rhythm quantization of notes with known positions and random timing errors."""

from itertools import pairwise

import numpy as np
import pytest

from sepmelody.transcription.notes.tuning import NoteSequence
from sepmelody.transcription.rhythm.grid import EIGHTH_TICKS, QUARTER_TICKS, BeatGrid, Metre
from sepmelody.transcription.rhythm.quantization import (
    compute_notation_cost,
    quantize_notes,
    select_quantizable_notes,
)
from sepmelody.types import Note

DOTTED_QUARTER_TICKS = 3 * EIGHTH_TICKS
EIGHTHS = [0, 1, 1.5, 2, 2.5, 3.5, 4, 5, 5.5, 6, 6.5, 7]


def generate_notes(positions, tempo, repeat_count=4, lag_s=0.0, jitter_s=0.015):
    """Return legato notes that repeat the 8-beat pattern ``positions``, and the beat times."""
    positions = np.add.outer(8 * np.arange(repeat_count), positions).ravel()
    rng, period_s = np.random.default_rng(0), 60 / tempo
    onsets_s = np.append(positions, 8 * repeat_count) * period_s + lag_s
    onsets_s += rng.normal(0, jitter_s, len(onsets_s))
    notes = [Note(onset_s, next_s - 0.05, 60) for onset_s, next_s in pairwise(onsets_s)]
    return notes, period_s * np.arange(8 * repeat_count + 4)


def get_pattern_positions(melody, beat_ticks=QUARTER_TICKS):
    return [note.start / beat_ticks for note in melody.notes if note.start < 8 * beat_ticks]


@pytest.mark.parametrize("lag_s", [-0.04, 0, 0.07])
@pytest.mark.parametrize(
    ("positions", "tempo"),
    [
        (EIGHTHS, 150),
        ([0, 0.25, 0.5, 1, 1.75, 2.5, 3, 3.25, 3.75, 4.5, 5, 5.5, 5.75, 6], 85),
        ([0, 1, 1.5, 2, 2 + 1 / 3, 2 + 2 / 3, 3, 3.5, 4, 5, 5.5, 6, 6.5, 7], 100),
        ([0, 1, 1.5, 2, 2 + 2 / 3, 3 + 1 / 3, 4, 4.5, 5, 5.5, 6, 6.5, 7], 100),
    ],
    ids=["eighths", "sixteenths", "triplets", "quarter triplets"],
)
def test_quantize_notes_recovers_positions(positions, tempo, lag_s):
    melody = quantize_notes(*generate_notes(positions, tempo, lag_s=lag_s), QUARTER_TICKS, 16)
    assert get_pattern_positions(melody) == pytest.approx(positions)
    assert not melody.swing


@pytest.mark.parametrize("tempo", [80, 120, 160])
def test_swung_eighths_are_notated_as_equal_eighths(tempo):
    notes, beats = generate_notes([position + position % 1 / 3 for position in EIGHTHS], tempo)
    melody = quantize_notes(notes, beats, QUARTER_TICKS, 16)
    assert melody.swing
    assert get_pattern_positions(melody) == EIGHTHS


def test_swing_false_overrides_late_offbeats():
    notes, beats = generate_notes([position + position % 1 / 4 for position in EIGHTHS], 150)
    assert quantize_notes(notes, beats, QUARTER_TICKS, 16).swing
    melody = quantize_notes(notes, beats, QUARTER_TICKS, 16, swing=False)
    assert not melody.swing
    assert get_pattern_positions(melody) == EIGHTHS


def test_swing_true_quantizes_to_eighths_and_triplets():
    positions = [0, 2 / 3, 1, 4 / 3, 5 / 3, 2, 3.6, 4, 4.7, 5, 6]
    notes, beats = generate_notes(positions, 80, jitter_s=0.04)
    melody = quantize_notes(notes, beats, QUARTER_TICKS, 16, swing=True)
    assert melody.swing
    expected = [0, 0.5, 1, 4 / 3, 5 / 3, 2, 3.5, 4, 4.5, 5, 6]
    assert get_pattern_positions(melody) == pytest.approx(expected)


def test_compound_time_quantizes_to_eighths():
    positions = [0, 2 / 3, 1, 4 / 3, 5 / 3, 2, 3, 11 / 3, 4, 5, 16 / 3, 17 / 3, 6]
    melody = quantize_notes(*generate_notes(positions, 67, jitter_s=0.03), DOTTED_QUARTER_TICKS, 16)
    assert get_pattern_positions(melody, DOTTED_QUARTER_TICKS) == pytest.approx(positions)
    assert not melody.swing


def test_jitter_causes_no_sixteenths_or_short_rests():
    notes, beats = generate_notes(EIGHTHS, 130, repeat_count=8, jitter_s=0.035)
    quantized = quantize_notes(notes, beats, QUARTER_TICKS, 16).notes
    assert np.mean([note.start % EIGHTH_TICKS > 0 for note in quantized]) < 0.03
    assert all(note.end == next_note.start for note, next_note in pairwise(quantized))


@pytest.mark.parametrize(
    ("beat_ticks", "swing"),
    [(QUARTER_TICKS, False), (QUARTER_TICKS, True), (DOTTED_QUARTER_TICKS, False)],
)
@pytest.mark.parametrize("finest", [4, 8, 16, 32])
@pytest.mark.parametrize("mean_interval_s", [0.01, 0.2, 0.6])
def test_random_notes_are_all_quantized_and_selection_satisfies_finest(
    beat_ticks, swing, finest, mean_interval_s
):
    rng = np.random.default_rng(finest)
    spans_s = np.cumsum(rng.exponential(mean_interval_s / 2, 240)).reshape(-1, 2) - 1
    notes = [Note(*span_s, int(rng.integers(50, 70))) for span_s in spans_s.tolist()]
    beats = np.cumsum(rng.uniform(0.55, 0.65, 40))  # the notes extend beyond both ends
    quantized = quantize_notes(notes, beats, beat_ticks, finest, swing).notes
    expected = [*enumerate(note.midi for note in notes)]
    assert [(note.source_index, note.midi) for note in quantized] == expected
    ticks = np.array([note[:2] for note in quantized])
    assert (ticks[:, 1] > ticks[:, 0]).all() and (ticks[1:, 0] >= ticks[:-1, 1]).all()
    for beat in np.unique(ticks // beat_ticks):
        boundaries = ticks[ticks // beat_ticks == beat]
        is_binary, is_triplet = not (boundaries % 3).any(), not (boundaries % 8).any()
        assert is_binary or (beat_ticks == QUARTER_TICKS and is_triplet)

    grid = BeatGrid(beats, np.arange(0, 40, 2), Metre(2, beat_ticks), 100, swing)
    notes = NoteSequence.from_notes(notes).notes
    subset = [notes[index] for index in select_quantizable_notes(notes, grid, finest)]
    quantized = quantize_notes(subset, beats, beat_ticks, finest, swing).notes
    assert min(note.end - note.start for note in quantized) >= 4 * QUARTER_TICKS // finest


@pytest.mark.parametrize("tempo", [90, 120, 160])
@pytest.mark.parametrize(
    ("period_ratio", "beat_ticks"),
    [
        (2, QUARTER_TICKS),
        (0.5, QUARTER_TICKS),
        (1, DOTTED_QUARTER_TICKS),
        (1.5, DOTTED_QUARTER_TICKS),
    ],
)
def test_reference_grid_has_lowest_notation_cost(tempo, period_ratio, beat_ticks):
    notes, beats = generate_notes(EIGHTHS, tempo)
    reference_cost = compute_notation_cost(notes, beats, QUARTER_TICKS)
    assert reference_cost < compute_notation_cost(notes, beats * period_ratio, beat_ticks)
