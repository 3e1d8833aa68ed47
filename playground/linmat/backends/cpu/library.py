"""Loads the compiled kernels, and finds the variants that this processor can run."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...core.dtypes import DType
from .abi import Sizes

# The folder is installed inside linmat, but a type checker finds it where the checkout has it.
if TYPE_CHECKING:
    from native import cpu as native
else:
    from ...native import cpu as native


class Unavailable(Exception):
    """The library cannot be used, for the reason given."""


class Kernels:
    """The kernels for one instruction set."""

    def __init__(self, library: ctypes.CDLL, name: str, title: str) -> None:
        self.name = name
        self.title = title
        self._library = library

    def function(self, kernel: str, wide: DType) -> Callable[..., int]:
        """Takes a packed plan and a tuple of arrays, and runs without the GIL."""
        function = self._library[f"lm_{kernel}_{self.name}_{wide}"]
        panels = (ctypes.c_void_p,) if kernel in ("pack", "packed") else ()
        function.argtypes = (ctypes.c_char_p, ctypes.py_object, *panels)
        return function

    def sizes(self, wide: DType) -> Sizes:
        values = (ctypes.c_ssize_t * len(Sizes._fields))()
        function = self._library[f"lm_sizes_{self.name}_{wide}"]
        function.restype = None
        function(values)
        return Sizes(*values)


@cache
def _load() -> ctypes.CDLL | str:
    target = native.host_target()
    if not native.variants_of(target):
        return f"there are no kernels for {target}"
    path = Path(os.environ.get("LINMAT_CPU_LIBRARIES") or native.LIBRARIES, native.library_name(target))
    if not path.exists():
        return "they are not built; run `pip install ziglang` and `python -m linmat.native.cpu.build`"
    layout = _layout()
    if layout is None:
        return "this Python does not lay out its objects as CPython does"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"they did not load: {error}"
    library.lm_set_layout.restype = library.lm_set_threads.restype = None
    library.lm_set_threads.argtypes = (ctypes.c_ssize_t,)
    library.lm_threads.restype = ctypes.c_ssize_t
    library.lm_set_layout(*map(ctypes.c_ssize_t, layout))
    return library


def _layout() -> tuple[int, int] | None:
    """Where a tuple keeps its items and an array its address. `ndarray.ctypes` takes longer than a small product."""
    if sys.implementation.name != "cpython":
        return None
    array = np.empty(1)
    holder = (array,)
    items, data = tuple.__basicsize__, object.__basicsize__
    found = [ctypes.c_void_p.from_address(address).value for address in (id(holder) + items, id(array) + data)]
    return (items, data) if found == [id(array), array.ctypes.data] else None


def load() -> ctypes.CDLL:
    library = _load()
    if isinstance(library, str):
        raise Unavailable(library)
    return library


@cache
def variants() -> dict[str, Kernels]:
    """Those that this processor can run, by name, best last."""
    library = load()
    usable = native.variants_of(native.host_target())[: library.lm_level() + 1]
    return {variant.name: Kernels(library, variant.name, variant.title) for variant in usable}
