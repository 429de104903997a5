"""MusicXML 4.0 export, including beaming and accidentals."""

import re
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sepmelody.transcription.harmony.key import spell_fifths
from sepmelody.transcription.notation.score import (
    NOTE_TYPES,
    Bar,
    NotatedEvent,
    NoteLyric,
    Score,
    format_note_id,
)
from sepmelody.transcription.rhythm.grid import EIGHTH_TICKS, QUARTER_TICKS, Metre

_PROLOG = (
    '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE score-partwise PUBLIC '
    '"-//Recordare//DTD MusicXML 4.0 Partwise//EN" "http://www.musicxml.org/dtds/partwise.dtd">\n'
)
_INVALID_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_ACCIDENTALS = {-2: "flat-flat", -1: "flat", 0: "natural", 1: "sharp", 2: "double-sharp"}
_BEAM_TYPES = {(True, True): "continue", (False, True): "begin", (True, False): "end"}
_CLEFS: dict[str, dict[str, object]] = {
    "treble": {"sign": "G", "line": 2},
    "tenor": {"sign": "G", "line": 2, "clef-octave-change": -1},
    "alto": {"sign": "C", "line": 3},
    "bass": {"sign": "F", "line": 4},
}


def format_musicxml(score: Score, *, tempo_mark: bool = True) -> str:
    """Return ``score`` as a partwise document. Bars have the ids ``bar-1``, ``bar-2``, ..."""
    root = Element("score-partwise", version="4.0")
    _add_group(root, "work", {"work-title": score.title})
    identification = _add_child(root, "identification")
    if score.artist:  # notation programs print the composer and ignore other creator types
        _add_child(identification, "creator", score.artist, type="composer")
    _add_group(identification, "encoding", {"software": "sepmelody"})
    score_part = _add_child(_add_child(root, "part-list"), "score-part", id="P1")
    _add_child(score_part, "part-name", "Voice", **{"print-object": "no"})
    part = _add_child(root, "part", id="P1")
    rest_counts = _find_multiple_rests(score.bars)
    melisma_ends = {lyric.melisma_end: lyric for lyric in score.lyrics.values()}
    for index, (bar, alters) in enumerate(zip(score.bars, _choose_accidentals(score), strict=True)):
        measure = _add_child(part, "measure", number=str(index + 1), id=f"bar-{index + 1}")
        if index and bar.heading:
            _add_child(measure, "print", **{"new-system": "yes"})
        if index and (bar.heading or bar.key != score.bars[index - 1].key):
            _add_group(part[-2], "barline", {"bar-style": "light-light"}, location="right")
        _add_attributes(measure, score, index, rest_counts.get(index, 0))
        if index == 0 and tempo_mark:
            _add_tempo_mark(measure, score)
        if bar.heading:
            _add_child(_add_direction(measure), "rehearsal", bar.heading)
        if not bar.events:
            _add_chords(measure, bar, 0, bar.metre.bar_ticks)
            note = _add_child(measure, "note")
            _add_child(note, "rest", measure="yes")
            _add_child(note, "duration", bar.metre.bar_ticks)
        for event, accidental, beams in zip(bar.events, alters, _choose_beams(bar), strict=True):
            _add_chords(measure, bar, event.start, event.length)
            note = _add_child(measure, "note", id=format_note_id(index + 1, event))
            lyric = None if event.tie_stop else score.lyrics.get(event.source_index)
            ended_lyric = None if event.tie_stop else melisma_ends.get(event.source_index)
            _add_pitch(note, event, score, bar)
            _add_note_value(note, event, accidental, beams)
            _add_notations(note, event, lyric, ended_lyric)
    _add_group(part[-1], "barline", {"bar-style": "light-heavy"}, location="right")
    indent(root)
    return _PROLOG + tostring(root, "unicode") + "\n"


def sanitize_text(text: str) -> str:
    """Replace control characters and code points that are invalid in XML by spaces."""
    return _INVALID_XML.sub(" ", text)


def _add_child(parent: Element, tag: str, text: object = None, /, **attributes: str) -> Element:
    child = SubElement(parent, tag, attributes)
    child.text = None if text is None else sanitize_text(str(text))
    return child


def _add_group(parent: Element, tag: str, texts: Mapping[str, object], **attributes: str) -> None:
    group = _add_child(parent, tag, **attributes)
    for child_tag, text in texts.items():
        _add_child(group, child_tag, text)


def _add_direction(measure: Element) -> Element:
    """Append a ``direction`` above the staff, and return its ``direction-type``."""
    return _add_child(_add_child(measure, "direction", placement="above"), "direction-type")


def _find_multiple_rests(bars: Sequence[Bar]) -> dict[int, int]:
    """Return the length of each run of identical empty bars, by the index of its first bar."""
    counts: dict[int, int] = {}
    first = None
    # The first bar is excluded, because Verovio would repeat the clef after the rest.
    for index, bar in enumerate(bars[1:], 1):
        if bar.events or bar.chords or bar.heading:
            first = None
            continue
        if first is None or bar != bars[first]:
            first = index
        counts[first] = index - first + 1
    return counts


def _add_attributes(measure: Element, score: Score, index: int, rest_count: int) -> None:
    bar, previous = score.bars[index], score.bars[index - 1]
    attributes = Element("attributes")
    if index == 0:
        _add_child(attributes, "divisions", QUARTER_TICKS)
    if index == 0 or bar.key != previous.key:
        fifths, minor = bar.key or score.key
        _add_group(attributes, "key", {"fifths": fifths, "mode": "minor" if minor else "major"})
    if index == 0 or bar.metre != previous.metre:
        numerator, denominator = bar.metre.signature
        _add_group(attributes, "time", {"beats": numerator, "beat-type": denominator})
    if index == 0:
        _add_group(attributes, "clef", _CLEFS[score.clef])
    if rest_count > 1:
        _add_group(attributes, "measure-style", {"multiple-rest": rest_count})
    if len(attributes):
        measure.append(attributes)


def _add_tempo_mark(measure: Element, score: Score) -> None:
    dot = {"beat-unit-dot": None} if score.metre.is_compound else {}
    metronome = {"beat-unit": "quarter", **dot, "per-minute": round(score.tempo)}
    _add_group(_add_direction(measure), "metronome", metronome)
    quarters_per_minute = round(score.tempo) * score.metre.beat_ticks / QUARTER_TICKS
    sound = _add_child(measure[-1], "sound", tempo=f"{quarters_per_minute:g}")
    if score.swing:
        _add_group(sound, "swing", {"first": 2, "second": 1, "swing-type": "eighth"})
        font = {"font-weight": "bold", "font-style": "normal"}
        _add_child(_add_direction(measure), "words", "Swing", **font)


def _add_chords(measure: Element, bar: Bar, start: int, length: int) -> None:
    """Append the chord symbols that start within ticks [start, start + length)."""
    for tick, chord in bar.chords:
        if not start <= tick < start + length:
            continue
        harmony = _add_child(measure, "harmony")
        kind, degrees = chord.to_musicxml()
        if chord.root is None:
            _add_child(_add_child(harmony, "root"), "root-step", "C", text="")
            _add_child(harmony, "kind", "none", text=str(chord))
        else:
            _add_chord_pitch(harmony, "root", chord.root)
            _add_child(harmony, "kind", kind, text=chord.suffix)
        if chord.bass is not None:
            _add_chord_pitch(harmony, "bass", chord.bass)
        for value, alter, degree_type in degrees:  # hidden, because the kind's text includes them
            texts = {"degree-value": value, "degree-alter": alter, "degree-type": degree_type}
            _add_group(harmony, "degree", texts, **{"print-object": "no"})
        if tick > start:
            _add_child(harmony, "offset", tick - start)


def _add_chord_pitch(harmony: Element, tag: str, fifths: int) -> None:
    letter, alter = spell_fifths(fifths)
    _add_group(harmony, tag, {f"{tag}-step": letter} | ({f"{tag}-alter": alter} if alter else {}))


def _add_pitch(note: Element, event: NotatedEvent, score: Score, bar: Bar) -> None:
    if event.midi is None:
        _add_child(note, "rest")
    else:
        letter, alter, octave = score.spell_note(event.midi, event.source_index, bar)
        alteration = {"alter": alter} if alter else {}
        _add_group(note, "pitch", {"step": letter, **alteration, "octave": octave})


def _add_note_value(
    note: Element, event: NotatedEvent, accidental: int | None, beams: Sequence[str]
) -> None:
    _add_child(note, "duration", event.length)
    for tie_type in ["stop"] * event.tie_stop + ["start"] * event.tie_start:
        _add_child(note, "tie", type=tie_type)
    note_type, dotted = NOTE_TYPES[event.nominal_length]
    _add_child(note, "type", note_type)
    if dotted:
        _add_child(note, "dot")
    if accidental is not None:
        _add_child(note, "accidental", _ACCIDENTALS[accidental])
    if event.triplet:
        normal_type, _ = NOTE_TYPES[len(event.triplet) // 2]
        ratio = {"actual-notes": 3, "normal-notes": 2, "normal-type": normal_type}
        _add_group(note, "time-modification", ratio)
    for level, beam_type in enumerate(beams, 1):
        _add_child(note, "beam", beam_type, number=str(level))


def _add_notations(
    note: Element, event: NotatedEvent, lyric: NoteLyric | None, ended_lyric: NoteLyric | None
) -> None:
    """Append ties, tuplets, slurs and text. The melisma of ``ended_lyric`` ends on this note."""
    notations = Element("notations")
    for tie in note.iterfind("tie"):
        SubElement(notations, "tied", tie.attrib)
    if event.triplet and event.start == event.triplet.start:
        _add_child(notations, "tuplet", type="start", bracket="yes", placement="above")
    if event.triplet and event.start + event.length == event.triplet.stop:
        _add_child(notations, "tuplet", type="stop")
    starts_melisma = lyric is not None and lyric.melisma_end is not None
    if ended_lyric or starts_melisma:
        _add_child(notations, "slur", type="stop" if ended_lyric else "start")
    if len(notations):
        note.append(notations)
    if lyric:
        _add_group(note, "lyric", {"syllabic": lyric.syllabic, "text": lyric.text}, number="1")
        if starts_melisma and lyric.ends_word:  # within a word, the hyphen replaces the extender
            _add_child(note[-1], "extend", type="start")
    elif ended_lyric and ended_lyric.ends_word:
        _add_child(_add_child(note, "lyric", number="1"), "extend", type="stop")


def _choose_beams(bar: Bar) -> Iterator[list[str]]:
    """Yield the MusicXML beam types of each event, outermost beam first."""
    flag_counts = [
        sum(event.midi is not None and event.nominal_length < QUARTER_TICKS >> n for n in range(3))
        for event in bar.events
    ]
    groups = [_get_beam_group(event, bar) for event in bar.events]
    for index, flag_count in enumerate(flag_counts):
        left, right = (
            flag_counts[other] if 0 <= other < len(groups) and groups[other] == groups[index] else 0
            for other in (index - 1, index + 1)
        )
        hook = "backward hook" if left else "forward hook"
        levels = range(flag_count if left or right else 0)
        yield [_BEAM_TYPES.get((left > level, right > level), hook) for level in levels]


def _get_beam_group(event: NotatedEvent, bar: Bar) -> range:
    """Return the ticks that share a beam: a triplet, half a 4/4 bar of eighths, or a beat."""
    if event.triplet:
        return event.triplet
    ticks, lengths = range(bar.metre.bar_ticks), (2 * QUARTER_TICKS, bar.metre.beat_ticks)
    half_bar, beat = (ticks[event.start // length * length :][:length] for length in lengths)
    notes = (other for other in bar.events if other.midi is not None and other.start in half_bar)
    eighth_count = sum(note.length == EIGHTH_TICKS for note in notes)
    return half_bar if bar.metre == Metre(4) and eighth_count == 4 else beat


def _choose_accidentals(score: Score) -> Iterator[list[int | None]]:
    """Yield, per bar, each event's printed alteration or None, including courtesy accidentals."""
    previous: dict[tuple[str, int], int] = {}  # the last bar's alterations, by (letter, octave)
    key = score.key
    for bar in score.bars:
        current: dict[tuple[str, int], int] = {}
        accidentals: list[int | None] = [None] * len(bar.events)
        if key != (bar.key or score.key):
            key, previous = bar.key or score.key, {}
        for index, event in enumerate(bar.events):
            if event.midi is not None and not event.tie_stop:
                letter, alter, octave = score.spell_note(event.midi, event.source_index, bar)
                default, step = key.get_alteration(letter), (letter, octave)
                implied = {default, previous.get(step, default)}
                if ({current[step]} if step in current else implied) != {alter}:
                    accidentals[index] = alter
                current[step] = alter
        yield accidentals
        previous = current
