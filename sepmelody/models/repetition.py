"""A repetition-based accompaniment estimate, which lets mask fusion detect errors of the prior."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, pad

from sepmelody.dsp.blocks import split_frames

_NEIGHBOR_COUNT = 8
_MIN_LAG_FRAMES = 10  # closer frames contain the same vocal note
_CONTEXT_FRAMES = 3
_PROJECTION_SIZE = 48


def repeated_music(power: Tensor, mask: Tensor, valid: Tensor) -> Tensor:
    """Estimate the accompaniment power (batch, bins, frames) from each frame's nearest neighbors.

    Their masked magnitudes are averaged with the weights ``(1 - mask) ** 2``. A frame without
    neighbors keeps its own masked value. ``valid`` is (batch, frames).
    """
    complement = (1 - mask).mT
    magnitudes = power.mT.sqrt() * complement
    weights = complement.square() + 1e-3
    indices, exists = _find_neighbors(magnitudes.detach(), valid)
    offsets = valid.shape[1] * torch.arange(len(valid), device=valid.device)
    rows = (indices + offsets[:, None, None]).flatten(0, 1)
    exists = exists.flatten(0, 1).to(weights)

    def sum_neighbors(values: Tensor) -> Tensor:
        sums = embedding_bag(rows, values.flatten(0, 1), mode="sum", per_sample_weights=exists)
        return sums.view_as(values).add_(values, alpha=1e-3)

    return (sum_neighbors(magnitudes * weights) / sum_neighbors(weights)).square().mT


def _find_neighbors(magnitudes: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the most similar frames (batch, frames, neighbors), and a mask of the valid ones."""
    frame_count, bin_count, device = valid.shape[1], magnitudes.shape[2] // 2, magnitudes.device
    # A random projection approximately preserves distances, and reduces the cost of each pair.
    matrix = torch.randn(bin_count, _PROJECTION_SIZE, generator=torch.Generator().manual_seed(0))
    keys = (magnitudes[..., :bin_count].sqrt() @ matrix.to(magnitudes)) * valid[..., None]
    mean = keys.sum(1, keepdim=True) / valid.sum(1)[:, None, None]
    keys = pad(normalize(keys - mean, dim=-1) * valid[..., None], (0, 0, *[_CONTEXT_FRAMES] * 2))
    keys = torch.cat([keys[:, i * _CONTEXT_FRAMES :][:, :frame_count] for i in range(3)], -1)
    lags = torch.arange(1 - _MIN_LAG_FRAMES, _MIN_LAG_FRAMES, device=device)
    excluded = (torch.arange(frame_count, device=device)[:, None] + lags).clamp(0, frame_count - 1)
    padding_bias = valid.to(keys).log()[:, None]
    matches = []
    for block in split_frames(frame_count, valid.numel() // 4, device):
        similarity = torch.baddbmm(padding_bias, keys[:, block], keys.mT)
        similarity.scatter_(-1, excluded[block].expand(len(keys), -1, -1), -torch.inf)
        matches.append(similarity.topk(min(_NEIGHBOR_COUNT, frame_count), sorted=False))
    scores, indices = (torch.cat(parts, 1) for parts in zip(*matches, strict=True))
    return indices, scores.isfinite()
