"""Transcription of a song, from memory or from a stream of separated chunks."""

from dataclasses import replace
from typing import Any

from sepmelody.api import DEFAULT_MODEL, AudioSource, open_source
from sepmelody.io.stream import AudioStream
from sepmelody.pipeline import Pipeline, SeparatedChunk
from sepmelody.pipeline.accumulators import (
    AnnotationAccumulator,
    ChunkConsumer,
    SeparationAccumulator,
)
from sepmelody.separation.registry import SeparatorSpec
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.analysis import analyze_song
from sepmelody.transcription.features import SpectralFeatures
from sepmelody.transcription.harmony.chroma import ChromaExtractor
from sepmelody.transcription.lyrics.aligner import Aligner, create_aligner
from sepmelody.transcription.result import Transcription
from sepmelody.types import Device, Melody, PathName, SegmentsSource


def transcribe(
    source: AudioSource,
    sample_rate: int | None = None,
    *,
    model: SeparatorSpec = DEFAULT_MODEL,
    segments: SegmentsSource | None = None,
    pitch: PathName | Melody | None = None,
    device: Device = "auto",
    lyrics: PathName | None = None,
    lyrics_model: PathName | None = None,
    language: str | None = None,
    **score: Any,
) -> Transcription:
    """Transcribe the vocal melody of a song or a solo voice. The input is as for ``separate``.

    ``score`` sets ``tempo``, ``metre``, ``key``, ``transpose`` and the other fields of
    :class:`~sepmelody.settings.ScoreSettings`. ``lyrics`` is a path, or the text itself if it
    contains a line break. A ``language`` other than English requires a matching ``lyrics_model``.
    """
    settings = ScoreSettings(**score)
    pipeline = Pipeline.of(model, device, segments, pitch)
    aligner = create_aligner(lyrics, pipeline.device, lyrics_model, language)
    with open_source(source, sample_rate) as stream:
        accumulator = SeparationAccumulator(stream)
        transcription = transcribe_stream(stream, pipeline, settings, accumulator, aligner=aligner)
    return replace(transcription, separation=accumulator.build_separation(pipeline.provenance))


def transcribe_stream(
    stream: AudioStream,
    pipeline: Pipeline,
    settings: ScoreSettings,
    *consumers: ChunkConsumer,
    aligner: Aligner | None = None,
) -> Transcription:
    """Transcribe ``stream`` in one pass, also sending each separated chunk to ``consumers``."""
    transcriber = Transcriber(aligner)
    for chunk in pipeline.pieces(stream, stems=bool(consumers or aligner)):
        for consumer in (transcriber, *consumers):
            consumer.add_chunk(chunk)
    transcription = transcriber.build_transcription(stream, settings)
    return replace(transcription, provenance=pipeline.provenance)


class Transcriber:
    """Accumulates the frame-level features that transcription needs, and discards the audio."""

    def __init__(self, aligner: Aligner | None = None) -> None:
        self._aligner, self._frame_rate = aligner, 0.0
        self._annotations = AnnotationAccumulator()
        self._chroma_extractor = ChromaExtractor()
        self._features: list[SpectralFeatures] = []

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        self._frame_rate = chunk.get_frames().grid.frame_rate
        self._features.append(SpectralFeatures.from_frames(chunk.get_frames()))
        self._annotations.add_chunk(chunk)
        self._chroma_extractor.add_chunk(chunk)
        if self._aligner is not None:
            self._aligner.add_chunk(chunk)

    def build_transcription(self, stream: AudioStream, settings: ScoreSettings) -> Transcription:
        """Analyze the accumulated features. Call once, after the last chunk of ``stream``."""
        melody, notes = self._annotations.melody, self._annotations.notes
        features = SpectralFeatures.concatenate(self._features)
        chroma = self._chroma_extractor.finalize_features()
        words = self._aligner.align_words(melody) if self._aligner else ()
        analysis = analyze_song(
            melody, features, chroma, self._frame_rate, settings, stream.tags, notes, words
        )
        if stream.path is not None:
            analysis = replace(analysis, file_name=stream.path.name)
        return Transcription(analysis, settings, identity=stream.identity)
