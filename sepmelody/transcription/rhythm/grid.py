"""The metre and the beat grid of a score, and conversions between seconds and beats."""

from typing import NamedTuple, Self

import numpy as np

from sepmelody.types import Array

QUARTER_TICKS = 24  # resolves both 32nd notes and triplets
EIGHTH_TICKS = QUARTER_TICKS // 2
SIXTEENTH_TICKS = QUARTER_TICKS // 4
THIRTY_SECOND_TICKS = QUARTER_TICKS // 8


class Metre(NamedTuple):
    """A time signature. In 6/8, 9/8 and 12/8, a beat is a dotted quarter."""

    beats_per_bar: int
    beat_ticks: int = QUARTER_TICKS

    @classmethod
    def from_string(cls, name: str) -> Self:
        numerator, denominator = map(int, name.split("/"))
        return cls(numerator) if denominator == 4 else cls(numerator // 3, 3 * EIGHTH_TICKS)

    @property
    def is_compound(self) -> bool:
        return self.beat_ticks != QUARTER_TICKS

    @property
    def bar_ticks(self) -> int:
        return self.beats_per_bar * self.beat_ticks

    @property
    def signature(self) -> tuple[int, int]:
        """The numerator and the denominator."""
        return (3 * self.beats_per_bar, 8) if self.is_compound else (self.beats_per_bar, 4)

    def __str__(self) -> str:
        return "{}/{}".format(*self.signature)


class BeatGrid(NamedTuple):
    """The beats and bars of a score. Both extend beyond each end of the song."""

    beats: Array  # in seconds
    bar_starts: Array  # indices into `beats`; an irregular bar may be shorter than the metre's
    metre: Metre
    tempo: float  # beats per minute
    swing: bool | None = None  # whether the accompaniment's eighths are swung; None if unknown

    @property
    def downbeats(self) -> Array:
        """The start of each bar, in seconds."""
        return self.beats[self.bar_starts]


def convert_to_beats(times_s: Array, beats: Array) -> Array:
    """Return ``times_s`` as fractional indices into ``beats``, extrapolating at both ends."""
    index = np.clip(np.searchsorted(beats, times_s) - 1, 0, len(beats) - 2)
    return index + (times_s - beats[index]) / (beats[index + 1] - beats[index])


def convert_to_seconds(positions: Array, beats: Array) -> Array:
    """Invert :func:`convert_to_beats`."""
    index = np.clip(np.floor(positions).astype(int), 0, len(beats) - 2)
    return beats[index] + (positions - index) * (beats[index + 1] - beats[index])
