"""The model options and supplied parts reach the lead separator and the voice splitter."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_midi, write_wav

import sepmelody
from sepmelody import Audio, Melody
from sepmelody.cli import main
from sepmelody.io.annotations import read_melody, write_melody
from sepmelody.metrics.separation import compute_sdr
from sepmelody.pipeline import Pipeline
from sepmelody.separation.interface import Estimate
from sepmelody.separation.voices import LeadSeparator
from sepmelody.synth.singer import synthesize_singing
from sepmelody.types import Note

RATE = 16_000
OTHER_WEIGHTS = Path(__file__).parents[1] / "training/version_1/weights.safetensors"
NOTES = [Note(0.25, 1, 64), Note(1, 1.75, 67)]


def synthesize_voice(semitones, level, seed):
    notes = [note._replace(midi=note.midi + semitones) for note in NOTES]
    samples, _ = synthesize_singing(notes, 200, np.random.default_rng(seed))
    return torch.tensor(level * samples / samples.std()).float()[None]


@pytest.fixture(scope="module")
def stems(song):
    return {
        "lead": synthesize_voice(0.35, 0.1, seed=0),
        "backing_vocals": synthesize_voice(-4, 0.05, seed=1),
        "accompaniment": 0.3 * song.accompaniment.samples[:1, : 2 * RATE],
    }


@pytest.fixture
def midi_path(tmp_path):
    notes = [(2 * note.onset_s, 2 * note.offset_s, note.midi) for note in NOTES]
    write_midi(tmp_path / "part.mid", [(0, notes)])
    return tmp_path / "part.mid"


def run_sweep(directory, stems, *overrides):
    for name, samples in stems.items():
        write_wav(directory / f"data/song/{name}.wav", samples)
    dataset = ["dataset=folder", f"dataset.root={directory / 'data'}"]
    sepmelody.benchmark(*overrides, *dataset, f"results={directory / 'results'}")
    return sepmelody.load_results(directory / "results").iloc[0]


@pytest.mark.parametrize(
    "option",
    [f"--weights={OTHER_WEIGHTS}", "--segments=segments.txt", "--pitch=f0.csv"],
    ids=lambda option: option.partition("=")[0],
)
def test_lead_separator_applies_the_model_options(stems, option, tmp_path, monkeypatch):
    def run_separate(directory, *options):
        assert main(["separate", "song.wav", "--device=cpu", f"-o{directory}", *options]) == 0
        return sepmelody.load(f"{directory}/song/vocals.wav")

    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "song.wav", sum(stems.values()))
    Path("segments.txt").write_text("0\t1\tvocals\n")
    write_melody("f0.csv", Melody.from_f0(np.arange(200) / 100, np.full(200, 330.0)))
    vocals = run_separate("all_voices", option)
    estimate = Estimate(vocals, melody=read_melody("all_voices/song/melody.csv"))
    expected = sepmelody.split_vocals(estimate, device="cpu")[0].audio.numpy()
    # melody.csv is rounded, so the two splits are not identical.
    assert compute_sdr(expected, run_separate("lead", "--separator=lead", option).numpy()) > 40
    assert compute_sdr(expected, run_separate("lead", "--separator=lead").numpy()) < 30


def test_lead_separator_passes_the_quality_to_its_refiner():
    separator = Pipeline.of("lead", "cpu", quality="fast").separator
    assert isinstance(separator, LeadSeparator)
    assert separator.learned_stages["refiner"].quality == "fast"


@pytest.mark.parametrize(
    ("separator", "column"), [("lead", "vocals_sdr_plain"), ("voices", "stems_lead_sdr_plain")]
)
def test_sweeps_apply_the_weights(stems, separator, column, tmp_path):
    weights = f"separator.pitch_prior.weights={OTHER_WEIGHTS}"
    row = run_sweep(tmp_path, stems, f"separator={separator}", weights)
    lead = LeadSeparator().with_weights(OTHER_WEIGHTS)(Audio(sum(stems.values()), RATE)).vocals
    reference = stems["lead"] + stems["backing_vocals"] * (separator == "lead")
    assert row[column] == pytest.approx(compute_sdr(reference.numpy(), lead.numpy()), abs=0.01)


def test_sweep_scores_the_reference_parts(stems, tmp_path):
    # Without parts, the louder voice would be assigned to the lead.
    swapped = stems | {"lead": stems["backing_vocals"], "backing_vocals": stems["lead"]}
    row = run_sweep(tmp_path, swapped, "separator=voices", "separator.true_pitch=true")
    assert row["stems_lead_sdr_plain"] > 3 and row["stems_backing_vocals_sdr_plain"] > 9


def test_separate_refines_a_single_midi_part(stems, midi_path, tmp_path):
    song = write_wav(tmp_path / "song.wav", stems["lead"] + stems["accompaniment"])
    assert main(["separate", str(song), f"--pitch={midi_path}", f"-o{tmp_path / 'out'}"]) == 0
    assert (tmp_path / "out/song/lead.wav").exists()
    f0_hz = read_melody(tmp_path / "out/song/melody.csv").at(np.arange(0.4, 0.9, 0.02))
    assert np.median(69 + 12 * np.log2(f0_hz / 440)) == pytest.approx(64.35, abs=0.15)


def test_transcribe_takes_a_midi_file_as_the_pitch(stems, midi_path, tmp_path):
    song = write_wav(tmp_path / "song.wav", stems["lead"])
    options = [f"--pitch={midi_path}", "--stems", f"-o{tmp_path / 'out'}"]
    assert main(["transcribe", str(song), *options]) == 0
    f0_hz = read_melody(tmp_path / "out/song/melody.csv").at(np.array([0.6, 1.4]))
    np.testing.assert_allclose(69 + 12 * np.log2(f0_hz / 440), [64, 67], atol=0.1)


def test_backing_track_keeps_the_backing_vocals(stems, tmp_path):
    song = write_wav(tmp_path / "song.wav", stems["lead"] + stems["backing_vocals"])
    options = ["--separator=lead", "--backing", f"-o{tmp_path / 'out'}"]
    assert main(["transcribe", str(song), *options]) == 0
    backing = sepmelody.load(tmp_path / "out/song/backing.wav")
    assert compute_sdr(stems["backing_vocals"].numpy(), backing.numpy()) > 3
