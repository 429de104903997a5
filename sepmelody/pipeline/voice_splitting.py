"""Splitting a song's vocal stem into voices, block by block in bounded memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.errors import AnnotationError, SettingsError
from sepmelody.io.annotations import check_annotations, format_melody_csv, read_melody
from sepmelody.io.midi import has_midi_suffix, read_midi_melody
from sepmelody.io.stream import AudioStream
from sepmelody.models.polyphony import FRAME_RATE, VoiceSettings
from sepmelody.outputs.manifest import FileGroup, Group
from sepmelody.outputs.staging import StagingDirectory
from sepmelody.outputs.writers import create_audio_writer
from sepmelody.pipeline.chunking import SeparatedChunk, crop_annotations
from sepmelody.runtime.batch_executor import run_on_device
from sepmelody.runtime.device import resolve_device
from sepmelody.runtime.hashing import hash_files
from sepmelody.separation.interface import Estimate
from sepmelody.separation.result import Separation
from sepmelody.separation.voices import Voice, split_batch
from sepmelody.types import Audio, Device, Melody, PathName

_BLOCK_FRAMES = 20 * FRAME_RATE
_CONTEXT_FRAMES = FRAME_RATE  # on each side of a block
_CROSSFADE_FRAMES = 5


def read_part(source: PathName | Melody) -> Melody:
    """Return one singer's pitch track, from a pitch table or from the melody of a MIDI file."""
    if isinstance(source, Melody):
        return source
    if not isinstance(source, str | PathLike):
        raise AnnotationError(f"A part must be a file or a Melody, not {type(source).__name__}.")
    if not has_midi_suffix(Path(source)):
        return read_melody(source)
    onsets_s, offsets_s, midi = np.array(read_midi_melody(source).notes).T
    times = np.arange(int(offsets_s.max() * 100) + 2) / 100
    index = np.searchsorted(onsets_s, times, "right") - 1
    is_active = (index >= 0) & (times < offsets_s[index])
    return Melody.from_f0(times, midi_to_hz(midi[index]) * is_active)


class VoiceSplitter:
    """Applies :func:`split_voices` to overlapping blocks of a stream, and crossfades them.

    Without ``parts``, the melodies passed to :meth:`process` are the lead's part.
    """

    def __init__(
        self,
        sample_rate: int,
        parts: Sequence[Melody],
        device: torch.device,
        settings: VoiceSettings = VoiceSettings(),
    ) -> None:
        self._sample_rate, self._parts = sample_rate, parts
        self._device, self._settings = device, settings
        self._hop_length = round(sample_rate / FRAME_RATE)
        self._lead_melodies: list[Melody] = []
        self._voice_melodies: list[list[Melody]] = []  # per block, per voice
        self._buffer = torch.zeros(0)
        self._buffer_start = self._output_start = 0  # sample indices in the song
        self._tail: Tensor | None = None  # the previous block's output past its end

    @property
    def melodies(self) -> list[Melody]:
        """The refined pitch track of each voice. Call :meth:`flush` first."""
        return list(map(Melody.concatenate, zip(*self._voice_melodies, strict=True)))

    def process(self, vocals: Tensor, melody: Melody | None) -> Iterator[Tensor]:
        """Consume (channels, samples), and yield (voices, channels, samples) blocks."""
        self._buffer = torch.cat([self._buffer, vocals.cpu()], -1)
        self._lead_melodies += [melody] if melody else []
        while True:
            stop = self._output_start + _BLOCK_FRAMES * self._hop_length
            context_stop = stop + _CONTEXT_FRAMES * self._hop_length
            if context_stop > self._buffer_start + self._buffer.shape[-1]:
                return
            yield self._split_block(stop, context_stop)

    def flush(self) -> Tensor:
        stop = self._buffer_start + self._buffer.shape[-1]
        return self._split_block(stop, stop)

    def _split_block(self, stop: int, context_stop: int) -> Tensor:
        offset, rate = self._buffer_start, self._sample_rate
        parts = self._parts or [Melody.concatenate(self._lead_melodies)]
        parts = [
            _crop_melody(part, -offset / rate, -1, (context_stop - offset) / rate) for part in parts
        ]
        job = Audio(self._buffer[:, : context_stop - offset], rate), parts, self._settings
        voices = run_on_device(self._device, split_batch, job)
        end_s = (stop - 0.5) / rate if stop < context_stop else np.inf
        bounds_s = (self._output_start - 0.5) / rate, end_s
        melodies = [_crop_melody(voice.melody, offset / rate, *bounds_s) for voice in voices]
        self._voice_melodies.append(melodies)
        stems = torch.stack([voice.audio.samples for voice in voices])
        _, stems, tail = stems.tensor_split([self._output_start - offset, stop - offset], -1)
        if self._tail is not None:
            length = self._tail.shape[-1]
            stems[..., :length] = self._tail.lerp(stems[..., :length], torch.linspace(0, 1, length))
        self._tail = tail[..., : _CROSSFADE_FRAMES * self._hop_length]
        self._output_start = stop
        self._buffer_start = max(stop - _CONTEXT_FRAMES * self._hop_length, 0)
        self._buffer = self._buffer[:, self._buffer_start - offset :]
        return stems


def _crop_melody(melody: Melody, shift_s: float, start_s: float, end_s: float) -> Melody:
    cropped = crop_annotations(Estimate(melody=melody), shift_s, start_s, end_s).melody
    return cropped or Melody.from_f0([0.0], [0.0])


def list_voice_names(part_count: int) -> list[str]:
    if part_count < 2:
        return ["lead", "backing_vocals"]
    return [f"voice_{number}" for number in range(1, part_count + 1)]


class VoiceWriter(ExitStack):
    """Stages one stem per voice from a song's chunks, and the pitch tracks of the voices."""

    def __init__(
        self,
        staging: StagingDirectory,
        stream: AudioStream,
        format: str,
        parts: Sequence[Melody],
        device: torch.device,
    ) -> None:
        super().__init__()
        self._staging, self._name, self._parts = staging, stream.name, parts
        self._splitter = VoiceSplitter(stream.sample_rate, parts, device)
        names = list_voice_names(len(parts))
        self._stems = create_audio_writer(staging, names, stream, stream.tags, format)
        self._duration_s = 0.0

    def __enter__(self) -> Self:
        self.enter_context(self._stems)
        return self

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        self._duration_s = chunk.end_s
        for block in self._splitter.process(chunk.get_stems()[0].samples, chunk.melody):
            self._stems.write(block.unbind())

    def finish_files(self) -> list[FileGroup]:
        """Close the stems. Supplied parts also replace the staged ``melody.csv``, by the first."""
        for part in self._parts:
            check_annotations(self._name, self._duration_s, None, part)
        self._stems.write(self._splitter.flush().unbind())
        self.close()
        lead, *others = map(format_melody_csv, self._splitter.melodies)
        tables = {f"melody_{number}.csv": table for number, table in enumerate(others, 2)}
        paths = [*self._stems.paths, *self._staging.write_group(Group.VOICES, tables).paths]
        groups = [FileGroup(Group.VOICES, paths, hash_files(paths))]
        if self._parts:
            groups.append(self._staging.write_group(Group.MELODY, {"melody.csv": lead}))
        return groups


def split_vocals(
    separation: Separation | Estimate,
    parts: Sequence[PathName | Melody] = (),
    *,
    device: Device = "auto",
    settings: VoiceSettings = VoiceSettings(),
) -> list[Voice]:
    """Split ``separation.vocals`` into the lead and the backing vocals, or into ``parts``.

    Each part is one singer's pitch table, MIDI file or :class:`Melody`. A single part is the
    lead's. The stems sum to the vocals.
    """
    if isinstance(parts, str | PathLike | Melody):
        parts = [parts]
    vocals, melodies = separation.vocals, list(map(read_part, parts))
    if vocals is None or not (melodies or separation.melody):
        raise SettingsError("Splitting requires a vocal stem, and either its melody or parts.")
    for melody in melodies:
        check_annotations("The song", vocals.duration, None, melody)
    splitter = VoiceSplitter(vocals.sample_rate, melodies, resolve_device(device), settings)
    stems = torch.cat([*splitter.process(vocals.samples, separation.melody), splitter.flush()], -1)
    pairs = zip(stems, splitter.melodies, strict=True)
    return [Voice(Audio(stem, vocals.sample_rate), melody) for stem, melody in pairs]
