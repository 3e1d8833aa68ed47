"""Connects the engine's hooks to the modules that serve them. Display and Dask are imported on first use."""

from __future__ import annotations

from typing import Any

from .engine import hooks
from .interop import dlpack


def connect() -> None:
    hooks.html = _html
    hooks.dask_takes, hooks.dask_call = _dask_takes, _dask_call
    hooks.dlpack_device, hooks.dlpack_export = dlpack.device_of, dlpack.export


def _html(sort: str, thing: Any) -> str:
    from .display import objects

    markup: str = getattr(objects, sort)(thing)
    return markup


def _dask_takes(*arguments: Any) -> bool:
    from .interop import dask_arrays

    return dask_arrays.takes(*arguments)


def _dask_call(*arguments: Any) -> Any:
    from .interop import dask_arrays

    return dask_arrays.call(*arguments)
