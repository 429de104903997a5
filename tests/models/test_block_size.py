"""A source model with temporal context gives the same fit for every block size."""

from dataclasses import replace

import pytest
import torch
from reference_models import MONOTONIC, create_variant

from sepmelody import models
from sepmelody.dsp import blocks


class TemporalConvolution:
    """Convolves each frame factor with (1, 0.5, 0.25), and relies on autograd's adjoints."""

    def __call__(self, p):
        tensors = dict(vars(p))
        for name in (name for name, scope in self.factors.items() if scope == "frame"):
            padded = torch.nn.functional.pad(tensors[name], (2, 0))
            tensors[name] = padded[..., 2:] + 0.5 * padded[..., 1:-1] + 0.25 * padded[..., :-2]
        return models.Variance(super().__call__(type(p)(**tensors)).values)


@pytest.mark.parametrize("role", ["voice_model", "music_model", "unvoiced_model"])
def test_convolutive_model_is_independent_of_block_size(role, monkeypatch):
    power, initial = create_variant("all_components", (2,), frames=11)
    base = type(getattr(initial.structure, role))
    model = type("Convolutive", (TemporalConvolution, base), {})()
    initial = replace(initial, structure=replace(initial.structure, **{role: model}))

    def compute_outputs():
        fit = models.run_em(power, initial, MONOTONIC)
        return fit.parameters.tensors, fit.log_likelihood, models.wiener_mask(*fit[:2])

    # In a single block, the framewise code path is a valid reference.
    with monkeypatch.context() as patch:
        patch.setattr(type(model), "framewise", True)
        expected = compute_outputs()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    for frame_count in (1, 4, 11):
        element_count = frame_count * initial.gains[..., :1].numel() * len(initial.sources)
        monkeypatch.setattr(blocks, "_CPU_BLOCK_ELEMENTS", element_count)
        torch.testing.assert_close(compute_outputs(), expected, rtol=1e-9, atol=1e-12)


def test_overriding_call_resets_framewise():
    class Unchanged(models.NMF):
        pass

    class Overridden(Unchanged):
        def __call__(self, p):
            return super().__call__(p)

    class Declared(Overridden):
        framewise = True

    assert (Unchanged.framewise, Overridden.framewise, Declared.framewise) == (True, False, True)
