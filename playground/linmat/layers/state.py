"""The parts that all saved layers share. Every value is a tensor, so that a state survives a safetensors file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.dtypes import DType, NDArray
from ..core.errors import ArgumentError, FormatError
from ..engine import memory
from ..engine.array import Array
from ..engine.device import Device


def text(value: str) -> NDArray:
    return np.frombuffer(value.encode(), np.uint8).copy()


def read_text(state: Mapping[str, Any], key: str) -> str:
    value = np.asarray(state[key])
    if value.dtype != np.uint8 or value.ndim != 1:
        raise FormatError(f"the saved layer's {key!r} is {value.dtype} of shape {value.shape}, not text as uint8.")
    return value.tobytes().decode(errors="replace")


def read_number(state: Mapping[str, Any], key: str) -> int:
    number = np.asarray(state[key])
    if number.dtype.kind not in "iu" or number.size != 1 or number.item() < 0:
        raise FormatError(f"the saved layer's {key} is {number!r}, which is not a positive integer.")
    return int(number.item())


def require_dtype(state: Mapping[str, Any], key: str, dtype: DType) -> None:
    """A list has no dtype of its own."""
    held = getattr(state[key], "dtype", dtype)
    found = str(getattr(held, "name", held)).removeprefix("torch.")
    if found != dtype.name:
        raise FormatError(f"the saved layer is damaged: its {key} is {found}, and its dtype says {dtype}.")


def home_of(tensor: Any) -> Device | None:
    """The device that a saved tensor chooses for its layer. One on the CPU, as bfloat16 is in a state, chooses none."""
    return tensor.device if isinstance(tensor, Array) and not memory.backend_of(tensor).host_memory else None


def header(kind: str, version: int) -> dict[str, NDArray]:
    return {"layer": text(kind), "format_version": np.array([version], np.int32)}


def check(state: Any, kind: str, newest: int, required: tuple[str, ...], optional: tuple[str, ...]) -> int:
    """Checks the header and the keys, and returns the format version."""
    if not isinstance(state, Mapping):
        raise ArgumentError(f"from_state_dict takes a dictionary, not {type(state).__name__}.")
    if "layer" not in state or "format_version" not in state:
        raise FormatError(
            f"keys {list(state)[:6]} lack 'layer' or 'format_version', so they are not from state_dict(). "
            f"For plain weights use {kind}.from_weights."
        )
    if (found := read_text(state, "layer")) != kind:
        raise FormatError(f"the saved layer is a {found}, not a {kind}.")
    version = read_number(state, "format_version")
    if not 1 <= version <= newest:
        raise FormatError(f"the saved {kind} has format {version}, and this linmat reads up to {newest}. Upgrade it.")
    if missing := [key for key in required if key not in state]:
        raise FormatError(f"the saved {kind} lacks {missing}.")
    if unknown := [key for key in state if key not in ("layer", "format_version", *required, *optional)]:
        raise FormatError(f"the saved {kind} has keys that are not its own: {unknown}.")
    return version
