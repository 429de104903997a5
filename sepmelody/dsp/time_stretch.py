"""Streaming pitch shifting and time stretching in bounded memory."""

import numpy as np
lazy from python_stretch.Signalsmith import Stretch

from sepmelody.dsp.resample import StreamResampler
from sepmelody.types import Array

_BLOCK_S, _OVERLAP_S, _CROSSFADE_S = 20.0, 1.0, 0.03
_MARGIN_S = 0.4  # discarded on each side of a block, to exclude the stretcher's transient
_WINDOW_S, _HOP_S = 0.16, 0.04  # the library's shorter default window detunes bass notes


class TimeStretcher:
    """Transposes (channels, samples) blocks by ``semitones``, and maps time t to ``t / speed``.

    Resampling sets the pitch exactly, and Signalsmith Stretch then sets the duration. The library
    keeps no state between calls, so its output blocks overlap and are crossfaded.
    """

    def __init__(
        self, channel_count: int, sample_rate: int, semitones: float, speed: float
    ) -> None:
        pitch_ratio = 2 ** (semitones / 12)
        self._sample_rate, self._speed = sample_rate, speed
        self._is_identity = semitones == 0 and speed == 1
        self._resampler = StreamResampler(sample_rate * pitch_ratio, sample_rate, channel_count)
        self._time_factor = speed / pitch_ratio  # resampled samples per output sample
        self._block_length, self._overlap_length, self._margin_length = (
            round(duration_s * sample_rate) for duration_s in (_BLOCK_S, _OVERLAP_S, _MARGIN_S)
        )
        self._input_count = self._output_count = 0
        lead_in_length = self._count_resampled(-self._margin_length, 0)
        self._buffer = np.zeros((channel_count, lead_in_length), np.float32)
        self._overlap = self._buffer[:, :0]  # the previous block's output past its end

    def process(self, samples: Array) -> Array:
        if self._is_identity:
            return samples
        self._input_count += samples.shape[-1]
        self._buffer = np.hstack([self._buffer, self._resampler.process(samples)])
        blocks = [samples[:, :0]]
        length = self._block_length + self._overlap_length
        while self._buffer.shape[-1] >= self._count_required_input(length):
            blocks.append(self._stretch_block(self._block_length, self._overlap_length))
        return np.hstack(blocks)

    def flush(self) -> Array:
        if not self._input_count:
            return self._buffer[:, :0]
        self._buffer = np.hstack([self._buffer, self._resampler.flush()])
        return self._stretch_block(round(self._input_count / self._speed) - self._output_count, 0)

    def _count_resampled(self, start: int, stop: int) -> int:
        """Convert an output range to a buffer length. Rounding both ends prevents drift."""
        start, stop = start + self._output_count, stop + self._output_count
        return round(stop * self._time_factor) - round(start * self._time_factor)

    def _count_required_input(self, length: int) -> int:
        return self._count_resampled(-self._margin_length, length + self._margin_length)

    def _stretch_block(self, length: int, overlap_length: int) -> Array:
        channel_count, rate, margin = len(self._buffer), self._sample_rate, self._margin_length
        stretch = Stretch(0)
        stretch.configure(channel_count, round(_WINDOW_S * rate), round(_HOP_S * rate))
        stretch.timeFactor = self._time_factor
        input_length = self._count_required_input(length + overlap_length)
        padded = np.zeros((channel_count, input_length), np.float32)
        padded[:, : self._buffer.shape[-1]] = self._buffer[:, :input_length]
        output = np.asarray(stretch.process(padded))[:, margin : margin + length + overlap_length]
        _crossfade_overlap(self._overlap[:, :length], output, round(_CROSSFADE_S * rate))
        self._buffer = self._buffer[:, self._count_resampled(-margin, length - margin) :]
        self._output_count = self._output_count + length
        self._overlap = output[:, length:]
        return output[:, :length]


def _crossfade_overlap(previous: Array, current: Array, fade_length: int) -> None:
    """Crossfade ``previous`` into ``current`` in place, in the window where they differ least."""
    if window_count := previous.shape[-1] // fade_length:
        error = np.square(previous - current[:, : previous.shape[-1]]).sum(0)
        window_errors = error[: window_count * fade_length].reshape(-1, fade_length).sum(1)
        start = int(window_errors.argmin()) * fade_length
        fade_out, fade_in = (block[:, start : start + fade_length] for block in (previous, current))
        norm = np.linalg.norm(fade_out) * np.linalg.norm(fade_in) + 1e-20
        correlation = (fade_out * fade_in).sum() / norm
        ramp = np.linspace(0, 1, fade_length)
        power = 1 - 2 * ramp * (1 - ramp) * (1 - max(correlation, 0))
        fade_in[:] = (fade_out + ramp * (fade_in - fade_out)) / np.sqrt(power)
        current[:, :start] = previous[:, :start]
