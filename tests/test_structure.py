"""Limits on the package's structure. import-linter checks its layers and cycles."""

import ast
from collections import Counter
from pathlib import Path

import zephon_prep
from zephon_prep.operations.registry import COMMANDS

MODULES = list(Path(zephon_prep.__file__).parent.rglob("*.py"))


def test_no_directory_has_more_than_18_modules():
    assert max(Counter(path.parent for path in MODULES).values()) <= 18


def test_no_two_classes_share_a_name():
    nodes = (node for path in MODULES for node in ast.walk(ast.parse(path.read_bytes())))
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_command_is_exported():
    assert {name: getattr(zephon_prep, name).__name__ for name in COMMANDS} == {name: name for name in COMMANDS}
