"""The ``analysis.json`` file, from which a score is engraved again without the audio."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sepmelody.errors import FormatError
from sepmelody.io.files import check_format_version
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.harmony.chords import Chord
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.lyrics.words import Syllable, Word
from sepmelody.transcription.rhythm.grid import BeatGrid, Metre
from sepmelody.transcription.types import SongAnalysis
from sepmelody.types import Melody, Note

FORMAT_VERSION = 2


class AnalysisFile(NamedTuple):
    """A song's analysis, and the options with which its files were last written."""

    analysis: SongAnalysis
    settings: ScoreSettings
    bends: bool  # whether the MIDI file has pitch bends

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raise ``FormatError`` if the file is corrupt or has a newer format version."""
        try:
            fields = json.loads(path.read_bytes())
            check_format_version(path, fields["format"], FORMAT_VERSION)
            if fields["format"] == 1:
                _upgrade_version_1(fields)
            settings = ScoreSettings(**fields["settings"])
            return cls(_parse_analysis(fields), settings, fields["bends"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            message = f"{path}: cannot be read ({error}). Transcribe the song again."
            raise FormatError(message) from error

    def to_json(self) -> str:
        analysis, grid, melody = self.analysis, self.analysis.grid, self.analysis.melody
        fields = {
            "format": FORMAT_VERSION,
            "settings": asdict(self.settings),
            "bends": self.bends,
            "title": analysis.title,
            "artist": analysis.artist,
            "key": str(analysis.key),
            "passages": [(start_s, str(key)) for start_s, key in analysis.key_segments],
            "tuning": analysis.tuning,
            "metre": str(grid.metre),
            "tempo": grid.tempo,
            "swing": grid.swing,
            "beats": grid.beats,
            "bar_starts": grid.bar_starts,
            "notes": analysis.notes,
            "sung_midi": analysis.measured_midi,
            "spellings": analysis.spellings,
            "chords": analysis.chords,
            "words": analysis.words,
            "file_name": analysis.file_name,
            "times": melody.times.round(6),
            "f0_hz": melody.signed_f0_hz.astype(float).round(2),
            "confidence": melody.confidence.astype(float).round(3),
        }
        return json.dumps(fields, separators=(",", ":"), default=lambda x: x.tolist()) + "\n"


def _upgrade_version_1(fields: dict[str, Any]) -> None:
    fields["spellings"] = []
    if fields["settings"].get("finest") == 16:  # the default, with which engrave omitted no note
        fields["settings"]["finest"] = None


def _parse_analysis(fields: dict[str, Any]) -> SongAnalysis:
    names = ("times", "f0_hz", "confidence", "beats", "sung_midi")
    times, f0_hz, confidence, beats, measured_midi = (np.array(fields[n], float) for n in names)
    bar_starts = np.array(fields["bar_starts"], int)
    metre = Metre.from_string(fields["metre"])
    return SongAnalysis(
        melody=Melody(times, np.abs(f0_hz), f0_hz > 0, confidence),
        notes=[Note(*row) for row in fields["notes"]],
        measured_midi=measured_midi,
        grid=BeatGrid(beats, bar_starts, metre, fields["tempo"], fields["swing"]),
        key=Key.from_string(fields["key"]),
        key_segments=[(start_s, Key.from_string(key)) for start_s, key in fields["passages"]],
        spellings=[(onset_s, fifths) for onset_s, fifths in fields["spellings"]],
        chords=[Chord(*row) for row in fields["chords"]],
        words=[_parse_word(*row) for row in fields["words"]],
        **{name: fields[name] for name in ("tuning", "title", "artist", "file_name")},
    )


def _parse_word(onset_s: float, offset_s: float, text: str, syllables: Any, *fields: Any) -> Word:
    return Word(onset_s, offset_s, text, tuple(map(Syllable._make, syllables)), *fields)
