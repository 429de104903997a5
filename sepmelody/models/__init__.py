"""The components and EM steps of the source-filter model. docs/model.md derives them."""

from sepmelody.models.bases import (
    KLGLOTT88,
    FilterBasis,
    GlottalSource,
    HannBumps,
    Rosenberg,
    Unconstrained,
    source_spectra,
)
from sepmelody.models.em import (
    Fit,
    as_posterior,
    e_step,
    m_step,
    run_em,
    state_log_likelihoods,
    state_log_priors,
    update_factors,
    update_priors,
)
from sepmelody.models.factorization import Factors, beta_divergence, nmf, nmf_step
from sepmelody.models.guidance import Guide, guide_from_pitch, harmonic_combs
from sepmelody.models.parameters import Parameters, Posterior, Structure, initial_parameters
from sepmelody.models.pruning import prune, spread_posterior
from sepmelody.models.regularizers import Leaps, Penalty, Smoothness, Sparsity, States, Transitions
from sepmelody.models.repetition import repeated_music
from sepmelody.models.sampler import sample
from sepmelody.models.source_models import (
    NMF,
    GaussianMixture,
    InstantaneousMixture,
    Noise,
    SourceModel,
    Variance,
    candidate_sources,
)
from sepmelody.models.wiener import multichannel_wiener, wiener_filter, wiener_mask

__all__ = [
    "KLGLOTT88", "NMF", "Factors", "FilterBasis", "Fit", "GaussianMixture", "GlottalSource",
    "Guide", "HannBumps", "InstantaneousMixture", "Leaps", "Noise", "Parameters", "Penalty",
    "Posterior", "Rosenberg", "Smoothness", "SourceModel", "Sparsity", "States", "Structure",
    "Transitions", "Unconstrained", "Variance", "as_posterior", "beta_divergence",
    "candidate_sources", "e_step", "guide_from_pitch", "harmonic_combs", "initial_parameters",
    "m_step", "multichannel_wiener", "nmf", "nmf_step", "prune",
    "repeated_music", "run_em", "sample", "source_spectra", "spread_posterior",
    "state_log_likelihoods", "state_log_priors", "update_factors", "update_priors", "wiener_filter",
    "wiener_mask",
]  # fmt: skip
