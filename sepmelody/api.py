"""The top-level functions for separation and melody extraction."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from os import PathLike

from torch import Tensor

from sepmelody.errors import AudioError
from sepmelody.io.decode import open_audio
from sepmelody.io.stream import AudioStream, to_audio
from sepmelody.models.em import Callback
from sepmelody.outputs.manifest import FileGroup
from sepmelody.outputs.staging import StagingDirectory
from sepmelody.pipeline import Pipeline, accumulators
from sepmelody.pipeline.voice_splitting import VoiceWriter
from sepmelody.runtime.parallel import run_in_parallel
from sepmelody.runtime.paths import expand_user_path
from sepmelody.separation.registry import SeparatorSpec
from sepmelody.separation.result import Separation
from sepmelody.separation.source_filter import SourceFilter
from sepmelody.types import Array, Audio, Device, Melody, PathName, SegmentsSource

AudioSource = PathName | Audio | Array | Tensor | tuple[Array | Tensor, int]
DEFAULT_MODEL = SourceFilter()


def separate(
    source: AudioSource,
    sample_rate: int | None = None,
    *,
    model: SeparatorSpec = DEFAULT_MODEL,
    segments: SegmentsSource | None = None,
    pitch: PathName | Melody | None = None,
    device: Device = "auto",
    callback: Callback | None = None,
) -> Separation:
    """Separate a song into vocals and accompaniment, and extract its melody.

    ``source`` is a path, an :class:`Audio`, or samples with their ``sample_rate``. ``model`` is a
    separator or any value of ``--separator``. ``segments`` (start and end in seconds) and ``pitch``
    override the model's estimates; each may be a path. ``callback`` runs at every EM iteration.

    >>> result = separate(example().mixture)
    >>> result.vocals.samples.shape == result.accompaniment.samples.shape
    True
    """
    pipeline = Pipeline.of(model, device, segments, pitch, callback)
    return _separate_source(pipeline, source, sample_rate)


def separate_many(
    sources: Iterable[AudioSource], *, model: SeparatorSpec = DEFAULT_MODEL, device: Device = "auto"
) -> list[Separation]:
    """Separate several songs concurrently: on all cores, or in batches that fit the GPU."""
    if isinstance(sources, str | PathLike | Audio):
        raise AudioError("separate_many takes a list of songs. For one song, use separate.")
    songs = list(sources)
    pipeline = Pipeline.of(model, device)
    pipeline.load_weights()

    def separate_song(index: int) -> Separation:
        return _separate_source(pipeline, songs[index], None)

    indices = range(len(songs))
    with run_in_parallel(separate_song, indices, pipeline.get_worker_count(len(songs))) as jobs:
        results = {index: get_result() for index, get_result in jobs}
    return [results[index] for index in indices]


def _separate_source(pipeline: Pipeline, source: AudioSource, rate: int | None) -> Separation:
    with open_source(source, rate) as stream:
        accumulator = accumulators.SeparationAccumulator(stream)
        for chunk in pipeline.pieces(stream):
            accumulator.add_chunk(chunk)
        return accumulator.build_separation(pipeline.provenance)


def extract_melody(
    source: AudioSource,
    sample_rate: int | None = None,
    *,
    model: SeparatorSpec = DEFAULT_MODEL,
    segments: SegmentsSource | None = None,
    device: Device = "auto",
) -> Melody:
    """Extract the vocal melody without computing stems. The default model skips EM here."""
    pipeline = Pipeline.of(model, device, segments).optimize_for_melody()
    with open_source(source, sample_rate) as stream:
        return pipeline.extract_melody(stream)


def write_separation(
    stream: AudioStream,
    staging: StagingDirectory,
    pipeline: Pipeline,
    format: str,
    picture: bool,
    player: bool = False,
) -> tuple[list[FileGroup], accumulators.AnnotationAccumulator]:
    """Stage the files of ``sepmelody separate`` in bounded memory. The caller commits them."""
    writer = accumulators.ChunkWriter(staging, stream, format, picture=picture, player=player)
    writers: list[accumulators.ChunkWriter | VoiceWriter] = [writer]
    if pipeline.parts is not None:
        writers.append(VoiceWriter(staging, stream, format, pipeline.parts, pipeline.device))
    with ExitStack() as stack:
        for consumer in writers:
            stack.enter_context(consumer)
        for chunk in pipeline.pieces(stream):
            for consumer in writers:
                consumer.add_chunk(chunk)
        groups = [group for consumer in writers for group in consumer.finish_files()]
    return groups, writer.annotations


@contextmanager
def open_source(source: AudioSource, sample_rate: int | None) -> Iterator[AudioStream]:
    """Open a path, an :class:`Audio`, samples, or a (samples, sample rate) pair as a stream."""
    if sample_rate is None and isinstance(source, tuple | list) and len(source) == 2:
        # soundfile and librosa return the sample rate last, and SciPy returns it first.
        source = to_audio(*(source[::-1] if isinstance(source[0], Real) else source))
    if isinstance(source, str | PathLike | Audio) == (sample_rate is not None):
        raise AudioError("sample_rate is required for an array or tensor, and invalid otherwise.")
    if isinstance(source, str | PathLike):
        with open_audio(expand_user_path(source)) as stream:
            yield stream
    else:
        audio = source if isinstance(source, Audio) else to_audio(source, sample_rate or 0)
        yield AudioStream.from_audio(audio)
