"""Opt-in, as root: tests/slurm/with-slurm python -m pytest tests/sweeps/test_slurm.py"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_python, wait_until

from sepmelody import load_results

pytestmark = pytest.mark.skipif("SEPMELODY_TEST_SLURM" not in os.environ, reason="needs with-slurm")
CLUSTER = ["cluster=slurm", "hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=1"]


def read_queue(output_format="%i"):
    command = ["squeue", "--noheader", "--array", f"--format={output_format}"]
    return subprocess.check_output(command, text=True)


def test_cancelled_sweep_loses_only_running_tracks(sweep_arguments):
    arguments = [*sweep_arguments, *CLUSTER, "shards=2", "separator.pause=6", "device=cpu"]
    launcher = subprocess.Popen([sys.executable, *arguments])
    try:
        wait_until(lambda: list(Path("out").glob("*/*/*.json")))
        assert len(read_queue().split()) == 2 and "gpu:1" in read_queue("%b")
    finally:
        subprocess.run(["scancel", "--me"], check=True)
        launcher.kill()  # simulates a dropped connection
        launcher.wait()
    wait_until(lambda: not read_queue())
    times = {path: path.stat().st_mtime_ns for path in Path("out").glob("*/*/*.json")}
    assert 0 < len(times) < 4

    assert run_python(*arguments, timeout=120).returncode == 0
    assert list(load_results("out")["status"]) == ["done"] * 4
    assert all(path.stat().st_mtime_ns == time for path, time in times.items())
    assert len(Path("calls").read_text().split()) <= 6


def test_training_runs_as_slurm_job(sweep_directory):
    settings = [f"training.{x}" for x in ("steps=1", "batch=2", "width=8", "fusion_steps=0")]
    arguments = ["-m", "sepmelody.run", "--config-name=train", "dataset.root=data", "device=cpu"]
    assert (
        run_python(*arguments, *CLUSTER, *settings, cwd=sweep_directory, timeout=120).returncode
        == 0
    )
    assert len(list(sweep_directory.glob("results/train-*/weights.safetensors"))) == 1
    assert len(list(sweep_directory.glob("results/logs/*/.submitit/*/*_log.out"))) == 1
