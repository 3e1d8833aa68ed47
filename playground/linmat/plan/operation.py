"""What the plan of a public function provides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from ..core.promotion import Counted, Signature
from ..core.view import Shape, View
from .specs import Scratch, Spec


class Operation(Protocol):
    """A named tuple that holds a function's checked options.

    Operands come in the order of the signature. One that the caller left out is None. Any number in the options or
    the views may be a `Symbol`, so put numbers into text only to raise an error.
    """

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def signature(self) -> Signature:
        """The operands' roles, and the result's dtype."""

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        """Checks the operands' shapes, and raises `ShapeError` where they do not fit."""

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        """The steps that fill `out` from the operands' views. It is not empty, unless a further result is not."""


class SeveralResults(Operation, Protocol):
    def further_results(self, shapes: Sequence[Any], counted: Counted) -> Sequence[View]:
        """Dense views of the results after the first. `specs` finds them in `scratch.results`."""
