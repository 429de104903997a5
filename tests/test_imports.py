"""Lazy imports stay unresolved until they are used, and all of them resolve."""

import ast
import inspect
import rlcompleter
from pathlib import Path

import pytest
from helpers import run_python

import sepmelody


@pytest.mark.parametrize(
    "module",
    [
        "sepmelody",
        "sepmelody.cli",
        "sepmelody.retrieval.live_query",
        "sepmelody.transcription.result",
        "sepmelody.types",
    ],
)
def test_importing_a_module_loads_no_heavy_library(module):
    heavy_libraries = {"av", "matplotlib", "numba", "pandas", "scipy", "torch"}
    process = run_python("-c", f"import sys, {module}; print({heavy_libraries} & set(sys.modules))")
    assert process.stdout == "set()\n"


def test_building_the_parser_does_not_import_numpy():
    code = "import sys, sepmelody.cli as cli; cli.build_parser(); print('numpy' in sys.modules)"
    assert run_python("-c", code).stdout == "False\n"


def test_public_names_are_listed_and_completed():
    completions = rlcompleter.Completer({"sepmelody": sepmelody}).attr_matches("sepmelody.")
    completed_names = {text.removeprefix("sepmelody.").rstrip("()") for text in completions}
    assert set(sepmelody.__all__) <= completed_names
    assert set(sepmelody.__all__) <= dict(inspect.getmembers(sepmelody, callable)).keys()


def test_every_lazy_import_from_the_package_resolves():
    targets = {
        (node.module, alias.name)
        for path in Path(sepmelody.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ImportFrom) and node.is_lazy
        if node.module.startswith("sepmelody.")
        for alias in node.names
    }
    assert targets
    # fromlist also imports a submodule, as the statement does.
    for module, name in targets:
        assert hasattr(__import__(module, fromlist=[name]), name), f"{module}.{name}"
