"""What the linters cannot see of the rules in docs/architecture.md."""

import ast
from collections import Counter
from pathlib import Path

import pgkit

ROOT = Path(pgkit.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def test_no_module_imports_an_underscored_name_from_another():
    found = [
        f"{path}: {alias.name}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pgkit")
        for alias in node.names
        if alias.name.startswith("_") and path.with_name(f"{alias.name}.py") not in TREES
    ]
    assert len(TREES) > 100
    assert found == []


def test_no_two_shared_classes_have_one_name():
    names = Counter(
        node.name
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []
