"""The source-filter separator as a differentiable ``torch.nn.Module``."""

from collections.abc import Mapping
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from sepmelody.errors import AudioError, SettingsError
from sepmelody.prior.learned import LearnedFusion, LearnedPrior, LearnedStage
from sepmelody.prior.network import PriorNetwork
from sepmelody.prior.weights import Weights, resolve_weights_path
from sepmelody.settings import MAX_CHANNELS, SAMPLE_RATE_RANGE
from sepmelody.types import PathName


class DifferentiableModel(Protocol):
    """The part of ``SourceFilter`` that the module uses."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def learned_stages(self) -> Mapping[str, LearnedStage]: ...

    def separate_waveforms(self, mixtures: Tensor, sample_rate: int) -> Tensor: ...


class SourceFilterModule(nn.Module):
    """Maps mixtures (batch, channels, samples) to vocals. Create it with ``to_module``.

    ``networks`` holds trainable copies of the model's networks, and ``components`` holds the
    custom components that are torch modules.
    """

    def __init__(self, model: DifferentiableModel, sample_rate: int) -> None:
        super().__init__()
        low, high = SAMPLE_RATE_RANGE
        if not (isinstance(sample_rate, int) and low <= sample_rate <= high):
            raise SettingsError(f"sample_rate is {sample_rate!r}. Use an integer, {low} to {high}.")
        self.sample_rate = sample_rate
        self.networks = nn.ModuleDict()
        self._weights: dict[tuple[Path, nn.Module | None], Weights] = {}
        stages: dict[str, Any] = {
            name: self._register_stage(stage) for name, stage in model.learned_stages.items()
        }
        self.model = replace(model, **stages)
        values = {spec.name: getattr(model, spec.name) for spec in fields(model)}
        self.components = nn.ModuleDict(
            {name: value for name, value in values.items() if isinstance(value, nn.Module)}
        )
        self.eval()

    def _register_stage(self, stage: LearnedStage) -> LearnedStage:
        """Register the networks that ``stage`` runs. Stages with one weights file share them."""
        key = resolve_weights_path(stage.weights), stage.network
        if key not in self._weights:
            self._weights[key] = Weights.read(*key)
        weights = self._weights[key]
        if isinstance(stage, LearnedPrior):
            self.networks["prior"] = weights.prior
        elif isinstance(stage, LearnedFusion):
            self.networks["fusion"] = weights.fusion
        else:
            is_registered = weights.prior in self.networks.values()
            if isinstance(weights.prior, PriorNetwork) and not is_registered:
                self.networks["refiner"] = weights.prior.refiner
            if weights.cascade is not None:
                self.networks["cascade"] = weights.cascade
        return stage.bind_networks(weights)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, except that the networks' batch norms always use their stored statistics.

        The result for a clip therefore never depends on the other clips of its batch.
        """
        super().train(mode)
        for layer in self.networks.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
            elif isinstance(layer, nn.LSTM) and not layer.dropout:
                layer.train()  # cuDNN has no backward pass in evaluation mode
        return self

    def forward(self, mixture: Tensor) -> Tensor:
        """Return the vocals, with the shape, dtype and device of ``mixture``."""
        is_valid = mixture.ndim == 3 and mixture.numel() and mixture.shape[1] <= MAX_CHANNELS
        if not (is_valid and mixture.dtype in (torch.float32, torch.float64)):
            raise AudioError(
                f"mixture is {mixture.dtype} of shape {tuple(mixture.shape)}. Use float32 or "
                f"float64 of shape (batch, channels, samples), with 1 to {MAX_CHANNELS} channels."
            )
        model = replace(self.model)  # clears the cached spectra of a trainable glottal source
        return model.separate_waveforms(mixture, self.sample_rate)

    def save_weights(self, path: PathName) -> None:
        """Write ``networks`` as a weights file, for ``with_weights`` and ``--weights``."""
        if len(self._weights) != 1:
            raise SettingsError(
                f"save_weights requires a model with one weights file, not {len(self._weights)}. "
                "Use state_dict()."
            )
        next(iter(self._weights.values())).save(path)
