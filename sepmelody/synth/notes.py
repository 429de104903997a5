"""Random melodies, and the conversion of notes to control frames."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from sepmelody.synth.oscillator import CONTROL_RATE
from sepmelody.types import Array, Note

MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11)


def degree_to_midi(tonic: float, degree: int) -> float:
    octave, step = divmod(degree, len(MAJOR_SCALE))
    return tonic + 12 * octave + MAJOR_SCALE[step]


def generate_melody(duration_s: float, tonic: float, beat_s: float, rng: Generator) -> list[Note]:
    """Return a random walk with rests on the major scale, within an octave of ``tonic``."""
    notes: list[Note] = []
    onset_s, degree = 0.0, int(rng.integers(-3, 5))
    while onset_s < duration_s:
        length_s = beat_s * rng.choice([0.5, 1, 1.5, 2, 4], p=[0.35, 0.33, 0.1, 0.15, 0.07])
        if not notes or rng.random() > 0.15:
            notes.append(Note(onset_s, onset_s + length_s, degree_to_midi(tonic, degree)))
        degree = int(np.clip(degree + round(rng.normal(0, 1.8)), -4, 6))
        onset_s += length_s
    return notes


def rasterize_notes(notes: Sequence[Note], frame_count: int) -> tuple[Array, Array, Array, Array]:
    """Return the index, pitch, elapsed time and activity of the sorted ``notes``, per frame."""
    onsets, offsets, midi = np.array(notes).T
    times = np.arange(frame_count) / CONTROL_RATE
    index = np.clip(np.searchsorted(onsets, times, side="right") - 1, 0, None)
    is_active = (times >= onsets[index]) & (times < offsets[index])
    return index, midi[index], np.clip(times - onsets[index], 0, None), is_active
