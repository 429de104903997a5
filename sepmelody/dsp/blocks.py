"""Block-wise processing in bounded memory."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
lazy import torch
lazy from torch import Tensor

_CPU_BLOCK_ELEMENTS = 1 << 18  # per thread; a few temporaries of this size fit in a core's cache
_GPU_BLOCK_ELEMENTS = 1 << 26


def split_frames(frame_count: int, elements_per_frame: int, device: torch.device) -> list[slice]:
    """Partition ``range(frame_count)`` into blocks whose size is efficient on ``device``."""
    is_cpu = device.type == "cpu"
    max_elements = _CPU_BLOCK_ELEMENTS * torch.get_num_threads() if is_cpu else _GPU_BLOCK_ELEMENTS
    block_length = max(max_elements // max(elements_per_frame, 1), 1)
    return [slice(start, start + block_length) for start in range(0, frame_count, block_length)]


def iter_context_slices(
    frame_count: int, block_length: int, context_length: int
) -> Iterator[tuple[slice, slice]]:
    """Yield ``(window, core)`` slices such that the ``x[window][core]`` partition a sequence ``x``.

    ``window`` is a block with up to ``context_length`` more frames on each side.
    """
    for start in range(0, frame_count, block_length):
        stop = min(start + block_length, frame_count)
        offset = max(start - context_length, 0)
        window = slice(offset, min(stop + context_length, frame_count))
        yield window, slice(start - offset, stop - offset)


def allocate_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like ``torch.empty``, but faster to fill on a CPU, because NumPy requests huge pages."""
    if device.type != "cpu" or not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(buffer).view(dtype).view(shape)


class SampleQueue:
    """A buffered reader over a stream of (channels, samples) blocks."""

    def __init__(self, blocks: Iterable[Tensor], channel_count: int) -> None:
        self._blocks = iter(blocks)
        self._buffer = torch.zeros(channel_count, 0)

    def peek(self, sample_count: int) -> Tensor:
        blocks, buffered_count = [self._buffer], self._buffer.shape[-1]
        while buffered_count < sample_count and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            buffered_count += block.shape[-1]
        if len(blocks) > 1:
            self._buffer = torch.cat(blocks, -1)
        return self._buffer[:, :sample_count]

    def read(self, sample_count: int) -> Tensor:
        """Consume and return ``sample_count`` samples, or fewer at the end of the stream."""
        samples = self.peek(sample_count)
        self._buffer = self._buffer[:, sample_count:]
        return samples
