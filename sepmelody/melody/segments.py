"""Vocal activity detection, and conversion between segments and frame labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d

from sepmelody.dsp.clips import Clips
from sepmelody.dsp.sequences import find_runs
from sepmelody.prior.interface import Guess
from sepmelody.settings import check_ranges
from sepmelody.types import Array, Segment


class Segmenter(Protocol):
    """A vocal activity detector, which returns a boolean (batch, frames)."""

    def __call__(self, clips: Clips, guess: Guess) -> Tensor: ...


@dataclass(frozen=True)
class VoicingSegmenter:
    """Thresholds the prior's smoothed voicing, with a margin for consonants, breaths and reverb."""

    threshold: float = 0.3
    smoothing_s: float = 0.1
    margin_s: float = 0.3

    def __post_init__(self) -> None:
        check_ranges(self, threshold=(0, 1), smoothing_s=(0, 600), margin_s=(0, 600))

    def __call__(self, clips: Clips, guess: Guess) -> Tensor:
        activity = 1 - guess.nu[:, -1]
        if guess.mask is not None:  # the mask also detects speech and whispers, which lack pitch
            power_ratio = (guess.mask.square() * clips.power).sum(-2) / clips.power.sum(-2)
            activity = activity.maximum(2 * power_ratio)
        radius = round(self.smoothing_s / 2 * clips.frame_rate)
        active = avg_pool1d(activity * clips.audible, 2 * radius + 1, 1, radius) > self.threshold
        margin = round(self.margin_s * clips.frame_rate)
        return max_pool1d((active & clips.valid).float(), 2 * margin + 1, 1, margin) > 0


def segments_to_frames(segments: Iterable[Segment], times: Array) -> Array:
    """Return whether each of the sorted ``times`` lies in a segment."""
    is_vocal = np.zeros(len(times), dtype=bool)
    for start_s, end_s in segments:
        is_vocal[np.searchsorted(times, start_s) : np.searchsorted(times, end_s)] = True
    return is_vocal


def frames_to_segments(is_vocal: Array, times: Array, end_s: float) -> list[Segment]:
    """Return the runs of ``is_vocal``, with boundaries midway between frames."""
    boundaries = np.concatenate([[0], (times[:-1] + times[1:]) / 2, [end_s]])
    return [Segment(*pair) for pair in boundaries[find_runs(is_vocal)].round(6).tolist()]


def merge_segments(segments: Iterable[Segment]) -> list[Segment]:
    """Sort ``segments``, and merge those that are adjacent or overlap."""
    merged: list[Segment] = []
    for start_s, end_s in sorted(segments):
        if merged and start_s <= merged[-1].end_s + 1e-6:
            start_s, end_s = merged[-1].start_s, max(end_s, merged.pop().end_s)
        merged.append(Segment(start_s, end_s))
    return merged
