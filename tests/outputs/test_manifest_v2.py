"""`manifest_v2/` has a synthetic tone, its outputs and two exports from an earlier release."""

import os
import shutil
from pathlib import Path

import pytest

import sepmelody
from sepmelody.cli import main
from sepmelody.errors import OutputError
from sepmelody.outputs.exports import write_export
from sepmelody.outputs.manifest import Manifest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("manifest_v2"), tmp_path / "copy"))


def test_converted_manifest_has_groups_and_hashes_of_current_release():
    converted = Manifest.read(Path("out/a"))
    assert main(["separate", "in/a.wav", "-o", "new", "--separator=mixture"]) == 0
    expected = Manifest.read(Path("new/a"))
    assert converted.source.file_hash == expected.source.file_hash
    assert converted.files.keys() == expected.files.keys()
    for name, entry in converted.files.items():
        for field in ("group", "song_hash", "vocals_hash"):
            assert getattr(entry, field) == getattr(expected.files[name], field)


def test_v2_directory_is_reused_and_stems_of_unknown_separator_are_backed_up():
    Path("out/a/segments.txt").write_text("edited")
    assert main(["separate", "in/a.wav", "-o", "out", "--separator=karaoke", "--format=flac"]) == 0
    assert os.listdir("out") == ["a"] and not list(Path("out/a").glob("*.wav"))
    assert {"segments.txt", "vocals.wav", "accompaniment.wav"} <= set(os.listdir("out/a/kept"))


def test_old_exports_remain_replaceable_after_conversion():
    write_export("paper/a.md", b"second")
    assert not Path("paper/.sepmelody-exports").exists()
    write_export("paper/b.md", b"second")
    assert Path("paper/a.md").read_bytes() == Path("paper/b.md").read_bytes() == b"second"


def test_edited_old_export_is_not_replaced():
    Path("paper/a.md").write_text("edited")
    with pytest.raises(OutputError, match="has been edited"):
        write_export("paper/a.md", b"second")


def test_exports_and_song_outputs_share_directory_without_replacing_each_other():
    write_export("out/a/table.md", b"first")
    with pytest.raises(OutputError, match="not known as an earlier export"):
        write_export("out/a/melody.csv", b"first")
    sepmelody.separate(sepmelody.example(1).mixture, model="mixture").save("out/a")
    write_export("out/a/table.md", b"second")
    assert not Path("out/a/kept/table.md").exists()
