"""How fast a device is, beside NumPy and beside its own copy bandwidth. `linmat bench` prints the same."""

from __future__ import annotations

from ..backends.protocol import without_suspending
from ..core.errors import DeviceError
from ..engine.device import DeviceLike, best, chosen, init
from .clock import Awaiting, Blocking
from .results import Measurement, Results
from .suite import measure

__all__ = ["Measurement", "Results", "run", "run_async"]


def run(device: DeviceLike = None, *, progress: bool = True) -> Results:
    """Times copies, products and transforms on `device`, at sizes that suit it, and checks their results.

    >>> results = lm.bench.run("cpu", progress=False)
    >>> [row.operation for row in results.measurements if row.dtype == "float16"]
    ['linear']
    >>> results.copy_gb_per_s > 0
    True
    """
    place = chosen(device) or best()
    if not place.backend.can_block():
        raise DeviceError("bench.run has to wait for the GPU, and this browser cannot. Use `await bench.run_async()`.")
    return without_suspending(measure(place, Blocking(place), progress))


async def run_async(device: DeviceLike = None, *, progress: bool = True) -> Results:
    """`run`, also in browsers that cannot block."""
    await init()
    place = chosen(device) or best()
    return await measure(place, Awaiting(place), progress)
