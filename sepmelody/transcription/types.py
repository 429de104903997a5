"""The result of audio analysis, from which a score is rendered without the audio."""

from collections.abc import Sequence
from dataclasses import dataclass

from sepmelody.transcription.harmony.chords import Chord
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.lyrics.words import Word
from sepmelody.transcription.notes.tuning import NoteSequence
from sepmelody.transcription.rhythm.grid import BeatGrid
from sepmelody.types import Array, Melody, Note


@dataclass(frozen=True, eq=False)
class SongAnalysis:
    """A song's notes, beats, harmony and words, in seconds and at the pitch of the recording."""

    melody: Melody
    notes: Sequence[Note]  # in time order, at integer MIDI numbers
    measured_midi: Array  # each note's pitch before rounding
    tuning: float  # semitones from concert pitch
    grid: BeatGrid
    key: Key
    title: str
    artist: str = ""
    chords: Sequence[Chord] = ()
    words: Sequence[Word] = ()
    key_segments: Sequence[tuple[float, Key]] = ()  # each local key, with its start in seconds
    file_name: str = "song.wav"  # of the recording, which an UltraStar chart must reference
    # The onset in seconds and the position on the line of fifths of each note that the user named.
    spellings: Sequence[tuple[float, int]] = ()

    @property
    def intoned_midi(self) -> Array:
        """Each note's measured pitch in the song's tuning. It may round to another note."""
        return self.measured_midi - self.tuning

    @property
    def notes_with_intonation(self) -> list[Note]:
        """The notes for evaluation: near the measured pitch, but within 49 cents of ``notes``."""
        intonation = NoteSequence(self.notes, self.measured_midi, self.tuning).intonation
        pairs = zip(self.notes, intonation.tolist(), strict=True)
        return [note._replace(midi=note.midi + deviation) for note, deviation in pairs]

    @property
    def duration_s(self) -> float:
        """The song's duration, to the nearest frame."""
        return float(self.melody.times[-1])
