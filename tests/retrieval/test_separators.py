"""Indexing with separators other than the default model."""

import pytest
from helpers import write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.io.midi import MidiMelody
from sepmelody.retrieval.symbolic_matcher import SymbolicMatcher


@pytest.fixture
def index_path(tmp_path):
    return tmp_path / "index"


@pytest.fixture
def silent_song(tmp_path, song):
    """A silent file, so that any indexed vocals come from the separator under test."""
    write_wav(tmp_path / "stems" / "tool" / "one" / "vocals.wav", song.vocals.numpy())
    return write_wav(tmp_path / "songs" / "one.wav", 0 * song.mixture.numpy())


def test_index_accepts_separator_name(tmp_path, index_path, song):
    path = write_wav(tmp_path / "song.wav", song.mixture.numpy())
    assert main(["index", str(path), "-o", str(index_path), "--separator", "repet_sim"]) == 0
    assert sepmelody.SongIndex(index_path).search(MidiMelody([song.notes]))[0].score > 0.5


def test_classic_preset_indexes_without_weights(tmp_path, index_path, song, monkeypatch):
    monkeypatch.setattr("sepmelody.prior.weights.SHIPPED", tmp_path / "absent")
    path = write_wav(tmp_path / "song.wav", song.mixture.numpy())
    assert main(["index", str(path), "-o", str(index_path), "--separator", "classic"]) == 0
    assert sepmelody.SongIndex(index_path).search(song.vocals)[0].path == path


def test_precomputed_stems_are_indexed_under_song_path(tmp_path, index_path, song, capsys):
    path = write_wav(tmp_path / "songs" / "one.wav", song.mixture.numpy())
    vocals_path = write_wav(tmp_path / "stems/tool/one/vocals.wav", 0 * song.vocals.numpy())
    command = ["index", str(path.parent), "-o", str(index_path)]
    stems_option = ["--separator", str(tmp_path / "stems")]
    assert main(command) == main([*command, *stems_option]) == 0
    assert "--refresh reindexes them" in capsys.readouterr().err
    index = sepmelody.SongIndex(index_path, model=tmp_path / "stems")
    assert index.songs()[0].searchable
    assert main([*command, *stems_option, "--refresh"]) == 0
    assert not index.songs()[0].searchable
    write_wav(vocals_path, song.vocals.numpy())
    assert main([*command, *stems_option, "--refresh"]) == 0
    assert index.search(song.mixture)[0].path == path  # the query has no precomputed stems


def test_precomputed_stems_under_input_directory_are_skipped(tmp_path, index_path, silent_song):
    report = sepmelody.SongIndex(index_path, model=tmp_path / "stems").add(tmp_path)
    assert (report.added, report.failed) == ([silent_song], {})


def test_symbolic_matcher_accepts_separator(index_path, song, silent_song):
    index = sepmelody.SongIndex(index_path, matcher=SymbolicMatcher(), model=lambda _: song.vocals)
    index.add(silent_song)
    assert index.search(song.vocals)[0].score > 0.7


def test_indexing_continues_after_separator_failure(index_path, song, silent_song):
    def look_up_vocals(mixture, piece):
        return {"one": song.vocals}[piece.name]

    failing_song = write_wav(silent_song.with_name("another.wav"), song.mixture.numpy())
    report = sepmelody.SongIndex(index_path, model=look_up_vocals).add(silent_song.parent)
    assert report.added == [silent_song]
    assert "KeyError: 'another'" in report.failed[failing_song]


def test_unknown_separator_creates_no_index(index_path, silent_song, capsys):
    assert main(["index", str(silent_song), "-o", str(index_path), "--separator", "unknown"]) == 1
    assert "no separator 'unknown'" in capsys.readouterr().err
    assert not index_path.exists()
