import runpy
from importlib.util import find_spec
from pathlib import Path

import mir_eval
import numpy as np
import pytest
import soxr
import torch
from helpers import generate_tone
from scipy.signal import butter, lfilter, sosfilt

from sepmelody import Audio, Melody
from sepmelody.datasets.track import Song
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.evaluation.scoring import score_estimate
from sepmelody.metrics.bss_eval import V4_RATIOS, WindowScorer, bss_eval_sources, correlate_signals
from sepmelody.metrics.melody import compute_segmentation_f, score_melody
from sepmelody.metrics.separation import SILENT_DB, compute_sdr, compute_si_sdr
from sepmelody.metrics.toeplitz import factorize_toeplitz, solve_toeplitz
from sepmelody.metrics.transcription import compute_foreign_fraction, score_notes, score_repeats
from sepmelody.separation.interface import Estimate
from sepmelody.types import Note


def generate_sources(seed, *shape):
    rng = np.random.default_rng(seed)
    references = lfilter([1], [1, -0.9], rng.normal(size=(2, *shape)))
    leaked = lfilter([0.8, 0.1, 0.2], [1], references) + 0.3 * references[::-1]
    return references, leaked + 0.5 * rng.normal(size=references.shape)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("sample_count", "upsampling"), [(3000, 1), (7680, 1), (20_001, 1), (9000, 3)]
)
def test_bss_eval_sources_equals_mir_eval(sample_count, upsampling):
    references, estimates = (
        soxr.resample(x.T.astype(np.float32), 1, upsampling).T.astype(float)
        for x in generate_sources(sample_count, sample_count)
    )
    expected = mir_eval.separation.bss_eval_sources(references, estimates, False)
    actual = bss_eval_sources(references, estimates)
    np.testing.assert_allclose(
        list(actual.values()), expected[:3], atol=1e-3 if upsampling == 1 else 0.05
    )


def run_museval(references, estimates, window_length):
    # Importing museval requires the FFmpeg executable, and its metrics module does not.
    module = runpy.run_path(str(Path(find_spec("museval").origin).with_name("metrics.py")))
    signals = (np.float64(x).transpose(0, 2, 1) for x in (references, estimates))
    return np.array(module["bss_eval"](*signals, window_length, window_length)[:4])


def compute_v4_ratios(references, estimates, window_length, *, strict=False):
    scorer = WindowScorer(*correlate_signals(references, estimates), 2, window_length)
    scorer.add_chunk(references, estimates)
    return dict(zip(V4_RATIOS, scorer.ratios[int(strict)], strict=True))


def build_song_and_estimate(references, estimates, sample_rate):
    vocals, accompaniment, *actual = (
        Audio(torch.tensor(x).float(), sample_rate) for x in (*references, *estimates)
    )
    return Song.mix(vocals, {"accompaniment": accompaniment}), Estimate(*actual)


def test_bss_eval_v4_equals_museval():
    references, estimates = generate_sources(0, 2, 26_500)
    references[0, :, 4000:8000] = estimates[0, :, 8000:12_000] = 0
    estimates[1, 0, 12_000:16_000] = -estimates[1, 1, 12_000:16_000]
    references[0, :, 16_000:20_000] *= 1e-6
    actual = compute_v4_ratios(references, estimates, 4000)
    assert np.isnan(actual["sdr"][:, 1:4]).all() and actual["sdr"][0, 4] < -100
    np.testing.assert_allclose(
        list(actual.values()), run_museval(references, estimates, 4000), atol=1e-3
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("channel_count", "sample_count"), [(1, 1500), (1, 43_000), (2, 23_000)])
def test_track_scores_equal_reference_implementations(channel_count, sample_count, monkeypatch):
    monkeypatch.setattr("sepmelody.metrics.stems._MAX_CACHED_BYTES", 500_000)  # forces two passes
    references, estimates = generate_sources(1, channel_count, sample_count)
    estimates[0, :, 2000 : sample_count * 2 // 3] = 0
    song, estimate = build_song_and_estimate(references, estimates, 2000)
    actual = score_estimate(song, estimate).values

    def get_pair(name):
        return [actual[f"vocals_{name}"], actual[f"accompaniment_{name}"]]

    medians = np.nanmedian(run_museval(references, estimates, 2000), -1)
    np.testing.assert_allclose([get_pair(f"{name}_v4") for name in V4_RATIOS], medians, atol=1e-3)
    assert (actual["vocals_sdr_v4_strict"] == 0) == (sample_count > 2000)
    mono, bss_eval = references.mean(1), mir_eval.separation.bss_eval_sources
    ratios = bss_eval(mono, estimates.mean(1), False)
    gain = ratios[0] - bss_eval(mono, np.stack([mono.sum(0)] * 2), False)[0]
    columns = [get_pair(f"{name}_mir_eval") for name in ("sdr", "sir", "sar", "nsdr")]
    np.testing.assert_allclose(columns, [*ratios[:3], gain], atol=1e-3)
    for name, metric in {"sdr_plain": compute_sdr, "si_sdr": compute_si_sdr}.items():
        assert get_pair(name) == pytest.approx(
            list(map(metric, references, estimates, strict=True)), abs=1e-3
        )


def test_v4_equals_museval_for_band_limited_references():
    references, estimates = generate_sources(2, 1, 9000)
    references = sosfilt(butter(8, 0.5, output="sos"), references) * np.hanning(9000)
    references += 3e-6 * np.random.default_rng(0).normal(size=references.shape)
    actual = compute_v4_ratios(references, estimates, 3000)
    np.testing.assert_allclose(
        list(actual.values()), run_museval(references, estimates, 3000), atol=0.1
    )


@pytest.mark.parametrize("block_size", [1, 2, 4])
def test_toeplitz_solver_equals_dense_solver(block_size):
    rng = np.random.default_rng(block_size)
    signals = lfilter([1], [1, -0.99], rng.normal(size=(block_size, 300)))
    delayed = np.concatenate([np.pad(signals, ((0, 0), (lag, 20 - lag))) for lag in range(20)])
    gram, targets = delayed @ delayed.T, rng.normal(size=(3, 20 * block_size))
    actual = solve_toeplitz(factorize_toeplitz(gram[:block_size]), targets)
    np.testing.assert_allclose(actual, np.linalg.solve(gram, targets.T).T, atol=1e-10)
    assert factorize_toeplitz(gram[:block_size] * np.linspace(1, 3, len(gram))) is None


@pytest.mark.parametrize("gain", [1, 0])
def test_centered_or_hard_panned_source_scores_as_mono(gain):
    references, estimates = generate_sources(0, 1, 8000)
    expected = compute_v4_ratios(references, estimates, 4000)
    actual = compute_v4_ratios(*(x * [[1], [gain]] for x in (references, estimates)), 4000)
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), atol=1e-3)


def test_high_band_sdr_ignores_loud_low_band():
    low_band, high_band = (
        generate_tone(1.3, 32_000, frequency_hz=211.3),
        generate_tone(1.3, 32_000, frequency_hz=9001.7) / 300,
    )
    actual = score_estimate(
        *build_song_and_estimate(
            [low_band + high_band, low_band[:, ::-1].copy()], [high_band * 0.9], 32_000
        )
    ).values
    assert actual["vocals_sdr_above_8khz"] == pytest.approx(20, abs=0.05)
    assert (
        "vocals_sdr_above_8khz"
        not in score_estimate(
            *build_song_and_estimate([low_band, high_band], [low_band], 16_000)
        ).values
    )


def test_instrumental_track_is_scored_on_false_vocals():
    song, estimate = build_song_and_estimate(
        [0 * generate_tone(1), generate_tone(1)], [0.2 * generate_tone(1)], 16_000
    )
    melody = Melody.from_f0(np.arange(0.005, 1, 0.01), [220] * 25 + [-220] * 75)
    actual = score_estimate(song, Estimate(estimate.vocals, melody=melody)).values
    assert actual["instrumental_voice_energy"] == pytest.approx(0.04)
    assert actual["instrumental_voiced_frames"] == 0.25


@pytest.mark.parametrize("seed", range(5))
def test_note_scores_equal_mir_eval(seed):
    rng = np.random.default_rng(seed)
    onsets = np.cumsum(rng.uniform(0.02, 0.2, 40)) + 1
    reference = np.column_stack(
        [onsets, onsets + rng.uniform(0.3, 0.6, 40), rng.uniform(60, 62, 40)]
    )
    actual = (reference + rng.normal(0, [0.04, 0.04, 0.4], reference.shape))[5:]
    columns = [part for x in (reference, actual) for part in (x[:, :2], midi_to_hz(x[:, 2]))]
    scores = score_notes([Note(*row) for row in reference], [Note(*row) for row in actual])
    variants = {"onset50ms": (0.05, None), "offset": (0.05, 0.2), "class150ms": (0.15, None)}
    for name, (onset_s, ratio) in variants.items():
        expected = mir_eval.transcription.precision_recall_f1_overlap(
            *columns, onset_tolerance=onset_s, offset_ratio=ratio
        )
        values = [scores[f"{statistic}_{name}"] for statistic in ("precision", "recall", "f")]
        assert values == pytest.approx(expected[:3])


@pytest.mark.parametrize(
    ("reference", "actual", "expected"),
    [(60.45, 72.55, 1), (59.6, 60.4, 0), (71.9, 48.2, 1), (60, 66, 0)],
)
def test_pitch_class_matches_within_50_cents(reference, actual, expected):
    assert score_notes([Note(0, 1, reference)], [Note(0.1, 1, actual)])["f_class150ms"] == expected


def test_foreign_fraction_counts_absent_pitch_classes():
    reference, actual = (
        [Note(0, 1, midi) for midi in row] for row in ([60, 64], [48, 64.4, 61, 65])
    )
    assert compute_foreign_fraction(reference, actual) == 0.5
    assert np.isnan(compute_foreign_fraction(reference, []))


def test_repeated_lines_are_compared_after_quantization():
    def build_line(start, pitches=(60, 62, 64, 65), step=1):
        return [Note(start + i * step, start + (i + 0.9) * step, p) for i, p in enumerate(pitches)]

    lines = [
        build_line(0),
        build_line(10),
        build_line(20),
        build_line(30),
        build_line(40, step=1.2),
        build_line(50, (60, 62, 64, 67)),
    ]
    actual = [*build_line(0), *build_line(10), *build_line(20), *build_line(30, (60, 62, 63, 65))]
    ticks = [(24 * round(onset), 24 * round(onset) + 24) for onset, _, _ in actual]
    ticks[7] = (13 * 24, 16 * 24)  # a longer last note changes nothing
    ticks[9] = (21 * 24 + 12, 22 * 24)
    assert score_repeats(lines, actual, ticks) == {"pairs": 6, "pitches": 3 / 6, "whole": 1 / 6}
    assert score_repeats(lines, [], []) == {"pairs": 6, "pitches": 0, "whole": 0}


def test_plain_and_scale_invariant_sdr():
    time = np.arange(1000) * 2 * np.pi / 100
    vocals, other = np.sin(time), np.cos(time)
    assert compute_sdr(vocals, vocals / 2) == pytest.approx(6.0206, abs=1e-4)
    assert compute_si_sdr(vocals, 7 * (vocals + other / 10)) == pytest.approx(20)


def test_silent_estimate_gets_minimum_score():
    references, estimates = generate_sources(0, 1, 8000)
    estimates[0, :, 4000:] = 0
    windows = compute_v4_ratios(references, estimates, 4000, strict=True)
    assert [windows[name][0, 1] for name in ("sdr", "sir", "sar")] == [0, SILENT_DB, SILENT_DB]
    estimates[0] = 0
    assert all(
        v[0] == SILENT_DB for v in bss_eval_sources(references[:, 0], estimates[:, 0]).values()
    )
    assert compute_si_sdr(references[0], estimates[0]) == SILENT_DB
    assert np.isnan(bss_eval_sources(estimates[:, 0], references[:, 0])["sdr"]).all()


def test_melody_scores_count_frames():
    times = np.arange(10) / 100
    reference = Melody.from_f0(times, [0, 0, 200, 200, 200, 200, 200, 200, 200, 200])
    estimate = Melody.from_f0(times, [0, 200, -200, 400, 200, 200, 200, 200, 200, 230])
    assert score_melody(reference, estimate) == pytest.approx(
        {
            "voicing_recall": 7 / 8,
            "voicing_false_alarm": 1 / 2,
            "raw_pitch_accuracy": 6 / 8,
            "raw_chroma_accuracy": 7 / 8,
            "overall_accuracy": 6 / 10,
        }
    )


def test_gaps_in_estimate_are_unvoiced():
    times = np.arange(100) / 100
    f0 = np.where((times > 0.095) & (times < 0.8) & ((times < 0.3) | (times > 0.595)), 200, 0)
    sparse = Melody.from_f0(times[f0 > 0], f0[f0 > 0])
    assert score_melody(Melody.from_f0(times, f0), sparse)["overall_accuracy"] == 1


def test_segmentation_f():
    assert compute_segmentation_f([(0, 2)], [(1, 2), (3, 3.5)], 4) == pytest.approx(2 / 3.5)
    assert compute_segmentation_f([(0, 2)], [], 4) == 0
