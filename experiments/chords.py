"""Evaluate chord recognition: python experiments/chords.py [DATA BASELINE].

Rendered songs have reference chords, and require FluidSynth and Debian's two General MIDI
soundfonts. Real songs have none, and are compared with madmom_chords.py's output in BASELINE.
"""

import sys
from pathlib import Path

import mir_eval
import numpy as np
import pandas as pd
from rendered_chords import SAMPLE_RATE, generate_songs

import sepmelody

METRICS = ("root", "majmin", "sevenths", "seg")
SONGS_PER_SOUNDFONT, SEED = 18, 0  # the parameters were tuned on another seed


def score_chords(reference_intervals, reference_labels, chords):
    """Return mir_eval's duration-weighted score for each of ``METRICS``."""
    estimate = np.array([chord[:2] for chord in chords]), [chord.label for chord in chords]
    scores = mir_eval.chord.evaluate(reference_intervals, reference_labels, *estimate)
    return {metric: scores[metric] for metric in METRICS}


def evaluate_rendered_songs():
    for song in generate_songs(SONGS_PER_SOUNDFONT, SEED):
        result = sepmelody.transcribe(song.samples.T, SAMPLE_RATE)
        scores = score_chords(song.intervals, song.labels, result.chords)
        key_score = mir_eval.key.weighted_score(song.key, str(result.score.key))
        yield {"data": "rendered", **scores, "key": key_score}


def evaluate_real_songs(data_directory, baseline_directory):
    songs = [("gtzan", path.stem, path) for path in data_directory.glob("gtzan/*.ogg")]
    songs += [("songs", path.parent.name, path) for path in data_directory.glob("songs/*/audio.*")]
    for dataset, name, path in sorted(songs):
        baseline = mir_eval.io.load_labeled_intervals(str(baseline_directory / f"{name}.lab"))
        scores = score_chords(*baseline, sepmelody.transcribe(path).chords)
        # madmom's vocabulary has no seventh chords.
        yield {"data": f"{dataset}, against madmom", **scores, "sevenths": np.nan}


if __name__ == "__main__":
    rows = list(evaluate_rendered_songs())
    if sys.argv[1:]:
        rows += evaluate_real_songs(*map(Path, sys.argv[1:]))
    print(pd.DataFrame(rows).groupby("data").mean().to_markdown(floatfmt=".3f"))
