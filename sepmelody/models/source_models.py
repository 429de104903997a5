"""Source models: the variance of each source as a function of non-negative factors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from sepmelody.models.bases import HannBumps
from sepmelody.models.factorization import EPSILON
from sepmelody.settings import check_ranges

type FactorScopes = Mapping[str, Literal["frame", "song"]]

Tensors = SimpleNamespace
"""The tensors of a ``Parameters`` as attributes, plus the bin frequencies ``hz``."""

_MIN_INITIAL_VALUE = 1e-3  # multiplicative updates cannot leave 0


class Variance(NamedTuple):
    """The variance of a source. Bins are last, for contiguous reductions.

    ``adjoints[name](x)`` is the gradient of ``(values * x).sum()`` with respect to that factor.
    A missing adjoint falls back to autograd, which is slower.
    """

    values: Tensor
    adjoints: Mapping[str, Callable[[Tensor], Tensor]] = {}


class SourceModel(ABC):
    """A model of the voiced vocals, the unvoiced vocals or the accompaniment.

    ``factors`` lists the tensors that EM updates, in order. The variance must be linear in each.
    A ``"frame"`` factor has time as its last axis, and a ``"song"`` factor is time-invariant.

    A model is called on all frames at once. If each frame's variance depends on no other frame,
    set ``framewise = True`` to have it called on cache-sized blocks, which is faster.
    """

    factors: ClassVar[FactorScopes]
    framewise: ClassVar[bool] = False

    def __init_subclass__(cls, **options: object) -> None:
        """Reset ``framewise`` in a subclass that overrides ``__call__`` without setting it."""
        super().__init_subclass__(**options)
        owner = next(base for base in cls.__mro__ if vars(base).keys() & {"__call__", "framewise"})
        cls.framewise = vars(owner).get("framewise", False)

    @abstractmethod
    def __call__(self, p: Tensors) -> Variance:
        """Return the variance (..., frames, bins) for the parameters ``p``.

        A voice model returns (..., frames, filters, candidates, bins), one entry per hidden
        state. If all filters or all candidates are active simultaneously, that axis has size 1.
        """

    def start(self, p: Tensors, spectrum: Tensor) -> dict[str, Tensor]:
        """Return batched initial factors, given an estimated ``spectrum`` (..., bins, frames).

        Here ``p`` also has the attributes ``seed`` and ``fit_gains``.
        """
        return {}

    def shares(self, p: Tensors) -> Tensor | None:
        """Return the relative gains (..., 1, candidates, frames) of simultaneous pitches."""
        return None


def candidate_sources(p: Tensors) -> Tensor:
    """Return the source spectra (..., frames, candidates, bins) of the pitch candidates."""
    return embedding(p.candidates.mT, p.sources.T.contiguous())


@dataclass(frozen=True)
class NMF(SourceModel):
    """The accompaniment ``D = W H``, with ``W = dictionary`` and ``H = activations``."""

    factors: ClassVar[FactorScopes] = {"activations": "frame", "dictionary": "song"}
    framewise = True

    def __call__(self, p: Tensors) -> Variance:
        adjoints = {
            "activations": lambda x: (x @ p.dictionary).mT,
            "dictionary": lambda x: (p.activations @ x).mT,
        }
        return Variance(p.activations.mT @ p.dictionary.mT, adjoints)


@dataclass(frozen=True)
class Noise(SourceModel):
    """Unvoiced vocals in every state: ``U = N n``, with smooth bands ``N`` and gains ``n``."""

    bands: int = 24
    lowest_hz: float = 0.0  # below this, unpitched energy is assigned to the accompaniment
    share: float = 0.2  # the initial fraction of the vocals

    factors: ClassVar[FactorScopes] = {"noise_gains": "frame"}
    framewise = True

    def __post_init__(self) -> None:
        check_ranges(self, bands=(1, 256), lowest_hz=(0, 48_000), share=(1e-6, 1))

    def __call__(self, p: Tensors) -> Variance:
        adjoints = {"noise_gains": lambda x: (x @ p.noise_bands).mT}
        return Variance(p.noise_gains.mT @ p.noise_bands.mT, adjoints)

    def start(self, p: Tensors, spectrum: Tensor) -> dict[str, Tensor]:
        """Initialize each gain to ``share`` times the mean of ``spectrum`` in its band."""
        bands = HannBumps(self.bands)(p.hz) * (p.hz >= self.lowest_hz)[:, None]
        gains = self.share * (spectrum.mT @ bands) / (bands.sum(0) + EPSILON)
        bands = bands.expand(*spectrum.shape[:-1], -1)
        return {"noise_bands": bands, "noise_gains": gains.clamp_min(1e-12).mT}


@dataclass(frozen=True)
class GaussianMixture(SourceModel):
    """``S[k, p] = g[k, p, t] Phi[f, k] E[f, p]``, with one hidden filter and pitch per frame."""

    factors: ClassVar[FactorScopes] = {"gains": "frame", "filter_weights": "song"}
    framewise = True

    def __call__(self, p: Tensors) -> Variance:
        sources = candidate_sources(p).unsqueeze(-3)
        spectra = (p.filter_weights.mT @ p.filter_basis.T)[..., None, :, None, :] * sources
        gains = p.gains.movedim(-1, -3).contiguous().unsqueeze(-1)
        adjoints = {
            "gains": lambda x: (x * spectra).sum(-1).movedim(-3, -1),
            "filter_weights": lambda x: (
                ((gains.mT @ (x * sources)).sum(-4).squeeze(-2) @ p.filter_basis).mT
            ),
        }
        return Variance(spectra * gains, adjoints)

    def start(self, p: Tensors, spectrum: Tensor) -> dict[str, Tensor]:
        """Initialize each filter to the mean vocal envelope in one quantile of spectral tilt.

        The gains match the level of ``spectrum`` in each frame, or are 1 without ``fit_gains``.
        """
        filter_count = p.filter_weights.shape[-1]
        voicing = 1 - p.pitch_prior[..., -1:, :]
        best_pitch = p.candidates.gather(-2, p.pitch_prior[..., :-1, :].argmax(-2, keepdim=True))
        excitation = (p.sources.T @ p.filter_basis)[best_pitch.squeeze(-2)].mT
        bands = (spectrum.mT @ p.filter_basis).mT
        level = bands.sum(-2, keepdim=True) + EPSILON
        log_envelopes = (bands / level / (excitation + EPSILON) + 1e-8).log()

        ramp = torch.linspace(-1, 1, log_envelopes.shape[-2], device=spectrum.device)
        tilt = (log_envelopes * ramp[:, None]).mean(-2)
        memberships = _assign_soft_quantiles(tilt, voicing.squeeze(-2), filter_count)
        weights = (log_envelopes @ memberships.mT).exp()
        noise = torch.rand(weights.shape[-2:], generator=torch.Generator().manual_seed(p.seed))
        weights = weights * (0.75 + 0.5 * noise.to(weights))

        pitch_levels = (p.sources.T @ (p.filter_basis @ weights)).mT  # (..., filters, pitches)
        state_levels = pitch_levels.unsqueeze(-1).take_along_dim(p.candidates.unsqueeze(-3), -2)
        gains = (level.unsqueeze(-3) / state_levels).clamp_min(1e-12)
        if not p.fit_gains:
            mean_gain = (gains.mean(-2) * voicing).sum(-1) / (voicing.sum(-1) + EPSILON)
            weights = (weights * mean_gain.unsqueeze(-2)).clamp_min(1e-12)
            gains = torch.ones_like(gains)
        uniform_prior = torch.full_like(weights[..., 0, :], 1 / filter_count)
        return {"filter_weights": weights, "filter_prior": uniform_prior, "gains": gains}


def _assign_soft_quantiles(values: Tensor, weights: Tensor, quantile_count: int) -> Tensor:
    """Return frame weights (..., quantile_count, frames) that sum to 1 in each quantile."""
    weights = weights / (weights.sum(-1, keepdim=True) + EPSILON)
    centered = values - (values * weights).sum(-1, keepdim=True)
    deviation = ((centered.square() * weights).sum(-1, keepdim=True) + EPSILON).sqrt() + 1e-3
    position = torch.special.ndtr(centered / deviation).unsqueeze(-2) * quantile_count
    centers = torch.arange(quantile_count, device=values.device)[:, None] + 0.5
    memberships = weights.unsqueeze(-2) * (1e-6 + (-(position - centers).square()).exp())
    return memberships / (memberships.sum(-1, keepdim=True) + EPSILON)


@dataclass(frozen=True)
class InstantaneousMixture(SourceModel):
    """``S = (sum_k u[k, t] Phi[f, k]) (sum_p g[p, t] E[f, p])`` (Durrieu et al., 2010).

    ``u`` is the factor ``filter_gains``. The only hidden state is voicing.
    """

    factors: ClassVar[FactorScopes] = {
        "filter_gains": "frame",
        "gains": "frame",
        "filter_weights": "song",
    }
    framewise = True

    def __call__(self, p: Tensors) -> Variance:
        sources, filters = candidate_sources(p), p.filter_basis @ p.filter_weights
        excitation = _mix_sources(p.gains, sources)
        envelope = p.filter_gains.mT @ filters.mT
        adjoints = {
            "filter_gains": lambda x: ((x[..., 0, 0, :] * excitation) @ filters).mT,
            "gains": lambda x: (
                (x[..., 0, :] * envelope.unsqueeze(-2) * sources).sum(-1).mT.unsqueeze(-3)
            ),
            "filter_weights": lambda x: (
                (p.filter_gains @ (x[..., 0, 0, :] * excitation) @ p.filter_basis).mT
            ),
        }
        return Variance((envelope * excitation)[..., None, None, :], adjoints)

    def start(self, p: Tensors, spectrum: Tensor) -> dict[str, Tensor]:
        """Initialize the filters to overlapping bands of the mean vocal envelope.

        Pitch gains are proportional to the prior, and filter gains match ``spectrum`` per band.
        """
        prior = p.pitch_prior[..., :-1, :] + EPSILON
        gains = (prior / prior.sum(-2, keepdim=True) + _MIN_INITIAL_VALUE).unsqueeze(-3)
        excitation = _mix_sources(gains, (p.sources.T @ p.filter_basis)[p.candidates.mT])
        target = spectrum.mT @ p.filter_basis
        level = target.sum(-1, keepdim=True)
        envelope = (target.sum(-2) + EPSILON) / ((excitation * level).sum(-2) + EPSILON)
        envelope = (envelope / envelope.mean(-1, keepdim=True)).clamp_min(1e-6)

        centers_hz = p.hz @ p.filter_basis / (p.filter_basis.sum(0) + EPSILON)
        bands = HannBumps(p.filter_weights.shape[-1])(centers_hz + EPSILON) + _MIN_INITIAL_VALUE
        filter_gains = (target @ bands) / ((excitation * envelope.unsqueeze(-2)) @ bands + EPSILON)
        weights = envelope.unsqueeze(-1) * bands
        filter_gains = filter_gains.clamp_min(1e-12).mT
        return {"filter_weights": weights, "filter_gains": filter_gains, "gains": gains}

    def shares(self, p: Tensors) -> Tensor:
        return p.gains


def _mix_sources(gains: Tensor, sources: Tensor) -> Tensor:
    """Sum ``sources`` (..., frames, candidates, bins) with (..., 1, candidates, frames) gains."""
    return (gains[..., 0, :, :].mT.unsqueeze(-1) * sources).sum(-2)
