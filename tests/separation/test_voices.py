"""Splitting vocals into a lead and backing vocals, or into supplied parts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import write_midi, write_wav

import sepmelody
from sepmelody import Audio, Melody
from sepmelody.cli import main
from sepmelody.datasets.directory import load_stem_directories
from sepmelody.errors import AnnotationError, SettingsError
from sepmelody.io.annotations import read_melody, write_melody
from sepmelody.metrics.separation import compute_sdr
from sepmelody.models.polyphony import VoiceSettings
from sepmelody.pipeline import voice_splitting
from sepmelody.separation.voices import split_voices
from sepmelody.synth.singer import synthesize_singing
from sepmelody.types import Note

RATE = 16_000
UPPER = [Note(0.25, 1, 64), Note(1, 2, 67), Note(2, 2.75, 69)]
LOWER = [Note(0.25, 1, 60), Note(1, 2, 63), Note(2, 2.75, 60)]


def synthesize_voice(notes, seed, level=0.1, detune=0.0):
    notes = [note._replace(midi=note.midi + detune) for note in notes]
    samples, f0_hz = synthesize_singing(notes, 300, np.random.default_rng(seed))
    samples = torch.tensor(level * samples / samples.std()).float()[None]
    return samples, Melody.from_f0(np.arange(300) / 100, f0_hz)


def measure_sdr(reference, voice):
    return compute_sdr(reference.numpy(), voice.audio.numpy())


def measure_cents_error(reference, estimate):
    expected, actual = reference.at(estimate.times), estimate.at(estimate.times)
    voiced = (expected > 0) & (actual > 0)
    assert voiced.sum() > 0.8 * (expected > 0).sum()
    return np.median(np.abs(1200 * np.log2(actual[voiced] / expected[voiced])))


@pytest.fixture(scope="module")
def harmony():
    return *synthesize_voice(UPPER, 0), *synthesize_voice(LOWER, 1, level=0.05)


@pytest.fixture(scope="module")
def duet():
    return *synthesize_voice(UPPER, 0, detune=0.35), *synthesize_voice(LOWER, 1, detune=-0.35)


@pytest.mark.parametrize("tracked_voice", ["lead", "backing"])
def test_backing_voice_is_detected_and_the_louder_voice_is_the_lead(harmony, tracked_voice):
    lead, lead_melody, backing, backing_melody = harmony
    part = lead_melody if tracked_voice == "lead" else backing_melody
    voices = split_voices(Audio(lead + backing, RATE), [part])
    torch.testing.assert_close(sum(voice.audio.samples for voice in voices), lead + backing)
    assert measure_sdr(lead, voices[0]) > 11  # the unsplit stem scores 6 dB
    assert measure_sdr(backing, voices[1]) > 5
    assert measure_cents_error(backing_melody, voices[1].melody) < 20


def test_solo_voice_leaves_the_backing_stem_silent(harmony):
    lead, melody = harmony[:2]
    backing = split_voices(Audio(lead, RATE), [melody])[1]
    assert backing.audio.samples.norm() < 0.01 * lead.norm()
    assert not backing.melody.voiced.any()


def test_stereo_position_improves_the_split(harmony):
    lead, melody, backing, _ = harmony
    mono = split_voices(Audio(lead + backing, RATE), [melody])[0]
    stereo = split_voices(Audio(lead + backing * torch.tensor([[1.41], [0]]), RATE), [melody])[0]
    assert measure_sdr(lead.expand(2, -1), stereo) > measure_sdr(lead, mono) + 1


def test_three_parts_give_three_stems(duet):
    third, third_melody = synthesize_voice([Note(0.25, 2.75, 54)], 2)
    stems = [duet[0], duet[2], third]
    voices = split_voices(Audio(sum(stems), RATE), [duet[1], duet[3], third_melody])
    assert min(map(measure_sdr, stems, voices, strict=True)) > 5  # the unsplit stem scores -3 dB


def test_midi_parts_are_refined_to_the_sung_pitch(duet, result, tmp_path):
    paths = [tmp_path / "upper.mid", tmp_path / "lower.mid"]
    for path, notes in zip(paths, (UPPER, LOWER), strict=True):
        write_midi(
            path, [(0, [(2 * n.onset_s + 0.12, 2 * n.offset_s + 0.12, n.midi) for n in notes])]
        )
    voices = sepmelody.split_vocals(replace(result, vocals=Audio(duet[0] + duet[2], RATE)), paths)
    for voice, stem, melody in zip(voices, duet[::2], duet[1::2], strict=True):
        assert measure_sdr(stem, voice) > 7
        assert measure_cents_error(melody, voice.melody) < 15  # the MIDI files are 35 cents off


@pytest.mark.parametrize("sample_count", [1, 700, 5000])
@pytest.mark.parametrize(("sample_rate", "channel_count"), [(1000, 1), (11_025, 2), (48_000, 6)])
def test_silence_and_short_input_give_finite_stems(
    result, sample_rate, channel_count, sample_count
):
    vocals = Audio(torch.zeros(channel_count, sample_count), sample_rate)
    for voice in sepmelody.split_vocals(replace(result, vocals=vocals)):
        assert torch.equal(voice.audio.samples, vocals.samples)


def test_blockwise_splitting_matches_a_single_block(harmony, result, monkeypatch):
    lead, melody, backing, _ = harmony
    separation = replace(result, vocals=Audio(lead + backing, RATE), melody=melody)
    expected = sepmelody.split_vocals(separation)
    monkeypatch.setattr(voice_splitting, "_BLOCK_FRAMES", 45)
    actual = sepmelody.split_vocals(separation)
    torch.testing.assert_close(sum(voice.audio.samples for voice in actual), lead + backing)
    assert measure_sdr(expected[1].audio.samples, actual[1]) > 25
    np.testing.assert_allclose(actual[1].melody.times, expected[1].melody.times)
    assert actual[1].melody.times[-1] == separation.vocals.duration


def test_invalid_parts_and_settings_are_rejected(result):
    with pytest.raises(AnnotationError, match="not ndarray"):
        sepmelody.split_vocals(result, [np.zeros(3)])
    with pytest.raises(AnnotationError, match="lasts"):
        sepmelody.split_vocals(result, Melody.from_f0([5000, 6000], [220, 220]))
    with pytest.raises(SettingsError, match="iterations"):
        VoiceSettings(iterations=0)


def test_lead_separator_keeps_the_backing_vocals_in_the_accompaniment(harmony):
    lead, _, backing, _ = harmony
    separation = sepmelody.separate(lead + backing, RATE, model="lead", device="cpu")
    assert compute_sdr(backing.numpy(), separation.accompaniment.numpy()) > 3


def test_separate_command_writes_one_stem_and_melody_per_voice(duet, tmp_path):
    song = write_wav(tmp_path / "song.wav", duet[0] + duet[2])
    directory, parts = tmp_path / "out/song", [tmp_path / "1.csv", tmp_path / "2.csv"]
    for path, melody in zip(parts, duet[1::2], strict=True):
        write_melody(path, melody)

    def run_separate(*options):
        assert main(["separate", str(song), "-o", str(directory.parent), *map(str, options)]) == 0
        return {path.stem: sepmelody.load(path).samples for path in directory.glob("*.wav")}

    run_separate()
    stems = run_separate("--split-vocals")
    torch.testing.assert_close(stems["lead"] + stems["backing_vocals"], stems["vocals"])
    reloaded = load_stem_directories(directory.parent)[0].load()
    torch.testing.assert_close(reloaded.vocals.samples, stems["vocals"])

    stems = run_separate("--pitch", parts[0], "--pitch", parts[1])
    assert set(stems) == {"vocals", "accompaniment", "voice_1", "voice_2"}
    torch.testing.assert_close(stems["voice_1"] + stems["voice_2"], stems["vocals"])
    for name, melody in zip(("melody.csv", "melody_2.csv"), duet[1::2], strict=True):
        assert measure_cents_error(melody, read_melody(directory / name)) < 15


def test_transcribe_rejects_repeated_pitch(tmp_path, caplog):
    song = write_wav(tmp_path / "song.wav", np.zeros((1, 100)))
    assert main(["transcribe", str(song), f"-o{tmp_path}", "--pitch=1.csv", "--pitch=2.csv"]) == 1
    assert "more than once" in caplog.text


def test_sweep_scores_each_voice_and_the_multipitch_estimate(harmony, song, tmp_path):
    stems = {"lead": harmony[0], "backing_vocals": harmony[2]}
    stems["accompaniment"] = 0.3 * song.accompaniment.samples[:1, :48_000]
    for name, samples in stems.items():
        write_wav(tmp_path / f"data/song/{name}.wav", samples)
    dataset = ["dataset=folder", f"dataset.root={tmp_path / 'data'}"]
    sepmelody.benchmark("separator=voices", *dataset, f"results={tmp_path / 'results'}")
    row = sepmelody.load_results(tmp_path / "results").iloc[0]
    assert row["stems_lead_sdr_plain"] > 9 and row["stems_backing_vocals_sdr_plain"] > 3
    assert row["voices_multipitch_accuracy"] > 0.7
