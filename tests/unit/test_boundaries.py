"""Rules of the layout that import-linter cannot see."""

import ast
from pathlib import Path

import linmat as lm

PACKAGE = Path(lm.__file__).parent


def names_storage(path):
    """As an attribute, or as the text that `getattr` would take."""
    nodes = ast.walk(ast.parse(path.read_text("utf-8")))
    return any("_storage" in (getattr(node, "attr", None), getattr(node, "value", None)) for node in nodes)


def test_only_the_engine_touches_an_arrays_storage():
    users = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if names_storage(path)]
    assert Path("engine/memory.py") in users
    assert [path for path in users if path.parts[0] != "engine"] == [], "use the functions of engine/memory.py"
