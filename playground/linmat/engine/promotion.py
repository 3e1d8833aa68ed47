"""The dtypes that a call would use, for callers that upload an operand ahead of it and must not change its outcome."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..core.dtypes import DType, accumulator, float64
from ..core.view import Shape, View
from ..plan.operation import ASIDE
from ..plan.specs import Scratch, Spec
from . import host
from .device import Device, resolve
from .prepared import prepare


class Kind(NamedTuple):
    """All that promotion asks of an operand."""

    dtype: DType | None
    """None for lists, integers and booleans."""
    resident: bool = False
    """Whether it is an `Array` or a GPU tensor."""


class Outcome(NamedTuple):
    result: DType
    operands: tuple[DType | None, ...]
    """With each operand in its dtype here, the result is the same whichever of them are `Array`s."""
    sums: DType


class _Shapeless(NamedTuple):
    """An operation with its shapes left out, so that the rules are asked of `Prepared` and not stated twice."""

    name: str
    operand_names: tuple[str, ...]

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        return ()

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        return iter(())


@lru_cache(maxsize=256)
def outcome(
    name: str, roles: tuple[str, ...], kinds: tuple[Kind | None, ...], out_dtype: DType | None, device: Device | None
) -> Outcome:
    """Of operation `name`, whose operands have these `roles`. `device` is the one that the user chose, if any."""
    keys = tuple(
        kind and (View.dense(kind.dtype, ()) if kind.resident and kind.dtype else host.scalar_form(kind.dtype))
        for kind in kinds
    )
    prepared = prepare(_Shapeless(name, roles), keys, None, out_dtype, device or resolve("cpu"), True)
    held = [view and view.dtype for view in prepared.views]
    voters = [i for i, dtype in enumerate(held) if dtype and roles[i] not in ASIDE]
    # Beside a narrower Array, float64 host data would be narrowed.
    wide = any(held[i] is float64 for i in voters)
    operands = tuple(float64 if wide and i in voters else dtype for i, dtype in enumerate(held))
    return Outcome(prepared.fresh.dtype, operands, accumulator(prepared.fresh.dtype, *[float64] * wide))
