"""The paired comparison of fine-tuned weights with the weights that they started from."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import stats
from torch import nn

from sepmelody.prior.learned import LearnedPrior
from sepmelody.prior.weights import Weights
from sepmelody.separation.source_filter import SourceFilter
from sepmelody.settings import TrainSettings
from sepmelody.training.augmentation.renderer import MixtureBatch
from sepmelody.training.losses import Loss
from sepmelody.training.recordings import SAMPLE_RATE
from sepmelody.training.stages import VALIDATION_BATCH_COUNT, Datasets, create_prior_stage
from sepmelody.types import Array

type MixtureScores = Mapping[str, Array]  # one value per validation mixture, for each metric

log = logging.getLogger(__name__)
_MIN_VOCAL_ENERGY = 1e-4  # relative to the mixture's; SDR is not meaningful without vocals


class Change(NamedTuple):
    """A metric's means before and after training, and the 95% t interval of their difference."""

    before: float
    after: float
    low: float  # NaN with fewer than two mixtures
    high: float
    mixture_count: int

    @classmethod
    def from_scores(cls, before: Array, after: Array) -> Self:
        differences, half_width = after - before, np.nan
        if len(differences) > 1:
            half_width = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
        low, high = (float(differences.mean() + sign * half_width) for sign in (-1, 1))
        return cls(float(before.mean()), float(after.mean()), low, high, len(differences))

    def __str__(self) -> str:
        interval = f"95% interval {self.low:+.3f} to {self.high:+.3f}"
        return (
            f"{self.before:.3f} -> {self.after:.3f}, change {self.after - self.before:+.3f} "
            f"({interval if self.mixture_count > 1 else 'no interval'}, n = {self.mixture_count})"
        )


@torch.no_grad()
def score_weights(
    path: Path, network: nn.Module | None, loss: Loss, datasets: Datasets, settings: TrainSettings
) -> MixtureScores:
    """Return the loss of each validation mixture, and the default separator's SDR on it, in dB."""
    validation = datasets[1]
    device = validation.sample_buffer.device
    weights = Weights.read(path, network)
    weights.trained_jointly.to(device).eval()
    stage = create_prior_stage(weights, loss, datasets, replace(settings, compile=False))
    model = SourceFilter(pitch_prior=LearnedPrior(str(path), network=network))
    separator = model.to_module(SAMPLE_RATE).to(device)
    losses, sdrs = [], []
    for batch in validation.iter_batches(range(VALIDATION_BATCH_COUNT)):
        for tensors in zip(*(tensor.split(1) for tensor in batch), strict=True):
            losses.append(float(stage.compute_loss(MixtureBatch(*tensors))))
        mixture, vocals = batch.wideband_mixture, batch.wideband_vocals
        signals = torch.stack([mixture, vocals, separator(mixture) - vocals])
        mixture_energy, vocal_energy, error_energy = signals.square().sum((-2, -1))
        has_vocals = vocal_energy > _MIN_VOCAL_ENERGY * mixture_energy
        sdrs += (10 * (vocal_energy / error_energy)[has_vocals].log10()).tolist()
    return {"validation_loss": np.array(losses), "separation_sdr": np.array(sdrs)}


def compare_scores(before: MixtureScores, after: MixtureScores) -> dict[str, Change]:
    """Log and return the change of each metric that is defined on at least one mixture."""
    changes = {key: Change.from_scores(x, after[key]) for key, x in before.items() if len(x)}
    for name, change in changes.items():
        outcome = "better" if _is_not_worse(name, change) else "worse"
        is_significant = change.low > 0 or change.high < 0
        log.info("%s: %s: %s.", name, change, outcome if is_significant else "inconclusive")
    return changes


def find_worse_metrics(changes: Mapping[str, Change]) -> list[str]:
    """Return the metrics whose mean is worse than before, significantly or not, or is NaN."""
    return [name for name, change in changes.items() if not _is_not_worse(name, change)]


def _is_not_worse(name: str, change: Change) -> bool:
    difference = change.after - change.before
    return difference <= 0 if name == "validation_loss" else difference >= 0
