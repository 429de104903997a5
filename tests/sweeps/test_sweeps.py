"""Whole sweeps: resumption, validation, and the built-in separators and experiments."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_python, wait_until, write_track, write_wav

import sepmelody
from sepmelody import load_results
from sepmelody.errors import DatasetError, SettingsError
from sepmelody.prior.weights import Weights
from sepmelody.sweeps.configs import get_config_directory

SDR = "vocals_sdr_plain"
EXPERIMENTS = sorted(path.stem for path in get_config_directory().glob("experiment/*.yaml"))


@pytest.fixture
def run_sweep(sweep_arguments):
    return lambda *overrides: run_python(*sweep_arguments, *overrides)


def count_calls():
    return len(Path("calls").read_text().split())


def get_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path("out").rglob("*") if path.is_file()}


def test_default_config_scores_synthetic_songs(tmp_path):
    process = run_python("-m", "sepmelody.run", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    rows = load_results(tmp_path / "results")
    assert list(rows["status"]) == ["done"] * 4 and rows["vocals_nsdr_mir_eval"].mean() > 8
    result = json.loads(next(tmp_path.rglob("song0*.json")).read_text())
    assert (result["format"], result["track"], result["seed"]) == (2, "song0", 0)
    assert result["settings"]["separator"]["rank"] == sepmelody.SourceFilter().rank
    assert "torch" in result["versions"] and result["device"] in ("cpu", "cuda")


def test_rerun_retries_failures_and_plugin_edit_recomputes_all(run_sweep):
    Path("fail 3.5").touch()
    process = run_sweep("seed=0,1")
    assert process.returncode != 0 and "t1 failed" in process.stdout
    assert "Traceback" not in process.stderr
    assert list(load_results("out")["status"]) == ["done", "failed", "done", "done"] * 2

    Path("fail 3.5").unlink()
    before = {
        path: time for path, time in get_modification_times().items() if "t1" not in path.name
    }
    assert run_sweep("seed=0,1").returncode == 0 and count_calls() == 10
    assert before.items() <= get_modification_times().items()
    assert (load_results("out")[SDR] != 0).all()

    Path("my_gain.py").write_text("GAIN = 0.0\n")  # a module that the plug-in imports
    assert run_sweep("seed=0,1").returncode == 0 and count_calls() == 18
    rows = load_results("out")
    assert (rows[SDR] == 0).all() and (rows["vocals_nsdr_mir_eval"] <= 0).all()
    assert load_results("out", superseded=True)["setting"].nunique() == 4


def test_killed_sweep_resumes_to_same_scores(run_sweep, sweep_arguments):
    process = subprocess.Popen([sys.executable, *sweep_arguments, "separator.pause=0.4"])
    wait_until(lambda: len(list(Path("out").glob("*/*/*.json"))) >= 2)
    process.kill()
    process.wait()
    assert "missing" in set(load_results("out")["status"])
    assert run_sweep("separator.pause=0.4").returncode == 0 and count_calls() <= 5
    assert run_sweep("cluster=local", "shards=2", "results=uninterrupted").returncode == 0
    resumed, expected = load_results("out"), load_results("uninterrupted")
    assert list(resumed[SDR]) == list(expected[SDR]) and expected[SDR].notna().sum() == 4


def test_dry_run_counts_jobs_and_writes_nothing(run_sweep):
    process = run_sweep("cluster=slurm", "hydra.launcher.partition=x", "seed=0,1,2", "dry_run=true")
    assert process.returncode == 0 and "24 jobs" in process.stdout and "4 tracks" in process.stdout
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [("separator.puase=1,2", "puase"), ("dataset.root=data,absent", "Expected")],
)
def test_invalid_override_stops_sweep_before_any_job(run_sweep, override, message):
    process = run_sweep(override)
    assert process.returncode != 0 and message in process.stderr
    assert "Traceback" not in process.stderr and not Path("calls").exists()


@pytest.mark.parametrize("name", ["vocals.wav", "f0.csv"])
def test_changed_file_is_rescored_and_not_pooled(run_benchmark, name):
    run_benchmark("separator=mixture", "limit=2")
    before = get_modification_times()
    other = write_track(Path("other"), sepmelody.example(3, seed=9))
    (other / name).replace(f"data/t0/{name}")
    assert list(run_benchmark("separator=mixture")["track"]) == ["t0", "t1", "t2", "t3"]
    after = get_modification_times()
    assert all(after[path] == time for path, time in before.items() if path.suffix == ".json")
    assert len(list(Path("out").glob("*/*/t0-*.json"))) == 2
    assert len(load_results("out", superseded=True)) == 5


def test_changed_weights_are_rescored(run_benchmark):
    weights, versions = Weights.read(), set()
    for bias in (0.0, -50.0):
        weights.prior.pitch_out.bias.data.fill_(bias)
        weights.save("weights")
        rows = run_benchmark("separator=melody", "limit=1", "separator.pitch_prior.weights=weights")
        versions.add(rows["version"].item())
    assert len(versions) == 2 and rows["melody_voicing_recall"].item() == 0


def test_training_tracks_are_excluded_by_default(run_benchmark, caplog):
    caplog.set_level("INFO")
    Path("data/t0").rename("data/amy_99")
    assert len(run_benchmark("separator=mixture")) == 3 and "excluding 1" in caplog.text
    assert len(run_benchmark("separator=mixture", "include_trained=true")) == 4
    with pytest.raises(DatasetError, match="include_trained"):
        run_benchmark("separator=source_filter", "dataset.root=data/amy_99")


def test_silent_reference_gives_nan_and_note(run_benchmark):
    write_wav(Path("data/t0/vocals.wav"), [[0.0] * 100] * 2)
    row = run_benchmark("separator=oracle", "tracks=[t0]").iloc[0]
    assert row["status"] == "done" and "silent" in row["notes"] and row[[SDR]].isna().all()


@pytest.mark.parametrize(
    "overrides",
    [
        "separator=true_pitch",
        "separator=true_segments",
        "separator=network",
        "separator=published separator.iterations=1",
        "separator=source_filter separator/glottal_source=rosenberg "
        "separator.glottal_source.opening=0.5",
        "separator=rpca",
        "separator=repet_sim",
    ],
)
def test_built_in_separator_runs(run_benchmark, overrides):
    row = run_benchmark("tracks=t1", *overrides.split()).iloc[0]
    assert row["status"] == "done" and row[SDR] > -10 and row["cost_peak_rss_mib"] > 50


def test_out_of_range_setting_raises_with_its_name(run_benchmark):
    with pytest.raises(SettingsError, match="rank"):
        run_benchmark("separator=source_filter", "separator.rank=0")


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_named_experiment_composes(tmp_path, name):
    write_wav(tmp_path / "mir1k" / "Wavfile" / "bug_1_01.wav", [[0.0]] * 2)
    overrides = [f"experiment={name}", "dataset=mir1k", "dataset.root=mir1k", "dry_run=true"]
    process = run_python("-m", "sepmelody.run", *overrides, cwd=tmp_path)
    assert process.returncode == 0 and int(process.stdout.splitlines()[-1].split()[0]) > 1


def test_training_runs_from_config(sweep_directory):
    settings = ("steps=1", "batch=2", "width=8", "fusion_steps=0", "workers=0")
    overrides = ["dataset.root=data", *(f"training.{setting}" for setting in settings)]
    process = run_python(
        "-m", "sepmelody.run", "--config-name=train", *overrides, cwd=sweep_directory
    )
    assert process.returncode == 0, process.stderr
    path = next(sweep_directory.glob("results/train-*/weights.safetensors"))
    assert Weights.read(path).prior.width == 8
