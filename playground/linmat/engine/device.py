"""Finding, choosing and opening devices."""

from __future__ import annotations

import os
import re
import threading
from typing import Any, TypeAlias

import numpy as np

from .. import backends
from ..backends.protocol import Adapter, Backend
from ..core.dtypes import DType
from ..core.errors import ArgumentError, DeviceError, DTypeError
from . import faults, hooks

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A thread that was opening a device does not exist in the child.
    os.register_at_fork(after_in_child=_renew_lock)


class Device:
    """A place where arrays live and work runs. `lm.devices()` lists them.

    >>> cpu = lm.zeros(1, device="cpu").device
    >>> cpu.kind, cpu.is_software, "float64" in cpu.dtypes
    ('cpu', False, True)
    """

    def __init__(self, adapter: Adapter, name: str) -> None:
        self.name = name
        self.kind = adapter.kind
        self.description = adapter.description
        self.dtypes = adapter.dtypes
        self.is_software = adapter.is_software
        self._adapter = adapter
        self._backend: Backend | None = None
        # The bytes of each storage, by a weak reference whose callback is `pop`. That runs no Python, so it needs no
        # lock, and cannot swallow a Ctrl-C.
        self._live: dict[object, int] = {}

    @property
    def backend(self) -> Backend:
        """The backend, opened on first use and again after it was lost. Its interface is not public."""
        backend = self._backend
        if backend is None or backend.lost:
            with _lock:
                backend = self._backend
                if backend is None or backend.lost:
                    backend = self._backend = self._adapter.open()
        return backend

    def _require(self, dtype: DType, what: str) -> None:
        if dtype.is_float and dtype not in self.dtypes:
            raise DTypeError(
                f'{what}: {self} has no {dtype}. Narrow the data with dtype="float32" '
                '(as in lm.asarray(x, dtype="float32")), or use device="cpu".'
            )

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.description}{' (software)' * self.is_software}>"

    def _repr_html_(self) -> str:
        return hooks.html("devices", [self])

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (self.name,)

    def __deepcopy__(self, memo: object) -> Device:
        return self


class _Listing(list[Device]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str | None:
        return hooks.html("devices", self) if all(isinstance(each, Device) for each in self) else None


DeviceLike: TypeAlias = Device | str | None

_by_adapter: dict[Adapter, Device] = {}
_by_name: dict[str, Device] = {}
_set_default: Device | None = None
_best: Device | None = None


def of_kind(kind: str) -> list[Device]:
    """The devices that answer to `kind`, or `DeviceError` with the reason why there is none."""
    found: list[Device] = []
    with _lock:
        for adapter in backends.provider(kind).adapters():
            if adapter not in _by_adapter:
                index = sum(device.kind == adapter.kind for device in found)
                _by_adapter[adapter] = Device(adapter, f"{adapter.kind}:{index}" if index else adapter.kind)
            found.append(_by_adapter[adapter])
    # Metal is one of the things that WebGPU runs on, so it answers to both names.
    found = [device for device in found if kind in (device.kind, "webgpu")]
    if not found:
        raise DeviceError(f'no adapter here runs on {kind}, which needs macOS. Use device="webgpu".')
    return found


def devices() -> list[Device]:
    """The usable devices, best first: CUDA, Metal, other hardware WebGPU, the CPU, software WebGPU.

    >>> "cpu" in [device.name for device in lm.devices()]
    True
    """
    found: dict[Device, None] = {}
    for kind in backends.KINDS:
        try:
            found.update(dict.fromkeys(of_kind(kind)))
        except DeviceError:
            continue
    ranks = ("cuda", "metal", "webgpu", "cpu")
    return _Listing(sorted(found, key=lambda device: (device.is_software, ranks.index(device.kind))))


def resolve(device: Device | str) -> Device:
    """The device for a name such as "cpu" or "webgpu:1"."""
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and device in _by_name:
        return _by_name[device]
    match = re.fullmatch(r"([a-z]+)(?::(0|[1-9][0-9]*))?", device) if isinstance(device, str) else None
    if match is None or match[1] not in backends.KINDS:
        raise DeviceError(
            f"unknown device {device!r}: give one of lm.devices(), or one of {', '.join(backends.KINDS)}, "
            'with an optional index as in "webgpu:1".'
        )
    try:
        found = of_kind(match[1])
    except DeviceError as error:
        raise DeviceError(f"device {device!r} is not available: {error}") from None
    index = int(match[2] or 0)
    if index >= len(found):
        raise DeviceError(f"device {device!r} is not available: the choice is {', '.join(map(repr, found))}.")
    _by_name[device] = found[index]
    return found[index]


def chosen(device: DeviceLike = None) -> Device | None:
    """The device that the user asked for, by argument, `set_default_device` or LINMAT_DEVICE, if they did."""
    if device is not None:
        return resolve(device)
    if _set_default is not None:
        return _set_default
    name = os.environ.get("LINMAT_DEVICE")
    try:
        return resolve(name) if name else None
    except DeviceError as error:
        raise DeviceError(f"LINMAT_DEVICE: {error}") from None


def best() -> Device:
    global _best
    if _best is None:
        # CUDA comes first, so where it works there is no need to start up wgpu as well.
        try:
            _best = of_kind("cuda")[0]
        except DeviceError:
            _best = devices()[0]
    return _best


def automatic(dtype: DType | None, *, reads_back: bool = False) -> Device:
    """Where host data goes if nobody chose: the best device, unless it lacks `dtype` or could not be waited for."""
    device = best()
    lacks = dtype is not None and dtype.is_float and dtype not in device.dtypes
    return resolve("cpu") if lacks or (reads_back and not device.backend.can_block()) else device


def default_device() -> Device:
    """The device set by `set_default_device` or LINMAT_DEVICE, else the first of `devices()`.

    >>> lm.zeros(1).device is lm.default_device()
    True
    """
    return chosen() or best()


def set_default_device(device: DeviceLike) -> None:
    """Sends work to `device` unless a call says otherwise. None returns to the automatic choice.

    >>> lm.set_default_device("cpu")
    >>> lm.zeros(1).device.name
    'cpu'
    >>> lm.set_default_device(None)
    """
    global _set_default
    if not (device is None or isinstance(device, Device | str)):
        raise ArgumentError(f"set_default_device takes a device, a name or None, not {device!r}.")
    _set_default = None if device is None else resolve(device)


async def init() -> None:
    """Opens the browser's GPU. Needed only in browsers that cannot block; harmless elsewhere.

    >>> import asyncio  # In a notebook, write `await lm.init()`.
    >>> asyncio.run(lm.init())
    """
    global _best
    for kind in backends.KINDS:
        await backends.provider(kind).discover()
    _best = None
    for device in devices():
        open_async = device._adapter.open_async
        if open_async is not None and (device._backend is None or device._backend.lost):
            backend = await open_async()
            # Another task may have opened it meanwhile, and made arrays there.
            if device._backend is None or device._backend.lost:
                device._backend = backend


def _opened(device: DeviceLike) -> list[Backend]:
    asked = list(_by_adapter.values()) if device is None else [resolve(device)]
    return [each._backend for each in asked if each._backend is not None]


def synchronize(device: DeviceLike = None) -> None:
    """Waits for the work queued on `device`, or on every device.

    >>> y = lm.fwht(lm.zeros(1024))  # On a GPU this is only queued, so a timing must wait.
    >>> lm.synchronize(y.device)
    """
    for backend in _opened(device):
        backend.synchronize()
        faults.check(backend)


async def synchronize_async(device: DeviceLike = None) -> None:
    """`synchronize` for browsers that cannot block.

    >>> import asyncio  # In a notebook, write `await lm.synchronize_async()`.
    >>> asyncio.run(lm.synchronize_async("cpu"))
    """
    for backend in _opened(device):
        # A read takes its turn after all the work before it.
        await backend.read_async(backend.allocate(4), 0, np.empty(4, np.uint8))
        await faults.check_async(backend)


def empty_cache(device: DeviceLike = None) -> None:
    """Gives the pooled memory of `device`, or of every device, back for other libraries to use.

    >>> kept = lm.zeros(2)
    >>> lm.empty_cache()
    >>> kept.tolist()
    [0.0, 0.0]
    """
    for backend in _opened(device):
        if not backend.lost:
            backend.empty_cache()


def memory_in_use(device: DeviceLike = None) -> int:
    """The bytes of live arrays on `device`, or on the default device. Views count once; pooled buffers do not.

    >>> import gc
    >>> _ = gc.collect()
    >>> before = lm.memory_in_use()
    >>> a = lm.zeros(256)
    >>> lm.memory_in_use() - before
    1024
    """
    return sum((chosen(device) or best())._live.copy().values())
