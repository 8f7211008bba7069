"""Each page's Python examples run, top to bottom, in an empty directory."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import lite_ext

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SKIPPED_HEADINGS = tuple(
    f"## {name}\n" for name in ("EconML", "DoWhy") if not find_spec(name.lower())
)


def extract_examples(page):
    """Return the page's Python code, skipping sections about packages that are not installed."""
    sections = re.split(r"^(?=## )", page.read_text(), flags=re.MULTILINE)
    text = "".join(section for section in sections if not section.startswith(SKIPPED_HEADINGS))
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(extract_examples(page))
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True, timeout=300)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_reference_lists_every_exported_name():
    sources = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.rst"))
    documented = re.findall(r"^\.\. auto\w+:: lite_ext\.(\w+)", sources, re.MULTILINE)
    assert set(lite_ext.__all__) - set(documented) == set()
