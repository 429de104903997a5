"""Mask fusion networks, which combine the prior's mask with the estimates fitted to the song."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sepmelody.dsp.autograd import safe_power
from sepmelody.models import repeated_music
from sepmelody.prior.features import BANDS, bins_to_bands, compute_local_mean
from sepmelody.prior.unet import UNet, create_zero_linear, fold_positions

_INITIAL_WEIGHTS = (0.92, -0.25, 0.14, 0.17, 0.25, -0.26)  # the last is the bias
_UNCERTAIN_LOGIT = 1.5
_SMOOTHING_FRAMES = 5
_V1_WIDTH, _V1_FEATURE_COUNT = 16, 6


class FusionInputs(NamedTuple):
    """The mixture power, two masks and an accompaniment power, each (batch, bins, frames)."""

    power: Tensor
    prior_mask: Tensor
    wiener_mask: Tensor
    accompaniment: Tensor

    @classmethod
    def from_masks(
        cls, power: Tensor, prior_mask: Tensor, wiener_mask: Tensor, valid: Tensor
    ) -> Self:
        """Estimate the accompaniment from repetition, as :class:`LinearFusion` requires."""
        return cls(power, prior_mask, wiener_mask, repeated_music(power, prior_mask, valid))

    def compute_features(self, frames: slice = slice(None)) -> Tensor:
        """Return (batch, frames, BANDS, 3): both masks' logits / 4, and the repetition logit."""
        power, *masks, accompaniment = (bins_to_bands(x[..., frames].mT) for x in self)
        repetition = (1 - safe_power(accompaniment / power, 0.5)).clamp(0.1, 0.95).logit()
        return torch.stack([*(mask.logit(1e-4) / 4 for mask in masks), repetition], -1)

    def compute_v1_features(self, frames: slice, valid: Tensor) -> Tensor:
        """Return (batch, frames, BANDS, 6), the input of :class:`UNetFusionV1`."""
        power, prior, wiener, accompaniment = (bins_to_bands(x[..., frames].mT) for x in self)
        level = compute_local_mean(power.mean(-1, keepdim=True), valid) + 1e-20
        loudness = (power / level + 1e-6) ** 0.15
        log_ratio = (power / (accompaniment + 1e-20)).clamp(1e-3, 1e4).log()
        logits = [mask.logit(1e-4) / 4 for mask in (prior, wiener)]
        return torch.stack([*logits, 2 * prior, 2 * wiener, log_ratio / 3, 1.5 * loudness], -1)


class LinearFusion(nn.Module):
    """Maps :meth:`FusionInputs.compute_features` to mask logits by a weighted sum.

    A larger network overfits to the prior, which is more accurate on its own training data.
    """

    def __init__(self) -> None:
        super().__init__()
        self.votes = nn.Parameter(torch.tensor(_INITIAL_WEIGHTS))  # the name is a stored key

    def forward(self, features: Tensor, valid: Tensor | None = None) -> Tensor:
        """Return (batch, frames, BANDS). ``valid`` (batch, frames) is false in padding."""
        prior, wiener, repetition = features.unbind(-1)
        prior, wiener = 4 * prior, 4 * wiener.clamp(-1, 1)
        # A logit difference that persists over several frames is more reliable.
        difference = wiener - prior.clamp(-4, 4)
        difference = difference if valid is None else difference * valid[..., None]
        padded = pad(difference, (0, 0, *[_SMOOTHING_FRAMES // 2] * 2))
        smoothed = padded.unfold(1, _SMOOTHING_FRAMES, 1).mean(-1)
        terms = (
            prior,
            prior.clamp(-_UNCERTAIN_LOGIT, _UNCERTAIN_LOGIT),
            wiener,
            smoothed,
            repetition,
        )
        return (torch.stack(terms, -1) * self.votes[:-1]).sum(-1) + self.votes[-1]


class UNetFusionV1(nn.Module):
    """The fusion of version 1 weights: a weighted mean of both masks, plus a U-Net residual."""

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Linear(2 * _V1_FEATURE_COUNT, _V1_WIDTH)
        self.body = UNet(BANDS // 2, _V1_WIDTH, 2 * _V1_WIDTH, 4 * _V1_WIDTH)
        self.write = create_zero_linear(_V1_WIDTH, 2)

    def forward(self, features: Tensor, valid: Tensor | None = None) -> Tensor:
        residual = self.write(self.body(self.read(fold_positions(features, 2)), valid)).flatten(-2)
        return (0.35 * features[..., 2] + 0.15 * features[..., 3]).logit(1e-4) + residual
