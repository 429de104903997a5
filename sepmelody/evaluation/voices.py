"""Scoring the pitch tracks of several voices."""

import warnings
from collections.abc import Sequence

import numpy as np
lazy from mir_eval import multipitch

from sepmelody.datasets.track import Song, get_reference_melody
from sepmelody.evaluation.sources import compute_backing_vocals
from sepmelody.separation.voices import Voice
from sepmelody.types import Melody


def score_multipitch(references: Sequence[Melody], estimates: Sequence[Melody]) -> dict[str, float]:
    """Return mir_eval's frame-level metrics, which ignore the assignment of pitches to voices."""
    times = estimates[0].times
    reference_hz, estimate_hz = (
        [row[row > 0] for row in np.column_stack([melody.at(times) for melody in melodies])]
        for melodies in (references, estimates)
    )
    if not any(map(len, reference_hz)):
        return {}
    with warnings.catch_warnings(action="ignore"):  # an estimate without voiced frames scores 0
        scores = multipitch.evaluate(times, reference_hz, times, estimate_hz)
    return {
        f"multipitch_{n.lower()}": float(scores[n]) for n in ("Precision", "Recall", "Accuracy")
    }


def get_reference_parts(song: Song) -> list[Melody]:
    """Return each voice's reference pitch track. A song without a ``lead`` stem has one singer."""
    references = [song, Song(song.mixture, compute_backing_vocals(song))]
    return [melody for melody in map(get_reference_melody, references) if melody]


def score_voices(song: Song, voices: Sequence[Voice]) -> dict[str, float]:
    parts = get_reference_parts(song)
    return score_multipitch(parts, [voice.melody for voice in voices]) if parts else {}
