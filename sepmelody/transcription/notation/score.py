"""The score model, and the division of quantized notes into bars, note values, ties and tuplets."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from sepmelody.transcription.harmony.key import Key, PitchSpelling, spell_fifths
from sepmelody.transcription.notation.chord_symbols import ChordSymbol
from sepmelody.transcription.rhythm.grid import (
    EIGHTH_TICKS,
    QUARTER_TICKS,
    SIXTEENTH_TICKS,
    THIRTY_SECOND_TICKS,
    Metre,
)
from sepmelody.transcription.rhythm.quantization import QuantizedNote

NOTE_TYPES = {
    (4 * QUARTER_TICKS >> level) * (2 + dotted) // 2: (name, dotted)
    for level, name in enumerate(("whole", "half", "quarter", "eighth", "16th", "32nd"))
    for dotted in (False, True)
    if (name, dotted) != ("32nd", True)
}
"""The MusicXML note type, and whether it is dotted, by duration in ticks."""


class NotatedEvent(NamedTuple):
    """One printed note or rest. Times are in ticks from the start of its bar."""

    start: int
    length: int
    midi: int | None  # None for a rest
    triplet: range | None = None  # the span of its tuplet bracket
    tie_stop: bool = False
    tie_start: bool = False
    source_index: int = -1  # into the unquantized notes

    @property
    def nominal_length(self) -> int:
        """The length of the printed note value, which in a triplet exceeds ``length``."""
        return self.length * 3 // 2 if self.triplet else self.length


class Bar(NamedTuple):
    """One measure of the score."""

    metre: Metre
    events: Sequence[NotatedEvent]  # empty for a whole-bar rest
    chords: Sequence[tuple[int, ChordSymbol]] = ()  # with offsets in ticks
    heading: str = ""  # printed as a rehearsal mark
    key: Key | None = None  # overrides the key signature of the score


class NoteLyric(NamedTuple):
    """The text under one note."""

    text: str
    syllabic: str = "single"  # or the position in a word: "begin", "middle" or "end"
    melisma_end: int | None = None  # source index of the last note of its melisma
    starts_line: bool = False
    onset_s: float = 0.0  # of its note in the recording

    @property
    def ends_word(self) -> bool:
        return self.syllabic in ("single", "end")


@dataclass(frozen=True)
class Score:
    """A lead sheet: one voice with chord symbols and lyrics."""

    title: str
    tempo: float  # beats per minute
    metre: Metre
    key: Key
    bars: Sequence[Bar]
    artist: str = ""
    clef: str = "treble"
    swing: bool = False
    lyrics: Mapping[int, NoteLyric] = field(default_factory=dict)  # by source index
    spellings: Mapping[int, int] = field(default_factory=dict)  # likewise, on the line of fifths

    def spell_note(self, midi: int, source_index: int, bar: Bar) -> PitchSpelling:
        """Return the note's entry in ``spellings``, or else its spelling in the key of ``bar``."""
        if source_index not in self.spellings:
            return (bar.key or self.key).spell_pitch(midi)
        letter, alter = spell_fifths(self.spellings[source_index])
        return PitchSpelling(letter, alter, (midi - alter) // 12 - 1)


def format_note_id(bar_number: int, event: NotatedEvent) -> str:
    """Return the element id of ``event`` in the MusicXML and SVG. Bars are numbered from 1."""
    return f"note-{bar_number}-{event.start}"


def build_bars(
    notes: Sequence[QuantizedNote], barlines: Sequence[int], metre: Metre, until: int | None = None
) -> list[Bar]:
    """Return the bars between ``barlines`` that cover all ``notes`` and the tick ``until``."""
    bars, first = [], 0
    for start, end in pairwise(barlines):
        while first < len(notes) and notes[first].end <= start:
            first += 1
        if first == len(notes) and (until is None or until < start):
            break
        last = first
        while last < len(notes) and notes[last].start < end:
            last += 1
        bar_metre = metre._replace(beats_per_bar=(end - start) // metre.beat_ticks)
        shifted = [n._replace(start=n.start - start, end=n.end - start) for n in notes[first:last]]
        bars.append(Bar(bar_metre, list(_notate_bar(shifted, bar_metre))))
    return bars or [Bar(metre, [])]


def _notate_bar(notes: Sequence[QuantizedNote], metre: Metre) -> Iterator[NotatedEvent]:
    boundaries = [tick for note in notes for tick in (note.start, note.end)]
    step = EIGHTH_TICKS if metre.is_compound else 2 * QUARTER_TICKS  # the widest tuplet bracket
    bar = range(metre.bar_ticks)
    spans = (bar[start : start + step] for start in bar[::step])
    triplets = [triplet for span in spans for triplet in _find_triplets(span, boundaries)]
    position = 0
    for note in notes:
        yield from _notate_span(position, note.start, None, metre, triplets)
        position = min(note.end, metre.bar_ticks)
        for event in _notate_span(max(note.start, 0), position, note.midi, metre, triplets):
            ties = event.start > note.start, event.start + event.length < note.end
            yield NotatedEvent(*event[:4], *ties, note.source_index)
    if notes:
        yield from _notate_span(position, metre.bar_ticks, None, metre, triplets)


def _find_triplets(span: range, boundaries: Collection[int]) -> Iterator[range]:
    """Yield the widest triplet brackets in ``span`` that cover its ternary note ``boundaries``."""
    offsets = [tick - span.start for tick in boundaries if span.start < tick < span.stop]
    if all(offset % THIRTY_SECOND_TICKS == 0 for offset in offsets):
        return
    if len(span) <= EIGHTH_TICKS or all(offset % (len(span) // 3) == 0 for offset in offsets):
        yield span
    else:
        yield from _find_triplets(span[: len(span) // 2], boundaries)
        yield from _find_triplets(span[len(span) // 2 :], boundaries)


def _notate_span(
    start: int, end: int, midi: int | None, metre: Metre, triplets: Collection[range]
) -> Iterator[NotatedEvent]:
    """Split a note or rest greedily into the longest note values that keep the beat visible."""
    splits = {tick for span in triplets for tick in (span.start, span.stop) if start < tick < end}
    for position, stop in pairwise(sorted({start, end, *splits}) if start < end else ()):
        if triplet := next((span for span in triplets if position in span), None):
            yield NotatedEvent(position, stop - position, midi, triplet)  # one or two thirds
            continue
        while position < stop:
            limit = stop - position
            if metre.is_compound and position % EIGHTH_TICKS and limit > EIGHTH_TICKS:
                limit = -position % EIGHTH_TICKS  # compound time completes the eighth first
            events = (NotatedEvent(position, ticks, midi) for ticks in NOTE_TYPES if ticks <= limit)
            longest = max(event for event in events if _is_conventional(event, metre))
            yield longest
            position += longest.length


def _is_conventional(event: NotatedEvent, metre: Metre) -> bool:
    """Return whether engraving convention allows ``event`` without a tie."""
    start, length, midi, *_ = event
    beat = metre.beat_ticks
    end = start + length
    _, dotted = NOTE_TYPES[length]
    if start // beat == (end - 1) // beat:  # within one beat
        if midi is None:
            return start % beat % length == 0 and (length == beat or not dotted)
        if metre.is_compound and length > EIGHTH_TICKS:
            return start % EIGHTH_TICKS == 0
        return length == THIRTY_SECOND_TICKS or start % SIXTEENTH_TICKS == 0
    if metre.is_compound:
        return start % beat == 0 and length % beat == 0
    if midi is None:
        return length == 2 * beat and start % length == 0 and metre.beats_per_bar != 3
    if start % beat == 0:  # in 4/4, only a whole number of beats may cross the middle of the bar
        return length % beat == 0 or not (metre.beats_per_bar == 4 and start == beat)
    group_ticks = 2 * beat if metre.beats_per_bar == 4 else metre.bar_ticks
    is_syncopated = start % beat == beat // 2 and length in (beat, 3 * beat // 2)
    return is_syncopated and start // group_ticks == (end - 1) // group_ticks
