"""The copies and arithmetic behind `Array`'s methods and operators."""

from __future__ import annotations

import math
from typing import Any

from ..core import options
from ..core.dtypes import int32
from ..core.view import Shape
from ..engine.call import call
from ..plan.elementwise import Arithmetic
from . import ids


def copy(source: Any, *, out: Any = None, dtype: Any = None, shape: Shape = ()) -> Any:
    """`source` broadcast to `shape`, as a new dense array or into `out`."""
    if int32 is source.dtype or int32 is dtype:
        return ids.copy(source, out, dtype)
    return call(Arithmetic("copy", None, shape), (source,), out, dtype)


def negative(x: Any) -> Any:
    return call(Arithmetic("negative"), (x,))


def binary(op: str, left: Any, right: Any, out: Any = None) -> Any:
    """One of the operands is an `Array`. A Python scalar is a constant, and has no say in the result's dtype."""
    if left is None or right is None:
        options.required(op, **{"an operand": None})
    constant = None
    if type(left) in (int, float, bool):
        constant, left = _hex(left), None
    elif type(right) in (int, float, bool):
        constant, right = _hex(right), None
    return call(Arithmetic(op, constant), (left, right), out, None if out is None else out.dtype)


def _hex(scalar: float) -> str:
    try:
        return float(scalar).hex()
    except OverflowError:
        return (math.inf if scalar > 0 else -math.inf).hex()
