"""A user's shader on one opened WebGPU device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ...core.errors import ArgumentError, DeviceError, DeviceLostError, OutOfMemoryError
from ...core.view import View
from ...plan.wgsl import Shader
from ..protocol import Launch
from .backend import WebGpuBackend

# The largest offset alignment that a device may ask for.
_ALIGNMENT = 256
_KEPT_DISPATCHES = 64
# Nothing is known of a user's kernel, so a workgroup counts as much as one of a product's tiles.
_WORK_PER_GROUP = 1 << 20


async def check(backend: WebGpuBackend, shader: Shader) -> None:
    """Raises `ShaderError` unless the shader compiles. It needs no blocking, and spares the device."""
    room = backend.driver.limits.workgroup_bytes
    if report := await backend.driver.check_shader(shader.code(room), [each.written for each in shader.arrays]):
        raise shader.error(report, room)


class Pipeline:
    """Where the browser cannot block, a shader must pass `check` first: an error here would end the device."""

    def __init__(self, backend: WebGpuBackend, shader: Shader) -> None:
        self.backend = backend
        self._shader = shader
        room = backend.driver.limits.workgroup_bytes
        try:
            with backend.alive():
                written = [each.written for each in shader.arrays]
                self._pipeline = backend.driver.create_pipeline(shader.code(room), written)
        except DeviceLostError:
            raise
        except DeviceError as error:
            raise shader.error(str(error), room) from None
        self._runner = lru_cache(_KEPT_DISPATCHES)(self._create_runner)

    def binds(self, view: View) -> bool:
        """Whether a binding can be exactly this view, so that the shader sees its length and none of its neighbours."""
        return view.is_dense and view.offset * view.dtype.itemsize % _ALIGNMENT == 0

    def require_room(self, views: Sequence[View], grid: tuple[int, int]) -> None:
        name, limits = self._shader.source.name, self.backend.target.limits
        if max(grid) > limits.grid_width:
            raise ArgumentError(
                f"{name}: workgroups is {grid if grid[1] != 1 else grid[0]}, but this device takes at most "
                f"{limits.grid_width:,} along an axis. Use both axes, or give each thread more to do."
            )
        for binding, view in zip(self._shader.arrays, views, strict=True):
            if view.nbytes > self.backend.target.binding_bytes:
                raise OutOfMemoryError(
                    f"{name}: {binding.name} has {view.nbytes:,} bytes, but this device binds at most "
                    f"{self.backend.target.binding_bytes:,}. Run the kernel on parts of it."
                )

    def launch(self, views: Sequence[View], params: bytes, grid: tuple[int, int]) -> Launch:
        windows = tuple((view.offset * view.dtype.itemsize, view.nbytes) for view in views)
        # A uniform binding cannot be empty, and its size is rounded to 16 bytes.
        padded = params + bytes(16 - len(params) % 16)
        work = _WORK_PER_GROUP * grid[0] * grid[1]
        return Launch(self._shader.source.name, self._runner(len(padded), windows), (padded, grid, work))

    def _create_runner(self, params_bytes: int, windows: Sequence[tuple[int, int]]) -> Any:
        with self.backend.alive():
            dispatch = self.backend.driver.create_dispatch(self._pipeline, params_bytes, windows)
        return self.backend.runner(dispatch, range(len(windows)))
