"""Track selection, seeds, tuning, the prior cache, and the choice of references."""

import shutil
import sys
from dataclasses import fields, replace
from pathlib import Path
from time import process_time

import numpy as np
import pytest
import torch
from helpers import generate_tone, run_python, wait_until, write_wav

import sepmelody.cli
import sepmelody.run
from sepmelody import SourceFilter, load_results
from sepmelody.datasets.track import Track, split_by_singer
from sepmelody.dsp.clips import Clips
from sepmelody.errors import DatasetError, SettingsError
from sepmelody.evaluation.training_overlap import exclude_training_tracks
from sepmelody.prior.learned import LearnedPrior
from sepmelody.prior.weights import training_record
from sepmelody.reports.comparison import compare
from sepmelody.runtime.batch_executor import BatchExecutor
from sepmelody.settings import GridSettings
from sepmelody.sweeps.configs import count_local_processes
from sepmelody.sweeps.job import compute_objective
from sepmelody.sweeps.prior_cache import PriorCache, active_cache, enable_prior_cache

SDR = "vocals_sdr_plain"


def test_sweep_does_not_take_outputs_for_tracks(run_benchmark):
    overrides = ("separator=mixture", "results=data/results", "keep_stems=true")
    first = run_benchmark(*overrides)
    sepmelody.cli.main(["separate", "data/t0/vocals.wav", "-o", "data/separated"])
    second = run_benchmark(*overrides)
    assert list(second["track"]) == list(first["track"]) == ["t0", "t1", "t2", "t3"]
    saved = sepmelody.load(f"{first['reference'][1]}/vocals.wav")
    assert torch.equal(saved.samples, sepmelody.load("data/t1/vocals.wav").samples)


def test_official_split_keeps_training_tracks_and_flags_them(run_benchmark):
    for index, name in enumerate(["Hollow Ground - Ill Fate", "Nobody - Nothing"]):
        shutil.copytree(f"data/t{index}", f"musdb/test/{name}")
    for separator, expected in {"network": [True, False], "mixture": [False, False]}.items():
        rows = run_benchmark("dataset=musdb18", "dataset.root=musdb", f"separator={separator}")
        assert list(rows["heard_in_training"]) == expected and rows[SDR].notna().all()


def test_training_overlap_includes_single_files_and_their_source_tracks():
    names = [*training_record(None)["files"], "Zwieback - Summertime", "galias_-_horizon"]
    tracks = [Track(name, None) for name in [*names, "Nobody - Nothing", "menu"]]
    assert len(names) > 500
    remaining = exclude_training_tracks(SourceFilter(), tracks)
    assert [track.name for track in remaining] == ["Nobody - Nothing", "menu"]


def test_separator_delay_fails_track_unless_short(run_benchmark):
    Path("my_separator.py").write_text(
        "def separate(x, pause, truth): return truth.vocals.samples.roll(int(pause), -1)"
    )
    short, long = (run_benchmark("limit=1", f"separator.pause={n}").iloc[0] for n in (16, 400))
    assert short["status"] == "done" and "1 ms late" in short["notes"]
    assert long["status"] == "failed" and "25 ms late" in long["error"]


def test_seed_reaches_model_and_plugin(run_benchmark):
    rows = [run_benchmark("separator=wiener", "limit=1", f"seed={seed}").iloc[0] for seed in (0, 1)]
    assert rows[0][SDR] != rows[1][SDR] and rows[1]["separator.seed"] == 1
    Path("my_separator.py").write_text("def separate(x, pause, seed=7): return x.samples * seed")
    assert run_benchmark("limit=1", "seed=0")[SDR].item() == 0


def test_benchmark_dry_run_writes_nothing(run_benchmark):
    rows = run_benchmark("dry_run=true", "tracks=['t[12]',t3]")
    assert list(rows["track"]) == ["t1", "t2", "t3"]
    assert not Path("out").exists() and not Path("calls").exists()


def test_benchmark_returns_only_selected_tracks(run_benchmark):
    run_benchmark()
    assert list(run_benchmark("limit=2")["track"]) == ["t0", "t2"]
    assert len(load_results("out")) == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tracks=[]", "tracks is empty"),
        ("tracks=[t0,x*]", r"is named x\*"),
        ("limit=true", "limit is True"),
        ("seed=-1", "seed is -1"),
        ("results=''", "results is empty"),
        ("dataset.split=dev", "valid, test"),
        ("+separator.puase=1", "puase"),
        ("separator._target_=absent.f", "Cannot import absent.f"),
        ("experiment=rank", "one setting"),
    ],
)
def test_invalid_override_raises_with_cause(run_benchmark, override, message):
    with pytest.raises((SettingsError, DatasetError), match=message):
        run_benchmark(override)


def test_splits_have_disjoint_singers_and_are_stable_under_additions():
    tracks = [Track(f"Singer {singer} - {song}", None) for singer in range(30) for song in "ab"]
    valid, test = ({t.singer for t in split_by_singer(tracks, s)} for s in ("valid", "test"))
    assert not valid & test and len(valid | test) == 30 and 8 < len(valid) < 22
    assert {track.singer for track in split_by_singer(tracks[:40], "valid")} <= valid
    for start in range(0, 56, 2):
        assert len(split_by_singer(tracks[start : start + 4], "test")) == 2


def test_singer_splits_exclude_training_tracks(run_benchmark):
    for index, name in enumerate(["amy_1", "bug_1", "annar_1", "fdps_1"]):
        Path(f"data/t{index}").rename(f"data/{name}")
    valid, test = (run_benchmark("dry_run=true", f"dataset.split={s}") for s in ("valid", "test"))
    assert set(valid["track"]) ^ set(test["track"]) == {"bug_1", "annar_1", "fdps_1"}


def test_one_sweep_covers_datasets_with_separate_roots(sweep_directory, monkeypatch):
    write_wav(sweep_directory / "music" / "jazz" / "one.wav", generate_tone(1))
    monkeypatch.setenv("HOME", str(sweep_directory / "home"))
    roots = ["roots.folder=data", "roots.instrumentals=music", "dataset=folder,instrumentals"]
    options = ["separator=mixture", "limit=1", "results='~/out'"]
    process = run_python("-m", "sepmelody.run", "-m", *roots, *options, cwd=sweep_directory)
    assert process.returncode == 0, process.stderr
    rows = load_results("~/out")
    assert list(rows["track"]) == ["t0", "jazz/one"] and not (sweep_directory / "~").exists()
    assert rows["instrumental_voice_energy"][1] == pytest.approx(0.25)


def run_tuner(directory, gain_expression, *overrides):
    """Tune a plug-in whose gain depends on ``pause``. Return the best value and the rows."""
    source = f"def separate(x, pause): return x.samples * ({gain_expression})"
    (directory / "my_separator.py").write_text(source)
    setting = ["--config-dir", "conf", "dataset.root=data", "separator=mine"]
    tuning = ["tuner=optuna", "hydra.sweeper.n_trials=3", "separator.pause=interval(0,1)"]
    process = run_python("-m", "sepmelody.run", *setting, *tuning, *overrides, cwd=directory)
    assert process.returncode == 0, process.stderr
    best = float(process.stdout.rpartition("Best value: ")[2].split()[0])
    return best, load_results(directory / "results")


def test_tuner_maximizes_sdr_on_validation_split(sweep_directory):
    for index in range(4):
        (sweep_directory / f"data/t{index}").rename(sweep_directory / f"data/Singer {index} - Song")
    overrides = ["dataset=folder", "dataset.split=valid", "measure=accompaniment_sdr_plain"]
    best, rows = run_tuner(sweep_directory, "pause", *overrides)
    means = rows.groupby("setting")["accompaniment_sdr_plain"].mean()
    assert len(means) == 3 and best == pytest.approx(means.max()) and rows["track"].nunique() < 4


def test_tuner_minimizes_lower_is_better_metric(sweep_directory):
    overrides = ["dataset=instrumentals", "limit=1", "measure=instrumental_voice_energy"]
    best, rows = run_tuner(sweep_directory, "pause", *overrides)
    assert len(rows) == 3 and best == pytest.approx(rows["instrumental_voice_energy"].min())


def test_tuner_continues_after_nan_objective(sweep_directory):
    write_wav(sweep_directory / "data/t0/vocals.wav", [[0.0] * 100] * 2)
    overrides = ["dataset=folder", "tracks=t0", "measure=vocals_sdr_v4"]
    best, rows = run_tuner(sweep_directory, "pause", *overrides)
    assert list(rows["status"]) == ["done"] * 3 and best == -np.inf


def test_objective_counts_tracks_with_silent_estimate():
    scores = [{"vocals_sdr_v4": value, "vocals_sdr_v4_strict": value or 0} for value in (8, None)]
    assert compute_objective([{"scores": values} for values in scores], None) == 4


def test_objective_uses_registry_aggregation():
    columns = ("vocals_nsdr_mir_eval", "vocals_sdr_v4", SDR)
    results = [
        {"duration_s": duration_s, "scores": dict.fromkeys(columns, value)}
        for duration_s, value in [(6, 1), (1, 2), (1, 9), (5, None)]
    ]
    names = (SDR, "vocals_sdr_v4", "vocals_gnsdr_mir_eval")
    assert [compute_objective(results, name) for name in names] == [4, 2, 17 / 8]
    assert np.isnan(compute_objective(results[-1:], SDR))
    assert compute_objective([{"scores": {"instrumental_voice_energy": 0.25}}], None) == -0.25
    with pytest.raises(SettingsError, match=f"no_such. Use one of: .*{SDR}"):
        compute_objective(results, "no_such")


def test_default_objective_equals_first_report_column(run_benchmark):
    rows = run_benchmark("limit=3")
    results = [{"scores": scores} for scores in rows.filter(like="vocals_").to_dict("records")]
    assert compute_objective(results, None) == compare(rows).summary["value"][0]


@pytest.fixture
def prior_calls(monkeypatch):
    calls, call_prior = [], LearnedPrior.__call__
    monkeypatch.setattr(LearnedPrior, "__call__", lambda *a: calls.append(1) or call_prior(*a))
    return calls


def test_cached_prior_gives_same_scores_as_separate_run(run_benchmark, prior_calls, monkeypatch):
    setting = ["dataset=folder", "dataset.root=data", "limit=2", "separator=source_filter"]
    grid = ["-m", *setting, "separator.iterations=1,3", "separator.hop=320,256", "results=shared"]
    no_logging = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", ["run", *grid, *no_logging])
    monkeypatch.setattr("sepmelody.sweeps.sweep._planned_jobs", {})
    sepmelody.run.main()
    assert len(prior_calls) == 4
    actual = load_results("shared").query("setting == 'source_filter iterations=3 hop=256'")
    expected = run_benchmark(*setting, "separator.iterations=3", "separator.hop=256", "timing=true")
    assert list(actual[SDR]) == pytest.approx(list(expected[SDR]), abs=1e-3)


@pytest.mark.parametrize("name", [field.name for field in fields(Clips)])
def test_prior_cache_key_covers_every_field_of_clips(monkeypatch, name):
    monkeypatch.setattr(LearnedPrior, "__call__", lambda self, clips: object())
    prior = enable_prior_cache(SourceFilter()).pitch_prior
    clips = Clips.of(torch.tensor(generate_tone(1))[None], GridSettings())
    changed = {"grid": GridSettings(hop=256), "padded": True}.get(name, torch.zeros(1))
    with active_cache.set(PriorCache(process_time)):
        assert prior(clips) is prior(replace(clips, grid=SourceFilter(rank=3)))
        assert prior(clips) is not prior(replace(clips, **{name: changed}))


def test_tracks_run_in_parallel_unless_timed(run_benchmark, monkeypatch):
    monkeypatch.setattr("sepmelody.sweeps.runner.choose_worker_count", lambda device, count: 2)
    parallel = run_benchmark("separator=network")
    timed = run_benchmark("separator=network", "timing=true")
    assert "cost_peak_rss_mib" not in parallel and (timed["cost_peak_rss_mib"] > 50).all()
    assert list(parallel[SDR]) == pytest.approx(list(timed[SDR]), abs=1e-3)
    assert "cost_peak_rss_mib" in run_benchmark("limit=2")  # a plug-in may not be thread-safe


@pytest.mark.parametrize("separator", ["network", "melody"])
def test_batch_executor_receives_tracks_in_one_batch(run_benchmark, monkeypatch, separator):
    expected = run_benchmark(f"separator={separator}", "results=unbatched")
    executor, batch_sizes = BatchExecutor(torch.device("cpu")), []
    separate_batch = SourceFilter.separate_batch

    def get_free_bytes():
        wait_until(lambda: batch_sizes or len(executor.pending) == 4)
        return float("inf")

    def record_batch(self, batch, device):
        batch_sizes.append(len(batch))
        return separate_batch(self, batch, device)

    monkeypatch.setattr(executor, "get_free_bytes", get_free_bytes)
    monkeypatch.setattr(SourceFilter, "separate_batch", record_batch)
    monkeypatch.setattr("sepmelody.pipeline.pipeline.run_on_device", lambda _, *a: executor.run(*a))
    monkeypatch.setattr("sepmelody.sweeps.runner.choose_worker_count", lambda device, count: 4)
    actual, column = run_benchmark(f"separator={separator}"), "melody_overall_accuracy"
    assert batch_sizes == [4]
    assert list(actual[column]) == pytest.approx(list(expected[column]), abs=0.02)


@pytest.mark.parametrize(("device", "expected"), [("auto", 2), ("cuda:1", 1), ("cpu", 16)])
def test_local_cluster_has_one_process_per_gpu(monkeypatch, device, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert count_local_processes(device, 16) == expected


def test_built_in_and_plugin_components_are_swept(run_benchmark):
    Path("my_step.py").write_text(
        "from sepmelody import models\n"
        "def step(power, *args, **kwargs):\n"
        "    open('calls', 'a').close()\n"
        "    return models.e_step(power, *args, **kwargs)\n"
    )
    Path("conf/separator/e_step").mkdir()
    Path("conf/separator/e_step/mine.yaml").write_text("_target_: my_step.step\n")
    sparse = ("separator/penalties=sparsity", "separator.penalties.weight=5")
    for overrides in [(), ("separator/e_step=mine",), ("separator/unvoiced_model=none",), sparse]:
        run_benchmark("limit=1", "separator=wiener", *overrides)
    scores = load_results("out").set_index("setting")[SDR]
    assert scores["wiener e_step=mine"] == scores["wiener"] and Path("calls").exists()
    assert scores["wiener unvoiced_model=none"] != scores["wiener"]
    assert scores["wiener penalties=sparsity"] != scores["wiener"]


def test_entry_point_separator_is_swept_under_its_name(sweep_directory):
    (distribution := sweep_directory / "mine-1.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: mine\nVersion: 1\n")
    entry_points = "[sepmelody.separators]\nlisted = my_separator:separate\nbroken = absent:f\n"
    (distribution / "entry_points.txt").write_text(entry_points)
    options = ["dataset=folder", "dataset.root=data", "limit=1", "separator.pause=0.01"]
    process = run_python("-m", "sepmelody.run", "separator=listed", *options, cwd=sweep_directory)
    assert process.returncode == 0, process.stderr
    row = load_results(sweep_directory / "results").iloc[0]
    assert (row["status"], row["separator._target_"]) == ("done", "listed")


@pytest.mark.parametrize(
    ("overrides", "column"),
    [
        (["separator=notes"], "notes_f_onset50ms"),
        (["separator=oracle", "+separator.notes=true"], "notes_f_onset50ms"),
        (["separator=oracle", "+separator.melody_only=true"], "melody_raw_pitch_accuracy"),
    ],
)
def test_any_separator_is_scored_on_melody_and_notes(tmp_path, overrides, column):
    options = ("dataset.count=1", "dataset.seconds=5", f"results={tmp_path}")
    assert sepmelody.benchmark(*overrides, *options)[column].item() > 0.3
