"""Coarse-to-fine contour search: a linear scan, passes of banded DTW, and a confidence test."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch

from sepmelody.retrieval import contour as contours
from sepmelody.retrieval import kernels
from sepmelody.retrieval.contour import CONTOUR_RATE, PHRASE_UNIT, SONG_START
from sepmelody.retrieval.interface import Hits, get_query_advice
from sepmelody.retrieval.kernels import SCAN_STRIDE, SCAN_UNROLL
from sepmelody.types import Array

_TEMPO_RATIOS = 2 ** np.linspace(-1, 1, 17)  # song frames per query frame
_MAX_SCAN_FRAMES = int(9 * CONTOUR_RATE)  # later query frames drift too far for a linear match
_WARMUP_FRAMES = 2  # scan frames whose deltas still depend on the preceding context
_SCAN_PRIOR_WEIGHT = 2.0  # standard deviations of scan cost per unit of prior or tempo penalty
_CALIBRATION_WINDOWS = 48
_DTW_PASSES = ((8192, 6), (512, 18))  # (candidate count, band radius)
_FINAL_CANDIDATES = 16
_PERTURBATIONS = np.array(list(product((0.9, 0.95, 1, 1.05, 1.11), (-0.8, 0, 0.8))))  # tempo, key
_REST_WEIGHT = 0.3
_TEMPO_PENALTY = 0.4  # relative cost increase at half or double tempo
_PRIOR_RANGE = 0.12  # the prior shrinks costs toward (1 - this) times the lowest cost
_SONG_START_PRIOR, _PHRASE_PRIOR, _CHORUS_PRIOR = 0.55, 0.25, 0.1
_SONG_PADDING = (12, 27)  # frames before and after each song
_LIBRARY_PADDING = 3 * contours.MAX_QUERY_FRAMES  # keeps every path in bounds
_SCAN_TASK_SIZE, _DTW_TASK_SIZE = 1 << 18, 1024  # scan frames and candidates per thread task

# Repeated tests raise the false-positive rate, so a live query stops early only above this margin.
DECISIVE_MARGIN = 0.15
_LOG_OFFSET = 3.0  # stabilizes the ratios of small costs
_MAX_PITCH_STEP = 4.0  # semitones; limits the contribution of octave errors to the variation
_TYPICAL_VARIATION = 60.0  # semitones
_MIN_CONFIDENT_FRAMES = round(4.5 * CONTOUR_RATE)  # a shorter query can fit a wrong song exactly


class MatchStatistics(NamedTuple):
    """The inputs of :class:`ConfidenceModel`: scalars, or arrays with one value per query."""

    best_cost: float | Array
    median_cost: float | Array  # over all aligned candidates
    runner_up_cost: float | Array  # of the third song, because the second may be a duplicate
    position_prior: float | Array  # of the best candidate
    pitch_variation: float | Array  # total variation of the query's pitch, in semitones
    frame_count: float | Array  # of the query


class ConfidenceModel(NamedTuple):
    """A linear threshold on the log cost. ``experiments/fit_confidence.py`` fits the defaults."""

    chance_offset: float = -1.02
    runner_up_offset: float = -0.3
    variation_weight: float = 0.32  # a query with little pitch variation is close to many songs
    prior_weight: float = 0.12
    length_weight: float = 0.31  # stabilizes the chance level, as a small library's median is noisy

    def compute_margin(self, statistics: MatchStatistics) -> Array:
        """Return log(threshold / best cost). The match is convincing if this is positive."""
        best, median, runner_up = (np.log(cost + _LOG_OFFSET) for cost in statistics[:3])
        chance = median + self.length_weight * (np.log(statistics.frame_count) - median)
        threshold = np.minimum(chance + self.chance_offset, runner_up + self.runner_up_offset)
        variation = np.log((statistics.pitch_variation + _LOG_OFFSET) / _TYPICAL_VARIATION)
        bias = self.variation_weight * variation + self.prior_weight * statistics.position_prior
        is_too_short = statistics.frame_count < _MIN_CONFIDENT_FRAMES
        return np.where(is_too_short, -np.inf, threshold + bias - best)


class ContourLibrary:
    """The songs' contours, concatenated with constant-pitch padding between them."""

    def __init__(self, songs: Sequence[Array], preference: float = 1.0) -> None:
        self.lengths = np.array([len(contour) for contour in songs], int)
        padded_lengths = (self.lengths + sum(_SONG_PADDING)) // SCAN_STRIDE * SCAN_STRIDE
        self.bounds = _LIBRARY_PADDING + np.concatenate([[0], np.cumsum(padded_lengths)])
        self.starts = self.bounds[:-1] + _SONG_PADDING[0]
        frame_count = (self.bounds[-1] + _LIBRARY_PADDING) // SCAN_STRIDE * SCAN_STRIDE
        self.cents, self.frames = np.zeros(frame_count, np.int16), np.zeros(frame_count, np.uint32)
        self.flags = np.full(frame_count, contours.REST, np.uint8)
        for contour, start, bounds in zip(songs, self.starts, pairwise(self.bounds), strict=True):
            if len(cents := contour["cents"]):
                self.cents[bounds[0] : start], self.cents[start : bounds[1]] = cents[0], cents[-1]
                rows = slice(start, start + len(cents))
                self.cents[rows], self.flags[rows] = cents, contour["flags"]
                self.frames[rows] = contour["frame"]
                # The padding gets the song-start prior too, as a query may begin with extra notes.
                self.flags[bounds[0] + 2 : start + 3] |= SONG_START * PHRASE_UNIT
        pooled = np.zeros(frame_count // SCAN_STRIDE, np.int16)
        for phase in range(SCAN_STRIDE):
            pooled += self.cents[phase::SCAN_STRIDE] // SCAN_STRIDE
        self.deltas = kernels.compute_pitch_deltas(pooled)
        offsets = np.linspace(_LIBRARY_PADDING, self.bounds[-1], _CALIBRATION_WINDOWS, False)
        windows = offsets.astype(int)[:, None] + np.arange(0, _LIBRARY_PADDING, SCAN_STRIDE)
        self.calibration_deltas = self.deltas[windows // SCAN_STRIDE].ravel()
        self.prior_table = _build_prior_table() * np.float32(preference)

    def match(self, query: Array) -> Hits:
        if not self.lengths.any():
            zeros = np.zeros(len(self.lengths))
            return Hits(zeros, zeros, zeros)
        hits, statistics = self.score_songs(query)
        if (margin := ConfidenceModel().compute_margin(statistics)) > 0:
            return hits._replace(convincing=True, decisive=bool(margin > DECISIVE_MARGIN))
        return hits._replace(advice=get_query_advice(len(query) / CONTOUR_RATE))

    def score_songs(self, query: Array) -> tuple[Hits, MatchStatistics]:
        """Return each song's best match, and the statistics for the confidence test."""
        scores, spans = np.zeros(len(self.lengths)), np.zeros((2, len(self.lengths)))
        dtw_costs, paths = self._search_candidates(query)
        costs = self._apply_prior(dtw_costs, paths[:, 0])
        songs, best = np.unique(self._find_songs(paths[:, len(query) // 2]), return_index=True)
        scores[songs] = np.exp(-costs[best] / len(query)) * (self.lengths[songs] > 0)
        endpoints = self.frames[self._clip_to_songs(paths[best][:, [0, -1]].T, songs)]
        spans[:, songs] = np.maximum(np.sort(endpoints, 0) + np.array([[-2], [2]]), 0)
        pitch = query["cents"] / 100
        statistics = MatchStatistics(
            best_cost=costs[0],
            median_cost=np.median(dtw_costs),
            runner_up_cost=np.sort(costs[best])[2] if len(best) > 2 else np.inf,
            position_prior=self._get_prior(paths[:, 0])[0],
            pitch_variation=np.minimum(np.abs(pitch[2:] - pitch[:-2]), _MAX_PITCH_STEP).sum(),
            frame_count=len(query),
        )
        return Hits(scores, *spans / contours.TRACK_RATE), statistics

    def find_best_path(self, query: Array) -> Array:
        """Return, for each query frame, the aligned frame of the best song's contour."""
        path = self._search_candidates(query)[1][0]
        song = self._find_songs(path[len(query) // 2])
        return self._clip_to_songs(path, song) - self.starts[song]

    def _find_songs(self, frames: Array) -> Array:
        return np.searchsorted(self.bounds[1:-1], frames, "right")

    def _clip_to_songs(self, frames: Array, songs: Array) -> Array:
        return np.clip(frames, self.starts[songs], self.starts[songs] + self.lengths[songs] - 1)

    def _search_candidates(self, query: Array) -> tuple[Array, Array]:
        """Return the DTW costs and paths of all candidates, sorted by cost after the prior."""
        features = _build_query_features(query)
        candidates = self._scan_library(query["cents"][:_MAX_SCAN_FRAMES])
        costs = np.full(len(candidates), np.inf)
        order = np.arange(len(candidates))
        paths = np.empty((len(candidates), len(query)), np.int32)

        def run_dtw_pass(selected: Array, variants: Array, radius: int) -> Array:
            new_costs, new_paths = self._run_dtw(features, variants.reshape(-1, 3), radius)
            best = new_costs.reshape(len(selected), -1).argmin(1)
            best += np.arange(len(selected)) * (len(new_costs) // len(selected))
            costs[selected], paths[selected] = new_costs[best], new_paths[best]
            return np.argsort(self._apply_prior(costs, paths[:, 0]), kind="stable")

        for count, radius in _DTW_PASSES:
            order = run_dtw_pass(order[:count], candidates[order[:count]], radius)
        variants = _perturb_candidates(candidates[order[:_FINAL_CANDIDATES]], len(query))
        order = run_dtw_pass(order[:_FINAL_CANDIDATES], variants, _DTW_PASSES[-1][1])
        return costs[order], paths[order]

    def _scan_library(self, cents: Array) -> Array:
        """Return the best candidates by linear scaling, as rows of (start, tempo, key offset)."""
        templates, lengths = _build_templates(cents)
        scan_inputs = templates, lengths, self._compute_normalizers(templates, lengths)
        count = _DTW_PASSES[0][0]

        def select_best(positions: Array, choices: Array, costs: Array) -> list[Array]:
            best = np.argpartition(costs, count)[:count] if len(costs) > count else slice(None)
            return [positions[best], choices[best], costs[best]]

        def scan_span(span: tuple[int, int]) -> list[Array]:
            positions, choices, costs = kernels.scan_templates(self.deltas, *scan_inputs, *span)
            positions = (positions - _WARMUP_FRAMES) * SCAN_STRIDE
            costs = costs - _SCAN_PRIOR_WEIGHT * self._get_prior(positions)
            return select_best(positions, choices, costs)

        first, stop = self.bounds[[0, -1]] // SCAN_STRIDE
        spans = list(pairwise([*range(first, stop, _SCAN_TASK_SIZE), stop]))
        positions, choices, _ = select_best(*_map_and_concatenate(scan_span, spans))
        if not len(positions):  # no local minima: every song has a constant pitch
            positions, choices = self.starts, np.full(len(self.starts), len(_TEMPO_RATIOS) // 2)
        return np.column_stack([positions, _TEMPO_RATIOS[choices], np.zeros(len(positions))])

    def _compute_normalizers(self, templates: Array, lengths: Array) -> Array:
        """Return the (tempi, 2) scales and offsets that turn distances into z-scores.

        Short templates have smaller distances, and would otherwise be selected too often.
        """
        deltas = self.calibration_deltas
        normalizers = []
        sums = kernels.compute_prefix_sums(deltas)
        for row, length, tempo in zip(templates, lengths, _TEMPO_RATIOS, strict=True):
            distances = kernels.compute_distances(deltas, sums, row[:length], len(deltas) - length)
            scale = 1 / (distances.std() + 1)
            penalty = _SCAN_PRIOR_WEIGHT * _TEMPO_PENALTY * np.log2(tempo) ** 2
            normalizers.append((scale, penalty - distances.mean() * scale))
        return np.array(normalizers, np.float32)

    def _run_dtw(self, query: Array, candidates: Array, radius: int) -> tuple[Array, Array]:
        costs, paths = _map_and_concatenate(
            lambda batch: kernels.align_candidates(self.cents, self.flags, query, batch, radius),
            np.split(candidates, range(_DTW_TASK_SIZE, len(candidates), _DTW_TASK_SIZE)),
        )
        return costs * (1 + _TEMPO_PENALTY * np.log2(candidates[:, 1]) ** 2), paths

    def _apply_prior(self, costs: Array, starts: Array) -> Array:
        """Return ``floor + (costs - floor) * (1 - prior)``, which only reorders near ties."""
        floor = costs.min() * (1 - _PRIOR_RANGE)
        return floor + (costs - floor) * (1 - self._get_prior(starts))

    def _get_prior(self, starts: Array) -> Array:
        return kernels.lookup_local_maxima(self.prior_table, self.flags, starts)


def _build_prior_table() -> Array:
    """Return the position prior for each of the 256 values of a frame's flags."""
    flags = np.arange(256)
    strength, in_chorus = flags // PHRASE_UNIT, flags & contours.CHORUS > 0
    prior = _PHRASE_PRIOR * strength / contours.MAX_PHRASE_STRENGTH + _CHORUS_PRIOR * in_chorus
    return np.where(strength == SONG_START, _SONG_START_PRIOR, prior).astype(np.float32)


def _map_and_concatenate[Task](
    function: Callable[[Task], Sequence[Array]], tasks: Sequence[Task]
) -> Sequence[Array]:
    """Run ``function`` on ``tasks`` in threads, and concatenate each of its outputs."""
    if len(tasks) == 1:
        return function(tasks[0])
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(map(np.concatenate, zip(*pool.map(function, tasks), strict=True)))


def _build_query_features(query: Array) -> Array:
    """Return the (4, frames) query features of :func:`kernels.align_candidates`."""
    flags = np.ascontiguousarray(query["flags"])
    weights = np.where(flags & contours.REST, _REST_WEIGHT, 1)
    onsets = (flags & contours.ONSET > 0) & (np.arange(len(flags)) > 0)
    steadiness = [kernels.get_steadiness(flags, frame) for frame in range(len(flags))]
    return np.array([query["cents"] / 100, weights, onsets, steadiness], np.float32)


def _build_templates(cents: Array) -> tuple[Array, Array]:
    """Return the query's pitch deltas at each tempo, zero-padded, and their unpadded lengths."""
    integral = np.concatenate([[0], np.cumsum(cents, dtype=float)])
    scan_frames = len(cents) * _TEMPO_RATIOS / SCAN_STRIDE - _WARMUP_FRAMES
    lengths = np.maximum(scan_frames // SCAN_UNROLL, 1).astype(int) * SCAN_UNROLL
    templates = np.zeros((len(_TEMPO_RATIOS), lengths.max()), np.int16)
    for template, length, tempo in zip(templates, lengths, _TEMPO_RATIOS, strict=True):
        step = min(SCAN_STRIDE / tempo, len(cents) / (_WARMUP_FRAMES + length))
        edges = np.arange(_WARMUP_FRAMES + length + 1) * step
        means = np.diff(np.interp(edges, np.arange(len(integral)), integral)) / step
        template[:length] = kernels.compute_pitch_deltas(means.astype(np.int16))[_WARMUP_FRAMES:]
    return templates, lengths


def _perturb_candidates(candidates: Array, frame_count: int) -> Array:
    """Return (candidates, perturbations, 3): other key offsets and tempi with the same center."""
    tempi = candidates[:, 1:2] * _PERTURBATIONS[:, 0]
    starts = candidates[:, :1] + (candidates[:, 1:2] - tempi) * frame_count / 2
    return np.stack(np.broadcast_arrays(starts, tempi, _PERTURBATIONS[:, 1]), -1)
