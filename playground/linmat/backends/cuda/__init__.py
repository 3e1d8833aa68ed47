"""The CUDA backend: finding the cards, and saying what is missing where there is none."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from functools import cache, partial

from ...core.dtypes import bfloat16, float16, float32, float64
from ...core.errors import DeviceError
from ..protocol import Adapter, Backend
from .tuning import Target

_INSTALL = 'install linmat with its extra, as in pip install ".[cuda]" for CUDA 13 or ".[cuda12]" for CUDA 12'
_OLDEST_CARD = 75


def adapters() -> Sequence[Adapter]:
    found = _search()
    if isinstance(found, str):
        raise DeviceError(found)
    return found


async def discover() -> None:
    """CUDA finds its cards without an event loop."""


@cache
def _search() -> Sequence[Adapter] | str:
    """The cards in CUDA's order, or the reason why none can be used."""
    try:
        if not all(importlib.util.find_spec(f"cuda.{name}") for name in ("bindings", "pathfinder")):
            raise ModuleNotFoundError
    except (ImportError, ValueError):
        return f"the CUDA packages are missing. On a machine with an NVIDIA GPU, {_INSTALL}."
    try:
        return _cards()
    except DeviceError as error:
        return str(error)


def _cards() -> Sequence[Adapter]:
    from cuda.bindings import driver

    from . import compiler, cublaslt
    from .context import checked

    try:
        checked(driver.cuInit, 0)
        count = checked(driver.cuDeviceGetCount)
    except DeviceError as error:
        raise DeviceError(f"{error}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.") from None
    except (RuntimeError, OSError):
        raise DeviceError("no NVIDIA driver was found. Install the driver for your GPU.") from None
    try:
        major = compiler.version()[0]
        cublaslt.library()
    except (RuntimeError, OSError) as error:
        reason = str(error).splitlines()[0]
        raise DeviceError(f"NVRTC or cuBLAS could not be loaded ({reason}). To get them, {_INSTALL}.") from None
    if (newest := checked(driver.cuDriverGetVersion) // 1000) < major:
        raise DeviceError(f"the driver runs CUDA {newest} and the packages are for {major}. {_remedy(newest)}")

    cards = []
    for ordinal in range(count):
        card = checked(driver.cuDeviceGet, ordinal)
        name = checked(driver.cuDeviceGetName, 256, card).partition(b"\0")[0].decode(errors="replace")
        generation, revision, multiprocessors, shared = (
            checked(driver.cuDeviceGetAttribute, getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{key}"), card)
            for key in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
                "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
            )
        )
        target = Target(10 * generation + revision, multiprocessors, shared)
        # Leaving one card out would renumber the rest, and cuda:N must mean what it does to other libraries.
        if target.capability < _OLDEST_CARD:
            raise DeviceError(
                f"{name} is sm_{target.capability}, and linmat needs sm_{_OLDEST_CARD} or newer. "
                'Use device="webgpu", or hide that card with CUDA_VISIBLE_DEVICES.'
            )
        dtypes = (float32, float16, bfloat16, float64)
        cards.append(
            Adapter("cuda", f"{name} (sm_{target.capability})", dtypes, False, partial(_open, ordinal, target))
        )
    if not cards:
        raise DeviceError("the driver sees no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return cards


def _remedy(driver_major: int) -> str:
    if driver_major != 12:
        return "Update the driver."
    # The newest libraries that are installed load first, so adding older ones would change nothing.
    return 'Update the driver, or run pip uninstall nvidia-cuda-nvrtc nvidia-cublas and then pip install ".[cuda12]".'


@cache
def _open(ordinal: int, target: Target) -> Backend:
    """Always the same backend: CUDA cannot renew a lost context, so that goes on raising `DeviceLostError`."""
    from .backend import CudaBackend

    return CudaBackend(ordinal, target)
