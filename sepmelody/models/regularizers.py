"""Optional regularizers: penalties on the factors, and HMM transitions between the states."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.models.factorization import GradientParts
from sepmelody.settings import check_ranges


@dataclass(frozen=True)
class Penalty(ABC):
    """Adds ``weight`` times a cost of the factor named ``factor`` to the divergence."""

    factor: str = "activations"
    weight: float = 1.0

    def __post_init__(self) -> None:
        check_ranges(self, weight=(0, 1e9))

    @abstractmethod
    def __call__(self, values: Tensor) -> Tensor:
        """Return unreduced costs, with the batch dimensions first and any time axis last."""

    def parts(self, values: Tensor) -> GradientParts:
        """Return the negative and positive parts of the gradient, by default split by sign.

        EM is monotonic only if the split derives from a majorizer, as in the built-in penalties.
        """
        with torch.enable_grad():
            leaf = values if values.requires_grad else values.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self(leaf).sum(), leaf, create_graph=leaf is values)
        return (-gradient).relu(), gradient.relu()


@dataclass(frozen=True)
class Sparsity(Penalty):
    """The scale-invariant cost ``sum(sqrt(x / sum(x))) - 1`` of each column ``x``."""

    def __call__(self, values: Tensor) -> Tensor:
        return (values / values.sum(-2, keepdim=True)).sqrt().sum(-2) - 1

    def parts(self, values: Tensor) -> GradientParts:
        total = values.sum(-2, keepdim=True)
        roots = (values / total).sqrt()
        return (roots.sum(-2, keepdim=True) / (2 * total)).expand_as(values), roots / (2 * values)


@dataclass(frozen=True)
class Smoothness(Penalty):
    """The scale-invariant cost ``sqrt(x / y) + sqrt(y / x) - 2`` of neighbors along ``axis``."""

    axis: int = -1  # -1 is time; -2 is frequency, for `dictionary` and `filter_weights`

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, axis=(-2, -1))

    def __call__(self, values: Tensor) -> Tensor:
        ratio = self._compute_root_ratios(values)[0]
        return ratio + 1 / ratio - 2

    def parts(self, values: Tensor) -> GradientParts:
        left, right = self._compute_root_ratios(values)
        return (left + right) / (2 * values), (1 / left + 1 / right) / (2 * values)

    def _compute_root_ratios(self, values: Tensor) -> list[Tensor]:
        """Return ``sqrt(neighbor / value)`` for both neighbors, with edge padding."""
        roots = values.sqrt().movedim(self.axis, -1)
        padded = torch.cat([roots[..., :1], roots, roots[..., -1:]], -1)
        return [(x / roots).movedim(-1, self.axis) for x in (padded[..., :-2], padded[..., 2:])]


class States(NamedTuple):
    """Attributes of hidden states, as mutually broadcastable tensors."""

    sung: Tensor  # whether the state is voiced; if not, `midi` and `filter` are undefined
    midi: Tensor
    filter: Tensor


class Transitions(Protocol):
    """An HMM transition model."""

    def __call__(self, before: States, after: States) -> Tensor:
        """Return the unnormalized log weight of each transition from ``before`` to ``after``."""


@dataclass(frozen=True)
class Leaps:
    """Transition costs, in nats, for changes of pitch, voicing and filter."""

    semitone_cost: float = 2.0
    free_semitones: float = 0.4  # the tolerance for vibrato between consecutive frames
    widest_semitones: float = 6.0  # the cost saturates at this interval
    voicing_cost: float = 6.0
    filter_cost: float = 0.0

    def __post_init__(self) -> None:
        check_ranges(self, **dict.fromkeys(vars(self), (0, 1e3)))

    def __call__(self, before: States, after: States) -> Tensor:
        interval = ((after.midi - before.midi).abs() - self.free_semitones).clamp_min(0)
        cost = self.semitone_cost * interval.clamp_max(self.widest_semitones)
        cost = cost + self.filter_cost * (before.filter != after.filter).to(cost.dtype)
        # A pitch has several low-cost successors and silence has one, so the bonus balances them.
        silence_bonus = (~before.sung & ~after.sung).to(cost.dtype)
        voicing_cost = self.voicing_cost * (before.sung != after.sung).to(cost.dtype)
        return silence_bonus - voicing_cost - cost * (before.sung & after.sung)

    def build_transition_matrix(self, midi: Tensor) -> Tensor:
        """Return the log weights (from, to) over the pitches ``midi`` and a final silent state."""
        voiced = torch.arange(len(midi) + 1, device=midi.device) < len(midi)
        after = States(voiced, pad(midi, (0, 1)), torch.zeros_like(voiced))
        return self(States(*(values[:, None] for values in after)), after)
