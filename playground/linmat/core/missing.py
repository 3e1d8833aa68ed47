"""The errors for names that NumPy has and linmat lacks. They are plain `AttributeError`s, as `hasattr` expects."""

from __future__ import annotations

from typing import NoReturn, TypeVar

import numpy as np

T = TypeVar("T")

_HOW = "`x.numpy()` gives the NumPy array, or in a browser that cannot block, `await x.numpy_async()`."

# NumPy's older spellings of what linmat has under the array API standard's name.
_SPELLINGS = {
    "absolute": "abs",
    "concatenate": "concat",
    "dot": "matmul",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "mod": "remainder",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
    "transpose": "permute_dims",
}


def of_module(name: str) -> AttributeError:
    message = f"module 'linmat' has no attribute {name!r}"
    if name.startswith("_") or name not in dir(np):
        return AttributeError(message)
    ours = f"Use lm.{_SPELLINGS[name]}, or" if name in _SPELLINGS else "Use"
    return AttributeError(f"{message}. {ours} np.{name}: for an Array x, {_HOW}")


class _Missing:
    """Stands in a class for one of NumPy's attributes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(f"'Array' object has no attribute {self._name!r}. Use x.numpy().{self._name}: {_HOW}")

    def __set__(self, instance: object, value: object) -> NoReturn:
        self.__get__(instance)


def explained(cls: type[T]) -> type[T]:
    """Gives the class an error for each attribute of NumPy's arrays that it lacks.

    A `__getattr__` would do too, but with one Python reads every other attribute more slowly.
    """
    lacking = {name for name in dir(np.ndarray) if not name.startswith("_") and name not in vars(cls)}
    for name in lacking:
        setattr(cls, name, _Missing(name))
    setattr(cls, "__dir__", lambda self: [name for name in object.__dir__(self) if name not in lacking])  # noqa: B010
    return cls
