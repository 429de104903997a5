"""User settings and their defaults. This module does not import torch, so ``--help`` is fast."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args

from sepmelody.errors import SettingsError

MAX_HOURS = 12
MAX_CHANNELS = 16
SAMPLE_RATE_RANGE = (1_000, 768_000)
FORMATS = ("wav", "flac", "mp3", "m4a")
QUALITIES = ("fast", "best")
NOTE_VALUES = (4, 8, 16, 32)
METRES = ("2/4", "3/4", "4/4", "5/4", "6/4", "7/4", "6/8", "9/8", "12/8")
KEY_NAME = re.compile(r"\s*([A-Ga-g])[- ]?([#♯b♭]|sharp|flat)?\s*((?i:m|min|minor|maj|major))?\s*")
CLEFS = ("treble", "tenor", "alto", "bass")
LYRICS_MODEL = "facebook/wav2vec2-base-960h"
PAPERS_MM = {"a4": (210, 297), "letter": (215.9, 279.4)}
_NEW_NETWORK_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE = 3e-3, 1e-4


def check_ranges(settings: Any, **ranges: tuple[float, float]) -> None:
    """Raise SettingsError unless each named field has its declared type and is in (low, high).

    The bounds are inclusive. None is valid for an optional field.
    """
    for name, (low, high) in ranges.items():
        value = getattr(settings, name)
        field_types = _get_field_types(settings, name)
        if value is None and type(None) in field_types:
            continue
        number_type, expected = (
            (Integral, "an integer") if int in field_types else (Real, "a number")
        )
        if not (isinstance(value, number_type) and low <= float(value) <= high):
            raise SettingsError(f"{name} is {value!r}. Use {expected} from {low:g} to {high:g}.")


def check_choices(settings: Any, **choices: Sequence[object]) -> None:
    """Raise SettingsError unless each named field is among its choices, or is an optional None."""
    for name, options in choices.items():
        value = getattr(settings, name)
        if value not in options and not (
            value is None and type(None) in _get_field_types(settings, name)
        ):
            raise SettingsError(f"{name} is {value!r}. Use one of {', '.join(map(str, options))}.")


def check_flags(settings: Any) -> None:
    """Raise SettingsError if a boolean field has another type: the string "no" would be true."""
    for spec in fields(settings):
        if bool in _get_field_types(settings, spec.name):
            check_choices(settings, **{spec.name: (True, False)})


def _get_field_types(settings: Any, name: str) -> tuple[Any, ...]:
    annotation = next(spec.type for spec in fields(settings) if spec.name == name)
    return get_args(annotation) or (annotation,)


@dataclass(frozen=True, kw_only=True)
class GridSettings:
    """The time, frequency and pitch axes of the analysis."""

    sample_rate: int = 16_000
    window: int = 1024
    hop: int = 320
    fmin: float = 58.27
    fmax: float = 2305.0
    steps_per_semitone: int = 3

    def __post_init__(self) -> None:
        check_ranges(self, sample_rate=(4_000, 96_000), window=(64, 16_384), fmin=(20, 2_000))
        check_ranges(self, hop=(16, self.window // 2), steps_per_semitone=(1, 20))
        check_ranges(self, fmax=(self.fmin * 1.2, self.sample_rate / 2))
        if self.window % 2:
            raise SettingsError(f"window is {self.window}. Use an even number.")

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop


@dataclass(frozen=True, kw_only=True)
class EMSettings:
    """Settings of the E and M steps."""

    iterations: int = 2
    beta: float = 1.0  # beta-divergence: 0 is Itakura-Saito, 1 is Kullback-Leibler
    tau: float = 0.05  # weight of the likelihood relative to the state priors
    exponent: float | None = 1.0  # of the multiplicative updates; None guarantees monotonicity
    guide_weight: float = 20.0  # weight of the prior's per-bin estimate; the mixture has weight 1
    learn_gains: bool = True
    learn_filters: bool = False
    learn_dictionary: bool = True
    learn_pitch_prior: bool = False  # requires candidates=None

    def __post_init__(self) -> None:
        check_ranges(self, iterations=(0, 1e5), beta=(-1, 3), tau=(0, 1e3), exponent=(0, 2))
        check_ranges(self, guide_weight=(0, 1e6))
        check_flags(self)

    @property
    def frozen_factors(self) -> dict[str, str]:
        """The factors that EM does not update, each mapped to the flag that freezes it."""
        flags = {
            "gains": "learn_gains",
            "filter_weights": "learn_filters",
            "dictionary": "learn_dictionary",
        }
        return {factor: flag for factor, flag in flags.items() if not getattr(self, flag)}


@dataclass(frozen=True, kw_only=True)
class ModelSettings(GridSettings, EMSettings):
    """The scalar settings of the source-filter model."""

    magnitudes: bool = True  # model |X| instead of |X|^2
    wiener_exponent: float = 1.4  # values above 1 bias the mask towards the dominant source
    filters: int = 20
    candidates: int | None = 2  # pitch candidates per frame; None keeps all (exact E step)
    silent_state: bool = True  # allow unvoiced frames inside a vocal segment
    source_spread: float = 0.003
    source_breath: float = 0.0003
    rank: int = 24
    dictionary_iterations: int = 8
    mask_from: str = "fusion"  # or "wiener", "prior" (no EM) or "nothing" (melody only)
    spatial: bool = True  # use the multichannel Wiener filter
    refine: bool = True  # apply the refiner after mask fusion
    quality: str = "best"  # "fast" runs only the first, small refiner
    voicing_threshold: float = 0.65
    held_threshold: float = 0.1  # voicing threshold inside a confidently detected note
    leap_cost: float = 1.5  # Viterbi transition cost, in nats per semitone
    sharpening: float = 0.13  # fraction of the pitch's second difference that is subtracted
    piece_s: float = 100.0  # chunk duration
    seed: int = 0

    def __post_init__(self) -> None:
        GridSettings.__post_init__(self)
        EMSettings.__post_init__(self)
        check_ranges(self, filters=(1, 256), candidates=(1, 1e4), rank=(1, 1024))
        check_ranges(self, source_spread=(0, 0.1), source_breath=(0, 1), seed=(0, 2**63 - 1))
        check_ranges(self, dictionary_iterations=(0, 1e5), wiener_exponent=(0.1, 10))
        check_ranges(self, voicing_threshold=(0, 1), held_threshold=(0, 1), sharpening=(0, 1))
        check_ranges(self, leap_cost=(0, 1e3), piece_s=(5, math.inf))
        check_choices(self, mask_from=("fusion", "wiener", "prior", "nothing"), quality=QUALITIES)
        if self.learn_pitch_prior and self.candidates is not None:
            raise SettingsError(
                f"learn_pitch_prior requires candidates=None, got {self.candidates}."
            )


def _add_help(default: Any, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """Training hyperparameters. Each field is also an option of ``sepmelody train``."""

    steps: int = _add_help(7_000, "optimizer steps for the pitch and mask network")
    batch: int = _add_help(6, "mixtures per step")
    frames: int = _add_help(160, "length of each mixture, in 20 ms frames")
    learning_rate: float | None = _add_help(
        None,
        f"peak learning rate (default: {_NEW_NETWORK_LEARNING_RATE:g}, "
        f"or {_FINE_TUNING_LEARNING_RATE:g} with --start-from)",
    )
    width: int = _add_help(32, "channel width of a new network; the cost is quadratic in it")
    depth: int = _add_help(2, "dual-path (time and frequency) LSTM pairs per U-Net")
    cascade: bool = _add_help(False, "add the large refiners, which need a GPU to train well")
    minutes: float = _add_help(math.inf, "time limit; the weights are written before it expires")
    fusion_steps: int = _add_help(200, "optimizer steps for mask fusion")
    fusion_clips: int = _add_help(100, "8 s training mixtures for mask fusion; 3.1 MB each")
    held_out: float = _add_help(0.03, "fraction of the tracks in the validation set")
    checkpoint_every: int = _add_help(200, "steps between checkpoints; each runs validation")
    bfloat16: bool = _add_help(False, "mixed precision: faster on recent hardware, else slower")
    compile: bool = _add_help(False, "compile the networks, and replay steps from a CUDA graph")
    workers: int = _add_help(1, "data loader processes; results do not depend on their number")
    seed: int = _add_help(0, "seed of the initial weights, the data split and the mixtures")
    allow_worse: bool = _add_help(False, "write fine-tuned weights even if they validate worse")

    def __post_init__(self) -> None:
        check_ranges(self, steps=(0, 1e9), batch=(1, 4096), frames=(32, 3000), width=(8, 512))
        check_ranges(self, fusion_steps=(0, 1e9), fusion_clips=(1, 1e5), learning_rate=(0, 1))
        check_ranges(self, held_out=(0, 0.9), checkpoint_every=(1, 1e9), workers=(0, 256))
        check_ranges(self, seed=(0, 2**62), depth=(0, 32), minutes=(0, math.inf))
        check_flags(self)

    def get_learning_rate(self, *, is_fine_tuning: bool = False) -> float:
        """Return ``learning_rate``, or its default for a new or a pretrained network."""
        default = _FINE_TUNING_LEARNING_RATE if is_fine_tuning else _NEW_NETWORK_LEARNING_RATE
        return default if self.learning_rate is None else self.learning_rate


@dataclass(frozen=True, kw_only=True)
class ScoreSettings:
    """Score options. A field that is None is estimated from the song."""

    tempo: float | None = None  # beats per minute; the beat of 6/8 is a dotted quarter
    metre: str | None = None  # one of METRES
    key: str | None = None  # before transposition, such as "Eb" or "F# minor"
    finest: int | None = None  # the shortest note value in the score; None omits no note
    transpose: int = 0  # in semitones; applies to the score and the MIDI file
    title: str | None = None
    artist: str | None = None
    first_downbeat: float | None = None  # in seconds from the start of the recording
    clef: str | None = None  # one of CLEFS; tenor is the treble clef an octave lower
    chord_symbols: bool = True

    def __post_init__(self) -> None:
        check_ranges(self, tempo=(30, 300), transpose=(-24, 24))
        check_ranges(self, first_downbeat=(0, 3600 * MAX_HOURS))
        check_choices(self, clef=CLEFS, finest=NOTE_VALUES, metre=METRES)
        check_flags(self)
        if self.key is not None and not KEY_NAME.fullmatch(self.key):
            raise SettingsError(
                f"key is {self.key!r}. Use a name such as C, Bb, F#m or 'Eb minor'."
            )


@dataclass(frozen=True, kw_only=True)
class BackingSettings:
    """The transformations that turn the accompaniment into a backing track."""

    transpose: int = 0  # the score's transposition, in semitones
    speed: float = 1.0
    guide: bool = False  # mix in the attenuated vocals

    def __post_init__(self) -> None:
        check_ranges(self, speed=(0.5, 1.5))
        check_flags(self)

    @property
    def semitones(self) -> int:
        """The pitch shift. Shifts beyond a fifth are folded by octaves to limit artifacts."""
        return self.transpose if abs(self.transpose) <= 7 else (self.transpose + 6) % 12 - 6
