"""`wgsl_kernel`: the user's own WGSL, run on `Array`s."""

from __future__ import annotations

import numbers
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core import options
from ..core.dtypes import float16, float32, int32
from ..core.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from ..engine import memory
from ..engine.array import Array
from ..engine.device import Device, DeviceLike, chosen, init, resolve
from ..plan import wgsl
from ..plan.wgsl_errors import ShaderError, Source

if TYPE_CHECKING:
    from ..backends.webgpu.backend import WebGpuBackend
    from ..backends.webgpu.custom import Pipeline

__all__ = ["ShaderError", "WgslKernel", "wgsl_kernel", "wgsl_kernel_async"]

_LARGEST_F32 = float(np.finfo(np.float32).max)
_RANGES = {"i32": range(-(1 << 31), 1 << 31), "u32": range(1 << 32)}


def wgsl_kernel(source: str, *, name: str = "kernel", device: DeviceLike = None) -> WgslKernel:
    """Compiles a WGSL compute shader, whose entry point is `main`, into a function of `Array`s.

    It runs on `device`, else on the default device if that has WebGPU, else on the best one that has.
    A shader that does not compile raises `ShaderError`. `name` stands for the kernel in errors and profiles.

    >>> scale = lm.wgsl_kernel('''
    ... @group(0) @binding(0) var<uniform> factor: f32;
    ... @group(0) @binding(1) var<storage, read_write> x: array<f32>;
    ... @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) { x[id.x] *= factor; }
    ... ''')
    >>> x = lm.asarray([1, 2, 3], "float32", scale.device)
    >>> scale(x, factor=10, workgroups=3)
    >>> x.tolist()
    [10.0, 20.0, 30.0]
    """
    return compile_now(_source(source, name), device)


async def wgsl_kernel_async(source: str, *, name: str = "kernel", device: DeviceLike = None) -> WgslKernel:
    """`wgsl_kernel`, also in browsers that cannot block."""
    return await compile_async(_source(source, name), device)


def compile_now(source: Source, device: DeviceLike) -> WgslKernel:
    shader, place = wgsl.parse(source), _place(device)
    if not place.backend.can_block():
        raise DeviceError(
            "wgsl_kernel waits for the compiler, and this browser cannot block here. "
            "Use `await lm.wgsl_kernel_async(source)`, or a %%wgsl cell."
        )
    return WgslKernel(shader, place)


async def compile_async(source: Source, device: DeviceLike) -> WgslKernel:
    from ..backends.webgpu import custom

    shader = wgsl.parse(source)
    await init()
    place = _place(device)
    await custom.check(_backend(place), shader)
    return WgslKernel(shader, place)


def _source(text: Any, name: Any) -> Source:
    if not isinstance(text, str) or not isinstance(name, str):
        raise ArgumentError(
            f"wgsl_kernel: source and name must be strings, not {type(text).__name__} and {type(name).__name__}."
        )
    return Source(name, "\n".join(text.splitlines()))


def _place(device: DeviceLike) -> Device:
    place = chosen(device)
    if place is not None and place.kind in ("webgpu", "metal"):
        return place
    if device is not None:
        raise DeviceError(f'wgsl_kernel: {place} does not run WGSL. Use device="webgpu".')
    return resolve("webgpu")


def _backend(device: Device) -> WebGpuBackend:
    backend: Any = device.backend
    return backend  # type: ignore[no-any-return]


class WgslKernel:
    """A compiled shader. Call it with its arrays, its uniform values by name, and `workgroups`."""

    def __init__(self, shader: wgsl.Shader, device: Device) -> None:
        self.name = shader.source.name
        self.source = shader.source.text
        self.device = device
        self._shader = shader
        self._pipeline = self._compile()

    def _compile(self) -> Pipeline:
        from ..backends.webgpu.custom import Pipeline

        return Pipeline(_backend(self.device), self._shader)

    def __repr__(self) -> str:
        return f"<WGSL kernel {self._signature()} on {self.device}>"

    def _signature(self) -> str:
        arrays, values = [each.name for each in self._shader.arrays], [*self._shader.params, "workgroups"]
        return f"{self.name}({', '.join([*arrays, '*', *values])})"

    def __call__(self, /, *positional: Array, **named: Any) -> None:
        """Queues the shader. Arrays go by name or in the order of their bindings, and `read_write` ones are changed.

        `workgroups` is a count, or a pair of counts along x and y.
        """
        arguments = self._bind(positional, named)
        given = [self._array(binding, arguments[binding.name]) for binding in self._shader.arrays]
        params = b"".join(self._value(name, kind, arguments[name]) for name, kind in self._shader.params.items())
        grid = self._grid(arguments["workgroups"])
        if self._pipeline.backend.lost:
            self._pipeline = self._compile()
        self._pipeline.require_room([x._view for x in given], grid)
        if 0 in grid:
            return
        written = [binding.written for binding in self._shader.arrays]
        bound = [x.copy() if self._needs_copy(i, given, written) else x for i, x in enumerate(given)]
        self._run(bound, written, params, grid)
        for x, stand_in, changed in zip(given, bound, written, strict=True):
            if changed and stand_in is not x:
                x[...] = stand_in

    def _bind(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        arrays = [each.name for each in self._shader.arrays]
        wanted, placed = [*arrays, *self._shader.params, "workgroups"], dict(zip(arrays, positional, strict=False))
        if len(positional) > len(arrays):
            problem = f"{len(positional)} arrays were given, but the shader binds {len(arrays)}"
        elif unknown := [name for name in named if name not in wanted]:
            problem = f"the shader has no {' or '.join(unknown)}"
        elif twice := [name for name in named if name in placed]:
            problem = f"{twice[0]} was given twice"
        elif missing := [name for name in wanted if name not in placed and name not in named]:
            problem = f"no value was given for {' or '.join(missing)}"
        else:
            return placed | named
        raise ArgumentError(f"{self.name}: {problem}. Call it as {self._signature()}.")

    def _array(self, binding: wgsl.Binding, x: Any) -> Array:
        what = f"{self.name}: {binding.name}"
        if not isinstance(x, Array):
            raise ArgumentError(
                f"{what} is a {type(x).__name__}. Make an Array with lm.asarray(x, device=kernel.device)."
            )
        if x.device is not self.device:
            raise DeviceError(f"{what} is on {x.device}, but the kernel is on {self.device}. Move it with .to(device).")
        memory.require_alive(x)
        needed = {"f32": float32, "f16": float16, "i32": int32, "u32": x.dtype}[binding.scalar]
        if x.dtype is not needed:
            raise DTypeError(
                f"{what} is {x.dtype} but its {binding.scalar} needs {needed}. u32 gives any array's bits."
            )
        if binding.written and memory.is_readonly(x):
            raise ArgumentError(f"{what} is read_write, but the Array is read-only.")
        if x.nbytes % binding.unit:
            raise ShapeError(f"{what} has {x.nbytes} bytes, but its binding needs a multiple of {binding.unit}.")
        return x

    def _value(self, name: str, kind: str, value: Any) -> bytes:
        if kind != "f32":
            if (number := options.integer(self.name, name, value)) not in _RANGES[kind]:
                raise ArgumentError(f"{self.name}: {name} is {number}, which is out of range for {kind}.")
            return struct.pack("<I", number % (1 << 32))
        size: Any = abs(value) if isinstance(value, numbers.Real) else None
        if size is None or not size <= _LARGEST_F32:
            raise ArgumentError(f"{self.name}: {name} is {value!r} but must be a number that is finite as an f32.")
        return struct.pack("<f", value)

    def _grid(self, workgroups: Any) -> tuple[int, int]:
        given = workgroups if isinstance(workgroups, tuple | list) else [workgroups]
        counts = [options.integer(self.name, "workgroups", count, 0) for count in given]
        if not counts or any(count != 1 for count in counts[2:]):
            raise ArgumentError(
                f"{self.name}: workgroups is {workgroups} but must be a count, or counts along x and y."
            )
        return counts[0], (*counts, 1)[1]

    def _needs_copy(self, i: int, arrays: list[Array], written: list[bool]) -> bool:
        """WebGPU refuses a dispatch that binds a written buffer twice, so all but one of the bindings get a copy."""
        x, names = arrays[i], [each.name for each in self._shader.arrays]
        if not x.size:
            raise ShapeError(
                f"{self.name}: {names[i]} is empty, which WebGPU cannot bind. With workgroups=0 it may be."
            )
        shared = False
        for j, y in enumerate(arrays[:i] if written[i] else arrays):
            if written[j] and memory.share_memory(x, y):
                (low, high), (start, end) = x._view.bounds(), y._view.bounds()
                if written[i] and low < end and start < high:
                    raise ArgumentError(f"{self.name}: {names[j]} and {names[i]} overlap, and both are read_write.")
                shared = True
        return shared or not self._pipeline.binds(x._view)

    def _run(self, arrays: list[Array], written: list[bool], params: bytes, grid: tuple[int, int]) -> None:
        launch = self._pipeline.launch([x._view for x in arrays], params, grid)
        memory.run("wgsl", launch, arrays, [x for x, changed in zip(arrays, written, strict=True) if changed])
