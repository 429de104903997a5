"""Separator lookup by name. Separators are imported on demand, so ``--help`` is fast."""

import inspect
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any, NamedTuple
lazy from importlib.metadata import entry_points

from sepmelody.errors import SettingsError
lazy from sepmelody.io.files import has_media_suffix
lazy from sepmelody.separation.external import ExternalCommand
lazy from sepmelody.separation.interface import MelodyExtractor, Separator
lazy from sepmelody.separation.precomputed import PrecomputedStems
lazy from sepmelody.types import PathName

type SeparatorSpec = Separator | type | PathName  # see `create_separator`


class SeparatorEntry(NamedTuple):
    """A registered separator."""

    target: str  # import path of a class, a function or an instance
    preset: str | None = None  # argument of the target's `preset` class method
    needs_references: bool = False

    def import_target(self) -> Any:
        try:
            return pkgutil.resolve_name(self.target)
        except Exception as error:  # importing a plug-in can raise any exception
            cause = f"{type(error).__name__}: {error}"
            raise SettingsError(f"Cannot import the separator {self.target} ({cause}).") from error

    def resolve(self) -> Any:
        """Return an instance of the preset if there is one, and otherwise the target."""
        target = self.import_target()
        return target.preset(self.preset) if self.preset else target


ENTRY_POINT_GROUP = "sepmelody.separators"
DEFAULT_SEPARATOR = "source_filter"
_SOURCE_FILTER = "sepmelody.separation.source_filter.SourceFilter"
_PRESET_NAMES = ("network", "wiener", "pitch_prior", "classic", "gmm", "published")
BUILT_IN_SEPARATORS = {
    DEFAULT_SEPARATOR: SeparatorEntry(_SOURCE_FILTER, "default"),
    **{name: SeparatorEntry(_SOURCE_FILTER, name) for name in _PRESET_NAMES},
    "lead": SeparatorEntry("sepmelody.separation.voices.LeadSeparator", "default"),
    "htdemucs": SeparatorEntry("sepmelody.separation.demucs.HTDemucs"),
    "repet_sim": SeparatorEntry("sepmelody.separation.baselines.RepetSim"),
    "rpca": SeparatorEntry("sepmelody.separation.baselines.RPCA"),
    "karaoke": SeparatorEntry("sepmelody.separation.baselines.Karaoke"),
    "mixture": SeparatorEntry("sepmelody.separation.baselines.MixtureBaseline"),
    "oracle": SeparatorEntry("sepmelody.separation.baselines.Oracle", needs_references=True),
}
# Sweep configs of the default separator that change only the task or add oracle inputs.
_TASK_ALIASES = ("melody", "notes", "voices")
_ORACLE_ALIASES = ("true_segments", "true_pitch")


def list_separators() -> dict[str, SeparatorEntry]:
    """Return the built-in separators, and those that installed packages register."""
    return BUILT_IN_SEPARATORS | {
        entry_point.name: SeparatorEntry(f"{entry_point.module}.{entry_point.attr}")
        for entry_point in entry_points(group=ENTRY_POINT_GROUP)
        if entry_point.name not in BUILT_IN_SEPARATORS
    }


def create_preset(name: str) -> MelodyExtractor:
    """Return the default separator with the preset ``name``."""
    return SeparatorEntry(_SOURCE_FILTER).import_target().preset(name)


def create_separator(spec: SeparatorSpec) -> Separator:
    """Return the separator that ``spec`` identifies.

    ``spec`` is a separator, a class (instantiated with its defaults), a registered name, an import
    path such as ``my_module:separate``, the path of precomputed stems, or a command line with the
    placeholders of :class:`ExternalCommand`.
    """
    separator: Any = _resolve_name(spec) if isinstance(spec, str | os.PathLike) else spec
    if inspect.isclass(separator):
        try:
            inspect.signature(separator).bind()
        except TypeError as error:
            raise SettingsError(f"The separator {separator.__name__} is {error}.") from error
        separator = separator()
    if not callable(separator):
        raise SettingsError(f"model is {separator!r}. Use a separator, or the name of one.")
    return separator


def _resolve_name(name: PathName) -> Any:
    if isinstance(name, str):
        key = DEFAULT_SEPARATOR if name in _TASK_ALIASES else name
        entry = BUILT_IN_SEPARATORS.get(key) or list_separators().get(key)
        if name in _ORACLE_ALIASES or (entry and entry.needs_references):
            raise SettingsError(
                f"Separator {name!r} requires references, so only sweeps can run it."
            )
        if entry:
            return entry.resolve()
    path = Path(os.path.expanduser(name))
    if name and (os.path.isdir(path) or (os.path.isfile(path) and has_media_suffix(path))):
        return PrecomputedStems(os.path.abspath(path))
    if isinstance(name, str) and ("{input" in name or "{output}" in name):
        return ExternalCommand.from_string(name)
    if hint := _describe_wrong_path(path):
        raise SettingsError(f"There is no separator {os.fspath(name)!r}: {hint}.")
    if isinstance(name, str) and _is_import_path(name):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that it shadows no installed module
        return SeparatorEntry(name).resolve()
    names = ", ".join(key for key, entry in list_separators().items() if not entry.needs_references)
    raise SettingsError(
        f"There is no separator {os.fspath(name)!r}. Use {names}, an import path such as "
        "my_module:separate, a directory of stems, or a command with {input} and {output}."
    )


def _describe_wrong_path(path: Path) -> str | None:
    """Explain a value that names a file or directory, but neither stems nor a module."""
    script = Path(str(path).rpartition(":")[0] if ":" in path.name else path)
    if script.suffix == ".py" and os.path.isfile(script):
        return f"use the import path {script.stem}:FUNCTION, from the script's directory"
    if path.suffix == ".safetensors":
        return "pass a weights file as weights (--weights)"
    if os.path.isfile(path):
        return "the file does not have an audio suffix"
    return "no such file or directory" if len(path.parts) > 1 or has_media_suffix(path) else None


def _is_import_path(name: str) -> bool:
    identifiers = name.replace(":", ".", 1).split(".")
    return len(identifiers) > 1 and all(map(str.isidentifier, identifiers))
