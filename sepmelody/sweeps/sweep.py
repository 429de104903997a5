"""The Hydra entry points: the preflight check, the task function, and :func:`benchmark`."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import CompactHydraException, HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue
lazy from pandas import DataFrame

from sepmelody.errors import SepmelodyError, SettingsError
from sepmelody.evaluation.store import get_method_key
from sepmelody.runtime.hashing import hash_json
from sepmelody.sweeps.configs import get_config_directory, register_configs
from sepmelody.sweeps.job import Job, check_training, compute_objective, run_training
from sepmelody.sweeps.runner import run_jobs
from sepmelody.types import PathName
lazy from sepmelody.evaluation.results import load_results

log = logging.getLogger(__name__)
# The jobs that Hydra will pass to this process one by one, by config hash. The first call runs all
# of them, so that they share the work on each track.
_planned_jobs: dict[str, Job] = {}


def resolve_config(config: DictConfig, hydra: Any) -> dict[str, Any]:
    """Return plain values, plus the group choices (``names``) and the method's ``overrides``."""
    config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    dataset_name = hydra.runtime.choices.get("dataset")
    if OmegaConf.is_missing(config.dataset, "root") and config.get("roots", {}).get(dataset_name):
        config.dataset.root = config.roots[dataset_name]
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        alternative = f" or roots.{dataset_name}=..." * (error.full_key == "dataset.root")
        raise SettingsError(
            f"Set {error.full_key}=...{alternative} on the command line."
        ) from error
    group = get_method_key(values)
    overrides = {}
    for override in hydra.overrides.task:
        key, _, text = override.lstrip("+~").partition("=")
        if key.startswith((f"{group}.", f"{group}/")):
            overrides[key[len(group) + 1 :].replace("/", ".")] = text
    names = {group: hydra.runtime.choices.get(group) or group, "dataset": dataset_name or "dataset"}
    return values | {"names": names, "overrides": overrides}


def run_job(config: DictConfig) -> float | None:
    """Run one job in the process that the launcher chose, and return its objective."""
    sys.dont_write_bytecode = True  # a .pyc would hide a same-size plug-in edit within one second
    register_configs()
    try:
        values = resolve_config(config, hydra := HydraConfig.get())
        if "training" in values:
            run_training(values)
            return None
        job = _planned_jobs.get(hash_json(values)) or Job(values)
        if job.failure_count is None:
            jobs = dict.fromkeys([*_planned_jobs.values(), job])
            run_jobs([pending for pending in jobs if pending.failure_count is None])
        if job.failure_count:
            raise SepmelodyError(f"Failed tracks: {job.failure_count}. Run again to retry them.")
        objective = compute_objective(list(map(job.run.read_result, job.shard)), values["measure"])
    except SepmelodyError as error:
        raise CompactHydraException(f"error: {error}") from None
    if math.isnan(objective) and (direction := hydra.sweeper.get("direction")):
        log.warning("The objective is NaN on every track, so this trial ranks last.")
        return math.inf if "minimize" in str(direction) else -math.inf  # NaN would end the study
    return objective


class Preflight(Callback):
    """Validates every setting and dataset before any job is launched, and ends a dry run."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _exit_on_error():
            _plan_jobs([resolve_config(config, config.hydra)], in_process=True)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _exit_on_error():
            if config.hydra.sweeper._target_.endswith("BasicSweeper"):
                configs = [resolve_config(job, job.hydra) for job in _expand_grid(config)]
                launcher = config.hydra.launcher._target_
                _plan_jobs(configs, in_process=launcher.endswith("BasicLauncher"))
            elif config.dry_run:
                raise SettingsError(
                    "dry_run needs the basic sweeper, whose jobs are known in advance."
                )
            elif config.shards != 1 or "shard" in (config.hydra.sweeper.get("params") or ()):
                raise SettingsError(
                    "A tuner needs each trial's score on every track, so it cannot use shards. "
                    "Instead of cluster=, choose hydra/launcher=joblib or submitit_slurm."
                )


def _plan_jobs(configs: Sequence[dict[str, Any]], *, in_process: bool) -> None:
    """Build and print one shard of each setting, then write the run manifests."""
    settings = {hash_json(config | {"shard": 0}): config for config in configs}
    jobs = []
    for config in settings.values():
        if "training" not in config:
            jobs.append(Job(config))
        print(check_training(config) if "training" in config else jobs[-1])
    shard_count = len(configs) // len(settings)
    print(f"{len(configs)} jobs: {len(settings)} settings x {shard_count} shards", flush=True)
    if any(config["dry_run"] for config in configs):
        raise SystemExit(0)
    for job in jobs:
        job.write_manifest()
    if in_process:
        _planned_jobs.update({hash_json(job.config): job for job in jobs})


def _expand_grid(config: DictConfig) -> Iterator[DictConfig]:
    """Yield the config of each job that Hydra's basic sweeper will launch."""
    loader = GlobalHydra.instance().config_loader()
    axes = {}
    lines = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    lines += config.hydra.overrides.task
    for override in OverridesParser.create(loader).parse_overrides(lines):
        if override.is_interval_sweep():
            raise SettingsError(f"{override.input_line} needs a tuner. Add tuner=optuna.")
        key = override.get_key_element()
        if override.is_sweep_override():
            axes[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
        else:
            axes[key] = [f"{key}={override.get_value_element_as_str()}"]
    for overrides in product(*axes.values()):
        yield loader.load_sweep_config(config, list(overrides))


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Hydra turns a callback's exception into a warning, and would then launch the jobs."""
    sys.dont_write_bytecode = True
    try:
        yield
    except (SepmelodyError, HydraException) as error:
        raise SystemExit(f"error: {error}") from None
    except Exception:
        log.exception("The sweep's settings could not be built.")
        raise SystemExit(1) from None


def benchmark(
    *overrides: str, config_name: str = "config", config_dir: PathName | None = None
) -> DataFrame:
    """Run one setting in this process, like ``python -m sepmelody.run``, and return its rows.

    The rows cover the tracks that ``overrides`` select. With ``dry_run=true``, nothing is run or
    written, and the rows have no scores.

    >>> benchmark("separator=oracle", "dataset.count=2", "dry_run=true")["track"].tolist()
    ['song0', 'song1']
    """
    register_configs()
    with initialize_config_dir(str(get_config_directory()), version_base="1.3"):
        if config_dir is not None:
            url = f"file://{Path(config_dir).expanduser().absolute()}"
            overrides = (*overrides, f"hydra.searchpath=[{url!r}]")
        try:
            config = compose(config_name, list(overrides), return_hydra_config=True)
        except HydraException as error:
            raise SettingsError(str(error)) from error
    values = resolve_config(config, config.hydra)
    if "training" in values or config.hydra.sweeper.get("params"):
        raise SettingsError(
            "benchmark scores one setting. Use python -m sepmelody.run for experiments, "
            "clusters and training."
        )
    job = Job(values)
    names = [track.name for track in job.tracks]
    if values["dry_run"]:
        labels = {"dataset": job.run.dataset.name, "setting": job.run.name}
        return DataFrame(labels | {"track": names, "status": "planned"})
    run_jobs([job])
    rows = load_results(job.run.root, setting_id=job.run.id)
    return rows[rows["track"].isin(names)].reset_index(drop=True)
