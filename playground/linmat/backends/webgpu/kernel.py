"""`Kernel`: one dispatch, described without a device, and the binding windows that its views need."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import float16
from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from . import template
from .driver import F16, MATRICES, SUBGROUPS

# The largest offset alignment that a device may ask for.
_ALIGNMENT = 256
_VECTOR_BYTES = 16
# Both axes of a grid together hold this many workgroups, and a shader counts in 32 bits.
_MAX_COUNT = 65535**2

WORK_PER_BYTE = 16
"""A GPU does about this many operations in the time that it moves a byte."""

_EXTENSIONS = {F16: "f16", SUBGROUPS: "subgroups", MATRICES: "chromium_experimental_subgroup_matrix"}


def window(view: View) -> tuple[int, int]:
    """The (offset, size) in bytes of the smallest binding that holds the view. No binding may be empty."""
    low, high = (index * view.dtype.itemsize for index in view.bounds())
    start = low - low % _ALIGNMENT
    return start, max(ceil_div(high - start, _VECTOR_BYTES), 1) * _VECTOR_BYTES


class Operand(NamedTuple):
    """What operand.wgsl is told."""

    binding: int
    dtype: str
    written: bool
    vector: bool
    wide: bool
    f16: bool


@dataclass(frozen=True)
class Kernel:
    name: str
    shader: str
    constants: Mapping[str, Any]
    views: Mapping[str, View]
    """By their names in the shader. The one named "out" is written."""
    axes: Sequence[str]
    """Names for the views' last axes. Those before them are walked by `locate`."""
    vectors: Collection[str]
    params: Mapping[str, int | float]
    groups: int
    flops: int = 0
    wide: Collection[str] = ()
    """Those of `vectors` that are read eight halves at a time."""
    needs: tuple[str, ...] = ()
    """Optional features that the shader cannot do without."""
    offered: Collection[str] = ()
    """Those that it may use."""
    streamed: int = 0
    """The bytes that it reads, where broadcasting can make that more than its bindings hold."""
    part: range | None = None
    """The workgroups of this dispatch, if it is one of several."""

    def __post_init__(self) -> None:
        for name, value in {**self.params, "workgroups": self.groups}.items():
            if isinstance(value, int) and value > _MAX_COUNT:
                raise OutOfMemoryError(
                    f"{self.name} would count to {value:,} ({name}), which is past WebGPU's 32-bit limit of "
                    f'{_MAX_COUNT:,}. Work on parts of the data, or use device="cpu".'
                )

    @property
    def dispatched(self) -> int:
        return self.groups if self.part is None else len(self.part)

    @property
    def work(self) -> int:
        """About how long it takes, counted in operations."""
        moved = max(sum(window(view)[1] for view in self.views.values()), self.streamed)
        return (self.flops + WORK_PER_BYTE * moved) * self.dispatched // self.groups

    def grid(self, max_width: int) -> tuple[int, int]:
        height = ceil_div(self.dispatched, max_width)
        return ceil_div(self.dispatched, height), height

    def uniforms(self, grid_width: int) -> dict[str, int | float]:
        out = self.views["out"]
        rank = out.ndim - len(self.axes)
        values = {**self.params, "groups": self.groups, "grid_width": grid_width}
        if self.part is not None:
            values["first_group"] = self.part.start
        values.update((f"size{axis}", out.shape[axis]) for axis in range(1, rank))
        labels = [*(f"step{axis}" for axis in range(rank)), *self.axes]
        for name, view in self.views.items():
            values[f"{name}_offset"] = view.offset - window(view)[0] // view.dtype.itemsize
            values.update((f"{name}_{label}", step) for label, step in zip(labels, view.strides, strict=True))
        return values

    def packed_uniforms(self, grid_width: int) -> bytes:
        with np.errstate(over="ignore"):
            words = [
                int(np.float32(value).view(np.uint32)) if isinstance(value, float) else value % (1 << 32)
                for value in self.uniforms(grid_width).values()
            ]
        return np.array(words + [0] * (-len(words) % 4), "<u4").tobytes()

    def variant(self) -> dict[str, Any]:
        """Everything that the shader's text depends on. Sizes and strides are not part of it."""
        operands = {}
        for binding, (name, view) in enumerate(self.views.items(), start=1):
            written, vector = name == "out", name in self.vectors
            f16 = F16 in self.offered and view.dtype is float16 and written and not vector
            operands[name] = Operand(binding, view.dtype.name, written, vector, name in self.wide, f16)
        needs = {*self.needs, *(F16 for operand in operands.values() if operand.f16)}
        return {
            **self.constants,
            "EXTENSIONS": [extension for feature, extension in _EXTENSIONS.items() if feature in needs],
            "RANK": self.views["out"].ndim - len(self.axes),
            "PARAMS": [(name, "f32" if isinstance(v, float) else "u32") for name, v in self.uniforms(0).items()],
            "OPERANDS": operands,
        }

    def source(self) -> str:
        return template.expand(self.shader, self.variant())
