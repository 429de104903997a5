"""The parameters and posterior of the source-filter model. docs/model.md defines the symbols."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sepmelody.errors import SettingsError
from sepmelody.models.factorization import Factors
from sepmelody.models.guidance import Guide
from sepmelody.models.regularizers import Penalty, Transitions
from sepmelody.models.source_models import NMF, GaussianMixture, SourceModel, Tensors

_UNBATCHED_TENSORS = ("sources", "filter_basis", "hz")
_TIME_VARYING_TENSORS = ("candidates", "pitch_prior", "gains", "activations")


@dataclass(frozen=True, kw_only=True)
class Structure:
    """The components of a model. The defaults are those of Durrieu, Richard and David (2008)."""

    voice_model: SourceModel = GaussianMixture()
    music_model: SourceModel = NMF()
    unvoiced_model: SourceModel | None = None
    transitions: Transitions | None = None
    penalties: tuple[Penalty, ...] = ()
    magnitudes: bool = False  # whether the sources sum to |X| instead of |X|^2
    wiener_exponent: float = 1.0

    def __post_init__(self) -> None:
        for name, model in self.source_models.items():
            if not isinstance(model, SourceModel):
                raise SettingsError(f"{name} is {model!r}. Use an instance of a SourceModel.")
        for penalty in self.penalties:
            if not isinstance(penalty, Penalty):
                raise SettingsError(f"penalties has {penalty!r}. Use an instance of a Penalty.")
            if penalty.factor not in self.factors:
                raise SettingsError(
                    f"penalties refers to the unknown factor {penalty.factor!r}. "
                    f"This model has {', '.join(self.factors)}."
                )

    @property
    def source_models(self) -> dict[str, SourceModel]:
        unvoiced = {} if self.unvoiced_model is None else {"unvoiced_model": self.unvoiced_model}
        return {"voice_model": self.voice_model, "music_model": self.music_model, **unvoiced}

    @property
    def factors(self) -> dict[str, str]:
        models = self.source_models.values()
        return {name: scope for model in models for name, scope in model.factors.items()}

    def from_power(self, power: Tensor) -> Tensor:
        return power.sqrt() if self.magnitudes else power

    def to_power(self, spectrum: Tensor) -> Tensor:
        return spectrum.square() if self.magnitudes else spectrum


class Axes(NamedTuple):
    """The coordinates of the frequency, pitch and time axes."""

    hz: Tensor  # (bins)
    midi: Tensor  # (pitches), one per column of `sources`
    frame_rate: float


@dataclass(frozen=True, eq=False)
class Parameters:
    """The tensors that define the variance of each state. ``...`` denotes batch dimensions.

    The states of a frame are all (filter, candidate) pairs, plus silence. If all filters are
    active simultaneously, the ``filters`` axis of ``filter_prior`` and ``gains`` has size 1.
    """

    sources: Tensor  # E (bins, pitches), fixed
    filter_basis: Tensor  # B (bins, functions), fixed
    filter_weights: Tensor  # A (..., functions, filters)
    filter_prior: Tensor  # omega (..., filters)
    candidates: Tensor  # (..., candidates, frames): column indices into `sources`
    pitch_prior: Tensor  # nu (..., candidates + 1, frames); the last row is silence
    gains: Tensor  # g (..., filters, candidates, frames)
    dictionary: Tensor  # W (..., bins, rank)
    activations: Tensor  # H (..., rank, frames)
    extra: Mapping[str, Tensor] = field(default_factory=dict)  # other tensors of the source models
    structure: Structure = Structure()
    guide: Guide | None = None
    scales: Axes | None = None

    @property
    def filters(self) -> Tensor:
        """``Phi = B A`` (..., bins, filters)."""
        return self.filter_basis @ self.filter_weights

    @property
    def music_variance(self) -> Tensor:
        """The expected power (..., bins, frames) of the accompaniment."""
        return self.structure.to_power(self.structure.music_model(self.slice_frames()).values).mT

    @property
    def axes(self) -> Axes:
        if self.scales is not None:
            return self.scales
        dtype, device = self.sources.dtype, self.sources.device
        bins, pitches = (torch.arange(n, dtype=dtype, device=device) for n in self.sources.shape)
        return Axes(bins, pitches, 1.0)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)} | {**self.extra}

    def replace_tensors(self, **tensors: Tensor) -> Parameters:
        """Return a copy with ``tensors`` replaced. Names that are not fields go into ``extra``."""
        field_names = [name for name in tensors if isinstance(getattr(self, name, None), Tensor)]
        fields: dict[str, Any] = {name: tensors.pop(name) for name in field_names}
        return replace(self, **fields, extra={**self.extra, **tensors})

    def has_time_axis(self, name: str) -> bool:
        return name in _TIME_VARYING_TENSORS or self.structure.factors.get(name) == "frame"

    def slice_frames(self, frames: slice = slice(None)) -> Tensors:
        items = self.tensors.items()
        sliced = {name: x[..., frames] if self.has_time_axis(name) else x for name, x in items}
        return Tensors(**sliced, hz=self.axes.hz)

    def select_clip(self, index: int, frame_count: int) -> Parameters:
        """Return a copy of the first ``frame_count`` frames of clip ``index``, as a batch of 1."""
        tensors = {
            name: values[index : index + 1].clone()
            for name, values in vars(self.slice_frames(slice(frame_count))).items()
            if name not in _UNBATCHED_TENSORS
        }
        if (guide := self.guide) is not None:
            guide = guide._replace(share=guide.share[index : index + 1, ..., :frame_count].clone())
        return replace(self.replace_tensors(**tensors), guide=guide)


class Posterior(NamedTuple):
    """The state probabilities, which sum to 1 in each frame and to 0 in the padding."""

    voiced: Tensor  # gamma (..., filters, candidates, frames)
    silent: Tensor  # (..., frames)
    log_likelihood: Tensor  # (...)

    @property
    def pitch(self) -> Tensor:
        """The marginal (..., candidates + 1, frames) over the candidates and silence."""
        return torch.cat([self.voiced.sum(-3), self.silent[..., None, :]], -2)

    @property
    def valid(self) -> Tensor:
        """A (..., frames) mask that is false in the padding."""
        return self.voiced.sum((-3, -2)) + self.silent > 0.5


def initial_parameters(
    voice_power: Tensor,
    music: Factors,
    *,
    sources: Tensor,
    filter_basis: Tensor,
    candidates: Tensor,
    pitch_prior: Tensor,
    filters: int,
    fit_gains: bool = True,
    seed: int = 0,
    structure: Structure = Structure(),
    guide: Guide | None = None,
    scales: Axes | None = None,
) -> Parameters:
    """Initialize EM from an estimated ``voice_power`` (..., bins, frames), 0 in the padding.

    ``sources`` holds powers, and ``music`` factorizes the accompaniment in the domain of
    ``structure``. Each source model initializes its own factors.
    """
    batch_shape = candidates.shape[:-2]
    parameters = Parameters(
        structure.from_power(sources),
        filter_basis,
        sources.new_ones(*batch_shape, filter_basis.shape[-1], filters),
        sources.new_ones(*batch_shape, 1),
        candidates,
        pitch_prior,
        sources.new_ones(candidates.unsqueeze(-3).shape),
        *music,
        structure=structure,
        guide=guide,
        scales=scales,
    )
    vocals = structure.from_power(voice_power + 1e-30)  # sqrt is not differentiable at 0
    for role, model in structure.source_models.items():
        tensors = Tensors(**vars(parameters.slice_frames()), seed=seed, fit_gains=fit_gains)
        spectrum = music.variance if role == "music_model" else vocals
        parameters = parameters.replace_tensors(**model.start(tensors, spectrum))
        if missing := [name for name in model.factors if name not in parameters.tensors]:
            raise SettingsError(f"{role} has the factor {missing[0]!r}, but start() omits it.")
    return parameters
