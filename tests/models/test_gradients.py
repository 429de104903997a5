"""NMF, EM and the Wiener filters are differentiable."""

from dataclasses import replace

import pytest
import torch
from reference_models import MONOTONIC, SMALL_SIZES, VARIANTS, create_variant
from torch.autograd import gradcheck

from sepmelody import SourceFilter, models
from sepmelody.dsp.clips import Clips
from sepmelody.dsp.stft import compute_power
from sepmelody.prior.harmonic import HarmonicPrior
from sepmelody.prior.interface import Guess


def make_leaves(*tensors):
    return [x.clone().requires_grad_() for x in tensors]


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_nmf_gradcheck(beta):
    power, p = create_variant("pitch_guide", **SMALL_SIZES)

    def compute_variance(power, bin_weights):
        return models.nmf(power, 2, iterations=2, beta=beta, bin_weights=bin_weights).variance

    assert gradcheck(compute_variance, make_leaves(power, p.guide.share), fast_mode=True)


@pytest.mark.parametrize(("iterations", "beta"), [(0, 0.0), (2, 0.0), (2, 1.0)])
@pytest.mark.parametrize("name", VARIANTS)
def test_em_and_wiener_mask_gradcheck(name, iterations, beta):
    power, initial = create_variant(name, **SMALL_SIZES)
    float_tensors = {key: x for key, x in initial.tensors.items() if x.is_floating_point()}
    guide_mask = torch.zeros_like(power) if initial.guide is None else initial.guide.share

    def compute_outputs(power, guide_mask, *values):
        p = initial.replace_tensors(**dict(zip(float_tensors, values, strict=True)))
        p = replace(p, guide=p.guide and p.guide._replace(share=guide_mask))
        fit = models.run_em(power, p, replace(MONOTONIC, iterations=iterations, beta=beta))
        return models.wiener_mask(*fit[:2]), fit.posterior.pitch, fit.log_likelihood

    assert gradcheck(
        compute_outputs, make_leaves(power, guide_mask, *float_tensors.values()), fast_mode=True
    )


def test_autograd_fallback_gradcheck():
    class AutogradMixture(models.InstantaneousMixture):
        def __call__(self, p):
            return models.Variance(super().__call__(p).values)

    class Energy(models.Penalty):
        def __call__(self, values):
            return values.square()

    power, initial = create_variant("imm", **SMALL_SIZES)
    initial = replace(
        initial, structure=models.Structure(voice_model=AutogradMixture(), penalties=(Energy(),))
    )

    def compute_mask(power, sources):
        return models.wiener_mask(
            *models.run_em(power, initial.replace_tensors(sources=sources), MONOTONIC)[:2]
        )

    assert gradcheck(compute_mask, make_leaves(power, initial.sources), fast_mode=True)


@pytest.mark.parametrize("identical", [False, True])
def test_multichannel_wiener_gradcheck(identical):
    rng = torch.Generator().manual_seed(0)
    spectra = torch.randn(1 if identical else 2, 3, 8, generator=rng, dtype=torch.complex128)
    mask = 0.1 + 0.8 * torch.rand(3, 8, generator=rng, dtype=torch.float64)

    def filter_vocals(spectra, mask):
        return models.multichannel_wiener(spectra.expand(2, -1, -1), mask)

    assert gradcheck(filter_vocals, make_leaves(spectra, mask), fast_mode=True)


@pytest.mark.parametrize("iterations", [0, 2])
@pytest.mark.parametrize("preset", ["wiener", "pitch_prior", "gmm"])
def test_prior_output_receives_finite_gradients(song, preset, iterations):
    audio = song.mixture.samples[None, :, 40_000:56_000].repeat(2, 1, 1)
    clips = Clips.of(audio, SourceFilter(), torch.tensor([16_000, 9_000]))
    pitch, mask = make_leaves(HarmonicPrior()(clips).pitch, torch.full_like(clips.power, 0.4))
    prior_output = Guess(pitch, None if preset == "pitch_prior" else mask)
    model = SourceFilter.preset(preset, pitch_prior=lambda _: prior_output, iterations=iterations)
    is_vocal = (torch.arange(clips.frames) > 10).expand(2, -1)
    model.voice(clips, model.analyse(clips, is_vocal).mask).square().sum().backward()
    for leaf in (x for x in prior_output[:2] if x is not None):
        assert leaf.grad.isfinite().all() and leaf.grad.any()


def test_open_quotient_is_learned_through_em():
    hz, f0 = torch.linspace(0, 2000, 129).double(), torch.tensor([110.0, 140, 170, 210]).double()
    p = create_variant("gmm", bins=129, frames=50, pitches=4, filters=1)[1]
    p = p.replace_tensors(gains=50 * p.gains, filter_weights=torch.ones_like(p.filter_weights))

    def build_parameters(value):
        return p.replace_tensors(sources=models.source_spectra(f0, hz, models.KLGLOTT88(value)))

    sampled = models.sample(build_parameters(0.25))
    power, quotient = (
        compute_power(sampled.voice + sampled.music),
        torch.tensor(0.17, requires_grad=True),
    )
    optimizer = torch.optim.Rprop([quotient], lr=0.01)
    for _ in range(12):
        fit = models.run_em(
            power, build_parameters(quotient), replace(MONOTONIC, beta=0.0, iterations=1)
        )
        quotient.grad = torch.autograd.grad(-fit.log_likelihood[-1], quotient)[0]
        optimizer.step()
    assert quotient.item() == pytest.approx(0.25, abs=0.01)
