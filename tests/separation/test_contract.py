"""The separator contract, for every registered separator and for plug-ins."""

import json
import sys
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from helpers import generate_tone, run_python, write_wav
lazy from demucs.api import Separator
lazy from hydra.core.config_store import ConfigStore
lazy from safetensors.torch import save_file

import sepmelody
from sepmelody import Audio, Estimate, Melody, Needs, SourceFilter
from sepmelody.cli import main
from sepmelody.datasets.track import Song
from sepmelody.dsp.resample import resample
from sepmelody.errors import AnnotationError, AudioError, SettingsError, describe_failure
from sepmelody.melody.segments import VoicingSegmenter
from sepmelody.metrics.melody import score_melody
from sepmelody.metrics.separation import compute_sdr
from sepmelody.pipeline import Pipeline
from sepmelody.prior.learned import LearnedPrior
from sepmelody.prior.weights import SHIPPED
from sepmelody.separation.baselines import RPCA, RepetSim
from sepmelody.separation.demucs import HTDemucs
from sepmelody.separation.presets import PRESETS
from sepmelody.separation.registry import BUILT_IN_SEPARATORS, create_separator, list_separators
from sepmelody.types import Note
lazy from sepmelody.sweeps.configs import get_config_directory, register_configs

PLUG_IN = """
from sepmelody import Audio

def halve_samples(mixture):
    return Audio(mixture.samples / 2, mixture.sample_rate)

def apply_gain(mixture, gain):
    return gain * mixture.samples

class Quarter:
    def __call__(self, mixture):
        return mixture.numpy() / 4

def look_up_name(mixture, piece):
    return {"good": mixture}[piece.name]
"""


def create_small_demucs():
    network = pytest.importorskip("demucs.htdemucs").HTDemucs
    sources = ["drums", "bass", "other", "vocals"]
    return network(sources, channels=8, t_layers=1, segment=1).eval()


@cache
def create_test_separator(name):
    """Return a registered separator. HT Demucs is a small network with random weights."""
    entry = list_separators()[name]
    separator = create_separator(entry.import_target() if entry.needs_references else name)
    if name == "htdemucs":
        vars(separator)["network"] = create_small_demucs()
    return separator


@pytest.mark.parametrize(
    ("sample_rate", "channels", "duration_s"), [(22_050, 2, 1.5), (8000, 3, 0.01)]
)
@pytest.mark.parametrize("name", list_separators())
def test_registered_separator_satisfies_contract(song, name, sample_rate, channels, duration_s):
    def crop_excerpt(audio):
        samples = resample(audio, sample_rate).samples.repeat(2, 1)[:channels, 3 * sample_rate :]
        return Audio(samples[:, : int(duration_s * sample_rate) + 1].contiguous(), sample_rate)

    reference = Song(*map(crop_excerpt, (song.mixture, song.vocals, song.accompaniment)))
    mixture = reference.mixture.samples.clone()
    pipeline = Pipeline.of(create_test_separator(name), "cpu")
    estimate = pipeline.compute_estimate(reference.mixture, truth=reference)
    assert torch.equal(reference.mixture.samples, mixture)
    assert estimate.vocals.sample_rate == estimate.accompaniment.sample_rate == sample_rate
    torch.testing.assert_close(estimate.vocals.samples + estimate.accompaniment.samples, mixture)
    if list_separators()[name].needs_references:
        with pytest.raises(SettingsError, match="requires references"):
            sepmelody.separate(reference.mixture, model=name)
        return
    transcription = sepmelody.transcribe(reference.mixture, model=pipeline.separator, device="cpu")
    assert torch.equal(transcription.separation.vocals.samples, estimate.vocals.samples)
    np.testing.assert_allclose(transcription.melody.times, np.arange(int(duration_s * 50) + 1) / 50)
    assert "<score-partwise" in transcription.musicxml


def test_commands_accept_every_sweep_separator_name():
    register_configs()
    files = [
        *ConfigStore.instance().list("separator"),
        *get_config_directory().glob("separator/*.yaml"),
    ]
    names = {str(file).rpartition("/")[2][:-5] for file in files if str(file).endswith(".yaml")}
    assert set(BUILT_IN_SEPARATORS) <= names
    assert {entry.preset for entry in BUILT_IN_SEPARATORS.values()} >= set(PRESETS)
    requires_references = {"oracle", "true_pitch", "true_segments", "lyrics"}
    for name in names - requires_references:
        assert callable(create_separator(name))


def test_melody_and_score_use_separator_vocals(song, tmp_path):
    path = write_wav(tmp_path / "a.wav", song.mixture.numpy())
    output_directory = tmp_path / "out"
    options = ["--separator", "repet_sim", "--stems", f"-o{output_directory}"]
    assert main(["transcribe", str(path), *options]) == 0
    expected = create_separator("repet_sim")(song.mixture)
    torch.testing.assert_close(
        sepmelody.load(output_directory / "a" / "vocals.wav").samples, expected.samples
    )
    assert (output_directory / "a" / "score.musicxml").read_text().count("<pitch>") > 5

    other = sepmelody.example(8, seed=2)
    melody = sepmelody.extract_melody(song.mixture, model=lambda mixture: other.vocals)
    assert score_melody(other.melody, melody)["raw_pitch_accuracy"] > 0.9


def test_separator_annotations_take_precedence(song):
    melody = Melody.from_f0(np.arange(800) / 100, np.where(np.arange(800) < 400, 220.0, 0))
    notes = [Note(0, 2.2, 57.1), Note(2, 4, 59)]

    def annotate_song(mixture):
        return Estimate(mixture, melody=melody, segments=[(0, 4)], notes=notes)

    transcription = sepmelody.transcribe(song.mixture, model=annotate_song)
    assert transcription.notes == [(0, 2, 57), (2, 4, 59)]
    assert transcription.separation.segments == [(0, 4)]
    assert transcription.melody.voiced.sum() == 200
    np.testing.assert_allclose(transcription.melody.f0_hz[:200], 220)
    overridden = sepmelody.separate(
        song.mixture, model=annotate_song, pitch=song.melody, segments=[(1, 8)]
    )
    np.testing.assert_allclose(overridden.segments, [(1, 8)], atol=0.02)
    assert overridden.melody.voiced[250:].any()
    melody_only = sepmelody.extract_melody(
        song.mixture, model=lambda mixture: Estimate(melody=melody)
    )
    assert np.array_equal(melody_only.voiced, transcription.melody.voiced)
    with pytest.raises(SettingsError, match="no stems"):
        sepmelody.separate(song.mixture, model=lambda mixture: Estimate(melody=melody))


def test_user_segments_gate_any_separator(song):
    estimate = sepmelody.separate(song.mixture, model="mixture", segments=[(3, 5)])
    vocals = estimate.vocals.samples
    assert not vocals[:, :47_000].any() and not vocals[:, 81_000:].any()
    assert torch.equal(vocals[:, 48_000:80_000], song.mixture.samples[:, 48_000:80_000] / 2)
    np.testing.assert_allclose(estimate.segments, [(3, 5)], atol=0.02)


@pytest.mark.parametrize(("requested", "channels", "call_count"), [(1, 2, 1), (2, 1, 1), (2, 5, 3)])
def test_input_is_converted_to_declared_needs(song, requested, channels, call_count):
    inputs = []

    def record_input(mixture):
        inputs.append((len(mixture.samples), mixture.sample_rate))
        return mixture

    record_input.needs = Needs(sample_rate=44_100, channels=requested)
    mixture = Audio(resample(song.mixture, 22_050).samples[:1].repeat(channels, 1), 22_050)
    estimate = Pipeline.of(partial(record_input), "cpu").compute_estimate(mixture)
    assert inputs == [(requested, 44_100)] * call_count
    assert compute_sdr(mixture.numpy(), estimate.vocals.numpy()) > 40


@pytest.mark.parametrize(
    ("separator", "cause"),
    [
        (lambda x: None, "NoneType"),
        (lambda x: x.samples * torch.nan, "NaN"),
        (lambda x: x.samples[:, :1000], "but the mixture is"),
    ],
)
def test_invalid_estimate_is_rejected(song, separator, cause):
    with pytest.raises(sepmelody.SepmelodyError, match=cause):
        sepmelody.separate(song.mixture, model=separator)


def test_source_filter_is_directly_callable(song, result):
    estimate = SourceFilter()(song.mixture)
    assert torch.equal(estimate.vocals.samples, result.vocals.samples)
    assert estimate.segments == result.segments


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    (tmp_path / "my_plug_in.py").write_text(PLUG_IN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    monkeypatch.delitem(sys.modules, "my_plug_in", raising=False)
    return write_wav(tmp_path / "good.wav", np.ones((1, 3000)))


@pytest.mark.parametrize(
    ("name", "gain"), [("my_plug_in:halve_samples", 0.5), ("my_plug_in.Quarter", 0.25)]
)
def test_plug_in_is_resolved_by_import_path(plug_in, name, gain):
    assert main(["separate", "good.wav", "--separator", name, "-o", "out"]) == 0
    assert (sepmelody.load("out/good/vocals.wav").samples == gain).all()


def test_plug_in_is_resolved_by_entry_point(plug_in, tmp_path, monkeypatch):
    (package := tmp_path / "mine-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    entry_points = (
        "[sepmelody.separators]\nquarter = my_plug_in:Quarter\nrpca = my_plug_in:halve_samples\n"
    )
    (package / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    assert (sepmelody.separate(plug_in, model="quarter").vocals.samples == 0.25).all()
    assert list_separators()["rpca"] == BUILT_IN_SEPARATORS["rpca"]


def test_plug_in_failure_does_not_stop_other_songs(plug_in, tmp_path, capsys):
    write_wav(tmp_path / "bad" / "mixture.wav", np.ones((1, 3000)))
    assert (
        main(["separate", "bad", "good.wav", "--separator", "my_plug_in:look_up_name", "-oout"])
        == 1
    )
    errors = capsys.readouterr().err
    assert "KeyError: 'bad'" in errors and "my_plug_in.py" in errors and "1 done" in errors


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--separator=nothing"], "repet_sim"),
        (["--separator="], "repet_sim"),
        (["--separator=true_pitch"], "only sweeps"),
        (["--separator=my_plug_in:absent"], "absent"),
        (["--separator=my_plug_in:apply_gain"], "gain"),
        (["--separator=rpca", "--preset=network"], "--preset"),
    ],
)
def test_invalid_separator_fails_before_writing(plug_in, tmp_path, capsys, options, cause):
    assert main(["separate", "good.wav", "-o", "out", *options]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("stem_path", "root"),
    [
        ("htdemucs/Juno/vocals.wav", ""),
        ("Juno/Vocals.WAV", "Juno"),
        ("1_Juno_(Vocals).wav", ""),
        ("Juno_(Vocals)_a model.wav", ""),
        ("Juno - vocals.wav", ""),
        ("anything.wav", "anything.wav"),
    ],
)
def test_precomputed_stems_are_located(song, tmp_path, stem_path, root):
    path = write_wav(tmp_path / "Juno.wav", song.mixture.numpy())
    vocals = write_wav(
        tmp_path / "stems" / stem_path, resample(song.vocals, 44_100).numpy(), 44_100
    )
    for distractor in ("no_vocals.wav", "backing_vocals.wav", "Other_vocals.wav"):
        write_wav(vocals.with_name(distractor), song.accompaniment.numpy())
    estimate = sepmelody.separate(path, model=tmp_path / "stems" / root)
    assert compute_sdr(song.vocals.numpy(), estimate.vocals.numpy()) > 30
    assert score_melody(song.melody, estimate.melody)["raw_pitch_accuracy"] > 0.9


def test_missing_mismatched_or_ambiguous_stems_are_rejected(song, tmp_path):
    path = write_wav(tmp_path / "a.wav", song.mixture.numpy())
    write_wav(tmp_path / "x" / "b" / "vocals.wav", sepmelody.example(8, seed=2).vocals.numpy())
    for root, cause in (("x", "no vocal stem for a"), ("x/b", "not a vocal stem of a")):
        with pytest.raises(AudioError, match=cause):
            sepmelody.separate(path, model=tmp_path / root)
    for tool in ("one", "two"):
        write_wav(tmp_path / "x" / tool / "a" / "vocals.wav", song.vocals.numpy())
    with pytest.raises(AudioError, match=r"one.* or .*two"):
        sepmelody.separate(path, model=tmp_path / "x")


def test_htdemucs_loads_hub_weights_and_matches_reference(song, tmp_path, monkeypatch):
    """The weights are random, and come from files in the hub's layout instead of a download."""
    network = create_small_demucs()
    arguments, options = network._init_args_kwargs
    class_path = "demucs.htdemucs.HTDemucs"
    metadata = {"klass": class_path, "args": json.dumps(arguments), "kwargs": json.dumps(options)}
    save_file(network.state_dict(), tmp_path / "one.safetensors", metadata)
    (tmp_path / "htdemucs.yaml").write_text("models: [one]")

    def download_file(repository, name):
        if repository != "adefossez/HTDemucs":
            raise OSError("not estimate")
        return str(tmp_path / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    for name in ("sphn", "lameenc"):  # demucs.api imports these, but uses them only for file I/O
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    mixture = Audio(resample(song.mixture, 44_100).samples[:, 100_000:170_000], 44_100)
    expected = Separator("htdemucs", device="cpu", shifts=0).separate_tensor(
        mixture.samples.clone()
    )
    estimate = Pipeline.of("htdemucs", "cpu").compute_estimate(mixture)
    actual = {"vocals": estimate.vocals, **estimate.stems}
    assert actual.keys() == expected[1].keys()
    for name, stem in actual.items():
        assert compute_sdr(expected[1][name].numpy(), stem.numpy()) > 30
    with pytest.raises(SettingsError, match=r"htdemucs_ft .* not estimate"):
        Pipeline.of(HTDemucs("htdemucs_ft")).load_weights()


@pytest.mark.parametrize("package", ["demucs", "einops", "julius"])
def test_htdemucs_error_names_install_command(tmp_path, package):
    (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    write_wav(tmp_path / "a.wav", generate_tone(1))
    options = ["--out=out", "--separator=htdemucs"]
    run = run_python("-m", "sepmelody", "separate", "a.wav", *options, cwd=tmp_path)
    assert run.returncode == 1
    assert (
        f"cannot import {package}. Install it with: pip install --no-deps demucs einops julius"
        in run.stderr
    )


def test_htdemucs_rejects_direct_call_at_wrong_sample_rate(song):
    with pytest.raises(AudioError, match="converts"):
        HTDemucs(None)(song.mixture)


def test_describe_failure_names_path_once(tmp_path):
    song = tmp_path / "a.wav"
    for cause in ("The estimated vocals have NaN.", f"{song}: is cut off."):
        assert describe_failure(song, AudioError(cause)).count(f"{song}: ") == 1


@pytest.mark.parametrize("annotations", [{"segments": (1, 2)}, {"pitch": ([0, 1], [220, 220])}])
def test_malformed_annotations_are_rejected(annotations):
    with pytest.raises(AnnotationError, match=f"{next(iter(annotations))} must be a file"):
        Pipeline.of("mixture", **annotations)


def test_quality_requires_a_separator_that_supports_it():
    assert Pipeline.of("wiener", quality="fast").separator.quality == "fast"
    for name, quality in (("karaoke", "fast"), ("source_filter", "good")):
        with pytest.raises(SettingsError, match=f"quality is '{quality}'"):
            Pipeline.of(name, quality=quality)


@pytest.mark.parametrize(
    ("name", "weights", "expected"),
    [
        ("source_filter", None, [SHIPPED]),
        ("karaoke", None, [SHIPPED]),
        ("classic", None, []),
        ("source_filter", "a.safetensors", [Path("a.safetensors")]),
        ("karaoke", "a.safetensors", [Path("a.safetensors")]),
    ],
)
def test_melody_extractor_lists_its_weights_files(name, weights, expected):
    paths = Pipeline.of(name, weights=weights).melody_extractor.weights_paths
    assert paths == [path.absolute() for path in expected]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--weights=empty", "directory without weights.safetensors"),
        ("--weights=missing", "No such file"),
        ("--separator=weights.safetensors", "--weights"),
        ("--separator=my_plug_in.py", "my_plug_in:FUNCTION"),
        ("--separator=my_plug_in.py:halve_samples", "my_plug_in:FUNCTION"),
        ("--separator=notes.txt", "audio suffix"),
        ("--separator=vocals.wav", "no such file"),
        ("--separator=missing/stems", "no such file"),
        ("--separator=no_vocals.wav", "is an accompaniment"),
        ("--separator=1_good_(Instrumental).wav", "is an accompaniment"),
    ],
)
def test_path_of_the_wrong_kind_is_explained(plug_in, tmp_path, capsys, option, cause):
    (tmp_path / "empty").mkdir()
    for name in ("notes.txt", "no_vocals.wav", "1_good_(Instrumental).wav"):
        (tmp_path / name).write_bytes(plug_in.read_bytes())
    assert main(["separate", "good.wav", "-o", "out", option]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("component", "overrides"),
    [
        (SourceFilter, {"spatial": "no"}),
        (SourceFilter, {"learn_gains": None}),
        (LearnedPrior, {"mask": "false"}),
        (VoicingSegmenter, {"threshold": 30}),
        (RepetSim, {"neighbours": 0}),
        (RPCA, {"iterations": 0}),
    ],
)
def test_invalid_component_setting_is_rejected(component, overrides):
    with pytest.raises(SettingsError, match=next(iter(overrides))):
        component(**overrides)


@pytest.mark.parametrize(("delay", "gain"), [(0, 1), (1, 1), (400, 1), (-250, 1), (0, 3), (9, 2)])
def test_precomputed_stem_is_aligned_and_scaled_to_the_mixture(song, tmp_path, delay, gain):
    samples = gain * torch.nn.functional.pad(song.vocals.samples, (delay, 0))
    path = write_wav(tmp_path / "vocals.wav", samples.numpy())
    estimate = Pipeline.of(path, "cpu").compute_estimate(song.mixture)
    assert compute_sdr(song.accompaniment.numpy(), estimate.accompaniment.numpy()) > 25


@pytest.mark.parametrize("sample_count", [1, 5, 16_000])
@pytest.mark.parametrize("gain", [0, 0.01])
def test_silent_or_faint_precomputed_stem_is_unchanged(song, tmp_path, sample_count, gain):
    mixture = Audio(song.mixture.samples[:, 9000:][:, :sample_count], 16_000)
    path = write_wav(tmp_path / "vocals.wav", gain * mixture.numpy())
    estimate = Pipeline.of(path, "cpu").compute_estimate(mixture)
    torch.testing.assert_close(estimate.vocals.samples, gain * mixture.samples)
