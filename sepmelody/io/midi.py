"""Melody extraction from Standard MIDI Files.

The parser is as lenient as MIDI players. mido rejects a file for an invalid key signature or an
unknown chunk, neither of which affects the melody.
"""

import logging
import os
import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sepmelody.errors import AudioError
from sepmelody.settings import MAX_HOURS
from sepmelody.types import Array, Note, PathName

log = logging.getLogger(__name__)
MIDI_SUFFIXES = (".mid", ".midi", ".kar", ".rmi")
_MAX_BYTES = 16 << 20
_MAX_HEADER_OFFSET = 1024  # allows for a RIFF or MacBinary wrapper
_NOTE_OFF, _NOTE_ON, _PROGRAM = 0x80, 0x90, 0xC0
_TEXT, _TRACK_NAME, _LYRIC, _END_OF_TRACK, _TEMPO = 0x01, 0x03, 0x05, 0x2F, 0x51
_META, _SYSTEM, _SYSTEM_EXCLUSIVE = 0xFF, 0xF0, (0xF0, 0xF7)
_SYSTEM_DATA_BYTES = {0xF1: 1, 0xF2: 2, 0xF3: 1}
_DRUM_CHANNEL = 9
_FIRST_UNPITCHED_PROGRAM = 115  # General MIDI's woodblock, drums and sound effects
_CHORD_TOLERANCE_S = 0.04  # closer onsets belong to one chord
_SCORE_TOLERANCE = 0.5  # parts that score this close to the best are also returned
_LEAD_NAME = re.compile(r"melod|vocal|voice|vox|\blead\b|\bsing|gesang|canto|\btune\b", re.I)
_BACKING_NAME = re.compile(r"back|harmon|accomp|bass|chord|\bpad\b|arp\b|arpeg|counter", re.I)

type _TickNotes = list[tuple[float, float, int]]  # onset tick, offset tick, pitch


class MidiMelody(NamedTuple):
    """Up to three monophonic parts that may be the melody, the most likely first."""

    parts: Sequence[Sequence[Note]]

    @property
    def notes(self) -> Sequence[Note]:
        """The most likely part, or no notes."""
        return self.parts[0] if self.parts else []


class _Event(NamedTuple):
    tick: int
    type: int  # a message's status without its channel, or a meta event's type
    channel: int
    data: bytes


def has_midi_suffix(path: Path) -> bool:
    return path.suffix.lower() in MIDI_SUFFIXES and not path.name.startswith("._")


def read_midi_melody(path: PathName) -> MidiMelody:
    """Return the skyline of the most melodic parts, with times in seconds."""
    tracks, ticks_per_beat = _read_tracks(path)
    parts, tempi, lyric_ticks = _collect_parts(tracks, ticks_per_beat)
    tempo_ticks, microseconds_per_beat = np.array(sorted(tempi.items()), float).T
    tick_s = microseconds_per_beat / 1e6 / ticks_per_beat
    tempo_starts_s = np.concatenate([[0], np.cumsum(np.diff(tempo_ticks) * tick_s[:-1])])

    def ticks_to_seconds(ticks: Array) -> Array:
        index = np.searchsorted(tempo_ticks, ticks, "right") - 1
        return tempo_starts_s[index] + (ticks - tempo_ticks[index]) * tick_s[index]

    scored_parts, lyric_times = [], ticks_to_seconds(np.array(lyric_ticks))
    for name, tick_notes in parts:
        notes = np.array(tick_notes, float)
        notes[:, :2] = ticks_to_seconds(notes[:, :2])
        if notes[:, 1].max() > MAX_HOURS * 3600:
            raise AudioError(f"{path}: exceeds the limit of {MAX_HOURS} hours.")
        skyline = _extract_skyline(notes)
        scored_parts.append((_score_part(skyline, len(notes), name, lyric_times), skyline))
    best = sorted(scored_parts, key=lambda pair: -pair[0])[:3]
    return MidiMelody([part for score, part in best if score > best[0][0] - _SCORE_TOLERANCE])


def _collect_parts(
    tracks: Sequence[Sequence[_Event]], ticks_per_beat: float
) -> tuple[list[tuple[str, _TickNotes]], dict[int, int], list[int]]:
    """Return (track name, notes) for each pitched channel, the tempo map and the lyric ticks."""
    parts: list[tuple[str, _TickNotes]] = []
    tempi, lyric_ticks, is_unpitched = {0: 500_000}, [], {_DRUM_CHANNEL: True}
    for track in tracks:
        notes: dict[int, _TickNotes] = defaultdict(list)
        active_onsets: dict[tuple[int, int], int] = {}
        for tick, event_type, channel, data in track:
            if event_type in (_NOTE_ON, _NOTE_OFF):
                key = channel, min(data[0], 127)
                if (onset := active_onsets.get(key)) == tick and event_type == _NOTE_OFF:
                    continue  # belongs to the previous note, which the note-on has already ended
                if active_onsets.pop(key, tick) < tick and onset is not None:
                    notes[channel].append((onset, tick, key[1]))
                if event_type == _NOTE_ON and data[1] and not is_unpitched.get(channel):
                    active_onsets[key] = tick
            elif event_type == _TEMPO and len(data) >= 3 and any(data[:3]):
                tempi[tick] = int.from_bytes(data[:3])
            elif event_type == _PROGRAM and channel != _DRUM_CHANNEL:
                is_unpitched[channel] = data[0] >= _FIRST_UNPITCHED_PROGRAM
            elif event_type in (_LYRIC, _TEXT) and tick:
                lyric_ticks.append(tick)
        for (channel, pitch), onset in active_onsets.items():  # notes without a note-off
            duration = min(max(track[-1].tick - onset, 1), ticks_per_beat)
            notes[channel].append((onset, onset + duration, pitch))
        name = next((event.data for event in track if event.type == _TRACK_NAME), b"")
        parts += [(name.decode("latin-1"), channel_notes) for channel_notes in notes.values()]
    return parts, tempi, lyric_ticks


def _extract_skyline(notes: Array) -> list[Note]:
    """Keep the highest note of each chord, unless a higher note is still sustained."""
    skyline: list[Note] = []
    for onset, offset, midi in notes[np.lexsort((-notes[:, 2], notes[:, 0]))].tolist():
        if skyline:
            last = skyline[-1]
            is_chord = onset - last.onset_s < _CHORD_TOLERANCE_S
            is_overlapped = last.offset_s - onset > 0.6 * (offset - onset)
            if midi < last.midi and (is_chord or is_overlapped):
                continue
            skyline[-1:] = [] if is_chord else [last._replace(offset_s=min(last.offset_s, onset))]
        skyline.append(Note(onset, offset, midi))
    return skyline


def _score_part(skyline: Sequence[Note], note_count: int, name: str, lyric_times: Array) -> float:
    """Reward stepwise motion, monophony, length, vocal range and pace, name and aligned lyrics."""
    onsets, _, midi = np.array(skyline).T
    intervals = np.abs(np.diff(midi, prepend=midi[0]))
    pitch, onset_interval_s = np.median(midi), np.median(np.diff(onsets, prepend=onsets[0] - 1))
    score = 2 * np.mean((intervals > 0) & (intervals <= 2)) - 2 * np.mean(intervals > 7)
    score += 1.5 * len(skyline) / note_count + min(len(set(midi.tolist())), 7) / 3.5
    score += 0.5 * np.log2(min(len(skyline), 64))
    pace_penalty = max(abs(np.log2(onset_interval_s / 0.4)) - 0.8, 0)
    score -= 0.2 * max(57 - pitch, pitch - 81, 0) + pace_penalty
    score += -1.5 if _BACKING_NAME.search(name) else 2 * bool(_LEAD_NAME.search(name))
    if len(lyric_times) >= 8:
        nearest = onsets[np.interp(lyric_times, onsets, range(len(onsets))).round().astype(int)]
        aligned_count = len(set(nearest[abs(nearest - lyric_times) < 0.05]))
        score += 3 * aligned_count / max(len(lyric_times), len(skyline))
    return float(score)


def _read_tracks(path: PathName) -> tuple[list[list[_Event]], float]:
    """Return each track's events, and the ticks per beat. The default beat lasts 0.5 s."""
    try:
        if (file := Path(os.path.expanduser(path))).stat().st_size > _MAX_BYTES:
            raise ValueError(f"it exceeds the limit of {_MAX_BYTES >> 20} MiB")
        data = file.read_bytes()
        if (start := data.find(b"MThd", 0, _MAX_HEADER_OFFSET)) < 0:
            raise ValueError("it has no MIDI header")
        size, _, track_count, division = struct.unpack_from(">IHHh", data, start + 4)
        if not (division & 0xFF if division < 0 else division):
            raise ValueError("its time division is 0")
        tracks = _parse_chunks(data, start + 8 + size, track_count)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise AudioError(f"{path}: cannot be read as MIDI ({cause}).") from error
    except (IndexError, struct.error) as error:
        raise AudioError(f"{path}: cannot be read as MIDI (it is truncated).") from error
    if len(tracks) < track_count:
        log.warning("%s: declares %d tracks, but contains %d.", path, track_count, len(tracks))
    if division > 0:
        return tracks, division
    frame_rate = 29.97 if division >> 8 == -29 else -(division >> 8)  # SMPTE time ignores tempo
    tracks = [[event for event in track if event.type != _TEMPO] for track in tracks]
    return tracks, frame_rate * (division & 0xFF) / 2


def _parse_chunks(data: bytes, offset: int, track_count: int) -> list[list[_Event]]:
    tracks: list[list[_Event]] = []
    while len(tracks) < track_count and (offset < len(data) or not tracks):
        name, size = struct.unpack_from(">4sI", data, offset)
        start, offset = offset + 8, offset + 8 + size
        if name == b"MTrk":
            events, end = _parse_events(data, start, offset)
            tracks.append(events)
            offset = end if data.startswith(b"MTrk", end) else offset  # the size may be wrong
    return tracks


def _parse_events(data: bytes, offset: int, end: int) -> tuple[list[_Event], int]:
    """Return a track's channel messages and meta events, and the offset after the last one."""
    events, tick, running_status = list[_Event](), 0, 0
    while offset < end:
        delta, offset = _parse_varint(data, offset)
        tick += delta
        status = running_status
        if data[offset] & 0x80:
            status, offset = data[offset], offset + 1
        if not status:
            raise ValueError(f"the event at byte {offset} has no status")
        if status == _META:
            meta_type, (size, offset) = data[offset], _parse_varint(data, offset + 1)
            events.append(_Event(tick, meta_type & 0x7F, 0, data[offset : offset + size]))
            if meta_type == _END_OF_TRACK:
                return events, offset + size
        elif status in _SYSTEM_EXCLUSIVE:
            size, offset = _parse_varint(data, offset)
        elif status > _SYSTEM:
            size = _SYSTEM_DATA_BYTES.get(status, 0)
        else:
            running_status, size = status, 1 if _PROGRAM <= status < 0xE0 else 2
            events.append(_Event(tick, status & 0xF0, status & 0x0F, data[offset : offset + size]))
        offset += size
    if offset > len(data):
        raise IndexError(offset)
    return events, offset


def _parse_varint(data: bytes, start: int) -> tuple[int, int]:
    """Return the variable-length quantity at ``start``, and the offset after it."""
    value = 0
    for offset in range(start, start + 4):
        value = value << 7 | data[offset] & 0x7F
        if data[offset] < 0x80:
            return value, offset + 1
    raise ValueError(f"the variable-length quantity at byte {start} exceeds 4 bytes")
