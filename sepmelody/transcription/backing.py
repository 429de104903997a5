"""Backing tracks: the accompaniment, pitch-shifted and time-stretched, with optional vocals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from sepmelody.dsp.blocks import SampleQueue
from sepmelody.dsp.time_stretch import TimeStretcher
from sepmelody.errors import SettingsError
from sepmelody.io.decode import open_audio
from sepmelody.io.stream import AudioStream, Tags
from sepmelody.outputs.manifest import STEM_NAMES, FileGroup, Group
from sepmelody.outputs.staging import StagingDirectory
from sepmelody.outputs.writers import create_audio_writer
from sepmelody.pipeline import SeparatedChunk
from sepmelody.separation.result import Separation
from sepmelody.settings import FORMATS, BackingSettings

_GUIDE_GAIN = 0.25  # -12 dB


class BackingRenderer:
    """Mixes and stretches stems block by block, and passes each output block to ``write``."""

    def __init__(
        self, stream: AudioStream, settings: BackingSettings, write: Callable[[list[Tensor]], None]
    ) -> None:
        self._vocal_gain = _GUIDE_GAIN * settings.guide
        self._write = write
        self._stretcher = TimeStretcher(
            stream.channel_count, stream.sample_rate, settings.semitones, settings.speed
        )

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        self._add_stems(*(stem.samples for stem in chunk.get_stems()))

    def add_streams(self, vocals: AudioStream, accompaniment: AudioStream) -> None:
        """Consume both streams. ``vocals`` is read only if the guide is enabled."""
        queue = SampleQueue(vocals, vocals.channel_count)
        rate_differs = self._vocal_gain and vocals.sample_rate != accompaniment.sample_rate
        for block in accompaniment:
            guide = queue.read(block.shape[-1]) if self._vocal_gain else torch.zeros_like(block)
            if rate_differs or guide.shape != block.shape:
                cause = "length, channel count or sample rate"
                raise SettingsError(f"{vocals.name}: differs from {accompaniment.name} in {cause}.")
            self._add_stems(guide, block)

    def flush(self) -> None:
        self._write([torch.from_numpy(self._stretcher.flush())])

    def _add_stems(self, vocals: Tensor, accompaniment: Tensor) -> None:
        mixture = accompaniment + self._vocal_gain * vocals
        self._write([torch.from_numpy(self._stretcher.process(mixture.numpy()))])


@contextmanager
def open_backing_file(
    staging: StagingDirectory,
    stream: AudioStream,
    tags: Tags,
    settings: BackingSettings,
    format: str = "wav",
) -> Iterator[tuple[BackingRenderer, FileGroup]]:
    """Yield a renderer that writes ``backing.<format>`` in ``staging``, and that file's group."""
    with create_audio_writer(staging, ["backing"], stream, tags, format) as writer:
        renderer = BackingRenderer(stream, settings, writer.write)
        yield renderer, FileGroup(Group.BACKING, writer.paths, str(settings.semitones))
        renderer.flush()


@contextmanager
def open_stems(source: Separation | Path | None) -> Iterator[tuple[AudioStream, AudioStream]]:
    """Yield the vocals and accompaniment of a separation or of an output directory."""
    if isinstance(source, Separation):
        yield AudioStream.from_audio(source.vocals), AudioStream.from_audio(source.accompaniment)
        return
    pairs = ([source / f"{name}.{ext}" for name in STEM_NAMES] for ext in FORMATS) if source else ()
    if not (paths := next((pair for pair in pairs if all(map(Path.exists, pair))), None)):
        raise SettingsError(
            "A backing track requires the song's stems, but none were found. Run `transcribe` "
            "with --stems, or run `separate` with the same output directory."
        )
    with open_audio(paths[0]) as vocals, open_audio(paths[1]) as accompaniment:
        yield vocals, accompaniment
