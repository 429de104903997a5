"""Jobs built from resolved configs: scoring a method on a dataset, or training."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sepmelody.errors import DatasetError, SettingsError
from sepmelody.evaluation.dataset import Dataset, has_official_split, normalize_dataset_settings
from sepmelody.evaluation.store import Record, RunDirectory, get_method_key
from sepmelody.evaluation.training_overlap import (
    exclude_training_tracks,
    find_seen_queries,
    find_seen_tracks,
)
from sepmelody.evaluation.versioning import compute_code_version
from sepmelody.metrics.registry import Metric, find_default_objective
from sepmelody.runtime.device import resolve_device
from sepmelody.runtime.hashing import flatten_config, hash_json
from sepmelody.runtime.paths import expand_user_path
from sepmelody.separation.registry import list_separators
from sepmelody.settings import TrainSettings
from sepmelody.sweeps import configs
from sepmelody.transcription.lyrics import acoustic
from sepmelody.transcription.lyrics.aligner import require_lyrics_extra
lazy from sepmelody.training.train import train

log = logging.getLogger(__name__)


class Job:
    """A separator or matcher with its tracks. Construction validates, and runs nothing."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        _validate_numbers(config)
        self.config = config
        key = get_method_key(config)
        dataset = build_dataset(config)
        if bool(dataset.songs) != (key == "matcher"):
            raise SettingsError(
                f"The dataset {dataset.name} cannot be used with a {key}. "
                "Use --config-name search for datasets of queries, and only for them."
            )
        settings = dict(config[key])
        parameters = inspect.signature(configs.import_target(settings)).parameters
        if "seed" in parameters:
            settings.setdefault("seed", config["seed"])
        task_keys = (settings.keys() - parameters) & set(configs.TASK_KEYS)
        self.task_options = {k: settings[k] for k in task_keys}
        arguments = {k: v for k, v in settings.items() if k not in self.task_options}
        self.method = configs.build_object(arguments)
        modules = _find_separator_modules(settings) if key == "matcher" else []
        if self.task_options.get("lyrics"):
            require_lyrics_extra()
            modules.append(acoustic.__name__)  # for the versions of the libraries that it imports
        self._eligible_tracks = dataset.tracks
        if key == "matcher":
            self._seen_tracks = find_seen_queries(self.method, dataset)
        else:
            self._check_training_overlap(dataset)
        selection = config["tracks"], config["limit"]
        self.tracks = dataset.select_tracks(self._eligible_tracks, *selection)
        self.shard = self.tracks[config["shard"] :: config["shards"]]
        version = compute_code_version({key: settings, "data": config["dataset"]}, modules)
        method = key, str(config["names"][key]), configs.substitute_registered_names(settings)
        root, seed = _get_results_directory(config), config["seed"]
        self.run = RunDirectory(root, *method, dataset, version, seed, config["overrides"])
        targets = {k: v for k, v in flatten_config(settings).items() if k.endswith("_target_")}
        self.plugin_keys = {k for k, v in targets.items() if not v.startswith("sepmelody.")}
        self.failure_count: int | None = None  # None until the job has run

    def _check_training_overlap(self, dataset: Dataset) -> None:
        needs_melody = any(map(self.task_options.get, ("notes", "lyrics", "voices", "melody_only")))
        self._seen_tracks = find_seen_tracks(self.method, dataset.tracks, needs_melody=needs_melody)
        loader = configs.import_target(self.config["dataset"])
        if not (self.config["include_trained"] or has_official_split(loader)):
            self._eligible_tracks = exclude_training_tracks(self.method, dataset.tracks)
        if not self._eligible_tracks:
            raise DatasetError(
                f"All {len(dataset.tracks)} tracks, or their singers, are in the weights' training "
                "data. To score them anyway, set include_trained=true."
            )

    @cached_property
    def device(self) -> torch.device:
        """Shards are distributed over the machine's GPUs, unless the config names one."""
        device = resolve_device(self.config["device"])
        if device.type == "cuda" and device.index is None and self.config["shards"] > 1:
            return torch.device("cuda", self.config["shard"] % torch.cuda.device_count())
        return device

    def write_manifest(self) -> None:
        self.run.write_manifest(self.tracks, self._eligible_tracks, self._seen_tracks)

    def __str__(self) -> str:
        text = f"{self.run.id}: {len(self.tracks)} tracks"
        if excluded_count := len(self.run.dataset.tracks) - len(self._eligible_tracks):
            text += f", excluding {excluded_count} that the weights were trained on"
        if seen_count := sum(track.name in self._seen_tracks for track in self.tracks):
            text += f", {seen_count} of them marked heard_in_training"
        return text


def compute_objective(results: Sequence[Record], metric_name: str | None) -> float:
    """Aggregate a metric over the tracks that have it, as a report does; NaN if none has.

    Without ``metric_name``, return the headline metric, negated if lower is better.
    """
    scores = [dict(result.get("scores", {})) for result in results]
    for track_scores in scores:  # museval's NaN for silence would let a trial skip difficult tracks
        for name in [name for name, value in track_scores.items() if value is None]:
            track_scores[name] = track_scores.get(f"{name}_strict")
    columns = {name for values in scores for name, value in values.items() if value is not None}
    metric = Metric(metric_name) if metric_name else find_default_objective(columns)
    if metric is None or not results:
        return np.nan
    if not any(metric.column in values for values in scores):
        names = ", ".join(sorted(columns))
        raise SettingsError(f"No track has the metric {metric_name}. Use one of: {names}.")
    values = np.array([track_scores.get(metric.column) for track_scores in scores], float)
    durations_s = np.array([result.get("duration_s") for result in results], float)
    if not (is_scored := ~np.isnan(values)).any():
        return np.nan
    objective = float(metric.aggregate_scores(values[is_scored], durations_s[is_scored]))
    return objective if metric_name else metric.sign * objective


def build_dataset(config: Mapping[str, Any]) -> Dataset:
    settings = normalize_dataset_settings(config["dataset"])
    arguments: dict[str, Any] = {"_partial_": False} | settings
    loader = configs.import_target(settings)
    split = None if has_official_split(loader) else arguments.pop("split", None)
    name = str(config["names"]["dataset"])
    stored_settings = configs.substitute_registered_names(settings)
    return Dataset.from_items(name, stored_settings, configs.build_object(arguments), split)


def check_training(config: Mapping[str, Any]) -> str:
    """Validate a training config, and return its one-line summary."""
    TrainSettings(**config["training"])
    return f"Training on {len(build_dataset(config).tracks)} tracks"


def run_training(config: Mapping[str, Any]) -> None:
    """Call ``train`` with the config's matching keys, in a directory named by the settings."""
    parameters = inspect.signature(train).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    options = {name: config[name] for name in names if config.get(name) not in (None, [])}
    # A job resumes in the same directory if only these change. `cascade` counts only when true, so
    # that directories from releases without it keep their names.
    ignored = ["minutes", "compile", "allow_worse"]
    ignored += [] if config["training"]["cascade"] else ["cascade"]
    settings = {key: value for key, value in config["training"].items() if key not in ignored}
    settings["learning_rate"] = TrainSettings(**config["training"]).get_learning_rate(
        is_fine_tuning=config["start_from"] is not None
    )
    identity = [settings, normalize_dataset_settings(config["dataset"]), config["start_from"]]
    identity += [[k, v] for k, v in options.items() if k not in ("device", "cache", "start_from")]
    directory = _get_results_directory(config) / f"train-{hash_json(identity)[:10]}"
    tracks = build_dataset(config).tracks
    objects = {k: configs.build_object(v) for k, v in options.items()}
    log.info("Wrote %s", train(tracks, directory, TrainSettings(**config["training"]), **objects))


def _get_results_directory(config: Mapping[str, Any]) -> Path:
    if not str(config["results"] or "").strip():
        raise SettingsError("results is empty. Name a directory for the results.")
    return expand_user_path(str(config["results"])).absolute()


def _validate_numbers(config: Mapping[str, Any]) -> None:
    shard, shard_count, seed = config["shard"], config["shards"], config["seed"]
    if not (isinstance(shard, int) and isinstance(shard_count, int) and 0 <= shard < shard_count):
        raise SettingsError(f"Expected 0 <= shard < shards, got {shard} and {shard_count}.")
    if not (isinstance(seed, int) and 0 <= seed < 2**32):
        raise SettingsError(f"seed is {seed!r}. Use an integer from 0 to {2**32 - 1}.")


def _find_separator_modules(matcher_settings: Mapping[str, Any]) -> list[str]:
    """Return the module of a matcher's separator, given by registered name or by import path."""
    name = str(matcher_settings.get("separator"))
    target = entry.target if (entry := list_separators().get(name)) else name
    match = re.fullmatch(r"(\w[\w.]*):[\w.]+", target) or re.fullmatch(r"(\w[\w.]*)\.\w+", target)
    return [match[1]] if match else []
