import warnings

import pytest
import torch
from sklearn.decomposition import non_negative_factorization

from sepmelody.models import Factors, beta_divergence, nmf, nmf_step


def create_problem(*batch_shape, bin_count=33, frame_count=20):
    rng = torch.Generator().manual_seed(0)
    power, dictionary, activations = (
        0.1 + torch.rand(*batch_shape, *shape, generator=rng, dtype=torch.float64)
        for shape in [(bin_count, frame_count), (bin_count, 4), (4, frame_count)]
    )
    return power, Factors(dictionary, activations)


@pytest.mark.parametrize("beta", [0, 0.5, 1, 2])
@pytest.mark.parametrize("shape", [(33, 20), (513, 2100)], ids=["one_block", "several_blocks"])
def test_nmf_step_matches_scikit_learn(beta, shape):
    power, factors = create_problem(bin_count=shape[0], frame_count=shape[1])
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns that it has not converged
        activations, dictionary, _ = non_negative_factorization(
            power.T.numpy(),
            W=factors.activations.T.numpy().copy(),
            H=factors.dictionary.T.numpy().copy(),
            n_components=4,
            init="custom",
            solver="mu",
            beta_loss=beta,
            max_iter=10,
            tol=0,
        )
    for _ in range(10):
        factors = nmf_step(power, factors, beta=beta)
    torch.testing.assert_close(factors.dictionary, torch.from_numpy(dictionary.T))
    torch.testing.assert_close(factors.activations, torch.from_numpy(activations.T))


@pytest.mark.parametrize("beta", [0, 0.5, 1, 2, 3])
@pytest.mark.parametrize("batch_shape", [(), (2, 3)])
def test_nmf_step_decreases_the_divergence(batch_shape, beta):
    power, factors = create_problem(*batch_shape)
    for _ in range(25):
        previous_divergence = beta_divergence(power, factors.variance, beta).sum((-2, -1))
        factors = nmf_step(power, factors, beta=beta)
        assert (
            beta_divergence(power, factors.variance, beta).sum((-2, -1)) < previous_divergence
        ).all()


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_nmf_recovers_a_low_rank_matrix_at_any_scale(scale):
    power = create_problem()[1].variance.float()
    actual = nmf(power * scale, 4, iterations=300).variance / scale
    assert beta_divergence(power, actual).mean() < 1e-3


def test_zeros_and_silence_give_finite_factors():
    power = create_problem(2)[0].float()
    power[0, :, 3], power[0, 5], power[1] = 0, 0, 0
    assert nmf(power, 3).variance.isfinite().all()


def test_zero_weight_frames_do_not_affect_the_dictionary():
    power = create_problem()[0]
    weighted = nmf(power, 3, weights=torch.arange(20) < 12)
    torch.testing.assert_close(weighted.dictionary, nmf(power[:, :12], 3).dictionary)


@pytest.mark.parametrize("beta", [0, 1])
def test_zero_weight_bins_are_imputed(beta):
    expected = create_problem(bin_count=40, frame_count=60)[1].variance
    is_observed = torch.rand(expected.shape, generator=torch.Generator().manual_seed(1)) > 0.3
    corrupted = torch.where(is_observed, expected, 100)
    actual = nmf(
        corrupted, 4, iterations=200, beta=beta, exponent=1, bin_weights=is_observed.double()
    )
    assert beta_divergence(expected, actual.variance)[~is_observed].mean() < 1e-3
