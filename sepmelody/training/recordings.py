"""Preprocessed recordings, their layout in one sample buffer, and weighted sampling from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from typing import Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from sepmelody.dsp.filterbanks import build_chroma_filterbank
from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.dsp.resample import resample_array
from sepmelody.dsp.stft import compute_power
from sepmelody.synth.oscillator import CONTROL_RATE
from sepmelody.types import Array

SAMPLE_RATE = 32_000
HOP_LENGTH = SAMPLE_RATE // CONTROL_RATE  # a frame is 10 ms in this package, unless stated
MAX_MIDI = 97
EQ_FREQUENCIES_HZ = np.geomspace(20, SAMPLE_RATE / 2, 96)  # of mean spectra and equalizer gains
CHROMA_BINS, CHROMA_HOP_FRAMES = 60, 25  # 60 bins per octave resolve differences in tuning
_CHROMA_MIN_HZ, _CHROMA_MAX_HZ = 150, 1500
_MAX_SPECTRUM_FRAMES = 500
_WRAP_LENGTH = 5 * HOP_LENGTH  # circular padding of each channel, so that a read never wraps


class SourceType(StrEnum):
    """A recording's use in a mixture. The values are stored in the preprocessing cache."""

    VOCALS = "voice"
    STEM = "stem"  # of a song's accompaniment
    INSTRUMENTAL = "instrumental"
    INSTRUMENT = "instrument"
    RESYNTHESIZED_VOCALS = "made voice"
    HARMONIZED_LEAD = "harmonized lead"
    HARMONY = "harmony"  # belongs to the harmonized lead with the same `song`
    SYNTHETIC_VOCALS = "generated voice"
    SYNTHETIC_INSTRUMENT = "made instrument"
    SYNTHETIC_ACCOMPANIMENT = "made band"


@dataclass(frozen=True, eq=False)
class Recording:
    """One stem at ``SAMPLE_RATE``, normalized so that its active frames have unit power."""

    source_type: SourceType
    samples: Array  # float16 (channels, frames * HOP_LENGTH), mono or stereo
    power: Array  # (frames,)
    f0_hz: Array  # (frames,): 0 if unvoiced, NaN if unknown
    bandwidth_hz: float
    group: str  # a singer, an artist or an instrument: the unit of sampling
    song: str = ""  # the recordings of one song are time-aligned
    stem: str = ""  # such as "drums"

    @classmethod
    def from_samples(
        cls, source_type: SourceType, samples: Array, rate: int, f0_hz: Array | None, **names: str
    ) -> Self:
        """Resample ``samples`` (channels, samples) from ``rate``, and normalize them."""
        samples = resample_array(samples[:2], rate, SAMPLE_RATE)
        frame_count = max(-(-samples.shape[1] // HOP_LENGTH), 2)
        samples = np.pad(samples, [(0, 0), (0, frame_count * HOP_LENGTH - samples.shape[1])])
        samples -= samples.mean(1, keepdims=True)
        power = np.square(samples).reshape(len(samples), frame_count, HOP_LENGTH).mean((0, 2))
        level = max(compute_active_power(power), 1e-10)
        labels = np.zeros(frame_count, np.float32)
        if f0_hz is not None:
            labels[: len(f0_hz)] = f0_hz[:frame_count]
        samples = (samples / np.sqrt(level)).astype(np.float16)
        return cls(source_type, samples, power / level, labels, min(rate, SAMPLE_RATE) / 2, **names)

    def read_f0(self, positions: Array) -> Array:
        """Return the pitch at the fractional frames ``positions``, which wrap around."""
        return interpolate_f0(self.f0_hz, positions % len(self.f0_hz))

    def read_samples(self, start_frame: int, frame_count: int) -> Array:
        """Return an excerpt of the first channel, which wraps around."""
        indices = np.arange(start_frame * HOP_LENGTH, (start_frame + frame_count) * HOP_LENGTH)
        return self.samples[0].take(indices, mode="wrap").astype(np.float32)


def compute_active_power(power: Array) -> float:
    """Return the mean of the values of ``power`` that are within 10 dB of its mean, or higher."""
    return power[power >= 0.1 * power.mean()].mean()


def interpolate_f0(f0_hz: Array, positions: Array) -> Array:
    """Interpolate linearly within a note, and take the nearest frame at a discontinuity."""
    indices = np.minimum(positions.astype(int), len(f0_hz) - 1)
    left, right = f0_hz[indices], f0_hz.take(indices + 1, mode="clip")
    fraction, is_continuous = positions - indices, np.abs(right - left) < 0.12 * left
    nearest = np.where(fraction < 0.5, left, right)
    return np.where(is_continuous, left + fraction * (right - left), nearest)


@dataclass(frozen=True, eq=False)
class IndexedRecording:
    """The metadata of a recording whose samples are in the sample buffer."""

    recording: Recording  # with no samples
    channel_offsets: Sequence[int]
    active_frames: Array
    spectrum_db: Array  # the mean over the active frames, at EQ_FREQUENCIES_HZ
    chroma: Array  # (frames / CHROMA_HOP_FRAMES, CHROMA_BINS)


def build_sample_buffer(
    recordings: Iterable[Recording], shapes: Sequence[Sequence[int]], device: torch.device
) -> tuple[Tensor, list[IndexedRecording]]:
    """Copy ``recordings``, whose samples have ``shapes``, into one 1-D buffer on ``device``.

    The result references none of their arrays, so an iterator can load them one at a time.
    """
    size = sum(channel_count * (length + _WRAP_LENGTH) for channel_count, length in shapes)
    buffer, entries, start = torch.empty(size, dtype=torch.float16, device=device), [], 0
    for recording in recordings:
        padded = np.pad(recording.samples, [(0, 0), (0, _WRAP_LENGTH)], "wrap")
        buffer[start : start + padded.size] = torch.from_numpy(padded).flatten()
        offsets = range(start, start + padded.size, padded.shape[1])
        start += padded.size
        power, f0_hz = recording.power.copy(), recording.f0_hz.copy()
        active = np.flatnonzero(power >= min(0.05, power.max()))
        profiles = _compute_spectrum_db(padded[0], active), _compute_chroma(recording.samples[0])
        metadata = replace(recording, samples=np.empty(0), power=power, f0_hz=f0_hz)
        entries.append(IndexedRecording(metadata, offsets, active, *profiles))
    return buffer, entries


def _compute_spectrum_db(samples: Array, active_frames: Array) -> Array:
    starts = active_frames[:: len(active_frames) // _MAX_SPECTRUM_FRAMES + 1] * HOP_LENGTH
    power = _compute_spectra(samples[starts[:, None] + np.arange(2 * HOP_LENGTH)]).mean(0).numpy()
    frequencies_hz = np.fft.rfftfreq(2 * HOP_LENGTH, 1 / SAMPLE_RATE)
    return np.interp(EQ_FREQUENCIES_HZ, frequencies_hz, 10 * np.log10(power + 1e-9))


def _compute_chroma(samples: Array) -> Array:
    window_length, weights = CHROMA_HOP_FRAMES * HOP_LENGTH, _build_chroma_weights()
    windows = np.pad(samples, (0, -len(samples) % window_length)).reshape(-1, window_length)
    return (_compute_spectra(windows)[:, : len(weights)] @ weights).numpy()


def _compute_spectra(windows: Array) -> Tensor:
    tapered = torch.from_numpy(windows).float() * torch.hann_window(windows.shape[1])
    return compute_power(torch.fft.rfft(tapered))


@cache
def _build_chroma_weights() -> Tensor:
    frequencies_hz = torch.fft.rfftfreq(CHROMA_HOP_FRAMES * HOP_LENGTH, 1 / SAMPLE_RATE)
    frequencies_hz = frequencies_hz[frequencies_hz < _CHROMA_MAX_HZ].clamp_min(1)
    weights = build_chroma_filterbank(hz_to_midi(frequencies_hz), CHROMA_BINS, deviation=0.15)
    return (weights * (frequencies_hz > _CHROMA_MIN_HZ)).T.contiguous()


class WeightedPool:
    """Samples each group in proportion to the square root of its duration, so none dominates."""

    def __init__(self, entries: Sequence[IndexedRecording]) -> None:
        self.entries, totals = entries, Counter[str]()
        for entry in entries:
            totals[entry.recording.group] += len(entry.active_frames)
        weights = [len(e.active_frames) / totals[e.recording.group] ** 0.5 for e in entries]
        self._cumulative_weights = np.cumsum(weights)

    def sample_entry(self, rng: Generator) -> IndexedRecording:
        return self.entries[_sample_index(self._cumulative_weights, rng)]


class SourceSampler:
    """Recordings indexed by source type, by stem name and by song."""

    def __init__(self, entries: Sequence[IndexedRecording]) -> None:
        self.stems_by_song = defaultdict[str, list[IndexedRecording]](list)
        self.harmonies_by_song = defaultdict[str, list[IndexedRecording]](list)
        by_type, by_stem = defaultdict(list), defaultdict(list)
        for entry in entries:
            by_type[source_type := entry.recording.source_type].append(entry)
            if source_type is SourceType.HARMONY:
                self.harmonies_by_song[entry.recording.song].append(entry)
            if source_type in (SourceType.STEM, SourceType.SYNTHETIC_ACCOMPANIMENT):
                self.stems_by_song[entry.recording.song].append(entry)
                by_stem[entry.recording.stem].append(entry)
        self.pools_by_type = {key: WeightedPool(members) for key, members in by_type.items()}
        self.pools_by_stem = {key: WeightedPool(members) for key, members in by_stem.items()}

    def sample_entry(
        self, weights: Mapping[SourceType, float], rng: Generator
    ) -> IndexedRecording | None:
        """Sample an available source type by ``weights``, then a recording; None if none is."""
        if not (types := [key for key in weights if key in self.pools_by_type]):
            return None
        index = _sample_index(np.cumsum([weights[key] for key in types]), rng)
        return self.pools_by_type[types[index]].sample_entry(rng)


def _sample_index(cumulative_weights: Array, rng: Generator) -> int:
    return int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1]))
