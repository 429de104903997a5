import shutil

import numpy as np
import pytest
from helpers import write_midi, write_wav

import sepmelody
from sepmelody.datasets import search
from sepmelody.errors import AnnotationError, SettingsError
from sepmelody.io.midi import read_midi_melody
from sepmelody.reports.report import report
from sepmelody.synth.notes import generate_melody


@pytest.fixture
def qbsh_overrides(tmp_path):
    def write_melody(directory, index):
        notes = generate_melody(50, 60, 1, np.random.default_rng(index))
        return write_midi(tmp_path / directory / f"{index:05}.mid", [(0, notes)])

    for index in (2, 3):
        notes = read_midi_melody(write_melody("qbsh/midiFile", index)).parts[0]
        hum = search.synthesize_hum(notes, np.random.default_rng(0))
        write_wav(tmp_path / f"qbsh/waveFile/year/person/{index:05}.wav", hum.numpy())
    for index in range(4, 9):
        write_melody("others", index)
    roots = [f"dataset.root={tmp_path}/qbsh", f"dataset.distractors={tmp_path}/others"]
    return ["dataset=qbsh", *roots, f"results={tmp_path}/out"]


def run_search(*overrides):
    return sepmelody.benchmark(*overrides, config_name="search")


def test_matchers_are_swept_and_reported(qbsh_overrides, tmp_path):
    for override in ("dataset.mid_song=false", "dataset.mid_song=true"):
        assert run_search(*qbsh_overrides, override)["search_mrr"].tolist() == [1, 1]
    run_search(*qbsh_overrides, "matcher=symbolic", "matcher.features=f0+power")
    text = report(sepmelody.load_results(tmp_path / "out"))
    assert all(word in text for word in ("(n=2)", "MRR", "Top 10", "symbolic", "mid_song=True"))


def test_library_change_invalidates_results(qbsh_overrides, tmp_path):
    run_search(*qbsh_overrides)
    shutil.copy(tmp_path / "qbsh/midiFile/00002.mid", tmp_path / "others/duplicate.mid")
    assert run_search(*qbsh_overrides)["search_mrr"].min() < 1


def test_listed_query_ignores_excluded_songs(qbsh_overrides, tmp_path):
    shutil.copy(tmp_path / "qbsh/midiFile/00002.mid", tmp_path / "others/duplicate.mid")
    queries = "query,song,leave_out\nqbsh/midiFile/00002.mid,00002,duplicate\n"
    (tmp_path / "queries.csv").write_text(queries)
    songs = f"dataset.songs=[{tmp_path}/others,{tmp_path}/qbsh/midiFile]"
    rows = run_search("dataset=listed", f"dataset.root={tmp_path}", songs, qbsh_overrides[-1])
    assert rows["search_mrr"].tolist() == [1]


def test_query_for_training_song_is_flagged(qbsh_overrides, tmp_path):
    shutil.copy(tmp_path / "qbsh/midiFile/00002.mid", tmp_path / "others/amy_1.mid")
    queries = "query,song\nqbsh/midiFile/00002.mid,amy_1\nqbsh/midiFile/00003.mid,00004\n"
    (tmp_path / "queries.csv").write_text(queries)
    options = [f"dataset.root={tmp_path}", f"dataset.songs=[{tmp_path}/others]"]
    rows = run_search("dataset=listed", *options, qbsh_overrides[-1])
    assert rows["heard_in_training"].tolist() == [True, False]


def test_chart_phrases_retrieve_their_recordings(tmp_path):
    for seed in range(2):
        song = sepmelody.example(16, seed=seed)
        write_wav(tmp_path / f"songs/{seed}/audio.wav", song.mixture.numpy())
        lines = [f": {a * 100:.0f} {(b - a) * 100:.0f} {m - 60:.0f} la" for a, b, m in song.notes]
        (tmp_path / f"songs/{seed}/song.txt").write_text("\n".join(["#BPM:1500", *lines, "E"]))
    options = [f"dataset.root={tmp_path}/songs", "dataset.style=humanized", "dataset.per_song=2"]
    rows = run_search("dataset=phrases", *options, f"results={tmp_path}/out")
    assert rows["search_top_1"].tolist() == [1] * 4


def test_wrong_dataset_raises_with_expected_input(qbsh_overrides, tmp_path):
    with pytest.raises(SettingsError, match="--config-name search"):
        sepmelody.benchmark(*qbsh_overrides)
    with pytest.raises(AnnotationError, match=r"queries\.csv"):
        search.load_query_list(tmp_path, tmp_path / "others")
