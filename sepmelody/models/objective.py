"""The EM objective: its divergence terms and penalties, evaluated in blocks of frames."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sepmelody.dsp.blocks import split_frames
from sepmelody.models.parameters import Parameters, Posterior
from sepmelody.models.source_models import Tensors, Variance
from sepmelody.settings import EMSettings

_VOCAL_FLOOR = 0.03  # relative to the mixture; keeps the guide's cost finite in the silent state
_VOCAL_ROLES = (("voice_model", "unvoiced_model"), ("unvoiced_model",))  # voiced, then silent
TIME_AXES = {"voice_model": -4, "music_model": -2, "unvoiced_model": -2}  # of `Variance.values`


class FrameBlock(NamedTuple):
    """The variances of a block, broadcastable to (..., frames, filters, candidates, bins)."""

    frames: slice
    tensors: Tensors
    variances: dict[str, Variance]  # the adjoints cover all frames, unless the model is framewise
    vocals: tuple[Tensor, Tensor]  # S + U in the voiced states, and U in the silent state
    accompaniment: Tensor  # D

    def slice_spectrogram(self, spectrogram: Tensor) -> Tensor:
        """Return this block of (..., bins, frames), in the layout of ``accompaniment``."""
        return spectrogram[..., self.frames].mT[..., None, None, :]

    def slice_posterior(self, posterior: Posterior) -> tuple[Tensor, Tensor]:
        voiced = posterior.voiced[..., self.frames].movedim(-1, -3).unsqueeze(-1)
        voiced = voiced.sum_to_size(*self.vocals[0].shape[:-1], 1).contiguous()
        return voiced, posterior.silent[..., self.frames, None, None, None]


def iter_frame_blocks(parameters: Parameters) -> Iterator[FrameBlock]:
    gains, models = parameters.gains, parameters.structure.source_models
    # A model with temporal context runs once on all frames, so no block boundary truncates it.
    complete_variances = {
        role: model(parameters.slice_frames())
        for role, model in models.items()
        if not model.framewise
    }
    elements_per_frame = gains[..., :1].numel() * len(parameters.sources)
    for frames in split_frames(gains.shape[-1], elements_per_frame, parameters.sources.device):
        tensors = parameters.slice_frames(frames)
        variances = {role: model(tensors) for role, model in models.items() if model.framewise}
        for role, (values, adjoints) in complete_variances.items():
            if values.shape[axis := TIME_AXES[role]] > 1:  # size 1 broadcasts over the frames
                values = values.movedim(axis, 0)[frames].movedim(0, axis)
            variances[role] = Variance(values, adjoints)
        voiced = variances["voice_model"].values
        accompaniment = variances["music_model"].values[..., None, None, :]
        if "unvoiced_model" in variances:
            unvoiced = variances["unvoiced_model"].values[..., None, None, :]
            voiced = voiced + unvoiced
        else:
            unvoiced = accompaniment.new_zeros(*accompaniment.shape[:-1], 1)
        yield FrameBlock(frames, tensors, variances, (voiced, unvoiced), accompaniment)


def sum_over_states(values: Tensor) -> Tensor:
    """Reduce (..., frames, filters, candidates, bins) to (..., frames, bins)."""
    has_one_state = values.shape[-3] == values.shape[-2] == 1
    return values[..., 0, 0, :] if has_one_state else values.sum((-3, -2))


class ObjectiveTerm(NamedTuple):
    """The cost ``weight * d(target | variance)`` in one group of states."""

    group: int | None  # an index into `FrameBlock.vocals`, or None for all states
    target: Tensor
    variance: Tensor
    weight: Tensor | float
    roles: tuple[str, ...]  # the source models that contribute to `variance`


def iter_objective_terms(
    power: Tensor, block: FrameBlock, parameters: Parameters, settings: EMSettings
) -> Iterator[ObjectiveTerm]:
    structure, guide, guide_weight = parameters.structure, parameters.guide, settings.guide_weight
    mixture = structure.from_power(block.slice_spectrogram(power))
    for group, vocals in enumerate(block.vocals):
        roles = (*_VOCAL_ROLES[group], "music_model")
        yield ObjectiveTerm(group, mixture, vocals + block.accompaniment, 1.0, roles)
    if guide is None or not guide_weight:
        return
    guide = guide._replace(share=block.slice_spectrogram(guide.share))
    target, weights = guide.estimate_accompaniment(mixture, structure.magnitudes)
    yield ObjectiveTerm(None, target, block.accompaniment, guide_weight * weights, ("music_model",))
    if guide.measured:
        floor = _VOCAL_FLOOR * mixture
        target = guide.estimate_vocals(mixture, structure.magnitudes) + floor
        for group, vocals in enumerate(block.vocals):
            yield ObjectiveTerm(group, target, vocals + floor, guide_weight, _VOCAL_ROLES[group])


def compute_penalty(parameters: Parameters, valid: Tensor) -> Tensor:
    """Return the weighted sum (...) of all penalties over the ``valid`` (..., frames) frames."""
    total = torch.zeros_like(parameters.filter_prior[..., 0])
    for penalty in parameters.structure.penalties:
        costs = penalty(get_edge_padded_factor(parameters, penalty.factor, valid))
        costs = costs.reshape(*total.shape, -1, costs.shape[-1]).sum(-2)
        if parameters.has_time_axis(penalty.factor):
            costs = costs * valid[..., valid.shape[-1] - costs.shape[-1] :]
        total = total + penalty.weight * costs.sum(-1)
    return total


def get_edge_padded_factor(parameters: Parameters, name: str, valid: Tensor) -> Tensor:
    """Return the factor ``name``, with each clip's last ``valid`` frame repeated in its padding."""
    values = parameters.tensors[name]
    if not parameters.has_time_axis(name):
        return values
    indices = (valid.cumsum(-1) - 1).clamp_min(0)
    shape = (*indices.shape[:-1], *(1,) * (values.ndim - indices.ndim), -1)
    return values.take_along_dim(indices.view(shape), -1)
