"""The chord vocabulary, and its labels in Harte's (2005) syntax."""

from typing import NamedTuple

from sepmelody.transcription.harmony.key import Key, convert_to_fifths, format_pitch_name

NO_CHORD = "N"
QUALITIES = {
    "maj": (0, 4, 7),
    "min": (0, 3, 7),
    "7": (0, 4, 7, 10),
    "min7": (0, 3, 7, 10),
    "maj7": (0, 4, 7, 11),
    "sus4": (0, 5, 7),
    "dim": (0, 3, 6),
}
"""The intervals above the root in semitones, by Harte's shorthand."""


class Chord(NamedTuple):
    """A chord of the accompaniment, at the pitch of the recording."""

    start_s: float
    end_s: float
    label: str  # in Harte's syntax, such as "F#:min7" or "C:maj/3"; "N" is no chord


def spell_chord_root(root: int, quality: str, key: Key) -> str:
    """Spell the pitch class ``root`` for ``key``: Bb in C major, but A# for A#dim in G major."""
    # A minor third is three fifths below its root, so such roots are spelled on the sharp side.
    sharp_bias = 4 if "dim" in quality else 2 * quality.startswith("min")
    fifths = convert_to_fifths(root, key.fifths - 5 + sharp_bias + 2 * key.minor)
    # Fb, Cb, E# and B# are used only for a diatonic note or a leading tone.
    if not -7 < fifths < 11 and not -1 <= fifths - key.fifths <= 5 and "dim" not in quality:
        fifths = convert_to_fifths(root, -1)
    return format_pitch_name(fifths)


def format_chord_label(root: int, quality: str, key: Key) -> str:
    """Return a label such as ``F#:min7``."""
    return f"{spell_chord_root(root, quality, key)}:{quality}"
