"""The same elements in another arrangement. Without `out`, each result is a view wherever its library has one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import options
from ..core.dtypes import float32
from ..core.errors import ShapeError
from ..core.view import Shape, View, normalize_axis, require_broadcastable
from ..engine import host, memory
from ..engine.array import Array
from ..engine.device import DeviceLike
from ..plan.joining import new_axes
from .delivery import as_it_is, delivered


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None, out: Any = None, device: DeviceLike = None) -> Any:
    """`x` in `shape`, of which one length may be -1. `copy=True` always copies, and `copy=False` refuses to.

    >>> lm.reshape(lm.arange(6), (2, -1)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    x = as_it_is("reshape", x)
    sizes = options.reshaped(tuple(x.shape), shape)
    if copy is not None and options.flag("reshape", "copy", copy):
        x = x.contiguous().clone() if host.is_torch(x) else x.copy()
    elif copy is not None and not _reshapes_in_place(x, sizes):
        raise ShapeError(f"reshape: the strides of x allow shape {sizes} only as a copy, and copy is False.")
    return delivered("reshape", x.reshape(sizes), out, device)


def _reshapes_in_place(x: Any, shape: Shape) -> bool:
    if isinstance(x, Array):
        return memory.layout_of(x).reshape(shape) is not None
    # Only the ratios of the strides matter, so their unit and the dtype do not.
    strides = x.stride() if host.is_torch(x) else x.strides
    return View(float32, tuple(x.shape), strides).reshape(shape) is not None


def broadcast_to(x: Any, /, shape: Any, *, out: Any = None, device: DeviceLike = None) -> Any:
    """`x` repeated to fill `shape`. The view refuses any write in which two elements share their memory.

    >>> lm.broadcast_to(lm.arange(2), (2, 2)).tolist()
    [[0, 1], [0, 1]]
    """
    x = as_it_is("broadcast_to", x)
    sizes = options.shape("broadcast_to", shape)
    require_broadcastable("broadcast_to: x", tuple(x.shape), sizes)
    if isinstance(x, Array):
        result: Any = memory.with_view(x, memory.layout_of(x).broadcast(sizes))
    else:
        result = x.expand(sizes) if host.is_torch(x) else np.broadcast_to(x, sizes)
    return delivered("broadcast_to", result, out, device)


def expand_dims(x: Any, /, axis: Any = 0, *, out: Any = None, device: DeviceLike = None) -> Any:
    """`x` with a new axis of length 1 at `axis`, or at each of several.

    >>> lm.expand_dims(lm.zeros((2, 3)), (0, -1)).shape
    (1, 2, 3, 1)
    """
    x = as_it_is("expand_dims", x)
    sizes = list(x.shape)
    added = new_axes("expand_dims", options.integers("expand_dims", axis), tuple(sizes))
    for place in sorted(_distinct("expand_dims", added)):
        sizes.insert(place, 1)
    return delivered("expand_dims", x.reshape(sizes), out, device)


def squeeze(x: Any, /, axis: Any = None, *, out: Any = None, device: DeviceLike = None) -> Any:
    """`x` without the given axes of length 1, or without all of them.

    >>> lm.squeeze(lm.zeros((1, 3, 1)), 0).shape
    (3, 1)
    """
    x = as_it_is("squeeze", x)
    shape = tuple(x.shape)
    dropped = [i for i, n in enumerate(shape) if n == 1] if axis is None else _axes("squeeze", axis, shape)
    for i in dropped:
        if shape[i] != 1:
            raise ShapeError(f"squeeze: axis {i} of shape {shape} has length {shape[i]}, but must have length 1.")
    kept = tuple(n for i, n in enumerate(shape) if i not in dropped)
    return delivered("squeeze", x.reshape(kept), out, device)


def permute_dims(x: Any, /, axes: Any, *, out: Any = None, device: DeviceLike = None) -> Any:
    """`x` with its axes in the order of `axes`.

    >>> lm.permute_dims(lm.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    x = as_it_is("permute_dims", x)
    order = _axes("permute_dims", axes, tuple(x.shape))
    if len(order) != x.ndim:
        raise ShapeError(f"permute_dims: {axes} does not name each axis of shape {tuple(x.shape)} once.")
    return delivered("permute_dims", x.permute(order) if host.is_torch(x) else x.transpose(order), out, device)


def flip(x: Any, /, axis: Any = None, *, out: Any = None, device: DeviceLike = None) -> Any:
    """`x` reversed along the given axes, or along all of them.

    >>> lm.flip(lm.arange(3)).tolist()
    [2, 1, 0]
    """
    x = as_it_is("flip", x)
    axes = list(range(x.ndim)) if axis is None else _axes("flip", axis, tuple(x.shape))
    steps = [slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)]
    return delivered("flip", x.flip(axes) if host.is_torch(x) else x[(*steps, ...)], out, device)


def _axes(name: str, given: Any, shape: Shape) -> Sequence[int]:
    return _distinct(name, [normalize_axis(name, axis, shape) for axis in options.integers(name, given)])


def _distinct(name: str, axes: Sequence[int]) -> Sequence[int]:
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name}: the axes are {tuple(axes)}, but none may come twice.")
    return axes
