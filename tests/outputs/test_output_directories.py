"""Output directories preserve the user's files and contain no stale outputs."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from helpers import generate_tone, wait_until, write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.errors import FormatError, OutputError
from sepmelody.outputs.manifest import MANIFEST_NAME, Manifest, hash_source_file, lock_directory
from sepmelody.outputs.staging import stage_outputs

SEPARATION_FILES = {"accompaniment.wav", "melody.csv", "segments.txt", "vocals.wav"}
STEM_FILES = {"accompaniment.wav", "vocals.wav"}
V1_SCORE_FILES = {"melody.csv", "melody.mid", "notes.csv", "score.musicxml", "score.svg"}
SCORE_FILES = V1_SCORE_FILES | {"analysis.json", "chords.lab"}
PAGE_FILES = {"score-a4.html", "score-a4.pdf"}


@pytest.fixture
def directory(tmp_path, monkeypatch, song):
    """The output directory of `in/a.wav`, in a project that is the working directory."""
    write_wav(tmp_path / "project" / "in" / "a.wav", song.mixture.numpy()[:1, 32_000:56_000])
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project" / "out" / "a"


def run_command(command, *options, song="in/a.wav"):
    assert main([command, song, "-o", "out", "--separator=mixture", *options]) == 0


def list_files(directory):
    return {name for name in os.listdir(directory) if not name.startswith(".")}


def test_modified_files_are_backed_up_and_reported(directory, capsys):
    def write_all_outputs():
        run_command("separate", "--plot")
        run_command("transcribe", "--paper=a4")

    write_all_outputs()
    original_contents = {name: (directory / name).read_bytes() for name in list_files(directory)}
    write_all_outputs()
    assert list_files(directory) == SEPARATION_FILES | SCORE_FILES | PAGE_FILES | {"picture.png"}
    for edit in (b"first", b"second"):
        for name in original_contents:
            (directory / name).write_bytes(edit)
        write_all_outputs()
    errors = capsys.readouterr().err
    for name, data in original_contents.items():
        assert (directory / name).read_bytes() == data
        assert (directory / "kept" / name).read_bytes() == b"first"
        assert (directory / "kept" / name.replace(".", " (2).")).read_bytes() == b"second"
        assert os.path.join("out", "a", "kept", name) in errors


@pytest.mark.parametrize(
    ("option", "name", "text"),
    [
        ("--segments", "segments.txt", "0.2\t0.9\tmy verse\n"),
        ("--pitch", "melody.csv", "time_s,f0_hz\n0.1,220\n0.2,220\n0.3,0\n"),
    ],
)
def test_input_annotation_is_not_replaced(directory, option, name, text):
    run_command("separate")
    (directory / name).write_text(text)
    for command in (["separate"], ["transcribe", "--stems"]):
        run_command(*command, option, f"out/a/{name}")
        assert (directory / name).read_text() == text
    run_command("separate")
    assert (directory / "kept" / name).read_text() == text


def test_save_backs_up_user_files_and_excludes_only_outputs_from_inputs(result, tmp_path, capsys):
    user_file = write_wav(tmp_path / "music" / "vocals.wav", generate_tone(0.1))
    before = user_file.read_bytes()
    (user_file.parent / "notes.csv").write_text("shopping")
    for _ in range(2):
        result.save(user_file.parent)
    assert os.listdir(user_file.parent / "kept") == ["vocals.wav"]
    assert (user_file.parent / "kept" / "vocals.wav").read_bytes() == before
    assert (user_file.parent / "notes.csv").read_text() == "shopping"
    assert main(["separate", str(user_file.parent), "-o", str(tmp_path / "out")]) == 0
    assert "1 done" in capsys.readouterr().err


def test_save_backs_up_outputs_of_another_song(song, tmp_path):
    first, second = (song.mixture.samples[:, start : start + 9000] for start in (0, 50_000))
    sepmelody.transcribe(first, 16_000).save(tmp_path, paper="a4")
    sepmelody.separate(first, 16_000).save(tmp_path)
    assert list_files(tmp_path) == SEPARATION_FILES | SCORE_FILES | PAGE_FILES
    sepmelody.transcribe(second, 16_000).save(tmp_path)
    assert list_files(tmp_path) == SCORE_FILES | {"kept"}
    assert list_files(tmp_path / "kept") >= SEPARATION_FILES | PAGE_FILES | {"analysis.json"}


@pytest.mark.parametrize("format", ["wav", "mp3"])
def test_result_of_saved_stem_does_not_delete_stems(song, tmp_path, format):
    separation = sepmelody.separate(song.mixture.samples[:, 40_000:56_000], 16_000)
    separation.save(tmp_path, format=format)
    before, stem = list_files(tmp_path), tmp_path / f"vocals.{format}"
    stem_bytes = stem.read_bytes()
    for source in (separation.vocals, stem):
        sepmelody.transcribe(source).save(tmp_path)
        assert list_files(tmp_path) == before | SCORE_FILES
    sepmelody.separate(stem).save(tmp_path)
    assert (tmp_path / "kept" / stem.name).read_bytes() == stem_bytes


def test_replacing_song_backs_up_its_outputs(directory, capsys):
    run_command("separate", "--plot")
    run_command("transcribe", "--paper=letter")
    (directory / "score.musicxml").write_text("user content")
    (directory / "lyrics.txt").write_text("user content")
    write_wav(Path("in/a.wav"), generate_tone(0.3))
    assert Manifest.read(directory).source.file_hash != hash_source_file(Path("in/a.wav"))
    run_command("separate", "--format=flac")
    assert list_files(directory) == {n.replace("wav", "flac") for n in SEPARATION_FILES} | {
        "kept",
        "lyrics.txt",
    }
    assert list_files(directory / "kept") >= SCORE_FILES | {"vocals.wav", "picture.png"}
    assert "picture.png" in capsys.readouterr().err


def test_file_is_deleted_only_when_its_group_changes(directory):
    run_command("separate", "--plot")
    run_command("transcribe", "--paper=a4")
    run_command("separate", "--format=flac")
    run_command("transcribe", "--paper=letter", "--separator=mixture")
    assert {"vocals.wav", "vocals.flac", "picture.png", "score-a4.html"} < list_files(directory)
    run_command("transcribe", "--transpose=2")
    assert not list(directory.glob("*.html")) and not (directory / "kept").exists()
    assert {"vocals.wav", "picture.png"} < list_files(directory)
    run_command("separate", "--separator=karaoke")
    assert list_files(directory) == SEPARATION_FILES | {"kept"}
    assert list_files(directory / "kept") >= SCORE_FILES | {"vocals.flac", "picture.png"}


def test_transcribe_reuses_stems_of_another_separator(directory):
    run_command("separate", "--separator=repet_sim")
    expected = {name: (directory / name).read_bytes() for name in STEM_FILES}
    assert main(["transcribe", "in/a.wav", "-o", "out", "--player"]) == 0
    assert {name: (directory / name).read_bytes() for name in STEM_FILES} == expected
    assert list_files(directory) == SEPARATION_FILES | SCORE_FILES | {"player.html"}
    entries = Manifest.read(directory).files.values()
    assert {entry.provenance.separator for entry in entries} == {"repet_sim"}


def test_current_stems_are_not_rewritten(directory):
    run_command("separate")
    expected = (directory / "vocals.wav").stat().st_mtime_ns
    run_command("separate")
    run_command("transcribe", "--stems")
    assert (directory / "vocals.wav").stat().st_mtime_ns == expected


@pytest.mark.parametrize("separator", ["out/a/vocals.wav", "out"])
def test_stems_passed_as_separator_are_not_deleted(directory, separator):
    run_command("separate")
    expected = {name: (directory / name).read_bytes() for name in STEM_FILES}
    run_command("transcribe", f"--separator={separator}", "--stems", "--format=mp3")
    assert {name: (directory / name).read_bytes() for name in STEM_FILES} == expected
    assert "vocals.mp3" in list_files(directory)


def test_failed_run_changes_nothing(directory):
    run_command("transcribe", "--stems")
    before = {path: path.read_bytes() for path in directory.iterdir()}
    Path("late.txt").write_text("500\t900\n")
    assert main(["separate", "in/a.wav", "-o", "out", "--segments", "late.txt"]) == 1
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize("change", ["moved", "copied", "songs moved", "results moved"])
def test_directory_is_reused_after_move(directory, tmp_path, monkeypatch, change):
    run_command("separate")
    song = "in/a.wav"
    if change in ("moved", "copied"):
        (shutil.move if change == "moved" else shutil.copytree)(
            tmp_path / "project", tmp_path / "new"
        )
        monkeypatch.chdir(tmp_path / "new")
        write_wav(tmp_path / "new" / song, generate_tone(0.2))
    elif change == "songs moved":
        song = str(shutil.move("in", tmp_path / "elsewhere") / "a.wav")
    else:
        song = os.path.abspath(song)
        shutil.move("out", tmp_path / "out")
        monkeypatch.chdir(tmp_path)
    run_command("separate", song=song)
    assert os.listdir("out") == ["a"] and list_files("out/a") - {"kept"} == SEPARATION_FILES
    assert Path("out/a/kept").exists() == (change in ("moved", "copied"))  # which replace the song
    assert soundfile.info("out/a/vocals.wav").frames == soundfile.info(song).frames


def test_song_with_same_name_does_not_claim_directory_of_deleted_song(directory):
    run_command("separate")
    shutil.rmtree("in")
    run_command("separate", song=str(write_wav(Path("b/a.wav"), generate_tone(0.2))))
    assert soundfile.info(directory / "vocals.wav").frames == 24_000
    shutil.rmtree(directory)
    run_command("separate", song="b/a.wav")
    assert os.listdir("out") == ["a (b)"]


def test_staging_directory_is_removed_only_after_its_process_dies(directory):
    run_command("separate")
    script = (
        "import sys; from sepmelody.outputs.staging import stage_outputs\n"
        "with stage_outputs('out/a') as staging:\n"
        "    (staging.path / 'vocals.wav').touch(); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        wait_until(lambda: list(directory.glob(".*.partial/vocals.wav")))
        run_command("transcribe")
        assert list(directory.glob(".*.partial/vocals.wav"))
        process.kill()
    run_command("transcribe")
    assert not list(directory.glob(".*.partial"))
    assert list_files(directory) == SEPARATION_FILES | SCORE_FILES


def test_newer_manifest_is_rejected_and_corrupt_manifest_is_backed_up(result, tmp_path, caplog):
    (tmp_path / MANIFEST_NAME).write_text(json.dumps({"format": 4}))
    with pytest.raises(FormatError, match="newer"):
        result.save(tmp_path)
    (tmp_path / MANIFEST_NAME).write_text('{"format": 2, "fil')
    (tmp_path / "melody.csv").write_text("user content")
    result.save(tmp_path)
    assert (tmp_path / "kept" / "melody.csv").read_text() == "user content"
    assert (tmp_path / "kept" / MANIFEST_NAME).read_text() == '{"format": 2, "fil'
    assert "could not be parsed" in caplog.text


def test_lock_timeout_is_an_error(tmp_path):
    with (
        lock_directory(tmp_path),
        pytest.raises(OutputError, match="holds its lock"),
        lock_directory(tmp_path, timeout_s=0.01),
    ):
        pass


def test_commit_rejects_file_without_group(tmp_path):
    with stage_outputs(tmp_path) as staging, pytest.raises(ValueError, match="vocals"):
        (staging.path / "vocals.wav").touch()
        staging.commit([])
    assert list_files(tmp_path) == set()


def test_manifest_cannot_name_file_outside_directory(tmp_path):
    (outside := tmp_path / "thesis.tex").write_text("user content")
    files = {"../thesis.tex": {"digest": hash_source_file(outside), "song": "other", "basis": None}}
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / MANIFEST_NAME).write_text(
        json.dumps({"format": 2, "source": None, "files": files})
    )
    with stage_outputs(tmp_path / "a") as staging:
        staging.commit([])
    assert outside.read_text() == "user content"


@pytest.fixture
def v1_directory(directory):
    """An output directory as release 0.1.0 left it after `separate` and `transcribe`."""
    source = Path("in/a.wav").resolve()
    for name, gain in (("vocals", 0.25), ("accompaniment", 0.75)):
        write_wav(directory / f"{name}.wav", gain * sepmelody.load(source).numpy())
    for name in V1_SCORE_FILES | {"segments.txt"}:
        (directory / name).write_text("possibly edited")
    write_v1_marker(directory)
    return directory


def write_v1_marker(directory):
    source = Path("in/a.wav").resolve()
    (directory / f".sepmelody-v1-{hashlib.sha256(os.fsencode(source)).hexdigest()[:24]}").touch()


@pytest.mark.parametrize("moved", [False, True])
def test_v1_directory_is_reused_without_data_loss(
    v1_directory, tmp_path, monkeypatch, capsys, moved
):
    if moved:
        monkeypatch.chdir(shutil.move(tmp_path / "project", tmp_path / "new"))
    assert main(["separate", ".", "-o", "elsewhere"]) == 0
    assert "1 done" in capsys.readouterr().err
    run_command("separate")
    assert os.listdir("out") == ["a"] and list_files(
        "out/a"
    ) == SEPARATION_FILES | V1_SCORE_FILES | {"kept"}
    assert list_files("out/a/kept") == SEPARATION_FILES
    run_command("transcribe")
    assert list_files("out/a/kept") == V1_SCORE_FILES | SEPARATION_FILES


@pytest.mark.parametrize("is_v1", [False, True])
def test_corrections_survive_another_separation(directory, is_v1):
    run_command("transcribe")
    if is_v1:
        for name in (MANIFEST_NAME, *SCORE_FILES - V1_SCORE_FILES):
            (directory / name).unlink()
        write_v1_marker(directory)
    (directory / "notes.csv").write_text("onset_s,offset_s,note\n0.2,0.9,A3\n")
    assert main(["engrave", "out/a", "--title=Mine"]) == 0
    run_command("separate")
    assert list_files(directory) - {"kept"} == SEPARATION_FILES | SCORE_FILES
    transcription = sepmelody.load_transcription(directory)
    assert (transcription.notes, transcription.score.title) == ([(0.2, 0.9, 57)], "Mine")


def test_v1_outputs_of_replaced_song_are_backed_up(v1_directory):
    for path in v1_directory.iterdir():
        os.utime(path, (1e9, 1e9))
    write_wav(Path("in/a.wav"), generate_tone(0.3))
    run_command("transcribe")
    assert list_files(v1_directory) == SCORE_FILES | {"kept"}
    assert list_files(v1_directory / "kept") == SEPARATION_FILES | V1_SCORE_FILES


@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "m4a"])
def test_stems_inherit_tags(directory, format):
    tags = {"title": "歌 <1>", "artist": "Björk", "album": "B-sides"}
    with av.open("tagged.flac", "w") as file:
        file.metadata.update(tags)
        stream = file.add_stream("flac", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(generate_tone(0.3), "fltp", "mono")
        frame.rate = 16_000
        file.mux([*stream.encode(frame), *stream.encode(None)])
    run_command("separate", f"--format={format}", song="tagged.flac")
    sepmelody.separate("tagged.flac").save("saved", format=format)
    for parent, stem in (("out/tagged", "vocals"), ("saved", "accompaniment")):
        with av.open(f"{parent}/{stem}.{format}") as file:
            assert {key: file.metadata[key] for key in tags} == tags | {"title": f"歌 <1> ({stem})"}


def test_generic_file_name_takes_title_from_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_wav(tmp_path / "Band - Song" / "Audio.wav", generate_tone(0.3)).parent)
    assert sepmelody.transcribe("Audio.wav").score.title == "Band - Song"
    run_command("separate", song="Audio.wav")
    with av.open("out/Audio/vocals.wav") as file:
        assert file.metadata["title"] == "Band - Song (vocals)"


def test_closed_pipe_does_not_abort_batch(tmp_path):
    for name in "abc":
        write_wav(tmp_path / "in" / f"{name}.wav", generate_tone(0.1))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sepmelody", "separate", "in", "-o", "out"]
    process = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=writer)
    os.close(writer)
    assert process.returncode == 0 and list_files(tmp_path / "out") == set("abc")


def test_paths_expand_tilde(directory, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "labels.txt").write_text("0.2\t0.9\n")
    transcription = sepmelody.transcribe("~/project/in/a.wav", segments="~/labels.txt")
    transcription.save("~/x")
    transcription.separation.save("~/x")
    assert main(["separate", "~/project/in", "--out=~/y", "--segments=~/labels.txt"]) == 0
    assert list_files(tmp_path / "x") == SEPARATION_FILES | SCORE_FILES
    assert list_files(tmp_path / "y" / "a") == SEPARATION_FILES and not os.path.exists("~")


def test_empty_path_is_rejected(directory, result):
    for arguments in (["", "-o", "out"], ["in", "-o", ""]):
        with pytest.raises(SystemExit):
            main(["separate", *arguments])
    with pytest.raises(sepmelody.SepmelodyError, match="empty"):
        result.save("")
    assert os.listdir() == ["in"]


def test_separate_accepts_common_sample_formats(song):
    pcm = (song.mixture.numpy()[:, 40_000:44_000].T * 32767).astype(np.int16)
    expected = sepmelody.separate(pcm, 16_000).vocals.samples
    sources = [(pcm, 16_000), (16_000, pcm), sepmelody.Audio(pcm.astype(">i2"), 16_000.0)]
    sources.append(sepmelody.Audio(pcm.T / 32768, np.int64(16_000)))
    assert all(
        separation.vocals.samples.equal(expected)
        for separation in sepmelody.separate_many(iter(sources))
    )


@pytest.mark.parametrize(
    ("samples", "sample_rate"),
    [(np.zeros(9), 0), (np.zeros(9), "8k"), (np.zeros(9), np.nan), ("a.wav", 8000), (None, 8000)],
)
def test_audio_rejects_invalid_arguments(samples, sample_rate):
    with pytest.raises(sepmelody.SepmelodyError):
        sepmelody.Audio(samples, sample_rate)
