"""The training data: its split, and its decoding, labeling and augmentation into a disk cache."""

import filecmp
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from tqdm import tqdm

from sepmelody.datasets.track import Track
from sepmelody.dsp.resample import resample_array
from sepmelody.errors import DatasetError
from sepmelody.io.decode import load
from sepmelody.io.files import has_media_suffix, load_tensors, save_tensors
from sepmelody.melody.monophonic import downmix_to_mono, label_monophonic_pitch
from sepmelody.runtime.hashing import hash_files, hash_json
from sepmelody.runtime.parallel import map_in_parallel
from sepmelody.runtime.paths import expand_user_path
from sepmelody.settings import TrainSettings
from sepmelody.synth import oscillator
from sepmelody.synth.oscillator import CONTROL_HOP, CONTROL_RATE
from sepmelody.training.augmentation.codecs import transcode_random_chunks
from sepmelody.training.augmentation.renderer import DynamicMixingDataset
from sepmelody.training.augmentation.synthetic_sources import SourceSynthesizer
from sepmelody.training.recordings import (
    MAX_MIDI,
    Recording,
    SourceSampler,
    SourceType,
    build_sample_buffer,
    interpolate_f0,
)
from sepmelody.types import Array, Melody, PathName

log = logging.getLogger(__name__)
_CACHE_VERSION = 2  # part of each file name, so that a new version invalidates the cache
_ARRAY_FIELDS = ("samples", "power", "f0_hz")
_METADATA_FIELDS = ("bandwidth_hz", "group", "song", "stem")
_VOCAL_FRAMES_PER_SYNTHETIC_JOB, _MAX_SYNTHETIC_JOBS = 8_000, 160
_LONG_FRAME_COUNT = 320  # mixtures of this length train the LSTMs without longer batches


class PreprocessingJob(NamedTuple):
    """The producer of one cache file. ``key`` changes whenever its recordings would."""

    key: str
    generate_recordings: Callable[[Generator], Iterator[Recording]]


@dataclass(frozen=True)
class TrainingData:
    """Tracks with paired stems, and unpaired files with their source types."""

    train_tracks: Sequence[Track]
    validation_tracks: Sequence[Track]
    files: Mapping[Path, SourceType]

    @classmethod
    def from_paths(
        cls, tracks: Sequence[Track], paths: Mapping[SourceType, Sequence[PathName]]
    ) -> Self:
        """List the audio files under ``paths``. No track is held out yet."""
        if len(tracks) < 2:
            raise DatasetError(f"A validation split needs at least 2 tracks, got {len(tracks)}.")
        files: dict[Path, SourceType] = {}
        for source_type, roots in paths.items():
            for file in chain.from_iterable(map(_find_audio_files, roots)):
                if (previous := files.setdefault(file.resolve(), source_type)) is not source_type:
                    raise DatasetError(f"{file} is given both as {previous} and as {source_type}.")
        return cls(tracks, [], files)

    def hold_out_tracks(self, names: Sequence[str]) -> Self:
        """Move the tracks ``names`` to validation, and drop the files of their singers or songs."""
        train = [track for track in self.train_tracks if track.name not in names]
        validation = [track for track in self.train_tracks if track.name in names]
        train_singers = {track.singer for track in train}
        keys: list[str | None] = [track.title for track in validation]
        keys += [track.singer for track in validation if track.singer not in train_singers]
        stem_paths = [path for track in validation for path in track.files]
        stem_sizes = {path.stat().st_size for path in stem_paths}

        def is_validation_data(path: Path) -> bool:
            if _contains_key(_join_names([path.stem, path.parent.name]), keys):
                return True
            candidates = stem_paths if path.stat().st_size in stem_sizes else []
            return any(filecmp.cmp(path, stem_path, shallow=False) for stem_path in candidates)

        files = {path: type_ for path, type_ in self.files.items() if not is_validation_data(path)}
        if dropped_count := len(self.files) - len(files):
            log.info("Skipping %d files of the validation singers or songs.", dropped_count)
        return replace(self, train_tracks=train, validation_tracks=validation, files=files)

    def hash_tracks(self) -> str:
        """Hash the tracks only, so that unpaired files may be added to a resumed run."""
        tracks = [*self.train_tracks, *self.validation_tracks]
        return hash_json([_create_track_job(track).key for track in tracks])

    @property
    def provenance(self) -> dict[str, list[str]]:
        """The names of the training inputs, for the metadata of the weights."""
        return {
            "tracks": [track.title for track in self.train_tracks],
            "singers": [track.singer for track in self.train_tracks if track.singer],
            "files": [file.stem for file in self.files],
        }

    def load_datasets(
        self, cache_directory: Path, settings: TrainSettings, rank: int, device: torch.device
    ) -> tuple[DynamicMixingDataset, DynamicMixingDataset]:
        """Load all recordings onto ``device``. Return the training and validation datasets."""
        jobs = [*map(_create_track_job, self.train_tracks)]
        jobs += [_create_file_job(path, source_type) for path, source_type in self.files.items()]
        paths = _run_jobs(jobs, cache_directory)
        paths += _run_jobs(_create_synthetic_jobs(jobs, paths), cache_directory)
        held_out = _run_jobs([*map(_create_track_job, self.validation_tracks)], cache_directory)
        shapes = [[r.samples.shape for r in _load_recordings(split)] for split in (paths, held_out)]
        recordings, train_count = _load_recordings(paths + held_out), len(shapes[0])
        buffer, entries = build_sample_buffer(recordings, shapes[0] + shapes[1], device)
        train, validation = map(SourceSampler, (entries[:train_count], entries[train_count:]))
        seed, sizes = settings.seed, (settings.batch, settings.frames)
        has_long_batches = settings.frames < _LONG_FRAME_COUNT
        return (
            DynamicMixingDataset(train, buffer, (seed, 0, rank), *sizes, has_long_batches),
            DynamicMixingDataset(validation, buffer, (seed, 1, 0), *sizes),
        )


def select_validation_tracks(
    tracks: Sequence[Track], settings: TrainSettings, initial_record: Mapping[str, Any]
) -> list[str]:
    """Return the names of all tracks of some random singers, about ``settings.held_out`` of all.

    A track with no known singer is grouped by its title. Singers that ``initial_record``, of the
    initial weights, does not mention are preferred.
    """
    if not (has_singers := len({track.singer or track.title for track in tracks}) > 1):
        log.warning("All tracks have one singer, so validation measures only that singer.")
    groups = defaultdict[str, list[Track]](list)
    for track in tracks:
        groups[(track.singer or track.title) if has_singers else track.name].append(track)
    keys = list(groups)
    order = np.random.default_rng(settings.seed).permutation(len(keys))
    candidates = [groups[keys[index]] for index in order]
    seen = _join_names(chain(*(initial_record.get(k, ()) for k in ("tracks", "singers", "files"))))
    seen_names = {t.name for t in tracks if _contains_key(seen, [t.singer, t.title])}
    if unseen := [group for group in candidates if seen_names.isdisjoint(t.name for t in group)]:
        candidates = unseen
    else:
        log.warning("The initial weights were trained on every singer, so validation is biased.")
    max_count = min(round(settings.held_out * len(tracks)), len(tracks) - 1)
    selected: list[Track] = []
    for group in candidates:
        if len(selected) + len(group) <= max_count:
            selected += group
    return sorted(track.name for track in selected or min(candidates, key=len))


def _join_names(names: Iterable[str]) -> str:
    """Return ``names`` in lowercase, with "/" around each part between " - " or "_"."""
    return f"/{'/'.join(names)}/".casefold().replace(" - ", "/").replace("_", "/")


def _contains_key(joined_names: str, keys: Iterable[str | None]) -> bool:
    return any(_join_names([key]) in joined_names for key in keys if key)


def _find_audio_files(root: PathName) -> list[Path]:
    root = expand_user_path(root)
    files = [root] if root.is_file() else sorted(filter(has_media_suffix, root.rglob("*")))
    if not files:
        raise DatasetError(f"{root} is neither an audio file nor a directory that contains one.")
    return files


def _label_pitch(vocals: Array, sample_rate: int, melody: Melody | None = None) -> Array:
    """Return each frame's pitch from ``melody``, or else by tracking the clean ``vocals``."""
    frames = np.arange(vocals.shape[-1] * CONTROL_RATE // sample_rate + 1)
    if melody is not None:
        return melody.at(frames / CONTROL_RATE)
    mono = resample_array(downmix_to_mono(vocals), sample_rate, oscillator.SAMPLE_RATE)
    f0_hz = label_monophonic_pitch(mono, oscillator.SAMPLE_RATE, 2 * CONTROL_HOP, MAX_MIDI)
    return interpolate_f0(f0_hz, frames / 2)


def _create_track_job(track: Track) -> PreprocessingJob:
    def generate_recordings(_: Generator) -> Iterator[Recording]:
        song, names = track.load(), {"group": track.singer or track.name, "song": track.name}
        if song.vocals is None:
            raise DatasetError(f"{track.name} has no vocal stem, which training requires.")
        lead = song.lead or song.vocals
        vocals, rate = song.vocals.numpy(), song.vocals.sample_rate
        f0_hz = _label_pitch(lead.numpy(), lead.sample_rate, song.melody)
        yield Recording.from_samples(SourceType.VOCALS, vocals, rate, f0_hz, **names)
        for name, stem in song.backing.items():
            samples, rate = stem.numpy(), stem.sample_rate
            yield Recording.from_samples(SourceType.STEM, samples, rate, None, stem=name, **names)

    return PreprocessingJob(hash_json([track.name, hash_files(track.files)]), generate_recordings)


def _create_file_job(path: Path, source_type: SourceType) -> PreprocessingJob:
    def generate_recordings(_: Generator) -> Iterator[Recording]:
        audio, artist = load(path), path.stem.lower().partition(" - ")[0]
        samples, rate = audio.numpy(), audio.sample_rate
        if source_type is SourceType.INSTRUMENT:
            samples = downmix_to_mono(samples)[None]
        f0_hz = _label_pitch(samples, rate) if source_type is SourceType.VOCALS else None
        yield Recording.from_samples(source_type, samples, rate, f0_hz, group=artist)

    return PreprocessingJob(hash_json([source_type, hash_files([path])]), generate_recordings)


def _create_synthetic_jobs(
    real_jobs: Sequence[PreprocessingJob], real_paths: Sequence[Path]
) -> list[PreprocessingJob]:
    """Return jobs that synthesize about as much audio as there are real vocals."""
    vocals = [r for r in _load_recordings(real_paths) if r.source_type is SourceType.VOCALS]
    generate_recordings = SourceSynthesizer(vocals).generate_recordings
    job_count = sum(len(r.power) for r in vocals) // _VOCAL_FRAMES_PER_SYNTHETIC_JOB + 1
    data_key = hash_json([job.key for job in real_jobs])
    keys = [hash_json([data_key, "made", i]) for i in range(min(job_count, _MAX_SYNTHETIC_JOBS))]
    return [PreprocessingJob(key, generate_recordings) for key in keys]


def _run_jobs(jobs: Sequence[PreprocessingJob], cache_directory: Path) -> list[Path]:
    """Write the cache files of ``jobs`` that do not exist yet, and return all their paths."""
    with tqdm(total=len(jobs), desc="Preprocessing", disable=None, leave=False) as progress:

        def run_job(index: int) -> Path:
            key, generate_recordings = jobs[index]
            if not (path := cache_directory / f"{key}-v{_CACHE_VERSION}.safetensors").exists():
                rng = np.random.default_rng(int(key, 16))
                recordings = [
                    replace(recording, samples=transcode_random_chunks(recording.samples, rng))
                    for recording in generate_recordings(rng)
                ]
                _save_recordings(path, recordings)
            progress.update()
            return path

        return map_in_parallel(run_job, range(len(jobs)), torch.device("cpu"))


def _save_recordings(path: Path, recordings: Sequence[Recording]) -> None:
    tensors, metadata = dict[str, torch.Tensor](), []
    for index, fields in enumerate(map(vars, recordings)):
        tensors |= {f"{index}.{name}": torch.from_numpy(fields[name]) for name in _ARRAY_FIELDS}
        metadata.append({"role": fields["source_type"]} | {k: fields[k] for k in _METADATA_FIELDS})
    save_tensors(path, "recordings", _CACHE_VERSION, tensors, {"recordings": metadata})


def _load_recordings(paths: Sequence[Path]) -> Iterator[Recording]:
    """Yield memory-mapped recordings. A file is unmapped once none of them references it."""
    for path in paths:
        tensors, metadata = load_tensors(path, "recordings", _CACHE_VERSION)
        for index, fields in enumerate(metadata["recordings"]):
            arrays = {name: tensors[f"{index}.{name}"].numpy() for name in _ARRAY_FIELDS}
            yield Recording(SourceType(fields.pop("role")), **arrays | fields)
