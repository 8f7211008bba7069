"""Sphinx configuration. docs/development.md has the build command."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

project = "lite_ext"
release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

# The source directory is the repository root, so that links resolve as they do on a code host.
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"
highlight_language = "none"

autodoc_member_order = "bysource"
autodoc_typehints = "signature"
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
autodoc_mock_imports = ["dowhy"]  # It has no release for Python 3.15.
napoleon_numpy_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False


def insert_empty_types(app, kind, name, member, options, lines):
    """Napoleon would read the text before a colon as the type of an attribute or a result."""
    if kind in ("attribute", "property") and lines:
        lines[0] = ": " + lines[0]
    elif "Returns:" in lines:
        index = lines.index("Returns:") + 1
        lines[index] = "    : " + lines[index].lstrip()


def setup(app):
    app.connect("autodoc-process-docstring", insert_empty_types, priority=0)
