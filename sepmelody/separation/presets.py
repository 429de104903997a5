"""Presets of the source-filter model, as overrides of its defaults."""

from typing import Any

from sepmelody.melody.segments import VoicingSegmenter
from sepmelody.models import GaussianMixture, Noise, Unconstrained
from sepmelody.prior.harmonic import HarmonicPrior
from sepmelody.prior.learned import LearnedPrior

# The Gaussian mixture under the Itakura-Saito divergence, without an unvoiced source.
_GMM: dict[str, Any] = {
    "mask_from": "wiener",
    "voice_model": GaussianMixture(),
    "unvoiced_model": None,
    "filters": 4,
    "candidates": 2,
    "magnitudes": False,
    "beta": 0.0,
    "tau": 0.05,
    "wiener_exponent": 1.0,
    "learn_filters": True,
    "source_spread": 0.006,
    "source_breath": 0.003,
}
# A pitch is less informative than a mask, so these use fewer parameters and a lower guide weight.
_PITCH_GUIDED: dict[str, Any] = {
    "mask_from": "wiener",
    "unvoiced_model": Noise(bands=16, lowest_hz=1000.0, share=0.8),
    "filters": 12,
    "candidates": 1,
    "dictionary_iterations": 5,
    "iterations": 5,
    "tau": 0.2,
    "guide_weight": 0.5,
    "learn_gains": False,  # with one candidate, the pitch gain is redundant with the filter gains
    "learn_filters": True,
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "network": {"mask_from": "prior", "spatial": False},
    "wiener": {"mask_from": "wiener"},
    "pitch_prior": _PITCH_GUIDED | {"pitch_prior": LearnedPrior(mask=False)},
    "classic": {
        **_PITCH_GUIDED,
        "pitch_prior": HarmonicPrior(),
        "fmin": 58.27,
        "fmax": 1245.0,
        "voicing_threshold": 0.5,
    },
    "gmm": _GMM,
    "published": {
        **_GMM,
        "steps_per_semitone": 2,
        "fmin": 80.0,
        "fmax": 800.0,
        "candidates": None,
        "iterations": 10,
        "rank": 24,
        "dictionary_iterations": 30,
        "tau": 1.0,
        "exponent": None,
        "guide_weight": 0.0,
        "learn_gains": False,
        "learn_dictionary": False,
        "learn_pitch_prior": True,
        "silent_state": False,
        "source_spread": 0.0,
        "spatial": False,
        "leap_cost": 0.0,
        "sharpening": 0.0,
        "voicing_threshold": 0.5,
        "held_threshold": 1.0,
        "filter_basis": Unconstrained(),
        "pitch_prior": LearnedPrior(mask=False),  # only for segments, unless the user supplies them
        "segmenter": VoicingSegmenter(threshold=0.5, margin_s=0.04),
    },
}
