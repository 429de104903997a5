"""Chord symbols, parsed from Harte's syntax or from lead-sheet notation."""

import re
from typing import NamedTuple, Self

from sepmelody.errors import AnnotationError
from sepmelody.transcription.harmony.chords import NO_CHORD, spell_chord_root
from sepmelody.transcription.harmony.key import Key, format_pitch_name, parse_pitch_name

# Harte shorthand -> (MusicXML kind, printed suffix, other accepted suffixes...)
_CHORD_KINDS = {
    "maj": ("major", "", "M", "major"),
    "min": ("minor", "m", "-", "mi", "minor"),
    "dim": ("diminished", "dim", "o", "°"),
    "aug": ("augmented", "aug", "+"),
    "7": ("dominant", "7", "dom7"),
    "maj7": ("major-seventh", "maj7", "M7", "Maj7", "ma7", "Δ7", "Δ"),
    "min7": ("minor-seventh", "m7", "mi7", "-7"),
    "dim7": ("diminished-seventh", "dim7", "o7", "°7"),
    "hdim7": ("half-diminished", "m7♭5", "m7b5", "ø7", "ø"),
    "minmaj7": ("major-minor", "m(maj7)", "mmaj7", "mM7"),
    "maj6": ("major-sixth", "6"),
    "min6": ("minor-sixth", "m6", "-6"),
    "9": ("dominant-ninth", "9"),
    "maj9": ("major-ninth", "maj9", "M9", "Maj9", "Δ9"),
    "min9": ("minor-ninth", "m9", "-9"),
    "11": ("dominant-11th", "11"),
    "maj11": ("major-11th", "maj11", "M11"),
    "min11": ("minor-11th", "m11"),
    "13": ("dominant-13th", "13"),
    "maj13": ("major-13th", "maj13", "M13"),
    "min13": ("minor-13th", "m13"),
    "sus2": ("suspended-second", "sus2"),
    "sus4": ("suspended-fourth", "sus4", "sus"),
    "5": ("power", "5"),
}
_QUALITIES = {alias: name for name, kind in _CHORD_KINDS.items() for alias in (name, *kind[1:])}
_LABEL = re.compile(r"([A-G][#b]?)(:?)(.*?)(?:/(?:([A-Ga-g][#b]?)|([#b]?)([1-79]|1[13])))?")
# In lead-sheet notation, a slash before these introduces a tension (6/9, m7/b5), not a bass note.
_SLASH_TENSION = re.compile(r"[A-G](?:[#b]?+[^:/][^:]*/(?:[#b]?(?:9|11|13)|[#b]5)|[#b]?:m?6/9)")
_MODIFIER = re.compile(
    r"[(),/]*+(?:(?P<operation>add|no|omit|\*|maj|M|sus)?(?P<accidental>[-+#b]?)"
    r"(?P<degree>1[13]|[1-79])|(?P<name>sus|alt|aug|\+))\)*+"
)
_EXTENSION = re.compile(rf"(?:{_MODIFIER.pattern})*+")  # as in 7sus4, add9 or 7(#9)
_NAMED_MODIFIERS = {"sus": "sus4", "alt": "#5b9#9", "aug": "#5", "+": "#5"}
_SEVENTH = re.compile(r"(?P<major>maj|M|#7)|7")
_TRIAD_MODIFIERS = {"maj": "", "min": "b3", "dim": "b3b5", "aug": "#5", "5": "no3"}
_TRIAD_MODIFIERS |= {"sus2": "sus2", "sus4": "sus4", "maj6": "add6", "min6": "b3add6"}
_ALTERATIONS = {"": 0, "#": 1, "+": 1, "b": -1, "-": -1}
_NO_CHORD_LABELS = (NO_CHORD, "X", "NC", "N.C.", "N.C")  # X is Harte's unknown chord


class ChordSymbol(NamedTuple):
    """A printed chord. ``root`` and ``bass`` are positions on the line of fifths, with C at 0."""

    root: int | None  # None for "no chord"
    quality: str = "maj"
    bass: int | None = None
    extension: str = ""  # printed after the quality

    @classmethod
    def from_label(cls, label: str) -> Self:
        """Parse a label such as ``F#:min7/b3`` or ``F#m7/A``."""
        text = "".join(label.replace("♯", "#").replace("♭", "b").split())
        if text.upper() in _NO_CHORD_LABELS:
            return cls(None)
        text = text[:1].upper() + text[1:]
        if match := _LABEL.fullmatch(text):
            root_name, colon, suffix, bass_name, accidental, degree = match.groups()
            root = parse_pitch_name(root_name)
            bass = parse_pitch_name(bass_name.capitalize()) if bass_name else None
            if degree and _SLASH_TENSION.fullmatch(text):
                suffix += f"/{accidental}{degree}"
            elif degree:  # of the major scale on the root
                bass = root + parse_pitch_name("CDEFGAB"[(int(degree) - 1) % 7] + accidental)
            if colon:
                suffix = _convert_harte_intervals(suffix)
            for alias in sorted(filter(suffix.startswith, _QUALITIES), key=len, reverse=True):
                if _EXTENSION.fullmatch(extension := suffix.removeprefix(alias)):
                    return cls(root, _QUALITIES[alias], _simplify_spelling(bass), extension)
        raise AnnotationError(f"{label[:40]!r} is not a chord label such as F#:min7, Bb or Am/C")

    def transpose_by(self, semitones: int, key: Key) -> Self:
        """Return the transposed chord, spelled for ``key``."""
        if self.root is None:
            return self
        pitch_class = (7 * self.root + semitones) % 12
        root = parse_pitch_name(spell_chord_root(pitch_class, self.quality, key))
        bass = None if self.bass is None else self.bass + root - self.root
        return self._replace(root=root, bass=_simplify_spelling(bass))

    @property
    def suffix(self) -> str:
        """The text printed after the root."""
        return _CHORD_KINDS[self.quality][1] + self.extension.replace("b", "♭").replace("#", "♯")

    def to_musicxml(self) -> tuple[str, list[tuple[int, int, str]]]:
        """Return the MusicXML kind, and ``extension`` as (value, alteration, type) degrees."""
        quality = self.quality
        extension = _MODIFIER.sub(lambda m: _NAMED_MODIFIERS.get(m["name"], m[0]), self.extension)
        # Programs disagree on the size of an added seventh, so it is expressed by the kind.
        if quality in _TRIAD_MODIFIERS and (seventh := _SEVENTH.search(extension)):
            extension = _TRIAD_MODIFIERS[quality] + re.sub(r"[b#-]7", "7", extension)
            quality = "maj7" if seventh["major"] else "7"
        highest = int(re.sub(r"\D", "", quality) or 5)
        has_third = quality not in ("5", "sus2", "sus4")
        chord_degrees = {1, 5, highest, *range(7, highest, 2), *[3] * has_third}
        degrees = []
        for match in _MODIFIER.finditer(extension):
            degree, alteration = int(match["degree"]), _ALTERATIONS[match["accidental"]]
            if match["operation"] == "sus" and has_third:
                degrees.append((3, 0, "subtract"))
            if match["operation"] in ("no", "omit", "*"):
                degrees.append((degree, 0, "subtract"))
            elif degree not in chord_degrees:
                degrees.append((degree, alteration, "add"))
            elif alteration:
                degrees.append((degree, alteration, "alter"))
        return _CHORD_KINDS[quality][0], degrees

    def __str__(self) -> str:
        if self.root is None:
            return "N.C."
        bass = "" if self.bass is None else f"/{format_pitch_name(self.bass)}"
        return format_pitch_name(self.root) + self.suffix + bass


def _convert_harte_intervals(suffix: str) -> str:
    """Rewrite Harte's interval list, in which 7 is major and no shorthand means no triad."""
    suffix = re.sub(r"(?<=[(,])7(?=[,)])", "maj7", suffix)
    if suffix == "1" or suffix.startswith("("):
        suffix += "".join(f"no{n}" for n in (3, 5) if not re.search(rf"(?<!\d){n}", suffix))
    return suffix


def _simplify_spelling(fifths: int | None) -> int | None:
    """Replace a double sharp or double flat by its enharmonic equivalent."""
    return fifths if fifths is None or -8 <= fifths <= 12 else (fifths + 5) % 12 - 5
