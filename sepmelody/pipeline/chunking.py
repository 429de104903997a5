"""Splitting a stream into overlapping chunks, and trimming and crossfading their estimates."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sepmelody.dsp.blocks import SampleQueue
from sepmelody.errors import SettingsError
from sepmelody.separation.interface import Estimate, FrameFeatures, Needs
from sepmelody.types import Audio, Melody, Note, Segment

_MAX_CROSSFADE_S = 0.5
_OUTPUT_CHUNK_S = 10.0  # short, because the caller retains one while the next is computed
_UNLIMITED_S = 1e6
_TIME_DECIMALS = 9  # rounding gives a frame the same time in every chunk


@dataclass(frozen=True, eq=False, kw_only=True)
class SeparatedChunk(Estimate):
    """An interval of a separated song. Consecutive chunks have no gap and no overlap.

    Times are relative to the song. A field is None if it was not requested or not estimated.
    Only the first output chunk of each input chunk has ``fit``.
    """

    start_s: float
    end_s: float
    mixture: Audio

    def get_stems(self) -> tuple[Audio, Audio]:
        """Return the vocals and the accompaniment, or raise SettingsError."""
        if self.vocals is None or self.accompaniment is None:
            raise SettingsError(
                "The separator returned no stems. Use transcribe or extract_melody."
            )
        return self.vocals, self.accompaniment

    def get_frames(self) -> FrameFeatures:
        """Return the frame features, or raise SettingsError."""
        if self.frames is None:
            raise SettingsError("The chunk has no frame features. Request it with melody=True.")
        return self.frames


class ChunkBounds(NamedTuple):
    """The position of an input chunk. Steps are multiples of ``Needs.frame_s``, or samples."""

    offset_s: float  # time of `context_step`
    context_step: int  # first step, including the context
    start_step: int  # first step that is kept
    stop_step: int | None  # None for the last chunk


class Chunker:
    """Splits and reassembles one stream, in memory that is independent of its length."""

    def __init__(self, sample_rate: int, needs: Needs) -> None:
        self._sample_rate = sample_rate
        self._step_s = needs.frame_s or 1 / sample_rate
        self._chunk_steps, self._context_steps = (
            int(min(duration_s, _UNLIMITED_S) / self._step_s + 1e-6) + (duration_s > 0)
            for duration_s in (needs.piece_s or _UNLIMITED_S, needs.context_s)
        )
        overlap = self._step_to_sample(min(self._chunk_steps, self._context_steps)) - 1
        self._fade = torch.linspace(0, 1, max(min(int(_MAX_CROSSFADE_S * sample_rate), overlap), 0))
        self._tails: dict[str, Tensor] = {}  # each stem's samples after the previous chunk's end

    def split_stream(
        self, blocks: Iterable[Tensor], channel_count: int
    ) -> Iterator[tuple[Audio, ChunkBounds]]:
        """Yield each input chunk, with its context, from blocks of (channels, samples)."""
        queue = SampleQueue(blocks, channel_count)
        first = start = 0
        while True:
            stop = start + self._chunk_steps
            # The last chunk absorbs a remainder under half a chunk, which is too short to fit.
            max_length = self._count_samples(first, stop + max(self._chunk_steps // 2, 1))
            is_last = queue.peek(max_length).shape[-1] < max_length
            length = self._count_samples(first, stop + self._context_steps)
            bounds = ChunkBounds(self._step_to_time(first), first, start, None if is_last else stop)
            yield Audio(queue.peek(max_length if is_last else length), self._sample_rate), bounds
            if is_last:
                return
            first, start = max(stop - self._context_steps, 0), stop
            queue.read(self._count_samples(bounds.context_step, first))

    def trim_estimate(
        self, bounds: ChunkBounds, mixture: Audio, estimate: Estimate
    ) -> Iterator[SeparatedChunk]:
        """Remove the context from an input chunk's estimate, and yield it as output chunks."""
        offset_s, first, start_step, stop_step = bounds
        rate = self._sample_rate
        stride = math.ceil(_OUTPUT_CHUNK_S / self._step_s)
        end = stop_step or first + int(mixture.duration / self._step_s)
        steps = [start_step, *range(start_step + stride, end - stride // 2, stride), stop_step]
        length = mixture.samples.shape[-1]
        edges = [length if step is None else self._count_samples(first, step) for step in steps]
        frame_edges = [None if step is None else step - first for step in steps]
        # Annotations are split midway between frames, so rounding cannot move a frame across.
        times = [np.inf if step is None else self._step_to_time(step - 0.5) for step in steps]
        vocal_slices = self._split_stem("vocals", estimate.vocals, edges)
        accompaniment_slices = self._split_stem("accompaniment", estimate.accompaniment, edges)
        named_slices = {k: self._split_stem(k, stem, edges) for k, stem in estimate.stems.items()}
        for index, (start, stop) in enumerate(pairwise(edges)):
            samples = mixture.samples[:, start:stop].clone()
            vocals = next(vocal_slices, None)
            accompaniment = next(accompaniment_slices, None)
            annotations = crop_annotations(estimate, offset_s, *times[index : index + 2])
            columns = slice(*frame_edges[index : index + 2])
            yield SeparatedChunk(
                start_s=(self._step_to_sample(first) + start) / rate,
                end_s=(self._step_to_sample(first) + stop) / rate,
                mixture=Audio(samples, rate),
                vocals=vocals,
                accompaniment=accompaniment or (vocals and Audio(samples - vocals.samples, rate)),
                melody=annotations.melody,
                segments=annotations.segments,
                notes=annotations.notes,
                frames=estimate.frames and _crop_frames(estimate.frames, columns),
                fit=estimate.fit if index == 0 else None,
                stems={name: next(slices) for name, slices in named_slices.items()},
            )

    def _split_stem(self, name: str, stem: Audio | None, edges: list[int]) -> Iterator[Audio]:
        """Yield copies of ``stem`` between ``edges``, crossfaded from the previous chunk's tail."""
        if stem is None:
            return
        tail = self._tails.get(name)
        self._tails[name] = stem.samples[:, edges[-1] :][:, : len(self._fade)].clone()
        for start, stop in pairwise(edges):
            samples = stem.samples[:, start:stop].clone(memory_format=torch.contiguous_format)
            if tail is not None and start == edges[0]:
                head = samples[:, : tail.shape[-1]]
                head.copy_(tail[:, : head.shape[-1]].lerp(head, self._fade[: head.shape[-1]]))
            yield Audio(samples, stem.sample_rate)

    def _step_to_time(self, step: float) -> float:
        return round(step * self._step_s, _TIME_DECIMALS)

    def _step_to_sample(self, step: int) -> int:
        # Halves round down, so a song that ends on a frame keeps that frame in its last chunk.
        return math.ceil(step * self._step_s * self._sample_rate - 0.5001)

    def _count_samples(self, start_step: int, stop_step: int) -> int:
        # Each boundary is rounded independently, so rounding errors do not accumulate.
        return self._step_to_sample(stop_step) - self._step_to_sample(start_step)


def _crop_frames(frames: FrameFeatures, columns: slice) -> FrameFeatures:
    names = ("power", "mask", "posterior")
    return frames._replace(**{name: getattr(frames, name)[:, columns].clone() for name in names})


def crop_annotations(
    source: Estimate, shift_s: float, start_s: float = -np.inf, end_s: float = np.inf
) -> Estimate:
    """Shift the melody, segments and notes by ``shift_s``, and crop them to [start_s, end_s)."""
    melody = segments = notes = None
    if source.melody is not None:
        times = (source.melody.times + shift_s).round(_TIME_DECIMALS)
        rows = np.arange(*np.searchsorted(times, [start_s, end_s]))
        columns = (times, source.melody.f0_hz, source.melody.voiced, source.melody.confidence)
        melody = Melody(*(column[rows] for column in columns)) if len(rows) else None
    if source.segments is not None:
        bounds = np.reshape(source.segments, (-1, 2)) + float(shift_s)
        bounds = bounds.round(_TIME_DECIMALS).clip(start_s, end_s)
        segments = [Segment(onset, offset) for onset, offset in bounds.tolist() if onset < offset]
    if source.notes is not None:
        notes = [Note(on + shift_s, off + shift_s, midi) for on, off, midi in source.notes]
        notes = [note for note in notes if start_s <= note.onset_s < end_s]
    return Estimate(melody=melody, segments=segments, notes=notes)
