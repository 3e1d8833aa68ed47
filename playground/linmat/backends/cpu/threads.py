"""How many threads the CPU kernels may use."""

from __future__ import annotations

import contextlib
import operator
import os

from ...core.errors import ArgumentError

_MOST = 1024

_chosen: int | None = None

limit = 0
"""The count that the user set, or 0. The BLAS cannot be held to it, so it gets no work while there is one."""


def set_num_threads(count: int | None) -> None:
    """Limits the CPU kernels to `count` threads. None returns to LINMAT_NUM_THREADS, or to the process's affinity."""
    global _chosen
    _chosen = None if count is None else _checked(count, "set_num_threads: count")
    configure()


def get_num_threads() -> int:
    """The most threads that a CPU kernel would use now. It is 1 in the browser, and without the compiled kernels."""
    from . import library

    configure()
    try:
        return int(library.load().lm_threads())
    except library.Unavailable:
        return 1


def configure() -> None:
    """Passes the setting on to the library."""
    from . import library

    global limit
    text = os.environ.get("LINMAT_NUM_THREADS", "").strip()
    limit = _chosen or (_checked(int(text) if text.isdecimal() else text, "LINMAT_NUM_THREADS") if text else 0)
    with contextlib.suppress(library.Unavailable):
        library.load().lm_set_threads(limit)


def _checked(count: int | str, what: str) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(count, bool | str) and 1 <= (number := operator.index(count)) <= _MOST:
            return number
    raise ArgumentError(f"{what} is {count!r} but must be an integer from 1 to {_MOST}.")
