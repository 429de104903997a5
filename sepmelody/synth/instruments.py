"""Synthetic pitched instruments and drums."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.dsp.sequences import smooth_curve
from sepmelody.synth import oscillator as osc
from sepmelody.synth.notes import rasterize_notes
from sepmelody.types import Array, Note

_LOG2_HARMONICS = np.log2(np.arange(1, osc.MAX_HARMONICS + 1))


@dataclass(frozen=True)
class Timbre:
    """The synthesis parameters of an instrument."""

    partials_db: Array  # per harmonic
    body_db: Array  # the fixed resonance curve, at ENVELOPE_HZ
    attack_s: float
    decay: float  # per second
    damping: float  # additional decay per harmonic number
    vibrato_depth: float = 0.0  # in semitones
    glide_frames: int = 0
    tremolo: float = 0.0


def sample_timbre(rng: Generator, *, percussive: bool) -> Timbre:
    """Return a random timbre: plucked or hammered if ``percussive``, else sustained."""
    partials = -rng.uniform(1, 14) * _LOG2_HARMONICS
    partials += rng.normal(0, rng.uniform(0, 6), len(partials))
    variant = rng.random()
    if variant < 0.15:  # odd harmonics: a closed pipe or square wave
        partials[1::2] -= rng.uniform(10, 30)
    elif variant < 0.3:  # sparse harmonics: a mallet instrument or organ
        partials[1:] -= 35 * (rng.random(len(partials) - 1) < 0.7)
    body = rng.uniform(0, 6) * osc.generate_drift(len(osc.ENVELOPE_HZ), rng.uniform(6, 40), rng)
    body -= 10 * np.log10(1 + (osc.ENVELOPE_HZ / rng.uniform(1200, 8000)) ** 4)
    body -= 10 * np.log10(1 + (rng.uniform(1, 500) / (osc.ENVELOPE_HZ + 1)) ** 2)
    tremolo = rng.uniform(0.1, 0.5) * (rng.random() < 0.2)
    if percussive:
        decay, damping = rng.uniform(0.3, 5), rng.uniform(0, 1)
        vibrato_depth = rng.uniform(0.1, 0.4) * (rng.random() < 0.15)
        return Timbre(partials, body, 0.002, decay, damping, vibrato_depth, tremolo=tremolo)
    vibrato_depth = rng.uniform(0.03, 0.35) * (rng.random() < 0.55)
    glide_frames = int(rng.choice([0, 0, 0, 1, 2, 4]))
    attack_s, decay = rng.uniform(0.005, 0.08), rng.uniform(0, 0.5)
    return Timbre(partials, body, attack_s, decay, 0, vibrato_depth, glide_frames, tremolo)


def render_part(notes: Sequence[Note], timbre: Timbre, frame_count: int, rng: Generator) -> Array:
    note_index, midi, elapsed_s, is_active = rasterize_notes(notes, frame_count)
    midi = smooth_curve(midi, timbre.glide_frames)
    if timbre.vibrato_depth:
        vibrato = osc.generate_vibrato(frame_count, timbre.vibrato_depth, rng)
        midi += vibrato * np.clip(elapsed_s / 0.3, 0, 1)
        midi += 0.04 * osc.generate_drift(frame_count, 15, rng)
    f0_hz = midi_to_hz(midi)
    elapsed_s = elapsed_s + 0.005
    harmonics = osc.get_harmonic_numbers(f0_hz)
    level = (1 - np.exp(-elapsed_s / timbre.attack_s)) * smooth_curve(is_active * 1.0, 1)
    velocity_db = rng.normal(0, 2.5, len(notes))[note_index]
    level *= osc.db_to_amplitude(velocity_db + osc.generate_drift(frame_count, 30, rng))
    level *= 1 + osc.generate_vibrato(frame_count, timbre.tremolo, rng)
    partials_db = rng.normal(0, 2, (len(notes), len(harmonics)))[note_index]
    partials_db += timbre.partials_db[: len(harmonics)]
    partials_db += np.interp(f0_hz[:, None] * harmonics, osc.ENVELOPE_HZ, timbre.body_db)
    decay = np.exp(-elapsed_s[:, None] * (timbre.decay + timbre.damping * harmonics))
    amplitudes = osc.db_to_amplitude(partials_db) * decay * level[:, None]
    return osc.synthesize_harmonics(f0_hz, amplitudes, rng)


def render_parts(
    parts: Sequence[Sequence[Note]], timbre: Timbre, frame_count: int, rng: Generator
) -> Array:
    signal = np.sum([render_part(notes, timbre, frame_count, rng) for notes in parts if notes], 0)
    return signal / osc.rms(signal)


def render_drums(beat_s: float, frame_count: int, rng: Generator) -> Array:
    time_s = np.arange(osc.SAMPLE_RATE // 2) / osc.SAMPLE_RATE
    noise = rng.standard_normal(len(time_s) + 2)
    kick_phase = rng.uniform(45, 70) * time_s - rng.uniform(1, 3) * np.exp(-time_s * 40)
    kick = 2 * np.sin(2 * np.pi * kick_phase) * np.exp(-time_s * rng.uniform(10, 30))
    snare_tone = np.sin(2 * np.pi * rng.uniform(160, 260) * time_s)
    snare = (0.5 * noise[2:] + snare_tone) * np.exp(-time_s * rng.uniform(12, 35))
    hi_hat = rng.uniform(0.03, 0.2) * np.diff(noise, 2) * np.exp(-time_s * rng.uniform(8, 70))
    sample_count = frame_count * osc.CONTROL_HOP
    signal = np.zeros(sample_count + len(time_s), np.float32)
    onsets = np.arange(0, sample_count, beat_s / 2 * osc.SAMPLE_RATE).astype(int)
    for eighth, onset in enumerate(onsets):
        stroke = hi_hat * rng.uniform(0.6, 1)
        if eighth % 4 == 0 or rng.random() < 0.1:
            stroke += kick * (1 if eighth % 8 == 0 else 0.7)
        if eighth % 4 == 2:
            stroke += snare
        signal[onset : onset + len(time_s)] += stroke
    return signal[:sample_count] / osc.rms(signal[:sample_count])


def render_melody(notes: Sequence[Note], duration_s: float) -> Array:
    """Synthesize ``notes`` deterministically, with a decay that articulates repeated pitches."""
    frame_count = int(duration_s * osc.CONTROL_RATE) + 2
    if not notes:
        return np.zeros(frame_count * osc.CONTROL_HOP, np.float32)
    timbre = Timbre(-9 * _LOG2_HARMONICS, np.zeros_like(osc.ENVELOPE_HZ), 0.02, 1.0, 0.1)
    return 0.2 * render_part(notes, timbre, frame_count, np.random.default_rng(0))
