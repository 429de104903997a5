"""The contents and captions of a report's tables, independent of the output format."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from sepmelody.metrics.registry import Metric
from sepmelody.reports.comparison import STATUSES, Comparison
from sepmelody.reports.conclusions import build_conclusions
from sepmelody.reports.labels import VERSION_TAG, format_count, rename_label, shorten_paths
from sepmelody.reports.summary import (
    DIFFERENCE_COLUMNS,
    SIGNIFICANCE_LEVEL,
    count_required_tracks,
    pivot_scores,
    select_finished,
)

BETTER_MARK, WORSE_MARK, TRAINING_MARK = "▲", "▼", "†"
_STATUS_CAUSES = {"missing": "No result yet.", "stale": "Scored with older code or audio."}
_MAX_LISTED_NAMES = 3


class Cell(NamedTuple):
    """A table entry. ``marks`` are footnote symbols, and ``spread`` is a standard deviation."""

    text: str
    marks: str = ""
    bold: bool = False
    spread: str = ""

    @property
    def spread_suffix(self) -> str:
        return f" ± {self.spread}" if self.spread else ""


class Column(NamedTuple):
    """A heading and its cells. Adjacent columns with one ``group`` share a spanning heading."""

    heading: str
    cells: Sequence[Cell]
    group: str = ""
    numeric: bool = True


class Table(NamedTuple):
    """Columns of equal length, with the row labels first, and the sentences of a caption."""

    columns: Sequence[Column]
    caption: Sequence[str]
    conclusions: Sequence[str] = ()  # paragraphs that precede the table


def build_score_table(comparison: Comparison) -> Table:
    """Return one row per setting, with the datasets side by side."""
    columns = [_build_text_column("Setting", comparison.settings.values())]
    for dataset, summary in comparison.summary.groupby("dataset", sort=False):
        has_one_count = summary["tracks"].nunique() == 1
        for name, scores in summary.groupby("measure", sort=False):
            count = f" (n={scores['tracks'].iloc[0]})"
            cells_by_label = dict(_build_score_cells(scores, comparison.metrics[name]))
            cells = [cells_by_label.get(label, Cell("n/a")) for label in comparison.settings]
            heading = comparison.headings[name] + count * (not has_one_count)
            group = comparison.datasets[dataset] + count * has_one_count
            columns.append(Column(heading, cells, group))
    sections = (
        _describe_notation,
        _describe_tests,
        _describe_training_overlap,
        _describe_omissions,
    )
    caption = [sentence for describe in sections for sentence in describe(comparison)]
    return Table(columns, caption, build_conclusions(comparison))


def format_marks(p_value: float, direction: float, seen_count: int) -> str:
    test_mark = BETTER_MARK if direction > 0 else WORSE_MARK
    return test_mark * (p_value < SIGNIFICANCE_LEVEL) + TRAINING_MARK * (seen_count > 0)


def _build_score_cells(scores: pd.DataFrame, metric: Metric) -> Iterator[tuple[str, Cell]]:
    best = metric.format_value(metric.sign * (metric.sign * scores["value"]).max())
    for row in scores.itertuples():
        value = metric.format_value(row.value)
        marks = format_marks(row.p_holm, row.direction, row.heard)
        spread = metric.format_value(row.spread) if row.seeds > 1 else ""
        yield row.setting, Cell(value, marks, value == best and len(scores) > 1, spread)


def build_interval_table(comparison: Comparison) -> Table:
    """Return one row per score, with its interval and its difference from the baseline."""
    summary = comparison.summary

    def build_cells(*columns: str, sign_option: str = "") -> Iterator[Cell]:
        for name, *numbers in summary[["measure", *columns]].itertuples(index=False):
            value, low, high = (Metric(name).format_value(x, sign_option) for x in numbers)
            interval = f" [{low}, {high}]" * pd.notna(numbers[1])
            yield Cell("" if pd.isna(numbers[0]) else value + interval)

    columns = [
        _build_text_column("Dataset", summary["dataset"].map(comparison.datasets)),
        _build_text_column("Measure", summary["measure"].map(comparison.headings)),
        _build_text_column("Setting", summary["setting"].map(comparison.settings)),
        Column("Score", list(build_cells("value", "low", "high"))),
    ]
    caption = ["Brackets hold 95% bootstrap intervals over tracks."]
    if summary["p"].count():
        differences = build_cells(*DIFFERENCE_COLUMNS, sign_option="+")
        p_values = [Cell("" if pd.isna(p) else f"{p:#.2g}") for p in summary["p_holm"]]
        columns += [Column("Difference", list(differences)), Column("p (Holm)", p_values)]
        caption.append(
            f"Differences from {comparison.settings[comparison.baseline]} are taken per track, "
            "and then aggregated like the scores."
        )
    return Table(columns, caption)


def build_status_table(comparison: Comparison) -> Table | None:
    """Count the tracks of each unfinished setting by status."""
    counts = comparison.counts[comparison.counts[list(STATUSES[1:])].any(axis=1)]
    columns = [
        _build_text_column("Setting", counts["setting"].map(comparison.settings)),
        _build_text_column("Dataset", counts["dataset"].map(comparison.datasets)),
        *(Column(name.capitalize(), [Cell(str(n)) for n in counts[name]]) for name in STATUSES),
    ]
    return Table(columns, ["Tracks of the settings that are unfinished."]) if len(counts) else None


def build_omission_table(comparison: Comparison) -> Table | None:
    """List the tracks that a score omits, with one row per cause."""
    records = [
        (name, track, shorten_paths(cause))
        for dataset, name in comparison.datasets.items()
        for track, cause in _find_omissions(comparison, dataset)
    ]
    if not records:
        return None
    headings = ("Dataset", "Track", "Cause")
    columns = list(map(_build_text_column, headings, zip(*records, strict=True), strict=True))
    caption = "A track that lacks one setting's score is omitted for all settings of that column."
    return Table(columns[len(comparison.datasets) == 1 :], [caption])


def _find_omissions(comparison: Comparison, dataset: str) -> Iterator[tuple[str, str]]:
    """Yield tracks with the causes of their omission. Tracks with one cause share a row."""
    rows = comparison.rows[comparison.rows["dataset"] == dataset]
    causes = "Failed: " + rows["error"].astype("string").fillna("")
    causes = causes.where(rows["status"] == "failed", rows["status"].map(_STATUS_CAUSES))
    for name, metric in comparison.metrics.items():
        if metric.column in rows:  # a setting without any score of this metric omits no track
            is_scored = rows[metric.column].notna()
            is_unscored = ~is_scored & is_scored.groupby(rows["setting"]).transform("any")
            notes = rows["notes"].astype("string").fillna("")
            cause = f"No {comparison.headings[name].removesuffix(' (dB)')}. " + notes
            causes = causes.where(causes.notna() | ~is_unscored, cause)
    tracks_by_cause: dict[str, list[str]] = {}
    for (track, cause), group in rows.groupby(["track", causes], sort=False):
        names = group["setting"].map(comparison.settings).unique()
        is_shared = len(names) == rows["setting"].nunique() > 1
        text = f"{cause.strip()} ({'all settings' if is_shared else _format_names(names)})"
        tracks_by_cause.setdefault(text, []).append(track)
    selection = comparison.selections.get(dataset, {})
    if excluded := sorted(set(selection.get("excluded", ())) - set(rows["track"])):
        tracks_by_cause["The track or its singer is in the weights' training data."] = excluded
    yield from (("; ".join(tracks), cause) for cause, tracks in tracks_by_cause.items())
    if (other_count := selection.get("size", 0) - rows["track"].nunique() - len(excluded)) > 0:
        yield format_count(other_count, "other track"), "Not selected by tracks= or limit=."


def _build_text_column(heading: str, values: Iterable[Any]) -> Column:
    return Column(heading, [Cell(str(value)) for value in values], numeric=False)


def _describe_notation(comparison: Comparison) -> Iterator[str]:
    if comparison.method:
        yield f"Settings of {shorten_paths(rename_label(comparison.method, comparison.rename))}."
    headings_by_description: dict[str, list[str]] = {}
    for name, metric in comparison.metrics.items():
        if metric.description:
            heading = comparison.headings[name].removesuffix(" (dB)")
            headings_by_description.setdefault(metric.description, []).append(heading)
    for description, headings in headings_by_description.items():
        yield f"{', '.join(headings)}: {description}."
    if seed_counts := sorted(set(comparison.summary["seeds"]) - {1}):
        yield f"±: standard deviation over {' or '.join(map(str, seed_counts))} seeds."
    if any(VERSION_TAG in name for name in comparison.settings.values()):
        yield "A version marks results from other source code or libraries than the latest run's."


def _describe_tests(comparison: Comparison) -> Iterator[str]:
    tested = comparison.summary.dropna(subset="p")
    if tested.empty:
        return
    yield (
        f"{BETTER_MARK} better and {WORSE_MARK} worse than "
        f"{comparison.settings[comparison.baseline]} (Wilcoxon signed-rank test, "
        f"p < {SIGNIFICANCE_LEVEL} after Holm's correction within each column)."
    )
    for dataset, summary in tested.groupby("dataset", sort=False):
        families = summary.groupby("measure", sort=False)["tracks"].agg(["first", "size"])
        required_counts = families["size"].map(count_required_tracks)
        required_counts = required_counts[required_counts > families["first"]]
        if len(required_counts):
            headings = _format_names(required_counts.index.map(comparison.headings))
            scope = f" of {headings}" * (len(required_counts) < len(families))
            yield (
                f"No test{scope} on {comparison.datasets[dataset]} can be significant with fewer "
                f"than {required_counts.max()} tracks."
            )


def _describe_training_overlap(comparison: Comparison) -> Iterator[str]:
    for dataset, summary in comparison.summary.query("heard > 0").groupby("dataset", sort=False):
        rows = select_finished(comparison.rows, dataset)
        metrics = map(Metric, summary["measure"].unique())
        scored = {track for metric in metrics for track in pivot_scores(rows, metric).index}
        seen = rows["track"][rows["heard_in_training"] & rows["track"].isin(scored)].unique()
        yield (
            f"{TRAINING_MARK}: trained on {format_count(len(seen), 'track')} of "
            f"{comparison.datasets[dataset]}, or on the singer ({_format_names(seen)})."
        )


def _describe_omissions(comparison: Comparison) -> Iterator[str]:
    rows = comparison.rows
    for dataset, name in comparison.datasets.items():
        track_count = rows["track"][rows["dataset"] == dataset].nunique()
        summary = comparison.summary[comparison.summary["dataset"] == dataset]
        if summary.empty:
            yield f"No track of {name} has these scores from every setting."
        elif (min_count := summary["tracks"].min()) < track_count:
            yield f"Only {min_count} of the {track_count} tracks of {name} have all these scores."
        if summary["setting"].nunique() > 1 and comparison.baseline not in set(summary["setting"]):
            yield f"The baseline has no scores on {name}, so nothing is tested there."
    stale = rows["setting"][rows["status"] == "stale"].map(comparison.settings).unique()
    if len(stale):
        yield f"Results from older code or audio are omitted: run {_format_names(stale)} again."


def _format_names(names: Sequence[str]) -> str:
    excess = len(names) - _MAX_LISTED_NAMES
    return "; ".join(names[:_MAX_LISTED_NAMES]) + f" and {excess} more" * (excess > 0)
