"""Small model variants, and reference implementations that loop over frames and states."""

from dataclasses import replace
from itertools import product

import torch
from helpers import create_random_parameters

from sepmelody import models
from sepmelody.settings import EMSettings

IMM = models.InstantaneousMixture()
PENALTIES = (
    models.Smoothness("activations", 2.0),
    models.Sparsity("gains", 3.0),
    models.Smoothness("dictionary", 1.0, axis=-2),
    models.Sparsity("filter_weights", 1.0),
)
VARIANTS = {
    "gmm": {},
    "imm": {"voice_model": IMM},
    "unvoiced": {"unvoiced_model": models.Noise(3)},
    "hmm": {"transitions": models.Leaps(filter_cost=1.0)},
    "penalties": {"penalties": PENALTIES},
    "pitch_guide": {"measured": False},
    "mask_guide": {"measured": True},
    "all_components": {
        "voice_model": IMM,
        "unvoiced_model": models.Noise(3),
        "transitions": models.Leaps(),
        "penalties": (*PENALTIES, models.Smoothness("noise_gains", 1.0)),
        "magnitudes": True,
        "wiener_exponent": 1.5,
        "measured": True,
    },
}
MONOTONIC = EMSettings(
    tau=0.3, exponent=None, learn_gains=True, learn_filters=True, guide_weight=2.0
)
SMALL_SIZES = {"bins": 9, "frames": 4, "pitches": 2, "filters": 2}


def create_variant(name, batch_shape=(), seed=0, **sizes):
    """Return a float64 power spectrogram, and random parameters of the variant `name`."""
    components = dict(VARIANTS[name])
    measured = components.pop("measured", None)
    p = create_random_parameters(batch_shape, seed=seed, **sizes)
    p = replace(p, structure=models.Structure(**components))
    rng = torch.Generator().manual_seed(seed + 1)
    (bin_count, pitch_count), (filter_count, _, frame_count) = p.sources.shape, p.gains.shape[-3:]

    def sample_uniform(*shape):
        return 0.05 + 0.9 * torch.rand(*batch_shape, *shape, generator=rng, dtype=torch.float64)

    candidates = (sample_uniform(*p.candidates.shape[-2:]) * pitch_count).long()
    p = p.replace_tensors(candidates=candidates)
    if "voice_model" in components:
        p = p.replace_tensors(
            filter_prior=torch.ones_like(p.filter_prior[..., :1]),
            gains=p.gains[..., :1, :, :],
            filter_gains=sample_uniform(filter_count, frame_count),
        )
    if "unvoiced_model" in components:
        p = p.replace_tensors(
            noise_bands=sample_uniform(bin_count, 3), noise_gains=sample_uniform(3, frame_count)
        )
    if measured is not None:
        p = replace(p, guide=models.Guide(sample_uniform(bin_count, frame_count), measured))
    return 4 * sample_uniform(bin_count, frame_count), p


def compute_divergence(x, y, beta):
    return x / y - (x / y).log() - 1 if beta == 0 else x * (x / y).log() - x + y


def compute_vocal_variances(p, t):
    """Return the vocal variance of each state in frame `t`, with silence last."""
    extra = p.extra
    unvoiced = extra["noise_bands"] @ extra["noise_gains"][:, t] if "noise_gains" in extra else 0
    sources, (filter_count, candidate_count) = p.sources[:, p.candidates[:, t]], p.gains.shape[:2]
    if "filter_gains" in extra:
        envelope = p.filters @ extra["filter_gains"][:, t]
        voiced = [envelope * (sources @ p.gains[0, :, t])] * candidate_count
    else:
        states = product(range(filter_count), range(candidate_count))
        voiced = [p.gains[k, c, t] * p.filters[:, k] * sources[:, c] for k, c in states]
    return [variance + unvoiced for variance in [*voiced, torch.zeros(len(sources))]]


def compute_state_costs(power, p, settings, divergence=compute_divergence):
    """Return the divergence (states, frames) from the mixture and the guide."""
    exponent, beta = 1 if p.structure.magnitudes else 2, settings.beta
    costs = []
    for t in range(power.shape[1]):
        y, accompaniment = power[:, t].sqrt() ** exponent, p.dictionary @ p.activations[:, t]
        for vocals in compute_vocal_variances(p, t):
            cost = divergence(y, vocals + accompaniment, beta)
            if p.guide is not None:
                mask = p.guide.share[:, t]
                complement = 1 - mask + 1e-4
                guide_cost = complement * divergence(y, accompaniment, beta)
                if p.guide.measured:
                    guide_cost = complement**2 * divergence(
                        complement**exponent * y, accompaniment, beta
                    ) + divergence((mask**exponent + 0.03) * y, vocals + 0.03 * y, beta)
                cost = cost + settings.guide_weight * guide_cost
            costs.append(cost.sum())
    return torch.stack(costs).view(power.shape[1], -1).T


def compute_total_penalty(p):
    total = 0
    for penalty in p.structure.penalties:
        x = p.tensors[penalty.factor]
        if isinstance(penalty, models.Sparsity):
            cost = x.sqrt().sum(-2) / x.sum(-2).sqrt() - 1
        else:
            cost = 2 * (x.log().diff(dim=penalty.axis) / 2).cosh() - 2
        total = total + penalty.weight * cost.sum()
    return total
