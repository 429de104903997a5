"""Singing statistics, and the tables of `sepmelody analyze`."""

import numpy as np
import pandas as pd
import pytest
from helpers import write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.melody.statistics import describe_singing, detect_vibrato
from sepmelody.settings import ModelSettings
from sepmelody.synth import oscillator
from sepmelody.synth.singer import synthesize_singing
from sepmelody.transcription import corpus
from sepmelody.types import Note

TIMES_S = np.arange(100) / 50


@pytest.mark.parametrize(("rate_hz", "extent_cents"), [(4.0, 15), (5.75, 50), (8.0, 150)])
def test_vibrato_is_measured_on_top_of_a_glide(rate_hz, extent_cents):
    midi = 60 + TIMES_S + extent_cents / 100 * np.sin(2 * np.pi * rate_hz * TIMES_S + 1)
    vibrato = detect_vibrato(midi)
    assert len(vibrato.times_s) == 76
    np.testing.assert_allclose(vibrato.rate_hz, rate_hz)
    np.testing.assert_allclose(vibrato.extent_cents, extent_cents)


@pytest.mark.parametrize(
    "midi",
    [60 + 2.0 * (TIMES_S > 1), 60 + np.random.default_rng(0).normal(0, 0.2, 100), TIMES_S * np.nan],
    ids=["note_change", "jitter", "silence"],
)
def test_aperiodic_pitch_is_not_vibrato(midi):
    assert not len(detect_vibrato(midi).times_s)


@pytest.mark.parametrize("sharpening", [0.0, 0.13])
@pytest.mark.parametrize("rate_hz", [5.0, 7.0, 8.0])
def test_narrow_vibrato_is_corrected_for_the_analysis_window(rate_hz, sharpening):
    cents = 25 * np.sin(2 * np.pi * rate_hz * np.arange(32_000) / 16_000)
    window = np.hanning(1024)
    cents = np.convolve(cents, window / window.sum(), "valid")[::320]
    midi = 60 + (cents[1:-1] - sharpening * np.diff(cents, 2)) / 100
    corrected, _ = describe_singing(midi, [], ModelSettings(sharpening=sharpening))
    assert describe_singing(midi, [])[0]["vibrato_extent_cents"] < 24.7
    assert corrected["vibrato_extent_cents"] == pytest.approx(25, abs=0.05)


def test_wide_vibrato_is_not_corrected():
    midi = 60 + 0.6 * np.sin(2 * np.pi * 7 * TIMES_S)
    statistics, _ = describe_singing(midi, [], ModelSettings())
    assert statistics["vibrato_extent_cents"] == pytest.approx(60)


def test_tuning_is_a_circular_mean_and_statistics_are_weighted_by_duration():
    notes = [Note(0, 1, 60.35), Note(1, 2, 62.55), Note(2, 8, 67.45)]
    statistics, table = describe_singing(np.full(400, 60.0), notes)
    expected = {
        "sung_s": 8,
        "tuning_cents": 45,
        "intonation_error_cents": 2.5,
        "range_semitones": 7.1,
        "median_midi": 67.45,
        "notes_per_s": 3 / 8,
    }
    assert {name: statistics[name] for name in expected} == pytest.approx(expected)
    np.testing.assert_allclose(table["intonation_cents"], [-10, 10, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("rate_hz", "extent_cents", "tuning_cents"), [(5, 60, -30), (6.5, 90, 20), (7, 25, 0)]
)
def test_generated_singing_over_accompaniment_is_measured_accurately(
    rate_hz, extent_cents, tuning_cents, song, tmp_path, monkeypatch
):
    def generate_regular_vibrato(frame_count, depth, rng):
        return depth * np.sin(2 * np.pi * rate_hz * np.arange(frame_count) / 100)

    monkeypatch.setattr(oscillator, "generate_vibrato", generate_regular_vibrato)
    pitches = np.array([60, 64, 67, 62, 65]) + tuning_cents / 100
    notes = [Note(0.2 + 1.5 * i, 1.6 + 1.5 * i, midi) for i, midi in enumerate(pitches)]
    rng, accompaniment = np.random.default_rng(0), song.accompaniment.numpy()
    vocals, _ = synthesize_singing(notes, 800, rng, vibrato_depth=extent_cents / 100)
    mixture = accompaniment + vocals * accompaniment.std() / vocals.std()
    row = sepmelody.analyze(write_wav(tmp_path / "song.wav", mixture), device="cpu").iloc[0]
    assert row["vibrato_rate_hz"] == pytest.approx(rate_hz, abs=0.2)
    assert row["vibrato_extent_cents"] == pytest.approx(extent_cents, rel=0.1)
    assert row["tuning_cents"] == pytest.approx(tuning_cents, abs=5)


@pytest.fixture
def music_directory(song, tmp_path):
    write_wav(tmp_path / "music/für $x_$.wav", song.mixture.numpy()[:, 32_000:80_000])
    return tmp_path / "music"


def test_analyze_command_reports_failures_and_resumes(music_directory, tmp_path, monkeypatch):
    write_wav(music_directory / "silence.wav", np.zeros((1, 8000)))
    (music_directory / "corrupt.mp3").write_text("not audio")
    (music_directory / "readme.txt").write_text("not audio")
    table_path = tmp_path / "table.csv"
    arguments = ["analyze", str(music_directory), "-o", str(table_path)]
    assert main(arguments) == 1
    corrupt, sung, silent = (row for _, row in pd.read_csv(table_path).iterrows())
    assert "corrupt.mp3" in corrupt["error"]
    assert silent["sung_s"] == 0 and np.isnan(silent["tuning_cents"])
    assert len(pd.read_csv(tmp_path / "table_notes.csv")) == sung["note_count"] > 0
    assert {path.name for path in tmp_path.glob("*.png")} == {
        "table_pitch.png",
        "table_vibrato.png",
    }

    (music_directory / "corrupt.mp3").unlink()
    monkeypatch.setattr(corpus, "transcribe_stream", None)
    assert main(arguments) == 0
    assert pd.read_csv(table_path)["tuning_cents"][0] == sung["tuning_cents"]

    table_path.write_text("edited")
    assert main(arguments) == 1 and table_path.read_text() == "edited"


def test_only_current_transcriptions_are_reused(music_directory, tmp_path, monkeypatch):
    results = tmp_path / "results"
    assert main(["transcribe", str(music_directory), "-o", str(results)]) == 0
    monkeypatch.setattr(corpus, "transcribe_stream", None)
    reused = corpus.analyze_corpus(music_directory, results_directory=results)
    assert reused.recordings["error"].isna().all()
    assert reused.histograms.to_numpy().sum() == pytest.approx(reused.recordings["sung_s"][0])
    other = sepmelody.analyze(music_directory, model="classic", results_directory=results)
    assert other["error"].notna().all()  # it had to transcribe
