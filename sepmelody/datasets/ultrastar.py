"""UltraStar karaoke charts as references for notes and lyrics."""

import codecs
import logging
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from sepmelody.datasets.track import Song, Track, require_tracks
from sepmelody.errors import AnnotationError
from sepmelody.io.decode import load
from sepmelody.io.files import has_media_suffix
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import Note, PathName

log = logging.getLogger(__name__)
# A note, whether it is pitched, and its text. A space separates words, and "~" marks a melisma.
type _ChartSyllable = tuple[Note, bool, str]


class ChartFile(NamedTuple):
    """The path of a chart, and of its recording if that was found."""

    name: str
    path: Path
    audio_path: Path | None
    artist: str | None


class Chart(NamedTuple):
    """A parsed chart. With several singers, it holds the first singer's part."""

    notes: list[Note]  # pitched notes only
    lines: list[list[Note]]  # `notes`, grouped by lyric line
    words: list[list[tuple[float, str]]]  # (onset_s, word) by line, including rap and freestyle


def load_charts(root: PathName, delay_s: float = 0.08) -> list[Track]:
    """Load songs that have an UltraStar chart. The audio lags the chart by ``delay_s``."""
    root = expand_user_path(root)
    tracks = []
    for file in find_charts(root):
        paths = [*filter(None, [file.audio_path]), file.path]
        load_song = partial(_load_song, file, delay_s)
        tracks.append(Track(file.name, load_song, paths, performer=file.artist))
    return require_tracks(tracks, root, "UltraStar charts (*.txt) with their audio")


def _load_song(file: ChartFile, delay_s: float) -> Song:
    if file.audio_path is None:
        raise AnnotationError(f"{file.path}: #MP3 must name an audio file in the same directory.")
    notes, lines, words = read_chart(file.path, delay_s)
    return Song(load(file.audio_path), notes=notes, loose_notes=True, lines=lines, words=words)


def find_charts(root: Path) -> list[ChartFile]:
    """List the charts under ``root``. The only chart of a directory is named after it."""
    # rglob does not follow symbolic links, and a dataset is often a directory of them.
    candidates = sorted({*root.rglob("*.[tT][xX][tT]"), *root.glob("*/*.[tT][xX][tT]")})
    charts = {}
    for path in candidates:
        if path.is_file() and not path.name.startswith("._"):
            tags, _ = _read_chart_file(path)
            if path.name == "song.txt" or {"BPM", "MP3"} & set(tags):
                charts[path] = _find_audio_file(path, tags), tags.get("ARTIST", "").lower() or None
    chart_counts = Counter(path.parent for path in charts)

    def get_name(path: Path) -> str:
        is_primary = chart_counts[path.parent] == 1 or path.name == "song.txt"
        name_path = path.parent if is_primary and path.parent != root else path.with_suffix("")
        return name_path.relative_to(root).as_posix()

    return [ChartFile(get_name(path), path, *fields) for path, fields in charts.items()]


def _find_audio_file(chart_path: Path, tags: Mapping[str, str]) -> Path | None:
    """Return the file that ``tags`` name, in any format; without a tag, the only audio file."""
    tagged = chart_path.parent / tags.get("AUDIO", tags.get("MP3", "")).replace("\\", "/")
    if os.path.isfile(tagged):
        return tagged
    files = list(filter(has_media_suffix, chart_path.parent.iterdir()))
    if tagged != chart_path.parent:
        stem = normalize("NFC", tagged.stem).casefold()  # Windows file names ignore case
        files = [file for file in files if normalize("NFC", file.stem).casefold() == stem]
        files = [file for file in files if file.suffix.lower() == tagged.suffix.lower()] or files
    return files[0] if len(files) == 1 else None


def read_chart(path: PathName, delay_s: float = 0.0) -> Chart:
    """Parse an UltraStar chart, and add ``delay_s`` to its times. Its pitch 0 is C4."""
    lines, words = [], []
    for line in _parse_syllables(expand_user_path(path), delay_s):
        lines.append(sorted(note for note, is_pitched, _ in line if is_pitched))
        letters = [(note.onset_s, char) for note, _, text in line for char in text if char != "~"]
        tokens = re.finditer(r"\S+", "".join(char for _, char in letters))
        words.append([(letters[m.start()][0], m[0]) for m in tokens if re.search(r"\w", m[0])])
    return Chart(sorted(chain(*lines)), list(filter(None, lines)), list(filter(None, words)))


def _parse_syllables(path: Path, delay_s: float) -> list[list[_ChartSyllable]]:
    tags, body = _read_chart_file(path)
    try:
        gap_ms, bpm = (float(tags.get(name, "0").replace(",", ".")) for name in ("GAP", "BPM"))
    except ValueError:
        gap_ms = bpm = math.nan
    if not (0 < bpm < math.inf and math.isfinite(gap_ms)):
        raise AnnotationError(f"{path}: #BPM must be a positive number, and #GAP a number.")
    if not tags.get("VERSION", "1").startswith(("0", "1")):
        raise AnnotationError(f"{path}: has format version {tags['VERSION']}. Save as version 1.")
    is_relative = tags.get("RELATIVE", "").lower() == "yes"
    beat_s = 15 / bpm
    parts: defaultdict[int, list[list[_ChartSyllable]]] = defaultdict(lambda: [[]])
    line_beats: defaultdict[int, float] = defaultdict(float)
    singer = 1
    for line_number, line in body.items():
        line_type, fields = line[0].upper(), line[1:].split()
        try:
            if line_type == "P":
                singer = int(fields[0])
            elif line_type == "-":
                parts[singer].append([])
                line_beats[singer] += float(fields[-1]) if is_relative else 0
            elif line_type in ":*FRG":
                beat, length, pitch = map(float, fields[:3])
                onset_s = gap_ms / 1000 + delay_s + (line_beats[singer] + beat) * beat_s
                note = Note(onset_s, onset_s + max(length, 1) * beat_s, 60 + pitch)
                text = re.sub(r"^.(\s*\S+){3}\s?", "", line)
                parts[singer][-1].append((note, line_type in ":*", text))
            else:
                raise ValueError(line_type)
        except ValueError, IndexError:
            message = f"{path}, line {line_number}: cannot parse {line[:40]!r} as a note."
            raise AnnotationError(message) from None
    if len(parts) > 1:
        log.warning("%s: has %d singers. Only the first one's notes are used.", path, len(parts))
    return parts[min(parts, default=1)]


def _decode_chart(data: bytes, path: Path) -> str:
    """Decode by the byte order mark, else by ``#ENCODING``, else as UTF-8 or Windows-1252."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    tag = re.search(rb"(?im)^\s*#ENCODING\s*:[ \t]*(?!auto|locale)([\w-]+)", data)
    encoding = tag[1].decode() if tag and not data.startswith(codecs.BOM_UTF8) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except (LookupError, UnicodeDecodeError) as error:
        if tag:
            raise AnnotationError(f"{path}: cannot be decoded as #ENCODING:{encoding}.") from error
        return data.decode("cp1252", "replace")  # the encoding of charts that predate the tag


def _read_chart_file(path: Path) -> tuple[dict[str, str], dict[int, str]]:
    """Return the non-empty header tags, and the body up to the end marker by line number."""
    try:
        text = _decode_chart(path.read_bytes(), path)
    except OSError as error:
        raise AnnotationError(f"{path}: {error.strerror}.") from error
    tags, body = {}, {}
    for line_number, line in enumerate(map(str.lstrip, re.split(r"\r\n?|\n", text)), 1):
        if line.upper().strip() in ("E", "END"):
            break
        name, _, value = line[1:].partition(":")
        if line.startswith("#") and value.strip():
            tags[name.strip().upper()] = value.strip()
        elif line and not line.startswith("#"):
            body[line_number] = line
    return tags, body
