"""Sizes the work to the device, then times and checks each workload."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np

from ..core.errors import DeviceError
from ..core.progress import bar
from ..core.view import ceil_div
from ..engine.device import Device, empty_cache
from . import workloads
from .clock import Clock
from .results import Measurement, Results
from .workloads import Data, Workload

_SMALLEST_BLOCK = 1 << 18
# The most that one binding holds under WebGPU's default limits.
LARGEST_BLOCK = 128 << 20
# The blocks that are read add up to this, which is more than the caches of processors and GPUs hold.
ROTATED_BYTES = 192 << 20
# A device that needs longer than this to pass over its blocks is too slow for a cache to matter, and gets fewer.
_ROTATION_SECONDS = 0.1
# Sizes grow until a call takes this long, which hides the cost of launching it.
_COPY_SECONDS = 0.002
_PRODUCT_SECONDS = 0.015
# NumPy does as many of the rows as it can in this time. Without a BLAS, all of them could take a minute.
_NUMPY_SECONDS = 0.2

_BATCHES = (1, 8, 64)
_WIDTHS = (256, 4096)
_TOLERANCE = {"float32": 1e-5, "float16": 1e-3}


async def measure(device: Device, clock: Clock, progress: bool) -> Results:
    try:
        with bar(4 + len(_BATCHES) + len(_WIDTHS), f"Timing {device}", show=progress, unit="step") as shown:
            return Results(device, await _measure_all(device, clock, shown.update))
    finally:
        empty_cache(device)


async def _measure_all(device: Device, clock: Clock, advance: Callable[[], object]) -> tuple[Measurement, ...]:
    data = await _sized_data(device, clock)
    side = await _sized_square(data, clock)
    advance()
    width = 4096 if data.size >= 1 << 22 else 1024
    product = partial(workloads.product, data)
    makers: list[Callable[[], Workload]] = [
        partial(workloads.copy, data),
        *(partial(workloads.transform, data, n) for n in _WIDTHS),
        *(partial(product, f"linear, {m} row{'s' * (m > 1)}", m, width, data.size // width) for m in _BATCHES),
        partial(product, "linear, square", side, side, side),
        partial(product, "linear, float16", side, side, side, "float16"),
    ]
    found: list[Measurement] = []
    for make in makers:
        work = make()
        seconds = await clock.seconds(work.step)
        error = await _checked_error(work, clock, device)
        numpy_seconds, numpy_rows = await _numpy_seconds(work)
        rate = work.nbytes / seconds / 1e9
        found.append(
            Measurement(
                operation=work.operation,
                label=work.label,
                dtype=work.dtype,
                shape=work.shape,
                seconds=seconds,
                gflop_per_s=work.flops / seconds / 1e9,
                gb_per_s=rate,
                flop_per_byte=work.flops / work.nbytes,
                numpy_seconds=numpy_seconds,
                numpy_rows=numpy_rows,
                vs_numpy=numpy_seconds / seconds,
                vs_copy=rate / found[0].gb_per_s if found else 1.0,
                error=error,
            )
        )
        advance()
    return tuple(found)


async def _rough_seconds(work: Workload, clock: Clock, enough: float) -> float:
    """A time that would end the growing is taken twice, so that one stall does not leave a fast device small work."""
    seconds = await clock.seconds(work.step, runs=1)
    return seconds if seconds < enough else min(seconds, await clock.seconds(work.step, runs=1))


async def _sized_data(device: Device, clock: Clock) -> Data:
    nbytes = _SMALLEST_BLOCK
    while True:
        seconds = await _rough_seconds(workloads.copy(Data(device, nbytes, 1)), clock, _COPY_SECONDS)
        if seconds >= _COPY_SECONDS or nbytes >= LARGEST_BLOCK:
            break
        nbytes = min(nbytes * (4 if 4 * seconds < _COPY_SECONDS else 2), LARGEST_BLOCK)
    empty_cache(device)
    host_blocks = ceil_div(ROTATED_BYTES, nbytes)
    affordable = int(_ROTATION_SECONDS / seconds)
    device_blocks = max(min(host_blocks, affordable), 2)
    return Data(device, nbytes, device_blocks, host_blocks)


async def _sized_square(data: Data, clock: Clock) -> int:
    side = 128
    while (2 * side) ** 2 <= data.size:
        work = workloads.product(data, "", side, side, side)
        if await _rough_seconds(work, clock, _PRODUCT_SECONDS) >= _PRODUCT_SECONDS:
            break
        side *= 2
    return side


async def _checked_error(work: Workload, clock: Clock, device: Device) -> float:
    """The relative error of the first, middle and last rows that the timed calls left."""
    rows = sorted({0, work.shape[0] // 2, work.shape[0] - 1})
    found = np.array([(await clock.read(work.output[row]))[work.columns] for row in rows], np.float64)
    expected = np.array([work.expected(row) for row in rows])
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    if not error <= _TOLERANCE[work.dtype]:
        raise DeviceError(
            f"bench: {work.label} on {device!r} is wrong by {error:.1e}, and may be by {_TOLERANCE[work.dtype]:.0e}. "
            "Do not trust this device, and please report it with the output of `linmat info`."
        )
    return error


async def _numpy_seconds(work: Workload) -> tuple[float, int]:
    """The time that NumPy's best way needs for all the rows, and on how many of them that was measured."""
    total = work.shape[0]

    def seconds_per_row(step: Callable[[int, int], object]) -> float:
        rows = 1
        while True:
            start = perf_counter()
            step(rows, rows)
            elapsed = perf_counter() - start
            if rows == total or elapsed > _NUMPY_SECONDS / 4:
                return elapsed / rows
            rows = min(4 * rows, total)

    ways = {step: seconds_per_row(step) for step in work.numpy_steps}
    fastest = min(ways, key=ways.__getitem__)
    per_row = ways[fastest]
    rows = total if per_row * total <= _NUMPY_SECONDS else max(int(_NUMPY_SECONDS / per_row), 1)
    seconds = await Clock().seconds(lambda i: fastest(i, rows))
    return seconds * total / rows, rows
