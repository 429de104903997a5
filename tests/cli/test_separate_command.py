import resource
import signal

import numpy as np
import pytest
import soundfile
from helpers import generate_tone, run_python, write_wav

from sepmelody import SourceFilter, benchmark, separate
from sepmelody.cli import main
from sepmelody.io.annotations import read_melody

OUTPUT_NAMES = ["accompaniment.wav", "melody.csv", "segments.txt", "vocals.wav"]


def run_separate(*arguments):
    return main(["separate", *map(str, arguments)])


def list_visible_names(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def test_command_output_equals_python_result(song, result, tmp_path):
    path = write_wav(tmp_path / "歌 $x^$, v1.2 .WAV", song.mixture.numpy())
    assert run_separate(path, "-o", tmp_path / "out", "--plot", "--device", "cpu") == 0
    directory = tmp_path / "out" / "歌 $x^$, v1.2 "
    assert list_visible_names(directory) == sorted([*OUTPUT_NAMES, "picture.png"])
    assert soundfile.info(directory / "vocals.wav").subtype == "FLOAT"
    assert np.array_equal(soundfile.read(directory / "vocals.wav")[0].T, result.vocals.numpy())
    assert (directory / "melody.csv").read_text().startswith("time_s,f0_hz,voiced,confidence\n0.0,")
    melody = read_melody(directory / "melody.csv")
    assert np.array_equal(melody.voiced, result.melody.voiced) and (melody.f0_hz > 0).all()


def test_batch_reports_corrupt_files_and_continues(tmp_path, capsys):
    songs = tmp_path / "songs"
    write_wav(songs / "good.wav", generate_tone(0.3))
    write_wav(songs / "no suffix", generate_tone(0.3))
    write_wav(songs / "nan.wav", generate_tone(0.3) * np.nan)
    for name in ("bad.MP3", "notes.txt", "._good.wav"):
        (songs / name).write_text("not audio")
    assert run_separate(songs, tmp_path / "absent.wav", "-o", tmp_path / "out") == 1
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("bad.MP3", "nan.wav", "absent.wav"))
    assert "2 done, 3 failed, 2 skipped" in errors and "Traceback" not in errors
    assert list_visible_names(tmp_path / "out") == ["good", "no suffix"]
    assert run_separate(songs / "notes.txt", "-o", tmp_path / "out") == 1


def test_inputs_with_same_name_get_distinct_directories(tmp_path):
    names = ["a/song.wav", "b/song.wav", "b/song.aiff", "c/b/song.wav", "d/b/song.wav"]
    paths = [write_wav(tmp_path / name, generate_tone(0.1 * n)) for n, name in enumerate(names, 1)]
    for batch in (paths[:2], paths[2:], paths[::-1]):
        assert run_separate(*batch, "-o", tmp_path / "out") == 0
    lengths = {
        f.name: soundfile.info(f / "vocals.wav").frames for f in (tmp_path / "out").iterdir()
    }
    expected = ["song", "song (b)", "song (b, aiff)", "song (b, wav)", "song (b, 2)"]
    assert lengths == {name: 1600 * n for n, name in enumerate(expected, 1)}


def test_inputs_and_foreign_files_are_never_overwritten(tmp_path):
    output_root = tmp_path / "out"
    song = write_wav(tmp_path / "x" / "song.wav", generate_tone(0.2))
    foreign = write_wav(output_root / "other" / "vocals.wav", generate_tone(0.1))
    run_separate(song, "-o", output_root)
    protected = [foreign, write_wav(output_root / "song" / "vocals.wav", generate_tone(0.1))]
    colliding = write_wav(tmp_path / "x" / "other.wav", generate_tone(0.2))
    assert run_separate(song, colliding, protected[1], "-o", output_root) == 0
    assert [soundfile.info(path).frames for path in protected] == [1600, 1600]


@pytest.mark.parametrize("output_name", ["songs/out", "songs", "."])
def test_outputs_are_not_used_as_inputs(tmp_path, output_name, capsys):
    write_wav(tmp_path / "songs" / "a.wav", generate_tone(0.1))
    for _ in range(2):
        assert run_separate(tmp_path / "songs", "-o", tmp_path / output_name) == 0
        assert "1 done, 0 failed, 0 skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--device=cuda:99", "cuda:99"), ("--weights=absent", "absent"), ("--preset=x", "published")],
)
def test_invalid_options_fail_before_output_is_created(tmp_path, capsys, option, cause):
    assert (
        run_separate(
            write_wav(tmp_path / "a.wav", generate_tone(0.1)), "-o", tmp_path / "out", option
        )
        == 1
    )
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_quality_option_selects_model_quality(song, tmp_path):
    path = write_wav(tmp_path / "a.wav", song.mixture.numpy())
    assert run_separate(path, "-o", tmp_path / "out", "--quality=fast", "--device=cpu") == 0
    expected = separate(song.mixture, model=SourceFilter(quality="fast"), device="cpu").vocals
    assert np.array_equal(soundfile.read(tmp_path / "out/a/vocals.wav")[0].T, expected.numpy())


def test_quality_option_is_rejected_for_other_separators(tmp_path, capsys):
    path = write_wav(tmp_path / "a.wav", generate_tone(0.1))
    assert run_separate(path, "-o", tmp_path / "out", "--quality=fast", "--separator=rpca") == 1
    assert "quality" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_write_failure_leaves_no_partial_output(tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    path = write_wav(tmp_path / "a.wav", generate_tone(3))
    process = run_python(
        "-Bm", "sepmelody", "separate", path, "-o", tmp_path / "out", preexec_fn=limit_file_size
    )
    assert (
        process.returncode == 1
        and "Cannot write" in process.stderr
        and "Traceback" not in process.stderr
    )
    assert not list((tmp_path / "out").iterdir())


def test_help_does_not_import_torch():
    process = run_python("-X", "importtime", "-m", "sepmelody", "separate", "--help")
    assert (
        "--format" in process.stdout
        and "argparse" in process.stderr
        and "torch" not in process.stderr
    )


def test_demo_writes_outputs_and_reports_sdr(tmp_path, capsys):
    for _ in range(2):
        assert main(["demo", "-o", str(tmp_path)]) == 0
    assert list_visible_names(tmp_path) == ["song"] and set(OUTPUT_NAMES) < set(
        list_visible_names(tmp_path / "song")
    )
    assert float(capsys.readouterr().out.partition("Vocals SDR: ")[2].split()[0]) > 9


@pytest.mark.parametrize("command", ["separate", "index"])
def test_directory_of_outputs_is_rejected_with_cause(tmp_path, capsys, command):
    path = write_wav(tmp_path / "a.wav", generate_tone(0.1))
    assert run_separate(path, "-o", tmp_path / "separated", "--separator=mixture") == 0
    options = ["dataset.count=1", "dataset.seconds=1", "separator=mixture", "keep_stems=true"]
    benchmark(*options, f"results='{tmp_path / 'sweep'}'")
    stems_directories = [path.parent for path in (tmp_path / "sweep").rglob("vocals.wav")]
    assert len(stems_directories) == 2  # the estimate and the reference
    for directory in [tmp_path / "separated", tmp_path / "sweep", *stems_directories]:
        assert main([command, str(directory), "-o", str(tmp_path / "out")]) == 1
        assert "contains only sepmelody's own outputs" in capsys.readouterr().err
