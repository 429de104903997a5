"""Inference in hidden Markov models. Weights are logarithmic and need not be normalized."""

from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike
lazy import torch
lazy from torch import Tensor

from sepmelody.types import Array


def viterbi(log_emission: Array, log_transition: Array, dtype: DTypeLike = np.float32) -> Array:
    """Return the most probable state sequence (frames) for ``log_emission`` (frames, states).

    ``log_transition`` is (from, to), or (frames - 1, from, to) if it varies with time. This runs
    on the CPU, because one step is too small for a GPU kernel.
    """
    scores = np.array(log_emission, dtype, order="C")
    transitions = log_transition.astype(dtype)
    # An exact beam: no transition can compensate for a larger deficit to the best state.
    beam = transitions.min() - transitions.max() if transitions.size else 0
    transitions = np.broadcast_to(transitions, (len(scores) - 1, *transitions.shape[-2:]))
    for (previous, current), transition in zip(pairwise(scores), transitions, strict=True):
        previous -= previous.max()  # preserves float32 precision over hours of frames
        active = (~(previous < beam)).nonzero()[0]
        candidates = transition.take(active, 0)
        candidates += previous.take(active)[:, None]
        current += candidates.max(0)
    path = np.full(len(scores), scores[-1].argmax())
    for frame in range(len(scores) - 2, -1, -1):
        path[frame] = (scores[frame] + transitions[frame, :, path[frame + 1]]).argmax()
    return path


def sticky_viterbi(log_emission: Array, change_costs: Array) -> Array:
    """Viterbi in O(states) per frame ``t``, where any state change costs ``change_costs[t]``."""
    scores = np.array(log_emission, dtype=float, order="C")
    for (previous, current), cost in zip(pairwise(scores), change_costs[1:], strict=True):
        current += np.maximum(previous - previous.max(), -cost)
    path = scores.argmax(1)
    prefers_change = scores - scores.max(1, keepdims=True) < -np.roll(change_costs, -1)[:, None]
    for frame in range(len(scores) - 2, -1, -1):
        if not prefers_change[frame, path[frame + 1]]:
            path[frame] = path[frame + 1]
    return path


def forward_backward(
    log_emission: Tensor, log_transition: Tensor, valid: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the state posterior (..., frames, states) and the log partition function (...).

    ``log_emission`` is (..., frames, states). ``log_transition`` is (..., frames - 1, from, to),
    or (..., 1, from, to) if it is constant. Where ``valid`` (..., frames) is false, the posterior
    is undefined. Transition weights are floored, so at least one path has a nonzero weight.
    """
    frame_count = log_emission.shape[-2]
    valid = torch.ones_like(log_emission[..., 0], dtype=torch.bool) if valid is None else valid
    emission_max = log_emission.detach().amax(-1, keepdim=True)
    emissions = (log_emission - emission_max).exp().unsqueeze(-2).unbind(-3)
    transition_max = log_transition.detach().amax((-2, -1), keepdim=True)
    floor = torch.finfo(log_emission.dtype).tiny ** 0.5
    transitions = (log_transition - transition_max).exp().clamp_min(floor).unbind(-3)
    transitions = transitions * (frame_count - 1) if len(transitions) == 1 else transitions

    scales = [emissions[0].sum(-1, keepdim=True)]
    forward = [emissions[0] / scales[0]]
    for emission, transition in zip(emissions[1:], transitions, strict=True):
        message = (forward[-1] @ transition) * emission
        scales.append(message.sum(-1, keepdim=True))
        forward.append(message / scales[-1])

    backward = [torch.ones_like(forward[0])]
    is_valid = valid[..., None, None].unbind(-3)
    for frame in range(frame_count - 1, 0, -1):
        message = (backward[-1] * emissions[frame]) @ transitions[frame - 1].mT
        backward.append(torch.where(is_valid[frame], message / message.sum(-1, keepdim=True), 1))

    joint = torch.cat(forward, -2) * torch.cat(backward[::-1], -2)
    log_scales = torch.where(valid, (torch.cat(scales, -2).log() + emission_max).squeeze(-1), 0)
    log_partition = log_scales.sum(-1) + (transition_max[..., 0, 0] * valid[..., 1:]).sum(-1)
    return joint / joint.sum(-1, keepdim=True), log_partition
