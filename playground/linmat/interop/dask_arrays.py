"""Operations on Dask arrays. All is checked at the call, and each block is computed later, wherever Dask sends it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from ..core.dtypes import DType, as_dtype, float64, to_numpy
from ..core.errors import ShapeError
from ..core.promotion import UNTYPED, Kind, Origin, decide_ahead
from ..core.view import Shape
from ..engine import gpu_tensors, host, recording
from ..engine.array import Array
from ..engine.device import DeviceLike, resolve
from ..layers.parameter import Parameter, read
from ..plan.hadamard import Transform
from ..plan.operation import Operation
from ..plan.products import Affine
from ..plan.quantized import QuantizedAffine
from ..plan.rows import Normalize
from .dask_tasks import Constant, Task

_OUTPUTS = -1
"""In a block index, the axis of a product's output features. The axes of `x` go by their numbers."""

Indexed = tuple[Any, tuple[int, ...]]


def takes(op: Operation, x: Any) -> bool:
    """Whether a call with a Dask operand stays lazy. If not, that operand is computed, as any array-like is."""
    return isinstance(op, Affine | Transform | Normalize) and isinstance(x, da.Array | np.ndarray | list | tuple)


def call(op: Any, operands: Sequence[Any], out_dtype: Any, device: DeviceLike) -> Any:
    """The lazy result. An operand is a Dask array, a layer's `Parameter`, or whatever `op` takes."""
    recording.refuse(f"{op.name} of a Dask array")
    names = [f"{op.name}: {operand.name}" for operand in op.signature.operands]
    values, kinds = zip(*map(_described, operands, names), strict=True)
    along = not isinstance(op, Affine | QuantizedAffine)
    axis = op.axis if along else -1
    shape = _checked_shape(op, values, axis)

    dtype = None if out_dtype is None else as_dtype(out_dtype)
    place = None if device is None else resolve(device)
    dtypes = decide_ahead(op.name, op.signature, kinds, dtype, may_widen=place is None or float64 in place.dtypes)
    result_dtype = to_numpy(dtypes.result)

    x = _as_dask(values[0], kinds[0], dtypes.operands[0])
    axis %= x.ndim
    x = _joined(x, axis, getattr(op, "block", None) if along else None)
    index: tuple[int, ...] = tuple(range(x.ndim))
    lazy: dict[int, Indexed] = {0: (x, index)}
    if along:
        # Where the axis stays split, each block needs its own part of a vector.
        for slot, vector in enumerate(values[1:], 1):
            if vector is not None and (host.is_dask(vector) or x.numblocks[axis] > 1):
                lazy[slot] = _as_dask(vector, kinds[slot], dtypes.operands[slot]).rechunk((x.chunks[axis],)), (axis,)
        chunks = x.chunks
    else:
        # A product's operands are x, the weight, vectors along the outputs, and last the residual.
        index = (*index[:-1], _OUTPUTS)
        chunks = (*x.chunks[:-1], values[1].chunks[0] if host.is_dask(values[1]) else shape[-1:])
        for slot, given in enumerate(values[1:], 1):
            if slot == len(values) - 1 and given is not None:
                residual = _as_dask(given, kinds[slot], dtypes.operands[slot])
                # Dask cannot broadcast an axis of length 1 that has empty chunks, as filtering leaves them.
                residual = residual.rechunk({i: -1 for i, n in enumerate(residual.shape) if n == 1})
                lazy[slot] = da.broadcast_to(residual, shape).rechunk(chunks), index
            elif slot == 1 and host.is_dask(given):
                lazy[slot] = given.rechunk({1: -1}), (_OUTPUTS, axis)
            elif given is not None and (host.is_dask(given) or len(chunks[-1]) > 1):
                lazy[slot] = _as_dask(given, kinds[slot], dtypes.operands[slot]).rechunk(chunks[-1:]), (_OUTPUTS,)

    arguments: list[Any] = []
    for slot, (given, kind, held) in enumerate(zip(values, kinds, dtypes.operands, strict=True)):
        arguments += lazy.get(slot) or (None if given is None else _constant(given, kind, held), None)
    return da.blockwise(
        Task(op, dtypes, None if place is None else place.name),
        index,
        *arguments,
        token=op.name,
        new_axes={} if along or any(_OUTPUTS in axes for _, axes in lazy.values()) else {_OUTPUTS: shape[-1]},
        align_arrays=False,
        concatenate=True,
        meta=np.empty((0,) * len(index), result_dtype),
    )


def _described(operand: Any, what: str) -> tuple[Any, Kind | None]:
    if operand is None:
        return None, None
    if isinstance(operand, Parameter):
        return operand, Kind(operand.dtype, Origin.ARRAY)
    if host.is_dask(operand):
        return operand, host.kind_of(operand.dtype, what)
    values, dtype = read(operand, what)
    resident = isinstance(operand, Array) or gpu_tensors.is_gpu_tensor(operand)
    return values, Kind(dtype, Origin.ARRAY if resident else Origin.HOST) if dtype else UNTYPED


def _checked_shape(op: Any, values: Sequence[Any], axis: int) -> Shape:
    shapes = [None if x is None else tuple((x.bits if isinstance(x, Parameter) else x).shape) for x in values]
    first = shapes[0] or ()
    # Rows that were picked by a mask have no known number, and need none.
    rows = {i for i, n in enumerate(first) if math.isnan(n) and i != axis % len(first)}
    if not isinstance(op, Affine | QuantizedAffine) or values[-1] is None:
        shapes[0] = tuple(1 if i in rows else n for i, n in enumerate(first))
    for operand, shape in zip(op.signature.operands, shapes, strict=True):
        if any(map(math.isnan, shape or ())):
            raise ShapeError(
                f"{op.name}: {operand.name} has shape {shape}, which is needed. Call .compute_chunk_sizes()."
            )
    result: Shape = op.result_shape(shapes)
    return result


def _joined(x: Any, axis: int, block: int | None) -> Any:
    """`x` with `axis` in one chunk, or cut only between blocks. Other axes are split if the chunks would be large."""
    length = x.shape[axis]
    ends = np.cumsum(x.chunks[axis])
    cuts = np.unique(np.append(ends // block * block, 0)) if block else [0, length]
    sizes = tuple(int(n) for n in np.diff(cuts))
    if sizes == x.chunks[axis]:
        return x
    others = [i for i in range(x.ndim) if i != axis]
    nbytes = max(sizes) * math.prod(max(x.chunks[i]) for i in others) * x.dtype.itemsize
    large = nbytes > parse_bytes(dask.config.get("array.chunk-size"))
    return x.rechunk({**dict.fromkeys(others if large else (), "auto"), axis: sizes})


def _copied(values: Any, kind: Kind, dtype: DType) -> Any:
    """A copy, because the caller may change its own before the result is computed."""
    return np.array(host.convert(values, kind.dtype, dtype))


def _as_dask(values: Any, kind: Kind, dtype: Any) -> Any:
    if host.is_dask(values):
        return values
    return da.from_array(_copied(values, kind, dtype).view(to_numpy(dtype)))


def _constant(values: Any, kind: Kind, dtype: Any) -> Any:
    """One key of the graph, so that each worker fetches the values once and not with every task."""
    if not isinstance(values, Parameter):
        values = Parameter(_copied(values, kind, dtype), dtype)
    elif values.dtype is not dtype:
        values = Parameter(_copied(values.bits, kind, dtype), dtype)
    return dask.delayed(Constant(values), name=f"linmat-constant-{values.digest}", traverse=False)
