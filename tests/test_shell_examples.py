"""The manual's shell examples run, in the order of each page, on small synthetic inputs.

A command that needs a microphone, a cluster, a GPU or a download is only parsed.
"""

import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import write_track, write_wav

import sepmelody
import sepmelody.run
from sepmelody.cli import build_parser, main
from sepmelody.io.encode import save_audio

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands that create the inputs of a page's examples.
SETUP_COMMANDS = {
    "results": "python -m sepmelody.run -m separator=mixture,rpca dataset=folder "
    "dataset.root=references results=OUT",
}
# Later arguments override earlier ones, so these shorten the long-running examples.
TRAIN_OPTIONS = ["--steps=1", "--batch=1", "--frames=32", "--fusion-steps=0", "--workers=0"]
SWEEP_OVERRIDES = ["limit=1", "hydra/job_logging=none", "hydra/hydra_logging=none"]


def parse_commands(script):
    lines = script.replace("\\\n", " ").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


def read_commands(page):
    return parse_commands("".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A directory with every file that the examples name."""
    root, song = tmp_path_factory.mktemp("inputs"), sepmelody.example(4, seed=1)
    for name in ("song.mp3", "lied.mp3", "Music/track.flac"):
        save_audio(root / name, song.mixture)
    for name in ("hum.m4a", "solos/solo.wav", "separated/htdemucs/track/vocals.wav"):
        save_audio(root / name, song.vocals)
    save_audio(root / "bands/band.wav", song.accompaniment)
    for singer in ("ann", "bo"):
        for directory in ("stems", "references", "other-tool", "DIR"):
            write_track(root / directory / f"{singer} - song", song)
    for clip in ("annar_1_01", "bug_1_01", "fdps_1_01"):
        channels = [song.accompaniment.numpy()[0], song.vocals.numpy()[0]]
        write_wav(root / "DIR" / "Wavfile" / f"{clip}.wav", channels)
    for name in ("musdb18/test/A - B", "musdb18/train/Leaf - Summerghost"):
        write_track(root / name, song)
    write_track(root / "demucs-out/Leaf - Summerghost", song)
    (root / "DIR1").symlink_to("DIR")
    (root / "DIR2").symlink_to("musdb18")
    for name in ("truth.csv", "reference.csv", "melody.csv"):
        np.savetxt(
            root / name, np.column_stack([song.melody.times, song.melody.f0_hz]), "%.3f", ","
        )
    return root


def run_sepmelody(arguments):
    options = build_parser().parse_args(arguments)
    if getattr(options, "listen", False):
        return
    if getattr(options, "lyrics", None):  # the speech model is a download
        arguments = shlex.split(re.sub(r"--(lyrics\S*|language) \S+", "", shlex.join(arguments)))
    assert main([*arguments, *(TRAIN_OPTIONS if arguments[0] == "train" else [])]) == 0


def run_sweep(arguments, monkeypatch):
    text = shlex.join(arguments)
    if "--config-name train" in text:
        arguments = [*arguments, "--cfg=job"]  # composes the config without running it
    else:
        arguments = shlex.split(re.sub(r"n_trials=\d+", "n_trials=1", text)) + SWEEP_OVERRIDES
        if "dataset=" not in text:
            arguments += ["dataset.count=2", "dataset.seconds=4"]
    monkeypatch.setattr(sys, "argv", ["run", *arguments])
    monkeypatch.setattr("sepmelody.sweeps.sweep._planned_jobs", {})
    sepmelody.run.main()


def run_command(command, monkeypatch):
    match command:
        case ["sepmelody", *arguments]:
            run_sepmelody(arguments)
        case ["python", "-m", "sepmelody.run", *arguments]:
            run_sweep(arguments, monkeypatch)
        case ["torchrun", *arguments]:
            build_parser().parse_args(arguments[arguments.index("sepmelody") + 1 :])
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", *arguments]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = re.findall(r"\w+(?=[\w,]*\])", " ".join(arguments))
            assert set(extras) <= project["optional-dependencies"].keys()
        case ["python", "-m", script, *_] | ["python", script, *_] | [script, *_]:
            assert (ROOT / script).exists()


@pytest.mark.parametrize("page", list(filter(read_commands, PAGES)), ids=lambda page: page.stem)
def test_page_commands_succeed(page, inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # A code block is a file if the line that introduces it names one.
    pattern = r"`([\w/]+\.(?:py|yaml))`[^`\n]*:\n\n```(?:python|yaml)\n(.*?)```"
    for name, content in re.findall(pattern, page.read_text(), re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    for command in parse_commands(SETUP_COMMANDS.get(page.stem, "")) + read_commands(page):
        print("$", shlex.join(command))  # identifies the failing command in the captured output
        run_command(command, monkeypatch)
