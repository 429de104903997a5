"""Searching while recording. This module does not import torch, so recording starts at once."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Condition

import numpy as np

from sepmelody.dsp.sequences import find_runs
from sepmelody.errors import MicrophoneError
from sepmelody.io.microphone import Microphone
from sepmelody.retrieval.contour import CONTOUR_RATE, MAX_QUERY_FRAMES
from sepmelody.types import Array
lazy from sepmelody.retrieval.index import SongIndex
lazy from sepmelody.retrieval.matches import Matches

BLOCK_S = 0.08
START_TIMEOUT_S = 10.0
FIRST_SEARCH_S = 5  # query duration at the first search; later searches run once per second
_MAX_SINGING_S = MAX_QUERY_FRAMES / CONTOUR_RATE + 1
MAX_RECORDING_S = START_TIMEOUT_S + _MAX_SINGING_S + 1
_PAUSE_TIMEOUT_S = 2.5  # longer than a breath or a rest between phrases
_MIN_QUERY_S = 2.0  # a shorter voiced sound, such as a cough, is discarded
_MIN_NOTE_S = 0.15
_PADDING_S = 0.3
_SILENCE_DB = -70.0
_MAX_FREQUENCY_HZ = 2500
_LAG_RANGE_S = (0.0025, 0.015)  # contains a multiple of the period of every pitch above 67 Hz
_MIN_PERIODICITY = 0.4  # periodic power above the noise floor, relative to the block's power
_MIN_RELATIVE_POWER = 1e-3  # relative to the loudest voiced block


class QueryRecording:
    """Accumulates blocks of ``BLOCK_S`` seconds, and detects the endpoints of the query."""

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate, self.block_length = sample_rate, round(BLOCK_S * sample_rate)
        self.level_db = -np.inf  # dBFS of the last block
        self.is_silent = True
        self.voiced_s = 0.0
        self.start_s = self.end_s = 0.0  # the first note's onset and the last note's offset
        self._blocks: list[Array] = []
        self._spectra: list[Array] = []

    def add_block(self, block: Array) -> None:
        """Append a block of shape (channels, ``block_length``), and update the endpoints."""
        self._blocks.append(block)
        centered = block - block.mean(1, keepdims=True)
        self.level_db = 10 * np.log10(np.square(centered).mean(1).max() + 1e-12)
        self.is_silent &= bool(self.level_db < _SILENCE_DB)
        spectrum = np.fft.rfft(centered * np.hanning(self.block_length))
        power = np.square(abs(spectrum[:, : round(_MAX_FREQUENCY_HZ * BLOCK_S)])).sum(0)
        self._spectra.append(power * (self.level_db > _SILENCE_DB))
        # All blocks are classified again, because each one changes the noise floor estimate.
        notes = find_runs(_detect_voicing(np.array(self._spectra))) * BLOCK_S
        notes = notes[notes[:, 1] - notes[:, 0] > _MIN_NOTE_S]
        restarts = np.flatnonzero(notes[1:, 0] - notes[:-1, 1] >= _PAUSE_TIMEOUT_S) + 1
        notes = np.split(notes, restarts)[-1]
        self.voiced_s = float(np.diff(notes).sum())
        self.start_s, self.end_s = (notes[0, 0], notes[-1, 1]) if len(notes) else (0.0, 0.0)

    @property
    def duration_s(self) -> float:
        return len(self._blocks) * BLOCK_S

    @property
    def is_complete(self) -> bool:
        """Whether the query has ended, has reached its maximum length, or has timed out."""
        is_paused = self.duration_s - self.end_s >= _PAUSE_TIMEOUT_S
        if is_paused and self.voiced_s < _MIN_QUERY_S:
            return self.duration_s >= START_TIMEOUT_S
        return is_paused or self.duration_s - self.start_s >= _MAX_SINGING_S

    def get_query_samples(self) -> Array:
        """Return (channels, samples) between the endpoints, or all if too few are voiced."""
        samples = np.concatenate(self._blocks, 1)
        if self.voiced_s < _MIN_QUERY_S:
            return samples
        start = max(round((self.start_s - _PADDING_S) * self.sample_rate), 0)
        return samples[:, start : round((self.end_s + _PADDING_S) * self.sample_rate)]


def _detect_voicing(power: Array) -> Array:
    """Classify ``power`` (blocks, bins) by autocorrelation, after subtracting stationary noise."""
    denoised = np.maximum(power - 4 * np.percentile(power, 20, 0), 0)
    correlation = np.fft.irfft(denoised, 4 * power.shape[1]) * 2 * power.shape[1]
    lags_s = np.arange(correlation.shape[1]) * BLOCK_S / correlation.shape[1]
    peak = correlation[:, (lags_s >= _LAG_RANGE_S[0]) & (lags_s <= _LAG_RANGE_S[1])].max(1)
    is_periodic = peak > _MIN_PERIODICITY * power.sum(1)
    return is_periodic & (peak > _MIN_RELATIVE_POWER * (peak * is_periodic).max())


def search_live(
    microphone: Microphone,
    open_index: Callable[[], SongIndex],
    top: int = 10,
    on_block: Callable[[QueryRecording], object] = lambda recording: None,
) -> tuple[Matches, Array]:
    """Search until a match is decisive or the query ends. Return the matches and the samples.

    ``open_index`` runs while recording. ``on_block`` runs on the recording thread after each block.
    """
    recording = QueryRecording(microphone.sample_rate)
    condition = Condition()
    has_stopped = False
    next_search_s = float(FIRST_SEARCH_S)

    def record_blocks() -> None:
        nonlocal has_stopped
        try:
            for block in microphone.read_blocks(recording.block_length):
                with condition:
                    recording.add_block(block)
                    condition.notify()
                on_block(recording)
                if recording.is_complete:
                    break
        finally:
            microphone.stop()
            with condition:
                has_stopped = True
                condition.notify()

    with ThreadPoolExecutor(1) as pool:
        try:
            recorder = pool.submit(record_blocks)
            index = open_index()
            index.load()
            while True:
                with condition:
                    while not has_stopped and recording.end_s - recording.start_s < next_search_s:
                        condition.wait()
                    if has_stopped:
                        break
                    next_search_s = recording.end_s - recording.start_s + 1
                    samples = recording.get_query_samples()
                if (matches := index.search(samples, microphone.sample_rate, top=top)).decisive:
                    return matches, samples
        finally:
            microphone.stop()
    recorder.result()
    if not recording.is_complete and not recording.voiced_s:
        raise MicrophoneError(f"The microphone {microphone.name!r} stopped. It may be unplugged.")
    if recording.is_silent:
        raise MicrophoneError(
            f"The microphone {microphone.name!r} is silent. Check that it is not muted and that "
            "this terminal has permission to use it, or select another with --microphone."
        )
    samples = recording.get_query_samples()
    return index.search(samples, microphone.sample_rate, top=top), samples
