"""Times and checks drawn cases, beside what the device's own best rates would allow."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import NDArray, as_dtype
from ..core.errors import DeviceError
from ..core.progress import bar
from ..core.view import ceil_div
from ..engine.array import Array
from ..engine.device import Device, empty_cache
from ..ops.creation import asarray, empty
from ..ops.hadamard import fwht
from ..ops.products import linear, matmul
from ..ops.rows import layer_norm, rms_norm, softmax
from ..plan.bases import base_order
from . import checking
from .clock import Clock
from .drawing import DTYPES, Case, Room, Stored, draw
from .sweep_results import Shot

LARGEST_ROOM = Room(256 << 20, 1 << 38)
# A run is short, because there are hundreds. It lasts several times as long as a wait for an idle device does.
RUN_SECONDS = 0.006
_WAITS_IN_A_RUN = 20

_SMALLEST_BYTES, _SMALLEST_SIDE, _LARGEST_SIDE = 1 << 18, 128, 4096
# Sizes grow until a copy and a product take this long.
_COPY_SECONDS, _PRODUCT_SECONDS = 0.004, 0.01
# Operands repeat with this prime period, so that no two lines are alike.
_PERIOD = 65521
# A longer row does not fit on a multiprocessor, so its transform takes two passes over memory.
_ONE_PASS = 1 << 16

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "copy": Array.copy,
    **{function.__name__: function for function in (linear, matmul, fwht, softmax, layer_norm, rms_norm)},
}


class Pool:
    """Two blocks of one dtype, from which calls take their operands in turn, so that large ones are in no cache."""

    def __init__(self, device: Device, dtype: str, nbytes: int) -> None:
        self.period = asarray(np.random.default_rng(0).standard_normal(_PERIOD, np.float32), dtype, device)
        size = nbytes // as_dtype(dtype).itemsize
        first, whole = empty(size, dtype, device), size // _PERIOD * _PERIOD
        first[:whole].reshape(-1, _PERIOD)[...] = self.period
        first[whole:] = self.period[: size - whole]
        self._blocks = [first, first.copy()]

    def step(self, case: Case) -> Callable[[int], Any]:
        function, options = _FUNCTIONS[case.operation], case.options
        turns = [
            [block[: math.prod(shape)].reshape(shape).transpose(axes) for shape, axes in case.operands]
            for block in self._blocks
        ]
        return lambda i: function(*turns[i % 2], **options)


class Rates(NamedTuple):
    """The best that the device does in one dtype."""

    call_seconds: float
    bytes_per_s: float
    flop_per_s: float

    def floor(self, case: Case) -> float:
        """The time of the case's traffic as a copy, of its arithmetic as a square product, or of the smallest call."""
        nbytes, flops = sum(case.sizes), case.flops
        if case.operation == "fwht":
            x = case.views[0]
            n = case.options.get("block", x.shape[case.options.get("axis", -1)])
            nbytes *= 1 if n <= _ONE_PASS else 2
            flops = 2 * (base_order(n) or 1) * x.size
        return max(self.call_seconds, nbytes / self.bytes_per_s, flops / self.flop_per_s)


def _plain_copy(dtype: str, nbytes: int) -> Case:
    return Case("copies", "copy", dtype, (Stored.of(nbytes // as_dtype(dtype).itemsize),), {})


def _square(dtype: str, side: int) -> Case:
    return Case("products", "linear", dtype, (Stored.of(side, side),) * 2, {})


class Sweeper:
    def __init__(self, device: Device, clock: Clock) -> None:
        self._device, self._clock, self._idle = device, clock, 0.0

    async def run(self, seed: int, count: int, progress: bool) -> list[Shot]:
        try:
            with bar(count, f"Sweeping {self._device}", show=progress, unit="shape") as shown:
                self._idle = min([await self._wait_seconds() for _ in range(5)])
                room, side = await self._room()
                cases = draw(seed, count, room)
                shots: dict[int, Shot] = {}
                for dtype in DTYPES:
                    chosen = {i: case for i, case in enumerate(cases) if case.dtype == dtype}
                    if chosen:
                        found = await self._shots(list(chosen.values()), room, side, shown.update)
                        shots.update(zip(chosen, found, strict=True))
                return [shots[i] for i in range(count)]
        finally:
            empty_cache(self._device)

    async def _wait_seconds(self) -> float:
        start = perf_counter()
        await self._clock.wait()
        return perf_counter() - start

    async def _seconds(self, step: Callable[[int], object]) -> float:
        length = max(RUN_SECONDS, _WAITS_IN_A_RUN * self._idle)
        return await self._clock.seconds(step, length=length, idle=self._idle)

    async def _room(self) -> tuple[Room, int]:
        """What the device does in a few milliseconds, and the side of such a square product."""
        nbytes, side = _SMALLEST_BYTES, _SMALLEST_SIDE
        while True:
            pool = Pool(self._device, "float32", nbytes)
            seconds = await self._seconds(pool.step(_plain_copy("float32", nbytes)))
            if nbytes >= LARGEST_ROOM.nbytes or seconds > _COPY_SECONDS / 2:
                break
            nbytes *= 4
        while True:
            square = _square("float32", side)
            seconds = await self._seconds(pool.step(square))
            if side >= _LARGEST_SIDE or 4 * square.sizes[0] > nbytes or seconds > _PRODUCT_SECONDS / 2:
                break
            side *= 2
        flops = 1 << round(math.log2(square.flops * _PRODUCT_SECONDS / seconds))
        return Room(nbytes, min(flops, LARGEST_ROOM.flops)), side

    async def _shots(self, cases: Sequence[Case], room: Room, side: int, advance: Callable[[], object]) -> list[Shot]:
        """For cases of one dtype."""
        dtype = cases[0].dtype
        empty_cache(self._device)
        pool = Pool(self._device, dtype, room.nbytes)
        period = (await self._clock.read(pool.period.astype("float32"))).astype(np.float64)
        steps = [pool.step(case) for case in cases]
        if self._device.kind == "cuda":
            _compile_side_by_side(steps)
        tiny, copy, square = _plain_copy(dtype, 64), _plain_copy(dtype, room.nbytes), _square(dtype, side)
        times = [await self._seconds(pool.step(case)) for case in (tiny, copy, square)]
        rates = Rates(times[0], sum(copy.sizes) / times[1], square.flops / times[2])
        shots = []
        for case, step in zip(cases, steps, strict=True):
            error = await self._checked_error(case, step(0), period)
            shots.append(Shot(case, await self._seconds(step), rates.floor(case), error))
            advance()
        return shots

    async def _checked_error(self, case: Case, result: Array, period: NDArray) -> float:
        errors = []
        for sample in checking.samples(case, period):
            line = await self._clock.read(result[sample.line].astype("float32"))
            errors.append(sample.error(line, case.dtype))
        error, allowed = float(np.max(errors)), checking.TOLERANCE[case.dtype]
        if not error <= allowed:
            raise DeviceError(
                f"bench: {case.dtype} {case.label} on {self._device!r} is wrong by {error:.1e}, and may be by "
                f"{allowed:.0e}. Do not trust this device, and please report it with the output of `linmat info`."
            )
        return error


def _compile_side_by_side(steps: Sequence[Callable[[int], object]]) -> None:
    """A first sweep would otherwise spend most of its time waiting for NVRTC on one core."""

    def call(step: Callable[[int], object]) -> None:
        step(0)

    with ThreadPoolExecutor(min(ceil_div(os.cpu_count() or 1, 2), 8)) as threads:
        list(threads.map(call, steps))
