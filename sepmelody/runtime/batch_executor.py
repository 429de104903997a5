"""Dynamic batching: one thread per GPU runs the requests of all other threads.

No other thread uses the device, so torch's lazy initializers never run concurrently, and every
allocation belongs to a batch that can be split and retried when memory runs out.
"""

import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import torch

from sepmelody.errors import is_out_of_memory
from sepmelody.runtime.parallel import raise_if_cancelled

type BatchFunction[Item, Result] = Callable[[Sequence[Item], torch.device], Sequence[Result]]

_BATCH_GROWTH_FACTOR = 1.25  # multiplies max_batch_bytes after each successful batch
_MAX_SIZE_RATIO = 2.5  # between items of a batch; above it, padding costs more than batching saves


def run_on_device[Item, Result](
    device: torch.device,
    function: BatchFunction[Item, Result],
    item: Item,
    batch_key: Hashable | None = None,
    size_bytes: float = 1,
) -> Result:
    """Return ``function([item], device)[0]``.

    On a GPU, concurrent calls with the same ``function`` and ``batch_key`` may run as one batch.
    """
    if device.type == "cpu":
        return function([item], device)[0]
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    with _executors_lock:
        if device not in _executors:
            _executors[device] = BatchExecutor(device)
    return _executors[device].run(function, item, batch_key, size_bytes)


@dataclass(eq=False)
class _Request:
    function: BatchFunction[Any, Any]
    item: Any  # None once the caller has stopped waiting
    batch_key: Hashable | None  # None disables batching
    size_bytes: float
    is_retry: bool = False
    future: Future[Any] = field(default_factory=Future)

    def can_batch_with(self, other: _Request) -> bool:
        return (
            self.batch_key is not None
            and (self.function, self.batch_key) == (other.function, other.batch_key)
            and 1 / _MAX_SIZE_RATIO < self.size_bytes / other.size_bytes < _MAX_SIZE_RATIO
        )


class BatchExecutor:
    """Runs the oldest pending request, batched with every compatible one that fits in memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.max_batch_bytes = math.inf  # halved after an out-of-memory error
        self.pending: list[_Request] = []  # other threads only append
        self._thread_state = threading.local()
        self._pool = ThreadPoolExecutor(1, "sepmelody-device")

    def run[Item, Result](
        self,
        function: BatchFunction[Item, Result],
        item: Item,
        batch_key: Hashable | None,
        size_bytes: float,
    ) -> Result:
        if hasattr(self._thread_state, "is_executor"):  # a reentrant call would deadlock
            return function([item], self.device)[0]
        request = _Request(function, item, batch_key, size_bytes)
        self.pending.append(request)
        self._pool.submit(self._process_pending)
        try:
            while not wait([request.future], timeout=0.2).done:
                raise_if_cancelled()
            return request.future.result()
        finally:
            request.item = None

    def get_free_bytes(self) -> float:
        if self.device.type != "cuda":
            return math.inf
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def _process_pending(self) -> None:
        self._thread_state.is_executor = True
        while self.pending:
            batch = [self.pending[0]]
            try:
                self._extend_batch(batch)
                self._run_batch(batch)
            except BaseException as error:
                self._handle_error(batch, error)

    def _extend_batch(self, batch: list[_Request]) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            if batch[0].is_retry:
                torch.cuda.empty_cache()  # cuBLAS, cuDNN and cuFFT allocate outside torch's cache
        max_bytes = min(self.get_free_bytes(), self.max_batch_bytes)
        for other in self.pending[1:]:
            if batch[0].can_batch_with(other) and _count_padded_bytes([*batch, other]) <= max_bytes:
                batch.append(other)

    def _run_batch(self, batch: list[_Request]) -> None:
        items = {request: item for request in batch if (item := request.item) is not None}
        results = batch[0].function([*items.values()], self.device) if items else []
        # list() checks the lengths before any future is resolved.
        for request, result in list(zip(items, results, strict=True)):
            request.future.set_result(result)
        for request in batch:
            self.pending.remove(request)
        self.max_batch_bytes *= _BATCH_GROWTH_FACTOR

    def _handle_error(self, batch: list[_Request], error: BaseException) -> None:
        """Schedule a retry in smaller batches, or fail the single request that raised ``error``."""
        first, is_oom = batch[0], is_out_of_memory(error)
        if len(batch) > 1 and not is_oom:
            for request in batch:
                request.batch_key = None
        elif is_oom and (len(batch) > 1 or not first.is_retry):
            if len(batch) > 1:
                self.max_batch_bytes = _count_padded_bytes(batch) / 2
            first.is_retry = True
        else:
            self.pending.remove(first)
            # The traceback would keep the tensors of the failed attempt allocated.
            first.future.set_exception(error.with_traceback(None) if is_oom else error)


def _count_padded_bytes(batch: Sequence[_Request]) -> float:
    return len(batch) * max(request.size_bytes for request in batch)


_executors: dict[torch.device, BatchExecutor] = {}
_executors_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executors.clear)
