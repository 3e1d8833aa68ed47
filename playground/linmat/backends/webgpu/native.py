"""Finding GPUs with wgpu: Metal on macOS, Vulkan and DX12 elsewhere."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from ...core.cache import folder, write_atomically
from ...core.errors import DeviceError
from .driver import Driver, Found

# OpenGL is left out: it repeats the others' GPUs, with looser arithmetic.
_APIS = ("Metal", "Vulkan", "D3D12")
_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")


def find() -> Sequence[Found]:
    found = _search()
    if isinstance(found, str):
        raise DeviceError(found)
    return found


async def discover() -> None:
    """wgpu finds its adapters without an event loop."""


@cache
def _search() -> Sequence[Found] | str:
    """The adapters, or the reason why there are none."""
    try:
        import wgpu.backends.wgpu_native
    except Exception as error:
        return f"wgpu could not be loaded ({error!r}). Install it with: pip install wgpu"
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forked)
    # With no desktop, the Wayland library complains on stderr unless this is set.
    quiet = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if quiet:
        os.environ["XDG_RUNTIME_DIR"] = os.path.join(tempfile.gettempdir(), "linmat-no-desktop")
    try:
        adapters = wgpu.gpu.enumerate_adapters_sync()
    except Exception as error:
        return f"wgpu could not list its adapters: {error}"
    finally:
        if quiet:
            del os.environ["XDG_RUNTIME_DIR"]
    return rank(adapters) or (
        "wgpu found no Metal, Vulkan or DX12 adapter. Install your GPU's driver; on Debian and Ubuntu, "
        "`apt install libvulkan1 mesa-vulkan-drivers` serves AMD and Intel GPUs and adds a software adapter."
    )


def rank(adapters: Sequence[Any]) -> list[Found]:
    """wgpu's adapters, best first, with each GPU once."""
    usable = [adapter for adapter in adapters if adapter.info["backend_type"] in _APIS]
    api_of: dict[tuple[int, int], str] = {}
    found = []
    for adapter in sorted(usable, key=_preference):
        info = adapter.info
        api = info["backend_type"]
        # Windows lists one GPU under two APIs. Two cards of one model under one API are both kept.
        if api_of.setdefault((info["vendor_id"], info["device_id"]), api) == api:
            name = f"{info['device']} ({api})"
            kind = "metal" if api == "Metal" else "webgpu"
            found.append(Found(kind, name, info["adapter_type"] == "CPU", _File(name), partial(_open, adapter)))
    return found


class _File:
    """`Notes` in the cache folder."""

    def __init__(self, adapter: str) -> None:
        self._name = f"{zlib.crc32(adapter.encode()):08x}.json"
        self._unsaved: str | None = None

    def read(self) -> str:
        if self._unsaved is not None:
            return self._unsaved
        try:
            return (folder() / "webgpu" / self._name).read_text(encoding="utf-8")
        except (OSError, UnicodeError):
            return ""

    async def write(self, text: str, block: bool) -> bool:
        saved = write_atomically(folder() / "webgpu" / self._name, text.encode())
        self._unsaved = None if saved else text
        return saved


def _preference(adapter: Any) -> tuple[int, int]:
    kind = adapter.info["adapter_type"]
    return _TYPES.index(kind if kind in _TYPES else "Unknown"), _APIS.index(adapter.info["backend_type"])


_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()
_fork_failure: str | None = None


def _forked() -> None:
    """The driver's threads are not in the child, so any wait for the GPU would hang."""
    global _fork_failure
    _fork_failure = 'WebGPU does not survive fork. Start worker processes with "spawn", or use device="cpu" in them.'
    for driver in _drivers:
        driver.failure = _fork_failure
    # Freeing the parent's objects would crash the child, whether it drops an array or merely exits.
    if api := sys.modules.get("wgpu.backends.wgpu_native._api"):
        api.GPUObjectBase._release = lambda _: None


@cache
def _spare_children_the_drivers_exit() -> None:
    """Mesa's and NVIDIA's exit handlers crash a forked child, and NVIDIA's hangs the parent. The child leaves first."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        os.register_at_fork(after_in_child=partial(libc.on_exit, libc._exit, None))


def _open(adapter: Any, full: bool) -> Driver:
    from .wgpu_driver import WgpuDriver

    if _fork_failure is not None:
        raise DeviceError(_fork_failure)
    driver = WgpuDriver(adapter, full)
    _drivers.add(driver)
    if sys.platform == "linux":
        _spare_children_the_drivers_exit()
    return driver
