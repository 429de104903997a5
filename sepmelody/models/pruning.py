"""Pitch pruning: each frame keeps a few candidates, which represent their nearest grid pitches."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.models.factorization import EPSILON

FINE_STEPS = 5  # source spectra per grid step; upper harmonics need a finer F0 resolution


class Candidates(NamedTuple):
    """The pitch candidates of each frame."""

    fine_indices: Tensor  # (..., candidates, frames): grid positions times FINE_STEPS
    prior: Tensor  # (..., candidates + 1, frames); the last row is silence
    assignment: Tensor  # (..., pitches + 1, frames): the row of `prior` for each grid pitch


def compute_centroid(probabilities: Tensor, index: Tensor, radius: int) -> Tensor:
    """Return the mean row of (..., pitches, frames) within ``radius`` of the rows ``index``."""
    padded, offsets = pad(probabilities, (0, 0, radius, radius)), range(-radius, radius + 1)
    masses = [padded.gather(-2, index + radius + offset) for offset in offsets]
    moments = [offset * mass for offset, mass in zip(offsets, masses, strict=True)]
    return index + torch.stack(moments).sum(0) / (torch.stack(masses).sum(0) + EPSILON)


def prune(prior: Tensor, count: int | None) -> Candidates:
    """Keep the ``count`` highest peaks of ``prior`` (..., pitches + 1, frames), or all pitches."""
    voiced = prior[..., :-1, :]
    rows = torch.arange(prior.shape[-2], device=prior.device)[:, None].expand(prior.shape)
    if count is None or count >= voiced.shape[-2]:
        return Candidates(rows[..., :-1, :] * FINE_STEPS, prior, rows)
    padded = pad(voiced, (0, 0, 1, 1))
    is_peak = (voiced > padded[..., :-2, :]) & (voiced >= padded[..., 2:, :])
    peaks = ((voiced + EPSILON).log() + 100 * is_peak).topk(count, -2).indices.sort(-2).values
    doubled_midpoints = (peaks[..., :-1, :] + peaks[..., 1:, :]).mT.contiguous()
    assignment = torch.searchsorted(doubled_midpoints, (2 * rows.mT).contiguous()).mT
    assignment[..., -1, :] = count
    mass = prior.new_zeros(*prior.shape[:-2], count + 1, prior.shape[-1])
    fine_indices = (compute_centroid(voiced, peaks, 2) * FINE_STEPS).round().long()
    return Candidates(fine_indices, mass.scatter_add_(-2, assignment, prior), assignment)


def limit_evidence(posterior: Tensor, prior: Tensor, limit: float) -> Tensor:
    """Clamp the log likelihood ratios between pitches (..., pitches + 1, frames) to ``limit``.

    Silence keeps its prior, because a voiced state with free gains always fits at least as well.
    """
    voiced, silence = prior[..., :-1, :], prior[..., -1:, :]
    ratio = (posterior[..., :-1, :] + 1e-12) / (voiced + 1e-12)
    voiced = voiced * (ratio / ratio.amax(-2, keepdim=True)).clamp_min(math.exp(-limit))
    voiced = voiced / (voiced.sum(-2, keepdim=True) + EPSILON) * (1 - silence)
    return torch.cat([voiced, silence], -2)


def spread_posterior(posterior: Tensor, candidates: Candidates, prior: Tensor) -> Tensor:
    """Distribute each candidate's ``posterior`` over its pitches, in proportion to ``prior``."""
    fraction = prior / candidates.prior.gather(-2, candidates.assignment).clamp_min(1e-36)
    return posterior.gather(-2, candidates.assignment) * fraction
