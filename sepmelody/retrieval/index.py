"""The song index: adding, removing and searching songs."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from sepmelody import errors
from sepmelody.api import AudioSource
from sepmelody.io.midi import MidiMelody, has_midi_suffix
from sepmelody.outputs.directories import InputFile, find_inputs
from sepmelody.retrieval.interface import Library, Matcher, open_audio_or_midi
from sepmelody.retrieval.matches import Matches, rank_matches
from sepmelody.retrieval.melody_matcher import MelodyMatcher
from sepmelody.retrieval.separating import SeparatingMatcher
from sepmelody.retrieval.store import IndexedFile, IndexedSong, IndexStore, SongDescriptor
from sepmelody.runtime.device import resolve_device
from sepmelody.runtime.hashing import hash_file
from sepmelody.runtime.parallel import choose_worker_count, run_in_parallel
from sepmelody.runtime.paths import expand_user_path, get_stat_signature
from sepmelody.separation.registry import SeparatorSpec
from sepmelody.types import Array, Device, Note, PathName

log = logging.getLogger(__name__)
_MIDI_COMMIT_INTERVAL_S = 0.25  # a commit takes longer than indexing one MIDI file
type _Row = tuple[IndexedFile, SongDescriptor | None]
type _LoadedLibrary = tuple[Library, list[IndexedSong], list[Array], int]


@dataclass
class IndexReport:
    """The outcome of :meth:`SongIndex.add` for each file."""

    added: list[Path] = field(default_factory=list)
    known: list[Path] = field(default_factory=list)  # unchanged, moved or copied
    voiceless: list[Path] = field(default_factory=list)  # the subset of `added` without vocals
    skipped: list[Path] = field(default_factory=list)  # not media files
    failed: dict[Path, str] = field(default_factory=dict)
    missing: list[Path] = field(default_factory=list)  # indexed under these paths, but not on disk
    other_analysis: int = 0  # the number of `known` songs from another separator or other weights

    def __str__(self) -> str:
        return (
            f"{len(self.added)} added, {len(self.known)} already indexed, "
            f"{len(self.failed)} failed, {len(self.skipped)} skipped as not audio or MIDI."
        )


class SongIndex:
    """An index file. Several processes may add to it and search it concurrently.

    ``model`` separates the vocals of the recordings that are added. It is a separator, the name of
    one, or a directory of precomputed stems.

    >>> index = SongIndex("songs.index")
    >>> index.add("Music")  # doctest: +SKIP
    >>> index.search("hum.wav")[0].path  # doctest: +SKIP
    """

    def __init__(
        self,
        path: PathName,
        *,
        matcher: Matcher = MelodyMatcher(),
        model: SeparatorSpec | None = None,
        device: Device = "auto",
    ) -> None:
        if model is not None:
            if not isinstance(matcher, SeparatingMatcher):
                raise errors.SettingsError(f"The matcher {matcher.kind} does not use a separator.")
            matcher = replace(matcher, separator=model)
        self._store = IndexStore(expand_user_path(path))
        self.path = self._store.path
        self.matcher, self.device = matcher, resolve_device(device)
        self._loaded: _LoadedLibrary | None = None
        self._revision: object = None

    def add(self, *songs: PathName, refresh: bool = False, progress: bool = False) -> IndexReport:
        """Index the new and changed files at or under ``songs``, continuing after failures.

        ``refresh`` also reindexes songs that were indexed with another separator or other weights.
        """
        paths = list(map(expand_user_path, songs))
        indexer = _Indexer(self._store, self.matcher, self.device, refresh)
        # Precomputed stems and the index's own files may lie under `paths`, but are not songs.
        inputs = find_inputs(paths, getattr(self.matcher, "stems_path", None) or self.path)
        index_names = {self.path.name, f"{self.path.name}-journal"}
        inputs = [file for file in inputs if file.is_required or file.path.name not in index_names]
        with tqdm(total=len(inputs), unit="file", leave=False, disable=not progress or None) as bar:
            report = indexer.index_files(inputs, bar.update)
        report.missing = self._find_files(list(filter(os.path.isdir, paths)), only_missing=True)
        return report

    def remove(self, *songs: PathName, only_missing: bool = False) -> list[Path]:
        """Remove the indexed files at or under ``songs``, and return their paths.

        The paths need not exist. ``only_missing`` retains the files that are still on disk.
        """
        paths = list(map(expand_user_path, songs))
        if Path("/") in paths:  # "$MUSIC/" expands to this if the variable is unset
            raise errors.SettingsError("Removing / would empty the index. Is a variable unset?")
        if removed := self._find_files(paths, only_missing):
            self._store.remove_files(removed)
        return removed

    def songs(self) -> list[IndexedSong]:
        """Return the songs that have a descriptor for ``matcher``, sorted by path."""
        songs, _, _ = self._store.read_contents(self.matcher.kind)
        return sorted(songs, key=lambda song: song.paths)

    def search(
        self, query: AudioSource | MidiMelody, sample_rate: int | None = None, *, top: int = 10
    ) -> Matches:
        """Rank the songs for an audio or MIDI file, an ``Audio``, or samples at ``sample_rate``."""
        if top < 1:
            raise errors.SettingsError(f"top is {top}. Use 1 or more.")
        library, songs, descriptors, unsearched = self._load_library()
        try:
            with open_audio_or_midi(query, sample_rate) as source:
                descriptor = self.matcher.describe_query(source, self.device)
        except errors.UnusableQueryError as error:
            return Matches([], False, str(error), unsearched)
        hits = library.match(descriptor)
        matches = list(islice(rank_matches(hits, songs, descriptors), top))
        message = None
        if not matches:
            message = "The index has no song with vocals."
        elif not hits.convincing:
            message = f"No match is convincing. {hits.advice or ''}".rstrip()
        return Matches(matches, hits.convincing, message, unsearched, descriptor, hits.decisive)

    def load(self) -> None:
        """Read the index and compile the kernels now, instead of during the first search."""
        self._load_library()
        self.prepare()

    def prepare(self) -> None:
        """Compile the matcher's kernels with a dummy search. Numba caches them on disk."""
        melody = MidiMelody([[Note(i / 2, (i + 1) / 2, 60 + i % 5) for i in range(8)]])
        library = self.matcher.library([self.matcher.describe(melody, self.device)])
        library.match(self.matcher.describe_query(melody, self.device))

    def _find_files(self, paths: list[Path], only_missing: bool) -> list[Path]:
        """Return the indexed files at or under ``paths``, each of which may be a symbolic link."""
        roots = {_normalize_path(path) for path in paths}
        roots |= {path.resolve() for path in paths if not path.is_file()}
        files = (file for file in self._store.read_files() if roots & {file, *file.parents})
        return sorted(file for file in files if not (only_missing and os.path.exists(file)))

    def _load_library(self) -> _LoadedLibrary:
        """Return the index's contents, which are cached until the file changes."""
        revision = self._store.read_revision()
        if self._loaded is None or self._revision != revision:
            self._loaded = None  # frees the old library before the new one is built
            songs, blobs, unsearched = self._store.read_contents(self.matcher.kind)
            if unsearched:
                message = (
                    f"{self.path}: the matcher {self.matcher.kind} cannot search {len(unsearched)} "
                    f"of its {len(unsearched) + len(songs)} songs, such as {unsearched[0].name!r}, "
                    "which only another matcher has indexed. Index them with this matcher too."
                )
                if not songs:
                    raise errors.FormatError(message)
                log.warning("%s", message)
            descriptors = [np.frombuffer(blob, self.matcher.frame) for blob in blobs]
            self._loaded = self.matcher.library(descriptors), songs, descriptors, len(unsearched)
            self._revision = revision
        return self._loaded


def _normalize_path(path: Path) -> Path:
    """Return the stored form of ``path``: only its parent directory is resolved."""
    return path.parent.resolve() / path.name


class _Indexer:
    """The state of one call to :meth:`SongIndex.add`."""

    def __init__(
        self, store: IndexStore, matcher: Matcher, device: torch.device, refresh: bool
    ) -> None:
        self.store, self.matcher, self.device = store, matcher, device
        self.report = IndexReport()
        self.get_worker_count: Callable[[int], int] = partial(choose_worker_count, device)
        self.model_id = ""
        refresh_all = refresh  # a change to a plug-in or to precomputed stems cannot be detected
        if isinstance(matcher, SeparatingMatcher):
            pipeline = matcher.build_song_pipeline(device)
            pipeline.load_weights()
            self.get_worker_count = pipeline.get_worker_count
            self.model_id = matcher.compute_model_id()
            refresh_all = refresh and not matcher.has_default_separator
        store.create_if_missing()
        self.files = store.read_files()
        model_ids = store.read_model_ids(matcher.kind)
        self.stale_digests = {
            digest
            for digest, model_id in model_ids.items()
            if model_id is not None and (refresh_all or model_id != self.model_id)
        }
        self.known_digests = set(model_ids) - (self.stale_digests if refresh else set())

    def index_files(self, inputs: list[InputFile], on_file: Callable[[], object]) -> IndexReport:
        """Index ``inputs`` with incremental commits, and call ``on_file`` after each one."""
        recordings = [file for file in inputs if not has_midi_suffix(file.path)]
        midi_files = [file for file in inputs if has_midi_suffix(file.path)]
        audio_workers = self.get_worker_count(sum(file.is_required for file in recordings))
        # Parsing MIDI holds the GIL, so it gets one thread.
        batches = (recordings, audio_workers, 0.0), (midi_files, 1, _MIDI_COMMIT_INTERVAL_S)
        pending: list[_Row] = []
        commit_time = time.monotonic()
        try:
            for files, worker_count, commit_interval_s in batches:
                with run_in_parallel(self._build_row, files, worker_count) as results:
                    for file, get_row in results:
                        pending += self._record_outcome(file, get_row)
                        if pending and time.monotonic() >= commit_time + commit_interval_s:
                            rows, pending = pending, []
                            self.store.add_files(rows)
                            commit_time = time.monotonic()
                        on_file()
        finally:
            if pending:
                self.store.add_files(pending)
        return self.report

    def _record_outcome(self, input_file: InputFile, get_row: Callable[[], _Row]) -> list[_Row]:
        """Update ``report`` for one file, and return the rows to write."""
        path = input_file.path
        try:
            row = file, descriptor = get_row()
        except Exception as error:
            if isinstance(error, errors.NotMediaError) and not input_file.is_required:
                self.report.skipped.append(path)
            else:
                self.report.failed[path] = errors.describe_failure(path, error)
                log.error("error: %s", self.report.failed[path])
            return []
        if descriptor is None:
            self.report.known.append(path)
            self.report.other_analysis += file.digest in self.stale_digests
            return [] if self.files.get(file.path) == file else [row]
        self.known_digests.add(file.digest)
        self.stale_digests.discard(file.digest)
        self.report.added.append(path)
        if not descriptor.data:
            self.report.voiceless.append(path)
        return [row]

    def _build_row(self, input_file: InputFile) -> _Row:
        path = _normalize_path(input_file.path)
        signature = get_stat_signature(path)
        file = self.files.get(path)
        if file and file.signature == signature and file.digest in self.known_digests:
            return file, None
        with open_audio_or_midi(input_file.path) as song:  # rejects other files before hashing
            file = IndexedFile(path, hash_file(path), signature)
            if file.digest in self.known_digests:
                return file, None
            data = self.matcher.describe(song, self.device).tobytes()
        if isinstance(song, MidiMelody):
            return file, SongDescriptor(self.matcher.kind, None, data)
        return file, SongDescriptor(self.matcher.kind, self.model_id, data, song.title, song.artist)
