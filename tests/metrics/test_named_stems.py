"""Named stems, from a separator or from files to the table."""

import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import write_wav
from scipy.signal import lfilter

import sepmelody
from sepmelody import Audio, Estimate, Needs
from sepmelody.cli import main
from sepmelody.datasets.directory import load_stem_directories
from sepmelody.errors import SettingsError
from sepmelody.evaluation.scoring import score_estimate
from sepmelody.io.stream import AudioStream
from sepmelody.metrics.registry import Metric, list_headlines
from sepmelody.metrics.separation import compute_sdr
from sepmelody.pipeline import Pipeline

RATE = 8000
NAMES = ("vocals", "drums", "bass", "other")
RATIOS = ("sdr", "isr", "sir", "sar")


def generate_stems(seed, channel_count=1, duration_s=2):
    """Return references of coloured noise, and estimates with leakage, filtering and artifacts."""
    rng = np.random.default_rng(seed)
    shape = (len(NAMES), channel_count, int(duration_s * RATE))
    references = lfilter([1], [1, -0.5], 0.03 * rng.normal(size=shape)).astype(np.float32)
    estimates = np.einsum("ij,jct->ict", np.eye(4) + 0.1 * rng.normal(size=(4, 4)), references)
    estimates = lfilter([1, 0.1], [1], estimates) + 0.005 * rng.normal(size=shape)
    return (dict(zip(NAMES, x, strict=True)) for x in (references, estimates.astype(np.float32)))


def write_stems(root, template, stems):
    for name, samples in stems.items():
        write_wav(root / template.format(stem=name, Stem=name.title()), samples, RATE)


@pytest.fixture
def stems(tmp_path):
    references, estimates = generate_stems(0)
    write_stems(tmp_path, "data/song/{stem}.wav", references)
    return references, estimates


def evaluate_stems(root, estimates):
    write_stems(root, "tool/song/{stem}.wav", estimates)
    return sepmelody.evaluate(root / "data", root / "tool").iloc[0]


def test_musdb18_sweep_and_evaluate_equal_museval(tmp_path, monkeypatch):
    museval = pytest.importorskip("museval.metrics")
    monkeypatch.setattr("sepmelody.evaluation.scoring._CHUNK_S", 2)
    monkeypatch.setattr("sepmelody.metrics.stems._MAX_CACHED_BYTES", 0)  # forces two passes
    references, estimates = generate_stems(1, channel_count=2, duration_s=4.5)
    references["bass"][:, RATE : 2 * RATE] = 0  # museval omits this window for every stem
    mixture = {"mixture": sum(references.values())}
    write_stems(tmp_path, "musdb/test/A - B/{stem}.wav", references | mixture)
    write_stems(tmp_path, "tool/{stem}.wav", estimates)
    (path := tmp_path / "conf/separator/tool.yaml").parent.mkdir(parents=True)
    source = "import shutil, sys; shutil.copytree(*sys.argv[2:], dirs_exist_ok=True)"
    arguments = [sys.executable, "-c", source, "{input}", str(tmp_path / "tool"), "{output}"]
    path.write_text(f"_target_: sepmelody.ExternalCommand\narguments: {arguments}\n")
    overrides = ["dataset=musdb18", f"dataset.root={tmp_path}/musdb", f"results={tmp_path}/out"]
    config_directory = tmp_path / "conf"
    swept = sepmelody.benchmark(
        "separator=tool", "keep_stems=true", *overrides, config_dir=config_directory
    )
    shutil.copytree(swept["stems"][0], tmp_path / "kept/A - B")
    signals = (
        np.stack([x[name].T for name in NAMES]).astype(float) for x in (references, estimates)
    )
    windows = museval.bss_eval(*signals, RATE, RATE, bsseval_sources_version=False)[:4]
    assert np.isnan(windows).any()
    usdr = [compute_sdr(references[name], estimates[name]) for name in NAMES]
    for rows in (swept, sepmelody.evaluate(tmp_path / "musdb/test", tmp_path / "kept")):
        actual = [[rows[f"stems_{name}_{ratio}_v4"][0] for name in NAMES] for ratio in RATIOS]
        np.testing.assert_allclose(actual, np.nanmedian(windows, -1), atol=1e-3)
        assert [rows[f"stems_{name}_sdr_plain"][0] for name in NAMES] == pytest.approx(usdr, 1e-4)


def test_default_table_has_a_column_per_stem(stems, tmp_path, capsys):
    row = evaluate_stems(tmp_path, stems[1])
    assert main(["evaluate", str(tmp_path / "data"), str(tmp_path / "tool")]) == 0
    output = capsys.readouterr().out
    positions = [output.index(f"{name.title()} cSDR (dB)") for name in NAMES]
    assert positions == sorted(positions) and f"{row['stems_bass_sdr_v4']:.2f}" in output


def test_stem_metrics_have_standard_names_and_aggregates():
    csdr, usdr = Metric("stems_electric_guitar_sdr_v4"), Metric("stems_drums_sdr_plain")
    assert (csdr.heading, csdr.aggregation) == ("Electric guitar cSDR (dB)", "median")
    assert (usdr.heading, usdr.aggregation) == ("Drums uSDR (dB)", "mean")
    columns = [csdr.name, usdr.name, "stems_vocals_sdr_v4"]
    headlines = [headline.names for task in list_headlines(columns) for headline in task]
    assert ["stems_vocals_sdr_v4", csdr.name] in headlines


@pytest.mark.parametrize(
    "template",
    [
        "song_{stem}.wav",
        "1_song_({Stem}).wav",
        "song_({Stem})_model.v2.wav",
        "song - {stem}.wav",
        "htdemucs/song/{stem}.wav",
    ],
)
def test_evaluate_reads_every_precomputed_layout(stems, tmp_path, template):
    references, estimates = stems
    for name in ("song_2", "missing"):
        write_stems(tmp_path, f"data/{name}/{{stem}}.wav", references)
    write_stems(tmp_path / "tool", template, estimates)
    halved = {name: references[name] / 2 for name in NAMES}
    write_stems(tmp_path / "tool", template.replace("song", "song_2"), halved)
    rows = sepmelody.evaluate(tmp_path / "data", tmp_path / "tool").set_index("track")
    assert rows["status"].to_dict() == {"missing": "missing", "song": "done", "song_2": "done"}
    for name in NAMES:
        expected = [compute_sdr(references[name], x[name]) for x in (estimates, halved)]
        assert rows[f"stems_{name}_sdr_plain"].dropna().tolist() == pytest.approx(expected, 1e-4)


def test_precomputed_stems_are_aligned_together_in_a_sweep(stems, tmp_path):
    delayed = {name: np.pad(samples, ((0, 0), (30, 0))) for name, samples in stems[0].items()}
    write_stems(tmp_path, "tool/song_{stem}.wav", delayed)
    song = load_stem_directories(tmp_path / "data")[0].load()
    pipeline = Pipeline.of(tmp_path / "tool", "cpu")
    scores = score_estimate(song, pipeline.compute_estimate(song.mixture, name="song", truth=song))
    assert min(scores.values[f"stems_{name}_sdr_plain"] for name in NAMES) > 60


def test_evaluate_reads_one_vocals_file_and_never_the_reference(stems, tmp_path):
    references, estimates = stems
    assert len(sepmelody.evaluate(tmp_path / "data", tmp_path / "data")) == 1
    with pytest.raises(sepmelody.SepmelodyError, match="has no estimates"):
        sepmelody.evaluate(load_stem_directories(tmp_path / "data"), tmp_path)
    path = write_wav(tmp_path / "take.wav", estimates["vocals"], RATE)
    actual = sepmelody.evaluate(tmp_path / "data", path)["vocals_sdr_plain"][0]
    assert actual == pytest.approx(compute_sdr(references["vocals"], estimates["vocals"]), 1e-4)


def test_tracks_with_equal_titles_do_not_share_an_estimate(stems, tmp_path):
    for singer in ("ann", "bo"):
        write_stems(tmp_path, f"two/{singer}/song/{{stem}}.wav", stems[0])
    write_stems(tmp_path, "tool/ann/song_{stem}.wav", stems[1])
    rows = sepmelody.evaluate(tmp_path / "two", tmp_path / "tool")
    assert rows["status"].tolist() == ["done", "missing"]


def test_stems_that_the_reference_lacks_are_added_to_other(stems, tmp_path):
    references, estimates = stems
    row = evaluate_stems(
        tmp_path, estimates | dict.fromkeys(["other", "piano"], estimates["other"] / 2)
    )
    expected = compute_sdr(references["other"], estimates["other"])
    assert row["stems_other_sdr_plain"] == pytest.approx(expected, 1e-4) and "piano" in row["notes"]


@pytest.mark.parametrize(
    ("names", "expected"), [(["other"], []), (["drums"], ["drums"]), (["bass", "other"], ["bass"])]
)
def test_incomplete_estimate_has_no_other_score(stems, tmp_path, names, expected):
    references = stems[0]
    estimates = {name: references[name] for name in ("vocals", *names)}
    if "other" in names:
        estimates["other"] = sum(references.values()) - sum(estimates.values()) + estimates["other"]
    row = evaluate_stems(tmp_path, estimates)
    assert [name for name in NAMES[1:] if f"stems_{name}_sdr_v4" in row] == expected
    assert row["accompaniment_sdr_plain"] > 60


def test_parts_beside_an_accompaniment_are_scored_but_not_mixed(stems, tmp_path):
    references = stems[0]
    accompaniment = sum(references[name] for name in NAMES[1:])
    write_wav(tmp_path / "data/song/accompaniment.wav", accompaniment, RATE)
    song = load_stem_directories(tmp_path / "data")[0].load()
    np.testing.assert_allclose(song.mixture.numpy(), sum(references.values()), atol=1e-6)
    scores = score_estimate(song, Estimate(stems={"bass": Audio(references["bass"] / 2, RATE)}))
    assert scores.values["stems_bass_sdr_plain"] == pytest.approx(20 * np.log10(2))


def test_lead_and_backing_vocals_files_are_scored(stems, tmp_path):
    references, estimates = ({**x, "backing_vocals": x["drums"]} for x in stems)
    (tmp_path / "data/song/drums.wav").rename(tmp_path / "data/song/backing_vocals.wav")
    row = evaluate_stems(tmp_path, {name: estimates[name] for name in ("vocals", "backing_vocals")})
    for column, names in {
        "stems_lead": ["vocals"],
        "stems_backing_vocals": ["backing_vocals"],
        "vocals": ["vocals", "backing_vocals"],
    }.items():
        expected = compute_sdr(*(sum(map(x.get, names)) for x in (references, estimates)))
        assert row[f"{column}_sdr_plain"] == pytest.approx(expected, 1e-4)


def test_named_stems_survive_chunking_and_melody_extraction():
    def scale_mixture(mixture):
        return {
            "Lead": 0.1 * mixture.samples,
            "Backing vocals": 0.2 * mixture.numpy(),
            "x": mixture,
        }

    scale_mixture.needs = Needs(channels=2, piece_s=0.7, context_s=0.1)
    mixture = Audio(next(generate_stems(2, channel_count=3))["vocals"], RATE)
    pipeline = Pipeline.of(scale_mixture, "cpu")
    estimate = pipeline.compute_estimate(mixture)
    torch.testing.assert_close(estimate.vocals.samples, 0.3 * mixture.samples)
    chunks = list(pipeline.pieces(AudioStream.from_audio(mixture)))
    for name, gain in {"lead": 0.1, "backing_vocals": 0.2, "x": 1}.items():
        streamed = torch.cat([chunk.stems[name].samples for chunk in chunks], -1)
        for actual in (estimate.stems[name].samples, streamed):
            torch.testing.assert_close(actual, gain * mixture.samples)


@pytest.mark.parametrize(
    ("create_stems", "message"),
    [
        (lambda audio, piece: {"a/b": audio}, "letters, digits"),
        (lambda audio, piece: {"drums": "drums.wav"}, "not Audio"),
        (lambda audio, piece: {"bass" if piece.start_s else "drums": audio}, "for one chunk"),
    ],
)
def test_invalid_stems_are_rejected(create_stems, message):
    create_stems.needs = Needs(piece_s=0.5, context_s=0)
    with pytest.raises(SettingsError, match=message):
        Pipeline.of(create_stems, "cpu").compute_estimate(Audio(torch.zeros(1, 2 * RATE), RATE))
