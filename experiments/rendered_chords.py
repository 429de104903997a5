"""Random songs with known keys and chords: a General MIDI ensemble and synthetic vocals."""

from itertools import pairwise
from typing import NamedTuple

import mir_eval
import numpy as np
import soxr
from sampled_music import (
    CLIP_S,
    DRUM_CHANNEL,
    SAMPLE_RATE,
    SOUNDFONTS,
    STYLES,
    MidiSequence,
    render_sequences,
)

from sepmelody.synth import oscillator
from sepmelody.synth.singer import synthesize_singing
from sepmelody.types import Note

ROOTS = "C Db D Eb E F F# G Ab A Bb B".split()
# The chords of C major and of C minor, borrowed ones included, each with its sampling weight.
CHORD_WEIGHTS = {
    "major": "C:maj 5, F:maj 8, G:maj 6, A:min 5, D:min 3, E:min 2, G:7 2, Bb:maj 1.5, D:min7 1, "
    "A:min7 1, F:maj7 1, C:7 0.5, D:maj 1, E:7 0.7, F:min 0.5, G:sus4 0.7, B:dim 0.3",
    "minor": "C:min 5, F:min 5, Ab:maj 6, Bb:maj 6, Eb:maj 4, G:maj 2, G:min 2, G:7 2, F:maj 1, "
    "C:min7 1, F:min7 1, Ab:maj7 1, G:sus4 0.5, D:dim 0.5",
}
SCALES = {"major": (0, 2, 4, 5, 7, 9, 11), "minor": (0, 2, 3, 5, 7, 8, 10)}


class AnnotatedSong(NamedTuple):
    """A mixture (samples, 2) at ``SAMPLE_RATE``, with its reference key and chords."""

    samples: np.ndarray
    key: str
    intervals: np.ndarray
    labels: list[str]


def generate_songs(song_count, seed):
    """Yield ``song_count`` songs for each soundfont."""
    rng, styles = np.random.default_rng(seed), list(STYLES)
    for soundfont in SOUNDFONTS:
        scores = [_generate_score(styles[index % len(styles)], rng) for index in range(song_count)]
        accompaniments = render_sequences([score[0] for score in scores], soundfont)
        for (_, notes, *reference), accompaniment in zip(scores, accompaniments, strict=True):
            vocals = synthesize_singing(notes, CLIP_S * oscillator.CONTROL_RATE, rng)[0]
            vocals = soxr.resample(vocals, oscillator.SAMPLE_RATE, SAMPLE_RATE)
            vocals = np.resize(vocals, len(accompaniment)) / vocals.std()
            mixture = accompaniment + 0.7 * accompaniment.std() * vocals[:, None]
            yield AnnotatedSong(mixture.astype(np.float32) / 2, *reference)


def _generate_score(style, rng):
    """Return the accompaniment's sequence, the vocal notes, the key, the intervals and labels."""
    mode, tonic = rng.choice(list(CHORD_WEIGHTS)), rng.integers(12)
    eighth_s = 30 / rng.uniform(70, 150)
    detune, bar_length = np.clip(rng.normal(0, 0.15), -0.35, 0.35), 2 * rng.choice([3, 4, 4, 4])
    names, weights = zip(*(entry.split() for entry in CHORD_WEIGHTS[mode].split(", ")), strict=True)
    weights = np.array(weights, float) / np.array(weights, float).sum()
    starts, labels, chord_tones = [], [], []  # all times are in eighths unless they end in _s
    bar_count = int(CLIP_S / eighth_s / bar_length) + 1
    for bar_index in range(bar_count):
        for offset in (0, 4) if bar_length == 8 and rng.random() < 0.25 else (0,):
            is_tonic = bar_index % 4 == 0 and not offset
            root, quality = (names[0] if is_tonic else rng.choice(names, p=weights)).split(":")
            root = (ROOTS.index(root) + tonic) % 12
            starts.append(bar_length * bar_index + offset)
            labels.append(f"{ROOTS[root]}:{quality}")
            chord_tones.append((root + np.flatnonzero(mir_eval.chord.QUALITIES[quality])) % 12)
    spans = list(pairwise([*starts, bar_length * bar_count]))
    chords = list(zip(spans, chord_tones, strict=True))
    scale = (tonic + np.array(SCALES[mode])) % 12
    sequence = _generate_accompaniment(style, chords, scale, bar_length, eighth_s, detune, rng)
    notes = [
        Note(start * eighth_s, stop * eighth_s, midi + detune)
        for start, stop, midi in _generate_melody(chords, scale, 62, rng)
    ]
    intervals = np.minimum(np.array(spans) * eighth_s, CLIP_S)
    chord_count = int((intervals[:, 0] < CLIP_S).sum())
    return sequence, notes, f"{ROOTS[tonic]} {mode}", intervals[:chord_count], labels[:chord_count]


def _generate_melody(chords, scale, center_midi, rng):
    """Yield (start, stop, pitch): mostly chord tones on the beats, and scale tones between them."""
    midi = center_midi
    for (start, chord_stop), chord_tones in chords:
        while start < chord_stop:
            stop = min(start + rng.choice([1, 1, 2, 2, 3, 4]), chord_stop)
            classes = chord_tones if rng.random() < (0.3 if start % 2 else 0.8) else scale
            midi = _find_nearest_pitch(classes, 0.7 * midi + 0.3 * center_midi + rng.normal(0, 3))
            if rng.random() > 0.2:
                yield start, stop, midi
            start = stop


def _find_nearest_pitch(pitch_classes, midi):
    pitches = np.add.outer(12 * np.arange(10), pitch_classes).ravel()
    return pitches[abs(pitches - midi).argmin()]


def _generate_accompaniment(style, chords, scale, bar_length, eighth_s, detune, rng):
    chord_programs, bass_programs, lead_programs, drum_probability = STYLES[style]
    sequence = MidiSequence(rng)

    def add_note(channel, start, stop, midi, velocity=90):
        sequence.add_note(channel, start * eighth_s, stop * eighth_s, midi, velocity)

    channel_programs = [chord_programs, chord_programs, bass_programs, lead_programs]
    for channel, programs in enumerate(channel_programs):
        program = rng.choice(programs)
        sequence.initialize_channel(channel, program, rng.integers(30, 100), rng.integers(75, 115))
        sequence.add_pitch_bend(0, channel, detune)
    for channel in range(rng.integers(1, 3)):
        min_midi, is_arpeggio = rng.integers(45, 62), rng.random() < 0.35
        pattern = rng.random(bar_length) < (1 if is_arpeggio else rng.random())
        for (start, stop), chord_tones in chords:
            voicing = [midi for midi in range(min_midi, min_midi + 17) if midi % 12 in chord_tones]
            steps = [step for step in range(start + 1, stop) if pattern[step % bar_length]]
            for step, next_step in pairwise([start, *steps, stop]):
                end = min(step + 3, stop) if is_arpeggio else next_step
                for midi in [voicing[(step - start) % len(voicing)]] if is_arpeggio else voicing:
                    add_note(channel, step, end, midi, 85 - 15 * (step % 2))
    if rng.random() < 0.8:
        stride = rng.choice([1, 2, 2, 4])
        for (start, stop), chord_tones in chords:
            bass_tone = chord_tones[1:2] if rng.random() < 0.1 else chord_tones[:1]
            for step in range(start, stop, stride):
                index = 0 if step == start else rng.choice(3, p=[0.55, 0.3, 0.15])
                classes = [bass_tone, chord_tones, scale][index]
                midi = _find_nearest_pitch(classes, 36 + rng.normal(0, 2))
                add_note(2, step, min(step + stride, stop), midi)
    if rng.random() < 0.4:
        for start, stop, midi in _generate_melody(chords, scale, 70, rng):
            add_note(3, start, stop, midi, 75)
    if rng.random() < drum_probability:
        kit = rng.choice([0, 8, 16, 24])
        sequence.initialize_channel(DRUM_CHANNEL, kit, 63, rng.integers(85, 127))
        for step in range(chords[-1][0][1]):
            for drum in [42, *{0: [36], 2: [38]}.get(step % bar_length % 4, [])]:
                sequence.add_note(DRUM_CHANNEL, step * eighth_s, step * eighth_s + 0.1, drum, 100)
    return sequence
