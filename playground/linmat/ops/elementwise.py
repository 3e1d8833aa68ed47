"""The public function of each row in the table of scalar functions, and the arithmetic behind `Array`'s operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import options
from ..core.dtypes import DType, decode, encode
from ..core.scalars import SCALARS, Scalar
from ..core.view import require_broadcastable
from ..engine.array import Array
from ..engine.call import call
from ..engine.copying import copy
from ..engine.device import DeviceLike
from ..plan.elementwise import Expression
from .creation import asarray

_OPERATIONS = {name: Expression(name, row.arity, ((name, tuple(range(row.arity))),)) for name, row in SCALARS.items()}


def evaluate(name: str, operands: tuple[Any, ...], out: Any, out_dtype: Any, device: DeviceLike) -> Any:
    op = _OPERATIONS[name]
    for x in operands:
        if x is None:
            options.required(name, **{"an operand": None})
    return call(op, operands, out, out_dtype, device)


def operator(name: str, *operands: Any, out: Array | None = None) -> Any:
    """With `out` it is an augmented assignment, which keeps the dtype."""
    return evaluate(name, operands, out, None if out is None else out.dtype, None)


def cast(x: Array, dtype: DType) -> Array:
    return copy(x, None, dtype)


def assign(target: Array, value: Any) -> None:
    dtype = target.dtype
    if type(value) in (int, float) and dtype.is_float and abs(value) < 2.0**1023:
        if dtype.itemsize == 2:
            # A kernel would round it to float32 first, and then again.
            value = float(decode(encode(np.array(float(value)), dtype), dtype))
        copy(value, target, dtype)
        return
    source = value if isinstance(value, Array) else asarray(value, dtype, target.device)
    if source.shape != target.shape:
        while source.ndim > target.ndim and source.shape[0] == 1:
            source = source[0, ...]
        require_broadcastable("the assigned value", source.shape, target.shape)
    copy(source, target, dtype)


def _public(row: Scalar) -> Callable[..., Any]:
    name = row.name

    def unary(x: Any, /, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None) -> Any:
        return evaluate(name, (x,), out, out_dtype, device)

    def binary(x1: Any, x2: Any, /, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None) -> Any:
        return evaluate(name, (x1, x2), out, out_dtype, device)

    def ternary(
        condition: Any, x1: Any, x2: Any, /, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None
    ) -> Any:
        return evaluate(name, (condition, x1, x2), out, out_dtype, device)

    functions: tuple[Callable[..., Any], ...] = (unary, binary, ternary)
    function = functions[row.arity - 1]
    function.__name__ = function.__qualname__ = name
    function.__module__ = "linmat"
    function.__doc__ = f"{row.summary}\n\nIt works on each element, and broadcasts its operands."
    return function


FUNCTIONS = {name: _public(row) for name, row in SCALARS.items() if row.summary}
