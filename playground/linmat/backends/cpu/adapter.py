"""The CPU as an adapter, with the best kernels that it can run or with those that were asked for."""

from __future__ import annotations

import os
import platform
import warnings
from functools import cache

import numpy as np

from ...core.dtypes import bfloat16, float16, float32, float64
from ...core.errors import ArgumentError
from ..protocol import Adapter
from . import library, threads
from .backend import CpuBackend
from .lower import Target

NUMPY = "numpy"


def choices() -> list[str]:
    """The names of the kernels that work here, best last."""
    try:
        return [NUMPY, *library.variants()]
    except library.Unavailable:
        return [NUMPY]


def with_kernels(name: str, trouble: str | None = None) -> Adapter:
    """`name` is one of `choices()`. `trouble` is why the compiled kernels are not among them."""
    kernels = None if name == NUMPY else library.variants()[name]
    description = f"{platform.machine()}, " + (f"{kernels.title} kernels" if kernels else f"NumPy {np.__version__}")

    def open_backend() -> CpuBackend:
        threads.configure()
        if trouble:
            message = f"linmat's compiled CPU kernels are not in use, so NumPy does their work more slowly: {trouble}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return CpuBackend(Target(kernels) if kernels else None)

    return Adapter(
        kind="cpu",
        description=f"{description} (no compiled kernels: {trouble})" if trouble else description,
        dtypes=(float32, float16, bfloat16, float64),
        is_software=False,
        open=open_backend,
    )


@cache
def default() -> Adapter:
    if name := os.environ.get("LINMAT_CPU_KERNELS"):
        if name not in choices():
            raise ArgumentError(f"LINMAT_CPU_KERNELS is {name!r}, but the choice here is {', '.join(choices())}.")
        return with_kernels(name)
    try:
        return with_kernels([*library.variants()][-1])
    except library.Unavailable as error:
        return with_kernels(NUMPY, str(error))
