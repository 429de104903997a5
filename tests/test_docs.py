"""The manual's examples run, its links and paths exist, and its defaults match the code."""

import ast
import doctest
import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
import torch

import sepmelody
from sepmelody.settings import ModelSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "experiments/README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_FILES = sorted(ROOT.glob("sepmelody/**/*.py"))
PAGES_WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text()]
FILES_WITH_DOCTESTS = [path for path in SOURCE_FILES if ">>> " in path.read_text()]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.stem)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), namespace)
    assert len(namespace) > 1


@pytest.mark.parametrize("path", FILES_WITH_DOCTESTS, ids=lambda path: path.stem)
def test_doctests_pass(path):
    module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    extra_globals = {"example": sepmelody.example, "torch": torch}
    assert not doctest.testmod(module, extraglobs=extra_globals).failed


def test_relative_links_resolve():
    pattern = re.compile(r"\]\((?!http)([^)#]+)")
    links = [(page, link) for page in PAGES for link in pattern.findall(page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_source_paths_in_manual_exist():
    pages = [page for page in PAGES if page.name != "upgrading.md"]
    paths = {path for page in pages for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    assert paths
    unresolved = [path for path in paths if not (ROOT / path).exists()]
    assert [path for path in unresolved if not any(ROOT.glob(f"sepmelody/**/{path}"))] == []


def test_settings_page_lists_every_default():
    page = (ROOT / "docs/settings.md").read_text()
    rows = [f"| `{field.name}` | {field.default} |" for field in fields(ModelSettings)]
    assert [row for row in rows if row not in page] == []


def test_api_reference_lists_every_package():
    packages = {path.parent.name for path in ROOT.glob("sepmelody/*/__init__.py")} - {"cli"}
    assert packages <= set(re.findall(r"sepmelody\.(\w+)", (ROOT / "docs/api.rst").read_text()))


def test_modules_and_public_classes_have_docstrings():
    undocumented = []
    for path in SOURCE_FILES:
        module = ast.parse(path.read_bytes())
        classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
        for node in [module, *classes]:
            name = getattr(node, "name", "")
            if not name.startswith("_") and not ast.get_docstring(node):
                undocumented.append(f"{path.relative_to(ROOT)} {name}")
    assert undocumented == []
