"""Datasets made of a user's recordings: one directory of stems per track, or instrumentals."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
lazy from scipy.optimize import nnls

from sepmelody.datasets.track import Song, Track, require_tracks
from sepmelody.dsp.blocks import SampleQueue
from sepmelody.dsp.resample import resample_blocks
from sepmelody.dsp.sequences import cross_correlate
from sepmelody.errors import DatasetError
from sepmelody.io.annotations import read_melody
from sepmelody.io.decode import load, open_audio
from sepmelody.io.files import has_media_suffix
from sepmelody.io.stream import AudioStream
from sepmelody.outputs.directories import (
    REFERENCES_MARKER_NAME,
    RUN_MANIFEST_NAME,
    list_output_names,
)
from sepmelody.outputs.manifest import BACKUP_DIRECTORY, MANIFEST_NAME
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import Array, Audio, PathName

log = logging.getLogger(__name__)
VOCAL_STEMS = ("vocals", "backing_vocals")
VOICE_STEMS = ("lead", "backing_vocals")  # the parts of the vocals
INSTRUMENT_STEMS = ("drums", "bass", "other", "guitar", "piano")
ACCOMPANIMENT_NAMES = ("accompaniment", "no_vocals", "instrumental")
_STANDARD_STEMS = {*VOCAL_STEMS, "accompaniment", *INSTRUMENT_STEMS}
_MIXTURE_NAME = re.compile(r"((linear|full|final)_?)?(mixture|mix|mixdown|master|song|original)")
_MAX_EXPLAINED_ENERGY = 0.95  # a lossy copy of other stems exceeds this fraction
_MAX_VOCAL_GAIN = 0.7  # a separator's leakage is far lower
_CHANCE_CORRELATION = 0.1  # unrelated stems stay below this
_MAX_SHIFT_S = 10
_COMPARED_SAMPLES = 1 << 23  # 190 s at 44.1 kHz; bounds the memory of the redundancy test


def load_stem_directories(root: PathName) -> list[Track]:
    """Return a track for each directory under ``root`` that has ``vocals.*`` and other stems."""
    root = expand_user_path(root)
    references, estimates = [], []
    for directory, files, outputs in _walk_directories(root):
        if "vocals" in (stems := find_stems(file for file in files if file not in outputs)):
            references.append((directory, files, stems))
        elif "vocals" in (stems := find_stems(outputs)):
            estimates.append((directory, files, stems))
    if references and estimates:
        message = "Skipping %d directories of estimates, such as %s."
        log.warning(message, len(estimates), estimates[0][0])
    tracks = []
    # sepmelody's own outputs serve as references only if `root` contains no other stems.
    for directory, files, stems in references or estimates:
        _require_accompaniment(stems)
        f0_path = next((file for file in files if file.name.lower() == "f0.csv"), None)
        name = root.resolve().name if directory == root else directory.relative_to(root).as_posix()
        paths = [*stems.values(), *filter(None, [f0_path])]
        tracks.append(Track(name, partial(_load_song, stems, f0_path), paths, stems, f0_path))
    layout = "a directory for each track, with vocals.* and accompaniment.* (or other stems)"
    return require_tracks(tracks, root, layout)


def load_instrumentals(root: PathName) -> list[Track]:
    """Return a track for each recording under ``root``, with silent reference vocals."""
    root = expand_user_path(root)
    tracks = []
    for _, files, outputs in _walk_directories(root):
        for file in files:
            if has_media_suffix(file) and file not in outputs:
                name = file.relative_to(root).with_suffix("").as_posix()
                load_song = partial(_load_instrumental, file)
                tracks.append(Track(name, load_song, [file], has_vocals=False))
    return require_tracks(tracks, root, "audio files without vocals")


def _walk_directories(root: Path) -> Iterator[tuple[Path, list[Path], set[Path]]]:
    """Yield each directory once, with its files and the subset that sepmelody wrote.

    Hidden directories and sweep results are skipped.
    """
    visited: set[str] = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        path, real_path = Path(directory), os.path.realpath(directory)
        is_run_directory = RUN_MANIFEST_NAME in names and any(path.glob("*/*.stems"))
        if real_path in visited or is_run_directory or REFERENCES_MARKER_NAME in names:
            subdirectories.clear()
            continue
        visited.add(real_path)
        outputs = list_output_names(path)
        # The backup directory may contain edited estimates.
        excluded = outputs | {BACKUP_DIRECTORY} if MANIFEST_NAME in names else outputs
        subdirectories[:] = sorted(name for name in {*subdirectories} - excluded if name[0] != ".")
        yield path, [path / name for name in sorted(names)], {path / name for name in outputs}


def _load_song(stem_paths: Mapping[str, Path], f0_path: Path | None) -> Song:
    stems = {name: load(path) for name, path in select_reference_stems(stem_paths).items()}
    lead, backing_vocals = stems.pop("vocals"), stems.pop("backing_vocals", None)
    melody = read_melody(f0_path) if f0_path else None
    backing = {"accompaniment": stems.pop("accompaniment")} if "accompaniment" in stems else stems
    instruments = {} if backing is stems else stems
    if backing_vocals is None:
        return replace(Song.mix(lead, backing, melody), instruments=instruments)
    vocals = Song.mix(lead, {"backing_vocals": backing_vocals}).mixture
    return replace(Song.mix(vocals, backing, melody), lead=lead, instruments=instruments)


def _load_instrumental(path: Path) -> Song:
    audio = load(path)
    silence = Audio(torch.zeros_like(audio.samples), audio.sample_rate)
    return Song(audio, silence, audio, {"accompaniment": audio}, segments=[])


def normalize_stem_name(name: str) -> str:
    return re.sub(r"[ -]+", "_", name.strip().lower())


def is_standard_stem(name: str) -> bool:
    return normalize_stem_name(name) in {*_STANDARD_STEMS, *VOICE_STEMS, *ACCOMPANIMENT_NAMES}


def find_stems(
    files: Iterable[Path], get_name: Callable[[Path], str] = lambda file: file.stem
) -> dict[str, Path]:
    """Map stem names to the files of one directory, using only the file names.

    Beside ``backing_vocals``, ``vocals`` is the lead. Beside ``accompaniment``, the other stems
    are parts of it, and only those with standard names are kept.
    """
    stems: dict[str, Path] = {}
    duplicate_names = []
    for file in filter(has_media_suffix, files):
        name = normalize_stem_name(get_name(file))
        if not _MIXTURE_NAME.fullmatch(name) and stems.setdefault(name, file) != file:
            duplicate_names.append(name)
    # Beside both of its parts, as after --split-vocals, the vocal stem is their sum.
    if "lead" in stems and ("vocals" not in stems or "backing_vocals" in stems):
        stems["vocals"] = stems.pop("lead")
    if "vocals" not in stems:
        return stems
    if backing_name := next((name for name in ACCOMPANIMENT_NAMES if name in stems), None):
        names = (*VOCAL_STEMS, backing_name, *INSTRUMENT_STEMS)
        stems = {name: stems[name] for name in names if name in stems}
    for name in duplicate_names:
        if path := stems.get("vocals" if name == "lead" else name):
            raise DatasetError(f"{path.parent} has the stem {name} in two files. Remove one.")
    return {"accompaniment" if name == backing_name else name: file for name, file in stems.items()}


def select_reference_stems(stems: Mapping[str, Path]) -> dict[str, Path]:
    """Return ``stems`` without copies of the mixture. Raise if there is no accompaniment."""
    return _require_accompaniment(drop_redundant_stems(stems))


def _require_accompaniment(stems: dict[str, Path]) -> dict[str, Path]:
    if stems.keys() <= set(VOCAL_STEMS):
        directory = stems["vocals"].parent
        raise DatasetError(f"{directory} has vocals, but no accompaniment.* or other stem.")
    return stems


def drop_redundant_stems(stems: Mapping[str, Path]) -> dict[str, Path]:
    """Drop each stem with a nonstandard name that contains the vocals or is a mix of the others.

    Such a copy may be shifted in time, as by a codec's delay or by leading silence.
    """
    if stems.keys() <= _STANDARD_STEMS:
        return dict(stems)
    signals, sample_rate = _read_downmixes(stems)
    while candidates := [name for name in signals if name not in _STANDARD_STEMS]:
        gram = np.array([[a @ b for b in signals.values()] for a in signals.values()], float)
        scores = {name: _score_redundancy(name, signals, gram, sample_rate) for name in candidates}
        name = max(scores, key=scores.__getitem__)
        if not scores[name]:
            break
        log.warning("%s duplicates other stems, so it is not used.", stems[name])
        del signals[name]
    return {name: stems[name] for name in signals}


def _read_downmixes(stems: Mapping[str, Path]) -> tuple[dict[str, Array], int]:
    """Return the start of each stem in mono, padded to one length, and the common sample rate."""
    with ExitStack() as stack:
        streams = [stack.enter_context(open_audio(path)) for path in stems.values()]
        sample_rate = min(stream.sample_rate for stream in streams)
        parts = [
            [block.mean(0) for block in blocks]
            for blocks in islice(zip_blocks(streams, sample_rate, _COMPARED_SAMPLES // 64), 64)
        ]
    signals = [np.concatenate(blocks) for blocks in zip(*parts, strict=True)]
    length = max(map(len, signals))
    padded = (np.pad(signal, (0, length - len(signal))) for signal in signals)
    return dict(zip(stems, padded, strict=True)), sample_rate


def _score_redundancy(name: str, signals: dict[str, Array], gram: Array, sample_rate: int) -> float:
    """Return 0 for an independent stem, or else the fraction of its energy that the others fit."""
    index, vocals = (list(signals).index(key) for key in (name, "vocals"))
    if not gram[index, index]:
        return 0.0
    others = [i for i in range(len(gram)) if i != index]
    rows = list(signals.values())
    reference = sum((rows[i] / float(gram[i, i] ** 0.5 + 1e-20) for i in others), 0 * rows[index])
    aligned = _align_signal(rows[index], reference, _MAX_SHIFT_S * sample_rate)
    chance_level = _CHANCE_CORRELATION * np.sqrt(gram[index, index] * gram[vocals, vocals])
    for products in (gram[index], np.array([aligned @ row for row in rows], float)):
        explained = _fit_energy(gram[np.ix_(others, others)], products[others]) / gram[index, index]
        has_vocals = products[vocals] > max(_MAX_VOCAL_GAIN * gram[vocals, vocals], chance_level)
        if has_vocals or explained > _MAX_EXPLAINED_ENERGY:
            return float(explained)
    return 0.0


def _align_signal(signal: Array, reference: Array, max_lag: int) -> Array:
    """Shift ``signal`` by the lag that maximizes its cross-correlation with ``reference``."""
    max_lag = min(max_lag, len(signal) - 1)
    start = cross_correlate(signal, reference, max_lag).argmax()
    return np.pad(signal, max_lag)[start : start + len(signal)]


def _fit_energy(gram: Array, products: Array) -> float:
    """Return the energy of the nonnegative least-squares fit X g to y, from X^T X and X^T y."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T  # factor.T @ factor == gram
    gains = nnls(factor, np.linalg.pinv(factor.T, 1e-4) @ products)[0]
    return float(2 * gains @ products - gains @ gram @ gains)


def zip_blocks(
    streams: Sequence[AudioStream], sample_rate: int, block_length: int
) -> Iterator[list[Array]]:
    """Yield time-aligned blocks of all streams at ``sample_rate``, until the longest one ends."""
    queues = []
    for stream in streams:
        resampled = resample_blocks(stream, stream.channel_count, stream.sample_rate, sample_rate)
        queues.append(SampleQueue(resampled, stream.channel_count))
    while True:
        blocks = [queue.read(block_length).numpy() for queue in queues]
        if not any(block.size for block in blocks):
            return
        yield blocks
