"""Expectation-maximization for the source-filter model.

A flat ``states`` axis is ordered by filter, then by candidate, with silence last.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
lazy from matplotlib.figure import Figure

from sepmelody.dsp.hmm import forward_backward
from sepmelody.models import factorization, objective
from sepmelody.models.factorization import EPSILON, GradientParts
from sepmelody.models.parameters import Parameters, Posterior
from sepmelody.models.plots import plot_fit
from sepmelody.models.regularizers import States, Transitions
from sepmelody.models.serialization import load_fit, save_fit
from sepmelody.models.source_models import SourceModel, Tensors
from sepmelody.settings import EMSettings
from sepmelody.types import PathName

Callback = Callable[[int, Parameters, Posterior], object]
"""Receives the iteration index (0 before any update), the parameters and their posterior."""

EStep = Callable[[Tensor, Parameters, EMSettings, Tensor | None], Posterior]
MStep = Callable[[Tensor, Parameters, Posterior, EMSettings], Parameters]


def e_step(
    power: Tensor,
    parameters: Parameters,
    settings: EMSettings = EMSettings(),
    valid: Tensor | None = None,
) -> Posterior:
    """Return the state posterior for a positive ``power`` (..., bins, frames)::

        gamma[k, p, t]  is proportional to  omega[k] nu[p, t] exp(-tau sum_f d(P | T))

    With ``transitions``, this is the emission weight of an HMM, and forward-backward gives the
    posterior. ``valid`` (..., frames) is false in the padding.
    """
    log_likelihoods = state_log_likelihoods(power, parameters, settings)
    log_joint = state_log_priors(parameters) + settings.tau * log_likelihoods
    if (transitions := parameters.structure.transitions) is not None:
        log_transition = _compute_log_transitions(parameters, transitions)
        gamma, log_evidence = forward_backward(log_joint.mT, log_transition, valid)
        return as_posterior(gamma.mT, log_evidence, parameters, valid)
    log_evidence = log_joint.logsumexp(-2)
    log_evidence = log_evidence if valid is None else torch.where(valid, log_evidence, 0)
    return as_posterior(log_joint.softmax(-2), log_evidence.sum(-1), parameters, valid)


def state_log_likelihoods(
    power: Tensor, parameters: Parameters, settings: EMSettings = EMSettings()
) -> Tensor:
    """Return ``-sum_f d(P | T)`` (..., states, frames), including the terms of the guide."""
    cost_blocks = []
    for block in objective.iter_frame_blocks(parameters):
        costs = [block.accompaniment.new_zeros(())] * len(block.vocals)
        for term in objective.iter_objective_terms(power, block, parameters, settings):
            cost = factorization.beta_divergence(term.target, term.variance, settings.beta)
            has_bin_weights = isinstance(term.weight, Tensor)
            cost = (cost * term.weight).sum(-1) if has_bin_weights else cost.sum(-1) * term.weight
            for group in range(len(costs)) if term.group is None else [term.group]:
                costs[group] = costs[group] + cost
        voiced = costs[0].expand(*costs[0].shape[:-2], *parameters.gains.shape[-3:-1])
        cost_blocks.append(torch.cat([voiced.flatten(-2), costs[1].flatten(-2)], -1))
    return -torch.cat(cost_blocks, -2).mT


def state_log_priors(parameters: Parameters) -> Tensor:
    """Return ``log(omega[k] nu[p, t])`` (..., states, frames), and ``log(nu)`` for silence."""
    nu = parameters.pitch_prior
    voiced = parameters.filter_prior[..., None, None] * nu[..., None, :-1, :]
    prior = torch.cat([voiced.flatten(-3, -2), nu[..., -1:, :]], -2)
    is_positive = prior > EPSILON  # the gradient of log is infinite at 0
    return torch.where(is_positive, torch.where(is_positive, prior, 1).log(), -torch.inf)


def as_posterior(
    gamma: Tensor, log_likelihood: Tensor, parameters: Parameters, valid: Tensor | None = None
) -> Posterior:
    """Convert the probabilities ``gamma`` (..., states, frames) to a :class:`Posterior`.

    Simultaneous pitches are reweighted by their gains, which preserves their total probability.
    """
    gamma = gamma * (gamma > 1e-12)  # subnormal numbers are slow
    gamma = gamma if valid is None else gamma * valid[..., None, :]
    voiced = gamma[..., :-1, :].unflatten(-2, parameters.gains.shape[-3:-1])
    if (gains := parameters.structure.voice_model.shares(parameters.slice_frames())) is not None:
        weighted = (voiced + 1e-12) * gains / gains.sum(-2, keepdim=True)
        voiced = voiced.sum(-2, keepdim=True) * (weighted / weighted.sum(-2, keepdim=True))
    return Posterior(voiced, gamma[..., -1, :], log_likelihood)


def _compute_log_transitions(parameters: Parameters, transitions: Transitions) -> Tensor:
    """Return (..., frames - 1, from, to), or (..., 1, from, to) if the candidates are constant."""
    candidates = parameters.candidates
    filter_count, candidate_count = parameters.gains.shape[-3:-1]
    is_constant = torch.equal(candidates, candidates[..., :1].expand_as(candidates))
    pitches = parameters.axes.midi[candidates[..., :1].mT if is_constant else candidates.mT]
    midi = pad(pitches.tile(filter_count), (0, 1))
    filter_index = torch.arange(midi.shape[-1], device=midi.device) // candidate_count
    voiced = filter_index < filter_count
    before, after = (midi, midi) if is_constant else (midi[..., :-1, :], midi[..., 1:, :])
    log_weights = transitions(
        States(voiced[:, None], before[..., None], filter_index[:, None]),
        States(voiced, after[..., None, :], filter_index),
    )
    return log_weights.to(midi.dtype).expand(*before.shape, len(voiced))


def m_step(
    power: Tensor, parameters: Parameters, posterior: Posterior, settings: EMSettings = EMSettings()
) -> Parameters:
    """Update the priors and every learned factor. For beta 0 and no penalties::

        theta <- theta * (sum gamma (dT/dtheta) P / T^2  /  sum gamma (dT/dtheta) / T) ^ e

    ``T`` is jointly linear in one factor of each source, so each pass updates one factor of
    every source and remains monotonic.
    """
    parameters = update_priors(parameters, posterior, settings)
    learned_factors = [
        [name for name in model.factors if name not in settings.frozen_factors]
        for model in parameters.structure.source_models.values()
    ]
    for names in zip_longest(*learned_factors):
        parameters = update_factors(power, parameters, posterior, names, settings)
    return parameters


def update_priors(parameters: Parameters, posterior: Posterior, settings: EMSettings) -> Parameters:
    """Set ``omega``, and ``nu`` if it is learned, to the time averages of ``gamma``."""
    counts = posterior.voiced.sum((-2, -1)) + EPSILON
    parameters = replace(parameters, filter_prior=counts / counts.sum(-1, keepdim=True))
    if not settings.learn_pitch_prior:
        return parameters
    counts = posterior.voiced.sum((-3, -1)) + EPSILON
    silence = parameters.pitch_prior[..., -1:, :]
    pitch = (counts / counts.sum(-1, keepdim=True))[..., None] * (1 - silence)
    return replace(parameters, pitch_prior=torch.cat([pitch, silence], -2))


def update_factors(
    power: Tensor,
    parameters: Parameters,
    posterior: Posterior,
    names: Collection[str | None],
    settings: EMSettings = EMSettings(),
) -> Parameters:
    """Update the factors in ``names`` simultaneously, in one pass over the frames."""
    penalties, valid = parameters.structure.penalties, posterior.valid
    # A state with zero probability still updates its gain, so it can become probable again.
    posterior = posterior._replace(voiced=posterior.voiced + 1e-12 * valid[..., None, None, :])
    gradients = _compute_factor_gradients(power, parameters, posterior, names, settings)
    for penalty in penalties:
        if (name := penalty.factor) in gradients:
            values = objective.get_edge_padded_factor(parameters, name, valid)
            grad_neg, grad_pos = (penalty.weight * part for part in penalty.parts(values))
            gradients[name] = _add_gradients(gradients[name], (grad_neg, grad_pos))
    if (exponent := settings.exponent) is None:
        exponent = factorization.get_monotonic_exponent(settings.beta, bool(penalties))
    updated_factors = {
        name: factorization.apply_update(parameters.tensors[name], *parts, exponent)
        for name, parts in gradients.items()
    }
    return parameters.replace_tensors(**updated_factors)


def _compute_factor_gradients(
    power: Tensor,
    parameters: Parameters,
    posterior: Posterior,
    names: Collection[str | None],
    settings: EMSettings,
) -> dict[str, GradientParts]:
    models = parameters.structure.source_models
    factors = [(role, name) for role in models for name in models[role].factors if name in names]
    roles = {role for role, _ in factors}
    gradients: dict[str, GradientParts] = {}
    time_blocks: dict[str, list[GradientParts]] = defaultdict(list)
    deferred_blocks: dict[tuple[str, str], list[GradientParts]] = defaultdict(list)
    for block in objective.iter_frame_blocks(parameters):
        terms = objective.iter_objective_terms(power, block, parameters, settings)
        upstream = _compute_variance_gradients(
            terms, block.slice_posterior(posterior), roles, settings.beta
        )
        block_gradients: dict[str, GradientParts] = {}
        for role, name in factors:
            values, adjoints = block.variances[role]
            grad_neg, grad_pos = (part.expand_as(values) for part in upstream[role])
            if not models[role].framewise:
                deferred_blocks[role, name].append((grad_neg, grad_pos))
                continue
            adjoint = adjoints.get(name) or _derive_adjoint(models[role], block.tensors, name)
            grad_neg, grad_pos = adjoint(grad_neg), adjoint(grad_pos)
            # Source models that share a factor contribute to the same gradient.
            totals = block_gradients if parameters.has_time_axis(name) else gradients
            totals[name] = _add_gradients(totals.get(name), (grad_neg, grad_pos))
        for name, parts in block_gradients.items():
            time_blocks[name].append(parts)
    for name, blocks in time_blocks.items():
        grad_neg, grad_pos = (torch.cat(part, -1) for part in zip(*blocks, strict=True))
        gradients[name] = grad_neg, grad_pos
    for (role, name), blocks in deferred_blocks.items():
        adjoint = block.variances[role].adjoints.get(name) or _derive_adjoint(
            models[role], parameters.slice_frames(), name
        )
        axis = objective.TIME_AXES[role]
        grad_neg, grad_pos = (adjoint(torch.cat(part, axis)) for part in zip(*blocks, strict=True))
        gradients[name] = _add_gradients(gradients.get(name), (grad_neg, grad_pos))
    return gradients


def _compute_variance_gradients(
    terms: Iterable[objective.ObjectiveTerm],
    gammas: tuple[Tensor, Tensor],
    roles: Collection[str],
    beta: float,
) -> dict[str, GradientParts]:
    total_gamma = objective.sum_over_states(gammas[0])[..., None, None, :] + gammas[1]
    gradients: dict[str, GradientParts] = {}
    for term in terms:
        if term_roles := [role for role in term.roles if role in roles]:
            weight = term.weight * (total_gamma if term.group is None else gammas[term.group])
            parts = factorization.split_divergence_gradient(term.target, term.variance, beta)
            grad_neg, grad_pos = (weight * part for part in parts)
            for role in term_roles:
                parts = grad_neg, grad_pos
                if role != "voice_model":  # the other variances are shared by all states
                    parts = objective.sum_over_states(grad_neg), objective.sum_over_states(grad_pos)
                gradients[role] = _add_gradients(gradients.get(role), parts)
    return gradients


def _derive_adjoint(model: SourceModel, tensors: Tensors, name: str) -> Callable[[Tensor], Tensor]:
    """Return autograd's vector-Jacobian product of the variance for the factor ``name``."""
    # The variance is linear in the factor, so detaching it does not change the Jacobian.
    leaf = getattr(tensors, name).detach().requires_grad_()
    with torch.enable_grad():
        values = model(Tensors(**vars(tensors) | {name: leaf})).values
    return lambda x: torch.autograd.grad(
        values, leaf, x, retain_graph=True, create_graph=x.requires_grad and torch.is_grad_enabled()
    )[0]


def _add_gradients(total: GradientParts | None, parts: GradientParts) -> GradientParts:
    return parts if total is None else (total[0] + parts[0], total[1] + parts[1])


class Fit(NamedTuple):
    """The result of EM."""

    parameters: Parameters
    posterior: Posterior
    log_likelihood: Tensor  # (..., iterations + 1), penalized; index 0 precedes the first update

    def plot(self, clip: int = 0) -> Figure:
        """Plot the filters, sources, dictionary, activations, posterior and objective of a clip."""
        return plot_fit(*self, clip=clip if self.log_likelihood.ndim > 1 else None)

    def save(self, path: PathName) -> None:
        """Write a versioned safetensors file, which contains no code."""
        save_fit(path, *self)

    @staticmethod
    def load(path: PathName, **parts: object) -> Fit:
        """Read a saved fit. Pass custom components by field name, as in ``transitions=...``."""
        return Fit(*load_fit(path, parts))

    def select_clip(self, index: int, frame_count: int) -> Fit:
        rows = slice(index, index + 1)
        voiced, silent = (x[rows, ..., :frame_count].clone() for x in self.posterior[:2])
        posterior = Posterior(voiced, silent, self.posterior.log_likelihood[rows])
        parameters = self.parameters.select_clip(index, frame_count)
        return Fit(parameters, posterior, self.log_likelihood[rows])


def run_em(
    power: Tensor,
    parameters: Parameters,
    settings: EMSettings = EMSettings(),
    valid: Tensor | None = None,
    callback: Callback | None = None,
    *,
    e_step: EStep = e_step,
    m_step: MStep = m_step,
) -> Fit:
    """Alternate ``e_step`` and ``m_step`` from the initial ``parameters``."""
    history = []
    for iteration in range(settings.iterations + 1):
        posterior = e_step(power, parameters, settings, valid)
        penalty = objective.compute_penalty(parameters, posterior.valid)
        history.append(posterior.log_likelihood - settings.tau * penalty)
        if callback is not None:
            callback(iteration, parameters, posterior)
        if iteration < settings.iterations:
            parameters = m_step(power, parameters, posterior, settings)
    return Fit(parameters, posterior, torch.stack(history, -1))
