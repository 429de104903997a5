"""Ablation of EM and the refiners on whole songs: python experiments/whole_songs.py DATA.

mir1k-1K's clips are consecutive excerpts of songs, so they are concatenated.
"""

import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

import sepmelody
from sepmelody import Audio, SourceFilter
from sepmelody.datasets.directory import load_stem_directories
from sepmelody.datasets.public import load_mir1k
from sepmelody.metrics.separation import compute_sdr

MODELS = {
    "network and stereo filter": SourceFilter(mask_from="prior"),
    "with EM and mask fusion": SourceFilter(refine=False),
    "with the first refiner": SourceFilter(quality="fast"),
    "with the refiner cascade": SourceFilter(),
}
MIN_DURATION_S = 45


def concatenate_audio(clips: list[Audio]) -> Audio:
    return Audio(torch.cat([clip.samples for clip in clips], -1), clips[0].sample_rate)


def load_mir1k_songs(data_directory: Path):
    tracks = load_mir1k(data_directory / "mir1k")
    for _, song_tracks in groupby(tracks, lambda track: track.name.rpartition("_")[0]):
        clips = [track.load() for track in song_tracks]
        mixture = concatenate_audio([clip.mixture for clip in clips])
        yield mixture, concatenate_audio([clip.vocals for clip in clips])


def load_studio_songs(data_directory: Path):
    for track in load_stem_directories(data_directory / "studio"):
        song = track.load()
        yield song.mixture, song.vocals


if __name__ == "__main__":
    for dataset, load_songs in {"karaoke": load_mir1k_songs, "studio": load_studio_songs}.items():
        songs = [
            song for song in load_songs(Path(sys.argv[1])) if song[0].duration >= MIN_DURATION_S
        ]
        for name, model in MODELS.items():
            scores = [
                compute_sdr(vocals.numpy(), sepmelody.separate(mixture, model=model).vocals.numpy())
                for mixture, vocals in songs
            ]
            print(f"{dataset}, {len(songs)} songs, {name}: {np.mean(scores):.2f} dB")
