"""Augmentations of one source, as parameter curves that the renderer applies later."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter1d

from sepmelody.dsp.sequences import find_runs, smooth_curve
from sepmelody.synth.oscillator import db_to_amplitude, generate_drift
from sepmelody.training.recordings import (
    CHROMA_BINS,
    CHROMA_HOP_FRAMES,
    EQ_FREQUENCIES_HZ,
    IndexedRecording,
    compute_active_power,
)
from sepmelody.types import Array

_OCTAVES = np.log2(EQ_FREQUENCIES_HZ.clip(70, 12_000) / 700)
# The median spectrum of the training songs' accompaniments, at octaves from 50 Hz.
_MEDIAN_OCTAVES_DB = [18, 19, 13, 6, 2, -5, -9, -13, -23]
_TARGET_SPECTRUM_DB = np.interp(np.log2(EQ_FREQUENCIES_HZ / 50), range(9), _MEDIAN_OCTAVES_DB)
# Of a harmony, in semitones. Thirds are twice as probable; each segment takes one of a pair.
_INTERVALS = (*[(3, 4)] * 2, *[(-3, -4)] * 2, (5, 7), (-5, -5), (-8, -9), (12, 12), (-12, -12))


@dataclass(frozen=True, eq=False)
class AugmentedSource:
    """An excerpt of a recording with its effects. Each curve has the shape (frames + 1,).

    Methods that change the speed reset all effects, and so must be applied first.
    """

    entry: IndexedRecording
    positions: Array  # the read position, in the recording's frames
    speed: Array  # scales the pitch and the formants too
    gain: Array
    eq_gains: Array  # at EQ_FREQUENCIES_HZ
    pan_matrix: Array  # (channels, 2)
    drive: float = 0.0  # of a tanh saturation
    am_depth: Array | float = 0.0  # of an audio-rate amplitude modulation, which causes roughness
    am_ratio: Array | float = 0.5  # its frequency relative to f0

    @classmethod
    def from_entry(cls, entry: IndexedRecording, center_frame: float, speed: Array) -> Self:
        """Return an excerpt with no effects, whose middle is at ``center_frame``."""
        positions = np.cumsum(speed) - speed
        positions = positions - positions[len(positions) // 2] + center_frame
        pan_matrix = np.ones((1, 2)) if len(entry.channel_offsets) == 1 else np.eye(2)
        return cls(entry, positions, speed, np.ones(len(speed)), np.ones(len(_OCTAVES)), pan_matrix)

    @property
    def frame_count(self) -> int:
        return len(self.positions) - 1

    @property
    def center_frame(self) -> float:
        return self.positions[len(self.positions) // 2]

    @property
    def power(self) -> Array:
        power = self.entry.recording.power.take(self.positions.astype(int), mode="wrap")
        return power * self.gain**2

    @property
    def f0_hz(self) -> Array:
        """The pitch at each frame: 0 if unvoiced, NaN if unknown."""
        # The speed is piecewise constant, so at a frame boundary it is the mean of both sides.
        speed = self.speed - np.diff(self.speed, prepend=self.speed[0]) / 2
        return np.where(self.gain > 0, self.entry.recording.read_f0(self.positions) * speed, 0)

    @property
    def audible_f0_hz(self) -> Array:
        """``f0_hz``, with NaN where a growl masks the pitch."""
        return np.where((self.am_depth > 1) & (self.f0_hz > 0), np.nan, self.f0_hz)

    @property
    def bandwidth_hz(self) -> float:
        return self.entry.recording.bandwidth_hz * float(self.speed.mean())

    @property
    def chroma(self) -> Array:
        """The excerpt's total power in each chroma bin, at its mean speed."""
        frames = self.positions[::CHROMA_HOP_FRAMES].astype(int) % len(self.entry.recording.power)
        shift = round(CHROMA_BINS * np.log2(self.speed).mean())
        return np.roll(self.entry.chroma[frames // CHROMA_HOP_FRAMES].sum(0), shift)

    def bend_pitch(self, semitones: Array | float) -> Self:
        """Change the speed by a constant or a curve of ``semitones``."""
        return self.from_entry(self.entry, self.center_frame, self.speed * 2 ** (semitones / 12))

    def add_portamento(self, rng: Generator) -> Self:
        """Change the speed, to glide into or out of about half of the voiced segments."""
        frames, bend = np.arange(self.frame_count + 1), np.zeros(self.frame_count + 1)
        for boundary in find_runs(self.f0_hz > 0).flat:
            depth = rng.uniform(-2, 9) * (rng.random() < 0.5)
            bend -= depth * np.exp(-np.abs(frames - boundary) / rng.uniform(2, 8))
        # A change of speed shifts the boundaries that follow it.
        output_frames = np.cumsum(2 ** (-bend / 12))
        output_frames += len(frames) // 2 - output_frames[len(frames) // 2]
        return self.bend_pitch(np.interp(frames, output_frames, bend))

    def match_chroma(self, reference: Self) -> Self:
        """Change the speed by up to 3 semitones, to maximize the overlap with ``reference``."""
        shifts = np.arange(-CHROMA_BINS // 4, CHROMA_BINS // 4 + 1)
        shifted = np.sqrt(self.chroma)[(np.arange(CHROMA_BINS) - shifts[:, None]) % CHROMA_BINS]
        return self.bend_pitch(12 * shifts[(shifted @ reference.chroma).argmax()] / CHROMA_BINS)

    def apply_gain(self, gain_db: float) -> Self:
        return replace(self, gain=self.gain * db_to_amplitude(gain_db))

    def normalize_level(self) -> Self:
        """Scale the active frames to unit power, with a gain of at most 13 dB."""
        return self.apply_gain(-10 * np.log10(max(compute_active_power(self.power), 0.05)))

    def compress_dynamics(self, amount: float) -> Self:
        """Compress above -12 dB, and normalize. An ``amount`` of 1 is a limiter."""
        excess = np.maximum(4 * np.sqrt(smooth_curve(self.power, 4)), 1)
        return replace(self, gain=self.gain * excess**-amount).normalize_level()

    def apply_random_gate(self, rng: Generator) -> Self:
        """Mute the source before or after a local minimum of its power."""
        frames = np.arange(self.frame_count + 1)
        is_near = np.abs(frames - rng.uniform(0.2, 0.85) * len(frames)) < 40
        boundary = frames[is_near][np.argmin(smooth_curve(self.power, 4)[is_near])]
        gate = np.clip((frames - boundary) * rng.choice([1, 1, -1]) / 3, 0, 1)
        return replace(self, gain=self.gain * gate)

    def apply_eq(self, gains_db: Array) -> Self:
        return replace(self, eq_gains=self.eq_gains * db_to_amplitude(gains_db))

    def apply_random_eq(self, std_db: float, rng: Generator) -> Self:
        """Apply a random tilt, and 12 random gains with the standard deviation ``std_db``."""
        knots = np.linspace(_OCTAVES[0], _OCTAVES[-1], 12)
        gains_db = rng.normal(0, std_db, len(knots)) + knots * rng.normal(0, std_db / 2.8)
        return self.apply_eq(np.interp(_OCTAVES, knots, gains_db))

    def match_spectrum(self, amount: float) -> Self:
        """Equalize toward a typical commercial accompaniment. An ``amount`` of 1 matches it."""
        hz, spectrum_db = EQ_FREQUENCIES_HZ, self.entry.spectrum_db
        error_db = _TARGET_SPECTRUM_DB - np.interp(hz / self.speed.mean(), hz, spectrum_db)
        gains_db = np.interp(hz.clip(50, 0.8 * self.bandwidth_hz), hz, error_db)
        gains_db = gaussian_filter1d(gains_db - np.median(gains_db), 5, mode="nearest")
        return self.apply_eq(amount * gains_db.clip(-12, 18))

    def apply_filter(self, cutoff_hz: float, order: int) -> Self:
        """Apply a Butterworth magnitude response: low-pass, or high-pass if ``order`` < 0."""
        response = (1 + (EQ_FREQUENCIES_HZ / cutoff_hz) ** (2 * order)) ** -0.5
        return replace(self, eq_gains=self.eq_gains * response)

    def apply_pan(self, pan: float) -> Self:
        """Pan at constant power. A ``pan`` of -1 is left, 1 is right, and 2 is antiphase."""
        angle, matrix = np.pi / 4 * (1 + pan), self.pan_matrix * np.sqrt(2)
        return replace(self, pan_matrix=matrix * [np.cos(angle), np.sin(angle)])

    def scale_width(self, width: float) -> Self:
        """Scale the side signal. A negative ``width`` swaps the channels."""
        matrix = 0.5 + width / 2 * np.array([[1, -1], [-1, 1]])
        return replace(self, pan_matrix=self.pan_matrix @ matrix)

    def add_roughness(self, rng: Generator) -> Self:
        """Add subharmonics, midway between the harmonics, to random segments."""
        drift = generate_drift(self.frame_count + 1, rng.uniform(15, 80), rng)
        envelope = (2 * (drift + rng.normal(0.2, 0.5))).clip(0, 1)
        return replace(self, am_depth=rng.uniform(0.2, 1) * envelope)

    def add_growl(self, rng: Generator) -> Self:
        """Spread the harmonics into noise, which preserves the spectral envelope."""
        length = self.frame_count + 1
        ratio = rng.uniform(0, 1, length) * rng.choice([-1, 1], length)
        growl = replace(self, am_depth=np.full(length, rng.uniform(1.5, 8)), am_ratio=ratio)
        return growl.apply_filter(rng.uniform(150, 500), -2)

    def create_double(self, rng: Generator) -> Self:
        """Return a copy with a slowly varying delay, as in double tracking or a chorus effect."""
        spacing = rng.uniform(20, 70)
        depth = rng.uniform(0.1, 0.5) * spacing / 40
        drift = depth * smooth_curve(generate_drift(self.frame_count + 2, spacing, rng), 8)
        lag = rng.uniform(1, 4) + drift
        return replace(self, positions=self.positions - lag[:-1], speed=self.speed - np.diff(lag))

    def create_harmony(self, rng: Generator) -> Self:
        """Return a transposed copy, which is resynchronized at power minima every 0.25 to 0.7 s."""
        positions, speed, gain = self.positions.copy(), self.speed.copy(), self.gain.copy()
        intervals = _INTERVALS[rng.integers(len(_INTERVALS))]
        power, start = self.power, 0
        while start < len(positions):
            candidates = power[start + 25 : start + 70]
            stop = start + 25 + int(candidates.argmin()) if len(candidates) else len(positions)
            speed[start:stop] *= 2 ** ((rng.choice(intervals) + rng.normal(0, 0.1)) / 12)
            offsets = np.cumsum(speed[start:stop]) - speed[start:stop]
            positions[start:stop] = offsets - offsets.mean() + self.positions[start:stop].mean()
            gain[max(start - 1, 0) : start + 1] = 0
            start = stop
        return replace(self, positions=positions, speed=speed, gain=gain)


def sample_excerpt(
    entry: IndexedRecording, frame_count: int, semitones: float, rng: Generator
) -> AugmentedSource:
    """Return an excerpt near a random active frame, transposed by ``semitones``."""
    center = rng.choice(entry.active_frames) + rng.uniform(-0.3, 0.3) * frame_count
    speed, length = 2 ** (semitones / 12), len(entry.recording.power)
    radius = speed * frame_count / 2 + 1  # the excerpt wraps around only if it has to
    center = np.clip(center, min(radius, length / 2), max(length - radius, length / 2))
    return AugmentedSource.from_entry(entry, center, np.full(frame_count + 1, speed))
