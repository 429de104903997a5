import pytest
import torch

from sepmelody.metrics.separation import compute_sdr
from sepmelody.separation.baselines import RPCA, MixtureBaseline, Oracle, RepetSim, solve_robust_pca
from sepmelody.types import Audio


def test_robust_pca_recovers_low_rank_matrix_with_outliers():
    rng = torch.Generator().manual_seed(0)
    low_rank = torch.randn(120, 3, generator=rng) @ torch.randn(3, 90, generator=rng)
    outliers = 10.0 * (torch.rand(120, 90, generator=rng) < 0.05)
    estimate, _ = solve_robust_pca(low_rank + outliers, 120**-0.5, 1e-7, 100)
    torch.testing.assert_close(estimate.float(), low_rank, atol=1e-3, rtol=0)


def test_repet_sim_removes_repeating_accompaniment(song):
    loop = song.accompaniment.samples[:, :20_480].repeat(1, 7)[:, :128_000]
    estimate = RepetSim()(Audio(loop + song.vocals.samples, 16_000))
    assert compute_sdr(song.vocals.numpy(), estimate.numpy()) > 6


def test_sdr_ranks_oracle_above_rpca_above_mixture(song):
    estimates = (Oracle()(song.mixture, song), RPCA()(song.mixture), song.mixture)
    scores = [compute_sdr(song.vocals.numpy(), estimate.numpy()) for estimate in estimates]
    assert scores[0] > 12 and scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    "separator", [MixtureBaseline(), RPCA(), RepetSim()], ids=lambda s: type(s).__name__
)
def test_silent_input_gives_silent_vocals(separator):
    assert not separator(Audio(torch.zeros(2, 3000), 8000)).samples.any()
