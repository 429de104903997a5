from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from helpers import create_random_parameters
from scipy.special import logsumexp

from sepmelody.dsp import blocks
from sepmelody.dsp.stft import compute_power
from sepmelody.models import (
    Factors,
    e_step,
    initial_parameters,
    m_step,
    run_em,
    sample,
    update_factors,
    wiener_filter,
    wiener_mask,
)
from sepmelody.models.pruning import FINE_STEPS, limit_evidence, prune, spread_posterior
from sepmelody.settings import EMSettings

GAUSSIAN = EMSettings(beta=0.0, learn_gains=True, learn_filters=True)
MONOTONIC = replace(GAUSSIAN, tau=1.0, exponent=None, learn_pitch_prior=True, iterations=20)


def sample_power(parameters, seed=0):
    sampled = sample(parameters, seed=seed)
    return compute_power(sampled.voice + sampled.music)


def compute_reference_outputs(power, parameters, tau):
    """Return the posterior, log likelihood and Wiener mask, by a loop over the states."""
    arrays = {name: value.numpy() for name, value in parameters.tensors.items()}
    filters, accompaniment = (
        arrays["filter_basis"] @ arrays["filter_weights"],
        arrays["dictionary"] @ arrays["activations"],
    )
    filter_count, pitch_count, frame_count = arrays["gains"].shape
    gammas, mask, likelihood = [], np.zeros(power.shape), 0.0
    for t in range(frame_count):
        states = [
            (
                arrays["filter_prior"][k] * arrays["pitch_prior"][p, t],
                arrays["gains"][k, p, t]
                * filters[:, k]
                * arrays["sources"][:, arrays["candidates"][p, t]],
            )
            for k, p in product(range(filter_count), range(pitch_count))
        ] + [(arrays["pitch_prior"][-1, t], 0.0)]
        joint = np.array(
            [
                np.log(prior)
                - tau
                * np.sum(np.log(s + accompaniment[:, t]) + power[:, t] / (s + accompaniment[:, t]))
                for prior, s in states
            ]
        )
        gammas.append(np.exp(joint - logsumexp(joint)))
        likelihood += logsumexp(joint) + tau * np.sum(np.log(power[:, t]) + 1)
        for gamma, (_, s) in zip(gammas[-1], states, strict=True):
            mask[:, t] += gamma * s / (s + accompaniment[:, t])
    return np.array(gammas).T, likelihood, mask


@pytest.mark.parametrize("tau", [1.0, 0.05])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_e_step_and_wiener_mask_match_the_reference(tau, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ELEMENTS", 1000)
    parameters = create_random_parameters()
    power = sample_power(parameters)
    gamma, likelihood, mask = compute_reference_outputs(power.numpy(), parameters, tau)
    float_tensors = {k: v.to(dtype) for k, v in parameters.tensors.items() if v.is_floating_point()}
    parameters = replace(parameters, **float_tensors)
    posterior = e_step(power.to(dtype), parameters, replace(GAUSSIAN, tau=tau))
    np.testing.assert_allclose(posterior.voiced.flatten(0, 1), gamma[:-1], atol=tolerance)
    np.testing.assert_allclose(posterior.silent, gamma[-1], atol=tolerance)
    np.testing.assert_allclose(posterior.log_likelihood, likelihood, rtol=tolerance)
    np.testing.assert_allclose(wiener_mask(parameters, posterior), mask, atol=tolerance)


@pytest.mark.parametrize("name", ["gains", "activations", "filter_weights", "dictionary"])
def test_factor_updates_match_autograd(name):
    initial = create_random_parameters()
    power = sample_power(create_random_parameters(seed=1))
    posterior = e_step(power, initial, GAUSSIAN)
    theta = getattr(initial, name).clone().requires_grad_()
    p = replace(initial, **{name: theta})
    total = torch.einsum("kpt,fk,fp->kpft", p.gains, p.filters, p.sources) + p.music_variance

    def compute_gradient(term):
        voiced = (posterior.voiced * term(total).sum(-2)).sum()
        silent = (posterior.silent * term(p.music_variance).sum(-2)).sum()
        return torch.autograd.grad(voiced + silent, theta, retain_graph=True)[0]

    expected = theta * (compute_gradient(lambda t: -power / t) / compute_gradient(torch.log)).sqrt()
    actual = update_factors(power, initial, posterior, [name], MONOTONIC)
    torch.testing.assert_close(getattr(actual, name), expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "overrides",
    [{}, {"beta": 1.0}, {"tau": 0.1}, {"learn_gains": False, "learn_dictionary": False}],
    ids=str,
)
def test_em_increases_the_likelihood_monotonically(seed, overrides):
    power = sample_power(create_random_parameters((2,), frames=40, seed=seed + 10), seed)
    fit = run_em(
        power, create_random_parameters((2,), frames=40, seed=seed), replace(MONOTONIC, **overrides)
    )
    assert (fit.log_likelihood.diff() > 0).all()


def test_em_recovers_the_pitches_and_filters_of_sampled_spectra():
    reference = create_random_parameters(bins=257, frames=600, pitches=8, filters=2)
    weights = torch.tensor([[9, 9, 1, 0.2, 1, 0.1], [0.5, 1, 9, 20, 5, 20]], dtype=torch.float64).T
    reference = replace(
        reference, filter_weights=20 * weights, gains=torch.ones_like(reference.gains)
    )
    sampled = sample(reference)
    power = compute_power(sampled.voice + sampled.music)
    initial = initial_parameters(
        power,
        Factors(reference.dictionary, torch.ones_like(reference.activations)),
        sources=reference.sources,
        filter_basis=reference.filter_basis,
        candidates=reference.candidates,
        pitch_prior=torch.full_like(reference.pitch_prior, 1 / 9),
        filters=2,
        fit_gains=False,
    )
    fit = run_em(
        power, initial, replace(MONOTONIC, learn_gains=False, learn_dictionary=False, iterations=30)
    )
    is_voiced = sampled.pitch >= 0
    assert torch.equal(fit.posterior.pitch.argmax(0), torch.where(is_voiced, sampled.pitch, 8))
    assert torch.equal(fit.posterior.voiced.sum(1).argmax(0)[is_voiced], sampled.filter[is_voiced])
    error_db = 10 * (fit.parameters.filters / reference.filters).log10().abs()
    assert error_db.median() < 0.5


def test_sampled_accompaniment_has_the_model_variance():
    parameters = create_random_parameters(frames=4000)
    ratio = compute_power(sample(parameters).music) / parameters.music_variance
    assert ratio.mean() == pytest.approx(1, abs=0.01)


def test_callback_receives_the_initial_state_and_every_iteration():
    initial, calls = create_random_parameters(), []
    power = sample_power(initial)
    fit = run_em(
        power, initial, EMSettings(iterations=2), callback=lambda *state: calls.append(state)
    )
    assert [iteration for iteration, _, _ in calls] == [0, 1, 2]
    assert calls[0][1] is initial and calls[2][1] is fit.parameters
    torch.testing.assert_close(
        calls[1][1].activations, m_step(power, initial, calls[0][2]).activations
    )


def test_wiener_filter_splits_every_channel():
    parameters = create_random_parameters(frames=200)
    sampled = sample(parameters)
    spectra = torch.stack([sampled.voice + sampled.music, -sampled.voice - sampled.music])
    vocals, accompaniment = wiener_filter(
        spectra, parameters, e_step(compute_power(spectra[0]), parameters, MONOTONIC)
    )
    torch.testing.assert_close(vocals + accompaniment, spectra)
    assert (
        compute_power(vocals[1] + sampled.voice).sum()
        < 0.5 * compute_power(accompaniment[1] + sampled.voice).sum()
    )


@pytest.mark.parametrize("candidate_count", [1, 2, 3, None])
def test_pruning_preserves_total_probability(candidate_count):
    prior = torch.randn(2, 31, 9, generator=torch.Generator().manual_seed(0)).softmax(-2)
    candidates = prune(prior, candidate_count)
    torch.testing.assert_close(candidates.prior.sum(-2), torch.ones(2, 9))
    torch.testing.assert_close(spread_posterior(candidates.prior, candidates, prior), prior)


def test_pruning_keeps_distinct_peaks_and_interpolates_their_positions():
    prior = torch.zeros(21, 1)
    prior[[4, 5, 15, 20], 0] = torch.tensor([0.45, 0.3, 0.1, 0.15])
    candidates = prune(prior, 2)
    assert (candidates.fine_indices[:, 0] / FINE_STEPS).tolist() == pytest.approx([4.4, 15])
    assert candidates.prior[:, 0].tolist() == pytest.approx([0.75, 0.1, 0.15])


def test_limit_evidence_clamps_pitch_odds_and_preserves_silence():
    prior, posterior = torch.tensor([[0.3], [0.3], [0.4]]), torch.tensor([[1.0], [0.0], [0.0]])
    assert limit_evidence(posterior, prior, np.log(2))[:, 0].tolist() == pytest.approx(
        [0.4, 0.2, 0.4]
    )
