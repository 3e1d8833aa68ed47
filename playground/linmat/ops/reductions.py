"""The reductions, `cumulative_sum` and `top_k`.

Each takes any dtype and any strides, and answers in the kind of `x`. `axis` is None for all axes, one, or a tuple.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from ..core import options
from ..core.dtypes import DType, as_dtype, bool_, int32
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..engine.call import call
from ..engine.device import DeviceLike
from ..plan.elementwise import Expression
from ..plan.reductions import Reduction
from ..plan.scans import CumulativeSum
from ..plan.top_k import Largest
from .recorder import Recorder

Axis: TypeAlias = int | tuple[int, ...] | None

_COPY_INDICES = Expression("top_k", 1)


def reduction(
    name: str,
    x: Any,
    axis: Any,
    keepdims: Any,
    out: Any,
    out_dtype: Any,
    device: DeviceLike,
    dtype: Any = None,
    correction: float = 0.0,
) -> Any:
    """What every reduction passes through."""
    options.required(name, x=x)
    listed = axis if isinstance(axis, tuple | list) else (axis,)
    axes = None if axis is None else tuple([options.integer(name, "axis", each) for each in listed])
    op = Reduction(name, axes, options.flag(name, "keepdims", keepdims), _summed_in(name, dtype), correction)
    if isinstance(x, Recorder):
        return x.reduce(op, out, out_dtype)
    return call(op, (x,), out, out_dtype, device)


def _summed_in(name: str, spelling: Any) -> DType | None:
    dtype = None if spelling is None else as_dtype(spelling, exact=True)
    if dtype is bool_ or (dtype is int32 and name == "mean"):
        raise DTypeError(f"{name}: dtype is {dtype} but must be {'' if name == 'mean' else 'int32 or '}a float dtype.")
    return dtype


def spread(
    name: str,
    x: Any,
    axis: Any,
    keepdims: Any,
    out: Any,
    out_dtype: Any,
    device: DeviceLike,
    correction: Any,
    ddof: Any,
) -> Any:
    """`var` or `std`."""
    number = options.finite(name, "correction", correction)
    if ddof is not None:
        if number:
            raise ArgumentError(f"{name}: correction and ddof are two names for one number. Pass only one of them.")
        number = options.finite(name, "ddof", ddof)
    return reduction(name, x, axis, keepdims, out, out_dtype, device, None, number)


def sum(
    x: Any,
    /,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The sum over `axis`, added pairwise. Half types add in float32, booleans count in int32, and int32 wraps.

    With `dtype`, the elements are converted to it first.

    >>> lm.sum([[1, 2], [3, 4]], axis=0).tolist()
    [4.0, 6.0]
    """
    return reduction("sum", x, axis, keepdims, out, out_dtype, device, dtype)


def mean(
    x: Any,
    /,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The mean over `axis`, or NaN of no elements. int32 and bool give floats, and do not wrap.

    >>> lm.mean([[1, 2], [3, 4]], axis=1).tolist()
    [1.5, 3.5]
    """
    return reduction("mean", x, axis, keepdims, out, out_dtype, device, dtype)


def max(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The largest element over `axis`, or NaN if there is one.

    >>> lm.max([[1, 5], [3, 4]], axis=0).tolist()
    [3.0, 5.0]
    """
    return reduction("max", x, axis, keepdims, out, out_dtype, device)


def min(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The smallest element over `axis`, or NaN if there is one.

    >>> lm.min([[1, 5], [3, 4]], axis=0).tolist()
    [1.0, 4.0]
    """
    return reduction("min", x, axis, keepdims, out, out_dtype, device)


def var(
    x: Any,
    /,
    axis: Axis = None,
    *,
    correction: float = 0.0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The squared distances from the mean over `axis`, summed and divided by their number less `correction`.

    `ddof` is NumPy's name for `correction`.

    >>> lm.var([1, 2, 3], correction=1).item()
    1.0
    """
    return spread("var", x, axis, keepdims, out, out_dtype, device, correction, ddof)


def std(
    x: Any,
    /,
    axis: Axis = None,
    *,
    correction: float = 0.0,
    ddof: float | None = None,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The square root of `var`.

    >>> lm.std([1, 5]).item()
    2.0
    """
    return spread("std", x, axis, keepdims, out, out_dtype, device, correction, ddof)


def argmax(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The int32 index of the first largest element, or of the first NaN. Several axes count as one, in row-major order.

    >>> lm.argmax([[1, 7, 7], [9, 2, 3]], axis=1).tolist()
    [1, 0]
    """
    return reduction("argmax", x, axis, keepdims, out, out_dtype, device)


def argmin(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The int32 index of the first smallest element, or of the first NaN. Several axes count as one, as in `argmax`.

    >>> lm.argmin([[4, 2], [2, 3]]).item()
    1
    """
    return reduction("argmin", x, axis, keepdims, out, out_dtype, device)


def any(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """Whether some element over `axis` is not zero. NaN is not zero.

    >>> lm.any([[0, 0], [0, 3]], axis=1).tolist()
    [False, True]
    """
    return reduction("any", x, axis, keepdims, out, out_dtype, device)


def all(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """Whether no element over `axis` is zero.

    >>> lm.all([[1, 0], [2, 3]], axis=1).tolist()
    [False, True]
    """
    return reduction("all", x, axis, keepdims, out, out_dtype, device)


def cumulative_sum(
    x: Any,
    /,
    axis: int | None = None,
    *,
    dtype: Any = None,
    include_initial: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The running sums along `axis`, which only a vector may leave out. With `include_initial`, a zero comes first.

    The dtypes are those of `sum`, and long rows are about as accurate.

    >>> lm.cumulative_sum([1, 2, 3], include_initial=True).tolist()
    [0.0, 1.0, 3.0, 6.0]
    """
    name = "cumulative_sum"
    options.required(name, x=x)
    axis = None if axis is None else options.integer(name, "axis", axis)
    op = CumulativeSum(axis, _summed_in(name, dtype), options.flag(name, "include_initial", include_initial))
    return call(op, (x,), out, out_dtype, device)


def top_k(x: Any, k: int, *, axis: int = -1, out: Any = None, device: DeviceLike = None) -> tuple[Any, Any]:
    """The `k` largest elements along `axis`, largest first, and their int32 indices.

    NaN is the largest, and of equal elements the one with the lower index comes first. `out` takes the values, or is a
    pair that takes both.

    >>> values, indices = lm.top_k([3, 9, 4, 9], 3)
    >>> values.tolist(), indices.tolist()
    ([9.0, 9.0, 4.0], [1, 3, 2])
    """
    options.required("top_k", x=x)
    op = Largest(options.integer("top_k", "k", k, minimum=0), options.integer("top_k", "axis", axis))
    if not isinstance(out, tuple):
        values, indices = call(op, (x,), out, None, device)
        return values, indices
    _require_pair(out)
    values, indices = call(op, (x,), out[0], None, device)
    return values, call(_COPY_INDICES, (indices,), out[1], None, device)


def _require_pair(out: tuple[Any, ...]) -> None:
    if len(out) != 2 or not hasattr(out[0], "shape") or not hasattr(out[1], "shape"):
        raise ArgumentError("top_k: out must be an array for the values, or a pair of arrays: (values, indices).")
    if tuple(out[0].shape) != tuple(out[1].shape):
        raise ShapeError(f"top_k: out has shapes {out[0].shape} and {out[1].shape}, but values and indices share one.")
