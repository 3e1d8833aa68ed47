"""The public function of each row in the table of scalar functions, and the arithmetic behind `Array`'s operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import options
from ..core.dtypes import DType, bool_, decode, encode, int32
from ..core.errors import ArgumentError
from ..core.scalars import SCALARS, Scalar
from ..core.view import Shape, require_broadcastable
from ..engine.array import Array
from ..engine.call import call
from ..engine.copying import copy
from ..engine.device import DeviceLike
from ..plan.elementwise import Expression
from .creation import asarray
from .recorder import Recorder

_OPERATIONS = {name: Expression(name, row.arity, ((name, tuple(range(row.arity))),)) for name, row in SCALARS.items()}


def evaluate(name: str, operands: tuple[Any, ...], out: Any, out_dtype: Any, device: DeviceLike) -> Any:
    op = _OPERATIONS[name]
    for x in operands:
        if x is None:
            options.required(name, **{"an operand": None})
        if isinstance(x, Recorder):
            return x.record(name, operands, out, out_dtype)
    return call(op, operands, out, out_dtype, device)


def operator(name: str, *operands: Any, out: Array | None = None) -> Any:
    """With `out` it is an augmented assignment, which keeps the dtype."""
    return (_power if name == "pow" else evaluate)(name, operands, out, None if out is None else out.dtype, None)


def _power(name: str, operands: tuple[Any, ...], out: Any, out_dtype: Any, device: DeviceLike) -> Any:
    """`evaluate`, with what is known about an exponent that is one integer."""
    base, exponent = operands
    if type(exponent) is int and exponent == 2 and base is not None:
        return evaluate("square", (base,), out, out_dtype, device)
    if isinstance(exponent, int | np.integer) and exponent < 0:
        dtype = str(getattr(base, "dtype", "int32" if isinstance(base, int) else "")).removeprefix("torch.")
        if dtype in ("int32", "bool"):
            raise ArgumentError(f"pow: integers cannot be raised to {exponent}. Write {exponent}.0 to get floats.")
    return evaluate(name, operands, out, out_dtype, device)


def cast(x: Array, dtype: DType) -> Array:
    return copy(x, None, dtype)


def assign(target: Array, value: Any) -> None:
    dtype = target.dtype
    if type(value) is bool:
        value = int(value)
    if type(value) in (int, float) and dtype.is_float and abs(value) < 2.0**1023:
        if dtype.itemsize == 2:
            # A kernel would round it to float32 first, and then again.
            value = float(decode(encode(np.array(float(value)), dtype), dtype))
        copy(value, target, dtype)
        return
    if type(value) in (int, float) and dtype is bool_:
        copy(bool(value), target, dtype)
        return
    if type(value) in (int, float) and dtype is int32 and -(1 << 31) <= value < 1 << 31 and value % 1 == 0:
        copy(int(value), target, dtype)
        return
    copy(assignable(value, target, target.shape), target, dtype)


def assignable(value: Any, target: Array, shape: Shape) -> Array:
    """`value` as an `Array` that broadcasts to `shape`. Host data goes to the dtype and the device of `target`."""
    source = value if isinstance(value, Array) else asarray(value, target.dtype, target.device)
    if source.shape != shape:
        while source.ndim > len(shape) and source.shape[0] == 1:
            source = source[0, ...]
        require_broadcastable("the assigned value", source.shape, shape)
    return source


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


def pow(x1: Any, x2: Any, /, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None) -> Any:
    """`x1 ** x2`. It works on each element, and broadcasts its operands.

    Integers refuse a negative number as `x2`. A negative element of an array gives the whole part of the power.
    """
    return _power("pow", (x1, x2), out, out_dtype, device)


def clip(
    x: Any, /, min: Any = None, max: Any = None, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None
) -> Any:
    """`minimum(maximum(x, min), max)` in one pass. A bound that is None holds nothing back.

    >>> lm.clip(lm.asarray([-2, 0.5, 3]), 0, 1).tolist()
    [0.0, 0.5, 1.0]
    """
    if max is None:
        return evaluate("maximum", (x, x if min is None else min), out, out_dtype, device)
    if min is None:
        return evaluate("minimum", (x, max), out, out_dtype, device)
    return evaluate("clip", (x, min, max), out, out_dtype, device)


FUNCTIONS = {name: _public(row) for name, row in SCALARS.items() if row.summary}
FUNCTIONS.update(clip=clip, pow=pow)
