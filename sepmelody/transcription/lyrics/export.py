"""Export of aligned lyrics as LRC for music players and as an UltraStar karaoke chart."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf
from typing import NamedTuple

from sepmelody.transcription.lyrics.words import Word, group_sung_lines, iter_syllables, match_notes
from sepmelody.types import Note

_MIN_CLEAR_GAP_S = 3.0  # a longer gap after a line gets an empty LRC entry to clear the display
_MIN_CHART_BPM = 300  # a chart beat lasts 15 / BPM seconds, so rounding errors are at most 25 ms


def format_lrc(words: Sequence[Word], title: str, artist: str) -> str:
    """Return an LRC file with one timestamp per sung line."""
    tags = {"ti": title, "ar": artist}
    table = str.maketrans("[]", "()")
    rows = [f"[{tag}:{_join_lines(text).translate(table)}]" for tag, text in tags.items() if text]
    lines = group_sung_lines(words)
    onsets = [next(word.onset_s for word in line if word.syllables) for line in lines]
    for line, (onset_s, next_onset_s) in zip(lines, pairwise([*onsets, inf]), strict=True):
        rows.append(_format_timestamp(onset_s) + " ".join(word.text for word in line))
        if next_onset_s - line[-1].offset_s > _MIN_CLEAR_GAP_S:
            rows.append(_format_timestamp(line[-1].offset_s))
    return "".join(f"{row}\n" for row in rows)


def _format_timestamp(seconds: float) -> str:
    minutes, centiseconds = divmod(round(100 * seconds), 6000)
    return f"[{minutes:02}:{centiseconds / 100:05.2f}]"


def _join_lines(text: str) -> str:
    return " ".join(text.split())


class _ChartNote(NamedTuple):
    onset_s: float
    offset_s: float
    midi: float | None  # None for an unpitched syllable
    text: str
    starts_line: bool = False


def format_ultrastar(
    words: Sequence[Word], notes: Sequence[Note], tempo: float, title: str, artist: str, audio: str
) -> str:
    """Return an UltraStar 1.0.0 chart. ``audio`` is the file name of the recording."""
    bpm = round(tempo, 2)
    while bpm < _MIN_CHART_BPM:
        bpm *= 2
    chart_notes = list(_iter_chart_notes(words, notes))
    gap_ms = round(1000 * chart_notes[0].onset_s) if chart_notes else 0
    tags = {"VERSION": "1.0.0", "TITLE": title, "ARTIST": artist or "Unknown", "MP3": audio}
    rows = [f"#{tag}:{_join_lines(text)}" for tag, text in tags.items()]
    rows += [f"#BPM:{bpm:.2f}", f"#GAP:{gap_ms}"]

    def round_to_beat(seconds: float) -> int:
        return round((seconds - gap_ms / 1000) * bpm / 15)

    end = 0
    next_onsets = [*(note.onset_s for note in chart_notes), inf][1:]
    for note, next_onset_s in zip(chart_notes, next_onsets, strict=True):
        if note.starts_line and end:
            rows.append(f"- {end}")
        start = max(round_to_beat(note.onset_s), end)
        end = max(round_to_beat(min(note.offset_s, next_onset_s)), start + 1)
        note_type, pitch = ("F", 0) if note.midi is None else (":", round(note.midi) - 60)
        rows.append(f"{note_type} {start} {end - start} {pitch} {note.text}")
    return "".join(f"{row}\n" for row in [*rows, "E"])


def _iter_chart_notes(words: Sequence[Word], notes: Sequence[Note]) -> Iterator[_ChartNote]:
    """Yield each syllable with its pitch, followed by the remaining notes of its melisma."""
    syllables = list(iter_syllables(words))
    matches = match_notes([item.syllable for item in syllables], notes)
    onsets = [note.onset_s for note in notes]
    used_indices = set(matches)
    in_word = False
    for ((text, onset_s, offset_s), _, hyphen, starts_line, _), match in zip(
        syllables, matches, strict=True
    ):
        text = text if in_word or starts_line else f" {text}"
        index = bisect_right(onsets, onset_s) - 1 if match is None else match
        if match is not None:
            yield _ChartNote(*notes[index], text, starts_line)
        elif index >= 0 and onset_s < notes[index].offset_s:
            yield _ChartNote(onset_s, *notes[index][1:], text, starts_line)
        else:
            yield _ChartNote(onset_s, offset_s, None, text, starts_line)
        for melisma_index in range(index + 1, bisect_left(onsets, offset_s)):
            if melisma_index in used_indices:
                break
            used_indices.add(melisma_index)
            yield _ChartNote(*notes[melisma_index], "~")
        in_word = hyphen
