"""Synthetic songs, which need no download."""

from dataclasses import replace
from functools import partial

import torch

from sepmelody.datasets.track import Song, Track
from sepmelody.synth.oscillator import SAMPLE_RATE
from sepmelody.synth.song import generate_song
from sepmelody.types import Audio


def example(seconds: float = 20.0, *, seed: int = 0) -> Song:
    """Return a synthetic stereo song: its ``mixture``, stems, ``melody`` and ``notes``."""
    song = generate_song(seconds, seed)
    vocals, backing = (Audio(torch.from_numpy(stem), SAMPLE_RATE) for stem in song[:2])
    return replace(Song.mix(vocals, {"accompaniment": backing}, song.melody), notes=song.notes)


def generate_tracks(count: int = 4, seconds: float = 10.0, seed: int = 0) -> list[Track]:
    """Return ``count`` synthetic tracks, with consecutive seeds from ``seed``."""
    seeds = range(seed, seed + count)
    return [Track(f"song{value}", partial(example, seconds, seed=value)) for value in seeds]
