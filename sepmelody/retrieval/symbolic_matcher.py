"""The symbolic baseline of Duda, Nürnberger and Stober (2007).

Frame features are quantized to strings, which are compared by edit distance. docs/search.md lists
the choices that the publication leaves open.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
lazy from scipy.fft import dct

from sepmelody.dsp.blocks import SampleQueue
from sepmelody.dsp.filterbanks import build_chroma_filterbank, build_mel_filterbank
from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.dsp.resample import resample, resample_blocks
from sepmelody.dsp.sequences import find_runs, paa, smooth_curve
from sepmelody.dsp.stft import compute_power, stft
from sepmelody.errors import SettingsError, UnusableQueryError
from sepmelody.io.midi import MidiMelody
from sepmelody.retrieval.contour import MAX_QUERY_AUDIO_S
from sepmelody.retrieval.interface import AudioOrMidi, Hits, get_query_advice, read_query_audio
from sepmelody.retrieval.kernels import find_chorus
from sepmelody.retrieval.separating import SeparatingMatcher
from sepmelody.runtime.jit import jit_compile
from sepmelody.separation.baselines import Karaoke, has_side_signal
from sepmelody.settings import check_choices, check_ranges
from sepmelody.synth.instruments import render_melody
from sepmelody.types import Array, Audio, Note

log = logging.getLogger(__name__)
_FEATURE_SIZES = {"mfcc1": 1, "mfcc2_5": 4, "power": 1, "f0": 1, "formant": 1, "chroma": 12}
_FRAME_DTYPE = np.dtype([(name, "<f4", (size,)) for name, size in _FEATURE_SIZES.items()])
FEATURES = (*_FEATURE_SIZES, *(f"d_{name}" for name in _FEATURE_SIZES), "patterns")
_SAMPLE_RATE, _WINDOW_LENGTH, _HOP = 16_000, 1024, 512
_FRAME_RATE = _SAMPLE_RATE / _HOP
_BLOCK_LENGTH = 4096 * _HOP
_MEL_BAND_COUNT = 26
_F0_RANGE_HZ, _CHROMA_RANGE_HZ = (65, 1100), (100, 4000)
_LPC_ORDER = 16
_MIN_FORMANT_HZ = 250
_FLAT_THRESHOLD, _ELEVATION_THRESHOLD = 0.4, 0.8  # relative to the mean power
_MIN_DIP = 0.15  # between two peaks of an elevation, relative to its height
_RENDER_BLOCK_S = 60
_SONG_START_S = 10.0  # the boosted interval after the first loud frame
_MAX_DISTANCE_RATIO = 0.7  # of a convincing match, to the runner-up's distance and to chance
_CHANCE_DISTANCE = 0.35  # of an unrelated song, with a single feature
_MIN_CONFIDENT_S = 4.0


@dataclass(frozen=True)
class SymbolicMatcher(SeparatingMatcher):
    """Quantizes frame features to strings of symbols, and compares them by edit distance."""

    features: str = "power+d_power+chroma"  # names from FEATURES, joined by +
    voice: str = "karaoke"  # the vocal filter; or "source_filter", or "mixture" for none
    aggregation: int = 4
    alphabet: int = 12
    chroma_alphabet: int = 3
    gap: float = 1.0  # the cost of an insertion or a deletion
    boost: float = 0.02  # relative distance reduction at the song's start and in its chorus

    frame: ClassVar[np.dtype[Any]] = _FRAME_DTYPE

    def __post_init__(self) -> None:
        check_ranges(self, aggregation=(1, 30), alphabet=(2, 256), chroma_alphabet=(2, 256))
        check_ranges(self, gap=(0.01, 100), boost=(0, 0.9))
        check_choices(self, voice=("karaoke", "source_filter", "mixture"))
        if unknown := set(self.features.split("+")) - set(FEATURES):
            raise SettingsError(f"There is no feature {min(unknown)!r}. Use {', '.join(FEATURES)}.")

    @property
    def kind(self) -> str:
        """Only ``voice`` affects the stored features. The other settings apply at search time."""
        return f"symbolic/{self.voice}"

    def describe(self, song: AudioOrMidi, device: torch.device) -> Array:
        """Return all frame features of the song's vocals."""
        if isinstance(song, MidiMelody):
            return self._extract_features(_render_blocks(song.notes), 1, device)
        blocks: Iterable[Tensor] = song
        if self.voice == "source_filter" or self.separator is not None:
            chunks = self.build_song_pipeline(device).pieces(song, melody=False)
            blocks = (chunk.vocals.samples for chunk in chunks if chunk.vocals)
        blocks = resample_blocks(blocks, song.channel_count, song.sample_rate, _SAMPLE_RATE)
        return self._extract_features(blocks, song.channel_count, device, song.name)

    def describe_query(self, query: AudioOrMidi, device: torch.device) -> Array:
        """Return the query's frame features, without leading and trailing silence."""
        blocks: Iterable[Tensor]
        if isinstance(query, MidiMelody):
            notes = _shift_notes(query.notes, -query.notes[0].onset_s) if query.notes else []
            blocks = _render_blocks([note for note in notes if note.offset_s < MAX_QUERY_AUDIO_S])
        else:
            blocks = [resample(read_query_audio(query), _SAMPLE_RATE).samples.mean(0, True)]
        frames = self._extract_features(blocks, 1, device)
        active = np.flatnonzero(frames["power"] > 0.1 * frames["power"].max(initial=0))
        if len(active) < _FRAME_RATE:
            raise UnusableQueryError("The query has less than 1 s of sound. Sing for about 8 s.")
        return frames[active[0] : active[-1] + 1]

    def library(self, songs: Sequence[Array]) -> SymbolLibrary:
        return SymbolLibrary(self, songs)

    def encode_symbols(self, frames: Array) -> Array:
        """Return (n, symbols), scaled so that L1 distance is the mean substitution cost."""
        names = self.features.split("+")
        columns = []
        for name in names:
            if name == "patterns":
                one_hot = np.eye(len(PowerPattern))
                fractions = paa(one_hot[classify_power(frames["power"][:, 0])], self.aggregation)
                columns.append(one_hot[fractions.argmax(1)] / 2)
                continue
            values = frames[name.removeprefix("d_")]
            if name.startswith("d_"):
                values = np.diff(values, axis=0, prepend=values[:1])
            alphabet_size = self.chroma_alphabet if name.endswith("chroma") else self.alphabet
            symbols = quantize_columns(paa(values, self.aggregation), alphabet_size)
            columns.append(2 * symbols / (alphabet_size - 1) / values.shape[1])
        return (np.hstack(columns).T / len(names)).astype(np.float32, order="C")

    def _extract_features(
        self, blocks: Iterable[Tensor], channel_count: int, device: torch.device, name: str = ""
    ) -> Array:
        queue = SampleQueue(blocks, channel_count)
        parts = []
        is_stereo = False
        while (block := queue.read(_BLOCK_LENGTH)).shape[-1]:
            audio = Audio(block.to(device), _SAMPLE_RATE)
            if self.voice == "karaoke":
                is_stereo = is_stereo or has_side_signal(audio)
                audio = Karaoke().extract_mono_vocals(audio)
            parts.append(compute_frame_features(audio.samples.mean(0)))
        if name and self.voice == "karaoke" and not is_stereo:
            log.info("%s: the channels are identical, so only the band-pass filter applies.", name)
        frames = np.concatenate([np.zeros(0, self.frame), *parts])
        return frames if frames["power"].any() else frames[:0]


class SymbolLibrary:
    """The songs as strings of symbols."""

    def __init__(self, matcher: SymbolicMatcher, songs: Sequence[Array]) -> None:
        self.matcher, self.song_count = matcher, len(songs)
        self.symbol_rate = _FRAME_RATE / matcher.aggregation
        self.songs = {
            index: (matcher.encode_symbols(song), self._compute_boost_factors(song))
            for index, song in enumerate(songs)
            if len(song) >= matcher.aggregation
        }

    def _compute_boost_factors(self, song: Array) -> Array:
        """Return the factor on the distance of a match, for each start position."""
        aggregation, power = self.matcher.aggregation, song["power"]
        is_boosted = np.zeros(len(song) // aggregation, bool)
        if self.matcher.boost:
            is_boosted = find_chorus(paa(song["chroma"], aggregation), self.symbol_rate)
            start = np.argmax(power > 0.5 * power.mean()) // aggregation
            is_boosted[: start + round(_SONG_START_S * self.symbol_rate)] = True
        return np.append(1 - self.matcher.boost * is_boosted, 1)

    def match(self, query: Array) -> Hits:
        symbols = self.matcher.encode_symbols(query)
        gap_cost = float(self.matcher.gap)
        scores, starts, stops = np.zeros((3, self.song_count))
        for index, (song, factors) in self.songs.items():
            distances, origins = compute_substring_distances(symbols, song, gap_cost)
            distances = distances * factors[origins] / (symbols.shape[1] * gap_cost)
            end = distances.argmin()
            scores[index], starts[index], stops[index] = 1 - distances[end], origins[end], end + 1
        hits = Hits(scores, starts / self.symbol_rate, stops / self.symbol_rate)
        if (duration_s := len(query) / _FRAME_RATE) < _MIN_CONFIDENT_S:
            return hits._replace(advice=get_query_advice(duration_s))
        runner_up, best = 1 - np.sort(np.append(scores, [0, 0]))[-2:]
        threshold = _MAX_DISTANCE_RATIO * min(runner_up, _CHANCE_DISTANCE)
        return hits._replace(convincing=bool(best < threshold))


def _shift_notes(notes: Iterable[Note], shift_s: float) -> list[Note]:
    return [Note(onset + shift_s, offset + shift_s, midi) for onset, offset, midi in notes]


def _render_blocks(notes: Sequence[Note]) -> Iterator[Tensor]:
    """Synthesize ``notes`` in mono blocks of ``_RENDER_BLOCK_S`` seconds, to bound memory use."""
    end_s = max((note.offset_s for note in notes), default=0)
    for start_s in range(0, int(np.ceil(end_s)), _RENDER_BLOCK_S):
        block_s = min(end_s - start_s + 0.1, _RENDER_BLOCK_S)
        shifted = _shift_notes(notes, -start_s)
        active = [note for note in shifted if note.offset_s > 0 and note.onset_s < block_s]
        samples = render_melody(active, block_s)[: round(block_s * _SAMPLE_RATE)]
        yield torch.from_numpy(samples).float()[None]


def compute_frame_features(samples: Tensor) -> Array:
    """Return one record of features for each full hop of mono ``samples``. Power is the RMS."""
    frames = np.zeros(frame_count := len(samples) // _HOP, _FRAME_DTYPE)
    if not frame_count:
        return frames
    power = compute_power(stft(samples[_HOP // 2 :], _WINDOW_LENGTH, _HOP).mT)[:frame_count]
    frequencies_hz = torch.linspace(0, _SAMPLE_RATE / 2, power.shape[-1], device=samples.device)
    log_mel = (power @ build_mel_filterbank(frequencies_hz, _MEL_BAND_COUNT).T + 1e-12).log()
    mfcc = dct(log_mel.cpu().numpy(), norm="ortho")
    frames["mfcc1"], frames["mfcc2_5"] = mfcc[:, :1], mfcc[:, 1:5]
    in_range = (frequencies_hz >= _CHROMA_RANGE_HZ[0]) & (frequencies_hz <= _CHROMA_RANGE_HZ[1])
    chroma = power[:, in_range] @ build_chroma_filterbank(hz_to_midi(frequencies_hz[in_range])).T
    correlation = torch.fft.irfft(power)
    rms = samples[: frame_count * _HOP].view(frame_count, _HOP).square().mean(-1).sqrt()
    frames["power"][:, 0] = rms.numpy(force=True)
    frames["f0"][:, 0] = _estimate_f0(correlation).numpy(force=True)
    frames["formant"][:, 0] = _estimate_formant(correlation, frequencies_hz).numpy(force=True)
    frames["chroma"] = (chroma / (chroma.sum(-1, keepdim=True) + 1e-20)).numpy(force=True)
    return frames


def _estimate_f0(correlation: Tensor) -> Tensor:
    """Return the frequency of the highest peak of each frame's autocorrelation."""
    max_lag, min_lag = (_SAMPLE_RATE // frequency_hz for frequency_hz in _F0_RANGE_HZ)
    window = correlation[:, min_lag - 1 : max_lag + 2]
    peak_values = torch.where(_find_peaks(window), window[:, 1:-1], 0)
    return _SAMPLE_RATE / (min_lag + peak_values.argmax(-1))


def _estimate_formant(correlation: Tensor, frequencies_hz: Tensor) -> Tensor:
    """Return the frequency of the lowest peak of each frame's LPC envelope."""
    normalized = correlation[:, : _LPC_ORDER + 1].double() / (correlation[:, :1] + 1e-20)
    taps = torch.arange(_LPC_ORDER, device=correlation.device)
    toeplitz = normalized[:, (taps - taps[:, None]).abs()] + 1e-3 * (taps == taps[:, None])
    predictor = torch.linalg.solve(toeplitz, normalized[:, 1:])
    inverse_filter = torch.nn.functional.pad(-predictor, (1, 0), value=1)
    is_peak = _find_peaks(-compute_power(torch.fft.rfft(inverse_filter, _WINDOW_LENGTH)))
    inner_hz = frequencies_hz[1:-1]
    return inner_hz[(is_peak & (inner_hz >= _MIN_FORMANT_HZ)).byte().argmax(-1)]


def _find_peaks(curves: Tensor) -> Tensor:
    return (curves[:, 1:-1] > curves[:, :-2]) & (curves[:, 1:-1] >= curves[:, 2:])


def quantize_columns(values: Array, alphabet_size: int) -> Array:
    """Replace each of ``values`` (frames, n) by the index of its quantile within its column."""
    edges = np.quantile(values, np.arange(1, alphabet_size) / alphabet_size, axis=0)
    return (values > edges[:, None]).sum(0)


class PowerPattern(IntEnum):
    """The shapes of a power curve, which the publication labels A to D."""

    FLAT = 0
    SMOOTH = 1  # an elevation with one peak, typically one syllable
    TOOTHY = 2  # an elevation with several peaks
    UNDEFINED = 3


def classify_power(power: Array) -> Array:
    """Return the :class:`PowerPattern` of each frame of ``power``."""
    curve = smooth_curve(power / (power.mean() + 1e-20), 1)
    patterns = np.full(len(curve), PowerPattern.FLAT)
    for start, stop in find_runs(curve > _FLAT_THRESHOLD):
        run = curve[start:stop]
        envelope = np.minimum(np.maximum.accumulate(run), np.maximum.accumulate(run[::-1])[::-1])
        has_dip = (envelope - run).max() > _MIN_DIP * run.max()
        shape = PowerPattern.TOOTHY if has_dip else PowerPattern.SMOOTH
        is_elevated = run.mean() >= _ELEVATION_THRESHOLD
        patterns[start:stop] = shape if is_elevated else PowerPattern.UNDEFINED
    return patterns


@jit_compile
def compute_substring_distances(query: Array, song: Array, gap_cost: float) -> tuple[Array, Array]:
    """Return the least edit distance to a substring ending at each position, and its start.

    Symbols are the columns of (n, length). A substitution costs their L1 distance.
    """
    length = song.shape[1]
    distances, starts = np.zeros(length + 1, np.float32), np.arange(length + 1)
    substitution = np.empty(length, np.float32)
    for i in range(query.shape[1]):
        substitution[:] = 0
        for row in range(len(song)):
            for j in range(length):
                substitution[j] += abs(song[row, j] - query[row, i])
        diagonal, diagonal_start = distances[0], starts[0]
        distances[0] += gap_cost
        for j in range(1, length + 1):
            best, start = diagonal + substitution[j - 1], diagonal_start
            diagonal, diagonal_start = distances[j], starts[j]
            for previous in (j, j - 1):  # deletion, insertion
                start = starts[previous] if distances[previous] + gap_cost < best else start
                best = min(best, distances[previous] + gap_cost)
            distances[j], starts[j] = best, start
    return distances[1:], starts[1:]
