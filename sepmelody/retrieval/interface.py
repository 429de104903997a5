"""The matcher plug-in interface, and the input handling that matchers share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from os import PathLike
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from sepmelody.api import AudioSource, open_source
from sepmelody.dsp.blocks import SampleQueue
from sepmelody.io.midi import MidiMelody, has_midi_suffix, read_midi_melody
from sepmelody.io.stream import AudioStream
from sepmelody.retrieval.contour import MAX_QUERY_AUDIO_S, MAX_QUERY_S
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import Array, Audio

type AudioOrMidi = AudioStream | MidiMelody
_SHORT_QUERY_S = 7.0


class Hits(NamedTuple):
    """The best match within each song, in library order."""

    score: Array  # at most 1; 0 for a song without a match
    start_s: Array
    end_s: Array
    convincing: bool = False  # the top match is above the confidence threshold
    advice: str | None = None  # a hint for the user if it is not
    decisive: bool = False  # the top match is above the early-stop threshold of a live query


class Library(Protocol):
    """Song descriptors in a searchable in-memory form."""

    def match(self, query: Array) -> Hits:
        """Score every song against the descriptor ``query``."""


class Matcher(Protocol):
    """Computes descriptors of songs and queries, and compares them."""

    @property
    def frame(self) -> np.dtype[Any]:
        """The dtype of a song's descriptor, which is a one-dimensional array."""

    @property
    def kind(self) -> str:
        """The key of the stored descriptors. Matchers with equal keys share them."""

    def describe(self, song: AudioOrMidi, device: torch.device) -> Array:
        """Return the descriptor to store for ``song``; empty if it has no vocals."""

    def describe_query(self, query: AudioOrMidi, device: torch.device) -> Array:
        """Return the argument of :meth:`Library.match`, or raise ``UnusableQueryError``."""

    def library(self, songs: Sequence[Array]) -> Library:
        """Build a library from the descriptors ``songs``."""


def open_audio_or_midi(
    source: AudioSource | MidiMelody, sample_rate: int | None = None
) -> AbstractContextManager[AudioOrMidi]:
    """Open a MIDI file as a melody, and any other source as an audio stream."""
    if isinstance(source, str | PathLike) and has_midi_suffix(path := expand_user_path(source)):
        source = read_midi_melody(path)
    if isinstance(source, MidiMelody):
        return nullcontext(source)
    return open_source(source, sample_rate)


def read_query_audio(query: AudioStream) -> Audio:
    """Decode at most the first ``MAX_QUERY_AUDIO_S`` seconds of ``query``."""
    samples = SampleQueue(query, query.channel_count).read(MAX_QUERY_AUDIO_S * query.sample_rate)
    return Audio(samples, query.sample_rate)


def get_query_advice(duration_s: float) -> str | None:
    """Return a hint for a query of ``duration_s`` that is below the confidence threshold."""
    if duration_s < _SHORT_QUERY_S:
        return f"The query lasts {duration_s:.1f} s. Sing for longer: 8 to {MAX_QUERY_S} s."
    if duration_s < 0.8 * MAX_QUERY_S:
        return f"The song may not be in the index. A query of up to {MAX_QUERY_S} s may help."
    return None
