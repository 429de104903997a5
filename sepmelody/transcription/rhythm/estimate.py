"""Joint estimation of tempo, beats, metre and downbeats, by scoring candidate beat grids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log2

import numpy as np

from sepmelody.dsp.hmm import viterbi
from sepmelody.dsp.sequences import get_sliding_windows, smooth_curve, standardize_values
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.rhythm.beats import BeatTracker, estimate_tempo
from sepmelody.transcription.rhythm.grid import QUARTER_TICKS, BeatGrid, Metre
from sepmelody.transcription.rhythm.network import FRAME_RATE, Activations
from sepmelody.transcription.rhythm.quantization import compute_notation_cost
from sepmelody.types import Array, Note

_TERNARY_THRESHOLD = 0.25
_MIN_SWING_CONTRAST = 1.5
_SOLO_COMPOUND_COST = 0.3  # imprecise onsets overfit the six slots of a compound beat
_BEAT_COUNT_EXPONENT = 0.65  # doubling the tempo gains if the added beats are 57% as strong
_MIN_DOWNBEAT_PROBABILITY = 0.02
_BASS_NOVELTY_WEIGHT = 2.5  # relative to the network, which is overconfident on real recordings
# Weights relative to `RhythmFeatures.score_beats`.
_DOWNBEAT_WEIGHT, _SUBDIVISION_WEIGHT, _TEMPO_WEIGHT, _NOTATION_WEIGHT = 2.0, 0.3, 0.15, 0.2
_SOLO_WEIGHT_GAIN = 4.0  # the relative increase of the last three for solo vocals
_METRE_COSTS = {"4/4": 0.0, "3/4": 0.1, "6/8": 0.05, "12/8": 0.0, "9/8": 0.15}
_PRIOR_TEMPI = (112.0, 60.0)  # in simple and in compound time
_MIN_DOWNBEAT_CORRELATION = 0.35
_HALF_WEIGHT_NOTE_COUNT = 20  # for the notation cost
_IRREGULAR_BAR_COST = 24.0  # exceeds the gain from a few syncopated bars


@dataclass(frozen=True)
class RhythmFeatures:
    """A song's rhythm features, with the scores that they assign to candidate beat times."""

    activations: Activations
    notes: Sequence[Note]
    accompaniment_presence: float  # in [0, 1]: the weight of `activations` against `notes`
    compute_bass_novelty: Callable[[Array], Array]  # maps beat times to one value per beat

    @cached_property
    def pulse(self) -> Array:
        """The beat salience (frames,). For solo vocals, it is onsets weighted by duration."""
        salience = self.activations.beat + 0.5 * self.activations.downbeat
        onsets_s = np.array([note.onset_s for note in self.notes])
        intervals_s = np.diff(onsets_s, append=[note.offset_s for note in self.notes[-1:]])
        frames = np.rint(onsets_s * FRAME_RATE).astype(int).clip(0, len(salience) - 1)
        accents = np.bincount(frames, np.sqrt(intervals_s.clip(0, 1)), len(salience))
        presence = self.accompaniment_presence
        return presence * salience + (1 - 0.9 * presence) * 4 * smooth_curve(accents, 3)

    def score_beats(self, beats: Array) -> float:
        """Return the log of the total pulse at ``beats``, with a penalty on the beat count."""
        peaks = sample_peaks(self.pulse, beats)
        beat_count = max(np.isfinite(peaks).sum(), 1)
        return float(np.log(np.nansum(peaks) / beat_count**_BEAT_COUNT_EXPONENT + 1e-9))

    def compute_downbeat_logits(self, beats: Array) -> Array:
        """Return each beat's downbeat log odds, from the network, the bass and long notes."""
        scores = np.log(sample_peaks(self.activations.downbeat, beats) + _MIN_DOWNBEAT_PROBABILITY)
        is_in_song, presence = np.isfinite(scores), self.accompaniment_presence
        logits, accents = np.zeros((2, len(beats)))
        positions = np.interp([note.onset_s for note in self.notes], beats, np.arange(len(beats)))
        intervals, nearest = np.diff(positions, append=positions[-1:] + 2), np.rint(positions)
        is_on_beat = np.abs(positions - nearest) < 0.25
        np.add.at(accents, nearest.astype(int), is_on_beat * np.minimum(intervals, 3))
        if is_in_song.any():
            novelty = standardize_values(self.compute_bass_novelty(beats)[is_in_song])
            scores = scores[is_in_song] + _BASS_NOVELTY_WEIGHT * novelty
            logits[is_in_song] = presence * (scores - scores.mean()) / 2
            logits[is_in_song] += (1 - presence / 2) * standardize_values(accents[is_in_song])
        return logits

    def compute_subdivision_costs(self, beats: Array) -> tuple[float, float]:
        """Return the costs of simple and of compound time, from the flux between ``beats``.

        Swing counts as simple time: it has onsets at 2/3 of a beat, but none at 1/3.
        """
        profile, presence = self._compute_flux_profile(beats), self.accompaniment_presence
        thirds, halves = profile[[4, 8]].sum(), profile[6] + profile[[3, 9]].mean()
        total = thirds + halves + 0.2 * profile.max() + 1e-9
        simple_cost = max(2 * presence * (profile[4] - profile[[3, 6]].max()) / total, 0)
        compound_cost = max(_TERNARY_THRESHOLD - presence * (thirds - halves) / total, 0)
        return simple_cost, compound_cost + _SOLO_COMPOUND_COST * (1 - presence)

    def detect_swing(self, beats: Array) -> bool | None:
        """Return whether the flux at 2/3 of a beat exceeds that at 1/2, or None if ambiguous."""
        profile = self._compute_flux_profile(beats)
        straight, swung = profile[[6, 8]] + 0.1 * profile.max()
        is_ambiguous = max(straight, swung) <= _MIN_SWING_CONTRAST * min(straight, swung)
        return None if is_ambiguous or self.accompaniment_presence < 1 else bool(swung > straight)

    def _compute_flux_profile(self, beats: Array) -> Array:
        """Return the total flux at each twelfth of a beat, minus its minimum."""
        flux, indices = smooth_curve(self.activations.flux, 1), np.arange(len(beats))
        frames = FRAME_RATE * np.interp(indices[:-1, None] + np.arange(12) / 12, indices, beats)
        profile = np.interp(frames, np.arange(len(flux)), flux, 0, 0).sum(0)
        return profile - profile.min()


def sample_peaks(curve: Array, times_s: Array) -> Array:
    """Return the maximum of ``curve`` within one frame of each time, or NaN beyond its ends."""
    frames = np.rint(times_s * FRAME_RATE).astype(int)
    is_valid = (frames >= 0) & (frames < len(curve))
    return np.where(is_valid, get_sliding_windows(curve, 1, 1)[frames * is_valid].max(-1), np.nan)


def estimate_grid(features: RhythmFeatures, settings: ScoreSettings) -> BeatGrid:
    """Return the highest-scoring grid, with the tempo and metre of ``settings`` if they are set."""
    tracker, user_tempo = BeatTracker(features.pulse), settings.tempo
    name_costs = {settings.metre: 0.0} if settings.metre else _METRE_COSTS
    metre_costs = {Metre.from_string(name): cost for name, cost in name_costs.items()}
    candidates = []
    for tempo in [user_tempo] if user_tempo else tracker.list_candidate_tempi():
        beats = tracker.track_beats(tempo, is_user_tempo=bool(user_tempo))
        score, grid = _fit_metre(beats, features, metre_costs)
        # Some onsets coincide with any beats, so solo vocals must also be periodic at `tempo`.
        score += (1 - features.accompaniment_presence) * tracker.score_periodicity(tempo)
        candidates.append((score, grid))
    _, grid = max(candidates, key=lambda candidate: candidate[0])
    return grid._replace(tempo=user_tempo or grid.tempo, swing=features.detect_swing(grid.beats))


def decode_downbeats(logits: Array, beats_per_bar: int) -> Array:
    """Return the indices of the downbeats, by Viterbi decoding of each beat's position in its bar.

    A bar may end early, at a high cost, so that one irregular bar does not shift the others.
    """
    positions = np.arange(beats_per_bar)
    transition = np.full((beats_per_bar, beats_per_bar), -1e6)
    transition[1:, 0] = -_IRREGULAR_BAR_COST
    transition[positions, (positions + 1) % beats_per_bar] = 0
    emission = logits[:, None] * ((positions == 0) - 1 / beats_per_bar)
    return np.flatnonzero(viterbi(emission, transition) == 0)


def _fit_metre(
    beats: Array, features: RhythmFeatures, metre_costs: Mapping[Metre, float]
) -> tuple[float, BeatGrid]:
    """Select simple or compound time, then the beats per bar. Return the score and the grid."""
    tempo, notes = estimate_tempo(beats), features.notes
    notation_weight = _NOTATION_WEIGHT * len(notes) / (len(notes) + _HALF_WEIGHT_NOTE_COUNT)
    subdivision_costs = features.compute_subdivision_costs(beats)

    def compute_cost(beat_ticks: int) -> float:
        is_compound = beat_ticks != QUARTER_TICKS
        cost = _TEMPO_WEIGHT * log2(tempo / _PRIOR_TEMPI[is_compound]) ** 2
        cost += notation_weight * compute_notation_cost(notes, beats, beat_ticks)
        cost += _SUBDIVISION_WEIGHT * subdivision_costs[is_compound]
        return cost * (1 + _SOLO_WEIGHT_GAIN * (1 - features.accompaniment_presence))

    beat_lengths = {metre.beat_ticks for metre in metre_costs}
    cost, beat_ticks = min((compute_cost(ticks), ticks) for ticks in beat_lengths)
    metres = [metre for metre in metre_costs if metre.beat_ticks == beat_ticks]
    logits = features.compute_downbeat_logits(beats)
    starts = {metre: decode_downbeats(logits, metre.beats_per_bar) for metre in metres}
    correlations = {metre: _correlate_downbeats(logits, starts[metre]) for metre in metres}
    metre = max(metres, key=lambda metre: correlations[metre] - metre_costs[metre])
    score = features.score_beats(beats) - cost
    if len(metre_costs) == 1:  # penalize beats on which the user's metre has no clear downbeats
        score -= _DOWNBEAT_WEIGHT * max(_MIN_DOWNBEAT_CORRELATION - correlations[metre], 0)
    return score, BeatGrid(*_pad_bars(beats, starts[metre], metre.beats_per_bar), metre, tempo)


def _correlate_downbeats(logits: Array, bar_starts: Array) -> float:
    is_downbeat = np.isin(np.arange(len(logits)), bar_starts).astype(float)
    return float(np.mean(standardize_values(logits) * standardize_values(is_downbeat)))


def _pad_bars(beats: Array, starts: Array, bar_length: int) -> tuple[Array, Array]:
    """Add one downbeat before ``starts`` and two after, and extrapolate ``beats`` to them."""
    starts = np.r_[starts[:1] - bar_length, starts, starts[-1] + bar_length * np.arange(1, 3)]
    before = beats[0] + (beats[1] - beats[0]) * np.arange(starts[0], 0)
    after = beats[-1] + (beats[-1] - beats[-2]) * np.arange(1, starts[-1] - len(beats) + 2)
    return np.concatenate([before, beats, after]), starts + len(before)
