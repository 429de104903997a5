"""Excerpts of real recordings retrieve their own song."""

from pathlib import Path

import numpy as np
import pytest
import torch
from figures.real_clips import DATA_ROOT

import sepmelody
from sepmelody.io.stream import AudioStream, to_audio
from sepmelody.retrieval.contour import CONTOUR_RATE, REST, TRACK_RATE
from sepmelody.retrieval.melody_matcher import MelodyMatcher

MATCHER, CPU = MelodyMatcher(), torch.device("cpu")
INDEXED_S, EXCERPT_S, MIN_VOICED_S = 30, 10, 4


def open_excerpt(audio, start_s, stop_s):
    samples = audio.samples[:, start_s * audio.sample_rate : stop_s * audio.sample_rate]
    return AudioStream.from_audio(to_audio(samples, audio.sample_rate))


@pytest.mark.skipif(not DATA_ROOT, reason="SEPMELODY_DATA is not set")
def test_hundred_excerpts_with_vocals_rank_their_song_first():
    songs = [sepmelody.load(path) for path in sorted(Path(DATA_ROOT).glob("songs/*/audio.*"))]
    contours = [MATCHER.describe(open_excerpt(song, 0, INDEXED_S), CPU) for song in songs]
    library = MATCHER.library(contours)
    excerpts = []
    for index, contour in enumerate(contours):
        voiced_times = contour["frame"][contour["flags"] & REST == 0] / TRACK_RATE
        for start_s in range(INDEXED_S - EXCERPT_S + 1):
            in_excerpt = (voiced_times >= start_s) & (voiced_times < start_s + EXCERPT_S)
            if (voiced_s := np.count_nonzero(in_excerpt) / CONTOUR_RATE) >= MIN_VOICED_S:
                excerpts.append((voiced_s, index, start_s))
    assert len(excerpts) >= 100
    for _, index, start_s in sorted(excerpts)[:100]:  # those with the least singing
        query = open_excerpt(songs[index], start_s, start_s + EXCERPT_S)
        assert library.match(MATCHER.describe_query(query, CPU)).score.argmax() == index, start_s
