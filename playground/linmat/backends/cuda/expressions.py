"""Rows of the table of scalar functions, as the macros that the CUDA kernels have slots for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from ...core.dtypes import DType, bool_
from ...core.scalars import PARAMETERS, scalar
from ...core.view import View
from ...plan import symbols
from ...plan.formulas import Formula
from ...plan.specs import TOTALS


def type_name(dtype: DType) -> str:
    return "boolean" if dtype is bool_ else dtype.name


def activation(name: str | None) -> dict[str, str]:
    """For epilogue.cuh."""
    return {"ACTIVATION": "x" if name is None else scalar(name).expression("cuda", integer=False)}


def of_formula(
    formula: Formula,
    inputs: Sequence[View | float],
    outs: Sequence[View],
    passes: Mapping[int, int] = MappingProxyType({}),
) -> dict[str, str]:
    """The lists that formula.cuh explains. The outputs have the first roles, and the inputs the next.

    `passes` has the pass over the row that finds each total.
    """
    listed_inputs = [
        f"ARRAY(v{i}, {len(outs) + i}, {type_name(x.dtype)})"
        if isinstance(x, View)
        else f"NUMBER(v{i}, {len(outs) + i}, {'Real' if symbols.is_float(x) else 'int'})"
        for i, x in enumerate(inputs)
    ]
    steps, totals = [], []
    for value, (function, arguments, integer) in enumerate(formula.steps, start=len(inputs)):
        name, given = _function_name(function, integer), ", ".join(f"v{i}" for i in arguments)
        if value in passes:
            start = f"start_of<{'int' if integer else 'Real'}>({(TOTALS[function] > 0) - (TOTALS[function] < 0)})"
            totals.append(f"TOTAL(v{value}, {passes[value]}, {name}, {given}, {start})")
        steps.append(totals[-1] if value in passes else f"STEP(v{value}, {name}({given}))")
    results = enumerate(zip(formula.results, outs, strict=True))
    return {
        "FUNCTIONS": " ".join(_definition(*form) for form in formula.functions),
        "INPUTS": " ".join(listed_inputs),
        "STEPS": " ".join(steps),
        "TOTALS": " ".join(totals),
        "OUTPUTS": " ".join(f"OUTPUT(v{value}, {role}, {type_name(out.dtype)})" for role, (value, out) in results),
    }


def _function_name(name: str, integer: bool) -> str:
    return f"{name}_of_{'integers' if integer else 'floats'}"


def _definition(name: str, integer: bool) -> str:
    row = scalar(name)
    kinds = ["int" if integer or i < row.masks else "Real" for i in range(row.arity)]
    parameters = ", ".join(f"{kind} {parameter}" for kind, parameter in zip(kinds, PARAMETERS, strict=False))
    result = "int" if row.gives_integer(integer) else "Real"
    return f"FUNCTION({result}, {_function_name(name, integer)}, ({parameters}), ({row.expression('cuda', integer)}))"
