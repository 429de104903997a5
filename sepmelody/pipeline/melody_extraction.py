"""Melody extraction from the stems of a separator that is not a MelodyExtractor."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from sepmelody.dsp.clips import Clips
from sepmelody.dsp.stft import compute_power, stft
from sepmelody.pipeline.accumulators import AnnotationAccumulator, check_stem_names
from sepmelody.pipeline.chunking import Chunker, SeparatedChunk, crop_annotations
from sepmelody.separation.band_split import split_bands
from sepmelody.separation.batching import compute_mean_power
from sepmelody.separation.interface import Estimate, FrameFeatures, Needs
from sepmelody.types import Audio, Melody


def add_melody(
    chunks: Iterator[SeparatedChunk], needs: Needs, extract: Callable[[Audio, float], Estimate]
) -> Iterator[SeparatedChunk]:
    """Split a separated song again by ``needs``, and add ``extract(vocals, offset_s)``.

    The separator's own melody, segments and notes take precedence. If it returned no stems, the
    extractor runs on the mixture.
    """
    first = next(chunks)
    channel_count = len(first.mixture.samples)
    rate = first.mixture.sample_rate
    annotations = AnnotationAccumulator()
    chunker = Chunker(rate, needs)
    names = list(first.stems)

    def stack_signals(chunk: SeparatedChunk) -> Tensor:
        annotations.add_chunk(chunk)
        check_stem_names(first.stems, chunk.stems)
        signals = (chunk.mixture, chunk.vocals, chunk.accompaniment, *map(chunk.stems.get, names))
        return torch.cat([signal.samples for signal in signals if signal is not None])

    blocks = map(stack_signals, chain([first], chunks))
    row_count = channel_count * ((1 if first.vocals is None else 3) + len(names))
    for stacked, bounds in chunker.split_stream(blocks, row_count):
        mixture, *stems = (Audio(samples, rate) for samples in stacked.samples.split(channel_count))
        named = dict(zip(names, stems[len(stems) - len(names) :], strict=True))
        del stems[len(stems) - len(names) :]
        estimate = replace(extract(stems[0] if stems else mixture, bounds.offset_s), stems=named)
        if stems:
            frames = estimate.frames and _compute_features(estimate.frames, mixture, stems[0])
            estimate = replace(estimate, vocals=stems[0], accompaniment=stems[1], frames=frames)
        supplied = crop_annotations(annotations.build_estimate(), -bounds.offset_s)
        if supplied.melody is not None and estimate.melody is not None:
            estimate = replace(estimate, melody=_resample_melody(supplied.melody, estimate.melody))
        if supplied.segments is not None:
            estimate = replace(estimate, segments=supplied.segments)
        if supplied.notes is not None:
            estimate = replace(estimate, notes=supplied.notes)
        yield from chunker.trim_estimate(bounds, mixture, estimate)
        del estimate, mixture, stems, named, stacked  # free them before the next chunk is separated


def _compute_features(frames: FrameFeatures, mixture: Audio, vocals: Audio) -> FrameFeatures:
    """Return ``frames`` with the power of ``mixture`` and the ratio mask of ``vocals``."""
    grid = frames.grid
    mix, stem = (split_bands(x, grid, with_high_band=False).low_band for x in (mixture, vocals))
    powers = [compute_power(stft(x, grid.window, grid.hop)).sum(0) for x in (stem, mix - stem)]
    clips = Clips.of(mix[None], grid)
    mask = powers[0] / (powers[0] + powers[1] + 1e-30)
    return frames._replace(power=clips.power[0], level=float(compute_mean_power(clips)), mask=mask)


def _resample_melody(melody: Melody, target: Melody) -> Melody:
    """Interpolate ``melody`` at ``target.times``. Unvoiced frames take the pitch of ``target``."""
    f0_hz = melody.at(target.times)
    confidence = np.interp(target.times, melody.times, melody.confidence)
    return Melody(target.times, np.where(f0_hz > 0, f0_hz, target.f0_hz), f0_hz > 0, confidence)
