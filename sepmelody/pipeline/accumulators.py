"""Consumers of a song's separated chunks, which accumulate them in memory or write them."""

from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from sepmelody.display.plots import SpectrogramPlot
from sepmelody.dsp.blocks import allocate_tensor
from sepmelody.dsp.clips import frequencies, pitch_axis
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.errors import SettingsError
from sepmelody.io.stream import AudioStream
from sepmelody.melody.segments import merge_segments
from sepmelody.models import Fit
from sepmelody.outputs.manifest import FileGroup, Provenance
from sepmelody.outputs.staging import StagingDirectory
from sepmelody.outputs.writers import SeparationWriter
from sepmelody.pipeline.chunking import SeparatedChunk
from sepmelody.separation.interface import Estimate
from sepmelody.separation.result import Separation
from sepmelody.types import Audio, Melody, Note, Segment

_MAX_PLOT_HZ = 4000
_MAX_PLOT_COLUMNS = 6000


class ChunkConsumer(Protocol):
    """Receives the chunks of a song in order."""

    def add_chunk(self, chunk: SeparatedChunk) -> None: ...


class AnnotationAccumulator:
    """Accumulates the melody, segments and notes. The last two are None if no chunk has them."""

    def __init__(self) -> None:
        self.duration = 0.0
        self.notes: list[Note] | None = None
        self.segments: list[Segment] | None = None
        self._melodies: list[Melody] = []

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        self.duration = chunk.end_s
        if chunk.melody is not None:
            self._melodies.append(chunk.melody)
        if chunk.segments is not None:
            self.segments = merge_segments([*(self.segments or ()), *chunk.segments])
        if chunk.notes is not None:
            self.notes = [*(self.notes or ()), *chunk.notes]

    def build_estimate(self) -> Estimate:
        melody = self.melody if self._melodies else None
        return Estimate(melody=melody, segments=self.segments, notes=self.notes)

    @property
    def melody(self) -> Melody:
        return Melody.concatenate(self._melodies)


class StemAccumulator:
    """Copies the stems into preallocated buffers, because concatenation doubles peak memory."""

    def __init__(self, stream: AudioStream) -> None:
        self._sample_rate = stream.sample_rate
        self._length = 0
        self._capacity = round((stream.expected_duration_s or 0) * stream.sample_rate)
        self._buffers: list[Tensor] = []

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        stems = [stem.samples for stem in chunk.get_stems()]
        if not self._buffers:
            shape = (len(stems[0]), self._capacity)
            self._buffers = [allocate_tensor(shape, stem.dtype, stem.device) for stem in stems]
        start, self._length = self._length, self._length + stems[0].shape[-1]
        if self._length > self._capacity:
            self._capacity = self._length + self._length // 4
            self._buffers = [pad(x[:, :start], (0, self._capacity - start)) for x in self._buffers]
        for buffer, stem in zip(self._buffers, stems, strict=True):
            buffer[:, start : self._length] = stem

    def pop_stems(self) -> tuple[Audio, Audio]:
        """Return the vocals and the accompaniment, and release the buffers."""
        vocals = Audio(self._buffers.pop(0)[:, : self._length].contiguous(), self._sample_rate)
        return vocals, Audio(self._buffers.pop()[:, : self._length].contiguous(), self._sample_rate)


def check_stem_names(expected: Collection[str], actual: Collection[str]) -> None:
    if set(expected) != set(actual):
        raise SettingsError(
            f"The separator returned the named stems {sorted(expected)} for one chunk, "
            f"and {sorted(actual)} for a later one."
        )


class NamedStemAccumulator:
    """Accumulates each chunk's ``stems``."""

    def __init__(self) -> None:
        self._blocks: dict[str, list[Audio]] = {}

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        if chunk.start_s:
            check_stem_names(self._blocks, chunk.stems)
        for name, stem in chunk.stems.items():
            self._blocks.setdefault(name, []).append(stem)

    def pop_stems(self) -> dict[str, Audio]:
        """Return the stems. Each one's blocks are released before the next is concatenated."""
        stems = {}
        for name in list(self._blocks):
            blocks = self._blocks.pop(name)
            stems[name] = Audio(torch.cat([x.samples for x in blocks], -1), blocks[0].sample_rate)
        return stems


class SpectrogramAccumulator:
    """Accumulates the mixture's spectrogram, halving its frame rate whenever it gets too wide."""

    def __init__(self) -> None:
        self._frequencies_hz = self._columns = self._pending = torch.zeros(0)
        self._pool_size = 1

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        frames = chunk.get_frames()
        frequencies_hz = frequencies(frames.grid)
        self._frequencies_hz = frequencies_hz[frequencies_hz <= _MAX_PLOT_HZ]
        power = frames.power[: len(self._frequencies_hz)] * frames.level
        power = torch.cat([self._pending, power], -1)
        column_count = power.shape[-1] // self._pool_size
        power, self._pending = power.tensor_split([column_count * self._pool_size], -1)
        columns = power.unflatten(-1, (column_count, self._pool_size)).mean(-1)
        self._columns = torch.cat([self._columns, columns], -1)
        while self._columns.shape[-1] > _MAX_PLOT_COLUMNS:
            self._columns = avg_pool1d(self._columns, 2, ceil_mode=True)
            self._pool_size *= 2

    def build_plot(self, annotations: AnnotationAccumulator) -> SpectrogramPlot:
        power, frequencies_hz = self._columns.numpy(), self._frequencies_hz.numpy()
        melody, segments = annotations.melody, annotations.segments or []
        return SpectrogramPlot(power, frequencies_hz, annotations.duration, melody, segments)


class SeparationAccumulator:
    """Accumulates a whole :class:`Separation` in memory."""

    def __init__(self, stream: AudioStream) -> None:
        self._stream = stream
        self._stems = StemAccumulator(stream)
        self._annotations = AnnotationAccumulator()
        self._spectrogram = SpectrogramAccumulator()
        self._posteriors: list[Tensor] = []
        self._fits: list[Fit] = []

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        for accumulator in (self._stems, self._annotations, self._spectrogram):
            accumulator.add_chunk(chunk)
        self._grid = chunk.get_frames().grid
        self._posteriors.append(chunk.get_frames().posterior[:-1])
        if chunk.fit is not None:
            self._fits.append(chunk.fit)

    def build_separation(self, provenance: Provenance | None = None) -> Separation:
        return Separation(
            *self._stems.pop_stems(),
            melody=self._annotations.melody,
            segments=self._annotations.segments or [],
            posterior=torch.cat(self._posteriors, -1),
            pitches_hz=midi_to_hz(pitch_axis(self._grid)),
            fits=self._fits,
            spectrogram=self._spectrogram.build_plot(self._annotations),
            tags=self._stream.tags,
            identity=self._stream.identity,
            provenance=provenance,
        )


class ChunkWriter(SeparationWriter):
    """Writes each chunk's stems immediately, and the annotation files in :meth:`finish_files`."""

    def __init__(
        self,
        staging: StagingDirectory,
        stream: AudioStream,
        format: str = "wav",
        *,
        picture: bool = False,
        player: bool = False,
    ) -> None:
        super().__init__(staging, stream, stream.tags, format, player)
        self.annotations = AnnotationAccumulator()
        self._spectrogram = SpectrogramAccumulator() if picture else None

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        self.write(*(stem.samples for stem in chunk.get_stems()))
        self.annotations.add_chunk(chunk)
        if self._spectrogram is not None:
            self._spectrogram.add_chunk(chunk)

    def finish_files(self) -> list[FileGroup]:
        plot = self._spectrogram.build_plot(self.annotations) if self._spectrogram else None
        return self.finish(self.annotations.melody, self.annotations.segments or [], plot)
