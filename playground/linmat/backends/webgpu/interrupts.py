"""Keeps Ctrl-C out of wgpu's Python code.

Its finalisers and callbacks would swallow the exception, and a read whose callback was stopped would never end.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in conversions that take ten times as long.
import functools
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Ctrl-C reaches its handler once `function` has returned, and its local variables have been dropped."""

    @functools.wraps(function)
    def deferring(*args: P.args, **kwargs: P.kwargs) -> T:
        handler = _signal.getsignal(_signal.SIGINT)
        # Python runs handlers only in its main thread.
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        arrived: list[int] = []
        try:
            _signal.signal(_signal.SIGINT, lambda number, _frame: arrived.append(number))
            return function(*args, **kwargs)
        finally:
            _signal.signal(_signal.SIGINT, handler)
            if arrived:
                handler(arrived[0], sys._getframe())

    return deferring
