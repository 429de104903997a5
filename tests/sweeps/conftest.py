import importlib
import sys

import pytest
from helpers import write_track

import sepmelody

PLUGIN_SOURCE = """
import os, pathlib, time
from sepmelody import Audio
from my_gain import GAIN

def separate(mixture, pause=0.0):
    with open("calls", "a") as calls:
        print(os.getpid(), file=calls)
    if pathlib.Path(f"fail {mixture.duration:g}").exists():
        raise RuntimeError("<b>broken</b>")
    time.sleep(pause)
    return Audio(mixture.samples * GAIN, mixture.sample_rate)
"""


@pytest.fixture
def sweep_directory(tmp_path):
    """A working directory with a plug-in, its config, and four tracks of 3 to 4.5 s."""
    (tmp_path / "my_separator.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "my_gain.py").write_text("GAIN = 0.5\n")
    (tmp_path / "conf" / "separator").mkdir(parents=True)
    config = "_target_: my_separator.separate\npause: 0.0\n"
    (tmp_path / "conf" / "separator" / "mine.yaml").write_text(config)
    for index in range(4):
        write_track(tmp_path / "data" / f"t{index}", sepmelody.example(3 + index / 2, seed=index))
    return tmp_path


@pytest.fixture
def run_benchmark(sweep_directory, monkeypatch):
    """Runs one setting in this process, inside ``sweep_directory``, and reimports its plug-ins."""
    monkeypatch.chdir(sweep_directory)
    monkeypatch.syspath_prepend(sweep_directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_plugins():
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def run_setting(*overrides):
        unload_plugins()
        defaults = ("dataset=folder", "dataset.root=data", "results=out", "separator=mine")
        return sepmelody.benchmark(*defaults, *overrides, config_dir="conf")

    yield run_setting
    unload_plugins()


@pytest.fixture
def sweep_arguments(sweep_directory, monkeypatch):
    """Enters ``sweep_directory``, and returns the Python arguments that sweep its plug-in."""
    monkeypatch.chdir(sweep_directory)
    options = ["--config-dir", "conf", "dataset=folder", "dataset.root=data", "results=out"]
    return ["-m", "sepmelody.run", "-m", *options, "separator=mine"]
