"""Rows of the table of scalar functions, as the constants that the shaders have slots for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from ...core.scalars import PARAMETERS, scalar
from ...core.view import View
from ...plan import symbols
from ...plan.formulas import Formula


class Function(NamedTuple):
    """What functions.wgsl is told."""

    name: str
    parameters: str
    result: str
    expression: str
    helpers: tuple[str, ...]


@cache
def _helper_files() -> dict[str, str]:
    """For each function in a math_*.wgsl, that file."""
    files = [file for file in resources.files("linmat.shaders").iterdir() if file.name.startswith("math_")]
    return {name: file.name for file in files for name in re.findall(r"^fn (\w+)", file.read_text("utf-8"), re.M)}


def _function_name(name: str, integer: bool) -> str:
    return f"{name}_of_{'integers' if integer else 'floats'}"


def _function(name: str, integer: bool) -> Function:
    row = scalar(name)
    kinds = ["i32" if integer or i < row.masks else "f32" for i in range(row.arity)]
    parameters = ", ".join(f"{parameter}: {kind}" for parameter, kind in zip(PARAMETERS, kinds, strict=False))
    result = "i32" if row.gives_integer(integer) else "f32"
    expression = row.expression("wgsl", integer)
    files = _helper_files()
    helpers = {files[called] for called in re.findall(r"(\w+)\(", expression) if called in files}
    return Function(_function_name(name, integer), parameters, result, expression, tuple(sorted(helpers)))


def activation(name: str | None, gate: str | None = None) -> dict[str, Any]:
    """For epilogue.wgsl, and with the activation of a `gate`, for prologue.wgsl."""
    functions = {each: _function(each, integer=False) for each in (name, gate) if each}
    slots = {"ACTIVATION": name and functions[name].name, "GATE": gate and functions[gate].name}
    return {"FUNCTIONS": list(functions.values()), **slots}


def combining(name: str, integer: bool) -> dict[str, Any]:
    """For reduce.wgsl."""
    return {"FUNCTIONS": [_function(name, integer)], "COMBINE": _function_name(name, integer)}


class Bound(NamedTuple):
    """A formula with its operands, as a `Kernel` takes them."""

    constants: dict[str, Any]
    views: dict[str, View]
    params: dict[str, float]


def of_formula(formula: Formula, inputs: Sequence[View | float], outs: Sequence[View]) -> Bound:
    """A buffer cannot be bound for reading and for writing at once, so an input that is an output is read there."""
    views = {f"out{i or ''}": out for i, out in enumerate(outs)}
    written = list(views)
    params: dict[str, float] = {}
    sources = []
    for i, x in enumerate(inputs):
        if not isinstance(x, View):
            params[f"x{i}"] = x
            sources.append(f"p.x{i}" if symbols.is_float(x) else f"bitcast<i32>(p.x{i})")
        elif name := next((name for name in written if views[name].slot == x.slot), None):
            sources.append(name)
        else:
            views[f"x{i}"] = x
            sources.append(f"x{i}")
    constants = {
        "FUNCTIONS": [_function(*form) for form in formula.functions],
        "INPUTS": [(f"v{i}", source) for i, source in enumerate(sources)],
        "STEPS": [
            (f"v{value}", _function_name(function, integer), [f"v{i}" for i in arguments])
            for value, (function, arguments, integer) in enumerate(formula.steps, start=len(inputs))
        ],
        "OUTPUTS": [(name, f"v{value}") for name, value in zip(written, formula.results, strict=True)],
    }
    return Bound(constants, views, params)
