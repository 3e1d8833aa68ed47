"""Whether a model fits, told from its configuration alone."""

from __future__ import annotations

import contextlib

from ..backends.protocol import Buffer
from ..core import ram
from ..core.errors import OutOfMemoryError
from ..core.formats import PLANES
from ..engine import memory
from ..engine.device import Device
from ..rounding.recipe import GROUP_SIZE
from .config import Config
from .packing import TABLE_BITS

_PROBE_BYTES = 1 << 27


def estimate(config: Config, bits: int | None, float_bytes: int = 2) -> int:
    """The bytes of the weights. Each group of codes has a float16 scale."""
    tables = config.vocabulary * config.width * (1 if config.tied else 2)
    if bits is None:
        return float_bytes * (config.block_weights + tables)
    return int(config.block_weights * (bits + 16 / GROUP_SIZE) + tables * (TABLE_BITS + 16 / 32)) // 8


def available(device: Device, wanted: int) -> tuple[int, str]:
    """How much of `wanted` there is room for, and what sets that."""
    # The host counts for a GPU too, since a layer keeps a copy there with which to outlive a lost device.
    most, cause = ram.limit()
    wanted, backend = min(wanted, most), device.backend
    if wanted <= _PROBE_BYTES or backend.host_memory or device.is_software or not backend.can_block():
        return wanted, cause
    # WebGPU does not tell how much memory there is, so the way to know is to ask for it.
    held: list[Buffer] = []
    with contextlib.suppress(OutOfMemoryError):
        while len(held) * _PROBE_BYTES < wanted:
            held.append(backend.allocate(_PROBE_BYTES))
    found = len(held) * _PROBE_BYTES
    held.clear()
    backend.empty_cache()
    return (wanted, cause) if found >= wanted else (found, "the device's free memory")


def require(config: Config, bits: int | None, needed: int, device: Device) -> None:
    room, cause = available(device, needed)
    if room >= needed:
        return
    fitting = [each for each in PLANES if estimate(config, each) <= room and each != bits]
    if fitting:
        remedy = f"With bits={max(fitting)} its float weights would pack into {_gb(estimate(config, max(fitting)))}."
    else:
        remedy = f"Even bits={min(PLANES)} would take {_gb(estimate(config, min(PLANES)))}. Use a smaller model."
    raise OutOfMemoryError(
        f"the model needs {_gb(needed)} on {device}, and there is room for {_gb(room)}, set by {cause}. {remedy}"
    )


def require_table(config: Config, bits: int | None, float_bytes: int, device: Device) -> None:
    """The embedding is the largest array, and WebGPU limits the size of each."""
    size = config.vocabulary * config.width
    try:
        memory.require_room(device, size * (float_bytes if bits is None else TABLE_BITS // 8))
    except OutOfMemoryError as error:
        remedy = f"With any bits, as in bits=8, it takes {_gb(size)}." if bits is None else "Use a smaller model."
        raise OutOfMemoryError(f"the model's embedding does not fit in one array. {remedy}\n{error}") from None


def _gb(nbytes: int) -> str:
    return f"{nbytes / 1e9:.3g} GB"
