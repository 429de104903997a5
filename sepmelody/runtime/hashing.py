"""Truncated SHA-256 hashes of files and configurations."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from sepmelody.runtime.paths import StatSignature, get_stat_signature

_HEX_DIGITS = 16


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_HEX_DIGITS]


def hash_file(path: Path) -> str:
    return _hash_file_cached(path.absolute(), get_stat_signature(path))


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the names and contents of ``paths``. An unreadable file contributes only its name."""
    entries = []
    for path in paths:
        try:
            entries.append([path.name, hash_file(path)])
        except OSError:  # the code that loads the file reports the error
            entries.append([path.name, ""])
    return hash_json(entries)


@lru_cache(maxsize=1 << 16)
def _hash_file_cached(path: Path, signature: StatSignature) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_HEX_DIGITS]


def flatten_config(config: Mapping[str, Any] | list[Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of a nested ``config``, keyed by their dotted paths."""
    leaves: dict[str, Any] = {}
    for key, value in config.items() if isinstance(config, Mapping) else enumerate(config):
        name = f"{prefix}{key}"
        is_nested = isinstance(value, Mapping | list)
        leaves |= flatten_config(value, f"{name}.") if is_nested else {name: value}
    return leaves
