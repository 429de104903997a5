"""Aggregates of per-track scores, with bootstrap intervals and paired tests."""

from collections.abc import Callable, Iterable, Iterator
from math import floor, log2

import numpy as np
import pandas as pd
lazy from scipy.stats import rankdata, wilcoxon

from sepmelody.errors import SettingsError
from sepmelody.metrics.registry import Metric, list_metrics
from sepmelody.reports.labels import find_setting, find_swept_values
from sepmelody.types import Array

SIGNIFICANCE_LEVEL = 0.05
_RESAMPLE_COUNT = 2000
_MAX_EXACT_TEST_SIZE = 50
_DIFFERENCE_DECIMALS = 9  # a smaller difference is rounding error, and counts as a tie
_OPTIONAL_COLUMNS = "variant seed heard_in_training duration_s error notes stems reference".split()
DIFFERENCE_COLUMNS = ("difference", "difference_low", "difference_high")
_SUMMARY_COLUMNS = (
    "dataset setting measure aggregate tracks value low high "
    "baseline difference difference_low difference_high p seeds spread heard direction"
).split()


def summarise(
    rows: pd.DataFrame,
    baseline: str | None = None,
    select_metrics: Callable[[pd.DataFrame], Iterable[Metric]] | None = None,
) -> pd.DataFrame:
    """Return one row per dataset, setting and metric (``measure``) of :func:`load_results`' table.

    A metric is aggregated over the ``tracks`` that all its settings and seeds have scored.
    ``value`` is the mean over ``seeds``, and ``spread`` their standard deviation. ``low`` and
    ``high`` bound a 95% bootstrap interval over tracks. ``difference`` aggregates the per-track
    differences from ``baseline``, and ``p`` is their uncorrected p value. ``direction`` is 1 if
    their signed ranks favor the setting, and -1 if they favor the baseline. ``heard`` counts the
    tracks seen in training.
    ``select_metrics`` receives one dataset's finished rows; by default, all metrics are included.
    """
    rows = normalize_rows(rows)
    summary: list[dict[str, object]] = []
    baseline = choose_baseline(rows, baseline, {label: label for label in rows["setting"]})
    for dataset in find_swept_values(rows, "dataset"):
        finished = select_finished(rows, dataset)
        metrics = select_metrics(finished) if select_metrics else find_metrics(finished).values()
        for metric in metrics:
            summary += _summarize_metric(finished, metric, baseline)
    return pd.DataFrame(summary, columns=_SUMMARY_COLUMNS)


def normalize_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort ``rows`` in report order, and give all seeds of a setting one label."""
    if rows.empty:
        raise SettingsError("There are no rows to report.")
    rows = rows.reset_index(drop=True)
    rows.attrs = {}  # pandas would deep-copy them in every operation
    rows = rows.assign(**{name: None for name in _OPTIONAL_COLUMNS if name not in rows})
    rows["setting"] = rows.pop("variant").fillna(rows["setting"])
    rows["seed"] = rows["seed"].astype(float).fillna(0).astype(int)
    rows["heard_in_training"] = rows["heard_in_training"].isin([True])
    # Two runs with one label, such as two tools' directories named "out", must not be averaged.
    duplicate_indices = rows.groupby(["dataset", "setting", "seed", "track"]).cumcount()
    rows["setting"] += [f" ({index + 1})" if index else "" for index in duplicate_indices]
    ranks = [
        pd.Index(list(find_swept_values(rows, column))).get_indexer(rows[column])
        for column in ("dataset", "setting")
    ]
    return rows.iloc[np.lexsort(ranks)].reset_index(drop=True)


def find_metrics(rows: pd.DataFrame) -> dict[str, Metric]:
    return list_metrics(rows.columns[rows.notna().any()])


def select_finished(rows: pd.DataFrame, dataset: str) -> pd.DataFrame:
    return rows[(rows["dataset"] == dataset) & (rows["status"] == "done")]


def choose_baseline(rows: pd.DataFrame, query: str | None, display_names: dict[str, str]) -> str:
    """Resolve ``query``. The default is the first setting with results on the most datasets."""
    if query is not None:
        return find_setting(query, display_names)
    datasets = rows["dataset"].where(rows["status"] == "done")
    return str(datasets.groupby(rows["setting"], sort=False).nunique().idxmax())


def pivot_scores(rows: pd.DataFrame, metric: Metric) -> pd.DataFrame:
    """Return one dataset's scores as tracks by (setting, seed), without incomplete tracks."""
    scored = rows.dropna(subset=metric.column)
    table = scored.pivot(index="track", columns=["setting", "seed"], values=metric.column)
    return table[scored["setting"].unique()].dropna()


def average_seeds(rows: pd.DataFrame, metric: Metric) -> pd.DataFrame:
    """Return one dataset's scores as tracks by settings."""
    return pivot_scores(rows, metric).T.groupby(level="setting", sort=False).mean().T


def apply_holm_correction(p_values: Array) -> Array:
    """Adjust ``p_values`` by Holm's step-down method. NaN stands for no test."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def count_required_tracks(test_count: int) -> int:
    """Return the fewest tracks n with which one of ``test_count`` tests can be significant.

    The smallest p value is 2 / 2^n, and Holm's method multiplies it by ``test_count``.
    """
    return floor(log2(2 * test_count / SIGNIFICANCE_LEVEL)) + 1


def drop_ties(differences: Array) -> Array:
    differences = differences.round(_DIFFERENCE_DECIMALS)
    return differences[differences != 0]


def _summarize_metric(
    rows: pd.DataFrame, metric: Metric, baseline: str
) -> Iterator[dict[str, object]]:
    table = pivot_scores(rows, metric)
    if table.empty:
        return
    rows = rows[rows["track"].isin(table.index)]
    track_count = len(table)
    durations_s = rows.groupby("track")["duration_s"].first()[table.index].to_numpy(float)
    seen_counts = rows["track"].where(rows["heard_in_training"]).groupby(rows["setting"]).nunique()
    resamples = np.random.default_rng(0).integers(track_count, size=(_RESAMPLE_COUNT, track_count))
    indices = np.vstack([np.arange(track_count), resamples])  # row 0 is the original sample
    weights = durations_s[indices]
    scores = {name: table[name].to_numpy(float).T for name in table.columns.unique("setting")}
    aggregates = {  # (seeds, 1 + resamples)
        name: np.array([metric.aggregate_scores(run[indices], weights) for run in runs])
        for name, runs in scores.items()
    }

    def compute_interval(values: Array) -> tuple[float, float, float]:
        low, high = np.percentile(values[1:], [2.5, 97.5]) if track_count > 1 else (np.nan, np.nan)
        return values[0], low, high

    for name, runs in aggregates.items():
        row = {
            "dataset": rows["dataset"].iloc[0],
            "setting": name,
            "measure": metric.name,
            "aggregate": metric.aggregation,
            "tracks": track_count,
            "seeds": len(runs),
            "spread": runs[:, 0].std(ddof=1) if len(runs) > 1 else np.nan,
            "heard": seen_counts[name],
        }
        row["value"], row["low"], row["high"] = compute_interval(runs.mean(0))
        if baseline in scores and name != baseline:
            differences = scores[name].mean(0) - scores[baseline].mean(0)
            difference = compute_interval(metric.aggregate_scores(differences[indices], weights))
            row.update(zip(DIFFERENCE_COLUMNS, difference, strict=True))
            row["baseline"] = baseline
            row["p"], row["direction"] = _test_signed_ranks(drop_ties(metric.sign * differences))
        yield row


def _test_signed_ranks(differences: Array) -> tuple[float, float]:
    """Return Wilcoxon's two-sided p value, and the sign of the sum of signed ranks."""
    # With ties, SciPy's default is a permutation test, which takes a second for a dozen tracks.
    method = "exact" if len(differences) <= _MAX_EXACT_TEST_SIZE else "approx"
    p_value = float(wilcoxon(differences, method=method).pvalue) if len(differences) > 1 else 1.0
    return p_value, float(np.sign(np.sign(differences) @ rankdata(np.abs(differences))))
