"""Pins the public names and signatures.

fixtures/interface-released.txt is what programs already rely on, and its lines never change. A new name, or a signature
that gained an optional parameter, is one line in fixtures/interface-added.txt. A release moves those lines over.
"""

import ast
import re
import tomllib
from pathlib import Path

import pytest

import linmat as lm

from . import interface

FIXTURES = Path(__file__).with_name("fixtures")


def pinned(name):
    lines = (FIXTURES / f"interface-{name}.txt").read_text("utf-8").splitlines()
    return dict(re.fullmatch(r"([^( ]+)(.*)", line).groups() for line in lines)


RELEASED, ADDED = pinned("released"), pinned("added")


def parameters(text):
    """Those that may be passed by position, in order, and all by name. Each has its default, or None."""
    found = ast.parse(f"def f{text.removesuffix(' async')}: pass").body[0].args
    ordered = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults + found.kw_defaults
    named = {
        each.arg: value and ast.unparse(value) for each, value in zip(ordered + found.kwonlyargs, defaults, strict=True)
    }
    starred = {f"*{each.arg}": "()" for each in (found.vararg, found.kwarg) if each}
    return [each.arg for each in ordered], named | starred


def serves(new, old):
    """Whether every call that fits `old` means the same under `new`."""
    if new == old or not (new[:1] == old[:1] == "(" and new.endswith("async") == old.endswith("async")):
        return new == old
    (new_order, new_named), (old_order, old_named) = parameters(new), parameters(old)
    optional = all(new_named[name] for name in new_named.keys() - old_named.keys())
    return new_order[: len(old_order)] == old_order and old_named.items() <= new_named.items() and optional


def compare(found, in_torch):
    expected = {name + rest for name, rest in (RELEASED | ADDED).items() if name.startswith("lm.torch.") == in_torch}
    lines = {name + rest for name, rest in found.items()}
    assert not expected - lines, "gone or changed"
    assert not lines - expected, "new, and to be listed in fixtures/interface-added.txt"


def test_the_interface_is_the_pinned_one():
    compare(interface.current(), in_torch=False)


def test_linmat_torch_is_the_pinned_one():
    from ..integration import pytorch  # noqa: F401  Skips if there is none.

    compare(interface.of_module("lm.torch", lm.torch), in_torch=True)


def test_additions_only_extend_what_was_released():
    assert not [name for name in RELEASED if not serves((RELEASED | ADDED)[name], RELEASED[name])]


@pytest.mark.parametrize(
    ("new", "fine"),
    [
        ("(x, axis=-1, *, out=None, extra=1)", True),
        ("(x, axis=-1, out=None)", True),
        ("(x, axis=0, *, out=None)", False),
        ("(x, dim=-1, *, out=None)", False),
        ("(x, *, axis=-1, out=None)", False),
        ("(x, extra=1, axis=-1, *, out=None)", False),
        ("(x, axis=-1, *, out=None, extra)", False),
        ("(x, axis=-1)", False),
        ("(x, axis=-1, *, out=None) async", False),
    ],
)
def test_what_counts_as_an_extension(new, fine):
    assert serves(new, "(x, axis=-1, *, out=None)") == fine


def test_the_wheel_is_told_of_every_package_and_of_py_typed():
    root = Path(__file__).parents[2]
    settings = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    source = root / "playground"
    assert {".".join(path.parent.relative_to(source).parts) for path in source.rglob("*.py")} <= {*settings["packages"]}
    assert (source / "linmat" / "py.typed").exists()
    assert "py.typed" in settings["package-data"]["*"]
