"""`Recorder`: an operand that notes an operation instead of undergoing it. `fuse` traces with these."""

from __future__ import annotations

from typing import Any

from ..plan.reductions import Reduction


class Recorder:
    """Not an `ABC`, which would slow down the check that every elementwise call makes."""

    __slots__ = ()

    def record(self, name: str, operands: tuple[Any, ...], out: Any, out_dtype: Any) -> Any:
        """The stand-in for the result of scalar function `name`."""
        raise NotImplementedError

    def reduce(self, op: Reduction, out: Any, out_dtype: Any) -> Any:
        """The stand-in for the result of a reduction of this operand."""
        raise NotImplementedError
