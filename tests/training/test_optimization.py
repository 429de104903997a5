"""The losses and the optimizer, against independent references."""

import math
from copy import deepcopy

import pytest
import torch
from torch import nn

from sepmelody.dsp.stft import compute_power, stft
from sepmelody.prior.cascade import RefinerCascade
from sepmelody.prior.features import BANDS, HOP, PITCHES, WINDOW, bands_to_bins
from sepmelody.prior.network import Prediction
from sepmelody.prior.refiner import REFINER_BIN_COUNT, PhaseRefiner
from sepmelody.training.augmentation.renderer import MixtureBatch
from sepmelody.training.losses import (
    MaskTarget,
    Targets,
    compute_refiner_loss,
    compute_waveform_loss,
)
from sepmelody.training.optimizer import Optimizer

FRAME_COUNT = 32


class OracleRefiner(nn.Module):
    def __init__(self, vocals):
        super().__init__()
        self.reference = stft(vocals, WINDOW, HOP).mT[..., :REFINER_BIN_COUNT]

    def forward(self, mixture, vocals):
        return self.reference - vocals


@pytest.fixture
def loss_inputs():
    """A random prediction, with the targets and the batch, for sources of white noise."""
    torch.manual_seed(0)
    signals = []
    for hop_length in (HOP, 2 * HOP):
        vocals, accompaniment = torch.randn(2, 1, 2, FRAME_COUNT * hop_length - 1)
        signals += [vocals + accompaniment, vocals]
    batch = MixtureBatch(*signals, torch.zeros(1, FRAME_COUNT))
    sizes = PITCHES + 1, BANDS, BANDS, 32
    logits = [torch.randn(1, FRAME_COUNT, size, requires_grad=True) for size in sizes]
    return Prediction(*logits), Targets.from_batch(batch), batch


def test_mask_target_expands_squared_error(song):
    mixture, vocals = song.mixture.samples[None], song.vocals.samples[None]
    mask = torch.rand(1, 401, BANDS, generator=torch.Generator().manual_seed(0))
    error = bands_to_bins(mask) * stft(mixture, WINDOW, HOP).mT - stft(vocals, WINDOW, HOP).mT
    expected = compute_power(error)[..., :-1].sum()
    target = MaskTarget.from_signals(mixture, vocals)
    torch.testing.assert_close(target.compute_error(mask)[0], expected)


@pytest.mark.parametrize("mask_value", [0.2, 0.5, 0.9])
def test_waveform_loss_of_constant_mask_matches_scaled_mixture(song, mask_value):
    mixture, vocals = (x.samples[None, :1].expand(1, 2, -1) for x in (song.mixture, song.vocals))
    logit = torch.tensor(mask_value).logit().requires_grad_()
    logits = logit.expand(1, mixture.shape[-1] // HOP + 1, BANDS)
    error = logit.sigmoid() * mixture - vocals
    expected = 0.75 * (error.square().sum() / mixture.square().sum() + 0.003).log10()
    expected = expected + 1.2 * error.abs().sum() / mixture.abs().sum()
    loss = compute_waveform_loss(logits, mixture, vocals)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-3)
    gradient, expected_gradient = (torch.autograd.grad(x, logit)[0] for x in (loss, expected))
    assert gradient.item() == pytest.approx(expected_gradient.item(), abs=2e-3)


@pytest.mark.parametrize("has_cascade", [False, True])
def test_refiner_loss_is_zero_at_initialization_and_trains_only_refiners(loss_inputs, has_cascade):
    refiner, cascade = PhaseRefiner(), RefinerCascade() if has_cascade else None
    loss = compute_refiner_loss(refiner, cascade, *loss_inputs)
    assert loss.item() == pytest.approx(0, abs=1e-6)
    loss.backward()
    assert all(logits.grad is None for logits in loss_inputs[0])
    for stage in [refiner, *([*cascade.low_band, cascade.high_band] if cascade else [])]:
        assert any(weight.grad is not None and weight.grad.any() for weight in stage.parameters())


def test_cascade_passes_no_gradient_to_phase_refiner(loss_inputs):
    refiner, gradients = PhaseRefiner(), []
    nn.init.normal_(refiner.write.weight)
    for cascade in (None, RefinerCascade()):
        loss = compute_refiner_loss(refiner, cascade, *loss_inputs)
        gradients += torch.autograd.grad(loss, refiner.read.weight)
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def test_refiner_loss_of_oracle_matches_removed_error(loss_inputs):
    prediction, targets, batch = loss_inputs
    prediction = prediction._replace(mask=torch.zeros_like(prediction.mask))
    oracle = OracleRefiner(batch.vocals).eval()
    loss = compute_refiner_loss(oracle, None, prediction, targets, batch)
    # A mask of 0.5 leaves a white error with 1/4 of the mixture's energy, and the oracle removes
    # 1/4 of its bins. The L1 norm of Gaussian noise is proportional to its standard deviation.
    expected = 0.75 * math.log10((0.1875 + 0.003) / 0.253) + 1.2 * (math.sqrt(0.1875) - 0.5)
    assert loss.item() == pytest.approx(expected, abs=0.02)


def test_optimizer_matches_torch_muon_and_adam():
    torch.manual_seed(0)
    sizes = [(20, 32), (32, 32), (32, 32), (32, 16), (16, 4)]  # the last is too small for Muon
    network = nn.Sequential(*(nn.Linear(*size) for size in sizes))
    reference, initial = deepcopy(network), deepcopy(network)
    matrices = [layer.weight for layer in reference[:-1]]
    others = [reference[-1].weight, *(layer.bias for layer in reference)]
    muon = torch.optim.Muon(matrices, 0.01, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    optimizer, adam = Optimizer(network), torch.optim.Adam(others, 0.01, betas=(0.9, 0.98))
    for _ in range(4):
        for weight, copy in zip(network.parameters(), reference.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            copy.grad = weight.grad.clone()
        optimizer.step(0.01)
        nn.utils.clip_grad_norm_(reference.parameters(), 2.0)
        muon.step()
        adam.step()
    parameters = [module.parameters() for module in (network, reference, initial)]
    for actual, expected, start in zip(*parameters, strict=True):
        # torch.optim.Muon orthogonalizes in bfloat16.
        assert (actual - expected).norm() < 0.03 * (expected - start).norm()
