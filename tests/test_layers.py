"""The package's imports form layers, and no cycles."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import sepmelody

# From the lowest layer to the highest. Packages on one line do not import each other.
LAYERS = [
    "errors mp3",
    "settings",
    "types",
    "runtime",
    "dsp",
    "io synth",
    "display",
    "outputs",
    "models",
    "prior",
    "melody",
    "datasets metrics",
    "separation",
    "pipeline",
    "api training",
    "transcription retrieval",
    "evaluation",
    "sweeps",
    "reports",
    "cli",
    "run __main__",
]
# Each format converter belongs to the layer that reads its format.
MIGRATION_LAYERS = {
    "migrations": "errors",
    "migrations.checkpoint": "training",
    "migrations.output_directory": "outputs",
    "migrations.results": "evaluation",
    "migrations.transcription": "transcription",
    "migrations.weights": "prior",
}
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
ROOT = Path(sepmelody.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.rglob("*.py"))
    if path != ROOT / "__init__.py"
}


def get_layer(module):
    return MIGRATION_LAYERS.get(module, module.partition(".")[0])


def find_imports(module):
    """Return the sepmelody modules that `module` imports, eagerly or lazily."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    names = {name.removeprefix("sepmelody.") for name in names if name.startswith("sepmelody.")}
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} - {""}


@pytest.mark.parametrize("layer", LEVELS)
def test_layer_imports_only_lower_layers(layer):
    modules = [module for module in MODULES if get_layer(module) == layer]
    violations = [
        (module, imported)
        for module in modules
        for imported in find_imports(module)
        if get_layer(imported) != layer and LEVELS[get_layer(imported)] >= LEVELS[layer]
    ]
    assert modules
    assert violations == []


def test_every_module_has_a_layer_and_imports_are_acyclic():
    order = TopologicalSorter({module: find_imports(module) for module in MODULES}).static_order()
    assert {get_layer(module) for module in order} == set(LEVELS)
