"""Adjustment of a tracked beat grid to a requested tempo, metre or first downbeat."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sepmelody.errors import SettingsError
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.rhythm.grid import (
    EIGHTH_TICKS,
    BeatGrid,
    Metre,
    convert_to_beats,
    convert_to_seconds,
)
from sepmelody.transcription.rhythm.quantization import compute_notation_cost
from sepmelody.types import Array, Note

# Ratios are new beats per tracked beat.
_TEMPO_RATIOS = (1, 2, 1 / 2, 3 / 2, 2 / 3, 3, 1 / 3, 4 / 3, 3 / 4, 4, 1 / 4)
_SIMPLE_TO_COMPOUND_RATIOS = (1, 2 / 3, 1 / 3, 1 / 2)
_RATIO_TOLERANCE = 0.06  # relative
_BEAT_SNAP_EIGHTHS = 0.6  # a first downbeat within this distance of a beat snaps to that beat


def adjust_grid(
    grid: BeatGrid, notes: Sequence[Note], duration_s: float, settings: ScoreSettings
) -> BeatGrid:
    """Return ``grid`` with the tempo, metre and first downbeat of ``settings``, where set.

    A tempo in a simple ratio to ``grid.tempo`` follows the tracked beats. Any other is constant.
    """
    metre = Metre.from_string(settings.metre) if settings.metre else grid.metre
    tempo, downbeat_s, beats_per_bar = settings.tempo, settings.first_downbeat, metre.beats_per_bar
    if downbeat_s is not None and downbeat_s > duration_s:
        message = f"first_downbeat is {downbeat_s:g} s, but the song lasts {duration_s:.1f} s."
        raise SettingsError(message)

    def resample_grid(ratio: float) -> BeatGrid:
        if (ratio, metre, downbeat_s) == (1, grid.metre, None):
            return grid._replace(tempo=tempo or grid.tempo)
        anchors = _choose_anchors(grid, notes, beats_per_bar / ratio, downbeat_s)
        positions, bar_starts = _generate_beats(anchors, len(grid.beats), ratio, beats_per_bar)
        beats = convert_to_seconds(positions, grid.beats)
        swing = grid.swing if ratio == 1 else None
        return BeatGrid(beats, bar_starts, metre, tempo or grid.tempo * ratio, swing)

    if tempo is None:
        ratios = _SIMPLE_TO_COMPOUND_RATIOS if metre.is_compound != grid.metre.is_compound else (1,)
        grids = (resample_grid(1 / ratio if grid.metre.is_compound else ratio) for ratio in ratios)
        return min(grids, key=lambda new: compute_notation_cost(notes, new.beats, metre.beat_ticks))
    ratio = min(_TEMPO_RATIOS, key=lambda ratio: abs(tempo / grid.tempo / ratio - 1))
    if abs(tempo / grid.tempo / ratio - 1) <= _RATIO_TOLERANCE:
        return resample_grid(ratio)
    anchor_s = float(grid.downbeats[grid.downbeats >= 0][0]) if downbeat_s is None else downbeat_s
    beats, bar_starts = _generate_beats([anchor_s], duration_s, tempo / 60, beats_per_bar)
    return BeatGrid(beats, bar_starts, metre, tempo)


def _choose_anchors(
    grid: BeatGrid, notes: Sequence[Note], bar_length: float, downbeat_s: float | None
) -> list[float]:
    """Return positions that must be barlines. They and ``bar_length`` are in beats of ``grid``."""
    if downbeat_s is not None:  # snap to a beat, or to an eighth if the tracker was out of phase
        position = float(convert_to_beats(np.array(downbeat_s), grid.beats))
        eighths = grid.metre.beat_ticks // EIGHTH_TICKS
        is_on_beat = abs(position - round(position)) * eighths < _BEAT_SNAP_EIGHTHS
        return [round(position) if is_on_beat else round(position * eighths) / eighths]
    old_length, starts = grid.metre.beats_per_bar, grid.bar_starts
    if np.isclose(old_length % bar_length, 0):  # keep every barline, including irregular bars
        return [starts[0], *starts[1:][np.diff(starts) != old_length]]
    # Otherwise choose the phase at which the most long notes start on a barline.
    onsets = convert_to_beats(np.array([note.onset_s for note in notes]), grid.beats)
    lengths = np.diff(onsets, append=onsets[-1:] + bar_length).clip(max=bar_length)
    step = old_length if np.isclose(bar_length % old_length, 0) else 1
    phases = starts[0] + np.arange(0, bar_length, step)
    distances = np.abs((onsets - phases[:, None] + bar_length / 2) % bar_length - bar_length / 2)
    return [phases[((distances < 0.25) @ lengths**2).argmax()]]


def _generate_beats(
    anchors: Sequence[float], end: float, rate: float, beats_per_bar: int
) -> tuple[Array, Array]:
    """Return positions at ``rate`` beats per unit beyond [0, end], and the downbeat indices."""
    bar_length = beats_per_bar / rate
    first = anchors[0] - bar_length * (anchors[0] // bar_length + 2)
    last = anchors[-1] + bar_length * ((end - anchors[-1]) // bar_length + 2)
    runs = [
        np.linspace(start, stop, max(round((stop - start) * rate), 1), endpoint=False)
        for start, stop in pairwise([first, *anchors, last])
    ]
    beat_in_bar = np.concatenate([*(np.arange(len(run)) % beats_per_bar for run in runs), [0]])
    return np.concatenate([*runs, [last]]), np.flatnonzero(beat_in_bar == 0)
