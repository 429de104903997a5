"""``python -m benchmarks.jobs JOB ROOT OUTPUT DEVICE``: print the run time of a job or a peer.

``prepare_<JOB>`` loads the input, warms up, and returns the function to time. Imports are lazy, so
that each process loads only the libraries that its job uses.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

lazy import librosa
lazy import mir_eval.separation
lazy import numpy as np
lazy import soundfile
lazy import torch
lazy from sklearn.decomposition import NMF

lazy import sepmelody
lazy from sepmelody import models
lazy from sepmelody.datasets.directory import load_stem_directories
lazy from sepmelody.evaluation.scoring import score_estimate
lazy from sepmelody.metrics.bss_eval import bss_eval_sources
lazy from sepmelody.pipeline import Pipeline
lazy from sepmelody.separation.demucs import HTDemucs
lazy from sepmelody.separation.interface import Estimate
lazy from sepmelody.types import Array, Audio

type Workload = Callable[[], object]
_NMF_SHAPE, _NMF_RANK, _NMF_ITERATIONS = (1025, 8000), 40, 50


def prepare_separate(root: Path, output: Path, device: str) -> Workload:
    sepmelody.separate(sepmelody.example(1).mixture, device=device)
    return partial(sepmelody.separate_many, _list_songs(root), device=device)


def prepare_melody(root: Path, output: Path, device: str) -> Workload:
    return _prepare_per_song(partial(sepmelody.extract_melody, device=device), root)


def prepare_transcribe(root: Path, output: Path, device: str) -> Workload:
    """Time transcription and engraving."""
    return _prepare_per_song(lambda song: sepmelody.transcribe(song, device=device).svg, root)


def prepare_index(root: Path, output: Path, device: str) -> Workload:
    index = sepmelody.SongIndex(output, device=device)
    index.prepare()
    return partial(index.add, root / "songs")


def prepare_search(root: Path, output: Path, device: str) -> Workload:
    workload = partial(sepmelody.SongIndex(root / "index", device=device).search, root / "hum.wav")
    workload()
    return workload


def prepare_score(root: Path, output: Path, device: str) -> Workload:
    """Time SDR, SIR and SAR."""
    return _prepare_scoring(bss_eval_sources, root)


def prepare_score_all(root: Path, output: Path, device: str) -> Workload:
    """Time every metric of ``evaluate``, on audio that is already in memory."""
    songs = [track.load() for track in load_stem_directories(root / "stems")]
    score_estimate(songs[0], Estimate(songs[0].vocals))
    return lambda: [score_estimate(s, Estimate(s.vocals, s.accompaniment)) for s in songs]


def prepare_mir_eval(root: Path, output: Path, device: str) -> Workload:
    metric = partial(mir_eval.separation.bss_eval_sources, compute_permutation=False)
    return _prepare_scoring(metric, root)


def prepare_nmf(root: Path, output: Path, device: str) -> Workload:
    """Time Itakura-Saito NMF."""
    power = torch.from_numpy(_generate_power()).to(device)
    models.nmf(power, _NMF_RANK, iterations=1)
    return lambda: models.nmf(power, _NMF_RANK, iterations=_NMF_ITERATIONS).dictionary.cpu()


def prepare_scikit_learn(root: Path, output: Path, device: str) -> Workload:
    model = NMF(_NMF_RANK, init="random", solver="mu", beta_loss=0, tol=0, max_iter=_NMF_ITERATIONS)
    return partial(model.fit_transform, _generate_power())


def prepare_htdemucs(root: Path, output: Path, device: str) -> Workload:
    """Time HT Demucs with random weights, which take as long as trained ones."""
    pipeline = Pipeline.of(HTDemucs(model=None), device)

    def separate_song(song: Path | Audio) -> object:
        return pipeline.compute_estimate(sepmelody.load(song) if isinstance(song, Path) else song)

    return _prepare_per_song(separate_song, root)


def prepare_nn_filter(root: Path, output: Path, device: str) -> Workload:
    """Time the vocal separation example of librosa's gallery, in mono at 22 kHz."""

    def separate_song(path: Path) -> None:
        mixture, sample_rate = librosa.load(path)
        spectra = librosa.stft(mixture)
        magnitude, width = np.abs(spectra), int(librosa.time_to_frames(2, sr=sample_rate))
        filtered = librosa.decompose.nn_filter(
            magnitude, aggregate=np.median, metric="cosine", width=width
        )
        background = np.minimum(magnitude, filtered)
        stems = ("vocals", magnitude - background, 10), ("accompaniment", background, 2)
        for name, estimate, margin in stems:
            mask = librosa.util.softmask(estimate, margin * (magnitude - estimate), power=2)
            samples = librosa.istft(spectra * mask)
            soundfile.write(output.with_name(f"{name}.wav"), samples, int(sample_rate))

    return lambda: list(map(separate_song, _list_songs(root)))


def _list_songs(root: Path) -> list[Path]:
    return sorted((root / "songs").glob("*.wav"))


def _prepare_per_song(function: Callable[[Any], object], root: Path) -> Workload:
    function(sepmelody.example(1).mixture)
    return lambda: list(map(function, _list_songs(root)))


def _prepare_scoring(metric: Callable[[Array, Array], object], root: Path) -> Workload:
    pairs = []
    for directory in sorted((root / "stems").iterdir()):
        stems = [soundfile.read(path, dtype="float32")[0] for path in sorted(directory.iterdir())]
        references = np.array([stem.mean(1) for stem in stems], float)
        pairs.append((references, np.tanh(references + 0.2 * references[::-1])))
    metric(*(signals[:, :50_000] for signals in pairs[0]))
    return lambda: [metric(*pair) for pair in pairs]


def _generate_power() -> Array:
    return np.random.default_rng(0).exponential(size=_NMF_SHAPE).astype(np.float32) + 1e-6


if __name__ == "__main__":
    workload = globals()[f"prepare_{sys.argv[1]}"](*map(Path, sys.argv[2:4]), sys.argv[4])
    start = time.perf_counter()
    workload()
    print(time.perf_counter() - start)
