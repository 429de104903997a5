"""A synthetic song, with reference stems and melody."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from sepmelody.synth import oscillator as osc
from sepmelody.synth.instruments import render_drums, render_parts, sample_timbre
from sepmelody.synth.notes import degree_to_midi
from sepmelody.synth.singer import synthesize_singing
from sepmelody.types import Array, Melody, Note

_CHORD_ROOTS = (0, 5, 3, 4)  # I vi IV V, as scale degrees
_RHYTHMS = ((1, 1, 1, 1), (1, 0.5, 0.5, 2), (1.5, 0.5, 1, 1), (2, 1, 1), (0.5, 0.5, 1, 1, 1))
_RT60_S, _REVERB_DB = 0.5, -18
_REVERB_SAMPLES = int(_RT60_S * osc.SAMPLE_RATE)


class GeneratedSong(NamedTuple):
    """Stereo stems, with the melody and the notes of the vocals."""

    vocals: Array  # (2, samples) at 16 kHz
    accompaniment: Array
    melody: Melody
    notes: list[Note]


def generate_song(duration_s: float, seed: int) -> GeneratedSong:
    """Synthesize vocals over chords, bass and drums. The vocals enter in the second bar."""
    rng = np.random.default_rng(seed)
    frame_count = max(round(duration_s * osc.CONTROL_RATE), 2)
    beat_s, tonic = 60 / int(rng.integers(92, 124)), int(rng.integers(52, 66))
    bar_count = int(duration_s / (4 * beat_s)) + 2
    notes = _compose_melody(bar_count, beat_s, tonic, rng)
    vocals, f0_hz = synthesize_singing(notes, frame_count, rng)
    accompaniment = _render_accompaniment(bar_count, beat_s, 48 + tonic % 12, frame_count, rng)
    vocals = _add_reverb(np.pad(vocals, (0, _REVERB_SAMPLES)), rng)
    vocals = np.stack([vocals[:-_REVERB_SAMPLES]] * 2) / max(osc.rms(vocals), 1.0)
    gain = 0.7 / max(np.abs(vocals + accompaniment).max(), 1)
    vocals, accompaniment = ((gain * stem).astype(np.float32) for stem in (vocals, accompaniment))
    melody = Melody.from_f0(np.arange(frame_count) / osc.CONTROL_RATE, f0_hz)
    notes = [note for note in notes if note.onset_s < duration_s]
    return GeneratedSong(vocals, accompaniment, melody, notes)


def _compose_melody(bar_count: int, beat_s: float, tonic: int, rng: Generator) -> list[Note]:
    """Start each bar on a chord tone and move stepwise. Every fourth bar ends a phrase."""
    notes, degree = [], 2
    for bar in range(1, bar_count):
        root = _CHORD_ROOTS[bar % len(_CHORD_ROOTS)]
        chord_tones = [tone for tone in range(-2, 8) if (tone - root) % 7 in (0, 2, 4)]
        degree = min(chord_tones, key=lambda tone: abs(tone - degree) + rng.random())
        beat = 4.0 * bar
        for length in (3,) if bar % 4 == 0 else _RHYTHMS[rng.integers(len(_RHYTHMS))]:
            midi = degree_to_midi(tonic, degree)
            notes.append(Note(beat * beat_s, (beat + length) * beat_s, midi))
            degree = int(np.clip(degree + rng.choice([-2, -1, -1, 1, 1, 2]), -2, 7))
            beat += length
    return notes


def _render_accompaniment(
    bar_count: int, beat_s: float, tonic: int, frame_count: int, rng: Generator
) -> Array:
    def compose_part(interval: int, note_beats: int) -> list[Note]:
        notes = []
        for beat in range(0, 4 * bar_count, note_beats):
            midi = degree_to_midi(tonic, _CHORD_ROOTS[beat // 4 % 4] + interval)
            notes.append(Note(beat * beat_s, (beat + note_beats) * beat_s, midi))
        return notes

    chords, bass = (
        render_parts(parts, sample_timbre(rng, percussive=True), frame_count, rng)
        for parts in ([compose_part(interval, 2) for interval in (0, 2, 4)], [compose_part(-14, 1)])
    )
    drums = render_drums(beat_s, frame_count, rng)
    panned_tracks = ((0.3, chords), (0.5, 0.6 * bass), (0.6, 0.5 * drums))
    mix = np.sum([np.outer([1 - pan, pan], track) for pan, track in panned_tracks], 0)
    return mix / osc.rms(mix)


def _add_reverb(signal: Array, rng: Generator) -> Array:
    """Add a low-passed diffuse tail and sometimes an echo, by circular convolution."""
    time_s = np.arange(len(signal), dtype=np.float32) / osc.SAMPLE_RATE
    tail = rng.standard_normal(len(signal), dtype=np.float32) * np.exp(-6.9 * time_s / _RT60_S)
    tail[: int(rng.uniform(0.005, 0.05) * osc.SAMPLE_RATE)] = 0  # the pre-delay
    tail /= np.linalg.norm(tail)
    if rng.random() < 0.25:
        tail[int(rng.uniform(0.07, 0.4) * osc.SAMPLE_RATE)] += rng.uniform(0.3, 0.9)
    cutoff_ratio = np.fft.rfftfreq(len(signal), 1 / osc.SAMPLE_RATE) / rng.uniform(2e3, 8e3) + 1e-3
    wet = osc.db_to_amplitude(_REVERB_DB) * torch.fft.rfft(torch.from_numpy(tail)).numpy()
    response = torch.from_numpy(1 + wet * (1 + cutoff_ratio**2) ** -0.5)
    spectrum = torch.fft.rfft(torch.from_numpy(signal).float())
    return torch.fft.irfft(spectrum * response.to(spectrum), len(signal)).numpy()
