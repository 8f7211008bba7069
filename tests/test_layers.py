"""The package's imports point down the list of layers in docs/development.md."""

import ast
from pathlib import Path

import lite_ext

ROOT = Path(lite_ext.__file__).parent
LAYERS = [
    *("cli", "dowhy", "analysis", "evaluation", "policy", "estimators", "inference", "report"),
    *("nn", "io", "data", "storage", "datasets", "utils", "ops", "reference"),
]


def list_imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "lite_ext":
            yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)


def test_no_module_imports_a_higher_layer():
    upward = [
        f"{path.relative_to(ROOT)} imports {imported}"
        for path in ROOT.rglob("*.py")
        if (layer := path.relative_to(ROOT).parts[0].removesuffix(".py")) != "__init__"
        for imported in list_imported_layers(path)
        if LAYERS.index(imported) < LAYERS.index(layer)
    ]
    assert upward == []
