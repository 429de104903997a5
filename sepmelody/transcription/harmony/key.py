"""Keys and pitch spelling. Both are represented by positions on the line of fifths, with C at 0."""

from typing import NamedTuple, Self

import numpy as np

from sepmelody.errors import SettingsError
from sepmelody.settings import KEY_NAME
from sepmelody.types import Array

_LETTERS = "FCGDAEB"
# The percentage of a melody's notes at each interval above the tonic.
_MAJOR_PROFILE = np.array([20, 0.3, 14, 0.6, 18, 11, 0.6, 18, 0.4, 10, 1, 6])
_MINOR_PROFILE = np.array([20, 0.4, 13, 17, 0.5, 12, 0.4, 19, 6, 1.2, 7, 3])


class PitchSpelling(NamedTuple):
    """A notated pitch. ``alter`` is 1 for a sharp and -1 for a flat."""

    letter: str
    alter: int
    octave: int


class Key(NamedTuple):
    """A key signature and its mode."""

    fifths: int  # the number of sharps; negative for flats
    minor: bool = False

    @classmethod
    def from_tonic(cls, tonic: int, minor: bool) -> Self:
        """Return the key on the pitch class ``tonic`` that has the fewest sharps or flats."""
        return cls((7 * tonic - 3 * minor + 5) % 12 - 5, minor)

    @classmethod
    def from_string(cls, name: str) -> Self:
        """Parse a name such as ``Eb`` or ``F# minor``."""
        match = KEY_NAME.fullmatch(name)
        if match is None:
            raise SettingsError(f"{name!r} is not a key. Expected a name like 'Eb' or 'F# minor'.")
        letter, sign, mode = match.groups("")
        minor = mode != "M" and mode.lower() in ("m", "min", "minor")
        accidental = "" if not sign else "#" if sign in ("#", "♯", "sharp") else "b"
        key = cls(parse_pitch_name(letter.upper() + accidental) - 3 * minor, minor)
        return key if abs(key.fifths) <= 7 else cls.from_tonic(key.tonic, minor)

    @property
    def tonic(self) -> int:
        """The tonic's pitch class, with C at 0."""
        return 7 * (self.fifths + 3 * self.minor) % 12

    @property
    def tonic_name(self) -> str:
        """The tonic as a letter, with ``#`` or ``b``."""
        return format_pitch_name(self.fifths + 3 * self.minor)

    @property
    def profile(self) -> Array:
        """The probability of each pitch class in a melody in this key."""
        profile = _MINOR_PROFILE if self.minor else _MAJOR_PROFILE
        return np.roll(profile / profile.sum(), self.tonic)

    @property
    def membership(self) -> Array:
        """Each pitch class's membership of the scale, in [0, 1]. Minor includes both sevenths."""
        profile = _MINOR_PROFILE if self.minor else _MAJOR_PROFILE
        return np.roll(np.minimum(profile / 5, 1), self.tonic)

    def transpose_by(self, semitones: int) -> Self:
        return self if semitones % 12 == 0 else self.from_tonic(self.tonic + semitones, self.minor)

    def spell_pitch(self, midi: int) -> PitchSpelling:
        """Return the spelling nearest the key on the line of fifths, with no double accidental."""
        letter, alter = spell_fifths(convert_to_fifths(midi, self.fifths - 3 + self.minor))
        return PitchSpelling(letter, alter, (midi - alter) // 12 - 1)

    def get_alteration(self, letter: str) -> int:
        """Return the alteration that the key signature applies to ``letter``."""
        return (self.fifths - _LETTERS.index(letter) + 6) // 7

    def __str__(self) -> str:
        return f"{self.tonic_name} {'minor' if self.minor else 'major'}"


def convert_to_fifths(pitch: int, min_fifths: int) -> int:
    """Return the position of ``pitch`` among the 12 from ``min_fifths``, kept within Fb to B#."""
    min_fifths = min(max(min_fifths, -8), 1)
    return (7 * pitch - min_fifths) % 12 + min_fifths


def spell_fifths(fifths: int) -> tuple[str, int]:
    """Return the letter and the alteration at the position ``fifths``."""
    alter, index = divmod(fifths + 1, 7)
    return _LETTERS[index], alter


def format_pitch_name(fifths: int) -> str:
    """Return the name, such as ``F#`` or ``Bb``, at the position ``fifths``."""
    letter, alter = spell_fifths(fifths)
    return letter + "#" * alter + "b" * -alter


def parse_pitch_name(name: str) -> int:
    """Invert :func:`format_pitch_name`."""
    return _LETTERS.index(name[0]) - 1 + 7 * (name[1:].count("#") - name[1:].count("b"))
