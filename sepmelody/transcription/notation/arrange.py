"""Layout of a song analysis as a score: bars, chord symbols, key signatures, lyrics and cues."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from sepmelody.settings import ScoreSettings
from sepmelody.transcription.harmony.chords import Chord
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.lyrics.words import Lyric
from sepmelody.transcription.notation.chord_symbols import ChordSymbol
from sepmelody.transcription.notation.score import Bar, NoteLyric, Score, build_bars, format_note_id
from sepmelody.transcription.rhythm.grid import BeatGrid, convert_to_beats, convert_to_seconds
from sepmelody.transcription.rhythm.quantization import QuantizedNote, quantize_notes
from sepmelody.transcription.types import SongAnalysis
from sepmelody.types import Array, Note

_MIN_FIRST_DOWNBEAT_S = -0.25  # a recording may start slightly after its first downbeat
_MIN_MEDIAN_PITCH = {"treble": 61, "tenor": 54, "bass": -128}  # by clef
_MIN_ACCIDENTALS_SAVED = 8  # by a change of key signature
_KEY_CHANGE_RADIUS = 4  # bars around the estimated modulation
_SYLLABIC = {(False, False): "single", (False, True): "begin", (True, True): "middle"}


class Cue(NamedTuple):
    """A printed note's element id, and its interval in the recording."""

    id: str
    onset_s: float
    offset_s: float


class Arrangement(NamedTuple):
    """A score, with the times of its bars and notes in the recording."""

    score: Score
    downbeats: Array
    cues: Sequence[Cue]


def arrange_score(
    analysis: SongAnalysis, grid: BeatGrid, lyrics: Sequence[Lyric | None], settings: ScoreSettings
) -> Arrangement:
    """Notate ``analysis`` on ``grid``. ``lyrics`` has one entry per note, or is empty."""
    metre, semitones = grid.metre, settings.transpose
    notes, swing = quantize_notes(
        analysis.notes, grid.beats, metre.beat_ticks, settings.finest, grid.swing
    )
    notes = [note._replace(midi=note.midi + semitones) for note in notes]
    original_key = Key.from_string(settings.key) if settings.key else analysis.key
    key = original_key.transpose_by(semitones)
    barlines = _compute_barlines(grid, notes, settings.first_downbeat)
    barlines_s = _convert_ticks_to_seconds(barlines, grid)
    chords = _quantize_chords(analysis.chords if settings.chord_symbols else [], grid, barlines[0])
    bars = build_bars(notes, barlines, metre, until=max(chords, default=None))
    bars = list(_annotate_bars(bars, barlines, chords, _locate_headings(lyrics, notes, barlines)))
    if not settings.key:
        segments = [(s, local.transpose_by(semitones)) for s, local in analysis.key_segments]
        bars = _add_key_changes(bars, barlines_s, segments, key)
    if key != analysis.key:
        bars = [_transpose_chords(bar, semitones, bar.key or key) for bar in bars]
    score = Score(
        title=settings.title or analysis.title,
        artist=analysis.artist if settings.artist is None else settings.artist,
        tempo=grid.tempo,
        metre=metre,
        key=key,
        clef=settings.clef or _choose_clef(notes),
        swing=swing,
        bars=bars,
        lyrics=_build_note_lyrics(lyrics, notes, analysis.notes),
        spellings=_transpose_spellings(analysis, key.fifths - original_key.fifths),
    )
    downbeats = barlines_s[: max(len(bars), int(barlines_s.searchsorted(analysis.duration_s)))]
    return Arrangement(score, downbeats, _build_cues(bars, barlines, grid, analysis.notes))


def _convert_ticks_to_seconds(ticks: Sequence[int], grid: BeatGrid) -> Array:
    return convert_to_seconds(np.array(ticks) / grid.metre.beat_ticks, grid.beats)


def _compute_barlines(
    grid: BeatGrid, notes: list[QuantizedNote], first_downbeat_s: float | None
) -> list[int]:
    """Return barline ticks, from the first full bar or its pickup bar to beyond the last note."""
    barlines: list[int] = (grid.bar_starts * grid.metre.beat_ticks).tolist()
    if first_downbeat_s is None:
        first = barlines[np.searchsorted(grid.downbeats, _MIN_FIRST_DOWNBEAT_S)]
    else:
        first = barlines[np.abs(grid.downbeats - first_downbeat_s).argmin()]
    start, end = (min(notes[0].start, first), notes[-1].end) if notes else (first, first)
    while barlines[0] > start:
        barlines.insert(0, barlines[0] - grid.metre.bar_ticks)
    while barlines[-1] <= end:
        barlines.append(barlines[-1] + grid.metre.bar_ticks)
    return barlines[bisect_right(barlines, start) - 1 :]


def _transpose_spellings(analysis: SongAnalysis, shift: int) -> dict[int, int]:
    """Return the user's spellings by note index, moved ``shift`` steps on the line of fifths."""
    by_onset = dict(analysis.spellings)
    return {
        index: fifths + shift
        for index, note in enumerate(analysis.notes)
        if (fifths := by_onset.get(note.onset_s)) is not None
        and (7 * fifths - note.midi) % 12 == 0  # false if the pitch was edited afterwards
        and (not shift or -8 <= fifths + shift <= 12)  # transposition adds no double accidental
    }


def _choose_clef(notes: list[QuantizedNote]) -> str:
    pitch = median([note.midi for note in notes] or [_MIN_MEDIAN_PITCH["treble"]])
    return next(clef for clef, min_pitch in _MIN_MEDIAN_PITCH.items() if pitch >= min_pitch)


def _quantize_chords(chords: Sequence[Chord], grid: BeatGrid, first: int) -> dict[int, ChordSymbol]:
    """Return chord changes by tick, on beats from tick ``first``. "No chord" must last a bar."""
    beats = convert_to_beats(np.array([chord[:2] for chord in chords]).reshape(-1, 2), grid.beats)
    ticks = np.floor(beats + 0.51).astype(int) * grid.metre.beat_ticks
    changes, current = {}, ChordSymbol(None)
    for chord, (start, end) in zip(chords, ticks.clip(first).tolist(), strict=True):
        symbol = ChordSymbol.from_label(chord.label)
        min_ticks = grid.metre.bar_ticks if symbol.root is None else 1
        if symbol != current and end - start >= min_ticks:
            changes[start] = current = symbol
    if changes and current.root is None:
        changes.popitem()
    return changes


def _locate_headings(
    lyrics: Sequence[Lyric | None], notes: list[QuantizedNote], barlines: list[int]
) -> dict[int, str]:
    """Return section headings by barline tick. A section with a pickup starts at the next bar."""
    headings: dict[int, str] = {}
    for note in notes if lyrics else ():
        if (lyric := lyrics[note.source_index]) and lyric.heading:
            index = bisect_right(barlines, note.start)
            start, end = barlines[index - 1], barlines[index]
            tick = end if 2 * note.start >= start + end and end < notes[-1].end else start
            headings[tick] = " / ".join(filter(None, (headings.get(tick), lyric.heading)))
    return headings


def _annotate_bars(
    bars: list[Bar], barlines: list[int], chords: dict[int, ChordSymbol], headings: dict[int, str]
) -> Iterator[Bar]:
    """Attach chord symbols and headings. The current chord is restated where a section starts."""
    current: ChordSymbol | None = None
    for bar, start in zip(bars, barlines, strict=False):
        beats = range(start, start + bar.metre.bar_ticks, bar.metre.beat_ticks)
        symbols: dict[int, ChordSymbol] = {0: current} if current and start in headings else {}
        symbols |= {tick - start: chords[tick] for tick in beats if tick in chords}
        current = symbols[max(symbols)] if symbols else current
        yield bar._replace(chords=tuple(symbols.items()), heading=headings.get(start, ""))


def _transpose_chords(bar: Bar, semitones: int, key: Key) -> Bar:
    chords = tuple((offset, chord.transpose_by(semitones, key)) for offset, chord in bar.chords)
    return bar._replace(chords=chords)


def _add_key_changes(
    bars: list[Bar], barlines_s: Array, segments: list[tuple[float, Key]], key: Key
) -> list[Bar]:
    """Override ``key`` in each of the (start_s, key) ``segments`` where that saves accidentals."""
    bars, starts = list(bars), [0] * bool(segments)
    for (_, old_key), (start_s, new_key) in pairwise(segments):
        estimate = min(int(np.abs(barlines_s - start_s).argmin()), len(bars))
        starts.append(max(_locate_key_change(bars, estimate, old_key, new_key), starts[-1]))
    for (_, local_key), (start, stop) in zip(segments, pairwise([*starts, len(bars)]), strict=True):
        span = bars[start:stop]
        saved_count = _count_accidentals(span, key) - _count_accidentals(span, local_key)
        if saved_count >= _MIN_ACCIDENTALS_SAVED:
            bars[start:stop] = [bar._replace(key=local_key) for bar in span]
    return bars


def _locate_key_change(bars: list[Bar], estimate: int, old_key: Key, new_key: Key) -> int:
    """Return a bar index near ``estimate`` with no incoming tie and the fewest accidentals."""
    start = max(estimate - _KEY_CHANGE_RADIUS, 0)
    stop = min(estimate + _KEY_CHANGE_RADIUS, len(bars))

    def compute_cost(index: int) -> tuple[bool, int, int]:
        is_tied = any(event.tie_stop for bar in bars[index : index + 1] for event in bar.events[:1])
        count = _count_accidentals(bars[start:index], old_key)
        return is_tied, count + _count_accidentals(bars[index:stop], new_key), abs(index - estimate)

    return min(range(start, stop + 1), key=compute_cost)


def _count_accidentals(bars: list[Bar], key: Key) -> int:
    """Count the notes in ``bars`` that are outside the signature of ``key``."""
    events = (event for bar in bars for event in bar.events if not event.tie_stop)
    spellings = (key.spell_pitch(event.midi) for event in events if event.midi)
    return sum(alter != key.get_alteration(letter) for letter, alter, _ in spellings)


def _build_note_lyrics(
    lyrics: Sequence[Lyric | None], notes: list[QuantizedNote], source_notes: Sequence[Note]
) -> dict[int, NoteLyric]:
    """Return the text by source index. A melisma extends to the next syllable or rest."""
    note_lyrics: dict[int, NoteLyric] = {}
    in_word, melisma = False, None
    for previous, note in pairwise([QuantizedNote(0, 0, 0), *notes] if lyrics else ()):
        if lyric := lyrics[index := note.source_index]:
            syllabic = _SYLLABIC.get((in_word, lyric.hyphen), "end")
            onset_s = source_notes[index].onset_s
            note_lyrics[index] = NoteLyric(lyric.text, syllabic, None, lyric.starts_line, onset_s)
            in_word, melisma = lyric.hyphen, index
        elif melisma is not None and previous.end == note.start:
            note_lyrics[melisma] = note_lyrics[melisma]._replace(melisma_end=index)
        else:
            melisma = None
    return note_lyrics


def _build_cues(
    bars: list[Bar], barlines: list[int], grid: BeatGrid, notes: Sequence[Note]
) -> list[Cue]:
    """Return a cue per printed note: at its measured onset, or on the grid if it ends a tie."""
    printed = [
        (format_note_id(number, event), start + event.start, event)
        for number, (bar, start) in enumerate(zip(bars, barlines, strict=False), 1)
        for event in bar.events
        if event.midi is not None
    ][::-1]
    starts = _convert_ticks_to_seconds([tick for _, tick, _ in printed], grid).tolist()
    ends = _convert_ticks_to_seconds([tick + e.length for _, tick, e in printed], grid).tolist()
    cues, next_onset_s = [], np.inf
    for (note_id, _, event), start_s, end_s in zip(printed, starts, ends, strict=True):
        onset_s, offset_s, _ = notes[event.source_index]
        onset_s = min(max(start_s, onset_s), next_onset_s) if event.tie_stop else onset_s
        cues.append(Cue(note_id, onset_s, min(max(end_s, offset_s, onset_s), next_onset_s)))
        next_onset_s = onset_s
    return cues[::-1]
