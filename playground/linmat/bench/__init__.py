"""How fast a device is, beside NumPy and beside its own copy bandwidth. `linmat bench` prints the same."""

from __future__ import annotations

from ..backends.protocol import without_suspending
from ..core import options
from ..core.errors import ArgumentError, DeviceError
from ..engine.device import Device, DeviceLike, best, chosen, init
from .clock import Awaiting, Blocking, Clock
from .pytorch import compared, counterpart
from .results import Measurement, Results, described
from .suite import measure
from .sweep_results import Shot, Sweep
from .sweeping import Sweeper

__all__ = ["Measurement", "Results", "Shot", "Sweep", "run", "run_async", "sweep", "sweep_async"]

_MOST_CASES = 100_000


def run(device: DeviceLike = None, *, progress: bool = True) -> Results:
    """Times copies, products and transforms on `device`, at sizes that suit it, and checks their results.

    >>> results = lm.bench.run("cpu", progress=False)
    >>> [row.operation for row in results.measurements if row.dtype == "float16"]
    ['linear']
    >>> results.copy_gb_per_s > 0
    True
    """
    place = chosen(device) or best()
    return without_suspending(measure(place, _blocking("run", place), progress))


async def run_async(device: DeviceLike = None, *, progress: bool = True) -> Results:
    """`run`, also in browsers that cannot block."""
    await init()
    place = chosen(device) or best()
    return await measure(place, Awaiting(place), progress)


def sweep(
    device: DeviceLike = None, *, seed: int = 0, count: int = 200, pytorch: bool = True, progress: bool = True
) -> Sweep:
    """Times and checks `count` products, transforms, row operations and copies, with shapes drawn from `seed`.

    Each is compared with a floor that the device's own best rates set. With `pytorch`, also with PyTorch, if that is
    installed and runs on the same hardware.

    >>> found = lm.bench.sweep("cpu", count=4, pytorch=False, progress=False)
    >>> [shot.case.group for shot in found.shots]
    ['products', 'transforms', 'row operations', 'copies']
    """
    place = chosen(device) or best()
    return without_suspending(_sweep(place, _blocking("sweep", place), seed, count, pytorch, progress))


async def sweep_async(
    device: DeviceLike = None, *, seed: int = 0, count: int = 200, pytorch: bool = True, progress: bool = True
) -> Sweep:
    """`sweep`, also in browsers that cannot block."""
    await init()
    place = chosen(device) or best()
    return await _sweep(place, Awaiting(place), seed, count, pytorch, progress)


def _blocking(name: str, place: Device) -> Clock:
    if not place.backend.can_block():
        raise DeviceError(
            f"bench.{name} has to wait for the GPU, and this browser cannot. Use `await bench.{name}_async()`."
        )
    return Blocking(place)


async def _sweep(place: Device, clock: Clock, seed: int, count: int, pytorch: bool, progress: bool) -> Sweep:
    seed, count = options.integer("sweep", "seed", seed), options.integer("sweep", "count", count)
    if not 1 <= count <= _MOST_CASES:
        raise ArgumentError(f"sweep: count is {count} but must be from 1 to {_MOST_CASES:,}.")
    peer = counterpart(place) if pytorch else None
    found = Sweep(described(place), seed, tuple(await Sweeper(place, clock).run(seed, count, progress)))
    return compared(found, peer, progress) if peer else found
