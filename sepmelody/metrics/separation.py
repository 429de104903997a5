"""Energy-ratio separation metrics, in dB. The reference is the first argument.

A silent reference gives NaN. A silent estimate of a nonzero source gives ``SILENT_DB``, so that
outputting silence never raises a mean.
"""

import numpy as np
from scipy import fft

from sepmelody.dsp.sequences import cross_correlate
from sepmelody.types import Array

SILENT_DB = -30.0
_MIN_RATIO = 1e-10  # rounding error dominates beyond ±100 dB
_TAPER_LENGTH = 256  # samples; limits spectral leakage from a chunk's edges into the high band
# A delay is reported if it raises the normalized correlation by this factor and above this level.
_MIN_CORRELATION_GAIN, _MIN_CORRELATION = 1.1, 0.5


def dot(first: Array, second: Array) -> Array:
    """Return inner products over the last axis, in float64 and without a large temporary."""
    return np.einsum("...t,...t->...", first, second, dtype=float)


def compute_energy(signal: Array) -> Array:
    return dot(signal, signal).sum()


def compute_high_band_energy(signal: Array, cutoff: float) -> float:
    """Return the energy of (..., samples) above ``cutoff``, in cycles per sample."""
    sample_count = signal.shape[-1]
    edge_distance = np.minimum(np.arange(sample_count), np.arange(sample_count)[::-1]) + 0.5
    taper = np.ones(sample_count, signal.dtype)
    near_edge = edge_distance < _TAPER_LENGTH
    taper[near_edge] = np.sin(edge_distance[near_edge] * np.pi / 2 / _TAPER_LENGTH)
    fft_size = fft.next_fast_len(sample_count, real=True)
    band = fft.rfft(signal * taper, fft_size)[..., round(cutoff * fft_size) :]
    return float(2 * (compute_energy(band.real) + compute_energy(band.imag)) / fft_size)


def compute_ratio_db(signal: Array, noise: Array, min_ratio: float = _MIN_RATIO) -> Array:
    """Return a ratio of energies in dB, at most 100, or ``SILENT_DB`` where ``signal`` is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        decibels = 10 * np.log10(np.clip(signal / np.maximum(noise, 0), min_ratio, 1 / _MIN_RATIO))
    return np.where(signal > 0, decibels, SILENT_DB)


def compute_sdr(reference: Array, estimate: Array) -> float:
    """Return ``10 log10(sum reference^2 / sum (reference - estimate)^2)`` over all channels."""
    energy, error = compute_energy(reference), compute_energy(reference - estimate)
    return float(compute_ratio_db(energy, error)) if energy else np.nan


def compute_si_sdr(reference: Array, estimate: Array) -> float:
    """Return the scale-invariant SDR (Le Roux et al., 2019) over all channels."""
    sums = compute_energy(reference), dot(reference, estimate).sum(), compute_energy(estimate)
    return float(compute_si_sdr_from_sums(*sums))


def compute_si_sdr_from_sums(reference: Array, product: Array, estimate: Array) -> Array:
    """Return the scale-invariant SDR from the two energies and the inner product."""
    target = product**2 / np.where(reference > 0, reference, 1)
    return np.where(reference > 0, compute_ratio_db(target, estimate - target), np.nan)


def estimate_delay(reference: Array, estimate: Array, max_delay: int) -> int:
    """Return the samples by which a mono ``estimate`` lags, or 0 unless it is clearly shifted."""
    norm = np.sqrt(compute_energy(reference) * compute_energy(estimate))
    threshold = max(_MIN_CORRELATION_GAIN * abs(dot(reference, estimate)), _MIN_CORRELATION * norm)
    if threshold >= norm:  # no lag can exceed the Cauchy-Schwarz bound
        return 0
    correlation = np.abs(cross_correlate(estimate, reference, max_delay))
    return int(correlation.argmax()) - max_delay if correlation.max() > threshold else 0
