"""Standard MIDI File export, with unquantized note times."""

import io
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, zip_longest

import mido
import numpy as np

from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.transcription.notation.score import Score
from sepmelody.transcription.rhythm.grid import QUARTER_TICKS
from sepmelody.types import Array, Melody, Note

_MIDI_TICKS_PER_QUARTER = 960
_VOICE_PROGRAM = 53  # General MIDI "Voice Oohs", zero-based
_BEND_RANGE = 2  # semitones, the General MIDI default
_MIN_BEND = 0.05  # semitones

type _TimedMessages = Iterator[tuple[float, mido.Message | mido.MetaMessage]]  # in seconds


def encode_midi(
    notes: Sequence[Note],
    score: Score,
    downbeats: Array,
    transpose: int = 0,
    bends: tuple[Melody, float] | None = None,
) -> bytes:
    """Return a type 0 file with notes, lyrics, section markers, and chords as text events.

    ``downbeats`` are in seconds. ``bends``, a pitch track and its tuning, adds pitch-wheel events.
    """
    tempo = mido.bpm2tempo(score.tempo * score.metre.beat_ticks / QUARTER_TICKS)
    numerator, denominator = score.metre.signature
    track = [
        mido.MetaMessage("track_name", name=_encode_text(score.title)),
        mido.MetaMessage("set_tempo", tempo=tempo),
        mido.MetaMessage("time_signature", numerator=numerator, denominator=denominator),
        mido.MetaMessage("key_signature", key=score.key.tonic_name + "m" * score.key.minor),
        mido.Message("program_change", program=_VOICE_PROGRAM),
    ]
    events = list(_iter_text_messages(score, downbeats))
    events += [event for note in notes for event in _iter_note_messages(note, transpose, bends)]
    previous_tick = 0
    for time_s, message in sorted(events, key=lambda event: event[0]):
        tick = mido.second2tick(max(time_s, 0), _MIDI_TICKS_PER_QUARTER, tempo)
        message.time = tick - previous_tick
        previous_tick = tick
        track.append(message)
    buffer = io.BytesIO()
    mido.MidiFile(type=0, ticks_per_beat=_MIDI_TICKS_PER_QUARTER, tracks=[track]).save(file=buffer)
    return buffer.getvalue()


def _encode_text(text: str) -> str:
    """Return the string that mido, which encodes in Latin-1, writes as ``text`` in UTF-8."""
    return text.encode("utf-8", "replace").decode("latin-1")


def _iter_text_messages(score: Score, downbeats: Array) -> _TimedMessages:
    barlines_s = [*downbeats, downbeats[-1] + 60 / score.tempo * score.metre.beats_per_bar]
    for bar, (start_s, end_s) in zip(score.bars, pairwise(barlines_s), strict=False):
        if bar.heading:
            yield start_s, mido.MetaMessage("marker", text=_encode_text(bar.heading))
        for tick, chord in bar.chords:
            time_s = start_s + (end_s - start_s) * tick / bar.metre.bar_ticks
            yield time_s, mido.MetaMessage("text", text=_encode_text(str(chord)))
    # In karaoke players, a space ends a word and a carriage return ends a line.
    next_lyrics = islice(score.lyrics.values(), 1, None)
    for lyric, next_lyric in zip_longest(score.lyrics.values(), next_lyrics):
        ends_line = next_lyric is None or next_lyric.starts_line
        text = lyric.text + " " * lyric.ends_word + "\r" * ends_line
        yield lyric.onset_s, mido.MetaMessage("lyrics", text=_encode_text(text))


def _iter_note_messages(
    note: Note, transpose: int, bends: tuple[Melody, float] | None
) -> _TimedMessages:
    midi = int(np.clip(note.midi + transpose, 0, 127))
    current_bend = 0
    yield note.onset_s, mido.Message("note_on", note=midi, velocity=90)
    if bends is not None:
        melody, tuning = bends
        frames = slice(*np.searchsorted(melody.times, [note.onset_s, note.offset_s]))
        deviations = hz_to_midi(melody.f0_hz[frames]) - tuning - note.midi
        deviations = np.where(np.abs(deviations) < _MIN_BEND, 0, deviations)
        values = np.clip(np.rint(deviations / _BEND_RANGE * 8192), -8192, 8191).astype(int)
        for time_s, bend in zip(melody.times[frames].tolist(), values.tolist(), strict=True):
            if bend != current_bend:
                yield time_s, mido.Message("pitchwheel", pitch=(current_bend := bend))
    yield note.offset_s, mido.Message("note_off", note=midi)
    if current_bend:
        yield note.offset_s, mido.Message("pitchwheel", pitch=0)
