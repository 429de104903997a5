"""The results directory: old formats, corruption, staleness and labels."""

import importlib
import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from helpers import write_track, write_wav

import sepmelody
from sepmelody import load_results
from sepmelody.errors import FormatError
from sepmelody.evaluation import versioning
from sepmelody.evaluation.dataset import open_dataset
from sepmelody.evaluation.labels import NamedConfig, find_varied_settings, format_label
from sepmelody.evaluation.store import RunDirectory
from sepmelody.reports.report import report

SDR = "vocals_sdr_plain"
# Each holds a sweep that an earlier release wrote, and the table that that release loaded from it.
FORMAT_1 = Path(__file__).with_name("stored_by_0_1_0")
FORMAT_2 = Path(__file__).with_name("stored_format_2")
STORED_DATASET = ("dataset.count=2", "dataset.seconds=3")


def get_statuses():
    """Return the initials of each setting's statuses, such as "ds" for done and stale."""
    groups = load_results("out").groupby("setting")["status"]
    return {setting: "".join(statuses.str[0]) for setting, statuses in groups}


def count_calls():
    return len(Path("calls").read_text().split())


def replace_track_hash(path):
    return path.rename(path.with_stem(f"{path.stem[:-12]}{'0' * 12}"))


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        (FORMAT_1, ["gain", "oracle", "wiener rank=4", "wiener rank=16"]),
        (FORMAT_2, ["gain", "oracle", "wiener"]),
    ],
)
def test_old_results_load_as_original_table(stored, settings):
    expected = pd.read_csv(stored / "table.csv")
    expected = expected.drop(columns=["notes", "varied"], errors="ignore")  # "" is read as NaN
    actual = load_results(stored / "sweep")
    assert list(actual["setting"].unique()) == settings
    actual, expected = (
        table.sort_values(["setting", "track"], ignore_index=True)[expected.columns]
        for table in (actual, expected)
    )
    for name, column in expected.items():
        assert actual[name].dropna().tolist() == pytest.approx(column.dropna().tolist()), name


def test_format_1_results_stay_unchanged_and_separate_after_new_run(tmp_path):
    root = shutil.copytree(FORMAT_1 / "sweep", tmp_path / "out")
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    sepmelody.benchmark("separator=oracle", *STORED_DATASET, f"results={root}")
    rows = load_results(root)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert list(rows["status"]) == ["done"] * 9 and set(rows["dataset"]) == {"synthetic"}
    old, new = (rows[rows["setting"] == s] for s in ("oracle (version 84be82c80411)", "oracle"))
    columns = [name for name in old if "_mir_eval" in name or name == SDR]
    assert new[columns].to_numpy() == pytest.approx(old[columns].to_numpy(), abs=0.01)


def test_format_2_results_are_reported_beside_new_run(tmp_path):
    root = shutil.copytree(FORMAT_2 / "sweep", tmp_path / "out")
    for path in filter(Path.is_file, root.glob("gain*/**")):  # a separator that no longer exists
        path.write_text(path.read_text().replace('"separator": "gain"', '"separator": "hdemucs"'))
    sepmelody.benchmark("separator=oracle", *STORED_DATASET, f"results={root}")
    rows = load_results(root)
    assert list(rows["status"]) == ["done"] * 6 and set(rows["dataset"]) == {"synthetic"}
    expected = ["hdemucs (version 6cfefb8356fb)", "oracle", "wiener (version 9cd21abcd7c3)"]
    assert list(rows["setting"].unique()) == expected
    assert "(n=2)" in report(rows, baseline="hdemucs")
    assert "oracle (version 68c0e6e31a1e)" in set(load_results(root, superseded=True)["setting"])


def test_format_1_result_for_previous_audio_is_stale(tmp_path):
    root = shutil.copytree(FORMAT_1 / "sweep", tmp_path / "out")
    os.utime(replace_track_hash(next(root.glob("oracle*/*/song1*"))), (0, 0))
    unfinished = load_results(root).query("status != 'done'")[["setting", "track", "status"]]
    assert unfinished.values.tolist() == [["oracle", "song1", "stale"]]


def test_format_1_results_are_stale_after_run_on_changed_audio(tmp_path):
    root = shutil.copytree(FORMAT_1 / "sweep", tmp_path / "out")
    for path in list(root.glob("*/*/song1*")):
        replace_track_hash(path)
    assert set(load_results(root)["status"]) == {"done"}
    sepmelody.benchmark("separator=mixture", *STORED_DATASET, f"results={root}")
    old = load_results(root).query("separator != 'mixture'")
    statuses = set(zip(old["track"], old["status"], strict=True))
    assert statuses == {("song0", "done"), ("song1", "stale")}


@pytest.mark.parametrize("pattern", ["*/plan", "*/*/*.json", "current/code", "current/environment"])
def test_newer_format_is_never_overwritten(run_benchmark, pattern):
    run_benchmark("limit=1")
    path = next(Path("out").glob(pattern))
    path.write_text(content := '{"format": 99}')
    for action in (lambda: run_benchmark("limit=1"), lambda: load_results("out")):
        with pytest.raises(FormatError, match="format version 99"):
            action()
    assert path.read_text() == content


@pytest.mark.parametrize("content", ['{"format": 2, "tra', "", '{"format": 2}', "[]"])
def test_corrupt_result_fails_one_track_and_is_recomputed(run_benchmark, content):
    run_benchmark("limit=2")
    first, second = sorted(Path("out").glob("*/*/*.json"))
    first.write_text(content)
    second.with_name(f"._{second.name}").write_bytes(b"\0\5\26\7")
    rows = load_results("out", superseded=True)
    assert list(rows["status"]) == ["failed", "done"] and first.name in rows["error"][0]
    assert list(run_benchmark("limit=2")["status"]) == ["done", "done"]


def test_corrupt_manifest_does_not_hide_other_settings(run_benchmark, caplog):
    run_benchmark("limit=1")
    run_benchmark("limit=1", "separator=mixture")
    next(Path("out").glob("mine*/plan")).write_text("{")
    assert get_statuses() == {"mixture": "d"} and "plan" in caplog.text


def test_plugin_edit_makes_its_results_stale_until_reverted(run_benchmark):
    for override in ("separator.pause=0", "separator.pause=0.001", "separator=mixture"):
        run_benchmark("limit=1", override)
    Path("my_gain.py").write_text("GAIN = 0.25\n")
    run_benchmark("limit=1", "separator.pause=0")
    assert get_statuses() == {"mine pause=0": "d", "mine pause=0.001": "s", "mixture": "d"}
    assert load_results("out")[SDR].notna().tolist() == [True, False, True]
    assert load_results("out", superseded=True)[SDR].notna().sum() == 4

    Path("my_gain.py").write_text("GAIN = 0.5\n")
    run_benchmark("limit=1", "separator.pause=0.0")
    assert set(get_statuses().values()) == {"d"} and count_calls() == 3


@pytest.mark.parametrize("key", ["source", "torch", "mir_eval"])
def test_environment_change_recomputes_and_labels_older_results(run_benchmark, monkeypatch, key):
    run_benchmark("limit=1")
    old_version = run_benchmark("limit=1", "separator=mixture")["version"].item()
    monkeypatch.setitem(versioning.get_core_environment(), key, "upgraded")
    run_benchmark("limit=1")
    assert count_calls() == 2
    assert get_statuses() == {"mine": "d", f"mixture (version {old_version})": "d"}
    assert "A version marks results" in report(load_results("out"), baseline="mixture")


@pytest.mark.parametrize("name", ["dsp/stft.py", "prior/weights.safetensors"])
def test_source_hash_covers_modules_and_shipped_weights(tmp_path, monkeypatch, name):
    monkeypatch.setattr(versioning, "_PACKAGE_DIRECTORY", tmp_path)
    (tmp_path / name).parent.mkdir()
    hashes = set()
    for content in ("a", "bb", "a"):
        (tmp_path / name).write_text(content)
        hashes.add(versioning.get_core_environment.__wrapped__()["source"])
    assert len(hashes) == 2


def test_code_version_covers_plugin_imports_and_no_other_file(run_benchmark):
    Path("my_gain.py").write_text("lazy import tabulate\nGAIN = 1\ndef f():\n import my_tools.a\n")
    Path("my_tools").mkdir()
    Path("my_tools/a.py").write_text("import json, absent")
    Path("my_plots.py").write_text("import matplotlib")
    manifest_path = Path("out", run_benchmark("limit=1")["setting_id"][0], "plan")
    manifest = json.loads(manifest_path.read_text())
    assert set(manifest["code"]) == {"my_separator source", "my_gain source", "my_tools source"}
    assert manifest["environment"]["tabulate"] == version("tabulate")
    assert "matplotlib" not in manifest["environment"]


@pytest.mark.usefixtures("run_benchmark")
def test_code_version_follows_running_code_not_later_edit():
    module, config = importlib.import_module("my_separator"), {"_target_": "my_separator.separate"}
    before = versioning.compute_code_version(config)
    Path("my_separator.py").write_text(Path("my_separator.py").read_text() + "EDITED = True\n")
    assert versioning.compute_code_version(config) == before
    importlib.reload(module)
    assert versioning.compute_code_version(config) != before


def test_rewritten_precomputed_stems_are_rescored(run_benchmark):
    config = "_target_: sepmelody.separation.precomputed.PrecomputedStems\nroot: tool\n"
    Path("conf/separator/tool.yaml").write_text(config)
    song = sepmelody.example(3, seed=0)
    for vocals, is_exact in ((song.mixture, False), (song.vocals, True)):
        write_wav(Path("tool/t0/vocals.wav"), vocals.numpy())
        assert (run_benchmark("separator=tool", "tracks=t0")[SDR][0] > 30) == is_exact


def test_method_without_weights_runs_without_shipped_weights(run_benchmark, monkeypatch, tmp_path):
    monkeypatch.setattr("sepmelody.prior.weights.SHIPPED", tmp_path / "absent")
    assert list(run_benchmark("separator=classic", "limit=1")["status"]) == ["done"]


def test_changed_audio_makes_all_its_results_stale(run_benchmark):
    run_benchmark("tracks=[t0,t1]")
    run_benchmark("tracks=[t0,t1]", "separator=mixture")
    write_track(Path("data/t0"), sepmelody.example(3, seed=9))
    run_benchmark("tracks=t1")
    assert get_statuses() == {"mine": "sd", "mixture": "sd"}
    run_benchmark("tracks=t0")
    assert get_statuses() == {"mine": "dd", "mixture": "sd"}


def test_stored_targets_are_registered_names(run_benchmark):
    row = run_benchmark("limit=1", "separator=network").iloc[0]
    targets = {value for key, value in row.items() if key.endswith("_target_")}
    assert {"source_filter", "learned", "folder"} <= targets
    assert not [target for target in targets if "." in target]


def test_external_scores_share_dataset_with_sweep(run_benchmark):
    run_benchmark("tracks=t0")
    dataset, code_version = open_dataset("folder", "data"), versioning.compute_code_version({})
    run = RunDirectory(Path("out"), "separator", "external", {}, dataset, code_version)
    run.write_manifest(dataset.tracks[:2])
    run.write_result(dataset.tracks[0], {"status": "done", "scores": {SDR: 3.0}})
    assert get_statuses() == {"mine": "d", "external": "dm"}
    assert set(load_results("out")["dataset"]) == {"folder"}


def test_rows_are_sorted_and_have_short_labels(run_benchmark):
    shutil.copytree("data/t0", "second/t0")
    for pause in (0.01, 0.001, 0.002):
        run_benchmark("limit=1", f"separator.pause={pause}")
    run_benchmark("limit=1", "separator.pause=0.001", "seed=1")
    run_benchmark("separator=mixture", "dataset.root=second")
    assert load_results("out")[["dataset", "setting", "variant", "varied"]].values.tolist() == [
        ["data", "mine pause=0.001 seed=0", "mine pause=0.001", "pause=0.001"],
        ["data", "mine pause=0.001 seed=1", "mine pause=0.001", "pause=0.001"],
        ["data", "mine pause=0.002", "mine pause=0.002", "pause=0.002"],
        ["data", "mine pause=0.01", "mine pause=0.01", "pause=0.01"],
        ["second", "mixture", "mixture", ""],
    ]


LEARNED, CUSTOM = {"_target_": "learned", "mask": True}, {"_target_": "my.Prior", "depth": 3}


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ([({"prior": LEARNED}, {}), ({"prior": CUSTOM}, {"prior": "mine"})], ["", "prior=mine"]),
        ([({"prior": LEARNED}, {}), ({"prior": CUSTOM}, {})], ["prior=learned", "prior=my.Prior"]),
        ([({"a": 1, "b": 5}, {"b": "5"}), ({"a": 2, "b": 5}, {"a": "2", "b": "5"})], ["", "a=2"]),
        ([({"w": "/x/a/w"}, {"w": ""}), ({"w": "/x/b/w"}, {"w": ""})], ["w=a/w", "w=b/w"]),
    ],
)
def test_label_contains_only_varied_settings(configs, expected):
    varied = find_varied_settings([NamedConfig("method", *config) for config in configs])
    assert [format_label("", settings) for settings in varied] == expected
