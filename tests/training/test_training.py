"""Complete training runs with a small network.

The files in version_1 and version_2 were written by the releases with those checkpoint formats,
from the synthetic tracks of the fixture `stems`.
"""

import csv
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import generate_tone, run_python, write_wav
from safetensors.torch import load_file
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import sepmelody
from sepmelody.cli import main
from sepmelody.datasets.directory import load_stem_directories
from sepmelody.errors import FormatError, OutputError, SettingsError
from sepmelody.prior import features
from sepmelody.prior.cascade import HighBandRefiner, LowBandRefiner, RefinerCascade
from sepmelody.prior.fusion import LinearFusion
from sepmelody.prior.learned import LearnedPrior
from sepmelody.prior.network import Prediction, PriorNetwork
from sepmelody.prior.refiner import PhaseRefiner
from sepmelody.prior.weights import Weights
from sepmelody.settings import TrainSettings
from sepmelody.training import loop
from sepmelody.training.comparison import Change, find_worse_metrics
from sepmelody.training.data import TrainingData
from sepmelody.training.loop import Checkpoint
from sepmelody.training.losses import mask_loss
from sepmelody.training.train import train

FIXTURE_DIRECTORY = Path(__file__).parent
SMALL_SETTINGS = TrainSettings(
    steps=4,
    batch=2,
    frames=48,
    width=8,
    fusion_steps=2,
    fusion_clips=1,
    checkpoint_every=2,
    workers=0,
)
SMALL_OPTIONS = "--batch 2 --frames 48 --fusion-steps 1 --fusion-clips 1 --workers 0".split()
UNGUARDED_SCRIPT = """
import sys
from sepmelody.datasets.directory import load_stem_directories
from sepmelody.settings import TrainSettings
from sepmelody.training.train import train

print("started")
settings = TrainSettings(steps=2, batch=1, frames=32, width=8, depth=0, fusion_steps=0)
assert settings.workers > 0
train(load_stem_directories(sys.argv[1]), "output", settings, cache=sys.argv[2], device="cpu")
"""
CUSTOM_MODULE = """
from sepmelody.prior.network import PriorNetwork

class Network(PriorNetwork):
    def __init__(self, depth):
        super().__init__(8, depth)

def constant_loss(prediction, targets):
    return 7 + 0 * prediction.mask.mean()
"""


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("prepared")


@pytest.fixture
def run_training(stems, cache_directory):
    def run_training(output_directory, options=None, **overrides):
        tracks, settings = load_stem_directories(stems), replace(SMALL_SETTINGS, **overrides)
        options = {"cache": cache_directory, "device": "cpu", **(options or {})}
        return train(tracks, output_directory, settings, **options)

    return run_training


def read_last_run(weights_path):
    return Weights.read(weights_path).record["runs"][-1]


def test_resumed_run_equals_uninterrupted_run(run_training, tmp_path, monkeypatch):
    expected = run_training(tmp_path / "uninterrupted").read_bytes()
    compute_learning_rate = loop.compute_learning_rate

    def interrupt_at_step_3(step, *arguments):
        if step == 3:
            raise KeyboardInterrupt
        return compute_learning_rate(step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "compute_learning_rate", interrupt_at_step_3)
        run_training(tmp_path / "resumed")
    assert run_training(tmp_path / "resumed").read_bytes() == expected
    with pytest.raises(SettingsError, match="differs in seed"):
        run_training(tmp_path / "resumed", seed=1)
    with pytest.raises(SettingsError, match="differs in cascade"):
        run_training(tmp_path / "resumed", cascade=True)


def test_increasing_steps_resumes_prior_and_retrains_fusion(run_training, tmp_path):
    first_contents = run_training(tmp_path, steps=2).read_bytes()
    first = read_last_run(tmp_path / "weights.safetensors")
    weights_path = run_training(tmp_path, steps=5)
    second, contents = read_last_run(weights_path), weights_path.read_bytes()
    assert (first["steps"], second["steps"]) == (2, 5)
    assert second["scores"]["fusion"]["prior_alone"] != first["scores"]["fusion"]["prior_alone"]
    with (tmp_path / "curves.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["measure"] == "loss"]
    expected = [("prior", 2), ("fusion", 2), ("prior", 4), ("prior", 5), ("fusion", 2)]
    assert [(row["stage"], int(row["step"])) for row in rows] == expected
    assert run_training(tmp_path, steps=5).read_bytes() == contents
    assert [path.read_bytes() for path in (tmp_path / "kept").iterdir()] == [first_contents]
    assert read_last_run(run_training(tmp_path, steps=2))["scores"] == second["scores"]


def test_weights_without_checkpoint_are_not_overwritten(run_training, tmp_path):
    (tmp_path / "weights.safetensors").write_bytes(b"existing")
    with pytest.raises(OutputError, match="would overwrite"):
        run_training(tmp_path)
    assert (tmp_path / "weights.safetensors").read_bytes() == b"existing"


def test_concurrent_run_in_same_directory_raises(run_training, tmp_path):
    def start_second_run(prediction, targets):
        return run_training(tmp_path)

    for _ in range(2):  # the failed run must release its lock
        with pytest.raises(OutputError, match="in use by another run") as error:
            run_training(tmp_path, {"loss": start_second_run})
        assert any(entry.name == "start_second_run" for entry in error.traceback)


@pytest.mark.parametrize("seed", [0, 1])
def test_training_decreases_validation_loss(run_training, tmp_path, seed):
    settings = {"fusion_steps": 0, "checkpoint_every": 100, "learning_rate": 0.02, "seed": seed}
    initial, trained = (
        read_last_run(run_training(tmp_path / str(steps), steps=steps, **settings))["scores"]
        for steps in (1, 80)
    )
    assert trained["prior"]["validation_loss"] < initial["prior"]["validation_loss"] - 0.3


@pytest.mark.parametrize(("fusion_steps", "expected_steps"), [(1000, 12), (0, 13)])
def test_time_limit_ends_run_at_zero_learning_rate(
    run_training, tmp_path, monkeypatch, fusion_steps, expected_steps
):
    learning_rates, compute_learning_rate = [], loop.compute_learning_rate

    def record_learning_rate(*arguments):
        learning_rates.append(compute_learning_rate(*arguments))
        return learning_rates[-1]

    monkeypatch.setattr(loop, "compute_learning_rate", record_learning_rate)
    monkeypatch.setattr(time, "monotonic", lambda: 10.0 * len(learning_rates))  # 10 s per step
    settings = {"steps": 1000, "fusion_steps": fusion_steps, "checkpoint_every": 1000, "minutes": 2}
    assert read_last_run(run_training(tmp_path, **settings))["steps"] == expected_steps
    assert learning_rates[expected_steps - 1] == 0 and len(learning_rates) <= 14


def test_fine_tuned_weights_change_stems_and_record_all_data(stems, cache_directory, tmp_path):
    options = [*SMALL_OPTIONS, "--steps", "2", "--start-from", "shipped", "--allow-worse"]
    for name in ("voices", "instruments", "instrumentals"):
        path = write_wav(tmp_path / f"my {name}.wav", generate_tone(1.5, channels=2))
        options += [f"--{name}", str(path)]
    options += ["--cache", str(cache_directory)]
    assert main(["train", str(stems), "-o", str(tmp_path), *options]) == 0
    weights_path = tmp_path / "weights.safetensors"
    tuned, shipped = Weights.read(weights_path).record, Weights.read().record
    assert tuned["runs"][-1]["settings"]["learning_rate"] == 1e-4
    assert len(tuned["singers"]) == len(shipped["singers"]) + 2
    assert {"my voices", "my instruments", "my instrumentals"} <= set(tuned["files"])
    input_path, outputs = str(stems / "Singer 0 - Song" / "vocals.wav"), set()
    for name, options in {"shipped": [], "tuned": ["--weights", str(weights_path)]}.items():
        assert main(["separate", input_path, "-o", str(tmp_path / name), *options]) == 0
        outputs.add((tmp_path / name / "vocals" / "vocals.wav").read_bytes())
    assert len(outputs) == 2


def read_comparison(directory):
    with (directory / "curves.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["stage"] == "comparison"]
    return {row["measure"]: float(row["value"]) for row in rows}


def test_worse_fine_tuning_returns_starting_weights(run_training, tmp_path, caplog):
    start_path = tmp_path / "start.safetensors"
    replace(Weights.read(), cascade=None).save(start_path)
    options = {"start_from": start_path, "loss": lambda *args: -compute_mask_only_loss(*args)}
    settings = {"steps": 2, "batch": 1, "frames": 32, "fusion_steps": 0}
    with caplog.at_level("INFO", "sepmelody"):
        weights_path = run_training(tmp_path / "run", options, learning_rate=1.0, **settings)
    assert weights_path.read_bytes() == start_path.read_bytes()
    assert caplog.text.index("Starting weights") < caplog.text.index("prior, step 2")
    assert "95% interval" in caplog.text and "Writing the starting weights" in caplog.text
    comparison = read_comparison(tmp_path / "run")
    assert comparison["separation_sdr_after"] < comparison["separation_sdr_before"] - 1
    run_training(tmp_path / "run", options, allow_worse=True, **settings)
    assert read_last_run(weights_path)["settings"]["learning_rate"] == 1.0  # from the checkpoint
    assert read_comparison(tmp_path / "run") == comparison


def test_better_fine_tuning_returns_trained_weights(run_training, tmp_path):
    settings = {"batch": 2, "frames": 32, "depth": 0, "fusion_steps": 0, "checkpoint_every": 100}
    start_path = run_training(tmp_path / "start", steps=0, **settings)
    options = {"start_from": start_path}
    weights_path = run_training(tmp_path, options, steps=25, learning_rate=0.02, **settings)
    run, comparison = read_last_run(weights_path), read_comparison(tmp_path)
    assert run["steps"] == 25 and comparison["validation_loss_high"] < 0
    expected = run["scores"]["prior"]["validation_loss"]
    assert comparison["validation_loss_after"] == pytest.approx(expected, abs=0.01)
    assert read_last_run(start_path)["settings"]["learning_rate"] == 3e-3


def test_change_interval_matches_paired_t_test():
    before, after = np.random.default_rng(0).normal(size=(2, 9))
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert Change.from_scores(before, after)[2:] == pytest.approx((*expected, 9))
    assert "no interval" in str(Change.from_scores(before[:1], after[:1]))


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (1.0, []),
        (1.1, ["validation_loss"]),
        (0.9, ["separation_sdr"]),
        (np.nan, ["validation_loss", "separation_sdr"]),
    ],
)
def test_worse_metrics_follow_each_direction(after, expected):
    changes = dict.fromkeys(["validation_loss", "separation_sdr"], Change(1.0, after, -1, 1, 9))
    assert find_worse_metrics(changes) == expected


def test_cascade_is_trained_but_not_run_in_fusion_stage(run_training, tmp_path, monkeypatch):
    settings = {"cascade": True, "steps": 1, "batch": 1, "frames": 32, "learning_rate": 0.1}
    cascade = Weights.read(run_training(tmp_path, fusion_steps=0, **settings)).cascade
    assert cascade.high_band.output.weight.any()
    for refiner_type in (PhaseRefiner, LowBandRefiner, HighBandRefiner):
        monkeypatch.setattr(refiner_type, "forward", lambda *_: pytest.fail("A refiner ran."))
    assert read_last_run(run_training(tmp_path, **settings))["scores"]["fusion"]


def test_run_resumes_after_shipped_weights_gain_cascade(run_training, tmp_path, monkeypatch):
    shipped_path = tmp_path / "shipped.safetensors"
    monkeypatch.setattr("sepmelody.prior.weights.SHIPPED", shipped_path)
    for steps, cascade in enumerate([None, RefinerCascade()], 1):
        Weights(PriorNetwork(8, 0), LinearFusion(), {"runs": []}, cascade).save(shipped_path)
        settings = {"steps": steps, "depth": 0, "fusion_steps": 0, "batch": 1, "allow_worse": True}
        weights_path = run_training(tmp_path / "run", {"start_from": "shipped"}, **settings)
    assert read_last_run(weights_path)["steps"] == 2 and Weights.read(weights_path).cascade is None


def test_version_1_checkpoint_resumes(stems, cache_directory, tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "version_1", tmp_path / "run")
    before = Checkpoint.from_file(directory / "prior.checkpoint")
    options = [*SMALL_OPTIONS, "--learning-rate", "0.02", "--width", "8", "--steps", "32"]
    options += ["--cache", str(cache_directory)]
    assert main(["train", str(stems), "-o", str(directory), *options]) == 0
    after = Checkpoint.from_file(directory / "prior.checkpoint")
    assert (before.step, after.step) == (30, 32)
    update = after.network["prior.mask_in.weight"] - before.network["prior.mask_in.weight"]
    assert 0 < update.abs().max() < 0.01
    prior = Weights.read(directory / "weights.safetensors").prior
    assert prior.depth > 0 and prior.refiner.write.weight.any()
    assert after.identity["validation"] == ["Singer 2 - Song"]  # the one missing from its record
    original = (FIXTURE_DIRECTORY / "version_1" / "weights.safetensors").read_bytes()
    assert (directory / "kept" / "weights.safetensors").read_bytes() == original


def test_version_2_checkpoints_load_completely():
    for name, prefix in (("prior", "prior."), ("fusion", "")):
        path = FIXTURE_DIRECTORY / "version_2" / f"{name}.checkpoint"
        checkpoint = Checkpoint.from_file(path)
        assert all(key.startswith(prefix) for key in checkpoint.network)
        loaded = {f"network/{k.removeprefix(prefix)}": v for k, v in checkpoint.network.items()}
        loaded |= {f"optimiser/{key}": value for key, value in checkpoint.optimizer.items()}
        torch.testing.assert_close(loaded, load_file(path), atol=0, rtol=0)


def test_version_2_checkpoint_resumes_with_its_moments(run_training, tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "version_2", tmp_path / "run")
    before = Checkpoint.from_file(directory / "prior.checkpoint")
    # The synthetic tracks are not bit-identical on every platform.
    monkeypatch.setattr(TrainingData, "hash_tracks", lambda _: before.identity["data"])
    with pytest.raises(SettingsError, match="differs in cascade"):
        run_training(directory, depth=0, steps=5, cascade=True)
    run_training(directory, depth=0, steps=5)
    after = Checkpoint.from_file(directory / "prior.checkpoint")
    assert (before.step, after.step, after.optimizer["adam.0.step"]) == (4, 5, 5)
    assert after.optimizer.keys() == before.optimizer.keys()
    update = after.network["prior.mask_in.weight"] - before.network["prior.mask_in.weight"]
    assert 0 < update.abs().max() < 0.001


def test_script_without_main_guard_trains_with_workers(stems, cache_directory, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    process = run_python("script.py", stems, cache_directory, cwd=tmp_path)
    assert (process.returncode, process.stdout) == (0, "started\n"), process.stderr
    assert read_last_run(tmp_path / "output" / "weights.safetensors")["steps"] == 2


class LinearNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = nn.Linear(features.SPECTRUM_FEATURES, 1)

    def forward(self, inputs, valid=None, *, with_mask=True, known_f0=None):
        mask = self.mask(inputs.spectrum)[..., 0].float()
        return Prediction(mask[..., : features.PITCHES + 1], mask, mask, 0 * inputs.treble[..., 0])


def compute_mask_only_loss(prediction, targets):
    return mask_loss(prediction.mask, targets.mask)


def test_custom_network_trains_with_custom_loss(run_training, song, tmp_path):
    network = LinearNetwork()
    initial = network.mask.weight.clone().half().float()
    weights_path = run_training(tmp_path, {"network": network, "loss": compute_mask_only_loss})
    assert not torch.equal(Weights.read(weights_path, LinearNetwork()).prior.mask.weight, initial)
    prior = LearnedPrior(str(weights_path), network=LinearNetwork())
    separation = sepmelody.separate(song.mixture, model=sepmelody.SourceFilter(pitch_prior=prior))
    assert separation.vocals.samples.any()
    with pytest.raises(FormatError, match=r"is for the network .*LinearNetwork"):
        Weights.read(weights_path)


def test_two_processes_average_gradients(run_training, stems, cache_directory, tmp_path):
    single_weights_path = run_training(tmp_path / "single", steps=2, fusion_steps=0)
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = ["-m", "sepmelody", "train", stems, "-o", tmp_path / "distributed", *SMALL_OPTIONS]
    options = ["--cache", cache_directory, "--steps", 2, "--width", 8, "--device", "cpu"]
    process = run_python(*torchrun.split(), *command, *options)
    assert process.returncode == 0, process.stderr
    single = Checkpoint.from_file(tmp_path / "single" / "prior.checkpoint")
    distributed = Checkpoint.from_file(tmp_path / "distributed" / "prior.checkpoint")
    assert distributed.step == 2 and read_last_run(single_weights_path)["steps"] == 2
    # Rank 0 has the same batches as the single process, so only rank 1 can cause a difference.
    key = "prior.mask_out.weight"
    assert not torch.allclose(single.network[key], distributed.network[key], atol=1e-5, rtol=0)


def test_hydra_instantiates_custom_network_and_loss(stems, cache_directory, tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_MODULE)
    settings = "steps=1 batch=1 frames=32 fusion_steps=0 workers=0 minutes=5".split()
    process = run_python(
        *("-m", "sepmelody.run", "--config-name", "train", f"dataset.root='{stems}'"),
        *("results=priors", f"cache='{cache_directory}'"),
        *(f"training.{setting}" for setting in settings),
        "++network={_target_:custom.Network,depth:0}",
        "++loss={_target_:custom.constant_loss,_partial_:true}",
        cwd=tmp_path,
    )
    assert process.returncode == 0, process.stderr + process.stdout
    (path,) = tmp_path.glob("priors/*/prior.checkpoint")
    checkpoint = Checkpoint.from_file(path)
    assert (checkpoint.identity["network"], checkpoint.scores["loss"]) == ("custom.Network", 7)
    events = EventAccumulator(str(path.with_name("tensorboard"))).Reload().Scalars("prior/loss")
    assert [(event.step, event.value) for event in events] == [(1, 7)]
