"""The manifest of an output directory: its source file, and the provenance of each output."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, Self

lazy from filelock import FileLock

from sepmelody.errors import OutputError
from sepmelody.io.files import (
    check_format_version,
    replace_file,
    translate_write_errors,
    write_text,
)
from sepmelody.migrations.output_directory import convert_v2_manifest
from sepmelody.runtime.hashing import hash_file

log = logging.getLogger(__name__)
MANIFEST_VERSION = 3
MANIFEST_NAME = ".sepmelody.json"
LOCK_NAME = ".sepmelody.lock"
BACKUP_DIRECTORY = "kept"
PLAYER_NAME = "player.html"
STEM_NAMES = ("vocals", "accompaniment")
_LOCK_TIMEOUT_S = 600


class Group(StrEnum):
    """Files that come from one computation, and therefore become stale together."""

    STEMS = auto()
    MELODY = auto()
    SCORE = auto()
    BACKING = auto()
    VOICES = auto()  # lead and backing vocals, or one stem per part
    MIXTURE = auto()
    EXPORT = auto()  # belongs to no song, and never becomes stale


class Provenance(NamedTuple):
    """How a result was computed from its song."""

    separator: str
    settings: str = ""
    weights: str = ""
    inputs_hash: str = ""  # of the release and the user's annotations; "" if not reproducible

    @property
    def model(self) -> tuple[str, str, str]:
        return self.separator, self.settings, self.weights


class StoredStems(NamedTuple):
    """A pair of unmodified stems in an output directory."""

    vocals_path: Path
    accompaniment_path: Path
    provenance: Provenance


class FileGroup(NamedTuple):
    """The files that a writer has staged. Its hashes are stored as in :class:`ManifestEntry`."""

    group: Group
    paths: Sequence[Path] = ()
    result_hash: str | None = None
    vocals_hash: str | None = None
    is_update: bool = False  # edits of existing files, valid only while those files are current


class ManifestEntry(NamedTuple):
    """The record of one output file. A hash is None if unknown or not applicable."""

    group: str
    file_hash: str | None = None  # of the bytes as written
    song_hash: str | None = None  # of the input's samples
    result_hash: str | None = None  # of the result from which the group was written
    vocals_hash: str | None = None  # stems only: of the vocals' samples
    previous_file_hash: str | None = None  # exports only: of the version that was replaced
    provenance: Provenance | None = None

    def matches_file(self, path: Path) -> bool:
        return path.is_file() and hash_file(path) == self.file_hash


class SourceFile(NamedTuple):
    """The input file for which a directory was created."""

    absolute_path: str
    relative_path: str  # from the directory, so that both can be moved together
    file_hash: str = ""  # both hashes are set by a commit
    song_hash: str | None = None

    def locate(self, directory: Path) -> Path:
        """Resolve ``relative_path`` if it exists, and ``absolute_path`` otherwise."""
        path = directory.resolve() / self.relative_path
        return Path(os.path.realpath(path if os.path.exists(path) else self.absolute_path))


@dataclass
class Manifest:
    """The contents of ``.sepmelody.json``. Only a directory that a command claimed has a source."""

    source: SourceFile | None = None
    files: dict[str, ManifestEntry] = field(default_factory=dict)
    is_corrupt: bool = False

    @classmethod
    def read(cls, directory: Path) -> Self:
        """A missing or corrupt manifest lists no files, so none of them can be deleted."""
        path = directory / MANIFEST_NAME
        try:
            stored = json.loads(path.read_bytes())
            check_format_version(path, stored["format"], MANIFEST_VERSION)
            if stored["format"] == 2:
                stored = convert_v2_manifest(stored)
            names = filter(_is_output_name, stored["files"])
            files = {name: _parse_entry(**stored["files"][name]) for name in names}
            return cls(SourceFile(**stored["source"]) if stored["source"] else None, files)
        except OSError, ValueError, KeyError, TypeError, AttributeError:
            return cls(is_corrupt=os.path.lexists(path))

    def set_source(self, path: Path, directory: Path, **hashes: Any) -> None:
        """Record ``path``. The hashes of the previous source are kept unless overridden."""
        path = relative_path = path.resolve()
        with suppress(ValueError):  # on another Windows drive
            relative_path = path.relative_to(directory.resolve(), walk_up=True)
        self.source = (self.source or SourceFile("", ""))._replace(
            absolute_path=str(path), relative_path=relative_path.as_posix(), **hashes
        )

    def write(self, directory: Path) -> None:
        """Replace the stored manifest. The caller must hold :func:`lock_directory`."""
        path = directory / MANIFEST_NAME
        if self.is_corrupt:
            log.warning("%s could not be parsed, and was moved to %s.", path, move_to_backup(path))
        source = self.source._asdict() if self.source else None
        files = {name: entry._asdict() for name, entry in sorted(self.files.items())}
        stored = {"format": MANIFEST_VERSION, "source": source, "files": files}
        write_text(path, json.dumps(stored, indent=1))


def _parse_entry(provenance: list[str] | None = None, **fields: Any) -> ManifestEntry:
    return ManifestEntry(**fields, provenance=Provenance(*provenance) if provenance else None)


def _is_output_name(name: str) -> bool:
    """Reject names that refer to another directory, the manifest or the lock."""
    return name == Path(name).name and name not in ("", "..", MANIFEST_NAME, LOCK_NAME)


def hash_source_file(path: Path) -> str:
    """Return the hash that :class:`SourceFile` stores, or "" if ``path`` is unreadable."""
    try:
        return hash_file(path)
    except OSError:
        return ""


def move_to_backup(path: Path) -> Path:
    """Move ``path`` to an unused name in ``kept/``, and return its new path."""
    directory = path.parent / BACKUP_DIRECTORY
    directory.mkdir(exist_ok=True)
    names = chain([path.name], (f"{path.stem} ({index}){path.suffix}" for index in count(2)))
    candidates = (directory / name for name in names)
    backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    replace_file(path, backup)
    return backup


@contextmanager
def lock_directory(directory: Path, timeout_s: float = _LOCK_TIMEOUT_S) -> Iterator[bool]:
    """Hold an inter-process lock. Yield False if the file system does not support locking."""
    lock = FileLock(directory / LOCK_NAME, timeout=timeout_s)
    try:
        lock.acquire()
    except TimeoutError as error:
        cause = f"another process still holds its lock after {timeout_s:g} s"
        raise OutputError(f"Cannot write in {directory}: {cause}.") from error
    except OSError, NotImplementedError:
        pass
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def lock_manifest(directory: Path) -> Iterator[Manifest]:
    """Create and lock ``directory``, and yield its manifest. OSError becomes OutputError."""
    with translate_write_errors(f"in {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(directory):
            yield Manifest.read(directory)
