"""Each metric's name, direction and aggregation over tracks, for both the tuner and the report."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from sepmelody.types import Array

SOURCES = ("vocals", "accompaniment")
NOTE_STATISTICS = ("precision", "recall", "f")
_TASKS = "stems voices instrumental melody notes score segmentation search cost".split()
METRIC_PREFIXES = tuple(f"{task}_" for task in (*SOURCES, *_TASKS))
_LOWER_IS_BETTER = ("cost_", "instrumental_", "melody_voicing_false_alarm", "notes_foreign")
# GNSDR, GSIR and GSAR are the duration-weighted means of these columns.
_GLOBAL_RATIOS = ("nsdr_mir_eval", "sir_mir_eval", "sar_mir_eval")
_MELODY_HEADINGS = {
    "melody_raw_pitch_accuracy": "RPA",
    "melody_raw_chroma_accuracy": "RCA",
    "melody_overall_accuracy": "OA",
    "melody_voicing_recall": "VR",
    "melody_voicing_false_alarm": "VFA",
}
_SCORE_HEADINGS = {
    "score_beat_f": "Beat F",
    "score_downbeat_f": "Downbeat F",
    "score_tempo_accuracy": "Tempo within 4%",
    "score_key_weighted": "Key score",
}
_HEADINGS = {
    **_MELODY_HEADINGS,
    **_SCORE_HEADINGS,
    "score_word_accuracy": "Words within 0.3 s",
    "notes_foreign_share": "Foreign notes",
    "notes_repeats_pairs": "Pairs of equal lines",
    "notes_repeats_pitches": "Same pitches",
    "notes_repeats_whole": "Same pitches and rhythm",
    "segmentation_frame_f": "Segmentation F",
    "vocals_sdr_above_8khz": "SDR above 8 kHz (dB)",
    "instrumental_voice_energy": "False voice energy",
    "instrumental_voiced_frames": "False voiced frames",
    "search_mrr": "MRR",
    "search_moa": "MoA",
    "cost_wall_s": "Time (s)",
    "cost_cpu_s_per_s": "CPU (s/s)",
    "cost_peak_rss_mib": "Memory (MiB)",
    "cost_peak_gpu_mib": "GPU memory (MiB)",
}
_STEM_METRIC = re.compile(r"stems_(\w+?)_(si_sdr|sdr_plain|(?:sdr|isr|sir|sar)_v4(?:_strict)?)")
_STEM_RATIO_HEADINGS = {"sdr_v4": "cSDR", "sdr_plain": "uSDR", "si_sdr": "SI-SDR"}
_STEM_ORDER = ("vocals", "drums", "bass", "other")  # of published MUSDB18 tables
_NOTE_CRITERIA = {"onset50ms": "Onset", "offset": "Offset", "class150ms": "Pitch-class"}


class Headline(NamedTuple):
    """The metrics that a report shows by default, and the one of them that a tuner optimizes."""

    names: list[str]
    objective_index: int = 0


# One row per task, in order of precedence. A row lists alternatives, the preferred one first.
HEADLINES = (
    [Headline(["search_mrr", "search_top_1", "search_top_10"])],
    [Headline([f"notes_{x}_{y}" for x in NOTE_STATISTICS], 2) for y in ("onset50ms", "class150ms")],
    [Headline(list(_SCORE_HEADINGS))],
    [Headline(["score_word_accuracy"])],
    [Headline([f"vocals_{x}_{y}" for x in ("sdr", "sir", "sar")]) for y in ("v4", "mir_eval")],
    [Headline(["instrumental_voice_energy", "instrumental_voiced_frames"])],
    [Headline(list(_MELODY_HEADINGS), 2)],
    [Headline(["segmentation_frame_f"])],
)


@dataclass(frozen=True)
class Metric:
    """A metric, identified by the name that ``measure=`` and ``--measures`` take."""

    name: str

    @property
    def column(self) -> str:
        """The column of per-track scores that it aggregates."""
        return re.sub(f"_g(?={'|'.join(_GLOBAL_RATIOS)})", "_", self.name)

    @property
    def aggregation(self) -> Literal["mean", "median", "length-weighted mean"]:
        """The statistic over tracks that the literature reports."""
        if self.column != self.name:
            return "length-weighted mean"
        return "median" if "_v4" in self.name else "mean"

    @property
    def sign(self) -> int:
        """1 if higher is better, -1 if lower is better."""
        return -1 if self.name.startswith(_LOWER_IS_BETTER) else 1

    @property
    def heading(self) -> str:
        """The display name, with the unit."""
        if self.name in _HEADINGS:
            return _HEADINGS[self.name]
        if match := _STEM_METRIC.fullmatch(self.name):
            stem, ratio = match.groups()
            ratio = _STEM_RATIO_HEADINGS.get(ratio, ratio[:3].upper() + ratio[3:])
            return f"{stem.capitalize()} {ratio} (dB)".replace("_", " ")
        task, *words = self.name.removesuffix("_mir_eval").split("_")
        if task in SOURCES:
            ratio = "SI-SDR" if words == ["si", "sdr"] else " ".join([words[0].upper(), *words[1:]])
            return f"{'Accomp. ' * (task != 'vocals')}{ratio} (dB)"
        if task == "notes" and words[-1] in _NOTE_CRITERIA:
            return f"{_NOTE_CRITERIA[words[-1]]} {words[0][0].upper()}"
        return " ".join(words).capitalize()

    @property
    def description(self) -> str | None:
        """The caption text that makes the value comparable with published ones."""
        task, _, suffix = self.name.partition("_")
        if task == "stems":
            method = "BSS Eval v4 of all stems jointly" if "_v4" in suffix else "whole tracks"
            return f"{method}, {self.aggregation} over tracks"
        if task not in SOURCES:
            return suffix.replace("_", " ") if self.name in _MELODY_HEADINGS else None
        method = "BSS Eval v3, " if "mir_eval" in suffix else "BSS Eval v4, " * ("_v4" in suffix)
        return f"{task}, {method}{self.aggregation} over tracks"

    def aggregate_scores(self, scores: Array, durations_s: Array) -> Array:
        """Reduce ``scores`` (..., tracks) over tracks. ``durations_s`` has the same shape."""
        if self.aggregation == "median":
            return np.median(scores, -1)
        return np.average(scores, -1, None if self.aggregation == "mean" else durations_s)

    def format_value(self, value: float, sign_option: str = "") -> str:
        is_decibels = self.name.startswith((*SOURCES, "stems_"))
        decimals = 0 if self.name.endswith("_mib") else 2 if is_decibels else 3
        return f"{value:{sign_option}z.{decimals}f}"


def list_metrics(columns: Collection[str]) -> dict[str, Metric]:
    """Return the metrics that can be computed from ``columns``, by name, in report order."""
    names = []
    for prefix in METRIC_PREFIXES:
        names += [f"{prefix}g{ratio}" for ratio in _GLOBAL_RATIOS if prefix + ratio in columns]
        names += [column for column in columns if column.startswith(prefix)]
    return {name: Metric(name) for name in names}


def list_headlines(columns: Collection[str]) -> list[list[Headline]]:
    """Return ``HEADLINES``, with each stem's cSDR as the preferred alternative for separation."""
    if "stems_vocals_sdr_v4" not in columns:
        return list(HEADLINES)
    stems = [m[1] for m in map(_STEM_METRIC.fullmatch, columns) if m and m[2] == "sdr_v4"]
    ordered = dict.fromkeys([*(stem for stem in _STEM_ORDER if stem in stems), *stems])
    headline = Headline([f"stems_{stem}_sdr_v4" for stem in ordered])
    return [[headline] * ("vocals_sdr_v4" in task[0].names) + task for task in HEADLINES]


def find_default_objective(columns: Collection[str]) -> Metric | None:
    """Return the objective of the first headline that ``columns`` include."""
    objectives = (names[index] for task in HEADLINES for names, index in task)
    return next((Metric(name) for name in objectives if name in columns), None)
