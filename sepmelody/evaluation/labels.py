"""Short labels for configurations, made of only the settings that distinguish them."""

from collections.abc import Iterable, Mapping, Sequence
from os.path import isabs
from pathlib import PurePath
from typing import Any, NamedTuple

from sepmelody.runtime.hashing import flatten_config

_ABSENT = object()


class NamedConfig(NamedTuple):
    """A method or a dataset, with its settings."""

    name: str
    settings: Mapping[str, Any]
    overrides: Mapping[str, str] = {}  # the keys that the user set, with their text


def find_varied_settings(configs: Sequence[NamedConfig]) -> list[dict[str, Any]]:
    """Return, for each config, the settings that distinguish it from the others of its name.

    These are the overrides whose values vary. Configs that they do not distinguish, as when a YAML
    file was edited between runs, also get the other settings in which they differ.
    """
    varied: list[dict[str, Any]] = [{} for _ in configs]
    for group in _group_indices(config.name for config in configs):
        for key in dict.fromkeys(key for index in group for key in configs[index].overrides):
            values = {index: _get_value(configs[index], key) for index in group}
            if _has_distinct([value for value in values.values() if value is not _ABSENT]):
                for index in group:
                    if key in configs[index].overrides:
                        varied[index][key] = values[index]
    for group in _group_indices(repr((c.name, v)) for c, v in zip(configs, varied, strict=True)):
        _add_differences([configs[i].settings for i in group], [varied[i] for i in group])
    _shorten_paths(varied)
    return varied


def format_label(name: str, varied: Mapping[str, Any]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in varied.items())]).strip()


def compute_sort_keys(
    configs: Sequence[NamedConfig], varied: Sequence[Mapping[str, Any]]
) -> list[tuple[Any, ...]]:
    """Return keys that sort numbers in ascending order, and all else by first appearance."""
    keys = list(dict.fromkeys(key for settings in varied for key in settings))
    first_indices: dict[tuple[str, str], int] = {}

    def rank_value(key: str, value: Any) -> tuple[int, float]:
        if value is _ABSENT or type(value) in (int, float):
            return (0, 0) if value is _ABSENT else (1, value)
        return 2, first_indices.setdefault((key, repr(value)), len(first_indices))

    return [
        (rank_value("", config.name), *(rank_value(key, values.get(key, _ABSENT)) for key in keys))
        for config, values in zip(configs, varied, strict=True)
    ]


def _group_indices(keys: Iterable[str]) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _has_distinct(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)


def _get_value(config: NamedConfig, key: str) -> Any:
    """Return the value of a dotted ``key``; for a component, the name that selected it."""
    value: Any = config.settings
    for segment in key.split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, Mapping) or segment not in value:
            return config.overrides.get(key, _ABSENT)
        value = value[segment]
    if isinstance(value, Mapping):
        return config.overrides.get(key, value.get("_target_", value))
    return config.overrides.get(key, value) if isinstance(value, list | None) else value


def _add_differences(
    nodes: Sequence[Mapping[str, Any]], varied: Sequence[dict[str, Any]], prefix: str = ""
) -> None:
    """Add to ``varied`` the leaves that differ among ``nodes`` with the same target."""
    targets = [str(node.get("_target_")) for node in nodes]
    if _has_distinct(targets):
        for settings, target in zip(varied, targets, strict=True):
            settings[prefix.rstrip(".") or "_target_"] = target
    for group in _group_indices(targets):
        for key in dict.fromkeys(key for index in group for key in nodes[index]):
            values = [nodes[index].get(key, _ABSENT) for index in group]
            if all(isinstance(value, Mapping) for value in values):
                _add_differences(values, [varied[index] for index in group], f"{prefix}{key}.")
            elif _has_distinct(values):
                for index, value in zip(group, values, strict=True):
                    if value is not _ABSENT:
                        varied[index].update(flatten_config({f"{prefix}{key}": value}))


def _shorten_paths(varied: Sequence[dict[str, Any]]) -> None:
    """Replace each absolute path by its shortest suffix that no other path has."""
    entries = [(s, key) for s in varied for key, v in s.items() if isinstance(v, str) and isabs(v)]
    paths = {settings[key]: PurePath(settings[key]).parts for settings, key in entries}
    for settings, key in entries:
        parts, count = paths[settings[key]], 1
        while any(other != parts and other[-count:] == parts[-count:] for other in paths.values()):
            count += 1
        settings[key] = PurePath(*parts[-count:]).as_posix()
