"""The sentences above a report's table: the best setting, its margins, and the test's outcome."""

from collections.abc import Iterator

import pandas as pd

from sepmelody.reports.comparison import Comparison
from sepmelody.reports.labels import format_count
from sepmelody.reports.summary import (
    SIGNIFICANCE_LEVEL,
    average_seeds,
    count_required_tracks,
    drop_ties,
    select_finished,
)


def build_conclusions(comparison: Comparison) -> list[str]:
    """Return one paragraph, about its first metric, per dataset with several scored settings."""
    return [
        " ".join(_describe_ranking(comparison, scores))
        for _, scores in comparison.primary_scores.groupby("dataset", sort=False)
        if len(scores) > 1
    ]


def _describe_ranking(comparison: Comparison, scores: pd.DataFrame) -> Iterator[str]:
    dataset, metric_name = scores.iloc[0][["dataset", "measure"]]
    metric, names, baseline = (
        comparison.metrics[metric_name],
        comparison.settings,
        comparison.baseline,
    )
    scores = scores.set_index("setting")
    signed_values = metric.sign * scores["value"]
    best, runner_up = signed_values.sort_values(ascending=False, kind="stable").index[:2]
    track_scores = metric.sign * average_seeds(select_finished(comparison.rows, dataset), metric)
    heading = comparison.headings[metric_name]
    unit = " dB" * heading.endswith(" (dB)")

    def describe_margin(other: str) -> str:
        margin = metric.format_value(signed_values[best] - signed_values[other])
        differences = drop_ties((track_scores[best] - track_scores[other]).to_numpy(float))
        roles = ["baseline"] * (other == baseline) + ["runner-up"] * (other == runner_up)
        return (
            f"{margin}{unit} over the {' and '.join(roles)}, {names[other]} (better on "
            f"{(differences > 0).sum()} of {format_count(len(track_scores), 'track')})"
        )

    value, second_value = (metric.format_value(scores["value"][x]) for x in (best, runner_up))
    yield (
        f"On {comparison.datasets[dataset]}, {names[best]}{' (the baseline)' * (best == baseline)} "
        f"{'ties for' if value == second_value else 'has'} the best "
        f"{heading.removesuffix(' (dB)')}: {value}{unit}."
    )
    others = [x for x in dict.fromkeys([baseline, runner_up]) if x != best and x in scores.index]
    yield f"Its margin is {', and '.join(map(describe_margin, others))}."
    if baseline in scores.index:
        is_baseline = best == baseline
        subject = "The runner-up" if is_baseline else "It"
        yield _describe_test(
            subject, scores.loc[runner_up if is_baseline else best], len(scores) - 1
        )
    if scores["heard"][best]:
        yield f"{names[best]} was trained on some of these tracks, or on their singers."


def _describe_test(subject: str, score: pd.Series, test_count: int) -> str:
    if score["tracks"] < (required_count := count_required_tracks(test_count)):
        return (
            f"No difference can be significant with {format_count(score['tracks'], 'track')} and "
            f"{format_count(test_count, 'test')}: that takes at least {required_count} tracks."
        )
    outcome = "does not differ significantly from"
    if score["p_holm"] < SIGNIFICANCE_LEVEL:
        outcome = f"is significantly {'better' if score['direction'] > 0 else 'worse'} than"
    return f"{subject} {outcome} the baseline in a paired test (p = {score['p_holm']:#.2g})."
