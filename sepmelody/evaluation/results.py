"""Loading a results directory as a table."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import pandas as pd

from sepmelody.errors import FormatError
from sepmelody.evaluation import store
from sepmelody.evaluation.labels import (
    NamedConfig,
    compute_sort_keys,
    find_varied_settings,
    format_label,
)
from sepmelody.evaluation.versioning import hash_settings
from sepmelody.metrics.registry import METRIC_PREFIXES
from sepmelody.migrations.results import SUPERSEDED_SUFFIX, upgrade_manifests
from sepmelody.outputs.directories import RUN_MANIFEST_NAME
from sepmelody.runtime.hashing import flatten_config, hash_json
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import PathName

log = logging.getLogger(__name__)
_MANIFEST_TYPES = {"dataset": str, "version": str, "settings": dict, "tracks": list}
_DETAIL_COLUMNS = ("duration_s", "error", "device", "version")
_EMPTY_ROW = {"notes": "", **dict.fromkeys([*_DETAIL_COLUMNS, "stems", "reference"])}


def load_results(
    out: PathName, *, superseded: bool = False, setting_id: str | None = None
) -> pd.DataFrame:
    """Return one row per track and setting of the results directory ``out``.

    ``status`` is done, failed, missing or stale. A row is stale, and has no scores, once a later
    run has seen a change to its plug-in, weights file or audio. ``superseded`` adds those scores
    under separate labels. Results from another version of sepmelody or of a library keep their
    scores, and their ``setting`` shows the version. Scores and settings (``separator.rank``) are
    columns. ``setting_id`` selects one setting.
    """
    root = expand_user_path(out)
    runs = _read_runs(root)
    if not runs:
        raise FormatError(f"{root} holds no results. Give the directory that results= named.")
    if not superseded:  # a rerun under changed defaults goes to a new directory
        rerun = {run.command_hash for run in runs if not (run.is_stale or run.is_outdated)}
        runs = [run for run in runs if not (run.is_stale and run.command_hash in rerun)]
    read_track_hashes = cache(partial(store.read_current_hashes, root))
    table = pd.DataFrame(
        row
        for run in _label_runs(runs)
        if setting_id in (None, run.directory.name)
        for row in run.read_rows(read_track_hashes(run.manifest["dataset_id"]), superseded)
    )
    if table.empty:
        raise FormatError(f"{root} holds no results of the setting {setting_id}.")
    scores = [name for name in table if name.startswith(METRIC_PREFIXES)]
    table[scores] = table[scores].astype(float)
    # Per dataset: its size, and the tracks that were excluded as training data.
    selections: dict[str, store.Record] = table.attrs.setdefault("selections", {})
    for run in runs:
        selection = selections.setdefault(run.labels["dataset"], {"size": 0, "excluded": []})
        selection["size"] = max(selection["size"], run.manifest.get("dataset_size", 0))
        selection["excluded"] = sorted({*selection["excluded"], *run.manifest.get("excluded", ())})
    return table[list(dict.fromkeys(["dataset", "setting", "track", "status", *scores, *table]))]


class _StoredRun:
    def __init__(self, directory: Path, manifest: store.Record, current: store.Record) -> None:
        def has_changed(name: str) -> bool:
            return any(current[name].get(k, value) != value for k, value in manifest[name].items())

        self.directory, self.manifest = directory, manifest
        self.is_stale = has_changed("code")
        self.is_outdated = has_changed("environment") or manifest.get("outdated", False)
        self.method_key = store.get_method_key(manifest)
        self.seed = manifest["settings"]["seed"]
        command = [manifest[key] for key in (self.method_key, "dataset_id", "chosen")]
        self.command_hash = hash_json([*command, self.seed])
        self.labels: dict[str, str] = {}

    def read_rows(self, current_hashes: dict[str, str], superseded: bool) -> Iterator[store.Record]:
        manifest, version = self.manifest, self.manifest["version"]
        shared = {**self.labels, self.method_key: manifest[self.method_key]}
        shared |= {"setting_id": self.directory.name} | flatten_config(manifest["settings"])
        paths_by_prefix = defaultdict(list)
        current_paths = set()
        for path in sorted((self.directory / version).glob("[!.]*.json")):
            paths_by_prefix[path.name.rpartition("-")[0]].append(path)
        for name in manifest["tracks"]:
            paths = paths_by_prefix[store.get_file_prefix(name)]
            row = {"status": "stale" if paths else "missing", **_EMPTY_ROW, "version": version}
            for path in () if self.is_stale else paths:
                if path.stem.endswith(current_hashes.get(name) or manifest["data"][name]):
                    row |= self._read_row(path)
                    current_paths.add(path)
            yield shared | row | {"track": name, "heard_in_training": name in manifest["heard"]}
        for path in sorted(self.directory.glob("*/[!.]*")) if superseded else ():
            if path.suffix not in (".json", SUPERSEDED_SUFFIX) or path in current_paths:
                continue
            if "track" in (row := self._read_row(path)):
                has_current_code = path.parent.name == version and not self.is_stale
                has_old_data = has_current_code or path.suffix == SUPERSEDED_SUFFIX
                suffix = f" ({'old data, ' * has_old_data}version {path.parent.name})"
                row |= {key: self.labels[key] + suffix for key in ("setting", "variant")}
                yield shared | row | {"heard_in_training": row["track"] in manifest["heard"]}

    def _read_row(self, path: Path) -> store.Record:
        try:
            result = store.read_record(path, track=str, status=str)
        except store.CorruptRecordError as error:
            return _EMPTY_ROW | {"status": "failed", "error": f"{error} Run it again."}
        stems = Path(result.get("stems") or store.get_stems_directory(path))
        root, dataset_id = self.directory.parent, self.manifest["dataset_id"]
        references = store.get_references_directory(root, dataset_id, path)
        return build_row(result) | {
            "stems": str(stems) if stems.exists() else None,
            "reference": str(references) if references.is_dir() else None,
        }


def build_row(result: store.Record) -> store.Record:
    """Flatten one track's result into a table row."""
    details = {key: result.get(key) for key in ("track", "status", *_DETAIL_COLUMNS, "stems")}
    return details | result.get("scores", {}) | {"notes": " ".join(result.get("notes", []))}


def _read_runs(root: Path) -> list[_StoredRun]:
    manifests = {}
    for path in sorted(root.glob(f"*/{RUN_MANIFEST_NAME}")):
        try:
            manifests[path.parent] = store.read_record(path, **_MANIFEST_TYPES)
        except store.CorruptRecordError as error:
            log.warning("%s That setting is omitted until it is run again.", error)
    upgrade_manifests(manifests)
    current = {name: store.read_current_hashes(root, name) for name in ("environment", "code")}
    runs = [_StoredRun(directory, manifest, current) for directory, manifest in manifests.items()]
    return sorted(runs, key=lambda run: run.manifest["created"])


def _label_runs(runs: Sequence[_StoredRun]) -> list[_StoredRun]:
    """Set each run's ``labels``, and return the runs in table order."""
    datasets, methods = [], []
    overrides: dict[str, dict[str, str]] = defaultdict(dict)
    for run in runs:
        manifest, key = run.manifest, run.method_key
        configs = manifest["settings"]
        settings = {k: v for k, v in configs["dataset"].items() if k != "_target_"}
        datasets.append(NamedConfig(manifest["dataset"], settings))
        name = manifest[key] + f" (version {manifest['version']})" * run.is_outdated
        settings = {k: v for k, v in configs[key].items() if (k, v) != ("seed", run.seed)}
        # A method has one label, however its overrides were typed for each dataset and seed.
        shared_overrides = overrides[hash_settings([name, settings])]
        shared_overrides.update(manifest["chosen"])
        methods.append(NamedConfig(name, settings, shared_overrides))
    varied_datasets, varied_methods = find_varied_settings(datasets), find_varied_settings(methods)
    variants = [format_label(m.name, v) for m, v in zip(methods, varied_methods, strict=True)]
    seeds = defaultdict(set)
    for run, variant in zip(runs, variants, strict=True):
        seeds[variant].add(run.seed)
    for index, (run, variant) in enumerate(zip(runs, variants, strict=True)):
        name, varied = datasets[index].name, dict(varied_datasets[index])
        run.labels = {
            "dataset": format_label(varied.pop("root", name) if name == "folder" else name, varied),
            "setting": variant + f" seed={run.seed}" * (len(seeds[variant]) > 1),
            "variant": variant,
            "varied": format_label("", varied_methods[index]),
        }
    by_dataset = compute_sort_keys(datasets, varied_datasets)
    by_method = compute_sort_keys(methods, varied_methods)
    order = sorted(range(len(runs)), key=lambda i: (by_dataset[i], by_method[i], runs[i].seed))
    return [runs[index] for index in order]
