"""Report exports. The user names these files, so a conflict is an error and not a backup."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from sepmelody.errors import OutputError
from sepmelody.io.files import write_bytes
from sepmelody.migrations.output_directory import V1_EXPORT_DIRECTORY, read_v1_export_hashes
from sepmelody.outputs.manifest import Group, Manifest, ManifestEntry, lock_manifest
from sepmelody.runtime.hashing import hash_file
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import PathName


def check_export_path(path: PathName) -> None:
    """Raise OutputError unless ``path`` is missing, empty or an unmodified export."""
    target = Path(os.path.realpath(expand_user_path(path)))
    _hash_replaceable_export(path, target, Manifest.read(target.parent))


def write_export(path: PathName, data: bytes) -> None:
    """Apply :func:`check_export_path`, write ``data`` atomically, and list it in the manifest."""
    target = Path(os.path.realpath(expand_user_path(path)))
    with lock_manifest(target.parent) as manifest:
        # Both versions are listed first, so the file stays replaceable if the process is killed.
        previous_hash = _hash_replaceable_export(path, target, manifest)
        manifest.files[target.name] = ManifestEntry(
            Group.EXPORT, hashlib.sha256(data).hexdigest()[:16], previous_file_hash=previous_hash
        )
        manifest.write(target.parent)
        write_bytes(target, data)
        shutil.rmtree(target.parent / V1_EXPORT_DIRECTORY, ignore_errors=True)


def _hash_replaceable_export(path: PathName, target: Path, manifest: Manifest) -> str | None:
    """Return the hash of the export at ``target``, or None if it is missing or empty.

    Adds the exports of earlier releases to ``manifest``. Errors name ``path``.
    """
    for name, (previous_hash, file_hash) in read_v1_export_hashes(target.parent).items():
        v1_entry = ManifestEntry(Group.EXPORT, file_hash, previous_file_hash=previous_hash)
        manifest.files.setdefault(name, v1_entry)
    entry, cause = manifest.files.get(target.name), "exists, and is not known as an earlier export"
    with suppress(OSError):
        if not target.exists() or (target.is_file() and not target.stat().st_size):
            return None
        if entry and entry.group == Group.EXPORT:
            if (current_hash := hash_file(target)) in (entry.file_hash, entry.previous_file_hash):
                return current_hash
            cause = "has been edited since it was exported"
    raise OutputError(f"{path} {cause}, so it is not replaced. Use another name, or move the file.")
