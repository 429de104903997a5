"""Transactional output: a run stages its files in a hidden directory, then commits them together.

A commit displaces the existing files that it rewrites, and the stale ones (``_Commit.is_stale``).
It deletes a displaced file only if the run could recompute it (``_Commit.find_backup_reason``),
and otherwise moves the file to ``kept/``. It never modifies an input of the run.
"""

import logging
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from sepmelody.errors import OutputError
from sepmelody.io.files import (
    PARTIAL_PATTERN,
    make_partial_path,
    replace_file,
    sync_file,
    write_bytes,
)
from sepmelody.io.stream import AudioIdentity
from sepmelody.migrations.output_directory import (
    find_untracked_outputs,
    find_v1_markers,
    infer_v1_entries,
)
from sepmelody.outputs.manifest import (
    LOCK_NAME,
    PLAYER_NAME,
    STEM_NAMES,
    FileGroup,
    Group,
    Manifest,
    ManifestEntry,
    Provenance,
    hash_source_file,
    lock_directory,
    lock_manifest,
    move_to_backup,
)
from sepmelody.runtime.hashing import hash_file
from sepmelody.runtime.paths import StatSignature, expand_user_path, get_stat_signature
from sepmelody.types import PathName

log = logging.getLogger(__name__)
_MAX_PARTIAL_AGE_S = 24 * 3600  # a partial file has no lock to show that its writer is running


@contextmanager
def stage_outputs(
    output_directory: PathName, inputs: Collection[Path] = (), source_path: Path | None = None
) -> Iterator[StagingDirectory]:
    """Yield an empty staging directory. Files that were not committed are discarded on exit."""
    output_directory = expand_user_path(output_directory)
    path = make_partial_path(output_directory)
    signatures = {file: _get_signature(file) for file in map(Path.resolve, inputs)}
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        with lock_manifest(output_directory):  # rejects a newer format before any computation
            _remove_abandoned_partials(output_directory)
            path.mkdir()
            stack.enter_context(lock_directory(path))
        try:
            yield StagingDirectory(path, output_directory, signatures, source_path)
        except OutputError as error:
            raise OutputError(str(error).replace(str(path), str(output_directory))) from error


@dataclass(frozen=True)
class StagingDirectory:
    """Holds a run's files until all of them are complete."""

    path: Path
    output_directory: Path
    input_signatures: Mapping[Path, StatSignature | None]  # of the files that the run reads
    source_path: Path | None  # the song, if a command claimed output_directory for it

    def would_replace(self, path: Path) -> bool:
        """Return whether ``path`` is the file of that name in ``output_directory``."""
        return _is_same_file(self.output_directory / path.name, path)

    def write_group(
        self, group: Group, contents: Mapping[str, str | bytes], result_hash: str | None = None
    ) -> FileGroup:
        """Stage ``contents``, which maps file names to bytes or to text, written as UTF-8."""
        for name, content in contents.items():
            data = content.encode("utf-8", "replace") if isinstance(content, str) else content
            write_bytes(self.path / name, data)
        return FileGroup(group, [self.path / name for name in contents], result_hash)

    def commit(
        self,
        groups: Iterable[FileGroup],
        identity: AudioIdentity = AudioIdentity(),
        provenance: Provenance | None = None,
    ) -> None:
        """Move ``groups`` into ``output_directory``. On failure, all moves are rolled back."""
        directory = self.output_directory
        with lock_manifest(directory) as manifest, ExitStack() as rollback:
            for path, signature in self.input_signatures.items():
                if path.parent == directory.resolve() and _get_signature(path) != signature:
                    raise OutputError(f"{path} changed during this run. Run the command again.")
            markers = find_v1_markers(directory)
            self._add_untracked_files(manifest, identity, bool(markers))
            commit = _Commit(self, manifest, list(groups), identity, provenance)
            commit.apply(rollback)
            if (source := self.source_path) is not None:
                hashes = {"file_hash": hash_source_file(source), "song_hash": commit.song_hash}
                manifest.set_source(source, directory, **hashes)
            manifest.write(directory)
            rollback.pop_all()
            if manifest.source is not None:  # until then, only the marker identifies the song
                for marker in markers:
                    marker.unlink()

    def _add_untracked_files(
        self, manifest: Manifest, identity: AudioIdentity, is_v1: bool
    ) -> None:
        """Add the outputs that predate the manifest, or whose manifest was lost."""
        directory = self.output_directory
        if is_v1:
            song_hash = identity.sample_hash
            inferred = infer_v1_entries(directory, self.source_path, song_hash, manifest.files)
            for name, (group, file_hash, song_hash) in inferred.items():
                entry = manifest.files.get(name, ManifestEntry(group))
                manifest.files[name] = entry._replace(
                    file_hash=entry.file_hash or file_hash, song_hash=entry.song_hash or song_hash
                )
        elif all(entry.group == Group.EXPORT for entry in manifest.files.values()):
            for name, group in find_untracked_outputs(directory).items():
                manifest.files.setdefault(name, ManifestEntry(group))


class _Commit:
    """Compares the staged files with the manifest, and updates the directory and the manifest."""

    def __init__(
        self,
        staging: StagingDirectory,
        manifest: Manifest,
        groups: Sequence[FileGroup],
        identity: AudioIdentity,
        provenance: Provenance | None,
    ) -> None:
        self.staging = staging
        self.directory = staging.output_directory
        self.manifest = manifest
        self.identity = identity
        self.existing = {
            name: entry for name, entry in manifest.files.items() if entry.group != Group.EXPORT
        }
        self.result_hashes: dict[str, str | None] = {
            files.group: files.result_hash for files in groups if not files.is_update
        }
        self.writes_backing = any(files.paths for files in groups if files.group == Group.BACKING)
        self.parent = self.find_parent_entry(provenance)
        self.song_hash = self.parent.song_hash if self.parent else identity.sample_hash
        self.provenance = self.parent.provenance if self.parent else provenance
        self.reuses_stems = self.parent is not None and self.parent.group == Group.STEMS
        if self.reuses_stems:
            self.result_hashes.pop(Group.STEMS, None)
        self.staged = self.hash_staged_files(groups)

    def find_parent_entry(self, provenance: Provenance | None) -> ManifestEntry | None:
        """Return the entry of a file from which the run derives, to inherit its song and model."""
        sample_hash, audio_path = self.identity
        may_transcribe_stem = not (self.staging.source_path or Group.STEMS in self.result_hashes)
        for name, entry in self.existing.items():
            is_stem = entry.group == Group.STEMS and Path(name).stem in STEM_NAMES
            if self.is_input(name) and entry.song_hash == sample_hash:
                if is_stem or (entry.group == Group.SCORE and provenance is None):
                    return entry
            elif is_stem and may_transcribe_stem:
                is_vocals = sample_hash is not None and entry.vocals_hash == sample_hash
                if is_vocals or _is_same_file(self.directory / name, audio_path):
                    return entry
        return None

    def hash_staged_files(self, groups: Sequence[FileGroup]) -> dict[str, ManifestEntry]:
        """Sync and hash the files to commit, on two threads because stems are large."""
        group_by_name = {path.name: files for files in groups for path in files.paths}
        if unlisted := set(os.listdir(self.staging.path)) - {LOCK_NAME, *group_by_name}:
            raise ValueError(f"Staged files are missing from groups: {sorted(unlisted)}.")
        entries = {name: self.create_entry(name, files) for name, files in group_by_name.items()}
        paths = [self.staging.path / name for name in entries if entries[name]]
        with ThreadPoolExecutor(2) as pool:
            hashes = {path.name: pool.submit(_sync_and_hash, path) for path in paths}
        return {
            name: entry._replace(file_hash=hashes[name].result())
            for name, entry in entries.items()
            if entry
        }

    def create_entry(self, name: str, files: FileGroup) -> ManifestEntry | None:
        """Return a staged file's entry without its file hash, or None to discard the file."""
        old = self.existing.get(name)
        if files.is_update:
            is_current = old and old.result_hash == files.result_hash and not self.is_stale(old)
            return old if is_current else None
        if self.reuses_stems and files.group == Group.STEMS:
            is_present = old and not self.is_stale(old) and (self.directory / name).exists()
            return None if is_present and name != PLAYER_NAME else self.parent
        if self.is_input(name):
            log.info("%s is an input of this run, so it is not replaced.", self.directory / name)
            return None
        hashes = (self.song_hash, files.result_hash, files.vocals_hash)
        return ManifestEntry(files.group, None, *hashes, provenance=self.provenance)

    def is_input(self, name: str) -> bool:
        inputs = self.staging.input_signatures
        return any(_is_same_file(self.directory / name, path) for path in inputs)

    def is_stale(self, entry: ManifestEntry) -> bool:
        """A file is stale if it is of another song, another model or another result."""
        if entry.song_hash != self.song_hash:
            return True
        if entry.provenance and self.provenance and entry.provenance.model != self.provenance.model:
            return True
        # The hash of a backing track covers only its key, so a new one supersedes every format.
        if entry.group == Group.BACKING and self.writes_backing:
            return True
        return entry.result_hash != self.result_hashes.get(entry.group, entry.result_hash)

    def find_backup_reason(self, name: str) -> str | None:
        """Return why a displaced file must be moved to ``kept/``, or None if it can be deleted."""
        path, old, new = self.directory / name, self.existing.get(name), self.staged.get(name)
        if _is_same_file(path, self.identity.path):
            return "is the input audio"
        if new and new.matches_file(path):
            return None
        if not (old and old.matches_file(path)):
            return "may contain your own work"
        if old.song_hash != self.song_hash:
            return "was made from other audio"
        if old.provenance != (new.provenance if new else self.provenance):
            separator = old.provenance.separator if old.provenance else "an unknown separator"
            return f"was made by a different run ({separator})"
        return None

    def apply(self, rollback: ExitStack) -> None:
        """Displace the old files and move in the new. ``rollback`` receives the inverse moves."""

        def move_file(source: Path, target: Path) -> None:
            replace_file(source, target)
            rollback.callback(replace_file, target, source)

        stale = {name: entry for name, entry in self.existing.items() if self.is_stale(entry)}
        has_stale_score = any(entry.group == Group.SCORE for entry in stale.values())
        if has_stale_score and PLAYER_NAME in self.existing:  # the player embeds the score
            stale[PLAYER_NAME] = self.existing[PLAYER_NAME]
        for name in filterfalse(self.is_input, stale | self.staged):
            path = self.directory / name
            self.manifest.files.pop(name, None)
            if not os.path.lexists(path):
                continue
            if reason := self.find_backup_reason(name):
                backup = move_to_backup(path)
                rollback.callback(replace_file, backup, path)
                log.warning("%s %s, so it was moved to %s.", path, reason, backup)
            else:
                move_file(path, self.staging.path / f"{name}.old")  # deleted with that directory
                if name not in self.staged:
                    log.info("%s was out of date, so it was deleted.", path)
        for name in self.staged:
            move_file(self.staging.path / name, self.directory / name)
        self.manifest.files |= self.staged


def _sync_and_hash(path: Path) -> str:
    sync_file(path)
    return hash_file(path)


def _get_signature(path: Path) -> StatSignature | None:
    return get_stat_signature(path) if path.exists() else None


def _remove_abandoned_partials(directory: Path) -> None:
    """Remove the staging directories and partial files of killed processes."""
    for path in directory.glob(PARTIAL_PATTERN):
        with suppress(OSError, OutputError):  # OutputError: a running process holds the lock
            if path.is_dir():
                with lock_directory(path, timeout_s=0) as is_abandoned:
                    pass
                if is_abandoned:
                    shutil.rmtree(path)
            elif time.time() - path.stat().st_mtime > _MAX_PARTIAL_AGE_S:
                path.unlink()


def _is_same_file(path: Path, other: Path | None) -> bool:
    try:
        return other is not None and path.samefile(other)
    except OSError:
        return False
