"""The files of a results directory. docs/sweeps.md describes the format.

``current/`` holds the hashes that the latest runs saw, so a reader can identify stale results
without access to the plug-ins or the datasets.
"""

import json
import math
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from os.path import exists
from pathlib import Path
from typing import Any

from sepmelody.errors import FormatError
from sepmelody.evaluation.dataset import Dataset, DatasetItem
from sepmelody.evaluation.versioning import CodeVersion, hash_settings
from sepmelody.io.files import check_format_version, write_text
from sepmelody.outputs.directories import REFERENCES_MARKER_NAME, RUN_MANIFEST_NAME
from sepmelody.runtime.hashing import hash_files, hash_json
from sepmelody.runtime.paths import get_stat_signature

RESULTS_VERSION = 2
type Record = dict[str, Any]


class CorruptRecordError(FormatError):
    """A file in a results directory cannot be parsed. A rerun replaces it."""


def read_record(path: Path, **required_types: type) -> Record:
    try:
        record: Record = json.loads(path.read_bytes())
        check_format_version(path, record["format"], RESULTS_VERSION)
        for key, expected_type in required_types.items():
            if not isinstance(record.get(key), expected_type):
                raise ValueError(f"it has no {key}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CorruptRecordError(f"{path}: is not a sepmelody result ({error}).") from error
    return record


def read_optional_record(path: Path, **required_types: type) -> Record:
    """Return {} for a missing or corrupt file. A newer format version still raises."""
    with suppress(CorruptRecordError):
        return read_record(path, **required_types)
    return {}


def write_record(path: Path, record: Record) -> None:
    """Write strict JSON if it differs from the file's. A newer format version raises."""
    record = _to_strict_json({"format": RESULTS_VERSION, **record})
    if read_optional_record(path) != record:
        write_text(path, json.dumps(record, indent=1) + "\n")


def _to_strict_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def read_current_hashes(root: Path, name: str) -> dict[str, str]:
    """Return the latest hashes of ``name``: "environment", "code", or a dataset id."""
    return read_optional_record(root / "current" / name, digests=dict).get("digests", {})


def get_method_key(record: Mapping[str, Any]) -> str:
    """Return the key that holds the scored method in a config, a manifest or a result."""
    return "matcher" if "matcher" in record else "separator"


def get_file_prefix(track_name: str) -> str:
    return f"{_slugify(track_name)}-{hash_json(track_name)[:6]}"


def get_stems_directory(result_path: Path) -> Path:
    return result_path.with_suffix(".stems")


def get_references_directory(root: Path, dataset_id: str, result_path: Path) -> Path:
    return root / "references" / dataset_id / result_path.stem


def _slugify(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", text)[-60:]


@dataclass(eq=False)
class RunDirectory:
    """The stored results of one method, dataset and seed, under the results directory ``root``."""

    root: Path
    method_key: str  # "separator" or "matcher"
    name: str
    method_settings: Mapping[str, Any]  # with registered names as targets
    dataset: Dataset
    version: CodeVersion
    seed: int = 0
    overrides: Mapping[str, str] = field(default_factory=dict)  # the user's, within the method
    _track_hashes: dict[str, str] = field(default_factory=dict, init=False)

    @cached_property
    def header(self) -> Record:
        """The keys that the manifest and every result share."""
        settings = {self.method_key: self.method_settings, "dataset": self.dataset.settings}
        return {
            self.method_key: self.name,
            "dataset": self.dataset.name,
            "version": hash_json(self.version)[:12],
            "settings": settings | {"seed": self.seed},
        }

    @cached_property
    def id(self) -> str:
        """The directory's name, and the column ``setting_id``."""
        # The hash includes the names, because those that differ only outside ASCII share a slug.
        digest = hash_settings([self.name, self.dataset.name, self.header["settings"]])[:10]
        return f"{_slugify(self.name)}-{_slugify(self.dataset.name)}-{digest}"

    def write_manifest(
        self,
        tracks: Sequence[DatasetItem],
        eligible_tracks: Sequence[DatasetItem] = (),
        seen_in_training: Collection[str] = (),
    ) -> None:
        """List the ``tracks`` that should have results, and mark this code and data as current.

        The tracks of earlier runs of this version stay listed while they are eligible.
        """
        path = self.root / self.id / RUN_MANIFEST_NAME
        previous = read_optional_record(path, version=str, tracks=list)
        names = {track.name for track in tracks}
        eligible_names = {track.name for track in eligible_tracks or self.dataset.tracks}
        if previous.get("version") == self.header["version"]:
            names |= set(previous["tracks"]) & {track.name for track in eligible_tracks or tracks}
        self._update_track_hashes(names)
        for name, hashes in self.version._asdict().items():
            hashes = read_current_hashes(self.root, name) | hashes
            write_record(self.root / "current" / name, {"digests": hashes})
        details = {
            "created": previous.get("created") or time.time_ns(),
            "chosen": previous.get("chosen", {}) | dict(self.overrides),
            "tracks": sorted(names),
            "heard": sorted(names.intersection(seen_in_training)),
            "data": {name: self._track_hashes[name] for name in sorted(names)},
            "dataset_id": self.dataset.id,
            "dataset_size": len(self.dataset.tracks),
            "excluded": sorted({track.name for track in self.dataset.tracks} - eligible_names),
        }
        write_record(path, self.header | details | self.version._asdict())

    def _update_track_hashes(self, names: set[str]) -> None:
        """Rehash the tracks whose files changed, including those that only other runs list."""
        path = self.root / "current" / self.dataset.id
        record = read_optional_record(path, digests=dict, stamps=dict)
        hashes, signatures = record.get("digests", {}), record.get("stamps", {})
        for track in self.dataset.tracks:
            if track.name in names or track.name in hashes:
                key = self.dataset.get_content_key(track)
                stats = [[f.name, *get_stat_signature(f)] for f in track.files if exists(f)]
                signature = hash_json([stats, key])
                if track.name not in hashes or signatures.get(track.name) != signature:
                    digest = hash_files(track.files)
                    hashes[track.name] = (hash_json([digest, key]) if key else digest)[:12]
                    signatures[track.name] = signature
        write_record(path, {"digests": hashes, "stamps": signatures})
        self._track_hashes = hashes

    def get_result_path(self, track: DatasetItem) -> Path:
        """Return the result file of a track that :meth:`write_manifest` has listed."""
        name = f"{get_file_prefix(track.name)}-{self._track_hashes[track.name]}.json"
        return self.root / self.id / self.header["version"] / name

    def read_result(self, track: DatasetItem) -> Record:
        return read_optional_record(self.get_result_path(track), status=str)

    def write_result(self, track: DatasetItem, result: Record) -> None:
        """Write a track's ``status``, with its ``scores`` or its ``error``."""
        shared = {"seed": self.seed, "versions": self.version.environment, **self.header}
        write_record(self.get_result_path(track), {"track": track.name, **result, **shared})

    def prepare_references_directory(self, track: DatasetItem) -> Path:
        """Return the directory for a track's reference stems, marked so that datasets skip it."""
        path = get_references_directory(self.root, self.dataset.id, self.get_result_path(track))
        if not (marker := path.parent / REFERENCES_MARKER_NAME).exists():
            write_text(marker, "")
        return path
