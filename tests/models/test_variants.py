"""Each model variant against its reference implementation, and user-defined components."""

from dataclasses import dataclass, replace
from itertools import pairwise, product

import pytest
import torch
from reference_models import (
    MONOTONIC,
    SMALL_SIZES,
    VARIANTS,
    compute_state_costs,
    compute_total_penalty,
    compute_vocal_variances,
    create_variant,
)

from sepmelody import SourceFilter, models, separate
from sepmelody.dsp import blocks
from sepmelody.dsp.clips import Clips
from sepmelody.dsp.stft import compute_power
from sepmelody.errors import SettingsError
from sepmelody.metrics.separation import compute_sdr
from sepmelody.prior.harmonic import HarmonicPrior


def flatten_states(posterior):
    return torch.cat([posterior.voiced.flatten(-3, -2), posterior.silent[..., None, :]], -2)


def compute_log_transition(p, t, source, target):
    """Return the log weight of the transition from `source` in frame `t` to `target`."""
    leaps, (filter_count, candidate_count) = p.structure.transitions, p.gains.shape[:2]
    if leaps is None:
        return 0.0
    if silent_count := (source, target).count(filter_count * candidate_count):
        return 1.0 if silent_count == 2 else -leaps.voicing_cost
    source_pitch = p.candidates[source % candidate_count, t]
    interval = abs(int(source_pitch - p.candidates[target % candidate_count, t + 1]))
    filter_cost = leaps.filter_cost * (source // candidate_count != target // candidate_count)
    return -leaps.semitone_cost * min(max(interval - 0.4, 0), 6) - filter_cost


@pytest.mark.parametrize("beta", [0.0, 1.0])
@pytest.mark.parametrize("name", VARIANTS)
def test_posterior_objective_and_mask_match_a_sum_over_all_paths(name, beta, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ELEMENTS", 50)
    power, p = create_variant(name, **SMALL_SIZES)
    settings = replace(MONOTONIC, beta=beta, iterations=0)
    costs = compute_state_costs(power, p, settings)
    torch.testing.assert_close(models.state_log_likelihoods(power, p, settings), -costs)

    voiced = torch.einsum("k,ct->kct", p.filter_prior, p.pitch_prior[:-1]).flatten(0, 1)
    joint = (torch.cat([voiced, p.pitch_prior[-1:]]).log() - settings.tau * costs).numpy()
    gamma = torch.zeros_like(costs)
    for path in product(range(len(costs)), repeat=4):
        log_transition = sum(
            compute_log_transition(p, t, *pair) for t, pair in enumerate(pairwise(path))
        )
        gamma.numpy()[path, range(4)] += torch.e ** (joint[path, range(4)].sum() + log_transition)
    objective = gamma[:, 0].sum().log() - settings.tau * compute_total_penalty(p)
    gamma = gamma / gamma.sum(0)
    if "filter_gains" in p.extra:
        weighted = gamma[:-1] * p.gains[0]
        gamma[:-1] = gamma[:-1].sum(0) * weighted / weighted.sum(0)
    fit = models.run_em(power, p, settings)
    torch.testing.assert_close(flatten_states(fit.posterior), gamma)
    torch.testing.assert_close(fit.log_likelihood[0], objective)

    a, accompaniment = p.structure.wiener_exponent, p.dictionary @ p.activations
    vocals = torch.stack([torch.stack(compute_vocal_variances(p, t)) for t in range(4)], -1)
    mask = (gamma[:, None] * vocals**a / (vocals**a + accompaniment**a)).sum(0)
    torch.testing.assert_close(models.wiener_mask(p, fit.posterior), mask)


@pytest.mark.parametrize("name", [name for name in VARIANTS if "penalties" not in VARIANTS[name]])
def test_update_is_the_ratio_of_the_gradient_parts(name, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ELEMENTS", 50)
    (power, initial), settings = create_variant(name, **SMALL_SIZES), replace(MONOTONIC, beta=0.0)
    posterior = models.e_step(power, initial, settings)
    for factor in initial.structure.factors:
        theta = initial.tensors[factor].clone().requires_grad_()
        p = initial.replace_tensors(**{factor: theta})
        gamma = flatten_states(posterior)
        grad_neg, grad_pos = (
            torch.autograd.grad((gamma * compute_state_costs(power, p, settings, d)).sum(), theta)
            for d in (lambda x, y, _: -x / y, lambda x, y, _: y.log())
        )
        actual = models.update_factors(power, initial, posterior, [factor], settings).tensors
        torch.testing.assert_close(actual[factor], theta * (grad_neg[0] / grad_pos[0]).sqrt())


@pytest.mark.parametrize("name", ["penalties", "all_components"])
def test_penalized_update_opposes_the_total_gradient(name):
    power, initial = create_variant(name, **SMALL_SIZES)
    posterior = models.e_step(power, initial, MONOTONIC)
    for factor in initial.structure.factors:
        theta = initial.tensors[factor].clone().requires_grad_()
        p = initial.replace_tensors(**{factor: theta})
        cost = (flatten_states(posterior) * compute_state_costs(power, p, MONOTONIC)).sum()
        (gradient,) = torch.autograd.grad(cost + compute_total_penalty(p), theta)
        updated = models.update_factors(power, initial, posterior, [factor], MONOTONIC)
        assert torch.equal(updated.tensors[factor] > theta, gradient < 0)


@pytest.mark.parametrize(
    "penalty", [models.Sparsity(), models.Smoothness(axis=-2), models.Smoothness()]
)
def test_penalty_parts_differ_by_the_gradient(penalty):
    values = create_variant("gmm")[1].gains
    grad_neg, grad_pos = penalty.parts(values)
    autograd_neg, autograd_pos = models.Penalty.parts(penalty, values)
    torch.testing.assert_close(grad_pos - grad_neg, autograd_pos - autograd_neg)
    assert min(grad_neg.min(), grad_pos.min(), autograd_neg.min(), autograd_pos.min()) >= 0


@pytest.mark.parametrize("beta", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("name", VARIANTS)
def test_em_increases_the_objective_monotonically(name, beta):
    power, initial = create_variant(name, (3,), seed=5)
    fit = models.run_em(power, initial, replace(MONOTONIC, beta=beta, iterations=15))
    assert (fit.log_likelihood.diff() > 0).all()


@pytest.mark.parametrize("name", VARIANTS)
def test_padding_does_not_affect_the_fit(name):
    power, initial = create_variant(name, (2,))
    batched = models.run_em(power, initial, MONOTONIC, torch.arange(12) < torch.tensor([[12], [7]]))
    expected = models.run_em(power[1:, :, :7], initial.select_clip(1, 7), MONOTONIC)
    actual = batched.select_clip(1, 7)
    torch.testing.assert_close(actual.parameters.tensors, expected.parameters.tensors)
    torch.testing.assert_close(actual[1:], expected[1:])


def test_constant_candidates_use_one_transition_matrix():
    power, p = create_variant("hmm", **SMALL_SIZES)
    p = p.replace_tensors(candidates=torch.arange(2)[:, None].expand(2, 4))
    shapes = []

    def record_shapes(before, after):
        shapes.append(before.midi.shape)
        return p.structure.transitions(before, after)

    instrumented = replace(p, structure=models.Structure(transitions=record_shapes))
    varying_candidates = torch.cat([p.candidates[:, :3], torch.zeros(2, 1, dtype=torch.long)], 1)
    constant, varying = (
        models.e_step(
            power, instrumented.replace_tensors(candidates=c), MONOTONIC, torch.arange(4) < 3
        )
        for c in (p.candidates, varying_candidates)
    )
    assert shapes == [(1, 5, 1), (3, 5, 1)]
    torch.testing.assert_close(constant, varying)


def test_sampled_vocals_have_the_instantaneous_mixture_variance():
    p = create_variant("all_components", frames=1500)[1]
    sampled = models.sample(p)
    states = torch.where(sampled.pitch >= 0, 0, -1)
    expected = torch.stack(
        [compute_vocal_variances(p, t)[state] for t, state in enumerate(states)], -1
    )
    assert (compute_power(sampled.voice) / expected**2).mean() == pytest.approx(1, abs=0.02)


def test_pitch_guide_masks_only_the_harmonics_of_probable_pitches():
    hz = torch.fft.rfftfreq(1024, 1 / 16_000)
    combs = models.harmonic_combs(torch.tensor([250.0, 375.0]), hz)
    nu = torch.tensor([[1.0, 0.0], [0.0, 0.0], [0.0, 1.0]])
    mask = models.guide_from_pitch(combs, torch.tensor([[0, 0], [1, 1]]), nu).share
    assert mask[16::16, 0].min() > 0.98 and mask[8::16, 0].max() < 0.01
    assert not mask[:, 1].any()


@dataclass(frozen=True)
class AutogradNMF(models.SourceModel):
    """A user-defined source model, with a custom factor and no adjoints."""

    factors = {"levels": "frame", "dictionary": "song"}  # noqa: RUF012

    def __call__(self, p):
        return models.Variance((p.dictionary @ p.levels).mT)

    def start(self, p, spectrum):
        return {"levels": p.activations}


@dataclass(frozen=True)
class TotalVariation(models.Penalty):
    def __call__(self, values):
        return values.log().diff().abs()


def run_hard_e_step(power, parameters, settings, valid):
    joint = models.state_log_priors(parameters)
    best, state = (joint + models.state_log_likelihoods(power, parameters, settings)).max(-2)
    gamma = torch.zeros_like(joint).scatter(-2, state.unsqueeze(-2), 1.0)
    return models.as_posterior(gamma, best.sum(-1), parameters, valid)


@pytest.fixture(scope="module")
def clips(song):
    return Clips.of(song.mixture.samples[None, :, 32_000:80_000], SourceFilter())


def estimate_mask(clips, **overrides):
    return SourceFilter.preset("classic", **overrides).analyse(clips).mask


def test_missing_adjoints_fall_back_to_autograd(clips):
    with torch.no_grad():
        actual = estimate_mask(clips, music_model=AutogradNMF())
    torch.testing.assert_close(actual, estimate_mask(clips), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        {"voice_model": models.GaussianMixture(), "filters": 4, "learn_gains": True},
        {"unvoiced_model": None},
        {"transitions": lambda before, after: -5.0 * (before.sung != after.sung)},
        {"penalties": TotalVariation(weight=0.05)},
        {"penalties": [models.Sparsity("filter_gains"), models.Smoothness()]},
        {"e_step": run_hard_e_step},
        {"m_step": lambda *state: models.update_factors(*state[:3], ["activations"], state[3])},
        {"candidates": None, "learn_gains": True, "iterations": 1, "steps_per_semitone": 2},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_each_em_component_is_replaceable(song, overrides):
    mixture, reference = (x.samples[:, 32_000:80_000] for x in (song.mixture, song.vocals))
    baseline, modified = (
        separate(mixture, 16_000, model=SourceFilter.preset("classic", **c)).vocals
        for c in ({}, overrides)
    )
    assert (baseline.samples - modified.samples).abs().max() > 1e-3
    assert compute_sdr(reference.numpy(), modified.numpy()) > 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"voice_model": "imm"}, "voice_model is 'imm'"),
        ({"music_model": None}, "music_model is None"),
        ({"unvoiced_model": models.Noise}, "an instance"),
        ({"transitions": 3}, "transitions is 3"),
        ({"penalties": [torch.sum]}, "a Penalty"),
        ({"penalties": models.Sparsity("H")}, "'H'. This model has filter_gains"),
        ({"penalties": models.Sparsity("filter_weights")}, "learn_filters"),
    ],
)
def test_invalid_components_are_rejected(overrides, message):
    with pytest.raises(SettingsError, match=message):
        SourceFilter(pitch_prior=HarmonicPrior(), **overrides)


def test_instantaneous_mixture_recovers_two_simultaneous_pitches():
    reference = create_variant("imm", bins=257, frames=30, pitches=12)[1]
    gains = torch.full_like(reference.gains, 1e-9)
    gains[0, [2, 7]] = 30.0
    candidates = torch.arange(12)[:, None].expand(12, 30)
    reference = reference.replace_tensors(gains=gains, candidates=candidates)
    vocals = torch.stack([compute_vocal_variances(reference, t)[0] for t in range(30)], -1)
    initial = reference.replace_tensors(gains=torch.ones_like(gains))
    settings = replace(MONOTONIC, iterations=10)
    fit = models.run_em(vocals + reference.music_variance, initial, settings)
    top_pitches = fit.posterior.pitch[:-1].topk(2, 0).indices.sort(0).values
    assert (top_pitches == torch.tensor([[2], [7]])).all()
