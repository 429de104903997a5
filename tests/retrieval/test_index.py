import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import soundfile
from helpers import encode_media, wait_until, write_midi, write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.datasets.search import synthesize_hum
from sepmelody.errors import FormatError, SettingsError
from sepmelody.io.midi import MidiMelody
from sepmelody.retrieval.melody_matcher import MelodyMatcher
from sepmelody.synth.notes import generate_melody


def generate_notes(seed):
    return generate_melody(60, 62, 1, np.random.default_rng(seed))


def write_midi_songs(directory, seeds):
    return [write_midi(directory / f"{seed}.mid", [(0, generate_notes(seed))]) for seed in seeds]


def get_exit_status(command):
    try:
        return main(command)
    except SystemExit as error:
        return error.code


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A tagged recording, a silent one and three MIDI files, and a hum of the first."""
    root = tmp_path_factory.mktemp("library")
    song = sepmelody.example(24, seed=3)
    write_midi_songs(root / "songs", range(3))
    with soundfile.SoundFile(root / "songs" / "sung.flac", "w", 16_000, 2) as file:
        file.title, file.artist = "月亮\x1b[2J", "A & B"
        file.write(song.mixture.numpy().T)
    write_wav(root / "songs" / "quiet.wav", np.zeros((1, 32_000)))
    (root / "songs" / "notes.txt").write_text("not media")
    write_wav(root / "hum.wav", synthesize_hum(song.notes, np.random.default_rng(0)).numpy())
    return root


@pytest.fixture(scope="module")
def index_report(root):
    return sepmelody.SongIndex(root / "index").add(root / "songs")


@pytest.fixture
def index_path(root, index_report):
    return root / "index"


def test_hummed_query_retrieves_recording(root, index_path, index_report):
    assert (len(index_report.added), len(index_report.skipped)) == (5, 1)
    assert [path.name for path in index_report.voiceless] == ["quiet.wav"]
    matches = sepmelody.SongIndex(index_path).search(root / "hum.wav")
    assert (matches[0].path.name, matches[0].artist, len(matches)) == ("sung.flac", "A & B", 4)
    assert len(matches.plot().lines) == 2


def test_json_output_has_one_line_per_query(root, index_path, capsys):
    names = "hum.wav", "songs/quiet.wav", "songs/1.mid", "missing.wav"
    queries = [str(root / name) for name in names]
    assert main(["search", str(index_path), *queries[:3], "--json", "--top", "2"]) == 0
    capsys.readouterr()
    assert main(["search", str(index_path), *queries, "--json", "--top", "2"]) == 1
    hum, quiet, midi, missing = lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [line["query"] for line in lines] == queries
    assert hum["matches"][0]["score"] > hum["matches"][1]["score"]
    assert (quiet["matches"], "No pitch" in quiet["message"]) == ([], True)
    assert (midi["matches"][0]["path"], midi["convincing"]) == (queries[2], True)
    assert "no such file" in missing["error"]


def test_short_query_below_confidence_threshold_gets_advice(index_path):
    index = sepmelody.SongIndex(index_path)
    short, long = (index.search(MidiMelody([generate_notes(9)[:count]])) for count in (4, 30))
    assert "Sing for longer" in short.message
    assert long.message == "No match is convincing."


def test_control_characters_in_tags_are_replaced(root, index_path, capsys):
    assert main(["search", str(index_path), str(root / "hum.wav")]) == 0
    assert "A & B - 月亮?[2J" in capsys.readouterr().out


def test_add_describes_only_new_and_changed_songs(tmp_path, monkeypatch):
    paths = write_midi_songs(tmp_path / "drive", range(4))
    index = sepmelody.SongIndex(tmp_path / "index")
    index.add(tmp_path / "drive")
    assert index.search(paths[0])[0].path == paths[0]
    calls, describe = [], MelodyMatcher.describe
    monkeypatch.setattr(MelodyMatcher, "describe", lambda *args: calls.append(1) or describe(*args))
    moved = paths[0].rename(tmp_path / "drive" / "moved\udcff.MID")
    shutil.copy(paths[1], tmp_path / "drive" / "copy.mid")
    write_midi(paths[2], [(0, generate_notes(9))])
    assert index.add(tmp_path / "drive").added == [paths[2]]
    assert (len(calls), len(index.songs()), len(index.search(moved))) == (1, 4, 4)
    assert index.search(moved)[0].path == moved
    assert index.search(MidiMelody([generate_notes(9)[20:]]))[0].path == paths[2]
    assert not index.search(MidiMelody([generate_notes(2)])).convincing


def test_songs_of_missing_directory_are_removed_only_on_request(tmp_path):
    write_midi_songs(tmp_path / "drive", range(2))
    write_midi_songs(tmp_path / "drive 2", [2])
    command = ["index", "-o", str(tmp_path / "index"), str(tmp_path / "drive")]
    assert main([*command, str(tmp_path / "drive 2")]) == 0
    shutil.rmtree(tmp_path / "drive")
    assert main(command) == 1
    assert len(sepmelody.SongIndex(tmp_path / "index").songs()) == 3
    assert main([*command, "--remove"]) == 0
    assert [song.path.name for song in sepmelody.SongIndex(tmp_path / "index").songs()] == ["2.mid"]


@pytest.mark.parametrize("expansion", ["", "/"])
def test_remove_rejects_expansion_of_unset_variable(tmp_path, monkeypatch, expansion):
    monkeypatch.chdir(tmp_path)
    index = sepmelody.SongIndex("index")
    index.add(*write_midi_songs(tmp_path, range(2)))
    assert get_exit_status(["index", "--remove", "0.mid", expansion, "-o", "index"]) > 0
    with pytest.raises(SettingsError):
        index.remove(expansion)
    assert len(index.songs()) == 2
    assert len(index.remove(".")) == 2


@pytest.mark.parametrize(
    "command", [["index", "", "-o", "index"], ["index", ".", "-o", ""], ["search", "", "0.mid"]]
)
def test_empty_path_is_rejected(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    songs = write_midi_songs(tmp_path, [0])
    assert get_exit_status(command) > 0
    assert "A path is empty" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == songs


def test_tilde_expansion_matches_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    song = write_midi_songs(tmp_path / "home", [0])[0]
    literal = write_midi(tmp_path / "~no one.mid", [(0, generate_notes(1))])
    index = sepmelody.SongIndex("~/a #1?%20.index")
    assert len(index.add("~", literal.name).added) == 2
    assert [index.search(name)[0].path for name in ("~/0.mid", literal.name)] == [song, literal]
    assert index.remove("~") == [song]
    assert sorted(path.name for path in song.parent.iterdir()) == ["0.mid", "a #1?%20.index"]


def test_index_path_may_start_with_two_slashes(index_path):
    assert len(sepmelody.SongIndex(f"/{index_path}").songs()) == 5


@pytest.mark.parametrize(("name", "codec"), [("new.flac", "flac"), ("new.m4a", "aac")])
def test_transcoded_song_is_listed_once_with_new_path(tmp_path, song, name, codec):
    old = write_wav(tmp_path / "songs" / "unsorted" / "old.wav", song.mixture.numpy())
    write_midi_songs(tmp_path / "songs", range(2))
    index = sepmelody.SongIndex(tmp_path / "index")
    index.add(tmp_path / "songs")
    new = encode_media(tmp_path / "songs" / "artist" / name, [song.mixture.numpy()], 16_000, codec)
    shutil.rmtree(old.parent)
    assert index.add(tmp_path / "songs").missing == [old]
    matches = index.search(MidiMelody([song.notes]))
    assert (matches[0].path, [match.file_state for match in matches]) == (new, ["ok"] * 3)


def test_file_state_reports_missing_and_changed_files(tmp_path, capsys):
    paths = write_midi_songs(tmp_path / "songs", range(3))
    index = sepmelody.SongIndex(tmp_path / "index")
    index.add(*paths)
    query = shutil.move(paths[0], tmp_path / "query.mid")
    write_midi(paths[1], [(0, generate_notes(9))])
    paths[2].touch()
    matches = index.search(query)
    assert matches[0].path == paths[0]
    states = {match.path: match.file_state for match in matches}
    assert states == {paths[0]: "missing", paths[1]: "changed", paths[2]: "ok"}
    assert main(["search", str(index.path), str(query)]) == 0
    assert "0.mid  [missing since indexing]" in capsys.readouterr().out
    assert main(["index", str(tmp_path), "-o", str(index.path), "--remove-missing"]) == 0
    assert [song.path for song in index.songs()] == paths[1:]


def test_songs_of_another_matcher_are_counted_as_unsearched(tmp_path, capsys):
    paths, index = write_midi_songs(tmp_path, range(2)), str(tmp_path / "index")
    assert main(["index", str(paths[0]), "-o", index]) == 0
    assert main(["index", str(paths[1]), "-o", index, "--matcher", "symbolic"]) == 0
    capsys.readouterr()
    assert main(["search", index, str(paths[1]), "--json"]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["unsearched"] == 1
    assert "1 of its 2 songs, such as '1.mid'" in captured.err


def test_indexing_reports_corrupt_files_and_continues(tmp_path, capsys):
    write_midi_songs(tmp_path, [0])
    for name in ("a.mp3", "b.mid"):
        (tmp_path / name).write_text("corrupt")
    assert main(["index", str(tmp_path), "-o", str(tmp_path / "index")]) == 1
    captured = capsys.readouterr()
    assert "a.mp3" in captured.err and "b.mid" in captured.err and "1 added" in captured.out


def test_non_index_file_is_rejected_and_unchanged(tmp_path):
    song = write_midi_songs(tmp_path, [0])[0]
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE unrelated (x)")
    for path in (song, tmp_path / "other.db"):
        original_bytes = path.read_bytes()
        with pytest.raises(FormatError, match=r"not an? .*index"):
            sepmelody.SongIndex(path).add(song)
        assert path.read_bytes() == original_bytes


def test_newer_format_version_is_rejected(index_path, tmp_path):
    with closing(sqlite3.connect(shutil.copy(index_path, tmp_path))) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(FormatError, match="version 99"):
        sepmelody.SongIndex(tmp_path / "index").songs()


def test_index_is_readable_during_indexing_and_after_sigkill(tmp_path, song):
    for step in range(30):
        write_wav(tmp_path / "songs" / f"{step}.wav", song.mixture.numpy() * (1 - step / 100))
    command = [sys.executable, "-m", "sepmelody", "index", "songs", "-o", "index"]
    index = sepmelody.SongIndex(tmp_path / "index")
    with subprocess.Popen(command, cwd=tmp_path) as process:
        wait_until(lambda: index.path.exists() and index.songs())
        committed_count = len(index.songs())
        process.kill()
    assert len(index.search(MidiMelody([song.notes]), top=30)) >= committed_count
    report = index.add(tmp_path / "songs")
    assert len(report.known) >= committed_count and len(report.known) + len(report.added) == 30


def test_symbolic_matcher_requires_its_own_descriptors(root, index_path, tmp_path, capsys):
    index, song = str(shutil.copy(index_path, tmp_path)), str(root / "songs" / "1.mid")
    command = ["search", index, song, "--matcher", "symbolic", "--features", "f0+chroma", "--json"]
    assert main(command) == 1
    assert main(["index", str(root / "songs"), "-o", index, "--matcher", "symbolic"]) == 0
    capsys.readouterr()
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["matches"][0]["path"] == song
