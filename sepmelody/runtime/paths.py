"""Path expansion and file change detection."""

import os
from pathlib import Path
from typing import NamedTuple

from sepmelody.errors import SettingsError


class StatSignature(NamedTuple):
    """File metadata that changes on every write. If it is unchanged, cached results are valid."""

    size: int
    mtime_ns: int
    ctime_ns: int


def get_stat_signature(path: Path) -> StatSignature:
    status = path.stat()
    return StatSignature(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand ``~``. Reject an empty ``path``, which usually comes from an unset shell variable."""
    if not os.fspath(path):
        raise SettingsError('A path is empty. Use "." for the current directory.')
    return Path(os.path.expanduser(path))
