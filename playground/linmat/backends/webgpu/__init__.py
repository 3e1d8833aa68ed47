"""The WebGPU backend, on the browser's WebGPU in Pyodide and on wgpu everywhere else."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from ...core.dtypes import bfloat16, float16, float32
from ..protocol import Adapter, Backend, Progress, Tuned, without_suspending
from . import tuning
from .driver import COMPILING, MATRICES, Driver, Found, Limits


def _platform() -> Any:
    if sys.platform == "emscripten":
        from . import browser as module
    else:
        from . import native as module
    return module


def adapters() -> Sequence[Adapter]:
    return [_adapter(found, None) for found in _platform().find()]


async def discover() -> None:
    await _platform().discover()


def restricted(index: int, limits: Limits) -> Adapter:
    """Adapter `index` with at most these limits and the portable tuning, to test what another GPU would do.

    Within the specification's default limits, it also has no optional feature.
    """
    return _adapter(_platform().find()[index], limits)


@cache
def _adapter(found: Found, limits: Limits | None) -> Adapter:
    full = limits is None or any(map(operator.gt, limits, Limits()))

    last: Driver | None = None

    async def start(driver: Driver, block: bool) -> Backend:
        from .backend import WebGpuBackend

        nonlocal last
        if limits is None:
            table = tuning.FAMILIES[found.family or tuning.family(found.description, found.is_software)]
            backend = WebGpuBackend(driver, table, found.notes)
        else:
            driver.limits = Limits(*map(min, driver.limits, limits))
            backend = WebGpuBackend(driver, tuning.PORTABLE, None)
        backend.target = backend.target._replace(capped_loops=found.is_software)
        # A browser that cannot block learns of a bad shader too late to fall back, so its next device does.
        if last is not None and COMPILING in (last.failure or ""):
            backend.target = backend.target.portable()
            return backend
        last = driver
        if MATRICES in driver.features:
            from .trials import vet_matrices

            await vet_matrices(backend, block)
        return backend

    async def open_async() -> Backend:
        assert found.open_async is not None
        return await start(await found.open_async(full), block=False)

    return Adapter(
        found.kind,
        found.description,
        (float32, float16, bfloat16),
        found.is_software,
        lambda: without_suspending(start(found.open(full), block=True)),
        open_async if found.open_async else None,
        _tune,
    )


async def _tune(backend: Any, steps: Progress, block: bool, forget: bool) -> Tuned:
    from .tuner import tune

    return await tune(backend, steps, block, forget)
