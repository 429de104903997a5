"""Ancestral sampling from the source-filter model."""

from typing import NamedTuple

import torch
from torch import Tensor

from sepmelody.models.objective import iter_frame_blocks
from sepmelody.models.parameters import Parameters


class Sample(NamedTuple):
    """Sampled spectra of the vocals and the accompaniment, with their hidden states."""

    voice: Tensor  # complex (..., bins, frames)
    music: Tensor
    filter: Tensor  # (..., frames)
    pitch: Tensor  # (..., frames): a column index into `sources`, or -1 for silence


def sample(parameters: Parameters, *, seed: int = 0) -> Sample:
    """Sample each frame's state from the priors, then both sources as complex Gaussians."""
    accompaniment = parameters.music_variance
    generator = torch.Generator().manual_seed(seed)
    candidate_count, frame_count = parameters.candidates.shape[-2:]

    def sample_categorical(probabilities: Tensor) -> Tensor:
        uniform = torch.rand(*accompaniment.shape[:-2], 1, frame_count, generator=generator)
        return (probabilities.cumsum(-2)[..., :-1, :] <= uniform.to(probabilities)).sum(-2)

    def sample_gaussian(variance: Tensor) -> Tensor:
        noise = torch.randn(variance.shape, generator=generator, dtype=variance.dtype.to_complex())
        return variance.sqrt() * noise.to(variance.device)

    filter_index = sample_categorical(parameters.filter_prior[..., None])
    candidate = sample_categorical(parameters.pitch_prior)
    is_voiced = candidate < candidate_count
    candidate = candidate.clamp_max(candidate_count - 1)
    pitch = parameters.candidates.take_along_dim(candidate.unsqueeze(-2), -2).squeeze(-2)
    state = filter_index * candidate_count + candidate
    variance_blocks = []
    for block in iter_frame_blocks(parameters):
        voiced, unvoiced = block.vocals
        voiced = voiced.expand(*voiced.shape[:-3], *parameters.gains.shape[-3:-1], -1)
        voiced = voiced.flatten(-3, -2).take_along_dim(state[..., block.frames, None, None], -2)
        condition = is_voiced[..., block.frames, None]
        variance_blocks.append(torch.where(condition, voiced[..., 0, :], unvoiced[..., 0, 0, :]))
    vocals = parameters.structure.to_power(torch.cat(variance_blocks, -2).mT)
    pitch = torch.where(is_voiced, pitch, -1)
    return Sample(sample_gaussian(vocals), sample_gaussian(accompaniment), filter_index, pitch)
