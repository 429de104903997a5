"""Parsing, ordering and renaming the labels of settings and datasets, such as ``wiener rank=4``."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from math import inf
from numbers import Real

import pandas as pd

from sepmelody.errors import SettingsError

VERSION_TAG = "(version "
_CONFIG_GROUPS = {"setting": ("separator", "matcher"), "dataset": ("dataset",)}
# A directory's name may contain spaces, but does not end like the text before another path.
_ABSOLUTE_DIRECTORY = re.compile(
    r"""(?<![^\s'"=(\[,:])(?:/|[A-Za-z]:[/\\]|\\\\)"""
    r"""(?:(?:(?!: )[^/\\\n])*[^/\\\s'"=(\[,:][/\\])+"""
)
_NUMERIC_PART = re.compile(r"([^=]+)=([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)")


def split_label(label: str) -> list[str]:
    """Split a label into its name, its version tag and its ``key=value`` parts."""
    return re.split(rf" (?=[\w.]+=|{re.escape(VERSION_TAG)})", label)


def remove_keys(label: str, *keys: str) -> str:
    return " ".join(part for part in split_label(label) if part.partition("=")[0] not in keys)


def find_swept_values(rows: pd.DataFrame, column: str) -> dict[str, dict[str, float]]:
    """Return the numeric settings of each label in ``column``, in report order.

    Labels that differ only in numbers are sorted by them; others keep the sweep's order. A label
    omits a default that the user did not override, so that value is read from its row.
    """
    families: dict[str, dict[str, dict[str, float]]] = {}
    first_rows = rows.drop_duplicates(column).set_index(column)
    for label in first_rows.index:
        matches = map(_NUMERIC_PART.fullmatch, split_label(label))
        values = {match[1]: float(match[2]) for match in matches if match}
        families.setdefault(remove_keys(label, *values), {})[label] = values
    swept: dict[str, dict[str, float]] = {}
    for family in families.values():
        keys = list(dict.fromkeys(key for values in family.values() for key in values))
        for (label, values), key, group in product(family.items(), keys, _CONFIG_GROUPS[column]):
            value = first_rows.loc[label].get(f"{group}.{key}")
            if isinstance(value, Real) and not pd.isna(value):
                values.setdefault(key, float(value))
        ranks = {label: [values.get(key, inf) for key in keys] for label, values in family.items()}
        swept |= {label: family[label] for label in sorted(family, key=ranks.__getitem__)}
    return swept


def find_common_method(labels: Sequence[str]) -> str | None:
    """Return the method of which all ``labels`` are variants, if there is one."""
    names = {split_label(label)[0] for label in labels}
    are_variants = all(len(split_label(label)) > 1 for label in labels)
    return names.pop() if are_variants and len(names) == 1 else None


def find_setting(query: str, display_names: Mapping[str, str]) -> str:
    """Return the one label that ``query`` identifies: in full, by display name, or by its parts."""
    matches = [label for label, name in display_names.items() if query in (label, name)] or [
        label for label in display_names if set(split_label(query)) <= set(split_label(label))
    ]
    if len(matches) != 1:
        problem = "Several settings match" if matches else "There is no setting"
        raise SettingsError(f"{problem} {query!r}. Use: {'; '.join(matches or display_names)}.")
    return matches[0]


def shorten_paths(text: str, directory_count: int = 0) -> str:
    """Keep the name and the last ``directory_count`` directories of each absolute path."""

    def shorten_directory(match: re.Match[str]) -> str:
        names = re.findall(r"[^/\\]+", match[0])
        return "/".join(["...", *names[max(len(names) - directory_count, 0) :], ""])

    return _ABSOLUTE_DIRECTORY.sub(shorten_directory, text)


def rename_label(label: str, rename: Mapping[str, str], omitted_name: str | None = None) -> str:
    """Rename the whole ``label`` if ``rename`` has it, and otherwise its parts and keys."""
    parts = [part for part in split_label(label) if part != omitted_name]
    for text in (label, " ".join(parts)):
        if text in rename:
            return rename[text]
    return " ".join(
        rename.get(key + equals + value) or rename.get(key, key) + equals + value
        for key, equals, value in (part.partition("=") for part in parts)
    )


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
