"""A commit keeps what it cannot recompute, and leaves only files that agree."""

import os
import sys

import pytest

from sepmelody.errors import OutputError
from sepmelody.io import files
from sepmelody.io.stream import AudioIdentity
from sepmelody.outputs.directories import (
    claim_directory,
    find_inputs,
    find_stored_stems,
    is_up_to_date,
)
from sepmelody.outputs.manifest import MANIFEST_NAME, FileGroup, Group, Manifest, Provenance
from sepmelody.outputs.staging import stage_outputs

SONG = AudioIdentity("song")
DEFAULT = Provenance("source_filter", "rank=4", "weights", "inputs")
REPET = Provenance("repet_sim", inputs_hash="inputs")
STEMS = ("vocals.wav", "accompaniment.wav")
SCORE = ("score.musicxml", "notes.csv")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "a.wav").write_text("audio")
    return tmp_path / "a.wav"


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "out" / "a"


@pytest.fixture
def commit_files(directory, source):
    """Commit one group, with `content` as each file's text and as the group's result hash."""

    def commit_group(group, names, content, provenance=DEFAULT, inputs=()):
        with stage_outputs(directory, [directory / name for name in inputs], source) as staging:
            staged = staging.write_group(group, dict.fromkeys(names, content), content)
            staging.commit([staged], SONG, provenance)

    return commit_group


def read_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*.*")}


@pytest.mark.parametrize(
    "provenance", [REPET, DEFAULT._replace(settings="rank=8"), DEFAULT._replace(weights="new")]
)
@pytest.mark.parametrize(("group", "names"), [(Group.STEMS, STEMS), (Group.SCORE, SCORE)])
def test_stems_of_another_model_are_backed_up(commit_files, directory, provenance, group, names):
    commit_files(Group.STEMS, STEMS, "old", provenance)
    commit_files(group, names, "new")
    assert read_files(directory) == dict.fromkeys(names, "new")
    assert read_files(directory / "kept") == dict.fromkeys(STEMS, "old")


def test_concurrent_separators_do_not_mix_stems_and_score(commit_files, directory, source):
    with stage_outputs(directory, (), source) as staging:
        commit_files(Group.SCORE, SCORE, "default")
        stems = staging.write_group(Group.STEMS, dict.fromkeys(STEMS, "repet"), "repet")
        staging.commit([stems], SONG, REPET)
    assert read_files(directory) == dict.fromkeys(STEMS, "repet")


def test_run_on_stored_stem_keeps_stems_and_inherits_provenance(commit_files, directory):
    commit_files(Group.STEMS, STEMS, "old", REPET)
    commit_files(Group.STEMS, ["accompaniment.wav", "vocals.mp3"], "new", inputs=["vocals.wav"])
    assert read_files(directory) == dict.fromkeys(STEMS, "old") | {"vocals.mp3": "new"}
    assert {entry.provenance for entry in Manifest.read(directory).files.values()} == {REPET}


def test_commit_fails_if_reused_stems_were_replaced(commit_files, directory, source):
    commit_files(Group.STEMS, STEMS, "repet", REPET)
    with stage_outputs(directory, [directory / "vocals.wav"], source) as staging:
        commit_files(Group.STEMS, STEMS, "default")
        with pytest.raises(OutputError, match="changed during this run"):
            staging.commit([], SONG, DEFAULT)


@pytest.mark.parametrize("modified_name", ["a.wav", "out/a/accompaniment.wav"])
def test_stems_are_reusable_until_modified(commit_files, directory, source, modified_name):
    commit_files(Group.STEMS, STEMS, "repet", REPET)
    assert find_stored_stems(directory, source).provenance == REPET
    assert is_up_to_date(directory, source, REPET, STEMS)
    assert not is_up_to_date(directory, source, DEFAULT, STEMS)
    assert not is_up_to_date(directory, source, REPET, [*STEMS, "player.html"])
    (source.parent / modified_name).write_text("modified")
    assert find_stored_stems(directory, source) is None


def test_backing_track_supersedes_other_formats(commit_files, directory):
    commit_files(Group.BACKING, ["backing.mp3"], "0")
    commit_files(Group.BACKING, ["backing.wav"], "0")
    assert list(read_files(directory)) == ["backing.wav"]


def test_edited_player_does_not_outlive_its_score(commit_files, directory):
    commit_files(Group.STEMS, ["player.html"], "stems")
    commit_files(Group.SCORE, SCORE, "old")
    (directory / "player.html").write_text("edited")
    commit_files(Group.SCORE, SCORE, "new")
    assert read_files(directory / "kept") == {"player.html": "edited"}


def test_directory_without_manifest_keeps_no_stale_output(directory, caplog):
    directory.mkdir(parents=True)
    for name in (*STEMS, *SCORE, "backing.mp3", "player.html", "demo.wav"):
        (directory / name).write_text("old")
    (directory / "melody.csv").write_text("time_s,f0_hz,voiced,confidence\n")
    assert [file.path.name for file in find_inputs([directory], directory / "out")] == ["demo.wav"]
    with stage_outputs(directory, [directory / "notes.csv"]) as staging:
        score = staging.write_group(Group.SCORE, {"score.musicxml": "new"}, "new")
        staging.commit([score, FileGroup(Group.BACKING, (), "1")])
    assert set(read_files(directory / "kept")) == {"score.musicxml", "backing.mp3", "player.html"}
    assert "backing.mp3" in caplog.text and "player.html" in caplog.text


def test_claim_reports_corrupt_manifest(commit_files, directory, source, caplog):
    commit_files(Group.STEMS, STEMS, "old")
    (directory / MANIFEST_NAME).write_text("{")
    with claim_directory(source, directory.parent) as claimed:
        assert claimed != directory and "cannot be parsed" in caplog.text


def test_failed_rename_rolls_back_commit(commit_files, directory, monkeypatch):
    commit_files(Group.STEMS, STEMS, "old")
    (directory / "vocals.wav").write_text("edited")
    expected, replace = read_files(directory), os.replace

    def fail_for_manifest(source, target):
        if target.name == MANIFEST_NAME:
            raise PermissionError(13, "Permission denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_for_manifest)
    with pytest.raises(OutputError, match="Permission denied"):
        commit_files(Group.STEMS, STEMS, "new")
    assert read_files(directory) == expected


def test_rename_is_retried_on_windows(tmp_path, source, monkeypatch):
    failures, replace = [PermissionError()] * 2, os.replace

    def fail_twice(source, target):
        if failures:
            raise failures.pop()
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_twice)
        patch.setattr(sys, "platform", "win32")
        files.replace_file(source, tmp_path / "b.wav")
    assert (tmp_path / "b.wav").exists()


def test_sync_uses_full_fsync_on_macos(source, monkeypatch):
    fcntl, commands = pytest.importorskip("fcntl"), []
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
        patch.setattr(sys, "platform", "darwin")
        files.sync_file(source)
    assert commands == [51]
