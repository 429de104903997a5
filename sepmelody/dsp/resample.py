"""Sample rate conversion with soxr."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import soxr
lazy import torch
lazy from torch import Tensor

from sepmelody.types import Array, Audio


def resample(audio: Audio, sample_rate: int) -> Audio:
    """Return ``audio`` at ``sample_rate`` on the CPU, or unchanged if it already has that rate."""
    if audio.sample_rate == sample_rate:
        return audio
    samples = resample_array(audio.numpy(), audio.sample_rate, sample_rate)
    return Audio(torch.from_numpy(np.ascontiguousarray(samples)), sample_rate)


def resample_array(samples: Array, from_rate: float, to_rate: float) -> Array:
    """Resample a (samples) or (channels, samples) array, in float32."""
    return soxr.resample(samples.T.astype(np.float32, copy=False), from_rate, to_rate).T


def resample_tensor(samples: Tensor, from_rate: int, to_rate: int) -> Tensor:
    """Resample (channels, samples) differentiably. soxr runs on the CPU for any device."""
    if from_rate == to_rate:
        return samples
    if samples.requires_grad and torch.is_grad_enabled():
        return _define_resample_function().apply(samples, from_rate, to_rate)
    quality = "VHQ" if samples.dtype == torch.float64 else "HQ"  # HQ computes in float32
    resampled = soxr.resample(samples.numpy(force=True).T, from_rate, to_rate, quality).T
    return torch.from_numpy(resampled).to(samples.device)


@cache
def _define_resample_function() -> Any:
    """Return the autograd function. A module-level subclass would import torch eagerly."""

    class Resample(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, samples: Tensor, from_rate: int, to_rate: int) -> Tensor:
            context.sizes = samples.shape[-1], from_rate, to_rate
            return resample_tensor(samples, from_rate, to_rate)

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
            # Both directions use one linear-phase low-pass filter, so each is the other's adjoint.
            sample_count, from_rate, to_rate = context.sizes
            padded = torch.nn.functional.pad(gradient, (0, 1))  # the length was rounded
            adjoint = resample_tensor(padded, to_rate, from_rate)[:, :sample_count]
            return adjoint * (to_rate / from_rate), None, None

    return Resample


def resample_blocks(
    blocks: Iterable[Tensor], channel_count: int, from_rate: int, to_rate: int
) -> Iterator[Tensor]:
    if from_rate == to_rate:
        yield from blocks
        return
    resampler = StreamResampler(from_rate, to_rate, channel_count)
    for block in blocks:
        yield torch.from_numpy(resampler.process(block.numpy()))
    yield torch.from_numpy(resampler.flush())


class StreamResampler:
    """Resamples consecutive (channels, samples) blocks as one float32 signal, with no offset."""

    def __init__(
        self, from_rate: float, to_rate: float, channel_count: int = 1, quality: str = "HQ"
    ) -> None:
        self._stream = soxr.ResampleStream(from_rate, to_rate, channel_count, quality=quality)
        self._empty_block = np.zeros((0, channel_count), np.float32)

    def process(self, samples: Array) -> Array:
        """Consume ``samples``, and return the output that is available so far."""
        return self._stream.resample_chunk(np.ascontiguousarray(samples.T, np.float32)).T

    def flush(self) -> Array:
        return self._stream.resample_chunk(self._empty_block, last=True).T
