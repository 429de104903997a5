"""A report's conclusions, significance marks and paired differences."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sepmelody.reports.comparison import compare
from sepmelody.reports.conclusions import build_conclusions
from sepmelody.reports.report import report
from sepmelody.reports.summary import count_required_tracks
from sepmelody.reports.tables import build_score_table


def get_marks(comparison):
    return [cell.marks for cell in build_score_table(comparison).columns[1].cells]


def test_conclusion_names_best_setting_margins_and_test_above_table(make_rows, tmp_path):
    base = np.arange(8.0)
    rows = make_rows({"a": base, "b": base + 3, "c": base + 4 * (base >= 6)})
    assert build_conclusions(compare(rows)) == [
        "On d, b has the best SDR: 6.50 dB. Its margin is 3.00 dB over the baseline, a (better on "
        "8 of 8 tracks), and 2.00 dB over the runner-up, c (better on 6 of 8 tracks). It is "
        "significantly better than the baseline in a paired test (p = 0.016)."  # 2 * 2 / 2**8
    ]
    paths = [tmp_path / f"a.{suffix}" for suffix in ("md", "tex", "html")]
    for text in (report(rows, exports=paths), *(path.read_text() for path in paths)):
        assert text.index("On d, b has the best SDR") < text.index("Setting")


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([-1] * 6, "a (the baseline) has the best"),
        ([-1] * 6, "The runner-up is significantly worse than the baseline"),
        ([1, -1, 2, -2, 3, 3], "It does not differ significantly from the baseline"),
        ([0] * 6, "ties for the best"),
        ([1] * 6, "1.00 dB over the baseline and runner-up, a"),
    ],
)
def test_conclusion_states_each_outcome(make_rows, gains, expected):
    assert expected in build_conclusions(compare(make_rows({"a": [0] * 6, "b": gains})))[0]


def test_conclusion_needs_two_settings_and_discloses_training_overlap(make_rows):
    assert build_conclusions(compare(make_rows({"a": [1]}))) == []
    rows = pd.concat([make_rows({"a": [1]}), make_rows({"b": [2]}, heard_in_training=True)])
    assert "b was trained on some of these tracks" in build_conclusions(compare(rows))[0]


@pytest.mark.parametrize(
    ("column", "marks", "best"),
    [("vocals_sdr_v4", ["", "▲", "▼"], "higher"), ("cost_wall_s", ["", "▼", "▲"], "lower")],
)
def test_marks_and_best_setting_follow_metric_direction(make_rows, column, marks, best):
    comparison = compare(make_rows({"a": [2] * 7, "higher": [3] * 7, "lower": [1] * 7}, column))
    assert get_marks(comparison) == marks
    assert f"{best} has the best" in build_conclusions(comparison)[0]


def test_direction_follows_signed_ranks_when_medians_disagree(make_rows):
    base = np.arange(21.0)
    scores = base - 0.1 + 0.15 * (base == 10)  # better on the median track only
    comparison = compare(make_rows({"a": base, "b": scores}, "vocals_sdr_v4"))
    assert get_marks(comparison) == ["", "▼"]
    conclusion = build_conclusions(comparison)[0]
    assert "b has the best" in conclusion and "It is significantly worse" in conclusion


def test_holm_correction_is_within_each_metric_and_dataset(sweep_rows):
    summary = compare(sweep_rows).summary.dropna(subset="p")
    assert len(summary) == 12
    for _, family in summary.groupby(["dataset", "measure"]):
        assert family["p_holm"].min() == min(2 * family["p"].min(), 1)


@pytest.mark.parametrize("test_count", [1, 2, 3, 4, 14, 50])
def test_required_track_count_matches_scipy(test_count):
    count = count_required_tracks(test_count)
    too_few, enough = (stats.wilcoxon(np.arange(1, n + 1)).pvalue for n in (count - 1, count))
    assert enough * test_count < 0.05 <= too_few * test_count


@pytest.mark.parametrize("track_count", [7, 9, 10])
def test_report_states_track_count_that_a_test_needs(make_rows, track_count):
    comparison = compare(make_rows({f"s{gain}": [gain] * track_count for gain in range(15)}))
    table, is_too_few = build_score_table(comparison), track_count < 10
    assert ("14 tests: that takes at least 10 tracks" in table.conclusions[0]) == is_too_few
    assert ("significant with fewer than 10 tracks" in " ".join(table.caption)) == is_too_few
    assert get_marks(comparison)[-1] == ("" if is_too_few else "▲")


def test_difference_is_median_of_paired_differences(make_rows):
    first, second = np.array([1, 2, 3, 4, 5]), np.array([1, 2, 2.78, 4, 5])
    row = compare(make_rows({"a": first, "b": second}, "vocals_sdr_v4")).summary.iloc[1]
    assert row["value"] - np.median(first) == pytest.approx(-0.22)
    assert row["difference"] == 0 == row["difference_high"]
