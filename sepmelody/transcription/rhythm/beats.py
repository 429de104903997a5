"""Beat tracking with a varying tempo: a tempogram ridge, then Ellis's (2007) dynamic program."""

import numpy as np

from sepmelody.dsp.hmm import viterbi
from sepmelody.dsp.sequences import get_sliding_windows, smooth_curve, standardize_values
from sepmelody.transcription.rhythm.network import FRAME_RATE
from sepmelody.types import Array

_TEMPI = 2 ** np.arange(np.log2(26), np.log2(340), 0.01)
_MIN_TEMPO, _PRIOR_TEMPO, _MAX_TEMPO = 44, 112, 220  # unless the user sets the tempo
_METRICAL_RATIOS = np.array([1, 2, 1 / 2, 2 / 3, 3 / 2, 1 / 3])
_WINDOW_LENGTH, _WINDOWS_PER_BLOCK = 8 * FRAME_RATE, 256
_MAX_DRIFT_OCTAVES, _MAX_USER_DRIFT_OCTAVES = 0.25, 0.1
_DRIFT_COST = 12.0  # per octave of tempo change
_TIGHTNESS = 200.0
_PADDING_BEATS = 8  # beyond each end of the song


class BeatTracker:
    """Tracks beats in ``pulse``, the beat salience (frames,) at ``FRAME_RATE``."""

    def __init__(self, pulse: Array) -> None:
        self._pulse, self._tempogram = standardize_values(pulse), _compute_tempogram(pulse)
        # The dilation tolerates a drift of 2% in either direction.
        dilated = np.maximum.reduce([np.roll(self._tempogram, shift, 1) for shift in range(-3, 4)])
        self._strengths = np.maximum(dilated.mean(0) + self._tempogram.mean(0), 0) + 0.01

    def score_periodicity(self, tempo: float) -> float:
        """Return the log of the tempogram's mean at ``tempo``."""
        return float(np.log(np.interp(tempo, _TEMPI, self._strengths)))

    def list_candidate_tempi(self) -> list[float]:
        """Return the strongest tempo, its simple multiples, and the strongest unrelated one."""
        strengths = self._strengths * np.exp(-0.5 * np.log2(_TEMPI / _PRIOR_TEMPO) ** 2)
        strengths[(_TEMPI < _MIN_TEMPO) | (_TEMPI > _MAX_TEMPO)] = 0
        multiples = _TEMPI[strengths.argmax()] * _METRICAL_RATIOS
        tempi = multiples[(multiples >= _MIN_TEMPO) & (multiples <= _MAX_TEMPO)]
        strengths[(np.abs(np.log2(_TEMPI[:, None] / tempi)) < 0.15).any(1)] = 0
        return [*tempi, _TEMPI[strengths.argmax()]]

    def track_beats(self, tempo: float, *, is_user_tempo: bool = False) -> Array:
        """Return beat times near ``tempo``, in seconds, extrapolated beyond both ends."""
        max_drift = _MAX_USER_DRIFT_OCTAVES if is_user_tempo else _MAX_DRIFT_OCTAVES
        periods = self._track_periods(tempo, max_drift)
        scores, backpointers = self._pulse.copy(), np.full(len(periods), -1)
        # Frames less than `min_interval` apart are independent, and are updated together.
        min_interval = max(int(periods.min() * 0.6), 1)
        intervals = np.arange(min_interval, int(periods.max() * 1.6) + 2)
        for start in range(0, len(scores), min_interval):
            frames = np.arange(start, min(start + min_interval, len(scores)))
            predecessors = frames[:, None] - intervals
            candidates = np.where(predecessors >= 0, scores[np.maximum(predecessors, 0)], 0)
            candidates -= _TIGHTNESS * np.log(intervals / periods[frames, None]) ** 2
            scores[frames] += candidates.max(1)
            backpointers[frames] = frames - intervals[candidates.argmax(1)]
        tail_start = max(len(scores) - int(periods[-1]), 0)
        path = [tail_start + int(scores[tail_start:].argmax())]
        while backpointers[path[-1]] >= 0:
            path.append(backpointers[path[-1]])
        padding = np.arange(1, _PADDING_BEATS + 2)
        before, after = path[-1] - periods[0] * padding[::-1], path[0] + periods[-1] * padding
        return smooth_curve(np.concatenate([before, path[::-1], after]), 1)[1:-1] / FRAME_RATE

    def _track_periods(self, tempo: float, max_drift_octaves: float) -> Array:
        """Return the beat period (frames,) along the tempogram's ridge, in frames."""
        octaves = np.log2(_TEMPI / tempo)
        is_allowed = np.abs(octaves) <= max_drift_octaves
        octaves = octaves[is_allowed]
        emission = self._tempogram[:, is_allowed] - 0.5 * np.abs(octaves)
        path = viterbi(emission, -_DRIFT_COST * np.abs(octaves - octaves[:, None]))
        times_s = np.arange(len(self._pulse)) / FRAME_RATE
        return np.interp(times_s, np.arange(len(path)), 60 * FRAME_RATE / _TEMPI[is_allowed][path])


def estimate_tempo(beats: Array) -> float:
    """Return the interquartile mean tempo over 8-beat spans, since each beat is only ±10 ms."""
    if len(beats) > 2 * _PADDING_BEATS + 2:
        beats = beats[_PADDING_BEATS:-_PADDING_BEATS]
    span = min(8, len(beats) - 1)
    spans_s = np.sort(beats[span:] - beats[:-span])
    return float(60 * span / spans_s[len(spans_s) // 4 : len(spans_s) - len(spans_s) // 4].mean())


def _compute_tempogram(pulse: Array) -> Array:
    """Return (seconds, tempi): the mean autocorrelation at lags of one beat and two beats."""
    pulse, length = pulse - smooth_curve(pulse, FRAME_RATE), _WINDOW_LENGTH
    windows = get_sliding_windows(pulse, length // 2, length // 2 - 1, "constant")[::FRAME_RATE]
    lags = np.rint(4 * 60 * FRAME_RATE / _TEMPI * [[1], [2]]).astype(int)  # in quarter frames
    floor, blocks = 0.05 * pulse.var() * length / 8 + 1e-9, []
    for start in range(0, len(windows), _WINDOWS_PER_BLOCK):
        tapered = windows[start : start + _WINDOWS_PER_BLOCK] * np.hanning(length) ** 0.5
        correlation = np.fft.irfft(np.abs(np.fft.rfft(tapered, 2 * length)) ** 2, 8 * length)
        blocks.append(correlation[:, lags].mean(1) / (correlation[:, :1] + floor))
    return np.concatenate(blocks, dtype=np.float32)
