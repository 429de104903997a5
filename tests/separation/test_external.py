"""The separator that runs an external command, tested with a small program."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_track, write_wav

import sepmelody
from sepmelody import Audio, ExternalCommand
from sepmelody.cli import main
from sepmelody.errors import AudioError, SettingsError
from sepmelody.metrics.melody import score_melody
from sepmelody.pipeline import Pipeline

# Usage: tool.py INPUT OUTPUT TEMPLATE [VOCALS_FILE]. It writes fixed fractions of its input,
# clipped to full scale, or copies VOCALS_FILE.
TOOL_SOURCE = """
import pathlib, sys, soundfile
source, output, template, *vocals_file = sys.argv[1:]
source = pathlib.Path(source)
(source,) = source.iterdir() if source.is_dir() else [source]
samples, rate = soundfile.read(vocals_file[0] if vocals_file else source)
gains = {"Vocals": 1} if vocals_file else {"Vocals": 0.4, "Drums": 0.3, "Bass": 0.2, "Other": 0.1}
for stem, gain in gains.items():
    path = pathlib.Path(output, template.replace("SONG", source.stem).replace("STEM", stem))
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, gain * samples.clip(-1, 1), rate, "FLOAT")
"""
MIXTURE = Audio(torch.rand(1, 4000, generator=torch.Generator().manual_seed(0)) * 3 - 1.5, 8000)


@pytest.fixture
def tool(tmp_path):
    (path := tmp_path / "my tool.py").write_text(TOOL_SOURCE)
    return [sys.executable, str(path)]


def create_command(source, **options):
    return ExternalCommand([sys.executable, "-c", source, "{input}", "{output}"], **options)


@pytest.mark.parametrize(
    ("source", "template"),
    [
        ("{input_directory}", "SONG/STEM.wav"),  # msst
        ("{input}", "SONG_(STEM)_model_bs_roformer_ep_317_sdr_12.wav"),  # audio-separator
        ("{input}", "STEM.wav"),
    ],
)
def test_stems_of_mixture_above_full_scale_are_read(tool, source, template):
    command = ExternalCommand([*tool, source, "{output}", template])
    estimate = Pipeline.of(command, "cpu").compute_estimate(MIXTURE)
    actual = {"vocals": estimate.vocals, "accompaniment": estimate.accompaniment, **estimate.stems}
    gains = {"vocals": 0.4, "accompaniment": 0.6, "drums": 0.3, "bass": 0.2, "other": 0.1}
    assert actual.keys() == gains.keys()
    for name, gain in gains.items():
        torch.testing.assert_close(actual[name].samples, gain * MIXTURE.samples)


def test_arguments_are_passed_verbatim_and_files_are_removed(tmp_path):
    texts = ["$HOME; a | b > c", "*", "{instr}", "--to={output}"]
    source = "import sys; print(sys.argv[2:]); sys.exit(1)"
    line = shlex.join([sys.executable, "-c", source, "{input}", *texts])
    with pytest.raises(AudioError) as error:
        sepmelody.separate(MIXTURE, model=line)
    prefix, _, output_directory = str(error.value).removesuffix("']").partition("'--to=")
    assert prefix.endswith(str(texts[:3])[:-1] + ", ")
    assert output_directory.endswith("output") and not Path(output_directory).parent.exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import sys; print('no checkpoint'); sys.exit(3)", r"status 3\..*\nno checkpoint"),
        ("pass", "wrote nothing"),
        ("import sys; open(sys.argv[2] + '/a.wav', 'w')", r"wrote a\.wav .* no vocals"),
    ],
)
def test_failure_names_its_cause(source, message):
    with pytest.raises(AudioError, match=message):
        create_command(source)(MIXTURE)


@pytest.mark.skipif(os.name == "nt", reason="signal 0 is POSIX")
def test_timeout_terminates_program():
    source = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    with pytest.raises(AudioError, match="exceeded timeout_s=2") as error:
        create_command(source, timeout_s=2)(MIXTURE)
    with pytest.raises(ProcessLookupError):
        os.kill(int(str(error.value).split()[-1]), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tool {input} {output}", "Use a list"),
        ([sys.executable, "{input}"], "must contain"),
        ([sys.executable, "{output}"], "must contain"),
        ([sys.executable, {"input": None}, "{output}"], "quote it"),
        (["./missing", "{input}", "{output}"], "not an executable"),
    ],
)
def test_invalid_command_is_rejected(arguments, message):
    with pytest.raises(SettingsError, match=message):
        ExternalCommand(arguments)


def test_stems_feed_melody_score_and_voices(tool, tmp_path):
    song = sepmelody.example(4, seed=1)
    path = write_wav(tmp_path / "-a (Vocals).wav", song.mixture.numpy())
    vocals_path = write_wav(tmp_path / "known.wav", song.vocals.numpy())
    line = shlex.join([*tool, "{input}", "{output}", "SONG_STEM.wav", str(vocals_path)])
    result = sepmelody.transcribe(path, model=line)
    assert score_melody(song.melody, result.melody)["raw_pitch_accuracy"] > 0.9
    assert "<pitch>" in result.musicxml
    assert not Pipeline.of(line).provenance.inputs_hash  # the program can change without notice
    options = [f"--out={tmp_path / 'out'}", f"--separator={line}", "--split-vocals"]
    assert main(["separate", str(path), *options]) == 0
    voices = [sepmelody.load(*tmp_path.glob(f"out/*/{x}.wav")) for x in ("lead", "backing_vocals")]
    np.testing.assert_allclose(sum(x.numpy() for x in voices), song.vocals.numpy(), atol=1e-4)


def test_sweep_runs_command_and_reruns_after_its_file_changes(tool, tmp_path):
    write_track(tmp_path / "data" / "a", sepmelody.example(4, seed=1))
    arguments = [*tool, "{input}", "{output}", "STEM.wav"]
    (path := tmp_path / "conf" / "separator" / "tool.yaml").parent.mkdir(parents=True)
    path.write_text(f"_target_: sepmelody.ExternalCommand\narguments: {arguments}\n")
    overrides = ["dataset=folder", f"dataset.root={tmp_path}/data", f"results={tmp_path}/out"]
    scores = []
    for gain in ("0.4", "0.0"):
        Path(tool[1]).write_text(TOOL_SOURCE.replace("0.4", gain))
        rows = sepmelody.benchmark("separator=tool", *overrides, config_dir=tmp_path / "conf")
        scores += rows["vocals_sdr_plain"].tolist()
    assert scores[0] > 1 and scores[1] == 0
