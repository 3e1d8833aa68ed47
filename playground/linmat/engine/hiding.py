"""Methods of `Array` that NumPy must not find.

`np.sum(a)` and its kind call a method of their own name if `a` has one, and otherwise work on a NumPy copy. They are to
give NumPy values. `__array_function__` could arrange that, but other libraries take an object that has it for an array
that they need not convert, or refuse it because they do not know its type.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


class _Hidden:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        asking = sys._getframe(1).f_globals.get("__name__")
        if instance is not None and isinstance(asking, str) and asking.startswith("numpy."):
            raise AttributeError(self._method.__name__)
        return self._method.__get__(instance, owner)


def hidden_from_numpy(method: Method) -> Method:
    """To NumPy's own modules, the method is not there."""
    return cast(Method, _Hidden(method))
