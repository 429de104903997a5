"""File primitives: atomic writes, format versions, tensor files and media suffixes."""

import json
import os
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
lazy import fcntl

lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.torch import save as serialize_tensors
lazy from torch import Tensor

from sepmelody.errors import FormatError, OutputError
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import PathName

PARTIAL_SUFFIX = ".partial"
PARTIAL_PATTERN = f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"
_RENAME_RETRY_DELAYS_S = (0.05, 0.1, 0.25, 0.5, 1, 1, 2)
MEDIA_SUFFIXES = frozenset(
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv "
    ".mov .mp2 .mp3 .mp4 .mpeg .mpg .oga .ogg .ogv .opus .rf64 .w64 .wav .wave .webm .wma .wmv "
    ".wv".split()
)


def has_media_suffix(path: Path) -> bool:
    # On non-native file systems, macOS stores each file's attributes in a "._name" file.
    return path.suffix.lower() in MEDIA_SUFFIXES and not path.name.startswith("._")


def replace_surrogates(text: str) -> str:
    """Replace the surrogate escapes that an undecodable file name contains with "?"."""
    return text.encode("utf-8", "replace").decode()


def make_partial_path(directory: Path) -> Path:
    """Return a unique, hidden path in ``directory`` that matches ``PARTIAL_PATTERN``."""
    return directory / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"


@contextmanager
def reserve_temporary_path(sibling: Path) -> Iterator[Path]:
    """Yield an unused path in the directory of ``sibling``, and delete that file on exit."""
    path = make_partial_path(sibling.parent)
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


@contextmanager
def translate_write_errors(target: object) -> Iterator[None]:
    """Convert OSError to an OutputError that names ``target``."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write {target}: {error.strerror or error}.") from error


@contextmanager
def write_atomically(path: PathName) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to ``path`` unless the block raises."""
    path = expand_user_path(path)
    with translate_write_errors(path), reserve_temporary_path(path) as partial_path:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial_path
        sync_file(partial_path)
        replace_file(partial_path, path)


def sync_file(path: Path) -> None:
    """Flush ``path`` to disk, so that a power failure after a rename cannot leave it empty."""
    with path.open("rb+") as file:
        if sys.platform == "darwin":  # its fsync does not flush the drive's cache
            with suppress(OSError):  # some file systems do not support F_FULLFSYNC
                fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)
                return
        os.fsync(file.fileno())


def replace_file(source: Path, target: Path) -> None:
    """Rename atomically. Windows denies this while a reader has either file open, so retry."""
    for delay_s in _RENAME_RETRY_DELAYS_S if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(delay_s)
    os.replace(source, target)


def write_bytes(path: PathName, data: bytes) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(data)


def write_text(path: PathName, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "replace"))


def check_format_version(path: object, version: int, max_version: int) -> None:
    if version > max_version:
        raise FormatError(
            f"{path}: has format version {version}, from a newer sepmelody; this release reads "
            f"up to {max_version}. Upgrade sepmelody."
        )


def save_tensors(
    path: PathName,
    content_type: str,
    version: int,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, Any],
) -> None:
    """Write a safetensors file atomically, with the other arguments as JSON in its header."""
    header = json.dumps({"kind": content_type, "version": version, **metadata})
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, serialize_tensors(cpu_tensors, {"sepmelody": header}))


def load_tensors(
    path: PathName, content_type: str, max_version: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and metadata that :func:`save_tensors` wrote. No code is executed."""
    if os.path.isdir(expand_user_path(path)):
        raise FormatError(f"{path}: is a directory, not a file of sepmelody {content_type}.")
    try:
        with safe_open(expand_user_path(path), "pt") as file:
            metadata = json.loads((file.metadata() or {}).get("sepmelody", "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, SafetensorError) as error:
        cause = f"cannot be opened as sepmelody {content_type} ({error})"
        raise FormatError(f"{path}: {cause}.") from error
    if (stored_type := metadata.pop("kind", "other tensors")) != content_type:
        raise FormatError(f"{path}: contains {stored_type}, not sepmelody {content_type}.")
    check_format_version(path, metadata.pop("version"), max_version)
    return tensors, metadata
