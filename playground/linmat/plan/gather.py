"""Plans for `take`, and for writing chosen rows of a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..core.errors import ShapeError
from ..core.promotion import Operand, Role, Signature
from ..core.view import Shape, View, merge_axes
from .specs import Gather, Scratch, Spec


class Take(NamedTuple):
    """table[ids]."""

    name: str

    @property
    def signature(self) -> Signature:
        return Signature((Operand("table"), Operand("ids", Role.INDEX)))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        table, ids = shapes
        if not table:
            raise ShapeError(f"{self.name}: table is a scalar, so it has no rows.")
        return (*ids, *table[1:])

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        table, picked, ids = _aligned(operands[0], out, operands[1])
        yield Gather(table, ids, picked)


class Put(NamedTuple):
    """out[ids] = values, for distinct ids and an `out` of this `shape` that overlaps neither."""

    name: str
    shape: Shape

    @property
    def signature(self) -> Signature:
        return Signature((Operand("values"), Operand("ids", Role.INDEX)))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        values, ids = shapes
        if values != (*ids, *self.shape[1:]):
            raise ShapeError(f"{self.name}: values has shape {values} but these rows need {(*ids, *self.shape[1:])}.")
        return self.shape

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        if operands[0].size:
            table, picked, ids = _aligned(out, *operands)
            yield Gather(picked, ids, table, scatter=True)


def _aligned(table: View, picked: View, ids: View) -> list[View]:
    """The three in the form that `Gather` describes. `picked` is the rows, with the shape of table[ids]."""
    if table.ndim == 1:
        table, picked = table.insert_axis(1), picked.insert_axis(picked.ndim)
    leading = picked.shape[:-1]
    table = table.permute([*range(1, table.ndim - 1), 0, -1])
    ids = ids._replace(
        shape=(*leading, 1, picked.shape[-1]), strides=(*ids.strides, *[0] * (picked.ndim + 1 - ids.ndim))
    )
    return merge_axes([table.broadcast((*leading, *table.shape[-2:])), picked.insert_axis(len(leading)), ids], keep=2)
