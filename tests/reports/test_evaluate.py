"""``evaluate`` and ``report``, from files on disk."""

import re
import shutil

import numpy as np
import pytest
from helpers import write_track, write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.datasets.directory import load_stem_directories
from sepmelody.dsp.resample import resample
from sepmelody.errors import FormatError, SettingsError

TRACK_NAMES = ["<b> & t1", "t2"]


def run_cli(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def songs():
    return {name: sepmelody.example(3, seed=seed) for seed, name in enumerate(TRACK_NAMES)}


@pytest.fixture(scope="module")
def sweep_root(tmp_path_factory, songs):
    root = tmp_path_factory.mktemp("sweep")
    for name, song in songs.items():
        write_track(root / "data" / name, song)
    for separator in ("source_filter", "oracle"):
        overrides = ["dataset=folder", f"dataset.root={root}/data", f"results={root}/out"]
        sepmelody.benchmark(f"separator={separator}", "keep_stems=true", *overrides)
    return root


@pytest.fixture
def references(sweep_root):
    return sweep_root / "data"


@pytest.fixture
def results_root(sweep_root, tmp_path):
    return shutil.copytree(sweep_root / "out", tmp_path / "out")


@pytest.fixture
def estimates(sweep_root, tmp_path):
    """The model's stems, laid out as third-party output."""
    for row in sepmelody.load_results(sweep_root / "out").itertuples():
        if row.separator == "source_filter":
            shutil.copytree(row.stems, tmp_path / "tool" / row.track)
    return tmp_path / "tool"


def test_external_stems_get_same_scores_as_sweep(references, results_root, estimates, tmp_path):
    options = ["--results", results_root, "--name", "external"]
    assert run_cli("evaluate", references, estimates, *options) == 0
    rows = sepmelody.load_results(results_root)
    assert rows["dataset"].nunique() == 1 and set(rows["status"]) == {"done"}
    columns = ["vocals_sdr_mir_eval", "accompaniment_sar_v4", "melody_overall_accuracy"]
    actual, expected = (rows[rows["setting"] == n][columns] for n in ("external", "source_filter"))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    tracks = load_stem_directories(references)
    np.testing.assert_allclose(sepmelody.evaluate(tracks, estimates)[columns], actual)
    assert run_cli("report", results_root, "--export", tmp_path / "page.html") == 0
    labels = re.findall(
        r"> ([\w ]+?)(?: \([-\d.]+\))?</label>", (tmp_path / "page.html").read_text()
    )
    assert labels == (["Reference", "source_filter", "oracle", "external"] * 2 + ["Mixture"]) * 2


def test_reevaluation_replaces_scores_but_not_other_tools(references, estimates, tmp_path):
    sepmelody.evaluate(references, estimates, results=tmp_path / "new", keep_stems=True)
    assert sepmelody.load_results(tmp_path / "new")["reference"].notna().all()
    other = shutil.copytree(estimates, tmp_path / "elsewhere" / "tool")
    with pytest.raises(SettingsError, match="--name"):
        sepmelody.evaluate(references, other, results=tmp_path / "new")
    shutil.rmtree(estimates / "t2")
    sepmelody.evaluate(references, estimates, results=tmp_path / "new")
    assert sepmelody.load_results(tmp_path / "new")["status"].tolist() == ["done", "missing"]


@pytest.mark.parametrize("name", ["song.wav", "original.wav", "take 3.wav"])
def test_mixture_copy_is_not_summed_as_stem(references, estimates, songs, name):
    (estimates / "t2" / "accompaniment.wav").rename(estimates / "t2" / "other.wav")
    expected = sepmelody.evaluate(references, estimates)["accompaniment_sdr_plain"]
    write_wav(estimates / "t2" / name, songs["t2"].mixture.numpy())
    assert sepmelody.evaluate(references, estimates)["accompaniment_sdr_plain"].equals(expected)


def test_estimates_under_reference_root_are_not_tracks(references, estimates, tmp_path):
    shutil.copytree(references, tmp_path, dirs_exist_ok=True)
    assert sepmelody.evaluate(tmp_path, estimates)["track"].tolist() == TRACK_NAMES


def test_output_directories_match_by_source_and_fail_when_stale(references, songs, tmp_path):
    paths = [
        write_wav(tmp_path / "in" / name / "mixture.wav", song.mixture.numpy())
        for name, song in songs.items()
    ]
    assert run_cli("separate", *paths, "-o", tmp_path / "o", "--separator", "classic") == 0
    assert (sepmelody.evaluate(references, tmp_path / "o")["vocals_sdr_plain"] > 3).all()
    write_wav(paths[1], songs["t2"].mixture.numpy() / 2)
    rows = sepmelody.evaluate(references, tmp_path / "o")
    assert rows["status"].tolist() == ["done", "failed"] and "has changed" in rows["error"][1]


def test_own_outputs_for_training_tracks_are_flagged(songs, tmp_path):
    data, outputs = tmp_path / "data", tmp_path / "outputs"
    for name in ("amy_1", "unseen"):
        write_track(data / name, songs["t2"])
        path = write_wav(tmp_path / f"{name}.wav", songs["t2"].mixture.numpy())
        assert run_cli("separate", path, "-o", outputs, "--separator", "network") == 0
    for results in (None, tmp_path / "results"):
        rows = sepmelody.evaluate(data, outputs, results=results)
        assert rows["heard_in_training"].tolist() == [True, False]


def test_ambiguous_format_1_directories_fail_track(references, estimates):
    shutil.copytree(estimates / "t2", estimates / "t2 (in)")
    for index, name in enumerate(["t2", "t2 (in)"]):
        (estimates / name / f".sepmelody-v1-{index:024}").touch()
    assert re.search(r"t2 or .*t2 \(in\)", sepmelody.evaluate(references, estimates)["error"][1])
    shutil.rmtree(estimates / "t2")
    assert set(sepmelody.evaluate(references, estimates)["status"]) == {"done"}


def test_format_1_directory_of_other_audio_fails_track(references, estimates):
    (estimates / "t2" / f".sepmelody-v1-{0:024}").touch()
    assert set(sepmelody.evaluate(references, estimates)["status"]) == {"done"}
    shutil.copytree(estimates / TRACK_NAMES[0], estimates / "t2", dirs_exist_ok=True)
    rows = sepmelody.evaluate(references, estimates)
    assert rows["status"].tolist() == ["done", "failed"] and "has changed" in rows["error"][1]


def test_stale_scores_are_omitted_and_named_in_caption(
    references, estimates, songs, tmp_path, capsys
):
    data = shutil.copytree(references, tmp_path / "data")
    sepmelody.evaluate(data, estimates, results=tmp_path / "new", name="before")
    write_wav(data / "t2" / "vocals.wav", songs["t2"].vocals.numpy() / 2)
    sepmelody.evaluate(data, estimates, results=tmp_path / "new", name="after")
    assert run_cli("report", tmp_path / "new", "--export", tmp_path / "a.tex") == 0
    for text in (capsys.readouterr().out, (tmp_path / "a.tex").read_text()):
        assert "(n=1)" in text and "run before again" in text
    assert run_cli("report", tmp_path / "new", "--superseded") == 0
    assert "before (old data, version" in capsys.readouterr().out


def test_corrupt_result_is_logged_and_others_are_reported(results_root, capsys):
    path = next(results_root.glob("oracle*/*/t2*.json"))
    path.write_bytes(path.read_bytes()[:50])
    path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    assert run_cli("report", results_root) == 0
    captured = capsys.readouterr()
    assert "(n=1)" in captured.out and path.name in captured.err


def test_corrupt_stem_removes_only_its_player_option(results_root, tmp_path, capsys):
    next(results_root.glob("oracle*/*/t2*.stems/vocals.wav")).write_bytes(b"RIFF")
    assert run_cli("report", results_root, "--export", tmp_path / "page.html") == 0
    assert "does not play oracle" in capsys.readouterr().err
    assert (tmp_path / "page.html").read_text().count('type="radio" name') == 7 + 5


def test_newer_result_format_raises(results_root):
    path = next(results_root.glob("oracle*/*/*.json"))
    path.write_text(re.sub(r'"format": \d+', '"format": 99', path.read_text()))
    with pytest.raises(FormatError, match="Upgrade"):
        sepmelody.load_results(results_root)


def test_evaluate_resamples_and_reports_length_mismatch(references, songs, tmp_path, capsys):
    vocals = resample(songs["t2"].vocals, 44_100).numpy()
    write_wav(tmp_path / "t2" / "Vocals.wav", vocals, 44_100)
    assert sepmelody.evaluate(references, tmp_path)["vocals_sdr_plain"].max() > 30
    write_wav(tmp_path / "t2" / "Vocals.wav", vocals[:, :50_000], 44_100)
    assert run_cli("evaluate", references, tmp_path) == 1
    errors = capsys.readouterr().err
    assert "has no estimate" in errors and "1.13 s" in errors


def test_pitch_files_are_scored_and_not_overwritten(tmp_path, capsys):
    reference, estimate = tmp_path / "a.txt", tmp_path / "b.csv"
    reference.write_text("0\t200\n0.01\t200\n0.02\t200\n0.03\t200\n")
    estimate.write_bytes(text := b"Time;Hz\r\n0;200\r\n0,01;200\r\n0,02;200\r\n0,03;400\r\n")
    assert run_cli("evaluate", reference, estimate, "--measures", "*raw*") == 0
    assert re.search(r"b.csv +0.750 +1.000", capsys.readouterr().out)
    for option in ("--export", "--tracks"):
        assert run_cli("evaluate", reference, estimate, option, estimate) == 1
    assert estimate.read_bytes() == text


@pytest.mark.parametrize("source", ["vocals", "accompaniment"])
@pytest.mark.parametrize(
    ("delay", "shift"), [(16, "1 ms late"), (400, "25 ms late"), (-4000, "250 ms early")]
)
def test_time_shifted_stem_fails_track(references, estimates, source, delay, shift):
    path = estimates / "t2" / f"{source}.wav"
    write_wav(path, np.roll(sepmelody.load(path).numpy(), delay, -1))
    rows = sepmelody.evaluate(references, estimates)
    assert rows["status"].tolist() == ["done", "failed"]
    assert f"{source} stem is {shift}" in rows["error"][1]
