"""What the custom operators share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.errors import ArgumentError, DeviceError, DTypeError

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def define(
    name: str, schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor], recordable: bool = False
) -> Any:
    """Registers `torch.ops.linmat.<name>`. `fake` makes its result without values, for tracing."""
    # An ordinary call allocates from linmat's own pool, which PyTorch's CUDA graphs cannot record.
    tags = () if recordable else (torch.Tag.cudagraph_unsafe,)
    operator = torch.library.custom_op(f"linmat::{name}", run, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(fake)
    return operator


def check(function: str, **tensors: Tensor | None) -> None:
    """The tensors, of which the first is `x`, hold floats and share a device."""
    for name, tensor in tensors.items():
        if tensor is None and name not in ("x", "weight"):
            continue
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{function}: {name} is a {type(tensor).__name__} but must be a torch.Tensor.")
        if tensor.is_nested:
            raise ArgumentError(f"{function}: {name} is a nested tensor. Pass its .values(), or pad it.")
        if tensor.dtype not in _FLOATS:
            raise DTypeError(f"{function}: {name} has dtype {tensor.dtype} but must hold floats. Pass {name}.float().")
        if name == "x":
            place = tensor.device
        elif tensor.device != place:
            raise DeviceError(f"{function}: x is on {place} but {name} is on {tensor.device}. Move one with .to().")
        refuse_tangent(function, tensor)


def refuse_tangent(function: str, tensor: Tensor) -> None:
    """PyTorch would pass a custom operator the values alone, and call the forward-mode derivative zero."""
    if forward_ad._current_level < 0:
        return
    # Where torch.func's transforms nest, the tangents of the outer ones cannot be seen from here.
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(f"{function} has no forward-mode derivative. Use backward() or torch.autograd.grad.")


def is_unobserved(x: Tensor) -> bool:
    """Whether only autograd and autocast would act on an operator's call with `x`, so its dispatch can be spared."""
    return not (
        x.dtype not in _FLOATS
        or x.is_nested
        or x.layout is not torch.strided
        or x.is_neg()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def autocast(tensor: Tensor | None) -> Any:
    """The tensor as `torch.autocast` would give it to `F.linear`."""
    if tensor is None or tensor.dtype is torch.float64 or not (tensor.is_cpu or tensor.is_cuda):
        return tensor
    kind = "cuda" if tensor.is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensor
    dtype = torch.get_autocast_dtype(kind)
    return tensor if tensor.dtype is dtype else tensor.to(dtype=dtype)


def operand(tensor: Tensor | None) -> Any:
    """The tensor's memory without its gradient: as NumPy, which linmat takes most quickly, where that can hold it."""
    if tensor is None:
        return None
    fits = tensor.is_cpu and tensor.dtype is not torch.bfloat16 and tensor.layout is torch.strided
    return tensor.detach().numpy() if fits else tensor.detach()


def device_for(x: Tensor) -> str | None:
    """A CUDA tensor names its own device. One on the CPU would otherwise travel to the default device and back."""
    return None if x.is_cuda else "cpu"
