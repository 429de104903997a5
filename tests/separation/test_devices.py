"""CPU checks of the GPU code path: no mixed devices, no host synchronization, and few kernels."""

import threading
from dataclasses import replace

import pytest
import torch
from helpers import create_random_parameters
from torch.utils._python_dispatch import TorchDispatchMode

import sepmelody
from sepmelody.dsp.clips import Clips
from sepmelody.models import e_step, m_step
from sepmelody.runtime.parallel import raise_if_cancelled, run_in_parallel
from sepmelody.separation.presets import PRESETS
from sepmelody.separation.source_filter import SourceFilter


class OperationCounter(TorchDispatchMode):
    """Counts operations, and fails on one that mixes devices."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        leaves = torch.utils._pytree.tree_leaves([args, kwargs])
        devices = {t.device for t in leaves if isinstance(t, torch.Tensor) and t.ndim}
        assert len(devices) <= 1, function
        self.count += not function.is_view
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("preset", PRESETS)
def test_model_runs_on_meta_device(preset):
    """A meta tensor has no values, so a host synchronization raises. The cascade has one."""
    model = SourceFilter.preset(preset, iterations=1, dictionary_iterations=1, quality="fast")
    with OperationCounter():
        clips = Clips.of(
            torch.empty(3, 2, 16_000, device="meta"), model, torch.tensor([9, 99, 999])
        )
        estimate = model.analyse(clips)
        vocals = model.voice(clips, estimate.mask)
        vocals = estimate.refine(clips, vocals) if estimate.refine else vocals
    assert (vocals.device.type, vocals.shape) == ("meta", clips.audio.shape)


def test_em_operation_count_is_small_and_independent_of_length():
    counts = []
    for frame_count in (10, 2000):
        parameters = create_random_parameters((2,), bins=513, frames=frame_count, pitches=2)
        parameters = replace(parameters, **{k: v.to("meta") for k, v in parameters.tensors.items()})
        power = torch.empty(2, 513, frame_count, dtype=torch.float64, device="meta")
        with OperationCounter() as counter:
            m_step(power, parameters, e_step(power, parameters))
        counts.append(counter.count)
    assert counts[0] == counts[1] < 200


def test_separate_many_matches_separate(song, result):
    short = sepmelody.Audio(song.mixture.samples[:1, :20_000], 16_000)
    thread_count = torch.get_num_threads()
    results = sepmelody.separate_many([song.mixture, short, short, short], device="cpu")
    torch.testing.assert_close(results[0].vocals.samples, result.vocals.samples, atol=1e-3, rtol=0)
    assert (results[2].vocals.samples.shape, torch.get_num_threads()) == ((1, 20_000), thread_count)


def test_workers_are_cancelled_when_caller_raises():
    started = []

    def process_item(item):
        started.append(item)
        while item:
            raise_if_cancelled()
            threading.Event().wait(0.01)

    with pytest.raises(ZeroDivisionError), run_in_parallel(process_item, range(50), 2) as results:
        next(results)
        raise ZeroDivisionError
    assert set(started) <= {0, 1}
