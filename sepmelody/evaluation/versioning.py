"""The hashes that decide whether a stored result can be reused."""

import dis
import inspect
import json
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from os.path import isdir, isfile
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import sepmelody
from sepmelody.io.files import has_media_suffix
from sepmelody.runtime.hashing import flatten_config, hash_file, hash_files, hash_json
from sepmelody.runtime.paths import get_stat_signature

_PACKAGE_DIRECTORY = Path(sepmelody.__file__).parent
_INSTALL_PATHS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_CORE_LIBRARIES = ("torch", "numpy", "scipy", "numba", "mir_eval", "av", "soxr")
_STEM_DIRECTORY_KEYS = ("separator.root", "matcher.separator")  # a plug-in may write to others
_module_hashes: dict[Path, tuple[ModuleSpec | None, str]] = {}
_get_distributions = cache(metadata.packages_distributions)


class CodeVersion(NamedTuple):
    """Everything besides settings and data that determines a result."""

    environment: dict[str, str]  # the hash of this package, and library versions
    code: dict[str, str]  # the hashes of plug-ins, and of the files that settings name


def hash_settings(settings: object) -> str:
    """Hash JSON-serializable ``settings``, treating 1 and 1.0 as equal."""

    def parse_int(digits: str) -> float:
        return float(digits) if float(digits) == int(digits) else int(digits)

    return hash_json(json.loads(json.dumps(settings), parse_int=parse_int))


def compute_code_version(config: Mapping[str, Any], modules: Iterable[str] = ()) -> CodeVersion:
    """Hash the files and imported targets that ``config`` names, and the extra ``modules``."""
    version = CodeVersion(dict(get_core_environment()), {})
    modules = list(modules)
    for key, value in flatten_config(config).items():
        if key.endswith("_target_"):
            module = value
            while module not in sys.modules:
                module = module.rpartition(".")[0]
            modules.append(module)
            if not isfile(_locate_module(module)):  # defined in a notebook
                with suppress(OSError, TypeError):
                    version.code[value] = hash_json(inspect.getsource(pkgutil.resolve_name(value)))
        elif isinstance(value, str) and isfile(path := Path(value).expanduser()):
            version.code[str(path.resolve())] = hash_file(path)
        elif key in _STEM_DIRECTORY_KEYS and value and isdir(path := Path(str(value)).expanduser()):
            # Sizes and times stand in for contents, which every job would otherwise read in full.
            files = sorted(filter(isfile, filter(has_media_suffix, path.rglob("*"))))
            signatures = [[file.name, *get_stat_signature(file)[:2]] for file in files]
            version.code[str(path.resolve())] = hash_json(signatures)
    _add_dependencies(version, modules)
    return version


@cache
def get_core_environment() -> dict[str, str]:
    """Return the hash of this package's source and weights, and the core libraries' versions."""
    files = [*_PACKAGE_DIRECTORY.rglob("[!.]*.py"), *_PACKAGE_DIRECTORY.rglob("[!.]*.safetensors")]
    return {
        "sepmelody": sepmelody.__version__,
        "source": hash_files(sorted(files)),
        "python": sysconfig.get_python_version(),
        **{name: metadata.version(name) for name in _CORE_LIBRARIES},
    }


def _add_dependencies(version: CodeVersion, modules: list[str]) -> None:
    """Add the source of each plug-in and local import, and the version of each library import."""
    plugins = {module.partition(".")[0] for module in modules}
    pending = plugins.union(*(_find_imports(Path(_locate_module(module))) for module in modules))
    visited = {"", "sepmelody", *_CORE_LIBRARIES}
    while pending := pending - visited:
        visited.add(package := pending.pop())
        is_installed = _locate_module(package).startswith(_INSTALL_PATHS)
        if is_installed and package not in plugins:
            if package not in sys.stdlib_module_names:
                names = _get_distributions().get(package, [])
                version.environment.update({name: metadata.version(name) for name in names})
        elif files := _list_source_files(package):
            hashes = {module: _hash_module(module, file) for module, file in files.items()}
            version.code[f"{package} source"] = hash_json(hashes)
            if not is_installed:
                pending = pending.union(*map(_find_imports, files.values()))


def _find_spec(module: str) -> ModuleSpec | None:
    with suppress(ImportError, ValueError):
        return find_spec(module)
    return None


def _locate_module(module: str) -> str:
    """Return a module's file, a namespace package's directory, or ""."""
    if (spec := _find_spec(module)) is None:
        return getattr(sys.modules.get(module), "__file__", None) or ""
    return spec.origin or next(iter(spec.submodule_search_locations or ()), "")


def _list_source_files(package: str) -> dict[str, Path]:
    """Return the files of a top-level module or package, by module name."""
    origin, spec = _locate_module(package), _find_spec(package)
    files = {package: Path(origin)} if isfile(origin) else {}
    for directory in (spec and spec.submodule_search_locations) or ():
        for file in Path(directory).rglob("[!.]*.py"):
            name = ".".join([package, *file.relative_to(directory).with_suffix("").parts])
            files[name.removesuffix(".__init__")] = file
    return files


def _hash_module(module: str, file: Path) -> str:
    """Hash an imported module once per import: a later edit does not change the running code."""
    spec = getattr(sys.modules.get(module), "__spec__", None)  # a reload creates a new spec
    if spec is None or file not in _module_hashes or _module_hashes[file][0] is not spec:
        _module_hashes[file] = spec, hash_file(file)
    return _module_hashes[file][1]


def _find_imports(file: Path) -> frozenset[str]:
    with suppress(OSError, SyntaxError, ValueError):  # not Python source
        return _scan_source(file.read_bytes())
    return frozenset()


@cache
def _scan_source(source: bytes) -> frozenset[str]:
    """Return the top-level names that ``source`` imports, including inside functions."""

    def scan_code(code: CodeType) -> Iterator[str]:
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                yield instruction.argval.partition(".")[0]
            elif isinstance(instruction.argval, CodeType):
                yield from scan_code(instruction.argval)

    return frozenset(scan_code(compile(source, "<plug-in>", "exec")))
