"""A card's primary context, which PyTorch and CuPy share, and the checking of every driver call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver

from ...core.errors import DeviceError, DeviceLostError, OutOfMemoryError

_Result = driver.CUresult

# After one of these, the context refuses all work until the process ends.
_FATAL = {
    f"CUDA_ERROR_{name}"
    for name in (
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "MISALIGNED_ADDRESS",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "HARDWARE_STACK_ERROR",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "ASSERT",
        "ECC_UNCORRECTABLE",
        "NVLINK_UNCORRECTABLE",
        "CONTAINED",
        "TENSOR_MEMORY_LEAK",
        "MPS_CLIENT_TERMINATED",
        "CONTEXT_IS_DESTROYED",
    )
}

_FORKED = 'CUDA does not survive fork; start worker processes with "spawn"'


def explain(name: str, status: Any) -> str:
    text = driver.cuGetErrorString(status)[1] or b"no description"
    hint = f". {_FORKED}" if status == _Result.CUDA_ERROR_NOT_INITIALIZED else ""
    return f"{name} failed: {text.decode()} ({status.name}){hint}"


def checked(function: Any, *arguments: Any) -> Any:
    """A driver call that needs no context."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(explain(function.__name__, status))
    return results[0] if len(results) == 1 else results


class Context:
    """`with context:` takes the card's lock and makes the context current, and then restores the caller's."""

    def __init__(self, ordinal: int, on_loss: Callable[[], None]) -> None:
        self._on_loss = on_loss
        self.ordinal = ordinal
        self.failure: str | None = None
        self.lock = threading.RLock()
        self.handle = self.call(driver.cuDevicePrimaryCtxRetain, checked(driver.cuDeviceGet, ordinal))
        self.address = int(self.handle)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_behind)

    def _leave_behind(self) -> None:
        # A thread of the parent may have held the lock, and the driver's own locks too, so the child calls nothing.
        self.lock = threading.RLock()
        self.failure = _FORKED
        self._on_loss()

    def __enter__(self) -> None:
        self.lock.acquire()
        try:
            self.call(driver.cuCtxPushCurrent, self.handle)
        except BaseException:
            self.lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            (status, _) = driver.cuCtxPopCurrent()
            # Any call may repeat an earlier fault, which must not hide the error that is on its way.
            if status and error[0] is None:
                self.fail("cuCtxPopCurrent", status)
        finally:
            self.lock.release()

    def call(self, function: Any, *arguments: Any) -> Any:
        if self.failure is not None:
            self._lost()
        status, *results = function(*arguments)
        if status:
            self.fail(function.__name__, status)
        return results[0] if len(results) == 1 else results

    def done(self, event: Any) -> bool:
        (status,) = driver.cuEventQuery(event)
        if status and status != _Result.CUDA_ERROR_NOT_READY:
            self.fail("cuEventQuery", status)
        return not status

    def fail(self, name: str, status: Any) -> NoReturn:
        message = explain(name, status)
        if status == _Result.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"cuda:{self.ordinal}: {message}")
        if status.name in _FATAL:
            self.failure = message
            self._on_loss()
            self._lost()
        raise DeviceError(f"cuda:{self.ordinal}: {message}")

    def _lost(self) -> NoReturn:
        raise DeviceLostError(f"cuda:{self.ordinal} is lost until this process restarts: {self.failure}")


class Event:
    """A CUDA event that is destroyed when dropped. Make it inside the context."""

    def __init__(self, context: Context, *, timing: bool = False) -> None:
        flags = driver.CUevent_flags
        self.handle = context.call(
            driver.cuEventCreate, flags.CU_EVENT_DEFAULT if timing else flags.CU_EVENT_DISABLE_TIMING
        )
        self._context = context
        self._destroy = driver.cuEventDestroy

    def __del__(self) -> None:
        # A context that is gone takes its events with it.
        if hasattr(self, "_destroy") and self._context.failure is None:
            self._destroy(self.handle)
