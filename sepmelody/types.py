"""Value types shared by all packages. Times are in seconds and pitches in Hz.

torch is imported only when an :class:`Audio` is created, so ``engrave`` runs without it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import torch
lazy from torch import Tensor

from sepmelody.errors import AnnotationError, AudioError
from sepmelody.mp3 import encode_data_uri
from sepmelody.settings import MAX_CHANNELS

Array = NDArray[Any]
PathName = str | PathLike[str]
type Device = str | torch.device
type SegmentsSource = PathName | Sequence[tuple[float, float]]
# Defining a dataclass evaluates its field annotations. The alias keeps the import lazy.
type Samples = Tensor


@dataclass(frozen=True, eq=False)
class Audio:
    """Floating-point samples of shape (channels, samples), and their sample rate.

    NumPy arrays, integer PCM and 1-D input are converted by :func:`to_channels_first`.
    """

    samples: Samples
    sample_rate: int

    def __post_init__(self) -> None:
        samples, rate = self.samples, self.sample_rate
        if not (isinstance(rate, Real) and 0 < rate < math.inf and rate == int(rate)):
            raise AudioError(f"The sample rate is {rate!r}. Use a positive integer, in Hz.")
        object.__setattr__(self, "sample_rate", int(rate))
        if not (isinstance(samples, Tensor) and samples.ndim == 2 and samples.is_floating_point()):
            object.__setattr__(self, "samples", to_channels_first(samples))

    @property
    def duration(self) -> float:
        """The duration in seconds."""
        return self.samples.shape[-1] / self.sample_rate

    def numpy(self) -> Array:
        return self.samples.detach().cpu().numpy()

    def _repr_html_(self) -> str:
        data_uri = encode_data_uri(self.numpy(), self.sample_rate)
        return f'<audio controls preload="none" src="{data_uri}"></audio>'

    def __repr__(self) -> str:
        return f"Audio({len(self.samples)} ch, {self.duration:.2f} s, {self.sample_rate} Hz)"


def to_channels_first(samples: ArrayLike | Tensor) -> Tensor:
    """Convert (channels, samples), (samples, channels) or (samples) to float32 (channels, samples).

    Integers are interpreted as PCM and scaled to [-1, 1).
    """
    expected = "Audio must be floats or 8 to 32-bit PCM, of shape (samples) or (channels, samples)"
    if not isinstance(samples, Tensor):
        try:
            array = np.asarray(samples)
            samples = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        except (TypeError, ValueError) as error:
            raise AudioError(f"{expected}, got {type(samples).__name__}.") from error
    unsupported = samples.is_complex() or samples.dtype in (torch.bool, torch.int64, torch.uint64)
    if unsupported or samples.ndim not in (1, 2):
        raise AudioError(f"{expected}, got {samples.dtype} of shape {tuple(samples.shape)}.")
    if not samples.is_floating_point():
        limits = torch.iinfo(samples.dtype)
        full_scale = (limits.max - limits.min + 1) / 2
        samples = (samples.double() - (limits.min + full_scale)) / full_scale
    rows: Tensor = torch.atleast_2d(samples).float()
    return rows.T if len(rows) > MAX_CHANNELS >= rows.shape[1] > 0 else rows


@dataclass(frozen=True, eq=False)
class Melody:
    """A pitch track. In unvoiced frames, ``f0_hz`` holds a pitch estimate, or 0 if none exists."""

    times: Array
    f0_hz: Array
    voiced: Array
    confidence: Array

    def __post_init__(self) -> None:
        if not len(self.times) == len(self.f0_hz) == len(self.voiced) == len(self.confidence) > 0:
            raise AnnotationError("A melody needs one pitch for each time, and at least one time.")
        if not (np.isfinite(self.times).all() and np.isfinite(self.f0_hz).all()):
            raise AnnotationError("A melody's times and pitches must be finite.")
        if len(unordered := np.flatnonzero(np.diff(self.times) <= 0)):
            first, second = self.times[unordered[0] : unordered[0] + 2]
            raise AnnotationError(f"Times must increase, but {second:g} s follows {first:g} s.")

    @classmethod
    def from_f0(cls, times: ArrayLike, f0_hz: ArrayLike) -> Melody:
        """Create a melody from ``f0_hz`` that is 0, negative or NaN in unvoiced frames."""
        signed = np.nan_to_num(np.asarray(f0_hz, dtype=float), posinf=np.inf, neginf=np.inf)
        voiced = signed > 0
        return cls(np.asarray(times, dtype=float), np.abs(signed), voiced, voiced.astype(float))

    @classmethod
    def concatenate(cls, melodies: Iterable[Melody]) -> Melody:
        columns = ((m.times, m.f0_hz, m.voiced, m.confidence) for m in melodies)
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    @property
    def signed_f0_hz(self) -> Array:
        """The pitches in mir_eval's convention: negative in unvoiced frames."""
        return np.where(self.voiced, self.f0_hz, -self.f0_hz)

    def at(self, times: Array) -> Array:
        """Interpolate log f0 at ``times``. Return 0 where unvoiced or over a hop from any frame."""
        if not self.voiced.any():
            return np.zeros(len(times))
        nearest = np.interp(times, self.times, np.arange(len(self.times))).round().astype(int)
        hop_s = np.median(np.diff(self.times)) if len(self.times) > 1 else 0.0
        voiced = self.voiced[nearest] & (np.abs(times - self.times[nearest]) <= hop_s)
        log_f0 = np.interp(times, self.times[self.voiced], np.log(self.f0_hz[self.voiced]))
        return np.where(voiced, np.exp(log_f0), 0.0)

    def __repr__(self) -> str:
        return f"Melody({len(self.times)} frames, {self.voiced.mean():.0%} voiced)"


class Segment(NamedTuple):
    """An interval of vocal activity."""

    start_s: float
    end_s: float


class Note(NamedTuple):
    """A note event. ``midi`` may be fractional."""

    onset_s: float
    offset_s: float
    midi: float
