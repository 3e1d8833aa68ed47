"""`Kernel`: one launch of a file in native/cuda, described without a device."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...core.errors import OutOfMemoryError
from ...core.view import View

# These mirror native/cuda/common.cuh and the enums beside it.
AXES = 8
ROLES = 8
DTYPE_CODES = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4, "int32": 5}
CODES = (None, "relu", "gelu", "gelu_tanh", "silu", "copy", "negative", "add", "subtract", "multiply", "divide")

_MAX_BLOCKS = (1 << 31) - 1


class _Operand(ctypes.Structure):
    _fields_ = (
        ("offset", ctypes.c_int64),
        ("step", ctypes.c_int64 * AXES),
        ("dtype", ctypes.c_int32),
        ("vector", ctypes.c_int32),
    )


class Params(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64 * ROLES),
        ("operand", _Operand * ROLES),
        ("size", ctypes.c_int64 * AXES),
        ("count", ctypes.c_int64),
        ("depth", ctypes.c_int64),
        ("alpha", ctypes.c_double),
        ("beta", ctypes.c_double),
        ("first_axis", ctypes.c_int32),
        ("code", ctypes.c_int32),
    )


class Source(NamedTuple):
    """One variant of one file."""

    filename: str
    defines: tuple[tuple[str, str], ...]

    @staticmethod
    def of(filename: str, **defines: object) -> Source:
        defines["PARAMS_BYTES"] = ctypes.sizeof(Params)
        return Source(filename, tuple((name, str(value)) for name, value in defines.items()))


@dataclass(frozen=True)
class Kernel:
    name: str
    source: Source
    views: Sequence[View | None]
    """By role: the output first. All have the same number of axes, at most `AXES`."""
    blocks: int
    threads: int
    scalars: Mapping[str, int | float] = field(default_factory=dict)
    """Values for the fields of `Params` from `count` on."""
    batches: int = 1
    shared_bytes: int = 0

    def __post_init__(self) -> None:
        if self.blocks > _MAX_BLOCKS:
            raise OutOfMemoryError(f"{self.name} would need {self.blocks:,} blocks, and a CUDA grid holds 2³¹ - 1.")

    def params(self) -> Params:
        """All but the addresses."""
        out = self.views[0]
        assert out is not None
        params = Params(first_axis=AXES - out.ndim, **self.scalars)
        params.size[:] = [1] * (AXES - out.ndim) + list(out.shape)
        for operand, view in zip(params.operand, self.views, strict=False):
            if view is not None:
                operand.offset, operand.dtype, operand.vector = (
                    view.offset,
                    DTYPE_CODES[view.dtype],
                    view.has_runs(-1, 4),
                )
                operand.step[AXES - view.ndim :] = view.strides
        return params


def peel(views: Sequence[View | None], rank: int) -> Iterator[list[View | None]]:
    """The views with at most `rank` axes, once for each index of the leading axes that had to go."""
    out = views[0]
    assert out is not None
    extra = max(out.ndim - rank, 0)
    for index in np.ndindex(*out.shape[:extra]):
        yield [view and view.subscript(index) for view in views]
