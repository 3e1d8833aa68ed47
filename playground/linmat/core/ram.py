"""Host memory: what one array can take at most, and typed errors for what does not fit."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from .errors import OutOfMemoryError

UNCHECKED_BYTES = 1 << 28
"""Up to this size, finding the limit would take a noticeable share of the time."""

_MEMINFO = Path("/proc/meminfo")
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_REMEDY = "Drop arrays, work on parts, or use a half dtype."


def limit() -> tuple[int, str]:
    """The most bytes that an array could ever have here, and what sets that."""
    bits = "32-bit addresses, as in WebAssembly's heap" if sys.maxsize < 1 << 32 else "the address space"
    # Linux and macOS may grant more than they have, and then kill the process that writes it.
    systems: dict[str, Callable[[], list[tuple[int, str]]]]
    systems = {"linux": _linux_limits, "darwin": _macos_limits, "win32": _windows_limits}
    return min([(sys.maxsize, bits), *systems.get(sys.platform, list)()])


def _linux_limits() -> list[tuple[int, str]]:
    limits = []
    with contextlib.suppress(OSError, KeyError):
        sizes = {name: int(n) << 10 for name, n in re.findall(r"(\w+): +(\d+) kB", _MEMINFO.read_text())}
        limits.append((sizes["MemTotal"] + sizes["SwapTotal"], "this machine's memory and swap"))
        for path in _CONTAINER_LIMITS:
            with contextlib.suppress(OSError, ValueError):
                limits.append((int(path.read_text()) + sizes["SwapTotal"], "this container's memory and swap"))
    return limits


def _macos_limits() -> list[tuple[int, str]]:
    # Swap files are made as they are needed, so their total says nothing.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return [(2 * memory, "this machine's memory and as much swap")]


def _windows_limits() -> list[tuple[int, str]]:
    # MEMORYSTATUSEX. Its first word holds its own size, and its fourth is ullTotalPageFile, the commit limit.
    status = (ctypes.c_uint64 * 8)(64)
    if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):  # type: ignore[attr-defined, unused-ignore]
        return []
    return [(status[3], "this machine's memory and page file")]


def require(nbytes: int) -> None:
    """Refuses an array that could never fit."""
    if nbytes > UNCHECKED_BYTES:
        most, cause = limit()
        if nbytes > most:
            raise OutOfMemoryError(
                f"cpu: cannot allocate {nbytes:,} bytes, which is past the limit of {most:,} set by {cause}. {_REMEDY}"
            )


def exhausted(what: str) -> OutOfMemoryError:
    """The error for an allocation that was tried, and failed."""
    heap = " WebAssembly's heap holds 4 GiB in all." if sys.maxsize < 1 << 32 else ""
    return OutOfMemoryError(f"cpu: cannot allocate {what}: host memory is used up.{heap} {_REMEDY}")


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """`np.empty`, or `OutOfMemoryError`."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    require(nbytes)
    try:
        return np.empty(shape, dtype)
    except MemoryError:
        raise exhausted(f"{nbytes:,} bytes") from None
