"""Plans for taking and for writing the slices of an array that indices name along one axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..core.dtypes import int32
from ..core.errors import ShapeError
from ..core.promotion import Operand, Role, Signature
from ..core.view import Shape, View, in_memory_order, normalize_axis
from .elementwise import copy
from .specs import Gather, Scratch, Spec


def taken_shape(shape: Shape, axis: int, ids: Shape) -> Shape:
    return (*shape[:axis], *ids, *shape[axis + 1 :])


class Take(NamedTuple):
    """table[:, ..., ids], with `axis` colons."""

    name: str
    axis: int = 0
    wraps: bool = False
    """Whether negative ids count from the end."""
    checked: bool = True
    """Whether the host has found the ids to be in range."""

    @property
    def signature(self) -> Signature:
        return Signature((Operand("table"), Operand("ids", Role.INDEX)), exact=True)

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        table, ids = shapes
        if not table:
            raise ShapeError(f"{self.name}: table is a scalar, so it has no rows.")
        return taken_shape(table, normalize_axis(self.name, self.axis, table), ids)

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        table, ids = operands
        if table.dtype is not out.dtype and not table.dtype.is_float:
            with scratch.borrow(table.dtype, out.shape) as taken:
                yield from self.specs(operands, taken, scratch)
                yield copy(taken, out)
            return
        table, picked, ids = _aligned(table, out, ids, self.axis % table.ndim)
        yield Gather(table, ids, picked, scratch.faults(), wraps=self.wraps)


class Put(NamedTuple):
    """out[:, ..., ids] = values, for an `out` of this `shape`. Of equal ids, the last one counts."""

    name: str
    shape: Shape
    axis: int = 0
    wraps: bool = False
    checked: bool = True
    distinct: bool = True
    """Whether the caller knows that no two ids name the same slice."""

    @property
    def signature(self) -> Signature:
        return Signature((Operand("values"), Operand("ids", Role.INDEX)), exact=True, keeps_out=True)

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        values, ids = shapes
        needed = taken_shape(self.shape, self.axis, ids)
        if values != needed:
            raise ShapeError(f"{self.name}: values has shape {values} but these rows need {needed}.")
        return self.shape

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        values, ids = operands
        if not values.size:
            return
        with ExitStack() as borrowed:
            claims = None
            if not self.distinct and ids.size > 1:
                # An id's place in memory stands for its place in their order.
                dense = borrowed.enter_context(scratch.borrow(int32, ids.shape))
                yield copy(ids, dense)
                ids, claims = dense, borrowed.enter_context(scratch.borrow(int32, (out.shape[self.axis],)))
            table, picked, aligned_ids = _aligned(out, values, ids, self.axis)
            yield Gather(picked, aligned_ids, table, scratch.faults(), True, self.wraps, claims)


def _aligned(table: View, picked: View, ids: View, axis: int) -> list[View]:
    """The three in the form that `Gather` describes. `picked` has the shape of the table's slices at the ids."""
    after = table.ndim - axis - 1
    first_slice = table._replace(shape=picked.shape, strides=taken_shape(table.strides, axis, (0,) * ids.ndim))
    spread_ids = ids._replace(shape=picked.shape, strides=(*[0] * axis, *ids.strides, *[0] * after))
    views = in_memory_order([picked, first_slice, spread_ids])
    if views[2].strides[-1]:
        # Neighbours in memory have different ids, so a row is one element.
        views = [view.insert_axis(view.ndim) for view in views]
    if views[0].ndim == 1:
        views = [view.insert_axis(0) for view in views]
    picked, first_slice, ids = (view.insert_axis(view.ndim - 1) for view in views)
    *leading, _, cols = first_slice.shape
    *steps, _, col_step = first_slice.strides
    rows = first_slice._replace(
        shape=(*leading, table.shape[axis], cols), strides=(*steps, table.strides[axis], col_step)
    )
    return [rows, picked, ids]
