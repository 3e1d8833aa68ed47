"""`Kernel`: one launch of a file in native/cuda, described without a device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import OutOfMemoryError
from ...core.view import View
from ...plan.symbols import pack

# These mirror native/cuda/common.cuh.
AXES = 8
ROLES = 7
"""How many operands `Params` holds, unless a variant asks for more."""
MAX_ROLES = 32
"""A kernel's parameters may take 4 KB."""
DTYPE_CODES = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4, "int32": 5, "bool": 6}
_SCALARS = {"count": "q", "depth": "q", "alpha": "d", "beta": "d", "first_axis": "i", "code": "i"}

_MAX_BLOCKS = (1 << 31) - 1


def params_bytes(roles: int) -> int:
    return roles * (8 + 8 + 8 * AXES + 8) + 8 * AXES + 40


class Source(NamedTuple):
    """One variant of one file."""

    filename: str
    defines: tuple[tuple[str, str], ...]

    @staticmethod
    def of(filename: str, roles: int = ROLES, /, **defines: object) -> Source:
        defines.update(ROLES=roles, PARAMS_BYTES=params_bytes(roles))
        return Source(filename, tuple((name, str(value)) for name, value in defines.items()))


@dataclass(frozen=True)
class Kernel:
    name: str
    source: Source
    views: Sequence[View | float | None]
    """By role: the output first. All views have the same number of axes, at most `AXES`."""
    blocks: int
    threads: int
    scalars: Mapping[str, int | float] = field(default_factory=dict)
    """Values for the fields of `Params` from `count` on."""
    batches: int = 1
    shared_bytes: int = 0

    def __post_init__(self) -> None:
        if self.blocks > _MAX_BLOCKS:
            raise OutOfMemoryError(f"{self.name} would need {self.blocks:,} blocks, and a CUDA grid holds 2³¹ - 1.")

    @property
    def roles(self) -> int:
        return int(dict(self.source.defines)["ROLES"])

    def params(self) -> bytes:
        """All that comes after the addresses."""
        out = self.views[0]
        assert isinstance(out, View)
        operands = [*self.views, *[None] * (self.roles - len(self.views))]
        fields = [each for operand in operands for each in _operand_fields(operand)]
        fields += [("q", n) for n in (*[1] * (AXES - out.ndim), *out.shape)]
        scalars = {**dict.fromkeys(_SCALARS, 0), "first_axis": AXES - out.ndim, **self.scalars}
        return pack([*fields, *((_SCALARS[name], value) for name, value in scalars.items())])


def _operand_fields(x: View | float | None) -> list[tuple[str, Any]]:
    if not isinstance(x, View):
        return [("d", 0 if x is None else x), (f"{8 * AXES + 8}s", b"")]
    steps = [("q", step) for step in (*[0] * (AXES - x.ndim), *x.strides)]
    aligned = x.aligns_runs(-1, 4)
    return [("q", x.offset), *steps, ("i", DTYPE_CODES[x.dtype]), ("h", aligned and x.has_runs(-1, 4)), ("h", aligned)]


def peel(views: Sequence[Any], rank: int) -> Iterator[list[Any]]:
    """The views with at most `rank` axes, once for each index of the leading axes that had to go."""
    extra = views[0].ndim - rank
    if extra <= 0:
        yield list(views)
        return
    for index in np.ndindex(*map(int, views[0].shape[:extra])):
        yield [view.subscript(index) if isinstance(view, View) else view for view in views]
