"""Formatting, parsing and validation of ``notes.csv``, ``chords.lab`` and ``words.csv``."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from unicodedata import normalize

import numpy as np

from sepmelody.dsp.pitch import hz_to_midi, midi_to_hz
from sepmelody.errors import AnnotationError
from sepmelody.io.table import AnnotationTable, read_table
from sepmelody.transcription.harmony.chords import Chord
from sepmelody.transcription.harmony.key import parse_pitch_name
from sepmelody.transcription.lyrics.words import Syllable, Word
from sepmelody.transcription.notation.chord_symbols import ChordSymbol
from sepmelody.transcription.types import SongAnalysis
from sepmelody.types import Array, Note, PathName

_NOTES_HEADER = "onset_s,offset_s,midi,note,sung_hz"
_NOTE_COLUMNS = (("onset", "start"), ("offset", "end", "duration"))  # accepted titles per column
_CHORD_COLUMNS = (("start", "onset"), ("end", "offset"))
_WORD_COLUMNS = (("onset", "start"), ("offset", "end"))
_WORD_TITLES = ("word", "words", "text", "lyric", "lyrics")
_ALTERATIONS = {
    name: alteration
    for alteration, names in enumerate(
        ["bb ♭♭ 𝄫", "b ♭ flat", "♮ natural", "# ♯ sharp", "## ♯♯ x 𝄪"], -2
    )
    for name in names.split()
}
_PITCH_NAME = re.compile(rf"(?i)([A-G])[- ]?({'|'.join(_ALTERATIONS)})? ?(\d?)")
_MIN_MIDI, _MAX_MIDI = 12, 127  # MusicXML cannot represent pitches below C0
_END_TOLERANCE_S = 2.0  # by which a note may extend beyond the song
_FORMULA = re.compile(r"(?=[-=+@].)")  # spreadsheets evaluate this unless an apostrophe precedes it
_ESCAPE = re.compile(rf"^'{_FORMULA.pattern}")


def format_notes(analysis: SongAnalysis) -> str:
    columns = analysis.notes, analysis.intoned_midi, midi_to_hz(analysis.measured_midi)
    rows = (
        f"{round(onset_s, 6)},{round(offset_s, 6)},{midi:.2f},{round(note)},{hz:.2f}\n"
        for (onset_s, offset_s, note), midi, hz in zip(*columns, strict=True)
    )
    return f"{_NOTES_HEADER}\n{''.join(rows)}"


def read_notes(path: PathName, analysis: SongAnalysis) -> SongAnalysis:
    """Return ``analysis`` with its notes replaced by those in ``path``."""
    table = read_table(path, *_NOTE_COLUMNS)
    if not table.rows and not table.header:
        raise AnnotationError(f"{path}: is empty. It requires the header {_NOTES_HEADER}.")
    if not table.rows:
        return replace_notes(analysis, [])
    onset_column, offset_column = table.find_columns(*_NOTE_COLUMNS)
    onsets, offsets = table.parse_seconds(onset_column), table.parse_seconds(offset_column)
    if table.has_title(offset_column, "duration"):
        offsets = onsets + offsets
    midi_column, note_column, hz_column = _find_pitch_columns(table, offset_column)
    hz = np.zeros(len(onsets)) if hz_column is None else table.parse_numbers(hz_column, missing=0)
    original, original_midi = _find_original_pitches(analysis, onsets, hz)
    midi, midi_spellings = _parse_pitches(table, midi_column, original)
    rounded, note_spellings = _parse_pitches(table, note_column, original)
    # The edited column takes precedence. Rounding by a spreadsheet is not an edit.
    decimals = next((count for count in (0, 1) if not np.any(abs(midi.round(count) - midi) > 0)), 2)
    is_unedited = np.abs(midi - original_midi) <= 0.5 * 10**-decimals + 0.006
    midi = np.where(is_unedited, original, midi)
    use_midi = np.isnan(rounded) | ((rounded == original) & (np.abs(midi - original) > 0.5))
    pitches = np.where(use_midi, midi, rounded)
    notes = list(map(Note, onsets.tolist(), offsets.tolist(), pitches.tolist(), strict=True))
    rows_by_onset: dict[float, int] = {}
    for row, note in enumerate(notes):
        if (first_row := rows_by_onset.setdefault(note.onset_s, row)) != row:
            cause = f"line {table.line_numbers[first_row]} also starts at {note.onset_s:g} s"
            raise table.make_error(row, cause)
        if cause := _find_note_error(note, analysis.duration_s):
            raise table.make_error(row, cause)
    spellings = {
        notes[row].onset_s: fifths for row, fifths in (midi_spellings | note_spellings).items()
    }
    analysis = replace(analysis, spellings=list((dict(analysis.spellings) | spellings).items()))
    return replace_notes(analysis, notes, hz_to_midi(np.where(hz > 0, hz, np.nan)))


def replace_notes(
    analysis: SongAnalysis, notes: Sequence[Note], measured_midi: Array | None = None
) -> SongAnalysis:
    """Return ``analysis`` with ``notes`` validated, sorted, rounded and truncated at overlaps."""
    notes = [Note(*map(float, note)) for note in notes]
    for note in notes:
        if cause := _find_note_error(note, analysis.duration_s):
            raise AnnotationError(f"Invalid note at {note.onset_s:g} s: {cause}.")
    order = sorted(range(len(notes)), key=notes.__getitem__)
    trimmed = []
    for (onset_s, offset_s, midi), next_note in pairwise([*sorted(notes), Note(np.inf, np.inf, 0)]):
        if onset_s == next_note.onset_s:
            raise AnnotationError(f"Two notes start at {onset_s:g} s. A melody must be monophonic.")
        trimmed.append(Note(onset_s, min(offset_s, next_note.onset_s), round(midi)))
    measured = np.full(len(notes), np.nan) if measured_midi is None else measured_midi[order]
    nominal = np.array([note.midi for note in trimmed]) + analysis.tuning
    measured = np.where(np.isnan(measured), nominal, measured)
    return replace(analysis, notes=trimmed, measured_midi=measured)


def _find_note_error(note: Note, duration_s: float) -> str:
    if not 0 <= note.onset_s < note.offset_s:
        return f"expected 0 <= onset < offset, got {note.onset_s:g} and {note.offset_s:g} s"
    if note.offset_s > duration_s + _END_TOLERANCE_S:
        return f"the offset is {note.offset_s:g} s, but the song lasts {duration_s:.1f} s"
    if not _MIN_MIDI <= note.midi <= _MAX_MIDI:
        return f"the pitch must be a name such as F#4 or a MIDI number, {_MIN_MIDI} to {_MAX_MIDI}"
    return ""


def _find_pitch_columns(table: AnnotationTable, offset_column: int) -> list[int | None]:
    """Return the ``midi``, ``note`` and ``sung_hz`` columns, ignoring those that a user added."""
    if not table.header:
        return [offset_column + 1, offset_column + 2, offset_column + 3]

    def find_column(*names: str, qualifiers: Collection[str]) -> int | None:
        header = [title if set(title) <= {*names, *qualifiers} else [] for title in table.header]
        return replace(table, header=header).find_column(*names)

    midi = find_column("midi", qualifiers=("note", "pitch", "number", "value"))
    # Next to a MIDI column, "note number" is a row counter.
    note = find_column(
        "note", "pitch", qualifiers=("name", "number") if midi is None else ("name",)
    )
    return [midi, note, table.find_column("sung")]


def _find_original_pitches(analysis: SongAnalysis, onsets: Array, hz: Array) -> Array:
    """Return the rows' unedited ``note`` and ``midi`` values, with shape (2, rows).

    The ``sung_hz`` value identifies a row that was moved or copied.
    """
    if not analysis.notes:
        return np.full((2, len(onsets)), np.nan)
    original_onsets, _, pitches = np.array(analysis.notes).T
    nearest = np.interp(onsets, original_onsets, np.arange(len(pitches))).round().astype(int)
    original_hz = midi_to_hz(analysis.measured_midi).round(2)
    index_by_hz = {value: index for index, value in enumerate(original_hz)}
    matched = [index_by_hz.get(hz[row], index) for row, index in enumerate(nearest)]
    indices = np.where(original_hz[nearest] == hz, nearest, matched)
    return np.stack([pitches, analysis.intoned_midi])[:, indices]


def _parse_pitches(
    table: AnnotationTable, column: int | None, original: Array
) -> tuple[Array, dict[int, int]]:
    """Return MIDI numbers and, by row, the position of each pitch name on the line of fifths.

    A name without an octave takes the one nearest ``original``.
    """
    if column is None:
        return np.full(len(table.rows), np.nan), {}
    names = [_PITCH_NAME.fullmatch(cell) for cell in table.get_cells(column)]
    numeric_rows = [[] if name else row for name, row in zip(names, table.rows, strict=True)]
    pitches = replace(table, rows=numeric_rows).parse_numbers(column, missing=np.nan)
    spellings = {}
    for row, name in enumerate(names):
        if name:
            natural = parse_pitch_name(name[1].upper())
            alteration = _ALTERATIONS[name[2].lower()] if name[2] else 0
            semitones = 7 * natural % 12 + alteration
            octave = int(name[3]) + 1 if name[3] else np.rint((original[row] - semitones) / 12)
            pitches[row] = semitones + 12 * octave
            spellings[row] = natural + 7 * alteration
    return pitches, spellings


def format_chords(chords: Sequence[Chord]) -> str:
    """Return ``chords.lab``, in the format of mir_eval, Sonic Visualiser and Audacity."""
    return "".join(f"{start_s:.3f}\t{end_s:.3f}\t{label}\n" for start_s, end_s, label in chords)


def read_chords(path: PathName, analysis: SongAnalysis) -> SongAnalysis:
    """Return ``analysis`` with its chords replaced by those in ``path``."""
    table = read_table(path, *_CHORD_COLUMNS)
    if not table.rows:
        return replace(analysis, chords=[])
    columns = table.find_columns(*_CHORD_COLUMNS)
    starts, ends = (table.parse_seconds(column).tolist() for column in columns)
    labels = ["".join(row[max(columns) + 1 :]) for row in table.rows]
    chords = list(map(Chord, starts, ends, labels, strict=True))
    for row, chord in enumerate(chords):
        if cause := _find_chord_error(chord, analysis.duration_s):
            raise table.make_error(row, cause)
    return replace(analysis, chords=sorted(chords))


def replace_chords(analysis: SongAnalysis, chords: Sequence[Chord]) -> SongAnalysis:
    """Return ``analysis`` with ``chords`` validated and sorted."""
    chords = sorted(Chord(float(start_s), float(end_s), label) for start_s, end_s, label in chords)
    for chord in chords:
        if cause := _find_chord_error(chord, analysis.duration_s):
            raise AnnotationError(f"Invalid chord at {chord.start_s:g} s: {cause}.")
    return replace(analysis, chords=chords)


def _find_chord_error(chord: Chord, duration_s: float) -> str:
    if not chord.start_s <= chord.end_s:
        return f"expected start <= end, got {chord.start_s:g} and {chord.end_s:g} s"
    if chord.start_s > duration_s + 1:
        return f"the start is {chord.start_s:g} s, but the song lasts {duration_s:.1f} s"
    try:
        ChordSymbol.from_label(chord.label)
    except AnnotationError as error:
        return str(error)
    return ""


def format_words(words: Sequence[Word]) -> str:
    """Return ``words.csv``, with spreadsheet formulas escaped."""
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(["onset_s", "offset_s", "word"])
    for onset_s, offset_s, text, *_ in words:
        escaped = f"'{text}" if _FORMULA.match(text) else text
        writer.writerow([f"{onset_s:.3f}", f"{offset_s:.3f}", escaped])
    text = buffer.getvalue()
    return text if text.isascii() else f"\ufeff{text}"  # Excel requires a BOM to detect UTF-8


def read_words(path: PathName, analysis: SongAnalysis) -> SongAnalysis:
    """Return ``analysis`` with the times and text of its words replaced by those in ``path``."""
    table = read_table(path, *_WORD_COLUMNS)
    if len(table.rows) != len(analysis.words):
        raise AnnotationError(
            f"{path}: has {len(table.rows)} rows, but the lyrics have {len(analysis.words)} words. "
            "To add or remove words, edit the lyrics and transcribe again."
        )
    time_columns = table.find_columns(*_WORD_COLUMNS)
    onsets, offsets = (table.parse_seconds(column).tolist() for column in time_columns)
    rows = zip(
        analysis.words, onsets, offsets, _read_word_texts(table, analysis.words), strict=True
    )
    words, min_onset_s, duration_s = [], 0.0, analysis.duration_s
    for row, (word, onset_s, offset_s, text) in enumerate(rows):
        if "\N{REPLACEMENT CHARACTER}" in text and text != word.text:
            raise table.make_error(row, "the word is not UTF-8. Save the file as CSV (UTF-8)")
        if offset_s < onset_s or (offset_s > onset_s and not min_onset_s <= onset_s <= duration_s):
            cause = "onsets must be in order, within the song, and not after their offsets"
            raise table.make_error(row, cause)
        min_onset_s = onset_s if offset_s > onset_s else min_onset_s
        words.append(_edit_word(word, onset_s, offset_s, text))
    return replace(analysis, words=words)


def _read_word_texts(table: AnnotationTable, words: Sequence[Word]) -> list[str]:
    """Return the word column with spreadsheet artifacts undone, or else the original texts."""
    originals = [word.text for word in words]
    column = table.find_column(*_WORD_TITLES)
    if column is None:  # an untitled or renamed column is identified by its content
        counts = [
            sum(map(str.__eq__, table.get_cells(index), originals, strict=True))
            for index in range(max(map(len, table.rows)))
        ]
        if not any(counts):
            return originals
        column = int(np.argmax(counts))
    cells = [_ESCAPE.sub("", normalize("NFC", cell)) for cell in table.get_text_cells(column)]
    if not any(cells):
        return originals
    pairs = zip(cells, originals, strict=True)
    return [text if cell in _list_corruptions(text) else cell for cell, text in pairs]


def _list_corruptions(text: str) -> list[str]:
    """Return what a spreadsheet can turn an unedited word into, when it opens and saves it."""
    utf8, ansi = text.encode("utf-8", "replace"), text.encode("cp1252", "replace")
    return [
        "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in utf8),
        *(utf8.decode(encoding, "replace") for encoding in ("cp1252", "latin-1", "mac_roman")),
        *(ansi.decode(encoding, "replace") for encoding in ("cp1252", "utf-8")),
        text.upper() if text.lower() in ("true", "false") else text,
    ]


def _edit_word(word: Word, onset_s: float, offset_s: float, text: str) -> Word:
    """Rescale the syllables to the new interval. Hyphens in an edited ``text`` split syllables."""
    if (onset_s, offset_s, text) == word[:3]:
        return word
    texts = [syllable.text for syllable in word.syllables]
    if text != word.text or not texts:
        texts, text = list(filter(None, text.split("-"))), text.replace("-", "")
    knots = [*(syllable.onset_s for syllable in word.syllables), word.offset_s]
    if len(texts) != len(word.syllables):
        knots = list(range(len(texts) + 1))
    boundaries = np.interp(knots, [knots[0], knots[-1]], [onset_s, offset_s]).tolist()
    intervals = pairwise(boundaries) if offset_s > onset_s else ()
    syllables = tuple(Syllable(part, *span) for part, span in zip(texts, intervals, strict=False))
    return word._replace(onset_s=onset_s, offset_s=offset_s, text=text, syllables=syllables)


EDITABLE_FILES = {
    "notes.csv": (read_notes, ("notes", "measured_midi", "spellings")),
    "chords.lab": (read_chords, ("chords",)),
    "words.csv": (read_words, ("words",)),
}
"""Each file's reader, and the fields of the analysis that it overrides."""
