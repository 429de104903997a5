"""A report's statistics, labels and captions."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sepmelody.errors import SettingsError
from sepmelody.reports.comparison import compare
from sepmelody.reports.report import report
from sepmelody.reports.summary import apply_holm_correction, summarise
from sepmelody.reports.tables import build_score_table


def test_settings_are_compared_on_common_tracks_with_duration_weights(make_rows):
    scores = {"a": [1, 3, 90, np.nan], "b": [2, 6, None, 90], "c": [None] * 4}
    rows = make_rows(scores, "vocals_nsdr_mir_eval", [1, 3, 1, 1])
    summary = summarise(rows).set_index(["setting", "measure"])
    assert (summary["tracks"] == 2).all()
    assert summary.loc[("a", "vocals_gnsdr_mir_eval"), "value"] == 2.5
    assert summary.loc[("a", "vocals_nsdr_mir_eval"), "value"] == 2
    assert summary.loc[("b", "vocals_gnsdr_mir_eval"), "difference"] == 2.5
    text = report(rows)
    assert re.search(r"b +d +3 +0 +1 +0\nc +d +0 +0 +4", text)
    assert "Only 2 of the 4 tracks" in text


def test_intervals_match_scipy_and_differences_are_paired(make_rows):
    values = np.random.default_rng(0).normal(5, 3, 80)
    first, second = summarise(make_rows({"a": values, "b": values + 1})).itertuples()
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert (first.low, first.high) == pytest.approx(expected, abs=0.06)
    assert (second.difference_low, second.difference_high) == pytest.approx((1, 1))


def test_holm_correction_matches_manual_calculation():
    adjusted = apply_holm_correction(np.array([0.01, np.nan, 0.04, 0.03, 0.005, 0.9]))
    np.testing.assert_allclose(adjusted, [0.04, np.nan, 0.09, 0.09, 0.025, 0.9])


def test_significance_mark_uses_corrected_p_value(make_rows):
    base = np.arange(6.0)
    better = base + np.arange(1, 7)  # all six differences are positive: p = 2 / 2**6
    single = compare(make_rows({"a": base, "b": better}))
    multiple = compare(make_rows({"a": base, "b": better, "same": base}))
    assert multiple.summary["p"].tolist()[1:] == [2 / 64, 1]
    marks = [
        [cell.marks for cell in build_score_table(c).columns[1].cells] for c in (single, multiple)
    ]
    assert marks == [["", "▲"], ["", "", ""]]


def test_seeds_are_averaged_and_not_counted_as_tracks(make_rows):
    runs = [
        make_rows({f"{name} seed={seed}": values}, variant=name, seed=seed)
        for name, seed, values in [
            ("a", 0, [1, 3, 50]),
            ("a", 1, [3, 5, None]),
            ("a", 2, [5, 7, 50]),
            ("b", 0, [9, 9, 50]),
        ]
    ]
    rows = pd.concat(runs)
    a, b = summarise(rows).itertuples()
    assert (a.setting, a.tracks, a.seeds, a.value, a.spread) == ("a", 2, 3, 4, 2)
    assert (b.difference, b.p) == (5, 0.5)
    assert "4.00 ± 2.00" in report(rows)


def test_table_has_headline_metrics_in_numeric_order(sweep_rows):
    table = build_score_table(compare(sweep_rows))
    assert [cell.text for cell in table.columns[0].cells] == ["rank=4", "rank=24", "rank=64"]
    assert [(column.group, column.heading) for column in table.columns[1:]] == [
        (f"{dataset} (n=12)", f"{ratio} (dB)")
        for dataset in ("mir1k", "studio")
        for ratio in ("SDR", "SIR", "SAR")
    ]
    assert [cell.bold for cell in table.columns[1].cells] == [False, True, False]
    assert [cell.marks for cell in table.columns[4].cells] == ["†", "▲†", "▲†"]
    assert "trained on 1 track of studio, or on the singer (t0)" in " ".join(table.caption)


def test_lowest_cost_is_bold_and_variants_have_distinct_headings(sweep_rows):
    rows = sweep_rows.assign(vocals_sdr_mir_eval=1.0)
    table = build_score_table(compare(rows, measures=["cost*", "vocals_sdr*"]))
    assert [c.heading for c in table.columns[1:4]] == ["Time (s)", "SDR v4 (dB)", "SDR (dB)"]
    assert [cell.bold for cell in table.columns[1].cells] == [True, False, False]


def test_every_setting_has_a_headline_metric(make_rows):
    rows = pd.concat(
        [
            make_rows({"stems": [1]}, melody_overall_accuracy=0.5),
            make_rows({"pitch": [0.7]}, "melody_overall_accuracy"),
            make_rows({"hums": [0.9]}, "search_mrr", dataset="qbsh"),
        ]
    )
    assert list(compare(rows).headings.values()) == ["SDR (dB)", "OA", "MRR"]


def test_all_datasets_share_one_baseline(make_rows):
    rows = pd.concat(
        [make_rows({"z": [1], "b": [2], "a": [3]}), make_rows({"a": [1], "b": [2]}, dataset="e")]
    )
    assert set(summarise(rows)["baseline"].dropna()) == {"b"}
    assert list(compare(rows).settings) == ["z", "b", "a"]
    assert "The baseline has no scores on e" in report(rows, baseline="z")


def test_default_value_is_sorted_among_swept_values(make_rows):
    labels = {"wiener": 24, "wiener rank=100": 100, "wiener rank=4": 4}
    rows = pd.concat(make_rows({name: [1]}, **{"separator.rank": r}) for name, r in labels.items())
    assert list(compare(rows).settings) == ["wiener rank=4", "wiener", "wiener rank=100"]
    assert compare(rows, baseline="wiener").baseline == "wiener"


@pytest.mark.parametrize("baseline", ["wiener rank=24", "rank=24", "Ours"])
def test_labels_are_renamed_and_baseline_accepts_any_name(sweep_rows, baseline):
    rename = {"rank=24": "Ours", "rank": "K", "mir1k": "MIR-1K", "vocals_sir_v4": "Leakage"}
    comparison = compare(sweep_rows, baseline=baseline, rename=rename)
    assert comparison.baseline == "wiener rank=24"
    assert list(comparison.settings.values()) == ["K=4", "Ours", "K=64"]
    assert build_score_table(comparison).columns[2][::2] == ("Leakage", "MIR-1K (n=12)")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "wiener"}, "Several settings match"),
        ({"baseline": "rpca"}, "no setting 'rpca'"),
        ({"rename": {"rnak": "K"}}, "'rnak'"),
        ({"rename": {"rank=4": "x", "rank=24": "x"}}, "Two labels"),
        ({"measures": ["pesq"]}, "No metric matches pesq"),
    ],
)
def test_unknown_or_ambiguous_name_raises(sweep_rows, options, message):
    with pytest.raises(SettingsError, match=message):
        report(sweep_rows, **options)


def test_duplicate_labels_are_not_averaged(make_rows):
    summary = summarise(pd.concat([make_rows({"out": [1]}), make_rows({"out": [9]})]))
    assert summary[["setting", "value"]].to_numpy().tolist() == [["out", 1], ["out (2)", 9]]
