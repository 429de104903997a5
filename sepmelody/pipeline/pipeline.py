"""Runs any separator on a song. The commands, the API, sweeps and search all use it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch

from sepmelody.datasets.track import Song
from sepmelody.errors import AnnotationError, SettingsError
from sepmelody.io.annotations import check_annotations, read_segments
from sepmelody.io.stream import AudioStream
from sepmelody.models.em import Callback
from sepmelody.outputs.manifest import Provenance, StoredStems
from sepmelody.pipeline.accumulators import (
    AnnotationAccumulator,
    NamedStemAccumulator,
    StemAccumulator,
)
from sepmelody.pipeline.adapter import CallableAdapter, get_optional_parameters
from sepmelody.pipeline.chunking import Chunker, SeparatedChunk, crop_annotations
from sepmelody.pipeline.melody_extraction import add_melody
from sepmelody.pipeline.provenance import attach_stored_stems, compute_provenance
from sepmelody.pipeline.voice_splitting import read_part
from sepmelody.runtime.batch_executor import run_on_device
from sepmelody.runtime.device import resolve_device
from sepmelody.runtime.parallel import choose_worker_count, raise_if_cancelled
from sepmelody.separation import interface
from sepmelody.separation.interface import BatchSeparator, Chunk, Estimate, MelodyExtractor
from sepmelody.separation.registry import SeparatorSpec, create_preset, create_separator
from sepmelody.types import Audio, Device, Melody, PathName, Segment, SegmentsSource

_DEFAULT_EXTRACTOR = create_preset("network")  # EM adds little on vocals that are already separated


class _NullSeparator:
    needs = interface.Needs(piece_s=10, context_s=0, thread_safe=True)

    def __call__(self, mixture: Audio) -> Estimate:
        return Estimate()


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A separator, its device, and the user's annotations. Create one with :meth:`of`.

    It is thread-safe. On a GPU, chunks from concurrent threads are batched.
    """

    separator: interface.Separator
    device: torch.device
    segments: Sequence[Segment] | None = None
    pitch: Melody | None = None
    callback: Callback | None = None
    progress: Callable[[float], object] | None = None  # receives the seconds of audio processed
    # Runs on the separated vocals if `separator` is not itself a MelodyExtractor.
    fallback_extractor: MelodyExtractor = _DEFAULT_EXTRACTOR
    stored_stems: StoredStems | None = None  # see `reuse_stems`
    # The singers' parts, if the vocals are to be split. Empty selects lead and backing vocals.
    parts: Sequence[Melody] | None = None

    def __post_init__(self) -> None:
        for start_s, end_s in self.segments or ():
            if not 0 <= start_s <= end_s:
                raise AnnotationError(f"A segment cannot run from {start_s:g} to {end_s:g} s.")

    @classmethod
    def of(
        cls,
        model: SeparatorSpec,
        device: Device = "auto",
        segments: SegmentsSource | None = None,
        pitch: PathName | Melody | None = None,
        callback: Callback | None = None,
        weights: PathName | None = None,
        quality: str | None = None,
    ) -> Self:
        """Create a pipeline from user input: a separator or its name, and annotations or paths.

        ``weights`` applies to :attr:`melody_extractor`, and ``quality`` to the separator.
        """
        separator = create_separator(model)
        if quality is not None:
            if not isinstance(separator, interface.SupportsQuality):
                raise SettingsError(f"quality is {quality!r}, but the separator has no such field.")
            separator = separator.with_quality(quality)
        if isinstance(segments, str | PathLike):
            segments = read_segments(segments)
        try:
            spans = None if segments is None else [Segment(*map(float, pair)) for pair in segments]
        except (TypeError, ValueError) as error:
            raise AnnotationError("segments must be a file, or (start_s, end_s) pairs.") from error
        melody = read_part(pitch) if isinstance(pitch, str | PathLike) else pitch
        if not isinstance(melody, Melody | None):
            raise AnnotationError("pitch must be a file, or Melody.from_f0(times, f0_hz).")
        pipeline = cls(separator, resolve_device(device), spans, melody, callback)
        if weights is not None:
            pipeline = pipeline._replace_extractor(pipeline.melody_extractor.with_weights(weights))
        pipeline.melody_extractor.check_annotations(spans, melody)
        return pipeline

    @property
    def melody_extractor(self) -> MelodyExtractor:
        """The separator if it is a :class:`MelodyExtractor`, and otherwise the fallback."""
        if isinstance(self.separator, MelodyExtractor):
            return self.separator
        return self.fallback_extractor

    def _replace_extractor(self, extractor: MelodyExtractor) -> Self:
        if isinstance(self.separator, MelodyExtractor):
            return replace(self, separator=extractor)
        return replace(self, fallback_extractor=extractor)

    def optimize_for_melody(self) -> Self:
        """Return a copy that skips the computation that only stems and scores require."""
        return self._replace_extractor(self.melody_extractor.optimize_for_melody())

    @cached_property
    def provenance(self) -> Provenance:
        """The identity of the separator, settings, weights and annotations behind the stems."""
        if self.stored_stems is not None:
            return self.stored_stems.provenance
        melodies = [self.pitch, *(self.parts or ())]
        return compute_provenance(self.separator, self.melody_extractor, self.segments, melodies)

    def reuse_stems(self, stems: StoredStems) -> Self:
        """Return a copy whose :meth:`pieces` reads one song's stems from files.

        If this separator made them, the melody is that of a fresh run. Otherwise, the fallback
        extractor estimates it from the stored vocals.
        """
        is_same_method = stems.provenance.model == self.provenance.model
        if is_same_method and isinstance(self.separator, MelodyExtractor):
            return replace(self, stored_stems=stems)
        return replace(self, separator=_NullSeparator(), stored_stems=stems)

    def get_input_paths(self, stream: AudioStream) -> list[Path]:
        """Return the stem files that :meth:`pieces` reads for ``stream``."""
        if self.stored_stems is not None:
            return [self.stored_stems.vocals_path, self.stored_stems.accompaniment_path]
        if isinstance(self.separator, interface.ReadsStemFiles):
            return [self.separator.find_vocals_file(stream.song_name, stream.path)]
        return []

    def load_weights(self) -> None:
        """Validate the separator's signature and load all weights, to fail before any song."""
        get_optional_parameters(self.separator)
        for component in (self.melody_extractor, self.separator):
            if isinstance(component, interface.SupportsLoadWeights):
                component.load_weights()

    def get_worker_count(self, song_count: int) -> int:
        """Return the number of threads with which to process ``song_count`` songs."""
        is_serial = (
            self.device.type == "cpu" and not interface.get_needs(self.separator).thread_safe
        )
        return 1 if is_serial else choose_worker_count(self.device, song_count)

    def pieces(
        self,
        stream: AudioStream,
        *,
        stems: bool = True,
        melody: bool = True,
        name: str | None = None,
        truth: Song | None = None,
    ) -> Iterator[SeparatedChunk]:
        """Yield the separated song in chunks of about 10 s. Leaving the loop cancels the rest.

        With ``stems``, each chunk has both stems. With ``melody``, it has a melody, segments and
        frame features. Otherwise, these are present only if the separator returns them.
        """
        chunks = self._separate_stream(stream, stems and self.stored_stems is None, name, truth)
        if self.stored_stems is not None:
            chunks = attach_stored_stems(chunks, self.stored_stems, stream.sample_rate)
        if melody and not isinstance(self.separator, MelodyExtractor):
            chunks = map(self._drop_overridden_fields, chunks)
            needs = interface.get_needs(self.fallback_extractor)
            chunks = add_melody(chunks, needs, self._run_fallback)
        for chunk in chunks:
            if stems:
                chunk.get_stems()  # raises if the separator returned none
            raise_if_cancelled()
            yield chunk
            if self.progress is not None:
                self.progress(chunk.end_s)
        check_annotations(stream.name, chunk.end_s, self.segments, self.pitch)

    def extract_melody(
        self, stream: AudioStream, *, name: str | None = None, truth: Song | None = None
    ) -> Melody:
        """Return the melody of a song. Call :meth:`optimize_for_melody` first for speed."""
        annotations = AnnotationAccumulator()
        for chunk in self.pieces(stream, stems=False, name=name, truth=truth):
            annotations.add_chunk(chunk)
        return annotations.melody

    def compute_estimate(
        self, mixture: Audio, *, name: str | None = None, truth: Song | None = None
    ) -> Estimate:
        """Return the separator's own output for a whole song, without the fallback extractor."""
        stream = AudioStream.from_audio(mixture)
        annotations = AnnotationAccumulator()
        stems, named_stems = StemAccumulator(stream), NamedStemAccumulator()
        for chunk in self._separate_stream(stream, True, name, truth):
            annotations.add_chunk(chunk)
            named_stems.add_chunk(chunk)
            if chunk.vocals is not None:
                stems.add_chunk(chunk)
        vocals, accompaniment = (None, None) if chunk.vocals is None else stems.pop_stems()
        estimate = replace(annotations.build_estimate(), stems=named_stems.pop_stems())
        return replace(estimate, vocals=vocals, accompaniment=accompaniment)

    def _separate_stream(
        self, stream: AudioStream, stems: bool, name: str | None, truth: Song | None
    ) -> Iterator[SeparatedChunk]:
        needs = interface.get_needs(self.separator)
        separator: Any = self.separator
        if not isinstance(separator, BatchSeparator):
            if "truth" in get_optional_parameters(separator):
                if truth is None:
                    raise SettingsError("The separator takes `truth`, so only sweeps can run it.")
                needs = replace(needs, piece_s=None)  # the references cover the whole song
            separator = CallableAdapter(separator)
        chunker = Chunker(stream.sample_rate, needs)
        for mixture, bounds in chunker.split_stream(stream, stream.channel_count):
            chunk = Chunk(mixture, bounds.offset_s, name or stream.song_name, stream.path)
            chunk = replace(chunk, truth=truth, stems=stems)
            # The estimate is not bound to a name, so it is freed before the next one is computed.
            yield from chunker.trim_estimate(bounds, mixture, self._run_separator(separator, chunk))

    def _run_fallback(self, vocals: Audio, offset_s: float) -> Estimate:
        return self._run_separator(self.fallback_extractor, Chunk(vocals, offset_s, stems=False))

    def _run_separator(self, separator: BatchSeparator[Any, Any], chunk: Chunk) -> Estimate:
        known = Estimate(melody=self.pitch, segments=self.segments)
        known = crop_annotations(known, -chunk.start_s)
        chunk = replace(chunk, segments=known.segments, pitch=known.melody, callback=self.callback)
        prepared = separator.prepare(chunk)
        result = run_on_device(
            self.device, separator.separate_batch, prepared, prepared.kind, prepared.device_bytes
        )
        return separator.finish(prepared, result)

    def _drop_overridden_fields(self, chunk: SeparatedChunk) -> SeparatedChunk:
        """Discard the separator's annotations where the user supplied their own."""
        if self.pitch is not None:
            chunk = replace(chunk, melody=None, notes=None)
        return chunk if self.segments is None else replace(chunk, segments=None)
