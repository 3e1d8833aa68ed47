"""Operations on Dask arrays. All is checked at the call, and each block is computed later, wherever Dask sends it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from ..core.dtypes import as_dtype, float64, to_numpy
from ..core.errors import ShapeError
from ..core.promotion import UNTYPED, Kind, Origin, decide_ahead
from ..core.view import Shape
from ..engine import host, recording
from ..engine.device import DeviceLike, resolve
from ..layers.parameter import Parameter, read
from ..layers.routes import is_resident
from ..plan.hadamard import Transform
from ..plan.operation import Operation
from ..plan.products import Affine
from ..plan.quantized import QuantizedAffine
from ..plan.rows import Normalize
from .dask_tasks import Constant, Task

_OUTPUTS = -1
"""In a block index, the axis of a product's output features. The axes of `x` go by their numbers."""

Indexed = tuple[Any, tuple[int, ...]]


class _Operand(NamedTuple):
    values: Any
    """A Dask array, a `Parameter`, host data or None."""
    kind: Kind
    dtype: Any
    """What promotion makes of it."""

    @property
    def is_lazy(self) -> bool:
        return host.is_dask(self.values)

    def as_dask(self) -> Any:
        if self.is_lazy:
            return self.values
        return da.from_array(self._copy().view(to_numpy(self.dtype)))

    def as_constant(self) -> Any:
        """One key of the graph, so that each worker fetches the values once and not with every task."""
        if self.values is None:
            return None
        fits = isinstance(self.values, Parameter) and self.values.dtype is self.dtype
        parameter = self.values if fits else Parameter(self._copy(), self.dtype)
        return dask.delayed(Constant(parameter), name=f"linmat-constant-{parameter.digest}", traverse=False)

    def _copy(self) -> Any:
        """The caller may change its own values before the result is computed."""
        values = self.values.bits if isinstance(self.values, Parameter) else self.values
        return np.array(host.convert(values, self.kind.dtype, self.dtype))


def takes(op: Operation, x: Any) -> bool:
    """Whether a call with a Dask operand stays lazy. If not, that operand is computed, as any array-like is."""
    return isinstance(op, Affine | Transform | Normalize) and isinstance(x, da.Array | np.ndarray | list | tuple)


def call(op: Any, operands: Sequence[Any], out_dtype: Any, device: DeviceLike) -> Any:
    """The lazy result. An operand is a Dask array, a layer's `Parameter`, or whatever `op` takes."""
    recording.refuse(f"{op.name} of a Dask array")
    names = [f"{op.name}: {operand.name}" for operand in op.signature.operands]
    values, kinds = zip(*map(_described, operands, names), strict=True)
    is_product = isinstance(op, Affine | QuantizedAffine)
    axis = -1 if is_product else op.axis
    shape = _checked_shape(op, values, axis)

    dtype = None if out_dtype is None else as_dtype(out_dtype)
    place = None if device is None else resolve(device)
    dtypes = decide_ahead(op.name, op.signature, kinds, dtype, may_widen=place is None or float64 in place.dtypes)
    result_dtype = to_numpy(dtypes.result)

    given = list(map(_Operand, values, kinds, dtypes.operands))
    x = given[0].as_dask()
    axis %= x.ndim
    x = _joined(x, axis, None if is_product else getattr(op, "block", None))
    index = tuple(range(x.ndim))
    blocked: dict[int, Indexed] = {0: (x, index)}
    if is_product:
        index = (*index[:-1], _OUTPUTS)
        blocked |= _blocked_for_product(given, x, shape, index)
    else:
        blocked |= _blocked_vectors(given, x, axis)

    arguments: list[Any] = []
    for slot, operand in enumerate(given):
        arguments += blocked[slot] if slot in blocked else (operand.as_constant(), None)
    adds_outputs = is_product and not any(_OUTPUTS in axes for _, axes in blocked.values())
    return da.blockwise(
        Task(op, dtypes, None if place is None else place.name),
        index,
        *arguments,
        token=op.name,
        new_axes={_OUTPUTS: shape[-1]} if adds_outputs else {},
        align_arrays=False,
        concatenate=True,
        meta=np.empty((0,) * len(index), result_dtype),
    )


def _blocked_vectors(operands: Sequence[_Operand], x: Any, axis: int) -> dict[int, Indexed]:
    """By slot, the vectors along `axis` that are lazy, or of which each block of `x` needs its own part."""
    blocked: dict[int, Indexed] = {}
    for slot, vector in enumerate(operands[1:], 1):
        if vector.values is not None and (vector.is_lazy or x.numblocks[axis] > 1):
            blocked[slot] = vector.as_dask().rechunk((x.chunks[axis],)), (axis,)
    return blocked


def _blocked_for_product(
    operands: Sequence[_Operand], x: Any, shape: Shape, index: tuple[int, ...]
) -> dict[int, Indexed]:
    """By slot, the operands that go in blocks. After `x` come the weight, vectors along the outputs, the residual."""
    blocked: dict[int, Indexed] = {}
    weight, residual = operands[1], operands[-1]
    output_chunks = weight.values.chunks[0] if weight.is_lazy else shape[-1:]
    if weight.is_lazy:
        blocked[1] = weight.values.rechunk({1: -1}), (_OUTPUTS, x.ndim - 1)
    for slot, vector in enumerate(operands[2:-1], 2):
        if vector.values is not None and (vector.is_lazy or len(output_chunks) > 1):
            blocked[slot] = vector.as_dask().rechunk((output_chunks,)), (_OUTPUTS,)
    if residual.values is not None:
        addend = residual.as_dask()
        # Dask cannot broadcast an axis of length 1 that has empty chunks, as filtering leaves them.
        addend = addend.rechunk({i: -1 for i, n in enumerate(addend.shape) if n == 1})
        addend = da.broadcast_to(addend, shape).rechunk((*x.chunks[:-1], output_chunks))
        blocked[len(operands) - 1] = addend, index
    return blocked


def _described(operand: Any, what: str) -> tuple[Any, Kind | None]:
    if operand is None:
        return None, None
    if isinstance(operand, Parameter):
        return operand, Kind(operand.dtype, Origin.ARRAY)
    if host.is_dask(operand):
        return operand, host.kind_of(operand.dtype, what)
    values, dtype = read(operand, what)
    if dtype is None:
        return values, UNTYPED
    return values, Kind(dtype, Origin.ARRAY if is_resident(operand) else Origin.HOST)


def _checked_shape(op: Any, values: Sequence[Any], axis: int) -> Shape:
    shapes = [None if x is None else tuple(x.shape) for x in values]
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
