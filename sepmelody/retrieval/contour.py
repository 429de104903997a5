"""The melody matcher's descriptor: a pitch contour at 12.5 frames per second, with short rests."""

from collections.abc import Sequence

import numpy as np

from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.dsp.sequences import find_runs, get_sliding_windows
from sepmelody.types import Array, Melody, Note

TRACK_RATE = 50  # frames per second of the input pitch track
_POOL_SIZE = 4
CONTOUR_RATE = TRACK_RATE / _POOL_SIZE
MAX_QUERY_AUDIO_S = 60  # the rest of a longer query is not decoded
MAX_QUERY_S = 15  # of the contour
MAX_QUERY_FRAMES = int(MAX_QUERY_S * CONTOUR_RATE)
_MAX_REST_S = 1.0  # queries skip instrumental interludes
_MIN_VOICED_S = 0.06
_REGISTER_RADIUS_S = 1.5
_PITCH_TOLERANCE = 0.75  # semitones
_OCTAVE_ERROR_THRESHOLD = 8.5  # semitones from the local median pitch
_MIN_AGREEMENT = 0.6

# The dtype and the flag values are part of the index format.
CONTOUR_DTYPE = np.dtype([("cents", "<i2"), ("frame", "<u4"), ("flags", "u1")])
"""The MIDI pitch times 100, the time in frames at ``TRACK_RATE``, and the flags."""
REST = 1  # unvoiced; the frame repeats the last voiced pitch
ONSET = 2  # a note or a syllable starts
CHANGE = 4  # an onset or a pitch change
CHORUS = 8
PHRASE_UNIT = 16  # the upper four bits hold the strength of a phrase start
MAX_PHRASE_STRENGTH = 14
SONG_START = 15  # replaces the phrase strength at the first onset


def convert_melody_to_contour(melody: Melody) -> Array:
    times = np.arange(int(melody.times[-1] * TRACK_RATE) + 1) / TRACK_RATE
    f0_hz = melody.at(times)
    return convert_track_to_contour(hz_to_midi(np.maximum(f0_hz, 1)), f0_hz > 0)


def convert_track_to_contour(midi: Array, voiced: Array) -> Array:
    """Convert a pitch track at ``TRACK_RATE``, removing short voiced runs and octave errors."""
    voiced = voiced.copy()
    for start, stop in find_runs(voiced):
        voiced[start:stop] = stop - start >= _MIN_VOICED_S * TRACK_RATE
    if not voiced.any():
        return np.zeros(0, CONTOUR_DTYPE)
    pitch = midi[voiced]
    radius = int(_REGISTER_RADIUS_S * CONTOUR_RATE)
    register = np.median(get_sliding_windows(pitch[::_POOL_SIZE], radius, radius, "symmetric"), -1)
    offset = pitch - register.repeat(_POOL_SIZE)[: len(pitch)]
    folded = np.zeros(len(midi))
    folded[voiced] = pitch - 12 * np.round(offset / 12) * (abs(offset) > _OCTAVE_ERROR_THRESHOLD)
    return _build_contour(folded, voiced, np.diff(voiced, prepend=False) & voiced)


def convert_notes_to_contour(notes: Sequence[Note]) -> Array:
    """Convert ``notes``, which must not overlap."""
    if not notes:
        return np.zeros(0, CONTOUR_DTYPE)
    onsets, offsets, midi = np.array(notes).T
    starts = np.rint(onsets * TRACK_RATE)
    stops = np.maximum(np.rint(offsets * TRACK_RATE), starts + 1)
    frames = np.arange(stops.max())
    index = np.searchsorted(starts, frames, "right") - 1
    voiced = (index >= 0) & (frames < stops[index])
    return _build_contour(midi[index], voiced, frames == starts[index])


def is_same_recording(first: Array, second: Array) -> bool:
    """Return whether two contours agree in most frames, as they do across codecs and weights."""
    pooled_frames = (contour["frame"] // _POOL_SIZE for contour in (first, second))
    _, first_rows, second_rows = np.intersect1d(*pooled_frames, return_indices=True)
    errors = np.abs(first["cents"][first_rows] - second["cents"][second_rows])
    frame_count = max(len(np.unique(contour["frame"])) for contour in (first, second))
    return bool((errors < 100 * _PITCH_TOLERANCE).sum() > _MIN_AGREEMENT * frame_count)


def _build_contour(midi: Array, voiced: Array, is_onset: Array) -> Array:
    """Shorten the rests, and median-pool groups of ``_POOL_SIZE`` frames."""
    frames = np.arange(len(midi))
    last_voiced = np.maximum.accumulate(np.where(voiced, frames, -1))
    retained = frames[(last_voiced >= 0) & (frames - last_voiced <= _MAX_REST_S * TRACK_RATE)]
    retained = retained[retained <= last_voiced[-1]]
    groups = np.pad(retained, (0, -len(retained) % _POOL_SIZE), "edge").reshape(-1, _POOL_SIZE)
    contour = np.zeros(len(groups), CONTOUR_DTYPE)
    pitch = np.sort(midi[last_voiced[groups]], 1)[:, _POOL_SIZE // 2]
    contour["cents"] = np.rint(100 * pitch)
    contour["frame"] = groups[:, _POOL_SIZE // 2]
    strength = _compute_phrase_strength(midi, voiced, is_onset)[groups].max(1)
    rests, onsets = voiced[groups].mean(1) < 0.5, is_onset[groups].any(1)
    changes = onsets | (np.abs(np.diff(pitch, prepend=0)) > _PITCH_TOLERANCE)
    contour["flags"] = REST * rests + ONSET * onsets + CHANGE * changes + PHRASE_UNIT * strength
    return contour


def _compute_phrase_strength(midi: Array, voiced: Array, is_onset: Array) -> Array:
    """Return each frame's phrase-start strength, from the length of the preceding note or rest."""
    onsets = np.flatnonzero(is_onset)
    strength = np.zeros(len(midi), int)
    if len(intervals := np.diff(onsets)):
        note_cue = np.log2(intervals / np.median(intervals)) / 1.5
        rest_cue = np.diff(np.cumsum(~voiced)[onsets]) / (0.4 * TRACK_RATE)
        # In a recording, a long inter-onset interval may be a legato run of several notes.
        change_counts = np.add.reduceat(np.abs(np.diff(midi, append=midi[-1])) * voiced > 0, onsets)
        cue = np.maximum(note_cue * (change_counts[:-1] <= 1), rest_cue)
        strength[onsets[1:]] = np.rint(MAX_PHRASE_STRENGTH * np.clip(cue, 0, 1))
    strength[onsets[:1]] = SONG_START
    return strength
