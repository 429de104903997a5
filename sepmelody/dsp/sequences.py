"""Operations on frame sequences. They avoid ``scipy.ndimage``, which is slow to import."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
lazy from scipy import fft

from sepmelody.types import Array


def smooth_curve(curve: Array, radius: int) -> Array:
    """Convolve ``curve`` with a normalized Hann window of ``2 * radius + 1`` points."""
    window = np.hanning(2 * radius + 3)[1:-1]
    return np.convolve(np.pad(curve, radius, mode="edge"), window / window.sum(), "valid")


def get_sliding_windows(sequence: Array, before: int, after: int, pad_mode: Any = "edge") -> Array:
    """Return the window around each frame of (frames, ...) as (frames, ..., before + 1 + after)."""
    padding = [(before, after)] + [(0, 0)] * (sequence.ndim - 1)
    return sliding_window_view(np.pad(sequence, padding, pad_mode), before + after + 1, 0)


def paa(sequence: Array, block_length: int) -> Array:
    """Piecewise aggregate approximation: average each complete block of (frames, features)."""
    frame_count = len(sequence) // block_length * block_length
    return sequence[:frame_count].reshape(-1, block_length, sequence.shape[1]).mean(1)


def find_runs(flags: Array) -> Array:
    """Return the start and stop indices (runs, 2) of each run of true ``flags``."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def standardize_values(values: Array) -> Array:
    return (values - values.mean()) / (values.std() + 1e-9)


def normalize_rows(rows: Array, eps: float = 1e-12) -> Array:
    """Give ``rows`` zero mean and unit norm, so that their dot products are correlations."""
    centered = rows - rows.mean(-1, keepdims=True)
    return centered / (np.linalg.norm(centered, axis=-1, keepdims=True) + eps)


def cross_correlate(signal: Array, reference: Array, max_lag: int) -> Array:
    """Return ``sum_n signal[n + lag] reference[n]`` for each lag in [-max_lag, max_lag]."""
    size = fft.next_fast_len(max(len(signal), len(reference)) + max_lag, real=True)
    correlation = fft.irfft(fft.rfft(signal, size) * fft.rfft(reference, size).conj(), size)
    return correlation[np.arange(-max_lag, max_lag + 1)]
