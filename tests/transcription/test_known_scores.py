"""End-to-end transcription of known scores, synthesized with vibrato and portamento."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import create_steady_analysis

import sepmelody
from sepmelody.settings import ScoreSettings
from sepmelody.synth import oscillator
from sepmelody.synth.instruments import render_parts, sample_timbre
from sepmelody.synth.notes import degree_to_midi
from sepmelody.synth.singer import synthesize_singing
from sepmelody.transcription.result import Transcription
from sepmelody.transcription.rhythm.grid import EIGHTH_TICKS, QUARTER_TICKS
from sepmelody.types import Note

# Scale degrees and durations in beats; None is a rest. The first note is an upbeat.
WALTZ = [(-3, 1), (0, 2), (2, 1), (4, 1), (2, 1), (0, 1), (3, 2), (5, 1), (4, 2), (None, 1)]
WALTZ += [(5, 1.5), (4, 0.5), (3, 1), (2, 2), (0, 1), (1, 1), (2, 1), (-1, 1), (0, 3)]
MARCH = [(-3, 1), (0, 1), (1, 0.5), (2, 0.5), (4, 2), (5, 1.5), (4, 0.5), (3, 1), (5, 1)]
MARCH += [(4, 1), (2, 1), (0, 1), (2, 1), (1, 3), (None, 1), (2, 1), (3, 1), (4, 2)]
MARCH += [(3, 1), (2, 0.5), (1, 0.5), (0, 2), (1, 1), (2, 1), (1, 1), (-1, 1), (0, 4)]
ROOT_DEGREES = {3: (0, 0, 3, 4, 3, 0, 4, 0), 4: (0, 3, 0, 4, 0, 3, 4, 0)}  # by beats per bar
XFAIL_MISSED_NOTES = pytest.mark.xfail(
    reason="the shipped weights assign some synthetic vocal notes to the accompaniment",
    raises=AssertionError,
    strict=True,
)


def synthesize_song(melody, beats_per_bar, tempo, tonic, detune=0.0, accompanied=True):
    """Return audio with a two-bar introduction, and each note's start in beats and pitch."""
    rng, beat_s = np.random.default_rng(0), 60 / tempo
    starts = 2 * beats_per_bar - 1 + np.cumsum([0] + [duration for _, duration in melody])
    frame_count = int((starts[-1] + 1) * beat_s * oscillator.CONTROL_RATE)
    reference, notes = [], []
    for start, (degree, duration) in zip(starts, melody, strict=False):
        if degree is not None:
            midi = degree_to_midi(tonic, degree)
            reference.append((start, midi))
            notes.append(Note(start * beat_s, (start + duration) * beat_s, midi + detune))
    samples = synthesize_singing(notes, frame_count, rng, vibrato_depth=0.5)[0]

    def build_part(degree, octave, bar_positions):
        part = []
        for bar_index, root in enumerate((0, 4, *ROOT_DEGREES[beats_per_bar])):
            midi = degree_to_midi(tonic + 12 * octave + detune, root + degree)
            part_starts = [bar_index * beats_per_bar + position for position in bar_positions]
            part += [Note(start * beat_s, (start + 1) * beat_s, midi) for start in part_starts]
        return part

    if accompanied:
        bass = [build_part(0, -2, [0])]
        chords = [build_part(degree, -1, range(beats_per_bar)) for degree in (0, 2, 4)]
        for parts in (bass, chords):
            instrument = render_parts(parts, sample_timbre(rng, percussive=True), frame_count, rng)
            samples = samples + 0.4 * instrument * oscillator.rms(samples)
    audio = sepmelody.Audio(torch.tensor(samples / 10).float()[None], oscillator.SAMPLE_RATE)
    return audio, reference


def list_notated_notes(score):
    """Return each note's start in beats from the first bar, and its pitch."""
    notes, bar_start = [], 0
    for bar in score.bars:
        attacks = [event for event in bar.events if event.midi and not event.tie_stop]
        notes += [((bar_start + event.start) / QUARTER_TICKS, event.midi) for event in attacks]
        bar_start += bar.metre.bar_ticks
    return notes


@pytest.mark.parametrize(
    ("melody", "beats_per_bar", "tempo", "tonic", "detune", "key"),
    [
        (MARCH, 4, 104, 62, 0.0, "D major"),
        (WALTZ, 3, 120, 65, 0.0, "F major"),
        pytest.param(MARCH, 4, 92, 58, 0.4, "Bb major", marks=XFAIL_MISSED_NOTES),
        (WALTZ, 3, 108, 55, -0.4, "G major"),
    ],
)
def test_transcribe_recovers_score(melody, beats_per_bar, tempo, tonic, detune, key):
    audio, reference = synthesize_song(melody, beats_per_bar, tempo, tonic, detune)
    result = sepmelody.transcribe(audio)
    assert (str(result.score.metre), str(result.score.key)) == (f"{beats_per_bar}/4", key)
    assert result.score.tempo == pytest.approx(tempo, rel=0.02)
    assert result.tuning == pytest.approx(detune, abs=0.1)
    intonation = [note.midi - round(note.midi) for note in result.intoned_notes]
    assert np.median(intonation) == pytest.approx(0, abs=0.08)
    assert list_notated_notes(result.score) == reference


def test_transcribe_recovers_pitches_and_intervals_of_solo_vocals():
    audio, reference = synthesize_song(MARCH, 4, 100, 60, accompanied=False)
    starts, pitches = np.array(list_notated_notes(sepmelody.transcribe(audio).score)).T
    expected_starts, expected_pitches = np.array(reference).T
    assert pitches.tolist() == expected_pitches.tolist()
    assert np.diff(starts).tolist() == np.diff(expected_starts).tolist()


def test_repeated_syllables_are_separate_notes():
    notes = [Note(0.5 + 0.5 * index, 0.93 + 0.5 * index, 60) for index in range(6)]
    vocals = synthesize_singing(notes, 400, np.random.default_rng(1))[0]
    result = sepmelody.transcribe(vocals / 10, oscillator.SAMPLE_RATE)
    assert [note.midi for note in result.notes] == [60] * 6


def test_transcribe_options_override_estimates():
    audio, reference = synthesize_song(MARCH, 4, 104, 62)
    options = {"tempo": 52, "metre": "2/4", "key": "B minor", "finest": 8, "transpose": -2}
    result = sepmelody.transcribe(audio, **options)
    score = result.score
    assert (score.tempo, str(score.metre), str(score.key)) == (52, "2/4", "A minor")
    assert min(event.length for bar in score.bars for event in bar.events) == EIGHTH_TICKS
    assert list_notated_notes(score)[0][1] == reference[0][1] - 2 == result.notes[0].midi - 2
    # `finest` omits notes from the score only.
    assert len(list_notated_notes(score)) < len(result.notes)
    assert result.notes == sepmelody.transcribe(audio, **options | {"finest": 32}).notes


def test_notes_csv_reports_unclipped_intonation_in_song_tuning(tmp_path):
    analysis = create_steady_analysis([Note(0, 1, 60), Note(1, 2, 62), Note(2, 3, 64)], 4)
    analysis = replace(analysis, measured_midi=np.array([60.2, 63.46, 63.5]), tuning=0.2)
    Transcription(analysis, ScoreSettings()).save(tmp_path)
    midi, notated = np.loadtxt(tmp_path / "notes.csv", delimiter=",", skiprows=1, usecols=(2, 3)).T
    assert (midi.tolist(), notated.tolist()) == ([60, 63.26, 63.3], [60, 62, 64])
    assert sepmelody.load_transcription(tmp_path).notes == analysis.notes
