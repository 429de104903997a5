"""Conversion of a transcription written by release 0.1.0, which stored no ``analysis.json``.

The beat grid is recovered by pairing note positions in the score with note times in the MIDI file.
"""

from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

import mido
import numpy as np

from sepmelody.errors import FormatError
from sepmelody.io.annotations import read_melody
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.corrections.analysis_json import AnalysisFile
from sepmelody.transcription.corrections.tables import read_notes
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.rhythm.grid import QUARTER_TICKS, BeatGrid, Metre
from sepmelody.transcription.types import SongAnalysis
from sepmelody.types import Note

REQUIRED_FILES = ("melody.csv", "melody.mid", "notes.csv", "score.musicxml")
_SMOOTHING_BEATS = 1.0  # standard deviation of the Gaussian kernel that smooths onset delays


def convert_transcription(directory: Path) -> AnalysisFile:
    """Reconstruct the analysis, without chords, from the ``REQUIRED_FILES`` in ``directory``."""
    melody = read_melody(directory / "melody.csv")
    try:
        messages = list(mido.MidiFile(directory / "melody.mid"))
        score = parse(directory / "score.musicxml").getroot()
        notes = _parse_midi_notes(messages)
        key = Key(_parse_integer(score, ".//fifths"), score.findtext(".//mode") == "minor")
        grid = _recover_grid(score, notes, messages, float(melody.times[-1]))
    except (OSError, EOFError, ValueError, StopIteration, ParseError) as error:
        cause = f"melody.mid or score.musicxml cannot be read ({error})"
        raise FormatError(f"{directory}: {cause}. Transcribe the song again.") from error
    title = score.findtext("work/work-title") or directory.name
    bends = any(message.type == "pitchwheel" for message in messages)
    analysis = SongAnalysis(melody, [], np.empty(0), 0.0, grid, key, title)
    table = read_notes(directory / "notes.csv", analysis)
    semitones, measured_midi, tuning = 0, np.zeros(len(notes)), 0.0
    if notes and table.notes:  # the score and MIDI file may be transposed, but notes.csv is not
        onsets, _, pitches = np.array(table.notes).T
        rows = np.interp([n.onset_s for n in notes], onsets, range(len(onsets))).round().astype(int)
        semitones = round(np.median([note.midi for note in notes] - pitches[rows]))
        measured_midi = table.measured_midi[rows]
        tuning = float(np.median(table.measured_midi - pitches))
    notes = [note._replace(midi=note.midi - semitones) for note in notes]
    key = key.transpose_by(-semitones)
    analysis = replace(analysis, notes=notes, measured_midi=measured_midi, tuning=tuning, key=key)
    return AnalysisFile(analysis, ScoreSettings(transpose=semitones), bends)


def _parse_midi_notes(messages: list[mido.Message]) -> list[Note]:
    timed = zip(np.cumsum([message.time for message in messages]).tolist(), messages, strict=True)
    events = [(time, message.note) for time, message in timed if message.type.startswith("note_")]
    pairs = zip(events[::2], events[1::2], strict=True)
    return [Note(onset_s, offset_s, midi) for (onset_s, midi), (offset_s, _) in pairs]


def _parse_integer(element: Element, path: str) -> int:
    return int(element.findtext(path) or 0)


def _parse_score(score: Element, beat_divisions: float) -> tuple[list[float], list[int], list[int]]:
    """Return the notes' positions in beats, their pitches, and the barline positions in beats."""
    positions, pitches, barlines, position = [], [], [0], 0.0
    for measure in score.iterfind("part[1]/measure"):
        for note in measure.iterfind("note"):
            if (step := note.findtext("pitch/step")) and note.find("tie[@type='stop']") is None:
                semitones = "C D EF G A B".index(step) + _parse_integer(note, "pitch/alter")
                pitches.append(12 * (_parse_integer(note, "pitch/octave") + 1) + semitones)
                positions.append(position)
            position += _parse_integer(note, "duration") / beat_divisions
        barlines.append(round(position))
    return positions, pitches, barlines


def _recover_grid(
    score: Element, notes: list[Note], messages: list[mido.Message], duration_s: float
) -> BeatGrid:
    signature = next(message for message in messages if message.type == "time_signature")
    metre = Metre.from_string(f"{signature.numerator}/{signature.denominator}")
    quarters, bar_length = metre.beat_ticks / QUARTER_TICKS, metre.beats_per_bar
    period_s = next(m.tempo for m in messages if m.type == "set_tempo") / 1e6 * quarters
    beat_divisions = quarters * max(_parse_integer(score, ".//divisions"), 1)
    positions, pitches, barlines = _parse_score(score, beat_divisions)
    matcher = SequenceMatcher(None, pitches, [note.midi for note in notes], autojunk=False)
    pairs = [
        (positions[score_index + offset], notes[midi_index + offset].onset_s)
        for score_index, midi_index, size in matcher.get_matching_blocks()
        for offset in range(size)
    ]
    knots, onsets = np.array(pairs or [(0.0, 0.0)]).T
    delays = onsets - knots * period_s
    kernels = (np.exp(-0.5 * ((knots - knot) / _SMOOTHING_BEATS) ** 2) for knot in knots)
    smoothed = [np.average(delays, weights=kernel) for kernel in kernels]
    # Pad with whole bars, so that the grid extends beyond both ends of the song.
    lead_in = (int(max(delays[0], 0) / period_s) // bar_length + 2) * bar_length
    end = max((duration_s - delays[-1]) / period_s, barlines[-1]) + 2 * bar_length
    head, tail = np.arange(-lead_in, 0, bar_length), np.arange(barlines[-1], end)[::bar_length]
    bar_starts = np.concatenate([head, barlines[:-1], tail])
    beats = np.arange(bar_starts[0], bar_starts[-1] + 1)
    times = beats * period_s + np.interp(beats, knots, smoothed)
    return BeatGrid(times, (bar_starts + lead_in).astype(int), metre, 60 / period_s)
