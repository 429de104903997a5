"""Numba kernels of contour matching: the linear scan, banded DTW and chorus detection.

Each innermost loop runs over independent positions or candidates, so that it vectorizes.
"""

import numpy as np
from numpy import float32, int16

from sepmelody.dsp.sequences import paa
from sepmelody.retrieval.contour import CHANGE, ONSET, REST
from sepmelody.runtime.jit import jit_compile
from sepmelody.types import Array

SCAN_STRIDE = 3  # contour frames per scan frame
SCAN_UNROLL = 4  # a template's length must be a multiple of this
_SCAN_UNIT_CENTS = 25
_SCAN_SMOOTHING = 0.35
_MAX_DELTA_CENTS = 1200  # keeps a template's distance within int16
_SCAN_BLOCK_LENGTH = 2048
_BATCH_SIZE = 64  # candidates that are aligned together

# DTW costs, in semitones.
_PITCH_TOLERANCE = float32(0.3)
_MAX_FRAME_COST = float32(3)
_OCTAVE_ERROR_COST = float32(1.2)
_REPEAT_COST = float32(1.8)
_SKIP_COST = float32(0.85)  # doubled if the skip passes a pitch change
_REST_STEP_FACTOR = 0.35  # scales both step costs in rests, whose durations vary most
_EXTRA_ONSET_COST = float32(4)
_MISSED_ONSET_COST = float32(2)
_DRIFT_RATE = float32(0.14)  # the fraction of each pitch error that updates the key offset
_MAX_DRIFT_ERROR = float32(1.5)
_PORTAMENTO = 0.15  # smooths the song's note transitions
_INFINITE_COST = float32(1e8)

_CHORUS_DURATION_S = 8.0
_CHORUS_MAX_LAG_S = 180.0  # keeps the cost linear in the recording's duration
_CHORUS_HOP_S = 0.25
_CHORUS_THRESHOLD = 0.5  # relative to the mean distance between windows


@jit_compile
def compute_pitch_deltas(cents: Array) -> Array:
    """Return each pitch minus the moving average before it, which is transposition-invariant."""
    deltas = np.empty(len(cents), int16)
    average = float(cents[0])
    for i in range(len(cents)):
        delta = min(max(cents[i] - average, -_MAX_DELTA_CENTS), _MAX_DELTA_CENTS)
        deltas[i] = round(delta / _SCAN_UNIT_CENTS)
        average += (1 - _SCAN_SMOOTHING) * (cents[i] - average)
    return deltas


@jit_compile
def scan_templates(
    deltas: Array, templates: Array, lengths: Array, normalizers: Array, first: int, stop: int
) -> tuple[Array, Array, Array]:
    """Slide each of ``templates`` (tempi, max length) along ``deltas``, without warping.

    ``normalizers`` (tempi, 2) holds a scale and an offset for each template's distances. Return
    the position, template index and cost of each local minimum in [``first``, ``stop``).
    """
    capacity = (stop - first) // 2 + 2
    count = 0
    positions, choices = np.empty(capacity, np.int32), np.empty(capacity, int16)
    costs = np.empty(capacity, float32)
    for start in range(first, stop, _SCAN_BLOCK_LENGTH):
        size = min(_SCAN_BLOCK_LENGTH, stop - start) + 2
        best, choice = np.full(size, _INFINITE_COST), np.zeros(size, np.int32)
        block = deltas[start - 1 : start + size + templates.shape[1]]
        prefix_sums = compute_prefix_sums(block)
        for k in range(len(templates)):
            distances = compute_distances(block, prefix_sums, templates[k, : lengths[k]], size)
            scale, offset = normalizers[k]
            for j in range(size):
                cost = float32(distances[j]) * scale + offset
                choice[j] = k if cost < best[j] else choice[j]
                best[j] = min(cost, best[j])
        for j in range(1, size - 1):
            positions[count], choices[count], costs[count] = start + j - 1, choice[j], best[j]
            count += (best[j] <= best[j - 1]) & (best[j] < best[j + 1])
    return positions[:count], choices[:count], costs[:count]


@jit_compile
def compute_prefix_sums(deltas: Array) -> Array:
    """Return ``sum(abs(deltas[:j])) / 2`` for each j. An int16 overflow cancels in differences."""
    prefix_sums = np.zeros(len(deltas) + 1, int16)
    prefix_sums[1:] = np.cumsum(np.abs(deltas)) // 2
    return prefix_sums


@jit_compile
def compute_distances(deltas: Array, prefix_sums: Array, template: Array, count: int) -> Array:
    """Return ``|w - template|_1 - |w|_1 / 2`` for the first ``count`` windows w of ``deltas``.

    Without the second term, a sustained note would be close to every template.
    """
    distances = prefix_sums[:count] - prefix_sums[len(template) : len(template) + count]
    for tap in range(0, len(template), SCAN_UNROLL):
        a, b, c, d = template[tap : tap + SCAN_UNROLL]
        shifted = deltas[tap:]
        for j in range(count):
            distances[j] += (
                _abs_diff(shifted[j], a)
                + _abs_diff(shifted[j + 1], b)
                + _abs_diff(shifted[j + 2], c)
                + _abs_diff(shifted[j + 3], d)
            )
    return distances


@jit_compile
def _abs_diff(a: int16, b: int16) -> int16:
    return int16(max(int16(a - b), int16(b - a)))


@jit_compile
def get_steadiness(flags: Array, frame: int) -> float:
    """Return 0 at an onset or a pitch change, 0.5 in the adjacent frames, and 1 elsewhere."""
    adjacent = flags[max(frame - 1, 0)] | flags[min(frame + 1, len(flags) - 1)]
    return 1 - max(1.0 * (flags[frame] & CHANGE > 0), 0.5 * (adjacent & CHANGE > 0))


@jit_compile
def lookup_local_maxima(table: Array, flags: Array, frames: Array) -> Array:
    """Return the maximum of ``table[flags]`` within two frames of each of ``frames``."""
    maxima = np.zeros(len(frames), float32)
    for i in range(len(frames)):
        for frame in range(frames[i] - 2, frames[i] + 3):
            maxima[i] = max(maxima[i], table[flags[frame]])
    return maxima


@jit_compile
def align_candidates(
    cents: Array, flags: Array, query: Array, candidates: Array, radius: int
) -> tuple[Array, Array]:
    """Return the DTW costs (candidates,) and paths (candidates, query frames) in library frames.

    The rows of ``query`` are pitch in semitones, weight, onset and steadiness. The columns of
    ``candidates`` are start frame, tempo ratio and key offset. Each path stays within ``radius``
    frames of its candidate's diagonal, and updates its own key offset to follow pitch drift.
    """
    length, width = query.shape[1], 2 * radius + 1
    costs, paths = np.empty(len(candidates), float32), np.empty((len(candidates), length), np.int32)
    song = np.zeros((5, length + width, _BATCH_SIZE), float32)
    keys = np.zeros((2, width + 2, _BATCH_SIZE), float32)
    totals = np.full((length + 1, width + 2, _BATCH_SIZE), _INFINITE_COST, float32)
    totals[0, 1:-1] = 0
    for first in range(0, len(candidates), _BATCH_SIZE):
        batch = candidates[first : first + _BATCH_SIZE]
        for b in range(len(batch)):
            _gather_song_features(cents, flags, batch[b], radius, song[:, :, b])
            keys[0, :, b] = _estimate_key_offset(query, song[0, radius:, b]) + batch[b, 2]
        for i in range(length):
            _step_dtw(query[:, i], song, i, totals[i], totals[i + 1], keys[i % 2], keys[1 - i % 2])
        for b in range(len(batch)):
            j = int(totals[length, :, b].argmin())
            costs[first + b] = totals[length, j, b]
            for i in range(length - 1, -1, -1):
                paths[first + b, i] = _get_library_frame(batch[b], i + j - 1 - radius)
                diagonal = totals[i, j, b]
                skip = totals[i, j - 1, b] + song[3, i + j - 1, b]
                repeat = totals[i, j + 1, b] + song[4, i + j - 1, b]
                j += -1 if skip < min(diagonal, repeat) else int(repeat < diagonal)
    return costs, paths


@jit_compile
def _get_library_frame(candidate: Array, step: int) -> int:
    return int(candidate[0] + step * candidate[1] + 0.5)


@jit_compile
def _gather_song_features(
    cents: Array, flags: Array, candidate: Array, radius: int, song: Array
) -> None:
    """Fill the rows of ``song``: pitch, steadiness, onset, skip cost and repeat cost."""
    for j in range(song.shape[1]):
        frame = _get_library_frame(candidate, j - radius)
        curvature = cents[frame - 1] + cents[frame + 1] - 2 * cents[frame]
        song[0, j] = (cents[frame] + _PORTAMENTO * curvature) * 0.01
        song[1, j] = get_steadiness(flags, frame)
        song[2, j] = flags[frame] & ONSET > 0
        factor = _REST_STEP_FACTOR if flags[frame] & REST else 1
        song[4, j] = factor * _REPEAT_COST
        song[3, j] = factor * _SKIP_COST * (1 + min(abs(song[0, j] - song[0, max(j - 2, 0)]), 1))


@jit_compile
def _estimate_key_offset(query: Array, pitch: Array) -> float:
    """Return the mean pitch difference, plus a clipped correction weighted toward the start."""
    length = query.shape[1]
    mean, correction, weight_sum = 0.0, 0.0, 0.0
    for i in range(length):
        mean += (query[0, i] - pitch[i]) / length
    for i in range(length):
        weight, residual = query[1, i] * (length - i) ** 2, query[0, i] - pitch[i] - mean
        correction += weight * min(max(residual, -_MAX_FRAME_COST), _MAX_FRAME_COST)
        weight_sum += weight
    return mean + correction / weight_sum


@jit_compile
def _step_dtw(
    frame: Array, song: Array, i: int, costs: Array, new_costs: Array, keys: Array, new_keys: Array
) -> None:
    """Extend every path of the band (width + 2, batch) by query frame ``i``."""
    pitch, weight = frame[0], frame[1]
    extra_cost, missed_cost = _EXTRA_ONSET_COST * frame[2], _MISSED_ONSET_COST * frame[3]
    for j in range(1, len(costs) - 1):
        t = i + j - 1
        for b in range(_BATCH_SIZE):
            total, key = costs[j, b], keys[j, b]
            repeat, repeat_key = costs[j + 1, b] + song[4, t, b], keys[j + 1, b]
            total, key = min(repeat, total), repeat_key if repeat < total else key
            skip, skip_key = costs[j - 1, b] + song[3, t, b], keys[j - 1, b]
            total, key = min(skip, total), skip_key if skip < total else key
            error = pitch - song[0, t, b] - key
            distance = min(abs(error), abs(abs(error) - float32(12)) + _OCTAVE_ERROR_COST)
            total += weight * min(max(distance - _PITCH_TOLERANCE, float32(0)), _MAX_FRAME_COST)
            new_costs[j, b] = total + extra_cost * song[1, t, b] + missed_cost * song[2, t, b]
            drift = min(max(error, -_MAX_DRIFT_ERROR), _MAX_DRIFT_ERROR)
            new_keys[j, b] = key + _DRIFT_RATE * weight * drift


def find_chorus(features: Array, frame_rate: float) -> Array:
    """Return a mask of the frames of ``features`` (frames, n) in the best-repeated window."""
    hop = max(round(_CHORUS_HOP_S * frame_rate), 1)
    length, max_lag = (round(s * frame_rate / hop) for s in (_CHORUS_DURATION_S, _CHORUS_MAX_LAG_S))
    pooled = paa(features, hop)
    in_chorus = np.zeros(len(features), bool)
    if len(pooled) >= 3 * length:
        nearest, starts, mean = _find_repeats(pooled.T.astype(float32, order="C"), length, max_lag)
        ratio = (nearest + 1e-6) / (mean + 1e-6)
        # Verses repeat too, so prefer a window that has both an earlier and a later repeat.
        best = (ratio.min(0) + 0.5 * np.minimum(ratio.max(0), 1)).argmin()
        for direction in np.flatnonzero(ratio[:, best] < _CHORUS_THRESHOLD):
            for start in (best, starts[direction, best]):
                in_chorus[start * hop : (start + length) * hop] = True
    return in_chorus


@jit_compile
def _find_repeats(features: Array, length: int, max_lag: int) -> tuple[Array, Array, Array]:
    """Compute the left and right L1 matrix profiles of ``features`` (n, frames).

    Return the nearest neighbors' distances and starts, both (2, windows), and the mean distances.
    """
    frame_count = features.shape[1]
    window_count = frame_count - length + 1
    nearest, starts = np.full((2, window_count), 1e30), np.zeros((2, window_count), np.int64)
    totals, counts = np.zeros(window_count), np.zeros(window_count)
    for lag in range(length, min(max_lag, window_count)):
        frame_distances = np.zeros(frame_count - lag, np.float32)
        for row in features:
            frame_distances += np.abs(row[lag:] - row[:-lag])
        distance = float(frame_distances[: length - 1].sum())
        for i in range(window_count - lag):
            distance += frame_distances[i + length - 1]
            for direction, window, neighbor in ((1, i, i + lag), (0, i + lag, i)):
                totals[window] += distance
                counts[window] += 1
                if distance < nearest[direction, window]:
                    nearest[direction, window], starts[direction, window] = distance, neighbor
            distance -= frame_distances[i]
    return nearest, starts, totals / np.maximum(counts, 1)
