"""Sphinx configuration. The source directory is the repository root, so relative links resolve."""

import sepmelody

project = "sepmelody"
author = copyright = "the sepmelody authors"
release = sepmelody.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.viewcode"]
root_doc = "index"
include_patterns = ["*.md", "index.rst", "docs/**", "experiments/*.md", "sepmelody/prior/*.md"]
exclude_patterns = ["docs/_templates"]
templates_path = ["_templates"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True

html_theme = "furo"
html_title = "sepmelody"
