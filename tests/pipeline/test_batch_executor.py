"""The per-device batch executor. Its logic is device-independent, so these tests use the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import wait_until

import sepmelody
from sepmelody import Audio, SourceFilter
from sepmelody.metrics.separation import compute_sdr
from sepmelody.pipeline import Pipeline
from sepmelody.prior.learned import LearnedPrior
from sepmelody.runtime.batch_executor import BatchExecutor, run_on_device
from sepmelody.runtime.device import describe_device
from sepmelody.runtime.parallel import run_in_parallel

OUT_OF_MEMORY_ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
]


class Doubler:
    """Doubles each item, and raises `error` for a batch larger than `max_batch_size`."""

    def __init__(self, max_batch_size=99, error=OUT_OF_MEMORY_ERRORS[0]):
        self.max_batch_size = max_batch_size
        self.error = error
        self.sizes = []
        self.threads = set()

    def __call__(self, items, device):
        self.threads.add(threading.get_ident())
        if len(items) > self.max_batch_size:
            raise self.error
        self.sizes.append(len(items))
        return [2 * item for item in items]


@pytest.fixture
def executor():
    return BatchExecutor(torch.device("cpu"))


def submit_concurrently(executor, calls):
    """Block the executor until all `calls` are pending, and return their futures."""

    def block_executor(items, device):
        wait_until(lambda: len(executor.pending) > len(calls))
        return items

    with ThreadPoolExecutor(len(calls) + 1) as pool:
        pool.submit(executor.run, block_executor, 0, None, 1)
        wait_until(lambda: executor.pending)
        return [pool.submit(call) for call in calls]


def submit_items(executor, function, items, get_key=lambda item: "key", get_size=lambda item: 1):
    calls = [lambda i=item: executor.run(function, i, get_key(i), get_size(i)) for item in items]
    return submit_concurrently(executor, calls)


def test_concurrent_requests_run_as_one_batch_on_one_thread(executor):
    function = Doubler()
    assert [f.result() for f in submit_items(executor, function, range(8))] == list(range(0, 16, 2))
    assert function.sizes == [8] and len(function.threads) == 1
    assert threading.get_ident() not in function.threads


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"get_key": lambda item: item % 2}, [3, 3]),
        ({"get_key": lambda item: None}, [1] * 6),
        ({"get_size": lambda item: 100 if item else 1}, [1, 5]),
    ],
)
def test_only_compatible_items_are_batched(executor, options, sizes):
    function = Doubler()
    submit_items(executor, function, range(6), **options)
    assert sorted(function.sizes) == sizes


def test_non_cpu_device_has_dedicated_thread():
    def get_thread_id(device):
        return run_on_device(torch.device(device), lambda items, _: [threading.get_ident()], 0)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(get_thread_id, ["meta"] * 8)) == {get_thread_id("meta")}
    assert get_thread_id("cpu") == threading.get_ident() != get_thread_id("meta")


def test_batch_size_is_limited_by_free_memory(executor):
    function, executor.get_free_bytes = Doubler(), lambda: 3.5
    submit_items(executor, function, range(7))
    assert function.sizes == [3, 3, 1]


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS, ids=["torch", "cublas", "cufft", "cudnn"])
def test_batch_size_shrinks_on_out_of_memory_and_recovers(executor, error):
    function = Doubler(2, error)
    assert [f.result() for f in submit_items(executor, function, range(8))] == list(range(0, 16, 2))
    assert max(function.sizes) == 2
    function.max_batch_size = 99
    for _ in range(4):
        submit_items(executor, function, range(8))
    assert function.sizes[-1] == 8


def test_oversized_item_is_retried_once_and_fails_alone(executor):
    attempts = []

    def fail_on_zero(items, device):
        attempts.append(items)
        if 0 in items:
            raise OUT_OF_MEMORY_ERRORS[1]
        return items

    first, *others = submit_items(executor, fail_on_zero, range(4))
    assert first.exception() is OUT_OF_MEMORY_ERRORS[1] and [f.result() for f in others] == [
        1,
        2,
        3,
    ]
    assert 1 <= attempts.count([0]) <= 2
    attempts.clear()
    with pytest.raises(RuntimeError):
        executor.run(fail_on_zero, 0, None, 1)
    assert attempts == [[0], [0]]


def test_invalid_item_does_not_fail_its_batch(executor):
    futures = submit_items(executor, Doubler(), [1, {}, 3])
    assert isinstance(futures[1].exception(), TypeError)
    assert (futures[0].result(), futures[2].result()) == (2, 6)


def test_nested_request_does_not_deadlock(executor):
    assert (
        executor.run(lambda items, _: [executor.run(Doubler(), items[0], None, 1)], 4, None, 1) == 8
    )


def test_cancelled_request_is_dropped(executor):
    function, release = Doubler(), threading.Event()

    def submit_item(item):
        if not item:
            return wait_until(lambda: len(executor.pending) == 2)
        return executor.run(function, item, None, 1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(executor.run, lambda items, _: [release.wait(60)], 0, None, 1)
        wait_until(lambda: executor.pending)
        with run_in_parallel(submit_item, range(2), 2) as results:
            next(results)
        release.set()
    wait_until(lambda: not executor.pending)
    assert not function.sizes


@pytest.mark.parametrize("has_annotations", [False, True])
def test_batched_songs_match_single_songs(song, executor, monkeypatch, has_annotations):
    sizes = []

    class BatchSizeRecorder(SourceFilter):
        def voice(self, clips, mask):
            sizes.append(len(mask))
            return super().voice(clips, mask)

    pitch = sepmelody.Melody.from_f0(np.arange(100) / 50, np.linspace(200, 300, 100))
    annotations = {"segments": [(0.3, 1.5)], "pitch": pitch} if has_annotations else {}
    model = BatchSizeRecorder(pitch_prior=LearnedPrior(bfloat16=False))
    songs = [Audio(song.mixture.samples[:, -n:], 16_000) for n in (50_000, 33_333, 41_000)]
    singles = [
        sepmelody.separate(audio, model=model, device="cpu", **annotations) for audio in songs
    ]
    monkeypatch.setattr(
        "sepmelody.pipeline.pipeline.run_on_device", lambda device, *request: executor.run(*request)
    )
    calls = [
        lambda x=x: sepmelody.separate(x, model=model, device="cpu", **annotations) for x in songs
    ]
    batched = [future.result() for future in submit_concurrently(executor, calls)]
    assert sizes == [1, 1, 1, 3]  # the Wiener filter also runs batched
    for estimate, expected in zip(batched, singles, strict=True):
        assert compute_sdr(expected.vocals.numpy(), estimate.vocals.numpy()) > 45
        torch.testing.assert_close(estimate.posterior, expected.posterior, atol=5e-3, rtol=0)
        torch.testing.assert_close(
            estimate.log_likelihood, expected.log_likelihood, atol=0, rtol=1e-3
        )
        torch.testing.assert_close(
            estimate.spectrogram.power, expected.spectrogram.power, atol=1e-4, rtol=1e-2
        )
        assert estimate.parameters.gains.shape == expected.parameters.gains.shape


def test_device_description_reports_tf32(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    assert "TF32" in describe_device(torch.device("cuda"))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert describe_device(torch.device("cuda:1")) == "cuda:1"


def test_gpu_uses_many_workers_for_non_thread_safe_separator():
    assert Pipeline(lambda mixture: mixture, torch.device("cuda")).get_worker_count(10) == 10
    assert Pipeline(lambda mixture: mixture, torch.device("cpu")).get_worker_count(10) == 1
