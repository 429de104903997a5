"""A cancellable thread pool, which overlaps the I/O of some songs with computation on others."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from itertools import islice

lazy import torch

_MAX_CPU_WORKERS = 6  # each holds a chunk in memory, and more would contend for the GIL
_MAX_GPU_WORKERS = 16  # these only decode; the GPU processes their chunks in batches
_worker_state = threading.local()


def raise_if_cancelled() -> None:
    """Raise ``KeyboardInterrupt`` in a worker whose caller has left :func:`run_in_parallel`."""
    cancelled = getattr(_worker_state, "cancelled", None)
    if cancelled is not None and cancelled.is_set():
        raise KeyboardInterrupt


def choose_worker_count(device: torch.device, item_count: int) -> int:
    if device.type == "cuda":
        return max(min(item_count, _MAX_GPU_WORKERS), 1)
    worker_count = min(torch.get_num_threads(), _MAX_CPU_WORKERS)
    # With few items, one long item would leave the other workers idle.
    return worker_count if item_count >= 2 * worker_count else 1


def map_in_parallel[Result](
    function: Callable[[int], Result], indices: Sequence[int], device: torch.device
) -> list[Result]:
    """Call ``function`` on ``indices`` in the given order. Return the results sorted by index."""
    with run_in_parallel(function, indices, choose_worker_count(device, len(indices))) as completed:
        results = {index: get_result() for index, get_result in completed}
    return [results[index] for index in sorted(results)]


@contextmanager
def run_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Iterator[tuple[Item, Callable[[], Result]]]]:
    """Yield an iterator of ``(item, get_result)`` in completion order. ``get_result`` may raise.

    ``items`` is consumed lazily in the calling thread. The workers divide torch's intra-op
    threads among them, and are cancelled when the context exits.
    """
    if worker_count == 1:
        yield ((item, partial(function, item)) for item in items)
        return
    thread_count, cancelled = torch.get_num_threads(), threading.Event()

    def initialize_worker() -> None:
        _worker_state.cancelled = cancelled
        torch.set_num_threads(max(thread_count // worker_count, 1))

    def iter_completed(pool: ThreadPoolExecutor) -> Iterator[tuple[Item, Callable[[], Result]]]:
        pending = iter(items)
        running: dict[Future[Result], Item] = {}
        while True:
            for item in islice(pending, worker_count - len(running)):
                running[pool.submit(function, item)] = item
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result

    try:
        with ThreadPoolExecutor(worker_count, initializer=initialize_worker) as pool:
            try:
                yield iter_completed(pool)
            finally:
                cancelled.set()
    finally:
        torch.set_num_threads(thread_count)
