from itertools import product

import numpy as np
import pytest
import torch

from sepmelody.dsp.hmm import forward_backward, viterbi


def score_paths(emission, transition):
    """Return the log weight of every state sequence, for (frames or 1, from, to) transitions."""
    frame_count, state_count = emission.shape
    steps = np.arange(frame_count - 1) % max(len(transition), 1)
    return {
        path: emission[range(frame_count), path].sum()
        + sum(transition[step, path[t], path[t + 1]] for t, step in enumerate(steps))
        for path in product(range(state_count), repeat=frame_count)
    }


@pytest.mark.parametrize("seed", range(5))
def test_viterbi_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    emission, transition = rng.normal(size=(6, 3)), rng.normal(size=(3, 3))
    scores = score_paths(emission, transition[None])
    assert tuple(viterbi(emission, transition)) == max(scores, key=scores.get)


@pytest.mark.parametrize("frame_count", [1, 2, 6])
@pytest.mark.parametrize("seed", range(3))
def test_viterbi_supports_time_varying_and_forbidden_transitions(seed, frame_count):
    rng = np.random.default_rng(seed)
    emission = rng.normal(size=(frame_count, 3))
    transition = 3 * rng.normal(size=(frame_count - 1, 3, 3))
    transition[:, range(3), range(3)] = -np.inf
    scores = score_paths(emission, transition)
    assert tuple(viterbi(emission, transition, np.float64)) == max(scores, key=scores.get)


@pytest.mark.parametrize("matrix_count", [1, 4], ids=["constant", "time_varying"])
@pytest.mark.parametrize("frame_count", [1, 3, 5])
def test_forward_backward_matches_a_sum_over_all_paths(matrix_count, frame_count):
    rng = np.random.default_rng(0)
    emission, transition = 5 * rng.normal(size=(5, 3)), 3 * rng.normal(size=(matrix_count, 3, 3))
    joint = np.zeros((frame_count, 3))
    for path, score in score_paths(emission[:frame_count], transition).items():
        joint[range(frame_count), path] += np.exp(score)
    valid = np.arange(5) < frame_count
    posterior, log_partition = forward_backward(*map(torch.tensor, (emission, transition, valid)))
    np.testing.assert_allclose(posterior[:frame_count], joint / joint[0].sum())
    np.testing.assert_allclose(log_partition, np.log(joint[0].sum()))
