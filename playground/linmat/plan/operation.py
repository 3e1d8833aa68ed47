"""What the plan of a public function provides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from ..core.view import Shape, View
from .specs import Scratch, Spec

# Operands of these names have no say in the result's dtype. Ids and codes are int32.
SIGNS, IDS, CODES, SCALES, SHIFT = "signs", "ids", "codes", "scales", "the layer's bias"
ASIDE = frozenset({SIGNS, IDS, CODES, SCALES, SHIFT})

IN_PLACE = frozenset({"fwht", "ifwht"})
"""The operations whose `specs` accept the first operand and `out` as one view."""


class Operation(Protocol):
    """A hashable value that holds a function's checked options.

    Operands come in the order of `operand_names`. One that the caller left out is None.
    """

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def operand_names(self) -> tuple[str, ...]: ...

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        """Checks the operands' shapes, and raises `ShapeError` where they do not fit."""

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        """The steps that fill `out`, which is not empty, from the operands' views."""
