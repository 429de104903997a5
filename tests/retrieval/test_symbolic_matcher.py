from functools import cache

import numpy as np
import pytest
import torch
from helpers import generate_tone
from scipy.signal import lfilter

import sepmelody
from sepmelody.io.stream import AudioStream
from sepmelody.metrics.separation import compute_si_sdr
from sepmelody.retrieval.symbolic_matcher import (
    FEATURES,
    PowerPattern,
    SymbolicMatcher,
    classify_power,
    compute_frame_features,
    compute_substring_distances,
    quantize_columns,
)
from sepmelody.types import Audio

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def mixtures():
    return [sepmelody.example(16, seed=seed).mixture for seed in range(3)]


@pytest.fixture(scope="module")
def descriptors(mixtures):
    matcher = SymbolicMatcher(voice="mixture")
    return [matcher.describe(AudioStream.from_audio(audio), CPU) for audio in mixtures]


@pytest.mark.parametrize("seed", range(4))
def test_substring_distances_match_recursive_levenshtein(seed):
    rng = np.random.default_rng(seed)
    query, song = (rng.integers(0, 5, (2, size)).astype(np.float32) / 4 for size in (5, 14))

    @cache
    def compute_distance(length, start, stop):
        if not length or start == stop:
            return 0.7 * (length + stop - start)
        substitution_cost = np.abs(query[:, length - 1] - song[:, stop - 1]).sum()
        return min(
            compute_distance(length - 1, start, stop - 1) + substitution_cost,
            compute_distance(length - 1, start, stop) + 0.7,
            compute_distance(length, start, stop - 1) + 0.7,
        )

    distances, starts = compute_substring_distances(query, song, 0.7)
    for stop, (distance, start) in enumerate(zip(distances, starts, strict=True), 1):
        expected = min(compute_distance(5, first, stop) for first in range(stop + 1))
        assert distance == pytest.approx(expected, abs=1e-5)
        assert distance == pytest.approx(compute_distance(5, start, stop), abs=1e-5)


def test_quantized_symbols_are_equiprobable():
    values = np.random.default_rng(0).lognormal(size=(1200, 2))
    assert np.bincount(quantize_columns(values, 12)[:, 1]).tolist() == [100] * 12


def test_classify_power_detects_all_four_patterns():
    gap, peak = np.zeros(12), 3 * np.hanning(14)[1:-1]
    two_peaks = np.concatenate([peak + 1, peak + 1])
    power = np.concatenate([gap, peak, gap, two_peaks, gap, np.full(12, 0.6), gap])
    assert classify_power(power)[[5, 18, 48, 78]].tolist() == list(PowerPattern)


def test_frame_features_of_synthetic_vowel_and_tone():
    pulses = np.float32(np.arange(16_000) % 145 == 0)  # 110 Hz
    vowel = lfilter([1], [1, -2 * 0.97 * np.cos(2 * np.pi * 660 / 16_000), 0.97**2], pulses)
    frame = compute_frame_features(torch.tensor(vowel).float())[15]
    assert frame["f0"] == pytest.approx(110, rel=0.02)
    assert frame["formant"] == pytest.approx(660, rel=0.08)
    frame = compute_frame_features(torch.tensor(generate_tone(1)[0]))[15]
    assert frame["chroma"].argmax() == 9
    assert frame["power"] == pytest.approx(0.4 / 2**0.5, rel=0.02)


@pytest.mark.parametrize("features", [*FEATURES[:-1], "patterns+f0", "power+d_power+chroma"])
def test_each_feature_retrieves_an_excerpt(mixtures, descriptors, features):
    matcher = SymbolicMatcher(features, "mixture", boost=0)
    excerpt = AudioStream.from_audio(Audio(mixtures[1].samples[:, 2048 * 40 : 2048 * 110], 16_000))
    hits = matcher.library(descriptors).match(matcher.describe_query(excerpt, CPU))
    assert hits.score.argmax() == 1
    assert hits.start_s[1] == pytest.approx(5.12, abs=0.3)


def test_boost_reduces_distance_at_song_start(descriptors):
    query, filler = descriptors[0][:240], descriptors[1][:480]
    songs = [np.concatenate([filler, query]), np.concatenate([query, filler])]
    plain, boosted = (SymbolicMatcher("f0", boost=b).library(songs).match(query) for b in (0, 0.2))
    assert plain.score[0] == pytest.approx(plain.score[1])
    assert 1 - boosted.score[1] == pytest.approx(0.8 * (1 - plain.score[1]))
    assert boosted.score[0] == plain.score[0]


def test_karaoke_filter_extracts_center_channel_within_passband(caplog):
    vocals, guitar, bass = (generate_tone(2, frequency_hz=hz)[0] for hz in (500, 800, 80))
    stereo = torch.tensor(np.stack([vocals + guitar + bass, vocals + bass]))
    assert compute_si_sdr(vocals, sepmelody.Karaoke()(Audio(stereo, 16_000)).numpy()[0]) > 20
    assert not caplog.text
    mono_estimate = sepmelody.Karaoke()(Audio(stereo[:1].expand(2, -1), 16_000)).numpy()[0]
    assert compute_si_sdr(vocals + guitar, mono_estimate) > 20
    assert "band-pass" in caplog.text


def test_only_long_excerpt_of_indexed_song_is_convincing(descriptors):
    indexed, *absent = descriptors
    library = SymbolicMatcher("f0").library([indexed])
    assert library.match(indexed[32:480]).convincing
    assert "Sing for longer" in library.match(indexed[64:128]).advice
    negatives = [song[100 : 100 + length] for song in absent for length in (64, 160, 320)]
    assert not any(library.match(query).convincing for query in negatives)
