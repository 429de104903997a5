"""The settings, metrics and display names that a report's tables and figure share."""

import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PureWindowsPath

import pandas as pd

from sepmelody.errors import SettingsError
from sepmelody.metrics.registry import Metric, list_headlines
from sepmelody.reports import summary
from sepmelody.reports.labels import (
    find_common_method,
    find_swept_values,
    rename_label,
    shorten_paths,
    split_label,
)

log = logging.getLogger(__name__)
STATUSES = ("done", "failed", "missing", "stale")
_GENERIC_DATASET_NAMES = ("folder", "reference")  # displayed as the name of the dataset's root
_FALLBACK_METRIC_COUNT = 3  # shown for a dataset that has no headline metric


class Comparison:
    """The result of :func:`compare`.

    ``summary`` is the table of :func:`summarise`, plus ``p_holm``. ``settings``, ``datasets`` and
    ``headings`` map labels and metric names to display names, in report order. ``method`` is the
    method of which all settings are variants, if any. ``counts`` has the tracks per status.
    ``selections`` has each dataset's size and ``excluded`` tracks, if the sweep recorded them.
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        baseline: str | None,
        patterns: Sequence[str],
        rename: Mapping[str, str],
    ) -> None:
        self.selections = rows.attrs.get("selections", {})
        self.rows = rows = summary.normalize_rows(rows)
        self.rename = dict(rename)
        labels = list(rows["setting"].unique())
        self.method = find_common_method(labels)
        datasets = list(find_swept_values(rows, "dataset"))
        root_names = _find_root_names(rows)
        self._dataset_rename = {k: rename.get(v, v) for k, v in root_names.items()} | self.rename
        self._directory_count = _count_distinguishing_directories({*labels, *datasets})
        self.settings = {label: self.format_setting(label) for label in labels}
        self.datasets = {label: self.format_dataset(label) for label in datasets}
        self.baseline = summary.choose_baseline(rows, baseline, self.settings)
        names = _match_metrics(rows, patterns)
        select = partial(_select_named, names) if patterns else _select_headlines
        self.summary = summary.summarise(rows, self.baseline, select)
        families = self.summary.groupby(["dataset", "measure"])["p"]
        self.summary["p_holm"] = families.transform(
            lambda p_values: summary.apply_holm_correction(p_values.to_numpy(float))
        )
        self.metrics = {name: Metric(name) for name in self.summary["measure"].unique()}
        self.headings = self._build_headings()
        flags = rows[["dataset", "setting"]].assign(**{s: rows["status"] == s for s in STATUSES})
        self.counts = flags.groupby(["dataset", "setting"], sort=False).sum().reset_index()
        self._validate_renames()

    @property
    def primary_scores(self) -> pd.DataFrame:
        """The rows of ``summary`` with each dataset's first metric."""
        first_metrics = self.summary.groupby("dataset")["measure"].transform("first")
        return self.summary[self.summary["measure"] == first_metrics]

    def format_setting(self, label: str) -> str:
        return shorten_paths(rename_label(label, self.rename, self.method), self._directory_count)

    def format_dataset(self, label: str) -> str:
        return shorten_paths(rename_label(label, self._dataset_rename), self._directory_count)

    def _build_headings(self) -> dict[str, str]:
        """Omit "v4" from the headings unless two would then be equal."""
        full = {name: metric.heading for name, metric in self.metrics.items()}
        short = {name: heading.replace(" v4 (", " (") for name, heading in full.items()}
        headings = short if len(set(short.values())) == len(short) else full
        rename = self.rename
        return {name: rename.get(name, rename.get(text, text)) for name, text in headings.items()}

    def _validate_renames(self) -> None:
        labels = [*self.settings, *self.datasets]
        parts = [part for label in labels for part in split_label(label)]
        keys = [part.partition("=")[0] for part in parts]
        known = {*labels, *parts, *keys, *summary.find_metrics(self.rows)}
        known |= {rename_label(label, {}, self.method) for label in self.settings}
        known.update(_find_root_names(self.rows).values())
        for old, new in self.rename.items():
            if old not in known and new not in self.headings.values():
                raise SettingsError(f"Cannot rename {old!r}. The labels are: {'; '.join(labels)}.")
        for names in (pd.Index(self.settings.values()), pd.Index(self.datasets.values())):
            if names.has_duplicates:
                raise SettingsError(f"Two labels are renamed to {names[names.duplicated()][0]!r}.")


def compare(
    rows: pd.DataFrame,
    *,
    baseline: str | None = None,
    measures: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
) -> Comparison:
    """Compare the settings in :func:`load_results`' table.

    ``measures`` are glob patterns of metric names; the default is each dataset's headline metrics.
    ``rename`` maps a label, a part of one, a key or a metric to a display name. The paired
    tests of one metric on one dataset form a family for Holm's correction.
    """
    patterns = [measures] if isinstance(measures, str) else measures
    return Comparison(rows, baseline, patterns, rename or {})


def _find_root_names(rows: pd.DataFrame) -> dict[str, str]:
    """Map each generic dataset name to the name of its root, unless another dataset has that."""
    if "dataset.root" not in rows:
        return {}
    roots = {
        split_label(label)[0]: root for label, root in rows[["dataset", "dataset.root"]].values
    }
    # PureWindowsPath splits at both separators, so the results may come from any platform.
    names = {k: PureWindowsPath(v).name for k, v in roots.items() if isinstance(v, str)}
    return {k: v for k, v in names.items() if k in _GENERIC_DATASET_NAMES and v and v not in roots}


def _count_distinguishing_directories(labels: set[str]) -> int:
    """Return how many directories of each absolute path keep ``labels`` distinct."""
    limit = max(map(len, labels))
    distinct = (
        n for n in range(limit) if len({shorten_paths(x, n) for x in labels}) == len(labels)
    )
    return next(distinct, limit)


def _match_metrics(rows: pd.DataFrame, patterns: Sequence[str]) -> list[str]:
    names = list(summary.find_metrics(rows))
    matches = {p: [name for name in names if fnmatchcase(name, p.lower())] for p in patterns}
    if names and (unmatched := " ".join(pattern for pattern in patterns if not matches[pattern])):
        if not any(matches.values()):
            raise SettingsError(f"No metric matches {unmatched}. There are: {', '.join(names)}.")
        log.warning("No metric matches %s.", unmatched)
    return list(dict.fromkeys(name for pattern in patterns for name in matches[pattern]))


def _select_named(names: Sequence[str], rows: pd.DataFrame) -> list[Metric]:
    return list(filter(None, map(summary.find_metrics(rows).get, names)))


def _select_headlines(rows: pd.DataFrame) -> list[Metric]:
    """Add each task's headline metrics, in order of precedence, until every setting has a score."""
    metrics = summary.find_metrics(rows)
    unscored = set(rows["setting"])
    selected = []
    for headlines in list_headlines(metrics):
        options = [[name for name in headline.names if name in metrics] for headline in headlines]
        coverage = [set(rows["setting"][rows[names].notna().any(axis=1)]) for names in options]
        names, settings = max(zip(options, coverage, strict=True), key=lambda pair: len(pair[1]))
        if unscored & settings:
            selected += [metrics[name] for name in names]
            unscored -= settings
    return selected or list(metrics.values())[:_FALLBACK_METRIC_COUNT]
