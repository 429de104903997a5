"""Beats, tempo, metre and downbeats, on synthetic audio unlike the network's training data."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sepmelody.dsp.stft import stft
from sepmelody.separation.interface import FrameFeatures
from sepmelody.settings import METRES, GridSettings, ScoreSettings
from sepmelody.transcription.features import SpectralFeatures
from sepmelody.transcription.harmony.chroma import Chroma
from sepmelody.transcription.rhythm.estimate import RhythmFeatures, decode_downbeats, estimate_grid
from sepmelody.transcription.rhythm.network import (
    WEIGHTS_PATH,
    Activations,
    BeatNetwork,
    compute_beat_features,
    load_network,
)
from sepmelody.types import Note

SAMPLE_RATE = 16_000
CHORDS = [(48, 52, 55), (45, 48, 52), (41, 45, 48), (43, 47, 50)]
STRAIGHT, SWUNG, TERNARY = (0, 1 / 2), (0, 2 / 3), (0, 1 / 3, 2 / 3)


def synthesize_accompaniment(beats, bar_positions, phases):
    """Put a bass on strong beats, a snare on weak ones, and a chord and a hi-hat at ``phases``."""
    rng, samples = np.random.default_rng(0), np.zeros(int((beats[-1] + 2) * SAMPLE_RATE))
    times_s = np.arange(SAMPLE_RATE) / SAMPLE_RATE

    def add_event(onset_s, waveform, gain, decay_s):
        envelope = gain * np.exp(-times_s / decay_s)
        samples[int(onset_s * SAMPLE_RATE) :][:SAMPLE_RATE] += envelope * waveform

    def synthesize_tone(midi):
        phase = 2 * np.pi * 440 * 2 ** ((midi - 69) / 12) * times_s
        return sum(np.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3))

    tones = {midi: synthesize_tone(midi) for midi in range(28, 70)}
    rows = zip(beats, np.diff(beats), bar_positions, np.cumsum(bar_positions == 0), strict=False)
    for beat_s, period_s, position, bar_index in rows:
        chord = CHORDS[bar_index % 4]
        if position == 0 or (position == 2 and bar_positions.max() == 3):
            add_event(beat_s, tones[chord[0] - 12], 1.2 - 0.3 * position, 0.25)
        else:
            add_event(beat_s, rng.normal(size=SAMPLE_RATE), 0.6, 0.05)
        for phase in phases:
            onset_s, chord_gain = beat_s + phase * period_s, 0.3 - 0.15 * (phase > 0)
            add_event(onset_s, np.diff(rng.normal(size=SAMPLE_RATE + 1)), 0.1, 0.02)
            add_event(onset_s, sum(tones[midi + 12] for midi in chord), chord_gain, 0.15)
    return samples


def estimate_grid_from_audio(samples, hop=320, notes=(), vocal_mask=0.0, **options):
    power = stft(torch.tensor(samples).float(), 1024, hop).abs().square()
    power = power / power.mean().clamp_min(1e-20)
    mask = torch.full_like(power, vocal_mask)
    frames = FrameFeatures(GridSettings(hop=hop), power, 1.0, mask, torch.zeros(1, 1))
    spectral, network = SpectralFeatures.from_frames(frames), load_network()
    activations = network.predict_activations(spectral.accompaniment_semitones, SAMPLE_RATE / hop)
    features = RhythmFeatures(activations, notes, spectral.accompaniment_presence, np.zeros_like)
    return estimate_grid(features, ScoreSettings(**options))


def generate_beats(tempo, beats_per_bar, duration_s=24):
    """Return beat times at a constant tempo, and their positions in the bar, after one upbeat."""
    beats = np.arange(0.3, duration_s, 60 / tempo)
    return beats, (np.arange(len(beats)) - 1) % beats_per_bar


def assert_times_match(estimate, reference):
    """Compare within 40 ms, except at both ends, where the accompaniment is silent."""
    reference = reference[1:-2]
    estimate = estimate[(estimate > reference[0] - 0.1) & (estimate < reference[-1] + 0.1)]
    assert estimate == pytest.approx(reference, abs=0.04)


@pytest.mark.parametrize(
    ("metre", "beats_per_bar", "tempo", "phases"),
    [
        ("4/4", 4, 76, STRAIGHT),
        ("4/4", 4, 164, STRAIGHT),
        ("4/4", 4, 126, SWUNG),
        ("3/4", 3, 112, STRAIGHT),
        ("6/8", 2, 64, TERNARY),
        ("6/8", 2, 104, TERNARY),
        ("12/8", 4, 70, TERNARY),
    ],
)
def test_estimate_grid_recovers_tempo_metre_and_downbeats(metre, beats_per_bar, tempo, phases):
    beats, positions = generate_beats(tempo, beats_per_bar)
    grid = estimate_grid_from_audio(synthesize_accompaniment(beats, positions, phases))
    assert (str(grid.metre), grid.tempo) == (metre, pytest.approx(tempo, rel=0.005))
    assert_times_match(grid.beats, beats)
    assert_times_match(grid.downbeats, beats[positions == 0])
    assert "/8" in metre or grid.swing == (phases == SWUNG)


def test_beats_track_accelerando_at_non_default_frame_rate():
    beats = np.cumsum(60 / np.linspace(100, 124, 140))
    positions = np.arange(len(beats)) % 4
    grid = estimate_grid_from_audio(synthesize_accompaniment(beats, positions, STRAIGHT), hop=256)
    assert_times_match(grid.beats, beats)
    assert_times_match(grid.downbeats, beats[positions == 0])


@pytest.mark.parametrize(
    ("options", "tempo_and_bar_length", "phases", "expected_beats_per_bar"),
    [
        ({"metre": "6/8"}, (100, 3), STRAIGHT, 2),
        ({"metre": "3/4"}, (64, 2), TERNARY, 3),
        ({"metre": "5/4"}, (132, 5), STRAIGHT, 5),
        ({"metre": "2/4", "tempo": 60}, (120, 4), STRAIGHT, 2),
    ],
)
def test_user_metre_preserves_downbeats(
    options, tempo_and_bar_length, phases, expected_beats_per_bar
):
    beats, positions = generate_beats(*tempo_and_bar_length)
    grid = estimate_grid_from_audio(synthesize_accompaniment(beats, positions, phases), **options)
    assert (str(grid.metre), grid.metre.beats_per_bar) == (options["metre"], expected_beats_per_bar)
    assert_times_match(grid.downbeats, beats[positions == 0])


def test_user_tempo_selects_double_time():
    beats, positions = generate_beats(80, 4)
    grid = estimate_grid_from_audio(synthesize_accompaniment(beats, positions, STRAIGHT), tempo=158)
    assert grid.tempo == 158
    assert_times_match(grid.beats, np.arange(beats[0], beats[-1], 60 / 160))


def test_bass_novelty_distinguishes_first_beat_from_third():
    beats, activation = np.arange(0, 20, 0.5), 0.8 * (np.arange(1000) % 50 == 0)
    bass = np.eye(12)[7 * ((np.arange(200) + 10) // 20) % 12]  # changes at 1 s, 3 s and so on
    chroma = Chroma(bass, bass, np.ones(200, bool), 0.0, 20.0)
    features = RhythmFeatures(Activations(*[activation] * 3), [], 1.0, chroma.compute_bass_novelty)
    downbeats = beats[decode_downbeats(features.compute_downbeat_logits(beats), 4)]
    assert downbeats.tolist() == list(range(1, 20, 2))


def test_irregular_bar_does_not_shift_other_downbeats():
    is_downbeat = np.r_[np.arange(48) % 4, 0, 1, np.arange(48) % 4] == 0
    assert decode_downbeats(3.0 * is_downbeat, 4).tolist() == np.flatnonzero(is_downbeat).tolist()


@pytest.mark.parametrize(
    ("metre", "tempo", "note_beats"),
    [
        ("4/4", 96, (2, 0.5, 0.5, 1)),
        ("3/4", 120, (2, 0.5, 0.5)),
        ("6/8", 66, (1, 1 / 3, 1 / 3, 1 / 3)),
    ],
)
def test_solo_vocals_have_downbeats_at_long_notes(metre, tempo, note_beats):
    boundaries_s = 1 + np.cumsum([0, *note_beats * 12]) * 60 / tempo
    notes = [Note(onset_s, offset_s, 60) for onset_s, offset_s in pairwise(boundaries_s)]
    samples = np.ones(int(boundaries_s[-1] * SAMPLE_RATE))
    grid = estimate_grid_from_audio(samples, notes=notes, vocal_mask=1.0)
    assert (str(grid.metre), grid.tempo) == (metre, pytest.approx(tempo, rel=0.01))
    assert_times_match(grid.downbeats, boundaries_s[:: len(note_beats)])


@pytest.mark.parametrize("duration_s", [0.001, 0.4, 3])
@pytest.mark.parametrize("gain", [0, 1])
def test_grid_is_valid_for_short_silence_and_noise(duration_s, gain):
    samples = gain * np.random.default_rng(0).normal(size=int(duration_s * SAMPLE_RATE))
    for options in [{}, {"tempo": 30}, {"tempo": 300}, *({"metre": metre} for metre in METRES)]:
        grid = estimate_grid_from_audio(samples, **options)
        assert (np.diff(grid.beats) > 0).all() and (np.diff(grid.bar_starts) > 0).all()
        assert grid.downbeats[0] < 0 and grid.downbeats[-1] > duration_s
        assert 30 <= grid.tempo <= 300


def test_beat_features_are_gain_invariant():
    spectrogram = 0.1 + torch.rand(1, 300, 96, generator=torch.Generator().manual_seed(0))
    expected = compute_beat_features(spectrogram)
    torch.testing.assert_close(compute_beat_features(40 * spectrogram), expected, atol=2e-3, rtol=0)


def test_weights_round_trip(tmp_path):
    network, features = BeatNetwork().half().float(), torch.ones(1, 20, 66)
    network.save_weights(path := tmp_path / "beats.safetensors")
    torch.testing.assert_close(load_network(path)(features), network(features))


def test_save_weights_uses_tensor_keys_of_shipped_file(tmp_path):
    load_network().save_weights(path := tmp_path / "beats.safetensors")
    torch.testing.assert_close(load_file(path), load_file(WEIGHTS_PATH), atol=0, rtol=0)
