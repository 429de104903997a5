"""In-memory conversion of the run manifests that earlier releases stored.

Format 1 records no dataset id, code hashes or track hashes. Early format 2 manifests hash each of
the package's modules under ``code``, and have no ``environment``.
"""

from collections.abc import Mapping
from pathlib import Path

from sepmelody.evaluation.store import Record, get_file_prefix, get_method_key
from sepmelody.evaluation.versioning import hash_settings

SUPERSEDED_SUFFIX = ".superseded"  # format 1 gave it to the result for a track's previous files


def upgrade_manifests(manifests: Mapping[Path, Record]) -> None:
    """Add the missing keys to each run directory's manifest, in place.

    An old manifest has no environment to compare, so it is ``outdated`` if a newer one is present.
    """
    has_environment = any("environment" in manifest for manifest in manifests.values())
    for manifest in manifests.values():
        if "environment" not in manifest:
            manifest.update(environment={}, outdated=has_environment)
    format_1 = {path: manifest for path, manifest in manifests.items() if "code" not in manifest}
    for manifest in format_1.values():
        key = get_method_key(manifest)
        versions = {m["version"] for m in format_1.values() if m.get(key) == manifest[key]}
        manifest.update(created=0, chosen={}, heard=[], code={})
        manifest["outdated"] = len(format_1) < len(manifests) or len(versions) > 1
        # Track hashes are the same in both formats, and query hashes are not.
        name, settings = manifest["dataset"], manifest["settings"]["dataset"]
        identity = [name, settings | {"_target_": name}] if key == "separator" else settings
        manifest["dataset_id"] = hash_settings(identity)
    _infer_track_hashes(format_1)


def _infer_track_hashes(manifests: Mapping[Path, Record]) -> None:
    """Take each track's current hash from the name of its most recent result file."""
    files = sorted(
        (path.stat().st_mtime_ns, manifest["dataset_id"], *path.stem.rpartition("-"))
        for directory, manifest in manifests.items()
        for path in (directory / manifest["version"]).glob("[!.]*.json")
    )
    latest = {(dataset_id, prefix): track_hash for _, dataset_id, prefix, _, track_hash in files}
    for manifest in manifests.values():
        dataset_id, names = manifest["dataset_id"], manifest["tracks"]
        manifest["data"] = {n: latest.get((dataset_id, get_file_prefix(n)), "") for n in names}
