"""The default matcher: subsequence DTW of pitch contours, invariant to key and tempo."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from sepmelody.api import DEFAULT_MODEL
from sepmelody.dsp.resample import resample
from sepmelody.errors import UnusableQueryError
from sepmelody.io.midi import MidiMelody
from sepmelody.io.stream import AudioStream
from sepmelody.melody.monophonic import downmix_to_mono, track_monophonic_pitch
from sepmelody.pipeline import Pipeline
from sepmelody.retrieval import contour as contours
from sepmelody.retrieval.alignment import ContourLibrary
from sepmelody.retrieval.interface import AudioOrMidi, read_query_audio
from sepmelody.retrieval.kernels import find_chorus
from sepmelody.retrieval.separating import SeparatingMatcher
from sepmelody.settings import check_ranges
from sepmelody.types import Array, Audio

_MIN_VOICED_S = 1.0
_SUFFICIENT_VOICED_S = 3.0  # the model may detect less than this of a faint, unaccompanied hum
_MIN_RANGE_CENTS = 90
_TRACKER_SAMPLE_RATE = 16_000
_MAX_QUERY_MIDI = 98  # includes whistling


@dataclass(frozen=True)
class MelodyMatcher(SeparatingMatcher):
    """Stores each song's pitch contour, and aligns the query's contour to it."""

    preference: float = 1.0  # weight of the prior for song starts, phrase starts and choruses

    frame: ClassVar[np.dtype[Any]] = contours.CONTOUR_DTYPE
    kind: ClassVar[str] = "melody"

    def __post_init__(self) -> None:
        check_ranges(self, preference=(0, 1.5))

    def describe(self, song: AudioOrMidi, device: torch.device) -> Array:
        """Return the contour of a recording's vocals, or of each melody part of a MIDI file."""
        if isinstance(song, MidiMelody):
            parts = [contours.convert_notes_to_contour(part) for part in song.parts]
        else:
            parts = [_extract_vocal_contour(song, self.build_song_pipeline(device))]
        for part in parts:
            in_chorus = find_chorus(part["cents"][:, None], contours.CONTOUR_RATE)
            part["flags"][in_chorus] |= contours.CHORUS
        contour = np.concatenate([np.zeros(0, self.frame), *parts])
        return contour if _get_voiced_duration(contour) >= _MIN_VOICED_S else contour[:0]

    def describe_query(self, query: AudioOrMidi, device: torch.device) -> Array:
        """Return the first ``MAX_QUERY_FRAMES`` frames of the query's contour."""
        if isinstance(query, MidiMelody):
            contour = contours.convert_notes_to_contour(query.notes)
        else:
            contour = self._extract_query_contour(read_query_audio(query), device)
        contour = contour[: contours.MAX_QUERY_FRAMES]
        if not len(contour):
            raise UnusableQueryError("No pitch was detected. Hum or sing close to the microphone.")
        if (voiced_s := _get_voiced_duration(contour)) < _MIN_VOICED_S:
            raise UnusableQueryError(f"Only {voiced_s:.1f} s is voiced. Sing for about 8 s.")
        if np.ptp(np.percentile(contour["cents"], [3, 97])) < _MIN_RANGE_CENTS:
            raise UnusableQueryError("The pitch stays on one note, so there is no melody to match.")
        return contour

    def library(self, songs: Sequence[Array]) -> ContourLibrary:
        return ContourLibrary(songs, self.preference)

    def _extract_query_contour(self, audio: Audio, device: torch.device) -> Array:
        """Return the model's vocal contour, or the monophonic tracker's for a solo sound."""
        samples = downmix_to_mono(resample(audio, _TRACKER_SAMPLE_RATE).numpy())
        hop = _TRACKER_SAMPLE_RATE // contours.TRACK_RATE
        track = track_monophonic_pitch(samples, _TRACKER_SAMPLE_RATE, hop, _MAX_QUERY_MIDI)
        midi, periodicity, level = track
        monophonic = contours.convert_track_to_contour(midi, (periodicity > 0.6) & (level > 0.01))
        # An accompaniment fills the rests, or makes many loud frames aperiodic.
        has_rests = np.percentile(level, 5) < 0.03
        loud_periodicity = periodicity[level > 0.1]
        if has_rests and len(loud_periodicity) and np.percentile(loud_periodicity, 20) > 0.85:
            return monophonic
        pipeline = Pipeline.of(DEFAULT_MODEL, device, weights=self.weights)
        vocal = _extract_vocal_contour(AudioStream.from_audio(audio), pipeline)
        # The monophonic tracker also follows instruments, so its voiced duration may be far longer.
        sufficient_s = _SUFFICIENT_VOICED_S if has_rests else _MIN_VOICED_S
        threshold_s = min(sufficient_s, 0.6 * _get_voiced_duration(monophonic))
        return vocal if _get_voiced_duration(vocal) > threshold_s else monophonic


def _extract_vocal_contour(stream: AudioStream, pipeline: Pipeline) -> Array:
    return contours.convert_melody_to_contour(pipeline.optimize_for_melody().extract_melody(stream))


def _get_voiced_duration(contour: Array) -> float:
    return float(np.count_nonzero(contour["flags"] & contours.REST == 0) / contours.CONTOUR_RATE)
