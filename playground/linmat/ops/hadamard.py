"""`fwht`, `ifwht` and `hadamard`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import options, ram
from ..core.dtypes import NDArray, as_dtype, decode, float64, to_numpy
from ..core.errors import ArgumentError, OutOfMemoryError, ShapeError
from ..engine import gpu_tensors, host, memory, recording
from ..engine.array import Array
from ..engine.device import DeviceLike
from ..plan import bases
from ..plan.bases import Base
from ..plan.hadamard import Transform
from .integer_transforms import transform


def fwht(
    x: Any,
    axis: int | Sequence[int] = -1,
    *,
    norm: str = "ortho",
    scale: float | None = None,
    order: str = "natural",
    block: int | None = None,
    signs: Any = None,
    base: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The Walsh-Hadamard transform `factor * H @ (signs * x)` along `axis`, or along each of several.

    For a length n = m·2ᵏ, H is kron(Hₘ, Sylvester(2ᵏ)). `base` supplies your own Hₘ. Nothing is ever padded.

    `norm` sets the factor as in `numpy.fft`: 1/√n for "ortho", 1 for "backward", 1/n for "forward". `scale` replaces
    it. `order` is "natural" (Sylvester), "sequency" or "dyadic". `block=b` transforms each run of `b` elements by
    itself. `signs` is a ±1 vector as long as the axis. `out=x` transforms in place.

    Where the factor is 1 or 1/n, integers give the exact answer or an error. An int32 `Array` gives int32.

    >>> lm.fwht([1, 2, 3, 4]).tolist()
    [5.0, -1.0, -2.0, 0.0]
    >>> lm.fwht([1, 2, 3, 4], norm="backward", block=2).tolist()
    [3.0, -1.0, 7.0, -1.0]
    >>> lm.fwht(lm.asarray([[1, 2], [3, 4]], "int32"), axis=(0, 1), norm="backward").numpy().tolist()
    [[10, -2], [-4, 0]]
    """
    return transform(_plan("fwht", x, axis, norm, scale, order, block, signs, base), x, signs, out, out_dtype, device)


def ifwht(
    x: Any,
    axis: int | Sequence[int] = -1,
    *,
    norm: str = "ortho",
    scale: float | None = None,
    order: str = "natural",
    block: int | None = None,
    signs: Any = None,
    base: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """Undoes the `fwht` that was given the same arguments.

    >>> lm.ifwht(lm.fwht([1, 2, 3, 4], order="sequency"), order="sequency").tolist()
    [1.0, 2.0, 3.0, 4.0]
    """
    return transform(_plan("ifwht", x, axis, norm, scale, order, block, signs, base), x, signs, out, out_dtype, device)


def hadamard(n: int, dtype: Any = "float32") -> NDArray:
    """The H of `fwht` for rows of length `n`: a NumPy matrix of ±1.

    >>> lm.hadamard(2, "int8").tolist()
    [[1, 1], [1, -1]]
    """
    n = options.integer("hadamard", "n", n)
    order = bases.base_order(n)
    if order is None:
        hint = f"; the largest divisor that has one is {bases.largest_block(n)}" if n > 0 else ""
        raise ShapeError(f"hadamard: n is {n}, for which linmat has no Hadamard matrix{hint}.")
    try:
        signed = dtype is not None and np.dtype(dtype).kind == "i"
    except TypeError:
        signed = False
    element = np.dtype(dtype) if signed else to_numpy(as_dtype(dtype))
    try:
        matrix = ram.empty((n, n), element)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"hadamard: a {n} × {n} matrix does not fit in memory; fwht needs none. {error}"
        ) from None
    run, signs = n // order, np.ones((1, 1), np.int8)
    while len(signs) < run:
        signs = np.block([[signs, signs], [signs, -signs]])
    matrix[...] = signs if order == 1 else np.kron(bases.generate(order).matrix, signs)
    return matrix


def _plan(
    name: str, x: Any, axis: Any, norm: Any, scale: Any, order: Any, block: Any, signs: Any, base: Any
) -> Transform:
    if x is None:
        options.required(name, x=x)
    if scale is not None:
        scale = options.finite(name, "scale", scale)
        if scale == 0 and name == "ifwht":
            raise ArgumentError("ifwht: scale is 0, and a transform scaled by 0 cannot be undone.")
    if signs is not None:
        _check_signs(name, signs)
    return Transform(
        name,
        checked_axes(name, axis, signs) if isinstance(axis, tuple | list) else options.integer(name, "axis", axis),
        options.one_of(name, "norm", norm, ("ortho", "backward", "forward")),
        scale,
        options.one_of(name, "order", order, ("natural", "sequency", "dyadic")),
        None if block is None else options.integer(name, "block", block, minimum=1),
        None if base is None else _checked_base(name, base),
    )


def checked_axes(name: str, axes: Sequence[Any], signs: Any) -> tuple[int, ...]:
    if not axes:
        raise ArgumentError(f"{name}: axis is {axes} but must name at least one axis.")
    if signs is not None and len(axes) > 1:
        raise ArgumentError(f"{name}: signs lie along one axis, but axis is {axes}. Multiply by them separately.")
    return tuple(options.integer(name, "axis", axis) for axis in axes)


def _checked_base(name: str, base: Any) -> Base:
    base = gpu_tensors.owned(base)
    values, form = host.coerce(base.numpy() if isinstance(base, Array) else base, f"{name}: base")
    values = decode(values, form.dtype("base") or float64)
    if values.ndim != 2 or values.shape[0] != values.shape[1] or not values.size:
        raise ShapeError(f"{name}: base has shape {values.shape} but must be square.")
    if (np.abs(values) != 1).any():
        raise ArgumentError(f"{name}: base is not a Hadamard matrix: its entries must all be +1 or -1, unscaled.")
    checked = Base(values)
    if not checked.is_hadamard():
        raise ArgumentError(f"{name}: base is not a Hadamard matrix: its rows are not orthogonal.")
    if record := recording.current():
        record.watch(values, f"{name}: base")
    return checked


def _check_signs(name: str, signs: Any) -> None:
    signs = gpu_tensors.owned(signs)
    if not isinstance(signs, Array):
        values, form = host.coerce(signs, f"{name}: signs")
        _require_signs(name, decode(values, form.dtype("signs") or float64))
    elif signs.ndim == 1:
        memory.check_values(signs, lambda bits: _require_signs(name, decode(bits, signs.dtype)), "signs")


def _require_signs(name: str, values: NDArray) -> None:
    wrong = np.abs(values) != 1
    if wrong.any():
        place = int(wrong.argmax())
        raise ArgumentError(f"{name}: signs must all be +1 or -1, but element {place} is {values.flat[place]}.")
