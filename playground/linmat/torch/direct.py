"""The quantised product on CUDA tensors in the fewest steps. PyTorch's CUDA graphs can record it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import DeviceError
from ..core.view import View
from ..engine import gpu_tensors
from ..engine.device import resolve
from ..engine.plan_cache import plan_for, plans
from ..engine.planning import Plan
from ..plan.operation import Operation

_MAX_READY = 1024
_ALIGNMENT = 256


class _Ready(NamedTuple):
    queue: Callable[[int, list[int]], None]
    shape: tuple[int, ...]
    scratch: tuple[int, ...]


_ready: dict[Hashable, _Ready] = {}
# A graph holds the addresses of kernels and constants, and does not tell when it is dropped.
_recorded: dict[Hashable, _Ready] = {}


def product(form: Hashable, describe: Callable[[], Operation], x: Tensor, held: Sequence[Tensor | None]) -> Tensor:
    """`form` stands for the operation that `describe` gives, and for the shapes and dtypes of the `held` operands."""
    ordinal = x.get_device()
    key = form, x.shape, x.dtype, ordinal
    ready = _ready.get(key) or _prepare(key, describe(), x, held)
    queue, shape, scratch = ready
    tensors, addresses = [], []
    for tensor in (x, *held):
        if tensor is not None:
            address = tensor.data_ptr()
            if address % _ALIGNMENT or not tensor.is_contiguous():
                tensors.append(tensor.clone(memory_format=torch.contiguous_format))
                address = tensors[-1].data_ptr()
            addresses.append(address)
    result = x.new_empty(shape)
    addresses.append(result.data_ptr())
    for nbytes in scratch:
        tensors.append(x.new_empty(nbytes, dtype=torch.uint8))
        addresses.append(tensors[-1].data_ptr())
    stream = torch._C._cuda_getCurrentRawStream(ordinal)
    if stream and torch.cuda.is_current_stream_capturing():
        _recorded[key] = ready
    queue(stream, addresses)
    return result


def _prepare(key: Hashable, op: Operation, x: Tensor, held: Sequence[Tensor | None]) -> _Ready:
    if key in _recorded:
        return _recorded[key]
    if torch.cuda.is_current_stream_capturing():
        raise DeviceError(
            f"QuantizedLinear was first given the shape {tuple(x.shape)} while a CUDA graph was being captured. "
            "Call it once with that shape before the capture, so that its kernels are loaded."
        )
    tensors, device = (x, *held, None), resolve(f"cuda:{x.get_device()}")
    views = tuple(
        None if each is None else View.dense(gpu_tensors._dtype(each.dtype), tuple(each.shape)) for each in tensors
    )
    planned = op, views, None, gpu_tensors._dtype(x.dtype), device, True, ()
    plan = Plan(*plans.get(planned) or plan_for(planned))
    backend: Any = plan.backend
    sizes = [*(None if view is None else view.nbytes for view in views), plan.nbytes, *plan.scratch]
    if len(_ready) >= _MAX_READY:
        _ready.clear()
    scratch = tuple(size for size in plan.scratch if type(size) is int)
    ready = _ready[key] = _Ready(backend.direct(plan.launches, sizes).run, plan.result.shape, scratch)
    return ready
