"""Hydra config groups generated from the defaults in the code, and objects built from configs."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from hydra.core.config_store import ConfigStore
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import MISSING, OmegaConf

import sepmelody
from sepmelody import models
from sepmelody.errors import SepmelodyError, SettingsError
from sepmelody.evaluation.dataset import DATASETS
from sepmelody.melody.segments import VoicingSegmenter
from sepmelody.metrics.registry import Metric
from sepmelody.models.serialization import COMPONENT_TYPES
from sepmelody.prior.harmonic import HarmonicPrior
from sepmelody.prior.learned import LearnedPrior
from sepmelody.retrieval.melody_matcher import MelodyMatcher
from sepmelody.retrieval.symbolic_matcher import SymbolicMatcher
from sepmelody.separation.registry import SeparatorEntry, list_separators
from sepmelody.settings import TrainSettings

log = logging.getLogger(__name__)
# The choices for each replaceable component: a class, or None.
_COMPONENTS: dict[str, Mapping[str, Any]] = {
    "glottal_source": {"klglott88": models.KLGLOTT88, "rosenberg": models.Rosenberg},
    "filter_basis": {"hann_bumps": models.HannBumps, "unconstrained": models.Unconstrained},
    "pitch_prior": {"learned": LearnedPrior, "harmonic": HarmonicPrior},
    "segmenter": {"voicing": VoicingSegmenter},
    **COMPONENT_TYPES,
    **{
        group: {**COMPONENT_TYPES[group], "none": None}
        for group in ("unvoiced_model", "transitions", "penalties")
    },
    "e_step": {"ours": None},
    "m_step": {"ours": None},
}
# Keys under `separator` that configure the task instead of the separator.
_DEFAULT_TASK_KEYS = ("true_segments", "true_pitch", "melody_only", "notes")
TASK_KEYS = (*_DEFAULT_TASK_KEYS, "lyrics", "voices")
_names_by_target: dict[str, str] = {}


def get_config_directory() -> Path:
    """Return ``conf``, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(sepmelody.__file__).parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


@cache
def register_configs() -> None:
    """Register every dataset, separator, component and matcher with Hydra."""
    for name, loader in DATASETS.items():
        _register_node("dataset", name, {"split": None} | _create_node(loader))
    for name, matcher in {"melody": MelodyMatcher, "symbolic": SymbolicMatcher}.items():
        _register_node("matcher", name, _link_seed(_create_node(matcher)))
    for group, choices in _COMPONENTS.items():
        for name, component in choices.items():
            _register_component(group, name, _to_config(component))
    for name, entry in list_separators().items():
        try:
            _register_node("separator", name, _link_seed(_create_separator_node(name, entry)))
        except SettingsError as error:  # a broken plug-in must not stop unrelated sweeps
            log.warning("%s", error)
    _register_node("roots", "none", dict.fromkeys(DATASETS))
    _register_node("training", "default", asdict(TrainSettings()))
    resolvers: dict[str, Callable[..., Any]] = {
        "processes": count_local_processes,
        "user_path": lambda path: os.path.expanduser(str(path)),
        "direction": lambda name: "minimize" if Metric(str(name)).sign < 0 else "maximize",
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


def count_local_processes(device: str, cpu_process_count: int | None = None) -> int:
    """Return one process per GPU in use, or else ``cpu_process_count`` or one per core."""
    if device in ("auto", "cuda") and torch.cuda.device_count():
        return torch.cuda.device_count()
    return (cpu_process_count or os.process_cpu_count() or 1) if device in ("auto", "cpu") else 1


def substitute_registered_names(config: Any) -> Any:
    """Replace each registered target by its name, which is stable when its module moves."""

    def rename_target(node: dict[str, Any]) -> dict[str, Any]:
        return node | {"_target_": _names_by_target.get(node["_target_"], node["_target_"])}

    return _map_nodes(config, rename_target)


def build_object(config: Any) -> Any:
    """Instantiate each ``_target_``. A function with unbound parameters becomes a partial."""
    if not isinstance(config, Mapping | list):
        return config
    if isinstance(config, Mapping) and config.keys() == {"_target_"}:
        target = import_target(config)
        if not (inspect.isclass(target) or inspect.isroutine(target)):
            return target  # already an instance
    try:
        return instantiate(_map_nodes(config, _mark_partial), _convert_="all")
    except InstantiationException as error:
        if isinstance(error.__cause__, SepmelodyError):
            raise error.__cause__ from None
        raise SettingsError(str(error).replace("\n", " ")) from error


def import_target(config: Mapping[str, Any]) -> Any:
    if "_target_" not in config:
        raise SettingsError(f"The config with the keys {', '.join(config)} has no _target_.")
    try:
        return get_object(config["_target_"])
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise SettingsError(f"Cannot import {config['_target_']}: {cause}") from error


def _map_nodes(config: Any, transform: Callable[[dict[str, Any]], Any]) -> Any:
    """Apply ``transform`` to every nested mapping that has a ``_target_``."""
    if isinstance(config, list):
        return [_map_nodes(item, transform) for item in config]
    if not isinstance(config, Mapping):
        return config
    node = {key: _map_nodes(value, transform) for key, value in config.items()}
    return transform(node) if "_target_" in node else node


def _mark_partial(node: dict[str, Any]) -> dict[str, Any]:
    if inspect.isclass(target := import_target(node)):
        return node
    signature = inspect.signature(target)
    options = {key: value for key, value in node.items() if key[0] + key[-1] != "__"}
    try:
        bound = signature.bind_partial(*node.get("_args_", ()), **options)
    except TypeError as error:
        raise SettingsError(f"{node['_target_']} {error}.") from error
    bound.apply_defaults()
    return {"_partial_": len(bound.arguments) < len(signature.parameters)} | node


def _create_separator_node(name: str, entry: SeparatorEntry) -> dict[str, Any]:
    separator = entry.resolve()
    node = {"_target_": entry.target}
    if inspect.isclass(separator):
        return _create_node(separator) | node
    if inspect.isfunction(separator):
        per_call = (next(iter(inspect.signature(separator).parameters), ""), "truth", "piece")
        return {k: v for k, v in _create_node(separator).items() if k not in per_call} | node
    if is_dataclass(separator) and all(hasattr(separator, group) for group in _COMPONENTS):
        return _create_composite_node(name, _to_config(separator))
    return node


def _create_composite_node(name: str, node: dict[str, Any]) -> dict[str, Any]:
    """Make each component a config group, so that replacing it also replaces its settings."""
    defaults = []
    for group, choices in _COMPONENTS.items():
        config = node.pop(group)
        if isinstance(config, list) and len(config) == 1:
            config = config[0]
        choice = next((key for key, value in choices.items() if _to_config(value) == config), None)
        if choice is None:
            _register_component(group, choice := f"as_in_{name}", config)
        defaults.append({group: choice})
    return {"defaults": [*defaults, "_self_"], **node, **dict.fromkeys(_DEFAULT_TASK_KEYS, False)}


def _register_node(group: str, name: str, node: dict[str, Any]) -> None:
    if "_target_" in node:
        _names_by_target.setdefault(node["_target_"], name)
    ConfigStore.instance().store(name, node, group)


def _register_component(group: str, name: str, config: Any) -> None:
    if isinstance(config, dict) and not name.startswith("as_in_"):
        _names_by_target.setdefault(config["_target_"], name)
    # Stored one level up, because a component may be None or a list, and a node may not.
    ConfigStore.instance().store(name, {group: config}, f"separator/{group}", package="separator")


def _link_seed(node: dict[str, Any]) -> dict[str, Any]:
    return node | {"seed": "${seed}"} if "seed" in node else node


def _create_node(factory: Callable[..., Any]) -> dict[str, Any]:
    """Return the target of a class or function, with each default that a config can represent."""
    node: dict[str, Any] = {"_target_": f"{factory.__module__}.{factory.__qualname__}"}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            default = MISSING if parameter.default is parameter.empty else parameter.default
            if isinstance(default, str | int | float | tuple | None) or is_dataclass(default):
                node[name] = _to_config(default)
    return node


def _to_config(value: Any) -> Any:
    """Return the config that builds ``value``; for a class, its instance with default settings."""
    if inspect.isclass(value):
        return _create_node(value)
    if inspect.isfunction(value):
        return {"_target_": _create_node(value)["_target_"], "_partial_": True}
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.init]
        return _create_node(type(value)) | {key: _to_config(getattr(value, key)) for key in names}
    return [_to_config(item) for item in value] if isinstance(value, tuple | list) else value
