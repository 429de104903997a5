"""Key and chord estimation on synthetic accompaniments, with an ideal vocal mask."""

from itertools import pairwise, product

import mir_eval
import numpy as np
import pytest
import soxr
import torch

import sepmelody
from sepmelody.dsp.hmm import sticky_viterbi, viterbi
from sepmelody.dsp.stft import compute_power, stft
from sepmelody.pipeline import SeparatedChunk
from sepmelody.separation.interface import FrameFeatures
from sepmelody.settings import GridSettings
from sepmelody.synth import oscillator
from sepmelody.synth.instruments import Timbre, render_drums, render_parts
from sepmelody.transcription.harmony.chords import QUALITIES, format_chord_label
from sepmelody.transcription.harmony.chroma import Chroma, ChromaExtractor
from sepmelody.transcription.harmony.estimate import KEYS, estimate_harmony, get_pitch_classes
from sepmelody.transcription.harmony.key import Key
from sepmelody.types import Audio, Note

GRID = GridSettings()
SAMPLE_RATE, BEAT_S, BAR_S = GRID.sample_rate, 0.5, 2
PIANO = Timbre(-7 * np.log2(np.arange(1, 121)), 0 * oscillator.ENVELOPE_HZ, 0.005, 1.0, 0.3)
CADENCE = ["F:maj", "Bb:maj", "C:7", "F:maj"]


def render_piano(parts, duration_s):
    frame_count = duration_s * oscillator.CONTROL_RATE
    samples = render_parts(parts, PIANO, frame_count, np.random.default_rng(0)) / 20
    return soxr.resample(samples, oscillator.SAMPLE_RATE, SAMPLE_RATE)[: duration_s * SAMPLE_RATE]


def render_chords(labels, detune=0.0):
    """Render one bar of each chord, with two attacks and the root in the bass."""
    parts = [[] for _ in range(5)]
    for bar_index, label in enumerate(labels):
        root, bitmap, _ = mir_eval.chord.encode(label)
        pitches = [36 + root, *(55 + (root + np.flatnonzero(bitmap) - 55) % 12)]
        onsets_s = bar_index * BAR_S + np.arange(2)
        for (part, pitch), onset_s in product(zip(parts, pitches, strict=False), onsets_s):
            part.append(Note(onset_s, onset_s + 1, pitch + detune))
    return render_piano(parts, len(labels) * BAR_S)


def extract_features(accompaniment, vocals=0, split_frames=()):
    """Process (channels, samples) or (samples,) in chunks that start at ``split_frames``."""
    accompaniment = torch.atleast_2d(torch.tensor(accompaniment).float())
    vocals = torch.as_tensor(vocals).float().expand_as(accompaniment)
    mixture = vocals + accompaniment
    vocal_power, accompaniment_power, power = (
        compute_power(stft(signal, GRID.window, GRID.hop)).sum(0)
        for signal in (vocals, accompaniment, mixture)
    )
    mask, extractor = vocal_power / (vocal_power + accompaniment_power + 1e-30), ChromaExtractor()
    for start, stop in pairwise([0, *split_frames, power.shape[1]]):
        audio = Audio(mixture[:, start * GRID.hop : stop * GRID.hop], SAMPLE_RATE)
        frames = FrameFeatures(GRID, power[:, start:stop], 1.0, mask[:, start:stop], None)
        extractor.add_chunk(SeparatedChunk(start_s=0, end_s=0, mixture=audio, frames=frames))
    return extractor.finalize_features()


def estimate_harmony_from_audio(accompaniment, vocals=0, notes=(), key=None):
    duration_s = accompaniment.shape[-1] / SAMPLE_RATE
    beats = np.arange(-2, duration_s + 2, BEAT_S)
    chroma = Chroma.from_features(extract_features(accompaniment, vocals), duration_s)
    return estimate_harmony(chroma, beats, beats[::4], notes, key)


def build_expected_chords(labels):
    return [(BAR_S * index, BAR_S * (index + 1), label) for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("key", "labels", "detune"),
    [
        ("F major", CADENCE, 0),
        ("E major", ["E:maj", "C#:min", "F#:min7", "B:sus4", "B:7", "E:maj"], 0.4),
        ("C minor", ["C:min", "Ab:maj7", "D:dim", "G:maj", "C:min"], -0.4),
        ("G major", ["G:maj", "F:maj", "C:maj", "C:min", "G:maj", "D:maj", "G:maj"], 0),
    ],
)
def test_estimate_harmony_recovers_key_chords_and_tuning(key, labels, detune):
    accompaniment = render_chords(labels, detune)
    harmony = estimate_harmony_from_audio(accompaniment)
    assert (str(harmony.key), harmony.chords) == (key, build_expected_chords(labels))
    chroma = Chroma.from_features(extract_features(accompaniment), 0)
    assert chroma.tuning == pytest.approx(detune, abs=0.07)


def test_masked_vocals_do_not_affect_chords():
    vocals = 3 * render_piano([[Note(onset_s, onset_s + 1, 75) for onset_s in range(8)]], 8)
    harmony = estimate_harmony_from_audio(render_chords(CADENCE), vocals)
    assert harmony.chords == build_expected_chords(CADENCE)


@pytest.mark.parametrize(("third", "label"), [(72, "A:min"), (73, "A:maj")])
def test_notes_determine_third_of_power_chord(third, label):
    parts = [[Note(onset_s, onset_s + 1, midi) for onset_s in range(4)] for midi in (45, 52, 57)]
    notes = [Note(index, index + 1, midi) for index, midi in enumerate([69, third, third, 76])]
    harmony = estimate_harmony_from_audio(render_piano(parts, 4), notes=notes)
    assert (harmony.key.minor, harmony.chords) == (label == "A:min", [(0, 4, label)])


def test_sinusoids_in_harmonic_series_with_gaps_are_a_chord():
    times_s = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    accompaniment = sum(np.sin(2 * np.pi * 98 * harmonic * times_s) for harmonic in (1, 4, 5, 6))
    assert estimate_harmony_from_audio(accompaniment).chords == build_expected_chords(["G:maj"])


def test_user_key_determines_chord_spelling():
    accompaniment = render_chords(["F#:maj", "B:maj", "C#:maj"])
    harmony = estimate_harmony_from_audio(accompaniment, key=Key.from_string("Gb"))
    assert harmony.chords == build_expected_chords(["Gb:maj", "Cb:maj", "Db:maj"])


def test_modulation_changes_local_key_and_pitch_prior_but_not_main_key():
    sections = [np.tile(render_chords(CADENCE[:3]), 5), np.tile(render_chords(CADENCE[:3], 1), 3)]
    harmony = estimate_harmony_from_audio(np.concatenate(sections))
    segments = [(start_s, str(key)) for start_s, key in harmony.key_segments]
    assert segments == [(0, "F major"), (30, "F# major")]
    assert str(harmony.key) == "F major"
    prior = harmony.compute_pitch_prior(np.array([-1.0, 1.0, 3.0, 31.0]))
    assert prior.sum(1) == pytest.approx(1)
    assert [set(np.argsort(row)[-3:]) for row in prior[1:]] == [{5, 9, 0}, {10, 2, 5}, {6, 10, 1}]


def test_input_without_polyphonic_accompaniment_has_no_chord():
    notes = [Note(index, index + 1, midi) for index, midi in enumerate([60, 64, 67, 65])]
    melody = render_piano([notes], 4)
    noise = np.random.default_rng(0).normal(0, 0.01, len(melody))
    cases = {
        "silence": (0 * melody, 0),
        "40 samples of silence": (np.zeros(40), 0),
        "noise": (noise, 0),
        "vocals in noise": (noise, melody),
        "vocal leakage": (0.1 * melody, melody),
        "monophonic instrument": (melody, 0),
    }
    for name, (accompaniment, vocals) in cases.items():
        harmony = estimate_harmony_from_audio(accompaniment, vocals)
        duration_s = len(accompaniment) / SAMPLE_RATE
        assert (harmony.key, harmony.chords) == (Key(0), [(0, duration_s, "N")]), name


def test_rest_and_drum_break_have_no_chord():
    drums = render_drums(BEAT_S, 4 * oscillator.CONTROL_RATE, np.random.default_rng(0)) / 20
    drums = soxr.resample(drums, oscillator.SAMPLE_RATE, SAMPLE_RATE)
    cadence, rest = render_chords(CADENCE), np.zeros(2 * SAMPLE_RATE)
    chords = estimate_harmony_from_audio(np.concatenate([drums, cadence, rest, cadence])).chords
    assert [chord.label for chord in chords] == ["N", *CADENCE, "N", *CADENCE]
    spans_s = [chord[:2] for chord in chords if chord.label == "N"]
    assert np.array(spans_s) == pytest.approx(np.array([(0, 4), (12, 14)]), abs=BEAT_S)


def test_features_are_invariant_to_chunk_boundaries():
    accompaniment, vocals = render_chords(CADENCE), render_piano([[Note(1, 7, 71)]], 8)
    expected = extract_features(accompaniment, vocals).upper_register
    chunked = extract_features(accompaniment, vocals, split_frames=(3, 170, 291)).upper_register
    assert chunked == pytest.approx(expected, abs=0.03 * float(expected.max()))


def test_chords_are_invariant_to_gain_and_channel_polarity():
    accompaniment = render_chords(CADENCE)
    harmony = estimate_harmony_from_audio(1e-4 * np.stack([accompaniment, -accompaniment]))
    assert harmony.chords == build_expected_chords(CADENCE)


@pytest.mark.parametrize("key", [*KEYS, Key(-7), Key(-6, True), Key(7), Key(7, True)], ids=str)
def test_labels_parse_with_mir_eval_and_diatonic_roots_match_signature(key):
    for root, quality in product(range(12), QUALITIES):
        label = format_chord_label(root, quality, key)
        parsed_root, bitmap, _ = mir_eval.chord.encode(label)
        assert get_pitch_classes(label) == ((parsed_root + np.flatnonzero(bitmap)) % 12).tolist()
        assert parsed_root == root and len(label.partition(":")[0]) <= 2
    qualities = {0: "maj", 2: "min", 4: "min", 5: "maj", 7: "7", 9: "min", 11: "dim"}
    for interval, quality in qualities.items():
        name = format_chord_label((7 * key.fifths + interval) % 12, quality, key).partition(":")[0]
        assert name[1:] == ("", "#", "b")[key.get_alteration(name[0])]


def test_sticky_viterbi_matches_viterbi():
    rng = np.random.default_rng(0)
    for cost in (0.0, 0.7, 3.0):
        emission = rng.normal(size=(60, 5))
        expected = viterbi(emission, -cost * (1 - np.eye(5)))
        assert sticky_viterbi(emission, np.full(60, cost)).tolist() == expected.tolist()


def test_sticky_viterbi_changes_state_at_cheapest_frame():
    costs = np.where(np.arange(6) == 2, 0.0, 9.0)
    assert sticky_viterbi(np.eye(2)[[0, 0, 0, 1, 1, 1]], costs).tolist() == [0, 0, 1, 1, 1, 1]


def test_transcribe_writes_chords_lab_that_mir_eval_parses(tmp_path):
    accompaniment = render_chords(CADENCE)
    silence = Audio(0 * accompaniment, SAMPLE_RATE)
    result = sepmelody.transcribe(accompaniment, SAMPLE_RATE, model=lambda mixture: silence)
    result.save(tmp_path)
    intervals, labels = mir_eval.io.load_labeled_intervals(str(tmp_path / "chords.lab"))
    assert (str(result.score.key), labels) == ("F major", CADENCE)
    expected = np.array([chord[:2] for chord in build_expected_chords(CADENCE)])
    assert intervals == pytest.approx(expected, abs=0.15)
