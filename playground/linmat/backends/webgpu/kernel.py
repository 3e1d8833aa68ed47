"""`Kernel`: one dispatch, described without a device, and the binding windows that its views need."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.dtypes import float16
from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from ...plan import symbols
from . import template
from .driver import F16, MATRICES, SUBGROUPS

# The largest offset alignment that a device may ask for.
_ALIGNMENT = 256
_VECTOR_BYTES = 16
# Both axes of a grid together hold this many workgroups, and a shader counts in 32 bits.
_MAX_COUNT = 65535**2
# From here on, a double rounds to an infinite float32.
_SINGLE_OVERFLOW = float.fromhex("0x1.ffffffp127")

WORK_PER_BYTE = 16
"""A GPU does about this many operations in the time that it moves a byte."""

_EXTENSIONS = {F16: "f16", SUBGROUPS: "subgroups", MATRICES: "chromium_experimental_subgroup_matrix"}


def window(view: View) -> tuple[int, int]:
    """The (offset, size) in bytes of the smallest binding that holds the view. No binding may be empty."""
    low, high = (index * view.dtype.itemsize for index in view.bounds())
    start = low - low % _ALIGNMENT
    return start, max(ceil_div(high - start, _VECTOR_BYTES), 1) * _VECTOR_BYTES


def binding_start(view: View, limit: int) -> int:
    """Where the binding of a view starts. It is as round as `limit` allows, so that a view can move within it."""
    low, high = (index * view.dtype.itemsize for index in view.bounds())
    if high <= limit:
        return 0
    coarse = max(limit // 16 // _ALIGNMENT, 1) * _ALIGNMENT
    start = int(low // coarse) * coarse
    return start if high <= start + limit else int(low // _ALIGNMENT) * _ALIGNMENT


def is_written(name: str) -> bool:
    return name.startswith("out")


def _word(value: float) -> tuple[str, float]:
    """A parameter as `struct` packs it. A negative integer is the same bits as itself modulo 2³²."""
    if symbols.is_float(value):
        return "f", value * math.inf if abs(value) >= _SINGLE_OVERFLOW else value
    return "I", value if 0 <= value < 1 << 32 else value % (1 << 32)


class Operand(NamedTuple):
    """What operand.wgsl is told."""

    binding: int
    dtype: str
    written: bool
    vector: bool
    wide: bool
    f16: bool
    atomic: bool


@dataclass(frozen=True)
class Kernel:
    name: str
    shader: str
    constants: Mapping[str, Any]
    views: Mapping[str, View]
    """By their names in the shader. Those that start with "out" are written, and one is just that."""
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
    atomic: Collection[str] = ()
    """The views that it updates with atomics of its own."""
    part: range | None = None
    """The workgroups of this dispatch, if it is one of several."""

    def __post_init__(self) -> None:
        for name, value in {**self.params, "workgroups": self.groups}.items():
            if not symbols.is_float(value) and value > _MAX_COUNT:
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
        spans = ((view.bounds(), view.dtype.itemsize) for view in self.views.values())
        moved = max(sum((high - low) * itemsize for (low, high), itemsize in spans), self.streamed)
        whole = self.flops + WORK_PER_BYTE * moved
        return whole if self.part is None else whole * len(self.part) // self.groups

    def grid(self, max_width: int) -> tuple[int, int]:
        if self.dispatched <= max_width:
            return self.dispatched, 1
        height = ceil_div(self.dispatched, max_width)
        return ceil_div(self.dispatched, height), height

    def uniforms(self, grid_width: int, starts: Sequence[int]) -> dict[str, int | float]:
        out = self.views["out"]
        rank = out.ndim - len(self.axes)
        values = {**self.params, "groups": self.groups, "grid_width": grid_width}
        if self.part is not None:
            values["first_group"] = self.part.start
        values.update((f"size{axis}", out.shape[axis]) for axis in range(1, rank))
        labels = [*(f"step{axis}" for axis in range(rank)), *self.axes]
        for (name, view), start in zip(self.views.items(), starts, strict=True):
            values[f"{name}_offset"] = view.offset - start // view.dtype.itemsize
            values.update((f"{name}_{label}", step) for label, step in zip(labels, view.strides, strict=True))
        return values

    def packed_uniforms(self, grid_width: int, starts: Sequence[int]) -> tuple[bytes, int]:
        """The parameters of a dispatch whose bindings have these starts, and their length."""
        words = [_word(value) for value in self.uniforms(grid_width, starts).values()]
        words += [("I", 0)] * (-len(words) % 4)
        return symbols.pack(words), 4 * len(words)

    def variant(self) -> dict[str, Any]:
        """Everything that the shader's text depends on. Sizes and strides are not part of it."""
        operands = {}
        for binding, (name, view) in enumerate(self.views.items(), start=1):
            written, vector = is_written(name), name in self.vectors
            f16 = F16 in self.offered and view.dtype is float16 and written and not vector
            operands[name] = Operand(
                binding, view.dtype.name, written, vector, name in self.wide, f16, name in self.atomic
            )
        needs = {*self.needs, *(F16 for operand in operands.values() if operand.f16)}
        uniforms = self.uniforms(0, [0] * len(self.views))
        return {
            **self.constants,
            "EXTENSIONS": [extension for feature, extension in _EXTENSIONS.items() if feature in needs],
            "RANK": self.views["out"].ndim - len(self.axes),
            "PARAMS": [(name, "f32" if symbols.is_float(value) else "u32") for name, value in uniforms.items()],
            "OPERANDS": operands,
        }

    def source(self) -> str:
        return template.expand(self.shader, self.variant())
