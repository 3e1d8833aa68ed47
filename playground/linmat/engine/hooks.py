"""The ways out to other tools. The engine only names them; `linmat.wiring` says who serves each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

html: Callable[[str, Any], str]
"""How a notebook shows a thing of the named sort."""
dask_takes: Callable[..., bool]
dask_call: Callable[..., Any]
dlpack_device: Callable[..., tuple[int, int]]
dlpack_export: Callable[..., Any]
