"""What the HTML page tells a reader who does not have the results directory."""

import html
import re
from datetime import date

import numpy as np
import pandas as pd
import pytest
from helpers import write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.reports import audio_examples
from sepmelody.reports.comparison import compare
from sepmelody.reports.labels import shorten_paths
from sepmelody.reports.report import report
from sepmelody.reports.tables import build_omission_table


def get_omissions(rows):
    columns = build_omission_table(compare(rows)).columns
    return {a.text: b.text for a, b in zip(*(column.cells for column in columns), strict=True)}


def test_page_names_dataset_and_date_without_absolute_paths(make_rows, markup_label, tmp_path):
    scores = {"tool command=['/home/ann/bin/a']": [1, 2, 3], markup_label: [2, 3, None]}
    rows = make_rows(scores, dataset="folder", **{"dataset.root": "/home/ann/My Songs"})
    rows.loc[5, ["status", "error"]] = "failed", "/home/ann/My Songs/t2/vocals.wav: is truncated."
    start_date = date.today()
    report(rows, title="/home/ann/out", exports=[tmp_path / "page.html"])
    page = re.sub(r'src="data:[^"]*"', "", (tmp_path / "page.html").read_text())
    assert "Data: My Songs (3 tracks)" in page and "folder" not in page and "/ann" not in page
    assert start_date <= date.fromisoformat(re.search("<time>(.*?)<", page)[1]) <= date.today()
    assert "Failed: .../vocals.wav: is truncated." in page
    assert page.count("<figure") == page.count("<figcaption>") == 5
    assert f"{markup_label} has the best" in html.unescape(re.search('alt="([^"<]*)"', page)[1])


def test_dataset_root_name_can_be_renamed_and_never_collides(make_rows):
    rows = make_rows({"a": [1]}, dataset="folder", **{"dataset.root": "/data/mir1k"})
    for old in ("folder", "mir1k"):
        assert compare(rows, rename={old: "Mine"}).datasets == {"folder": "Mine"}
    both = pd.concat([rows, make_rows({"a": [1]}, dataset="mir1k")])
    assert list(compare(both).datasets.values()) == ["folder", "mir1k"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It could be /a/b c/x or /d/y.", "It could be .../x or .../y."),
        ("No such file: '/home/o'brien/x.wav'", "No such file: '.../x.wav'"),
        (r"C:\Users\ann\x.wav: is empty, at 3 dB/s", ".../x.wav: is empty, at 3 dB/s"),
        ("CPU (s/s) and/or a/b/c, 1 / 2 / 3", "CPU (s/s) and/or a/b/c, 1 / 2 / 3"),
    ],
)
def test_only_absolute_paths_are_shortened(text, expected):
    assert shorten_paths(text) == expected


def test_labels_keep_the_directories_that_distinguish_them(make_rows):
    rows = make_rows({f"tool files=['/home/ann/{name}/model']": [1] for name in "ab"})
    assert list(compare(rows).settings.values()) == [f"files=['.../{x}/model']" for x in "ab"]


def test_each_omitted_track_has_its_cause(make_rows):
    scores = {"a": [1, None, None, 1, np.nan, 1], "b": [1, 1, 1, 1, np.nan, None]}
    rows = make_rows(scores, notes="The reference is silent.")
    rows.loc[11, "status"] = "stale"
    rows.attrs["selections"] = {"d": {"size": 10, "excluded": ["seen", "t0"]}}
    assert get_omissions(rows) == {
        "t1; t2": "No result yet. (a)",
        "t4": "No SDR. The reference is silent. (all settings)",
        "t5": "Scored with older code or audio. (b)",
        "seen": "The track or its singer is in the weights' training data.",
        "3 other tracks": "Not selected by tracks= or limit=.",
    }


def test_setting_without_a_metric_omits_no_track(make_rows):
    rows = pd.concat([make_rows({"a": [1]}), make_rows({"b": [1]}, "melody_overall_accuracy")])
    assert build_omission_table(compare(rows)) is None


def test_sweep_records_excluded_and_unselected_tracks(tmp_path, monkeypatch):
    monkeypatch.setattr("sepmelody.sweeps.job.exclude_training_tracks", lambda _, x: x[1:])
    overrides = ("dataset.count=4", "dataset.seconds=2", "limit=1", f"results={tmp_path}")
    sepmelody.benchmark("separator=oracle", *overrides)
    assert get_omissions(sepmelody.load_results(tmp_path)) == {
        "song0": "The track or its singer is in the weights' training data.",
        "2 other tracks": "Not selected by tracks= or limit=.",
    }


def test_evaluate_names_dataset_after_reference_file(tmp_path, capsys):
    for name in ("annotation", "estimate"):
        (tmp_path / f"{name}.csv").write_text("0,220\n0.01,220\n")
    assert main(["evaluate", str(tmp_path / "annotation.csv"), str(tmp_path / "estimate.csv")]) == 0
    assert "annotation.csv (n=1)" in capsys.readouterr().out


@pytest.mark.parametrize("prefix", ["", "song_"])
def test_player_has_a_row_for_each_estimated_stem(make_rows, tmp_path, prefix):
    rate, levels = audio_examples.SAMPLE_RATE, {"vocals": 0.1, "drums": 0.2, "bass": 0.3}
    for start, names in (("reference/", levels), (f"stems/{prefix}", ["vocals", "drums"])):
        for name in names:
            write_wav(tmp_path / f"{start}{name}.wav", [np.full(rate, levels[name])], rate)
    stems = tmp_path / ("stems/song_vocals.wav" if prefix else "stems")
    rows = make_rows({"a": [1]}, reference=str(tmp_path / "reference"), stems=str(stems))
    (example,) = audio_examples.load_audio_examples(compare(rows))
    assert list(example.groups) == ["Vocals", "Drums", "Accompaniment", "Both"]
    np.testing.assert_allclose(example.groups["Drums"]["a"], 0.2, atol=1e-3)
