"""Text files of pitch tracks and vocal segments."""

import logging
import re
from collections.abc import Iterable, Sequence

import numpy as np

from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.errors import AnnotationError
from sepmelody.io.files import write_text
from sepmelody.io.table import TIME_TITLES, AnnotationTable, read_table, split_words
from sepmelody.types import Array, Melody, PathName, Segment

log = logging.getLogger(__name__)

# The words that identify a column by its title, in order of preference.
_MIDI = ("midi", "semitone", "semitones", "note")
_PITCH = ("hz", "hertz", "f0", "frequency", "frequencies", "freq", "pitch", *_MIDI)
_START = ("start", "onset", "begin", "beginning", "from", "in", "t0", "tmin", "xmin", "time")
_DURATION = ("duration", "dur", "length", "len")
_END = ("end", "stop", "finish", "offset", "to", "until", "out", "t1", "tmax", "xmax", *_DURATION)
_VOICED = ("voiced", "voicing", "vocal", "vocals", "voice", "sung", "singing")
_LABEL = ("label", "type", "class", "name", "section", "part", "text", "description")
_NOT_LABEL = ("lyric", "lyrics", "word", "words", "syllable", "id", "index", "singer", *_DURATION)

_BOOLEANS = {"true": 1, "yes": 1, "y": 1, "false": 0, "no": 0, "n": 0}
_BINARY_DIGIT = re.compile(r"[01]([.,]0+)?")
_NEGATION = re.compile(r"\b(non?|not|un|without) ?(vocals?|voice[ds]?|vox|sing(ing|er)?|sung)\b")
_SILENCE_WORDS = set("silence silent sil rest pause".split())
_NON_VOCAL_WORDS = _SILENCE_WORDS | set(
    "instrumental instruments instr inst music accompaniment break interlude intro outro solo "
    "noise applause guitar piano drum drums bass sax synth strings".split()
)
_NEUTRAL_WORDS = set("coda part section only long short".split())
_SECTION_WORDS = set("verse chorus bridge pre refrain hook".split())
_NON_LYRIC_WORDS = set("instrumental instr inst sil interlude intro outro".split())
_MAX_WORD_S = 4  # a longer segment labelled "music" or "break" is not one sung word
_MAX_SEGMENT_S = 600
_MIN_MEDIAN_HZ = 90  # above any singer's median MIDI pitch, and below most basses' median F0


def read_melody(path: PathName) -> Melody:
    """Read a pitch track. A row is unvoiced if its pitch is 0, negative or empty, or flagged so."""
    table = read_table(path, TIME_TITLES, _PITCH)
    if not table.rows or max(map(len, table.rows)) < 2:
        raise AnnotationError(f"{path}: expected rows with a time in seconds and a pitch in Hz.")
    time_column, pitch_column = table.find_columns(TIME_TITLES, _PITCH)
    times, f0_hz = _parse_frame_times(table, time_column), _parse_f0(table, pitch_column)
    voiced = f0_hz > 0
    if (column := table.find_column("voiced", "voicing")) is not None and column != pitch_column:
        voiced &= np.array([_parse_flag(table, row, column) for row in range(len(times))])
    column = table.find_column("confidence")
    confidence = voiced.astype(float) if column is None else table.parse_numbers(column, missing=0)
    return Melody(times, np.abs(f0_hz), voiced, confidence)


def _parse_frame_times(table: AnnotationTable, column: int) -> Array:
    times = table.parse_seconds(column)
    steps = np.diff(times)
    if len(invalid_rows := np.flatnonzero(steps <= 0) + 1):
        row = invalid_rows[0]
        cause = f"times must increase, but {times[row]:g} follows {times[row - 1]:g}"
        raise table.make_error(row, cause)
    is_sparse = len(steps) and np.median(steps) >= (1 if len(steps) > 10 else 2)
    if is_sparse and table.get_time_unit(column) is None:
        cause = f"a time step of {np.median(steps):g} is unlikely to be in seconds"
        raise table.make_error(1, f"{cause}. Title the column time_ms or time_s")
    return times


def _parse_f0(table: AnnotationTable, column: int) -> Array:
    values = table.parse_numbers(column, missing=0)
    if table.has_title(column, "cent", "cents", "khz"):
        raise table.make_error(0, f"column {column + 1} must be in Hz or MIDI numbers")
    is_hz = table.has_title(column, "hz", "hertz")
    is_midi = table.has_title(column, *_MIDI) and not is_hz
    low, high, unit = (0, 127, "a MIDI number") if is_midi else (15, 20_000, "a pitch in Hz")
    voiced = values > 0
    if len(invalid_rows := np.flatnonzero(voiced & ((values < low) | (values > high)))):
        raise table.make_error(invalid_rows[0], f"{values[invalid_rows[0]]:g} is not {unit}")
    if is_midi:
        return np.where(voiced, midi_to_hz(values), 0)
    if not is_hz and 0 < values.max() < 128 and np.median(values[voiced]) < _MIN_MEDIAN_HZ:
        cause = "the pitches could be MIDI numbers. Title the column midi or f0_hz"
        raise table.make_error(int(voiced.argmax()), cause)
    return values


def _parse_flag(table: AnnotationTable, row: int, column: int) -> bool:
    """Parse true or false, yes or no, or a probability. An empty cell is false."""
    cell = "".join(table.rows[row][column : column + 1]).lower()
    try:
        return float(_BOOLEANS.get(cell, cell.replace(",", ".") or 0)) >= 0.5
    except ValueError:
        raise table.make_error(row, f"column {column + 1} is {cell[:40]!r}, not 1 or 0") from None


def read_segments(path: PathName) -> list[Segment]:
    """Read the vocal segments from an Audacity label file, or a table of starts and ends."""
    table = read_table(path, _START, _END)
    segments = _parse_segments(table) if table.rows else []
    if not segments:
        log.warning("%s: has no vocal segments.", path)
    return segments


def _parse_segments(table: AnnotationTable) -> list[Segment]:
    if not table.header and any(row[3:] and all(map(str.isdigit, row[:4])) for row in table.rows):
        cause = "the numbers may have decimal commas. Use decimal points, or semicolon delimiters"
        raise table.make_error(0, cause)
    start_column, end_column = columns = table.find_columns(_START, _END)
    if table.has_title(start_column, *_START) and not table.has_title(end_column, *_END):
        raise table.make_error(0, f"column {end_column + 1} needs the title end or duration")
    units = [table.get_time_unit(column) for column in columns]
    if set(units) == {"ms", None}:
        cause = f"only one column is in ms. Give column {columns[units.index(None)] + 1} a unit too"
        raise table.make_error(0, cause)
    starts, ends = map(table.parse_seconds, columns)
    if table.has_title(end_column, *_DURATION):
        ends = starts + ends
    if len(invalid_rows := np.flatnonzero((ends < starts) | (starts < 0))):
        row = invalid_rows[0]
        raise table.make_error(row, f"invalid segment from {starts[row]:g} to {ends[row]:g} s")
    if (ends == starts).all():
        raise AnnotationError(f"{table.path}: has only point labels. Give each a start and an end.")
    is_vocal = (ends > starts) & _classify_rows(table, columns, ends - starts)
    return sorted(map(Segment, starts[is_vocal].tolist(), ends[is_vocal].tolist(), strict=True))


def _classify_rows(
    table: AnnotationTable, time_columns: Sequence[int], durations_s: Array
) -> Array:
    """Return whether each row is vocal, by a column of flags or of labels. The default is true."""
    matches = map(table.find_column, (*_VOICED, *_LABEL))
    candidates = (match for match in matches if match is not None and match not in time_columns)
    column = next(candidates, max(time_columns) + 1)
    if table.has_title(column, *_NOT_LABEL):
        return np.ones(len(table.rows), bool)
    stop = column + 1 if column + 1 < len(table.header) else None  # spaces may split the last cell
    labels = [" ".join(row[column:stop]).lower().strip() for row in table.rows]
    # "No" may be a lyric and 0 a label, so flags need a title or must fill the whole column.
    if table.has_title(column, *_VOICED) and any(labels):
        is_flag = [label in _BOOLEANS or not label.strip("0123456789.,") for label in labels]
    else:
        is_binary = all(label in _BOOLEANS or _BINARY_DIGIT.fullmatch(label) for label in labels)
        is_flag = [is_binary and set(labels) != {"no"}] * len(labels)
    # A column titled "instrumental" has the opposite polarity.
    polarity = column >= len(table.header) or _is_vocal_label(" ".join(table.header[column]))
    is_vocal = np.array([_is_vocal_label(label) for label in labels])
    is_vocal |= _find_lyric_words(labels) & (durations_s <= _MAX_WORD_S)
    for row in np.flatnonzero(is_flag).tolist():
        is_vocal[row] = _parse_flag(table, row, column) == polarity
    return is_vocal


def _split_label(label: str) -> set[str]:
    words = _NEGATION.sub("instrumental", " ".join(split_words(label))).split()
    return {word.rstrip("0123456789") for word in words} - {"", "number", *_NEUTRAL_WORDS}


def _is_vocal_label(label: str) -> bool:
    """A label is non-vocal if it has only non-vocal and section words, as "guitar solo" does."""
    words = _split_label(label)
    if "instrumental" in words and words.isdisjoint(_VOICED):
        return False
    if words & _SECTION_WORDS:  # "outro chorus" is sung, but "guitar chorus" is not
        words -= {*_SECTION_WORDS, "intro", "outro", "solo"}
    return not (words and words <= _NON_VOCAL_WORDS)


def _find_lyric_words(labels: Sequence[str]) -> Array:
    """Return which ``labels`` are single words among lyrics, such as "music" after "love"."""
    vocabulary = {*_NON_VOCAL_WORDS, *_SECTION_WORDS, *_VOICED}
    lyric_count = sum(not _split_label(label) <= vocabulary for label in labels)
    ambiguous_words = _NON_VOCAL_WORDS - _NON_LYRIC_WORDS if lyric_count else set()
    if lyric_count == 1:  # too little evidence against the usual markers of silence
        ambiguous_words -= _SILENCE_WORDS
    return np.array([label.rstrip(",.!?") in ambiguous_words for label in labels])


def check_annotations(
    name: str, duration_s: float, segments: Sequence[Segment] | None, melody: Melody | None
) -> None:
    """Reject annotations that lie outside the audio ``name``, and warn if only some of them do."""
    for start, end in segments or ():
        # A very late end may also mean "to the end", but then it is too late in milliseconds too.
        if end - start > max(2 * duration_s, _MAX_SEGMENT_S) and end / 1000 <= duration_s + 1:
            raise AnnotationError(
                f"{name}: lasts {duration_s:.1f} s, but a segment spans {start:g} to {end:g} s. "
                "Use seconds, or title the columns start_ms and end_ms."
            )
    start_times = {
        "segment": np.array([start for start, _ in segments or ()]),
        "voiced frame": np.empty(0) if melody is None else melody.times[melody.voiced],
    }
    for item, times in start_times.items():
        if not len(times):
            continue
        cause = f"{name}: lasts {duration_s:.1f} s, but its last {item} is at {times.max():g} s."
        # An excerpt may be a small part of its song, but times in ms are 1000 times too large.
        if times.min() >= duration_s or times.max() > 100 * duration_s:
            raise AnnotationError(f"{cause} Annotations must be of this audio, and in seconds.")
        if times.max() > duration_s + 1:
            log.warning("%s", cause)


def write_melody(path: PathName, melody: Melody) -> None:
    write_text(path, format_melody_csv(melody))


def format_melody_csv(melody: Melody) -> str:
    columns = (melody.times.round(6), melody.f0_hz, melody.voiced, melody.confidence)
    lines = map("{},{:.2f},{:d},{:.3f}\n".format, *(c.tolist() for c in columns), strict=True)
    return "time_s,f0_hz,voiced,confidence\n" + "".join(lines)


def write_segments(path: PathName, segments: Iterable[Segment]) -> None:
    """Write an Audacity label file."""
    write_text(path, "".join(f"{start:.3f}\t{end:.3f}\tvocal\n" for start, end in segments))
