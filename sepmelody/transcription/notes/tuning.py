"""Tuning estimation, and the rounding of measured pitches to semitones in that tuning."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sepmelody.types import Array, Note

_INTONATION_STD_SEMITONES = 0.3
_REFERENCE_TUNING_WEIGHT = 0.15  # relative to 1 for notes that all have the same offset


class NoteSequence(NamedTuple):
    """Monophonic notes in time order, with their tuning."""

    notes: Sequence[Note]  # at integer MIDI numbers, relative to the singer's tuning
    measured_midi: Array  # each note's pitch before rounding
    tuning: float  # semitones from concert pitch

    @classmethod
    def from_pitches(cls, spans_s: Array, midi: Array, reference: float | None = None) -> Self:
        """Estimate the tuning of notes at ``spans_s`` (notes, 2), and round ``midi`` (notes,)."""
        weights = np.minimum(spans_s[:, 1] - spans_s[:, 0], 1)
        tuning = _estimate_tuning(midi, weights, reference)
        rounded = _round_pitches(midi - shrink_tuning(tuning), weights)
        return cls(build_notes(spans_s, rounded), midi, tuning)

    @classmethod
    def from_notes(cls, notes: Sequence[Note]) -> Self:
        """Sort ``notes``, truncate each at the next onset, and round their pitches."""
        rows = np.reshape(sorted(notes), (-1, 3)).astype(float)
        rows[:-1, 1] = np.minimum(rows[:-1, 1], rows[1:, 0])
        rows = rows[rows[:, 1] > rows[:, 0]]
        return cls.from_pitches(rows[:, :2], rows[:, 2])

    @property
    def intonation(self) -> Array:
        """Each note's deviation from its MIDI number in the shrunk tuning, within 49 cents."""
        midi = self.measured_midi - shrink_tuning(self.tuning)
        return np.clip(midi - [note.midi for note in self.notes], -0.49, 0.49).round(2)


def build_notes(spans_s: Array, midi: Array) -> list[Note]:
    """Return notes with ``spans_s`` (notes, 2) rounded to the precision of the stored files."""
    rows = zip(spans_s.round(4).tolist(), midi.tolist(), strict=True)
    return [Note(onset_s, offset_s, pitch) for (onset_s, offset_s), pitch in rows]


def shrink_tuning(tuning: float) -> float:
    """Shrink a small ``tuning`` toward 0: it is more often intonation than a reference pitch."""
    return tuning * min((tuning / 0.33) ** 2, 1)


def _estimate_tuning(midi: Array, weights: Array, reference: float | None) -> float:
    """Return the circular mean of ``midi`` modulo 1, with the tuning ``reference`` as a prior."""
    center, prior = (0.0, 0.0) if reference is None else (reference, _REFERENCE_TUNING_WEIGHT)
    mean = np.sum(weights * np.exp(2j * np.pi * (midi - center))) / (weights.sum() + 1e-9)
    return center + float(np.angle(mean + prior) / (2 * np.pi))


def _round_pitches(midi: Array, weights: Array) -> Array:
    """Round to the most probable semitone, with the song's pitch class histogram as the prior."""
    histogram = np.bincount(np.rint(midi).astype(int) % 12, weights, 12) + 1
    candidates = np.floor(midi).astype(int)[:, None] + np.arange(2)
    errors = (candidates - midi[:, None]) / _INTONATION_STD_SEMITONES
    log_posterior = np.log(histogram[candidates % 12]) - 0.5 * errors**2
    return candidates[np.arange(len(midi)), log_posterior.argmax(1)]
