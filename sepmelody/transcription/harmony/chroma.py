"""Chroma features of the accompaniment, for its upper register and its bass. Class 0 is C."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch

from sepmelody.dsp.clips import frequencies
from sepmelody.dsp.filterbanks import build_chroma_filterbank, build_triangular_filterbank
from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.dsp.resample import StreamResampler
from sepmelody.dsp.sequences import get_sliding_windows, normalize_rows
from sepmelody.dsp.stft import compute_power
from sepmelody.pipeline import SeparatedChunk
from sepmelody.types import Array, Note

_FRAME_RATE = 10  # frame t is centered at t / _FRAME_RATE seconds
_SAMPLE_RATE, _WINDOW_LENGTH = 5120, 2048  # the window resolves semitones in the bass
_HOP_LENGTH, _WINDOW_S = _SAMPLE_RATE // _FRAME_RATE, _WINDOW_LENGTH / _SAMPLE_RATE
_FREQUENCIES_HZ = np.fft.rfftfreq(_WINDOW_LENGTH, 1 / _SAMPLE_RATE)
_BINS_PER_SEMITONE = 3
_MIDI = np.arange(24 * _BINS_PER_SEMITONE, 96 * _BINS_PER_SEMITONE) / _BINS_PER_SEMITONE  # C1 to C7
_REGISTERS = ((62, 10), (38, 7))  # the Gaussian mean and deviation of upper and bass, in MIDI
# Subtracts 80% of the mean within two semitones, which retains only the spectral peaks.
_IS_NEAR = abs(_MIDI[:, None] - _MIDI) < 2 - 0.5 / _BINS_PER_SEMITONE
_BACKGROUND_FILTER = (np.eye(len(_MIDI)) - 0.8 * _IS_NEAR / _IS_NEAR.sum(0)).astype(np.float32)
_MIN_FUNDAMENTAL_MIDI = 39  # the harmonics of a lower note would cover any chord
_MAX_HARMONIC_RATIO = 10  # between consecutive harmonics of a note
# Thresholds for detecting a polyphonic accompaniment.
_ACTIVITY_RADIUS = _FRAME_RATE // 2
_MAX_LEAKAGE = 0.05  # the fraction of solo vocals' power that may remain in the accompaniment
_MIN_LOCAL_POWER, _MIN_GLOBAL_POWER = 0.01, 1e-4  # relative to the mixture's mean power
_MIN_CONTRAST = 0.24  # the chroma's coefficient of variation; it is lower for noise
_MIN_RELATIVE_CONTRAST = 0.37  # relative to its 80th percentile; it is lower in a drum break
_MAX_MONOPHONY = 0.88
# Beat-synchronous features.
_NOVELTY_SPANS = (1, 2, 4)  # in beats
_MIN_PARTIAL_BEAT_S = 0.1  # at either end of the song
_MAX_NOTE_S = 1.5  # a longer note adds no further evidence


class PitchClassFeatures(NamedTuple):
    """The accompaniment's spectral peaks, folded to one octave before the tuning is known."""

    upper_register: Array  # (frames, 12 * _BINS_PER_SEMITONE)
    bass: Array  # (frames, 12 * _BINS_PER_SEMITONE)
    monophony: Array  # (frames,): the fraction of the peaks that one harmonic series explains
    accompaniment_power: Array  # (frames,)
    mixture_power: Array  # (frames,)

    @classmethod
    def from_magnitudes(cls, accompaniment: Array, mixture: Array) -> Self:
        """Compute the features from two magnitude spectrograms (frames, bins)."""
        accompaniment, mixture = (x @ _build_pitch_filterbank() for x in (accompaniment, mixture))
        peaks = np.maximum(np.cbrt(accompaniment) @ _BACKGROUND_FILTER, 0)
        upper, bass = peaks @ _build_register_filters()
        powers = np.square([accompaniment, mixture]).sum(-1)
        return cls(upper, bass, _compute_monophony(peaks**3), *powers)


class Chroma(NamedTuple):
    """Twelve pitch classes per frame, in the accompaniment's tuning."""

    upper_register: Array  # (frames, 12)
    bass: Array  # (frames, 12)
    is_active: Array  # (frames,): whether a polyphonic accompaniment is present
    tuning: float | None  # semitones from concert pitch; None if no frame is active
    duration_s: float

    @classmethod
    def from_features(cls, features: PitchClassFeatures, duration_s: float) -> Self:
        """Estimate the tuning as the peaks' circular mean, and interpolate the classes at it."""
        semitones = np.arange(12 * _BINS_PER_SEMITONE) / _BINS_PER_SEMITONE
        resultant = features.upper_register.sum(0, float) @ np.exp(2j * np.pi * semitones)
        tuning = float(np.angle(resultant) / (2 * np.pi))
        distances = abs((semitones[:, None] - np.arange(12) - tuning + 6) % 12 - 6)
        weights = np.maximum(1 - _BINS_PER_SEMITONE * distances, 0).astype(np.float32)
        upper, bass = features.upper_register @ weights, features.bass @ weights
        is_active = _detect_accompaniment(features, upper)
        return cls(upper, bass, is_active, tuning if is_active.any() else None, duration_s)

    def compute_bass_novelty(self, beats: Array) -> Array:
        """Return 1 minus the correlation of the bass before and after each beat; 0 in silence."""
        times_s = beats.clip(0.5 / _FRAME_RATE)  # excludes frame 0, half of which is padding
        totals = _integrate_frames(self.bass * self.is_active[:, None], times_s)
        novelty = np.zeros(len(beats))
        for span in _NOVELTY_SPANS:
            windows = get_sliding_windows(totals, span, span)
            before = normalize_rows(totals - windows[..., 0], eps=1e-30)
            after = normalize_rows(windows[..., -1] - totals, eps=1e-30)
            novelty += (before.any(1) & after.any(1)) * (1 - (before * after).sum(1))
        return novelty / len(_NOVELTY_SPANS)


class BeatSyncChroma(NamedTuple):
    """The chroma of the accompaniment and of the notes, averaged over each beat."""

    boundaries_s: Array  # (beats + 1,), from the start of the song to its end
    is_active: Array  # (beats,)
    upper_register: Array  # (beats, 12), with zero mean and unit norm; zero where inactive
    bass: Array  # (beats, 12), likewise
    vocals: Array  # (beats, 12): the fraction of the beat that each pitch class's notes cover

    @classmethod
    def from_chroma(cls, chroma: Chroma, beats: Array, notes: Sequence[Note]) -> Self:
        """Aggregate ``chroma`` and ``notes`` between the times ``beats``."""
        is_inner = (beats > _MIN_PARTIAL_BEAT_S) & (beats < chroma.duration_s - _MIN_PARTIAL_BEAT_S)
        boundaries_s = np.concatenate([[0], beats[is_inner], [chroma.duration_s]])
        durations_s = np.maximum(np.diff(boundaries_s), 1e-9)[:, None]
        activity, upper, bass = (
            np.diff(_integrate_frames(values, boundaries_s), axis=0) / durations_s
            for values in (chroma.is_active[:, None], chroma.upper_register, chroma.bass)
        )
        is_active, vocals = activity > 0.5, np.zeros_like(upper)
        for onset_s, offset_s, midi in notes:
            span_s = onset_s, min(offset_s, onset_s + _MAX_NOTE_S)
            start, stop = np.searchsorted(boundaries_s[1:-1], span_s) + np.arange(2)
            overlaps_s = np.diff(boundaries_s[start : stop + 1].clip(*span_s))
            vocals[start:stop, round(midi) % 12] += overlaps_s
        upper, bass = normalize_rows(upper) * is_active, normalize_rows(bass) * is_active
        return cls(boundaries_s, is_active[:, 0], upper, bass, vocals / durations_s)

    @property
    def durations_s(self) -> Array:
        return np.diff(self.boundaries_s)


class ChromaExtractor:
    """Computes :class:`PitchClassFeatures` chunk by chunk. They take 11 MB per hour of audio."""

    def __init__(self) -> None:
        self._resampler: StreamResampler | None = None
        self._powers: list[Array] = []  # (separator frames, 2, bins): accompaniment and mixture
        self._powers_start = 0
        self._blocks: list[PitchClassFeatures] = []
        self._frame_count = 0

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        """Process the song's next chunk, which needs frame features but no stems."""
        samples, sample_rate = chunk.mixture.samples.float().numpy(), chunk.mixture.sample_rate
        if self._resampler is None:
            self._resampler = StreamResampler(sample_rate, _SAMPLE_RATE, len(samples), "LQ")
            self._buffer = self._padding = np.zeros((len(samples), _WINDOW_LENGTH // 2), np.float32)
        frames = chunk.get_frames()
        self._grid = frames.grid
        bin_count = np.searchsorted(frequencies(self._grid).numpy(), _FREQUENCIES_HZ[-1]) + 1
        power, mask = frames.power.numpy()[:bin_count].T, frames.mask.numpy()[:bin_count].T
        self._powers.append(np.stack([power * (1 - mask) ** 2, power], 1))
        self._process_samples(self._resampler.process(samples))

    def finalize_features(self) -> PitchClassFeatures:
        """Flush the buffered samples, and return the features of the whole song."""
        if self._resampler is None:
            raise RuntimeError("finalize_features() requires at least one call of add_chunk().")
        self._process_samples(np.hstack([self._resampler.flush(), self._padding]))
        return PitchClassFeatures(*map(np.concatenate, zip(*self._blocks, strict=True)))

    def _process_samples(self, samples: Array) -> None:
        self._buffer = np.hstack([self._buffer, samples])
        if self._buffer.shape[1] < _WINDOW_LENGTH:
            return
        windows = torch.from_numpy(self._buffer).unfold(1, _WINDOW_LENGTH, _HOP_LENGTH)
        spectra = torch.fft.rfft(windows * torch.hann_window(_WINDOW_LENGTH))
        mixture = compute_power(spectra).mean(0).sqrt().numpy()
        mask = self._pop_mask((self._frame_count + np.arange(len(mixture))) / _FRAME_RATE)
        self._blocks.append(PitchClassFeatures.from_magnitudes(mixture * mask, mixture))
        self._frame_count += len(mixture)
        self._buffer = self._buffer[:, len(mixture) * _HOP_LENGTH :]

    def _pop_mask(self, times_s: Array) -> Array:
        """Return the accompaniment's mask (times, bins) on this STFT, and discard earlier frames.

        Transferring the separator's mask avoids synthesizing the stems.
        """
        powers, grid = np.concatenate(self._powers), self._grid
        centers_s = (self._powers_start + np.arange(len(powers))) * (grid.hop / grid.sample_rate)
        phase = ((centers_s - times_s[:, None]) / _WINDOW_S).astype(np.float32)
        squared_window = np.square(np.square(np.cos(np.pi * phase))) * (abs(phase) < 0.5)
        accompaniment, mixture = np.tensordot(squared_window, powers, 1).swapaxes(0, 1)
        expired_count = int((phase[-1] < -0.5).sum())
        self._powers = [powers[expired_count:]]
        self._powers_start += expired_count
        mask = np.sqrt(accompaniment / (mixture + 1e-30))
        frequencies_hz = frequencies(grid).numpy()[: mask.shape[1]]
        return np.array([np.interp(_FREQUENCIES_HZ, frequencies_hz, row) for row in mask], "f4")


def _integrate_frames(values: Array, times_s: Array) -> Array:
    """Return (times, n): the integral of the step function ``values`` (frames, n) to each time."""
    boundaries_s = (np.arange(len(values) + 1) - 0.5) / _FRAME_RATE
    totals = np.insert(values.cumsum(0, float), 0, 0, 0) / _FRAME_RATE
    return np.column_stack([np.interp(times_s, boundaries_s, column) for column in totals.T])


def _detect_accompaniment(features: PitchClassFeatures, chroma: Array) -> Array:
    """Return whether each frame has a polyphonic accompaniment, rather than noise or leakage."""
    accompaniment, mixture, chroma = (
        get_sliding_windows(values, _ACTIVITY_RADIUS, _ACTIVITY_RADIUS, "symmetric").mean(-1)
        for values in (features.accompaniment_power, features.mixture_power, chroma)
    )
    is_audible = features.accompaniment_power > _MIN_GLOBAL_POWER * mixture.mean()
    is_audible &= accompaniment > _MIN_LOCAL_POWER * mixture
    if accompaniment.sum() <= _MAX_LEAKAGE * mixture.sum() or not is_audible.any():
        return np.zeros_like(is_audible)
    contrast = chroma.std(1) / (chroma.mean(1) + 1e-30)
    song_contrast = np.percentile(contrast[is_audible], 80)
    is_polyphonic = np.median(features.monophony[is_audible]) < _MAX_MONOPHONY
    has_chords = is_polyphonic and song_contrast > _MIN_CONTRAST
    return is_audible & (contrast > _MIN_RELATIVE_CONTRAST * song_contrast) & has_chords


def _compute_monophony(peaks: Array) -> Array:
    """Return the maximum fraction of each frame's ``peaks`` in one gapless harmonic series."""
    peaks = peaks * (_MIDI > _MIN_FUNDAMENTAL_MIDI - 0.5)
    templates = _build_harmonic_templates()
    total = harmonic = peaks @ templates[0]
    for template in templates[1:]:
        harmonic = np.minimum(peaks @ template, _MAX_HARMONIC_RATIO * harmonic)
        total = total + harmonic
    return total.max(1) / (peaks.sum(1) + 1e-30)


@cache
def _build_pitch_filterbank() -> Array:
    """Return (bins, pitches): triangles whose half-width is a pitch step or a bin, if larger."""
    bin_midi = hz_to_midi(np.maximum(_FREQUENCIES_HZ, 1))
    half_widths = np.maximum(np.gradient(bin_midi), 1 / _BINS_PER_SEMITONE)
    filterbank = build_triangular_filterbank(*map(torch.from_numpy, (bin_midi, _MIDI, half_widths)))
    return filterbank.T.float().numpy()


@cache
def _build_harmonic_templates() -> Array:
    """Return (16, pitches, fundamentals): 1 within a pitch step of each harmonic."""
    fundamentals = _MIDI[(_MIDI >= _MIN_FUNDAMENTAL_MIDI) & (_MIDI < 84)]
    distances = _MIDI[:, None] - fundamentals - 12 * np.log2(np.arange(1, 17))[:, None, None]
    return (abs(distances) < 1.5 / _BINS_PER_SEMITONE).astype(np.float32)


@cache
def _build_register_filters() -> Array:
    """Return (registers, pitches, classes), which sums the octaves under Gaussian windows."""
    folding = build_chroma_filterbank(torch.from_numpy(_MIDI), 12 * _BINS_PER_SEMITONE).numpy()
    windows = [np.exp(-0.5 * ((_MIDI - mean) / deviation) ** 2) for mean, deviation in _REGISTERS]
    return np.array([(folding * window).T for window in windows], np.float32)
