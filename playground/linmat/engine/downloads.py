"""`no_downloads`: a way to prove that a loop stays on its device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..backends.protocol import Backend
from ..core.errors import DeviceError

_forbidden = ContextVar("linmat downloads are forbidden", default=False)


@contextmanager
def no_downloads() -> Iterator[None]:
    """Inside the block, reading a GPU's array on the host raises `DeviceError`. Other threads and tasks are free to.

    >>> x = lm.zeros(4)
    >>> with lm.no_downloads():
    ...     for _ in range(3):
    ...         x += lm.exp(-x)
    """
    token = _forbidden.set(True)
    try:
        yield
    finally:
        _forbidden.reset(token)


def allowed(backend: Backend) -> bool:
    return backend.host_memory or not _forbidden.get()


def require_allowed(backend: Backend, what: str) -> None:
    if not allowed(backend):
        raise DeviceError(
            f"{what} downloads from the GPU, inside lm.no_downloads(). Keep the data in Arrays and use linmat's "
            "functions (lm.exp for np.exp, lm.equal for ==, lm.where for if), or read it after the block."
        )
