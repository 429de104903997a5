"""Rhythm quantization: from note times in seconds to ticks, under a model of beat subdivision."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sepmelody.dsp.hmm import viterbi
from sepmelody.transcription.rhythm.grid import (
    EIGHTH_TICKS,
    QUARTER_TICKS,
    SIXTEENTH_TICKS,
    THIRTY_SECOND_TICKS,
    BeatGrid,
    convert_to_beats,
)
from sepmelody.types import Array, Note

# The timing model. All costs are in nats.
_ONSET_STD_S = 0.038
_LAGS_S, _LAG_STD_S = np.arange(-0.06, 0.101, 0.01), 0.04  # the singer's offset from the beats
_OUTLIER_PROBABILITY = 0.05
_MAX_SLOT_COST = 8.0  # a slot with a higher cost is omitted from the likelihood
_SWING_PHASE, _SWING_COST = 0.64, 4.0  # the cost is per song
# The percentage of onsets on each tick of a beat. Ticks 8 and 16 are the triplets of a quarter.
_EIGHTHS = {0: 47, 6: 2, 12: 47, 18: 4, 8: 0.3, 16: 0.3}
_SIXTEENTHS = {0: 35, 6: 14, 12: 32, 18: 19, 8: 0.1, 16: 0.1}
_SWING = {0: 55, 12: 45, 8: 0.3, 16: 0.3}
_SHUFFLE = {0: 45.0, 12: 35, 8: 10, 16: 10}
_COMPOUND_EIGHTHS = {0: 44, 6: 0.5, 12: 18, 18: 1.5, 24: 34, 30: 2}
_COMPOUND_SIXTEENTHS = {0: 30.0, 6: 5, 12: 20, 18: 10, 24: 25, 30: 10}
# Quantization.
_CANDIDATE_COUNT = 12  # slots per onset
_TOO_FINE_COST = 25.0
_MAX_TRIPLET_REWARD = 5.8  # for consecutive triplets, which are rare but occur in runs
_SYNCOPATION_COST = 2.0  # for a sixteenth that is tied over the next eighth
_MIN_REST_S = 0.32
_EARLY_RELEASE_S = 0.08  # by which a note typically ends before its notated offset
# The notation cost.
_MIN_NOTE_COUNT = 8
_TYPICAL_INTERVAL_EIGHTHS, _LOG2_INTERVAL_STD = 1.3, 0.75  # of inter-onset intervals
_MAX_INTERVAL_S = 1.2  # a longer one is a phrase boundary


class QuantizedNote(NamedTuple):
    """A note, in ticks from the first beat."""

    start: int
    end: int
    midi: int
    source_index: int = -1  # of the unquantized note


class QuantizedMelody(NamedTuple):
    """Notes in order. Within a beat, either all of them are triplets or none is."""

    notes: list[QuantizedNote]
    swing: bool = False  # eighths are notated as equal, and performed long-short


class TimingModel(NamedTuple):
    """A distribution of onsets over the slots of each beat, with a constant lag."""

    beats: Array  # in seconds
    beat_ticks: int
    ticks: Array  # (slots,): the notated position
    phases: Array  # (slots,): the performed position, as a fraction of the beat
    costs: Array  # (slots,): the negative log probability
    swing: bool
    lag_s: float = 0.0

    def compute_onset_costs(self, onsets_s: Array) -> Array:
        """Return each onset's negative log likelihood ratio against a uniform distribution."""
        positions, periods_s = self._locate_onsets(onsets_s)
        is_used = self.costs < _MAX_SLOT_COST
        phase_errors = (positions[..., None] - self.phases[is_used] + 0.5) % 1 - 0.5
        errors_s = phase_errors * periods_s[..., None]
        density = np.exp(-0.5 * (errors_s / _ONSET_STD_S) ** 2 - self.costs[is_used]).sum(-1)
        density *= periods_s / (_ONSET_STD_S * np.sqrt(2 * np.pi))
        return -np.log((1 - _OUTLIER_PROBABILITY) * density + _OUTLIER_PROBABILITY)

    def quantize_onsets(self, onsets_s: Array, finest: int = 16) -> Array:
        """Return the most probable strictly increasing ticks, by Viterbi decoding."""
        positions, periods_s = self._locate_onsets(onsets_s)
        beat, slot = self._list_candidates(positions)
        ticks = beat * self.beat_ticks + self.ticks[slot]
        errors_s = (beat + self.phases[slot] - positions[:, None]) * periods_s[:, None]
        costs = 0.5 * (errors_s / _ONSET_STD_S) ** 2 + self.costs[slot]
        costs += _TOO_FINE_COST * _is_too_fine(self.ticks, finest)[slot]

        # Transition costs have the shape (onsets - 1, candidates, candidates).
        previous, intervals = ticks[:-1, :, None], ticks[1:, None] - ticks[:-1, :, None]
        from_triplet, to_triplet = _is_triplet(previous), _is_triplet(ticks[1:, None])
        reward = self.costs[_is_triplet(self.ticks)].min(initial=_MAX_TRIPLET_REWARD)
        transitions = -reward * (from_triplet & to_triplet & (intervals < QUARTER_TICKS))
        is_syncopated = (previous % EIGHTH_TICKS == SIXTEENTH_TICKS) & (intervals > SIXTEENTH_TICKS)
        transitions += _SYNCOPATION_COST * is_syncopated
        is_within_beat = (beat[:-1, :, None] == beat[1:, None]) & (previous % self.beat_ticks > 0)
        transitions[(intervals <= 0) | (is_within_beat & (from_triplet != to_triplet))] = np.inf
        return ticks[np.arange(len(ticks)), viterbi(-costs, -transitions, np.float64)]

    def _locate_onsets(self, onsets_s: Array) -> tuple[Array, Array]:
        """Return each onset's position in beats, without the lag, and the local beat period."""
        positions = convert_to_beats(onsets_s - self.lag_s, self.beats)
        return positions, np.diff(self.beats).take(np.floor(positions).astype(int), mode="clip")

    def _list_candidates(self, positions: Array) -> tuple[Array, Array]:
        """Return the beat and slot indices (onsets, candidates) near ``positions``, in beats."""
        nearest = np.floor(positions).astype(int) * len(self.ticks)
        nearest += np.searchsorted(self.ticks, positions % 1 * self.beat_ticks)
        candidates = nearest[:, None] + np.arange(_CANDIDATE_COUNT) - _CANDIDATE_COUNT // 2
        beat, slot = np.divmod(candidates, len(self.ticks))
        # A strictly increasing fallback on the 32nds guarantees that a path exists.
        indices = np.arange(len(positions))
        fallback = np.rint(positions * self.beat_ticks / THIRTY_SECOND_TICKS).astype(int)
        fallback = (np.maximum.accumulate(fallback - indices) + indices) * THIRTY_SECOND_TICKS
        beat = np.column_stack([beat, fallback // self.beat_ticks])
        slot = np.column_stack([slot, np.searchsorted(self.ticks, fallback % self.beat_ticks)])
        return beat, slot


def fit_timing(
    onsets_s: Array, beats: Array, beat_ticks: int, swing: bool | None = None
) -> tuple[TimingModel, float]:
    """Return the most probable model and its total cost. ``swing=None`` estimates the swing."""
    if beat_ticks != QUARTER_TICKS:
        candidates = [(_COMPOUND_EIGHTHS, False), (_COMPOUND_SIXTEENTHS, False)]
    elif swing:
        candidates = [(_SWING, True), (_SHUFFLE, True)]
    else:
        candidates = [(_EIGHTHS, False), (_SIXTEENTHS, False)]
        if swing is None:
            candidates.append((_SWING, True))
    fits = []
    for histogram, is_swung in candidates:
        # Every 32nd is an improbable slot, for notes that are too dense for the others.
        slots = dict.fromkeys(range(0, beat_ticks, THIRTY_SECOND_TICKS), 1e-4) | histogram
        ticks, weights = np.array(sorted(slots.items())).T
        phases, slot_costs = ticks / beat_ticks, -np.log(weights / weights.sum())
        if is_swung:
            swung_phases = np.interp(phases, [0, 0.5, 1], [0, _SWING_PHASE, 1])
            phases = np.where(_is_triplet(ticks), phases, swung_phases)
        model = TimingModel(beats, beat_ticks, ticks.astype(int), phases, slot_costs, is_swung)
        costs = model.compute_onset_costs(onsets_s - _LAGS_S[:, None]).sum(1)
        costs += 0.5 * (_LAGS_S / _LAG_STD_S) ** 2 + _SWING_COST * is_swung
        fits.append((model._replace(lag_s=float(_LAGS_S[costs.argmin()])), float(costs.min())))
    return min(fits, key=lambda fit: fit[1])


def quantize_notes(
    notes: Sequence[Note],
    beats: Array,
    beat_ticks: int,
    finest: int | None,
    swing: bool | None = None,
) -> QuantizedMelody:
    """Quantize the sorted ``notes`` to note values of 1/``finest`` or longer; None means 16.

    Every note is kept, at its pitch: notes that are too dense get shorter values.
    """
    if not notes:
        return QuantizedMelody([])
    finest = finest or 16
    onsets_s, offsets_s, midi = np.array(notes, float).T
    timing, _ = fit_timing(onsets_s, beats, beat_ticks, swing)
    starts = timing.quantize_onsets(onsets_s, finest)
    releases = convert_to_beats(offsets_s - timing.lag_s + _EARLY_RELEASE_S, beats) * beat_ticks
    is_legato = onsets_s[1:] - offsets_s[:-1] < _MIN_REST_S
    ends = _quantize_offsets(starts, releases, is_legato, beat_ticks, finest)
    rows = np.column_stack([starts, ends, np.rint(midi).astype(int), np.arange(len(notes))])
    return QuantizedMelody([QuantizedNote(*row) for row in rows.tolist()], timing.swing)


def select_quantizable_notes(notes: Sequence[Note], grid: BeatGrid, finest: int) -> Array:
    """Return the indices of a subset of ``notes`` that needs no value shorter than 1/``finest``.

    At each onset that needs one, the shortest of that note and its two neighbors is removed.
    """
    indices, beat_ticks = np.arange(len(notes)), grid.metre.beat_ticks
    while True:
        subset = [notes[index] for index in indices.tolist()]
        quantized = quantize_notes(subset, grid.beats, beat_ticks, finest, grid.swing).notes
        starts = np.array([note.start for note in quantized])
        too_fine = np.flatnonzero(_is_too_fine(starts % beat_ticks, finest))
        if not len(too_fine):
            return indices
        durations_s = np.array([np.inf, *(note.offset_s - note.onset_s for note in subset), np.inf])
        shortest = too_fine - 1 + durations_s[too_fine[:, None] + np.arange(3)].argmin(1)
        indices = np.delete(indices, shortest)


def compute_notation_cost(notes: Sequence[Note], beats: Array, beat_ticks: int) -> float:
    """Return the mean cost of the notes' metrical positions and inter-onset intervals.

    It is lowest, and may be negative, if most onsets are on eighths, one or two eighths apart.
    """
    if len(notes) < _MIN_NOTE_COUNT:
        return 0.0
    onsets_s = np.array([note.onset_s for note in notes])
    intervals = np.diff(convert_to_beats(onsets_s, beats)) * beat_ticks / EIGHTH_TICKS
    errors = np.log2(np.maximum(intervals, 0.1) / _TYPICAL_INTERVAL_EIGHTHS) / _LOG2_INTERVAL_STD
    interval_costs = 0.5 * errors**2 * (np.diff(onsets_s) < _MAX_INTERVAL_S)
    return float(fit_timing(onsets_s, beats, beat_ticks)[1] + interval_costs.sum()) / len(notes)


def _is_triplet(ticks: Array) -> Array:
    return ticks % THIRTY_SECOND_TICKS > 0


def _is_too_fine(ticks: Array, finest: int) -> Array:
    """Return which ``ticks`` within a beat need a note value shorter than 1/``finest``."""
    step = 4 * QUARTER_TICKS // finest
    if step == QUARTER_TICKS:
        return ticks > 0
    return np.where(_is_triplet(ticks), step == EIGHTH_TICKS, ticks % step > 0)


def _quantize_offsets(
    starts: Array, releases: Array, is_legato: Array, beat_ticks: int, finest: int
) -> Array:
    """Return each note's end: the next onset, or a beat or an eighth near its release tick."""
    step = beat_ticks if finest == 4 else EIGHTH_TICKS
    # A short note may end within its beat. Any other ends on a beat, which avoids a tie.
    end_beats = np.maximum(np.rint(releases / beat_ticks).astype(int), starts // beat_ticks + 1)
    next_steps = (starts // step + 1) * step
    is_short = (releases < next_steps + step / 2) & ~_is_triplet(starts)
    ends = np.where(is_short, next_steps, end_beats * beat_ticks)
    next_starts, (end_beats, end_ticks) = starts[1:], np.divmod(ends[:-1], beat_ticks)
    is_in_triplet = _is_triplet(next_starts) & (next_starts // beat_ticks == end_beats)
    omits_rest = is_legato | (next_starts - ends[:-1] < step) | (is_in_triplet & (end_ticks > 0))
    ends[:-1] = np.where(omits_rest, next_starts, ends[:-1])
    return ends
