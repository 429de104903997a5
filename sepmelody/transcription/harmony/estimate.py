"""Key and chord estimation, by template matching and Viterbi decoding over the beats."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sepmelody.dsp.hmm import sticky_viterbi
from sepmelody.dsp.sequences import normalize_rows
from sepmelody.transcription.harmony.chords import NO_CHORD, QUALITIES, Chord, format_chord_label
from sepmelody.transcription.harmony.chroma import BeatSyncChroma, Chroma
from sepmelody.transcription.harmony.key import Key
from sepmelody.types import Array, Note

KEYS = [Key.from_tonic(tonic, minor) for minor in (False, True) for tonic in range(12)]
_CHORDS = [(root, quality) for quality in QUALITIES for root in range(12)]
_CHORD_TONE_PROBABILITY = 0.5  # that a note is drawn from the chord rather than the key profile

# Chord scores, relative to the upper register's correlation with a template over a typical beat.
_TYPICAL_BEAT_S = 0.5
_THIRD_HARMONIC_WEIGHT = 0.15  # in a template, a fifth above each chord tone
_BASS_WEIGHT, _INVERSION_FACTOR = 0.15, 0.6  # the factor applies to a third or fifth in the bass
_CHORD_VOCALS_WEIGHT = 0.2
_OUT_OF_KEY_COST = 0.07  # per chord tone
_CHANGE_COST, _DOWNBEAT_CHANGE_COST = 0.4, 0.26
_NO_CHORD_SCORE = 0.5  # low enough that a chord continues through one inactive beat
# Harmonics and passing notes bias the correlation toward rare qualities. These penalties
# multiply the residual, 1 minus the correlation.
_PENALTIES = {"maj": 0, "min": 0.15, "7": 0.4, "min7": 0.55, "maj7": 0.6, "sus4": 1.8, "dim": 0.8}
_TRIAD_QUALITIES = {"7": "maj", "maj7": "maj", "min7": "min"}
_TEMPLATES = np.array([np.roll(np.isin(range(12), QUALITIES[q]), r) for r, q in _CHORDS], float)
_TRIAD_INDICES = np.array([_CHORDS.index((r, _TRIAD_QUALITIES.get(q, q))) for r, q in _CHORDS])
_ROOTS = np.array([root for root, _ in _CHORDS])

# Key scores, relative to the upper register's correlation with a key profile.
_KEY_VOCALS_WEIGHT = 0.7  # of the notes' log likelihood
_OUTLIER_NOTE_PROBABILITY = 0.15
_VOCAL_COVERAGE_SMOOTHING = 0.1  # the notes lose weight if they cover less of the song
_TONIC_WEIGHT = 0.15  # for a chord root on the tonic, and again for the bass
_ACCOMPANIED_MINOR_BIAS = 0.1  # offsets the major third in the harmonics of power chords
_SOLO_MINOR_BIAS, _SOLO_FINAL_TONIC_WEIGHT = -0.05, 0.08  # most are major, and end on the tonic
_MODULATION_COST = 12.0  # in score times seconds
_PROFILES, _TONICS = np.array([key.profile for key in KEYS]), np.array([key.tonic for key in KEYS])


class Harmony(NamedTuple):
    """A song's keys, and chords that cover it without gaps. Solo vocals have one chord, ``N``."""

    key: Key  # the one with the longest total duration
    chords: Sequence[Chord] = ()
    key_segments: Sequence[tuple[float, Key]] = ()  # each local key, with its start in seconds

    def compute_pitch_prior(self, times_s: Array) -> Array:
        """Return a note's pitch class probabilities (times, 12), given the local key and chord."""
        profiles = np.array([self.key.profile, *(key.profile for _, key in self.key_segments)])
        key_starts_s = [start_s for start_s, _ in self.key_segments]
        key_prior = profiles[np.searchsorted(key_starts_s, times_s, "right")]
        rows = np.zeros((len(self.chords) + 1, 12))
        for row, chord in zip(rows[1:], self.chords, strict=True):
            if pitch_classes := get_pitch_classes(chord.label):
                row[pitch_classes] = _CHORD_TONE_PROBABILITY / len(pitch_classes)
        chord_starts_s = [chord.start_s for chord in self.chords]
        chord_prior = rows[np.searchsorted(chord_starts_s, times_s, "right")]
        return chord_prior + (1 - chord_prior.sum(1, keepdims=True)) * key_prior


def estimate_harmony(
    chroma: Chroma, beats: Array, downbeats: Array, notes: Sequence[Note], key: Key | None = None
) -> Harmony:
    """Estimate the local keys, and chords that change on ``beats``. ``key`` overrides the main one.

    Chords are decoded twice: without a key, as input to key estimation, and with the local keys.
    """
    features = BeatSyncChroma.from_chroma(chroma, beats, notes)
    scores = _score_chords(features)
    roots = np.append(_ROOTS, -1)[_decode_chords(features, scores, downbeats)]
    key_path = _decode_keys(features, roots, notes)
    keys, main_index = KEYS.copy(), int(np.bincount(key_path, features.durations_s).argmax())
    keys[main_index] = key = key or KEYS[main_index]
    membership = np.array([local_key.membership for local_key in keys])[key_path]
    scores -= _OUT_OF_KEY_COST * (1 - membership) @ _TEMPLATES.T
    chord_path = _decode_chords(features, scores, downbeats)

    labels = [*(format_chord_label(root, quality, key) for root, quality in _CHORDS), NO_CHORD]
    times_s = features.boundaries_s.tolist()
    chords = [
        Chord(times_s[start], times_s[stop], labels[chord_path[start]])
        for start, stop in _find_segments(chord_path)
    ]
    local_keys = [(times_s[start], keys[key_path[start]]) for start, _ in _find_segments(key_path)]
    return Harmony(key, chords, local_keys)


def get_pitch_classes(label: str) -> list[int]:
    """Return the pitch classes, root first, of a label from :func:`estimate_harmony`."""
    if label == NO_CHORD:
        return []
    root, quality = label.split(":")
    return [(Key.from_string(root).tonic + interval) % 12 for interval in QUALITIES[quality]]


def _score_chords(features: BeatSyncChroma) -> Array:
    """Return (beats, chords): each chord's fit to the upper register, the bass and the vocals."""
    templates = normalize_rows(_TEMPLATES + _THIRD_HARMONIC_WEIGHT * np.roll(_TEMPLATES, 7, 1))
    correlation = features.upper_register @ templates.T
    penalty = (1 - correlation) * [_PENALTIES[quality] for _, quality in _CHORDS]
    triads, roots = _TEMPLATES[_TRIAD_INDICES], np.eye(12)[_ROOTS]
    bass_score = _BASS_WEIGHT * features.bass @ (roots + _INVERSION_FACTOR * (triads - roots)).T
    return correlation - penalty + bass_score + _CHORD_VOCALS_WEIGHT * features.vocals @ triads.T


def _decode_chords(features: BeatSyncChroma, scores: Array, downbeats: Array) -> Array:
    """Return each beat's index in ``_CHORDS``, or ``len(_CHORDS)`` for no chord.

    The states are triads. The seventh is selected once per segment, so that it cannot fluctuate.
    """
    scores = scores * np.sqrt(features.durations_s / _TYPICAL_BEAT_S)[:, None]
    groups = [np.flatnonzero(triad == _TRIAD_INDICES) for triad in np.unique(_TRIAD_INDICES)]
    emissions = [scores[:, group].max(1) * features.is_active for group in groups]
    emissions.append(np.where(features.is_active, -1, _NO_CHORD_SCORE))
    is_downbeat = np.isin(features.boundaries_s[:-1], downbeats)
    change_costs = np.where(is_downbeat, _DOWNBEAT_CHANGE_COST, _CHANGE_COST)
    triad_path = sticky_viterbi(np.column_stack(emissions), change_costs)

    chord_path = np.full(len(triad_path), len(_CHORDS))
    for start, stop in _find_segments(triad_path):
        if triad_path[start] < len(groups):
            group = groups[triad_path[start]]
            chord_path[start:stop] = group[scores[start:stop, group].sum(0).argmax()]
    return chord_path


def _decode_keys(features: BeatSyncChroma, roots: Array, notes: Sequence[Note]) -> Array:
    """Return each beat's index in ``KEYS``. ``roots`` (beats,) is the chord root, or -1."""
    is_solo, durations_s = not features.is_active.any(), features.durations_s
    scores = features.upper_register @ normalize_rows(_PROFILES).T
    scores += _TONIC_WEIGHT * (features.bass[:, _TONICS] + (roots[:, None] == _TONICS))
    minor_bias = _SOLO_MINOR_BIAS if is_solo else _ACCOMPANIED_MINOR_BIAS * features.is_active
    scores += np.outer(minor_bias, [key.minor for key in KEYS])
    ratios = (1 - _OUTLIER_NOTE_PROBABILITY) * 12 * _PROFILES + _OUTLIER_NOTE_PROBABILITY
    coverage = durations_s @ features.vocals.sum(1) / max(features.boundaries_s[-1], 1e-9)
    log_likelihood = features.vocals @ np.log(ratios).T
    scores += _KEY_VOCALS_WEIGHT * log_likelihood / (coverage + _VOCAL_COVERAGE_SMOOTHING)
    if notes and is_solo:
        scores += _SOLO_FINAL_TONIC_WEIGHT * (round(notes[-1].midi) % 12 == _TONICS)
    return sticky_viterbi(scores * durations_s[:, None], np.full(len(scores), _MODULATION_COST))


def _find_segments(path: Array) -> list[tuple[int, int]]:
    """Return the start and the stop of each run of one state in ``path``."""
    return list(pairwise(np.flatnonzero(np.diff(path, prepend=-1, append=-1)).tolist()))
