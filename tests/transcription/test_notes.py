"""Note tracking on synthetic pitch tracks and band powers, without a separator."""

from functools import cache

import numpy as np
import pytest

from sepmelody.transcription.harmony.chords import Chord
from sepmelody.transcription.harmony.estimate import Harmony
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.notes.decode import FrameCosts, find_optimal_notes
from sepmelody.transcription.notes.features import compute_vocal_features
from sepmelody.transcription.notes.tracking import (
    match_notes_to_syllables,
    refine_notes,
    track_notes,
)
from sepmelody.transcription.notes.tuning import NoteSequence
from sepmelody.transcription.rhythm.grid import QUARTER_TICKS, BeatGrid, Metre
from sepmelody.transcription.rhythm.quantization import quantize_notes
from sepmelody.types import Melody, Note

FRAME_RATE = 50
PHRASE = [60, 62, 64, 64, 67, 65, 64, 62]  # one beat each, at 120 bpm
SCALE = [60, 62, 64, 65, 67, 69, 71, 72]


def slice_frames(start_s, duration_s):
    return slice(round(start_s * FRAME_RATE), round((start_s + duration_s) * FRAME_RATE))


class SyntheticVocals:
    """One phrase every eight seconds, with a power dip before each note as a syllable boundary."""

    def __init__(self, *phrases, note_s=0.5):
        self.times_s = np.arange(FRAME_RATE * (8 * len(phrases) + 1)) / FRAME_RATE
        self.beats = np.arange(-4, self.times_s[-1] + 4, 0.5)
        self.midi, self.power = np.zeros((2, len(self.times_s)))
        self.onsets_s = [
            1 + 8 * phrase_index + note_s * note_index
            for phrase_index, phrase in enumerate(phrases)
            for note_index in range(len(phrase))
        ]
        for onset_s, pitch in zip(self.onsets_s, np.concatenate(phrases), strict=True):
            self.midi[slice_frames(onset_s, note_s)] = pitch
            self.power[slice_frames(onset_s, note_s - 0.06)] = 1
            self.power[slice_frames(onset_s + note_s - 0.06, 0.06)] = 0.05

    def remove_power_dip(self, note_index):
        self.power[slice_frames(self.onsets_s[note_index] - 0.1, 0.1)] = 1

    def compute_features(self, lyric_onsets_s=()):
        f0_hz = np.where(self.midi > 0, 440 * 2 ** ((self.midi - 69) / 12), 0)
        melody, powers = Melody.from_f0(self.times_s, f0_hz), np.tile(self.power[:, None], 16)
        return compute_vocal_features(melody, powers, FRAME_RATE, lyric_onsets_s)

    def estimate_notes(self, key="C", chords=(), lyric_onsets_s=()):
        grid = BeatGrid(self.beats, np.arange(2, len(self.beats), 4), Metre(4), 120)
        features = self.compute_features(lyric_onsets_s)
        pitch_prior = Harmony(Key.from_string(key), chords).compute_pitch_prior
        return refine_notes(features, track_notes(features), grid, pitch_prior, 1).notes

    def estimate_pitches(self, **options):
        return [note.midi for note in self.estimate_notes(**options)]


@pytest.mark.parametrize("seed", range(12))
def test_find_optimal_notes_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    frame_count, min_sustain = rng.integers(1, 15), rng.integers(1, 5)
    costs = FrameCosts(*rng.normal(0.3, 1, (3, frame_count, 3)), rng.normal(0.5, 1, frame_count))

    def compute_note_cost(start, stop, pitch_index):
        portamento, sustain = costs.portamento[:, pitch_index], costs.sustain[:, pitch_index]
        return costs.onset[start, pitch_index] + min(
            portamento[start:sustain_start].sum() + sustain[sustain_start:stop].sum()
            for sustain_start in range(start, stop - min_sustain + 1)
        )

    @cache
    def compute_min_cost(start):
        if start == frame_count:
            return 0
        note_costs = [
            compute_note_cost(start, stop, pitch_index) + compute_min_cost(stop)
            for stop in range(start + min_sustain, frame_count + 1)
            for pitch_index in range(3)
        ]
        return min([costs.rest[start] + compute_min_cost(start + 1), *note_costs])

    gain = sum(
        costs.rest[note.start : note.stop].sum() - compute_note_cost(*note)
        for note in find_optimal_notes(costs, min_sustain)
    )
    assert costs.rest.sum() - gain == pytest.approx(compute_min_cost(0))


def test_syllable_onsets_and_pitch_steps_both_start_notes():
    vocals = SyntheticVocals(PHRASE)
    vocals.remove_power_dip(1)
    vocals.remove_power_dip(6)
    notes = vocals.estimate_notes()
    assert [note.midi for note in notes] == PHRASE
    assert [note.onset_s for note in notes] == pytest.approx(vocals.onsets_s, abs=0.05)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_portamento_adds_no_note(depth):
    vocals = SyntheticVocals(PHRASE)
    for onset_s in vocals.onsets_s[1::2]:
        vocals.midi[slice_frames(onset_s, 0.2)] -= depth * np.minimum(np.linspace(3, 0, 10), 1)
    assert vocals.estimate_pitches() == PHRASE


@pytest.mark.parametrize("depth", [0.3, 0.8, 1.5])
def test_vibrato_adds_no_note(depth):
    vocals = SyntheticVocals([64, 67], note_s=2)
    vocals.midi += depth * np.sin(2 * np.pi * 5.5 * vocals.times_s) * (vocals.midi > 0)
    assert vocals.estimate_pitches() == [64, 67]


@pytest.mark.parametrize(("key", "expected"), [("C", 65), ("G", 66)])
def test_key_prior_resolves_ambiguous_pitch(key, expected):
    vocals = SyntheticVocals([60, 62, 64, 65.5, 67, 69, 67, 62])
    assert vocals.estimate_pitches(key=key)[3] == expected


def test_chord_prior_resolves_ambiguous_pitch():
    vocals = SyntheticVocals([60, 62, 64, 65.55, 67, 69, 67, 62], note_s=0.25)
    assert vocals.estimate_pitches()[3] == 65
    assert vocals.estimate_pitches(chords=[Chord(0, 9, "D:maj")])[3] == 66


@pytest.mark.parametrize("note_s", [0.25, 0.5])
@pytest.mark.parametrize("phrase", [[67, 66, 67, 64, 63, 64, 70, 69], list(range(60, 73))])
def test_in_tune_chromatic_notes_are_preserved(phrase, note_s):
    assert SyntheticVocals(SCALE, phrase, note_s=note_s).estimate_pitches() == SCALE + phrase


def test_modulated_phrases_keep_their_pitches():
    transposed = np.add(PHRASE, 1)
    flat = transposed - 0.3 * (np.arange(8) % 2)
    vocals = SyntheticVocals(PHRASE, PHRASE, flat, transposed)
    assert vocals.estimate_pitches() == [*PHRASE, *PHRASE, *transposed, *transposed]


def test_repeat_pooling_corrects_pitch_error_and_missed_onset():
    mistuned = [*PHRASE[:5], 64.3, *PHRASE[6:]]
    single, repeated = SyntheticVocals(mistuned), SyntheticVocals(mistuned, PHRASE, PHRASE)
    for vocals in (single, repeated):
        vocals.remove_power_dip(3)
    assert single.estimate_pitches() == [60, 62, 64, 67, 64, 64, 62]
    assert repeated.estimate_pitches() == PHRASE * 3


def test_repeat_pooling_corrects_late_onset():
    vocals = SyntheticVocals(PHRASE, PHRASE, PHRASE)
    for track in (vocals.midi, vocals.power):
        track[slice_frames(2.8, 0.5)] = track[slice_frames(2.7, 0.5)].copy()
    quantized = quantize_notes(vocals.estimate_notes(), vocals.beats, QUARTER_TICKS, 16).notes
    assert [note.start % QUARTER_TICKS for note in quantized] == [0] * 24


@pytest.mark.parametrize("note_s", [0.25, 0.5])
@pytest.mark.parametrize("variant_midi", [66, 72])
def test_repeat_pooling_preserves_stable_variants(variant_midi, note_s):
    variant = [*PHRASE[:4], variant_midi, *PHRASE[5:], 60]
    vocals = SyntheticVocals(PHRASE, PHRASE, variant, PHRASE, note_s=note_s)
    assert vocals.estimate_pitches() == PHRASE + PHRASE + variant + PHRASE


def test_octave_error_is_corrected_and_octave_leap_is_preserved():
    vocals = SyntheticVocals([67, 64, 72, 60, 65, 67], note_s=1)
    vocals.midi[slice_frames(2.3, 0.3)] -= 12
    assert vocals.estimate_pitches() == [67, 64, 72, 60, 65, 67]


@pytest.mark.parametrize(("offset", "reference", "expected"), [(0.52, 0.4, 60), (0.48, -0.4, 61)])
def test_reference_tuning_resolves_quarter_tone_offset(offset, reference, expected):
    features = SyntheticVocals(np.add(PHRASE, offset)).compute_features()
    assert track_notes(features, reference).notes[0].midi == expected


def test_reference_tuning_applies_if_offsets_are_uniform():
    features = SyntheticVocals([60, 62.33, 59.67, 61, 63.33, 60.67]).compute_features()
    assert track_notes(features, 0.1).tuning == pytest.approx(0.1, abs=0.05)


def test_lyric_onset_splits_note_without_acoustic_onset():
    vocals = SyntheticVocals(PHRASE)
    vocals.remove_power_dip(3)
    assert len(vocals.estimate_pitches()) == 7
    assert vocals.estimate_pitches(lyric_onsets_s=np.add(vocals.onsets_s, 0.04)) == PHRASE


def test_equal_pitches_within_one_syllable_are_merged():
    vocals = SyntheticVocals(PHRASE)
    vocals.power[slice_frames(vocals.onsets_s[3] - 0.1, 0.1)] = 1e-3
    pitches = vocals.estimate_pitches(lyric_onsets_s=np.delete(vocals.onsets_s, [1, 3]))
    assert pitches == [60, 62, 64, 67, 65, 64, 62]


def test_match_notes_to_syllables_splits_notes_and_preserves_melisma():
    notes = [Note(0, 1, 60), Note(1, 1.5, 62), Note(1.5, 2, 62), Note(3, 4, 62)]
    syllables_s = np.array([0.05, 0.3, 0.6, 3.15])
    expected = [Note(0, 0.3, 60), Note(0.3, 0.6, 60), Note(0.6, 1, 60), Note(1, 2, 62), notes[3]]
    assert match_notes_to_syllables(NoteSequence.from_notes(notes), syllables_s).notes == expected


def test_repeat_pooling_preserves_extra_syllable():
    vocals = SyntheticVocals(PHRASE, PHRASE, PHRASE)
    pitches = vocals.estimate_pitches(lyric_onsets_s=sorted([*vocals.onsets_s, 1.26]))
    assert pitches == [60, *PHRASE * 3]


def test_phrase_attenuated_by_25_db_is_tracked():
    vocals = SyntheticVocals(PHRASE, SCALE)
    vocals.power[slice_frames(8, 8)] *= 10 ** (-25 / 10)
    assert vocals.estimate_pitches() == PHRASE + SCALE


@pytest.mark.parametrize("voiced_frame_count", [0, 1, 3])
def test_silence_or_transient_has_no_notes(voiced_frame_count):
    vocals = SyntheticVocals([0])
    vocals.midi[100 : 100 + voiced_frame_count] = 60
    assert vocals.estimate_notes(lyric_onsets_s=[0, 99]) == []
