"""`fuse`: a function of elementwise operations and of reductions over the last axis, as one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from ..core.errors import ArgumentError, FuseError
from ..engine import gpu_tensors, host
from ..engine.array import Array
from ..engine.call import call
from .tracing import Tape, Traced

Parameters = ParamSpec("Parameters")

MAX_STEPS = 1024
"""Compilers take minutes over a much longer kernel."""


def fuse(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Makes one kernel of a function that uses elementwise operations, and reductions over the last axis.

    It takes arrays and anything else, and returns arrays, alone or in tuples, lists and dictionaries. Its Python runs
    on every call, so it sees the present values of numbers and globals. Intermediate floats are not rounded to a
    half type. What cannot be fused, such as a product or a branch on data, raises `ArgumentError`.

    >>> @lm.fuse
    ... def centred(x, gain):
    ...     return (x - x.mean(-1, keepdims=True)) * gain
    >>> centred(lm.asarray([[1, 3], [10, 20]]), 2).tolist()
    [[-2.0, 2.0], [-10.0, 10.0]]
    """
    if not callable(function):
        raise ArgumentError(f"fuse takes a function, not {type(function).__name__}.")
    name = getattr(function, "__name__", "fused")

    @functools.wraps(function)
    def fused(*positional: Parameters.args, **named: Parameters.kwargs) -> Any:
        if Tape.is_open():
            return function(*positional, **named)
        with Tape(name) as tape:
            given, given_by_name = _mapped(lambda x: tape.argument(x) if _is_array(x) else x, (positional, named))
            answer = function(*given, **given_by_name)
        return _evaluated(tape, answer)

    return fused


def _is_array(x: Any) -> bool:
    return isinstance(x, Array | np.ndarray) or host.is_torch(x) or gpu_tensors.is_gpu_tensor(x)


def _mapped(change: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, tuple) or type(x) is list:
        items = [_mapped(change, item) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    return {key: _mapped(change, item) for key, item in x.items()} if type(x) is dict else change(x)


def _evaluated(tape: Tape, answer: Any) -> Any:
    """The function's answer, with an array for each traced value in it."""
    wanted: dict[int, None] = {}

    def note(x: Any) -> None:
        if isinstance(x, Traced):
            wanted[tape.reference(x)] = None

    _mapped(note, answer)
    if not wanted:
        return answer
    if len(tape.nodes) > MAX_STEPS:
        raise FuseError(f"fuse: {tape.name} has {len(tape.nodes):,} steps, and the limit is {MAX_STEPS:,}. Fuse parts.")
    results = call(tape.operation(tuple(wanted)), tape.operands)
    arrays = dict(zip(wanted, results if len(wanted) > 1 else [results], strict=True))
    return _mapped(lambda x: arrays[x.reference] if isinstance(x, Traced) else x, answer)
