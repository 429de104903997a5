"""Input discovery, the output directory of each input, and the reusable files in it."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from sepmelody.errors import FormatError
from sepmelody.io.files import PARTIAL_SUFFIX, has_media_suffix, translate_write_errors
from sepmelody.migrations.output_directory import (
    V1_MARKER_PREFIX,
    find_untracked_outputs,
    matches_v1_source,
)
from sepmelody.outputs.manifest import (
    LOCK_NAME,
    MANIFEST_NAME,
    STEM_NAMES,
    Manifest,
    Provenance,
    StoredStems,
    hash_source_file,
    lock_manifest,
)
from sepmelody.runtime.paths import expand_user_path
from sepmelody.settings import FORMATS

log = logging.getLogger(__name__)
RUN_MANIFEST_NAME = "plan"  # identifies a sweep's run directory
REFERENCES_MARKER_NAME = ".sepmelody-references"  # identifies a sweep's copies of reference stems
_MAX_NAME_BYTES = 255
_UNNUMBERED_NAME_COUNT = 3  # "song", "song (parent)" and "song (parent, mp3)"


class InputFile(NamedTuple):
    """A file that a command tries to open as audio."""

    path: Path
    is_required: bool  # named explicitly or has a media suffix: a failure to open it is an error


def find_inputs(paths: Iterable[Path], output_directory: Path) -> list[InputFile]:
    """Expand the directories among ``paths`` recursively, omitting duplicates and outputs."""
    inputs: dict[str, InputFile] = {}
    for path in map(expand_user_path, paths):
        if os.path.isdir(path):
            for input_file in _walk_directory(path, {os.path.realpath(output_directory)}):
                inputs.setdefault(os.path.realpath(input_file.path), input_file)
        else:
            inputs[os.path.realpath(path)] = InputFile(path, True)
    return list(inputs.values())


def _walk_directory(directory: Path, visited: set[str]) -> Iterator[InputFile]:
    visited.add(os.path.realpath(directory))
    try:
        names = sorted(set(os.listdir(directory)) - list_output_names(directory))
    except OSError:
        yield InputFile(directory, True)  # reported when it fails to open
        return
    for path in map(directory.joinpath, names):
        if not os.path.isdir(path):
            if os.path.isfile(path) or has_media_suffix(path):
                yield InputFile(path, has_media_suffix(path))
        elif os.path.realpath(path) not in visited:
            yield from _walk_directory(path, visited)


def list_output_names(directory: Path) -> set[str]:
    """Return the names that sepmelody wrote in ``directory``: all, if a song or sweep owns it."""
    names = set(os.listdir(directory))
    if _is_sweep_output(Path(os.path.abspath(directory))):
        return names
    try:
        manifest = Manifest.read(directory) if MANIFEST_NAME in names else Manifest()
    except FormatError:
        return names
    if manifest.source or any(name.startswith(V1_MARKER_PREFIX) for name in names):
        return names
    partials = {name for name in names if name.startswith(".") and name.endswith(PARTIAL_SUFFIX)}
    outputs = manifest.files or find_untracked_outputs(directory)
    return {*outputs, MANIFEST_NAME, LOCK_NAME, *partials} & names


def _is_sweep_output(directory: Path) -> bool:
    if directory.suffix == ".stems":
        return os.path.isfile(directory.parent.parent / RUN_MANIFEST_NAME)
    return os.path.exists(directory.parent / REFERENCES_MARKER_NAME)


@contextmanager
def claim_directory(
    source_path: Path, output_root: Path, input_directories: Collection[Path] = ()
) -> Iterator[Path]:
    """Yield the directory under ``output_root`` that belongs to ``source_path``, or an unused one.

    ``input_directories`` are never claimed. A directory that has no outputs on exit is removed.
    """
    with translate_write_errors(f"in {output_root}"):
        output_root.mkdir(parents=True, exist_ok=True)
        candidates = chain(
            _find_claimed_directories(source_path, output_root),
            map(output_root.joinpath, _generate_names(source_path)),
        )
        directory = next(
            candidate
            for candidate in candidates
            if candidate.resolve() not in input_directories and _try_claim(candidate, source_path)
        )
    try:
        yield directory
    finally:
        with suppress(OSError):
            if set(os.listdir(directory)) <= {MANIFEST_NAME, LOCK_NAME}:
                for name in (MANIFEST_NAME, LOCK_NAME):
                    (directory / name).unlink(missing_ok=True)
                directory.rmdir()


def _find_claimed_directories(source_path: Path, output_root: Path) -> Iterator[Path]:
    for index, name in enumerate(_generate_names(source_path)):
        if index >= _UNNUMBERED_NAME_COUNT and not os.path.lexists(output_root / name):
            return
        if Manifest.read(output_root / name).is_corrupt:
            message = "%s cannot be parsed, so its directory is left unchanged and is not reused."
            log.warning(message, output_root / name / MANIFEST_NAME)
        elif _belongs_to_source(output_root / name, source_path):
            yield output_root / name


def _generate_names(source_path: Path) -> Iterator[str]:
    """Yield an infinite sequence of directory names, in order of preference."""
    parent, extension = Path(os.path.abspath(source_path)).parent.name, source_path.suffix[1:]
    # Windows strips trailing spaces and dots from directory names.
    plain_name = source_path.stem.rstrip(" .") if os.name == "nt" else source_path.stem
    if plain_name.strip("."):
        yield plain_name
    numbered = (f"{parent}, {index}" for index in count(2))
    for qualifier in chain([parent, f"{parent}, {extension}"], numbered):
        stem, suffix = source_path.stem, f" ({qualifier[-40:]})"
        while len(os.fsencode(stem + suffix)) > _MAX_NAME_BYTES:
            stem = stem[:-1]
        yield stem + suffix


def _try_claim(directory: Path, source_path: Path) -> bool:
    def is_available() -> bool:
        is_empty = set(os.listdir(directory)) <= {LOCK_NAME}
        return is_empty or _belongs_to_source(directory, source_path)

    with suppress(FileExistsError):
        directory.mkdir()
    # A directory without a lock file may be the user's, so none is created unless it is available.
    if not directory.is_dir() or not ((directory / LOCK_NAME).exists() or is_available()):
        return False
    with lock_manifest(directory) as manifest:
        if not is_available():
            return False
        manifest.set_source(source_path, directory)
        manifest.write(directory)
        return True


def _belongs_to_source(directory: Path, source_path: Path) -> bool:
    """Match by path, or by content if the recorded source file has been moved."""
    if (source := Manifest.read(directory).source) is None:
        return matches_v1_source(directory, source_path)
    recorded_path = source.locate(directory)
    if os.path.exists(recorded_path) and os.path.exists(source_path):
        return recorded_path.samefile(source_path)
    is_same_content = bool(source.file_hash) and source.file_hash == hash_source_file(source_path)
    return is_same_content or recorded_path == source_path.resolve()


def find_stored_stems(directory: Path, source_path: Path) -> StoredStems | None:
    """Return the unmodified stems of ``source_path``, preferring lossless formats."""
    for format in FORMATS:
        names = [f"{stem}.{format}" for stem in STEM_NAMES]
        if provenance := _find_provenance(directory, source_path, names):
            return StoredStems(directory / names[0], directory / names[1], provenance)
    return None


def is_up_to_date(
    directory: Path, source_path: Path, provenance: Provenance, names: Iterable[str]
) -> bool:
    """Return whether a run with ``provenance`` would reproduce the existing files ``names``."""
    is_reproducible = bool(provenance.inputs_hash)
    return is_reproducible and _find_provenance(directory, source_path, names) == provenance


def _find_provenance(directory: Path, source_path: Path, names: Iterable[str]) -> Provenance | None:
    """Return the provenance that ``names`` share, if all are unmodified and of ``source_path``."""
    manifest = Manifest.read(directory)
    if not (source := manifest.source) or source.file_hash != hash_source_file(source_path):
        return None
    provenances = set()
    for name in names:
        entry, path = manifest.files.get(name), directory / name
        if not (entry and entry.song_hash == source.song_hash and entry.matches_file(path)):
            return None
        provenances.add(entry.provenance)
    return provenances.pop() if len(provenances) == 1 else None
