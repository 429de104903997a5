"""The index's SQLite database and its row types. docs/search.md describes the format."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from sepmelody.errors import FormatError, OutputError
from sepmelody.io.files import check_format_version, reserve_temporary_path
from sepmelody.runtime.hashing import hash_file
from sepmelody.runtime.paths import StatSignature, get_stat_signature

INDEX_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"sepm")
_LOCK_TIMEOUT_S = 120
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {INDEX_VERSION};
CREATE TABLE songs (digest TEXT PRIMARY KEY, title TEXT, artist TEXT);
CREATE TABLE files (path BLOB PRIMARY KEY, digest TEXT NOT NULL, stamp TEXT NOT NULL);
CREATE INDEX files_by_digest ON files (digest);
CREATE TABLE descriptions (
    digest TEXT NOT NULL, kind TEXT NOT NULL, weights TEXT, data BLOB NOT NULL,
    PRIMARY KEY (digest, kind)
);
"""
type FileState = Literal["ok", "changed", "missing"]


class IndexedFile(NamedTuple):
    """A row of the table ``files``."""

    path: Path
    digest: str  # the hash of the file's content
    signature: StatSignature  # the column `stamp`

    def check_state(self) -> FileState:
        """Compare the file on disk with the one that was indexed."""
        try:
            if (signature := get_stat_signature(self.path)) == self.signature:
                return "ok"
            has_same_size = signature.size == self.signature.size
            return "ok" if has_same_size and hash_file(self.path) == self.digest else "changed"
        except OSError:
            return "missing"


@dataclass(frozen=True)
class IndexedSong:
    """A song in an index. Files with identical content are one song."""

    files: tuple[IndexedFile, ...] = field(repr=False)  # most recently indexed first
    title: str | None
    artist: str | None
    searchable: bool  # False if no vocals were detected

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(file.path for file in self.files)

    @property
    def path(self) -> Path:
        """An unchanged copy of the song, or else the most recently indexed path."""
        return self.locate_file()[0]

    def locate_file(self) -> tuple[Path, FileState]:
        """Return :attr:`path` and the state of that file."""
        intact = next((file for file in self.files if file.check_state() == "ok"), None)
        return (intact.path, "ok") if intact else (self.files[0].path, self.files[0].check_state())


class SongDescriptor(NamedTuple):
    """A matcher's descriptor of a song, with the song's tags."""

    matcher_kind: str
    model_id: str | None  # the column `weights`; None for a MIDI file
    data: bytes
    title: str | None = None
    artist: str | None = None


class IndexStore:
    """An index file. Each method is one transaction, so other processes read complete songs."""

    def __init__(self, path: Path) -> None:
        self.path = (path / "index.sqlite" if path.is_dir() else path).absolute()

    def create_if_missing(self) -> None:
        """Create an empty index, unless ``path`` is a non-empty file."""
        if self.path.exists() and self.path.stat().st_size:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with reserve_temporary_path(self.path) as temporary_path:
                with closing(sqlite3.connect(temporary_path)) as database:
                    database.executescript(_SCHEMA)
                if not (self.path.exists() and self.path.stat().st_size):  # no concurrent creation
                    temporary_path.replace(self.path)
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", error)
            raise OutputError(f"Cannot write {self.path}: {cause}.") from error

    @contextmanager
    def _open_transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        if not self.path.is_file():
            raise FormatError(f"{self.path}: no such index. Create it with `sepmelody index`.")
        try:
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_S)) as database, database:
                database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                    raise FormatError(f"{self.path}: is not a sepmelody index.")
                version = database.execute("PRAGMA user_version").fetchone()[0]
                check_format_version(self.path, version, INDEX_VERSION)
                yield database
        except sqlite3.OperationalError as error:
            action = "write" if write else "read"
            raise OutputError(f"Cannot {action} {self.path}: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise FormatError(f"{self.path}: is corrupt, or not an index ({error}).") from error

    def read_revision(self) -> object:
        """Return a value that changes whenever the index does."""
        with self._open_transaction() as database:
            row = database.execute("SELECT count(*), max(rowid) FROM files").fetchone()
            return row, self.path.stat().st_mtime_ns

    def read_files(self) -> dict[Path, IndexedFile]:
        with self._open_transaction() as database:
            return {file.path: file for file in _select_files(database)}

    def read_model_ids(self, matcher_kind: str) -> dict[str, str | None]:
        """Map the digest of each song with a ``matcher_kind`` descriptor to its ``model_id``."""
        with self._open_transaction() as database:
            statement = "SELECT digest, weights FROM descriptions WHERE kind = ?"
            return dict(database.execute(statement, [matcher_kind]))

    def read_contents(self, kind: str) -> tuple[list[IndexedSong], list[bytes], list[Path]]:
        """Return the songs that ``kind`` describes, their descriptors, and the other paths."""
        with self._open_transaction() as database:
            copies: dict[str, list[IndexedFile]] = {}
            for file in _select_files(database):
                copies.setdefault(file.digest, []).append(file)
            rows = database.execute(
                "SELECT digest, title, artist, data FROM descriptions "
                "JOIN songs USING (digest) WHERE kind = ? ORDER BY digest",
                [kind],
            ).fetchall()
        songs, descriptors = [], []
        for digest, title, artist, data in rows:
            if files := copies.pop(digest, None):
                songs.append(IndexedSong(tuple(files), title, artist, bool(data)))
                descriptors.append(data)
        return songs, descriptors, [files[0].path for files in copies.values()]

    def add_files(self, rows: Iterable[tuple[IndexedFile, SongDescriptor | None]]) -> None:
        """Insert or update files. The descriptor is None if the song is already indexed."""
        with self._open_transaction(write=True) as database:
            for (path, digest, signature), descriptor in rows:
                if descriptor is not None:
                    kind, model_id, data, title, artist = descriptor
                    database.execute("REPLACE INTO songs VALUES (?, ?, ?)", (digest, title, artist))
                    statement = "REPLACE INTO descriptions VALUES (?, ?, ?, ?)"
                    database.execute(statement, (digest, kind, model_id, data))
                copies = database.execute("SELECT path FROM files WHERE digest = ?", [digest])
                moved = [row for row in copies if not os.path.exists(row[0])]
                database.executemany("DELETE FROM files WHERE path = ?", moved)
                file_row = os.fsencode(path), digest, " ".join(map(str, signature))
                database.execute("REPLACE INTO files VALUES (?, ?, ?)", file_row)

    def remove_files(self, paths: Iterable[Path]) -> None:
        """Delete the rows of ``paths``, and of every song that then has no file."""
        with self._open_transaction(write=True) as database:
            rows = [[os.fsencode(path)] for path in paths]
            database.executemany("DELETE FROM files WHERE path = ?", rows)
            for table in ("songs", "descriptions"):
                statement = f"DELETE FROM {table} WHERE digest NOT IN (SELECT digest FROM files)"
                database.execute(statement)


def _select_files(database: sqlite3.Connection) -> list[IndexedFile]:
    rows = database.execute("SELECT path, digest, stamp FROM files ORDER BY rowid DESC")
    return [
        IndexedFile(Path(os.fsdecode(path)), digest, StatSignature(*map(int, stamp.split())))
        for path, digest, stamp in rows
    ]
