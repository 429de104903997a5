import math

import numpy as np
import pytest
from helpers import generate_tone, write_wav

import sepmelody
from sepmelody.datasets.public import load_gtzan
from sepmelody.errors import AnnotationError
from sepmelody.metrics.transcription import (
    compute_beat_f,
    compute_key_score,
    compute_tempo_accuracy,
)

LABELS = "name,tempo_bpm,key\nrock1,120.5,A# minor\n"


def write_and_load_song(root, beats="0.5\t4\n1.0\t1\n1.5\t2\n", labels=LABELS):
    write_wav(root / "rock" / "rock1.wav", generate_tone(1, 8_000, 1, 220), 8_000)
    (root / "rock" / "rock1.beats").write_text(beats)
    (root / "labels.csv").write_text(labels)
    (track,) = load_gtzan(root)
    return track.load()


@pytest.mark.parametrize(
    "labels", [LABELS, "GTZAN\r\nKey;Name;Tempo (BPM)\r\nA# minor;rock1;120,5"]
)
def test_song_has_beat_tempo_and_key_annotations(tmp_path, labels):
    song = write_and_load_song(tmp_path, labels=labels)
    assert (song.beats.tolist(), song.downbeats.tolist()) == ([0.5, 1, 1.5], [1])
    assert (song.tempo, song.key) == (120.5, "A# minor")


def test_missing_annotations_are_none(tmp_path):
    song = write_and_load_song(tmp_path, "0.5\n1.0\n", "name,tempo_bpm,key\nrock1,,\n")
    assert (len(song.beats), song.downbeats, song.tempo, song.key) == (2, None, None, None)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"beats": "1.0\t1\n0.5\t2\n"}, "rock1.beats, line 2: the beats must be in order"),
        ({"labels": LABELS.replace("120.5", "fast")}, "labels.csv: rock1 has the tempo 'fast'"),
        ({"labels": LABELS.replace("A#", "H")}, "labels.csv: rock1 has the key 'H minor'"),
    ],
)
def test_invalid_annotation_error_names_file_and_value(tmp_path, files, message):
    with pytest.raises(AnnotationError, match=message):
        write_and_load_song(tmp_path, **files)


def test_beat_tempo_and_key_metrics():
    beats = np.arange(0, 15, 0.5)
    assert compute_beat_f(beats, beats[10:] + 0.06) == 1  # the first 5 s are not scored
    assert compute_beat_f(beats, beats[::2]) == pytest.approx(2 / 3)
    assert compute_beat_f(beats, beats + 0.08) == compute_beat_f(beats, beats[:0]) == 0
    assert math.isnan(compute_beat_f(beats[:8], beats))
    assert [compute_tempo_accuracy(100, tempo) for tempo in (96.1, 104.1, 200)] == [1, 0, 0]
    keys = [(0, False), (7, False), (9, True), (0, True), (2, False)]
    assert [compute_key_score((0, False), key) for key in keys] == [1, 0.5, 0.3, 0.2, 0]


def test_sweep_scores_the_output_of_transcribe(tmp_path):
    audio = sepmelody.example().mixture
    write_wav(tmp_path / "a.wav", audio.samples.numpy(), audio.sample_rate)
    result = sepmelody.transcribe(tmp_path / "a.wav")
    positions = np.where(np.isin(result.beats, result.downbeats), 1, 2)
    np.savetxt(tmp_path / "a.beats", np.column_stack([result.beats, positions]))
    labels = f"name,tempo_bpm,key\na,{2 * result.score.tempo},{result.score.key}\n"
    (tmp_path / "labels.csv").write_text(labels)
    dataset = ("dataset=gtzan", f"dataset.root={tmp_path}")
    rows = sepmelody.benchmark(*dataset, "separator=notes", f"results={tmp_path / 'out'}")
    scores = rows.filter(like="score_").iloc[0]
    names = ["score_beat_f", "score_tempo_accuracy", "score_key_weighted"]
    assert scores[names].tolist() == [1, 0, 1]
    assert scores["score_downbeat_f"] > 0.6
