"""Melody and segmentation metrics, in [0, 1]. The reference is the first argument."""

import warnings
from collections.abc import Sequence

import numpy as np
lazy from mir_eval.melody import evaluate

from sepmelody.melody.segments import segments_to_frames
from sepmelody.types import Array, Melody, Segment

FRAME_STEP_S = 0.01
_MAX_GAP_STEPS = 2.5  # a longer gap between rows is unvoiced
_VOICED_FRAME_METRICS = ("voicing_recall", "raw_pitch_accuracy", "raw_chroma_accuracy")


def score_melody(reference: Melody, estimate: Melody) -> dict[str, float]:
    """Return mir_eval's five metrics. One with no frames in its denominator is NaN."""
    times, reference_f0 = _fill_gaps(reference)
    with warnings.catch_warnings(action="ignore"):  # melodies without voiced frames: see below
        results = evaluate(times, reference_f0, *_fill_gaps(estimate, reference.times[-1]))
    scores = {name.lower().replace(" ", "_"): float(value) for name, value in results.items()}
    if not reference.voiced.any():
        scores |= dict.fromkeys(_VOICED_FRAME_METRICS, np.nan)
    if (reference_f0 > 0).all():
        scores["voicing_false_alarm"] = np.nan
    return scores


def _fill_gaps(melody: Melody, end_s: float = 0.0) -> tuple[Array, Array]:
    """Insert unvoiced rows into gaps, across which mir_eval would interpolate the pitch."""
    times, f0 = melody.times, melody.signed_f0_hz
    step = float(np.median(np.diff(times))) if len(times) > 1 else FRAME_STEP_S
    edges = np.concatenate([[-step], times, [end_s + step]])
    gaps = np.flatnonzero(np.diff(edges) > _MAX_GAP_STEPS * step)
    inserted = [np.arange(edges[gap] + step, edges[gap + 1] - step / 2, step) for gap in gaps]
    times = np.concatenate([times, *inserted])
    order = np.argsort(times)
    return times[order], np.pad(f0, (0, len(times) - len(f0)))[order]


def compute_segmentation_f(
    reference: Sequence[Segment], estimate: Sequence[Segment], duration_s: float
) -> float:
    """Return the F-measure of the vocal frames on a 10 ms grid, or NaN if there are none."""
    times = np.arange(FRAME_STEP_S / 2, duration_s, FRAME_STEP_S)
    expected, actual = segments_to_frames(reference, times), segments_to_frames(estimate, times)
    total = expected.sum() + actual.sum()
    return float(2 * (expected & actual).sum() / total) if total else np.nan
