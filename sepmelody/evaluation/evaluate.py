"""Scoring the files that any tool wrote."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from sepmelody.datasets.directory import find_stems
from sepmelody.datasets.track import Track
from sepmelody.errors import DatasetError, SepmelodyError, SettingsError
from sepmelody.evaluation.dataset import Dataset, open_dataset
from sepmelody.evaluation.results import build_row, load_results
from sepmelody.evaluation.scoring import Scores, prefix_names, save_references, score_files
from sepmelody.evaluation.store import Record, RunDirectory, read_optional_record
from sepmelody.evaluation.training_overlap import find_seen_outputs
from sepmelody.evaluation.versioning import compute_code_version
from sepmelody.io.annotations import check_annotations, read_melody, read_segments
from sepmelody.io.files import has_media_suffix
from sepmelody.metrics.melody import score_melody
from sepmelody.migrations.output_directory import find_v1_markers, has_stems_of_other_audio
from sepmelody.outputs.manifest import Manifest, hash_source_file
from sepmelody.runtime.parallel import map_in_parallel
from sepmelody.runtime.paths import expand_user_path
from sepmelody.separation.precomputed import (
    PrecomputedStems,
    find_sibling_stems,
    select_best_formats,
)
from sepmelody.types import PathName

_MELODY_NAMES = ("melody.csv", "f0.csv")
_MELODY_SUFFIXES = (".csv", ".txt", ".tsv", ".f0.csv")


def evaluate(
    reference: PathName | Sequence[Track],
    estimate: PathName,
    *,
    results: PathName | None = None,
    name: str | None = None,
    keep_stems: bool = False,
    dataset: str = "folder",
    **options: Any,
) -> pd.DataFrame:
    """Score stems or melodies, and return rows like those of :func:`load_results`.

    Pass two pitch files; or a dataset's root (or its tracks) and a directory that has, for each
    track, ``NAME/melody.csv``, ``NAME.csv``, or stems in a layout of :class:`PrecomputedStems`.
    ``dataset`` and its ``options`` are as in a sweep.

    With ``results``, the scores are also saved in that results directory, as a
    setting called ``name`` (default: the name of ``estimate``). ``keep_stems`` also saves the
    reference stems there, for the report's players.
    """
    estimate = expand_user_path(estimate)
    estimate_root = estimate.resolve()
    labels = {"dataset": "reference", "setting": name or estimate_root.name}
    if not isinstance(reference, str | PathLike):
        references = Dataset("reference", {}, list(reference))
    elif not expand_user_path(reference).is_file():
        references = _exclude_estimates(open_dataset(dataset, reference, **options), estimate_root)
    elif results is None:
        return pd.DataFrame([labels | _score_pitch_files(expand_user_path(reference), estimate)])
    else:
        raise SettingsError("results= stores the scores of a dataset. Give two directories.")
    track_results = _score_dataset(references, estimate)
    seen = find_seen_outputs(references.tracks, [r.get("weights", ()) for r in track_results])
    if results is None:
        rows = pd.DataFrame([labels | build_row(result) for result in track_results])
        rows["heard_in_training"] = rows["track"].isin(seen)
    else:
        root = expand_user_path(results).absolute()
        version = compute_code_version({})
        run = RunDirectory(root, "separator", labels["setting"], {}, references, version)
        if name is None:
            _check_name_is_free(run, estimate_root)
        # Written after all scoring, so that an interrupted run does not mix old and new scores.
        run.write_manifest(references.tracks, seen_in_training=seen)
        for track, result in zip(references.tracks, track_results, strict=True):
            run.write_result(track, result | {"estimates": str(estimate_root)})
        for track in references.tracks if keep_stems else ():
            save_references(run.prepare_references_directory(track), track.load())
        rows = load_results(results, setting_id=run.id)
    directories = {t.name: str(t.stems["vocals"].parent) for t in references.tracks if t.stems}
    saved = rows.get("reference", [None] * len(rows))
    return rows.assign(reference=list(map(directories.get, rows["track"], saved, strict=True)))


def _exclude_estimates(dataset: Dataset, root: Path) -> Dataset:
    """Drop the tracks that lie under the estimates' ``root``, unless there are no others."""
    tracks = [t for t in dataset.tracks if not any(root in f.resolve().parents for f in t.files)]
    return replace(dataset, tracks=tracks or dataset.tracks)


def _score_pitch_files(reference_path: Path, estimate_path: Path) -> Record:
    reference, estimate = read_melody(reference_path), read_melody(estimate_path)
    duration_s = float(reference.times[-1])
    check_annotations(str(reference_path), duration_s, None, estimate)
    scores = Scores(prefix_names("melody", score_melody(reference, estimate)), [], duration_s)
    return build_row({"track": reference_path.stem, **scores.result})


def _score_dataset(dataset: Dataset, root: Path) -> list[Record]:
    if dataset.songs:
        raise SettingsError(f"The dataset {dataset.name} holds queries, which have no estimates.")
    tracks = dataset.tracks
    estimates = _EstimateDirectory(root, tracks)

    def score_track(index: int) -> Record:
        try:
            return {"track": tracks[index].name} | estimates.score_track(tracks[index])
        except SepmelodyError as error:
            return {"track": tracks[index].name, "status": "failed", "error": str(error)}

    results = map_in_parallel(score_track, range(len(tracks)), torch.device("cpu"))
    if all(result["status"] == "missing" for result in results):
        name = tracks[0].name
        raise DatasetError(
            f"{root} has no estimates. Expected, for example, {name}/vocals.wav, "
            f"{name}_vocals.wav, {name}/melody.csv or {name}.csv."
        )
    return results


def _check_name_is_free(run: RunDirectory, root: Path) -> None:
    for path in (run.root / run.id).glob("*/[!.]*.json"):
        previous = Path(read_optional_record(path).get("estimates", root))
        if previous != root and previous.exists():
            raise SettingsError(
                f"{run.root} already has a setting called {run.name}, from {previous}. "
                f"Give {root} a name with --name."
            )


class _EstimateDirectory:
    """A tool's output, with a subdirectory, stem files or a pitch file named after each track.

    sepmelody's own output directories are matched by the source file in their manifest. For a
    single track, the files may be in ``root`` itself, or ``root`` may be the vocals file.
    """

    def __init__(self, root: Path, tracks: Sequence[Track]) -> None:
        is_single_track = len(tracks) == 1
        self._is_vocals_file = is_single_track and root.is_file() and has_media_suffix(root)
        self._precomputed = PrecomputedStems(root)
        self._title_counts = Counter(track.title for track in tracks)
        try:
            children = [] if self._is_vocals_file else sorted(filter(Path.is_dir, root.iterdir()))
        except OSError as error:
            raise DatasetError(f"Cannot list the estimates in {root}: {error.strerror}.") from error
        self._root = root
        directories = [] if self._is_vocals_file else [root, *children]
        self._fallback = directories[:is_single_track]
        sources = {path: Manifest.read(path).source for path in directories}
        self._sources = {path: source.locate(path) for path, source in sources.items() if source}
        self._v1_directories = list(filter(find_v1_markers, children))

    def score_track(self, track: Track) -> Record:
        directory = self._select_current(self._list_candidates(track) or self._fallback, track)
        files = sorted(directory.glob("*")) if directory else []
        stems = find_stems(select_best_formats(files))
        if "vocals" not in stems and (vocals_path := self._find_vocals_file(track)):
            stems = find_sibling_stems(vocals_path)
            if Manifest.read(vocals_path.parent).source:  # a nested output directory
                directory = self._select_current([vocals_path.parent], track)
        files_by_name = {file.name.lower(): file for file in files}
        siblings = (self._root / (track.name + suffix) for suffix in _MELODY_SUFFIXES)
        melody_paths = [*map(files_by_name.get, _MELODY_NAMES), *siblings]
        melody = next((read_melody(path) for path in melody_paths if path and path.is_file()), None)
        if "vocals" not in stems and melody is None:
            return {"status": "missing"}
        segments = read_segments(path) if (path := files_by_name.get("segments.txt")) else None
        scores = score_files(track, stems, melody, segments)
        if not scores.values:
            raise DatasetError("The estimate and the reference share neither stems nor a melody.")
        stems_directory = None
        if "vocals" in stems:  # a directory that other tracks share does not identify the files
            path = stems["vocals"].absolute()
            stems_directory = str(path.parent if "vocals" in find_stems([path]) else path)
        entries = Manifest.read(directory).files.values() if directory else ()
        weights = {h for e in entries if e.provenance for h in e.provenance.weights.split()}
        return scores.result | {"stems": stems_directory, "weights": sorted(weights)}

    def _find_vocals_file(self, track: Track) -> Path | None:
        if self._is_vocals_file:
            return self._precomputed.find_vocals_file(track.name)
        names = [track.name, *[track.title] * (self._title_counts[track.title] == 1)]
        path = self._precomputed.match_vocals_file([*names, *[""] * bool(self._fallback)])
        return None if path and path.resolve() in map(Path.resolve, track.files) else path

    def _select_current(self, candidates: Sequence[Path], track: Track) -> Path | None:
        current = [path for path in candidates if not self._is_stale(path, track)]
        if candidates and not current:
            source = self._sources.get(candidates[0], f"The source of {track.name}")
            raise DatasetError(
                f"{source} has changed since {candidates[0]} was made. Run it again."
            )
        if len(current) > 1:
            names = " or ".join(map(str, current))
            raise DatasetError(f"The estimate could be {names}. Keep only the correct one there.")
        return current[0] if current else None

    def _list_candidates(self, track: Track) -> list[Path]:
        def has_track_name(path: Path) -> bool:
            return path.as_posix().endswith(f"/{track.name}")

        track_files = {file.resolve() for file in track.files}
        mixtures = track_files - {file.resolve() for file in track.stems.values()}
        candidates = [path] if (path := self._root / track.name).is_dir() else []
        candidates += [d for d in self._v1_directories if d.name.startswith(f"{track.name} (")]
        by_parent = []  # as in MUSDB18, the mixture may be in a directory named after the track
        for directory, source in self._sources.items():
            if source in mixtures or has_track_name(source.with_suffix("")):
                candidates.append(directory)
            elif source not in track_files and has_track_name(source.parent):
                by_parent.append(directory)
        return list(dict.fromkeys(candidates or by_parent))

    def _is_stale(self, directory: Path, track: Track) -> bool:
        """A deleted source file does not make its outputs stale."""
        if find_v1_markers(directory):
            return has_stems_of_other_audio(directory, track.load().mixture)
        source = Manifest.read(directory).source
        digest = hash_source_file(source.locate(directory)) if source else ""
        return bool(source and digest and source.file_hash not in (digest, ""))
