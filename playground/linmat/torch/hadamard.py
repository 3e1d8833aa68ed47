"""The Walsh-Hadamard transform as the operator `linmat::fwht`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ArgumentError, DeviceError, ShapeError
from ..core.view import normalize_axis
from ..engine.array import Array
from ..ops import hadamard as plain
from ..plan.hadamard import Transform
from . import operators

_OPPOSITE_NORM = {"backward": "forward", "forward": "backward"}


def fwht(
    x: Tensor,
    axis: int | Sequence[int] = -1,
    *,
    norm: str = "ortho",
    scale: float | None = None,
    order: str = "natural",
    block: int | None = None,
    signs: Any = None,
    base: Any = None,
) -> Tensor:
    """`linmat.fwht`, with a gradient for `x`.

    >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0], requires_grad=True)
    >>> lm.torch.fwht(x)[1].backward()
    >>> x.grad.tolist()
    [0.5, -0.5, 0.5, -0.5]
    """
    return _apply("fwht", x, signs, base, axis, norm, scale, order, block)


def ifwht(
    x: Tensor,
    axis: int | Sequence[int] = -1,
    *,
    norm: str = "ortho",
    scale: float | None = None,
    order: str = "natural",
    block: int | None = None,
    signs: Any = None,
    base: Any = None,
) -> Tensor:
    """Undoes the `fwht` that was given the same arguments.

    >>> lm.torch.ifwht(torch.tensor([5.0, -1.0, -2.0, 0.0])).tolist()
    [1.0, 2.0, 3.0, 4.0]
    """
    return _apply("ifwht", x, signs, base, axis, norm, scale, order, block)


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    """`scale * x @ H` for Sylvester's H, as the fast-hadamard-transform package computes it.

    Other widths are padded with zeros to a power of two, and the result is cut back, which is not orthogonal.

    >>> lm.torch.hadamard_transform(torch.tensor([1.0, 2.0, 3.0])).tolist()
    [6.0, 2.0, 0.0]
    """
    operators.check("hadamard_transform", x=x)
    if not x.ndim:
        raise ShapeError("hadamard_transform: x is a scalar but must have an axis to transform.")
    width, padded = x.shape[-1], 1
    while padded < width:  # Comparisons, unlike bit_length, can be traced when the width is symbolic.
        padded *= 2
    if padded == width:
        return fwht(x, scale=scale)
    return fwht(torch.nn.functional.pad(x, (0, padded - width)), scale=scale)[..., :width].contiguous()


def _apply(
    name: str, x: Tensor, signs: Any, base: Any, axis: Any, norm: str, scale: Any, order: str, block: int | None
) -> Tensor:
    operators.check(name, x=x)
    # The operator's schema would turn a tensor into its value, and True into 1.
    if isinstance(scale, Tensor):
        operators.refuse_tangent(name, scale)
        if scale.requires_grad:
            raise ArgumentError(f"{name}: scale is a constant and has no gradient. Multiply the result by it instead.")
    if isinstance(axis, bool) or isinstance(block, bool):
        raise ArgumentError(f"{name}: axis is {axis} and block is {block}, but neither may be True or False.")
    if isinstance(axis, tuple | list):
        axes = plain.checked_axes(name, axis, signs)
        Transform(name, axes, norm, scale, order, block, None).axes(tuple(x.shape))
        # One operator for each axis. The first applies the scale, and half types are rounded only at the end.
        y = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
        for i, each in enumerate(axes):
            y = _apply(name, y, signs, base, each, norm, 1.0 if i and scale is not None else scale, order, block)
        return y.to(x.dtype)
    constants = _constant(name, signs, x), _constant(name, base, x)
    return _operator(x, *constants, axis, norm, scale, order, block, name == "ifwht", False)


def _constant(name: str, given: Any, x: Tensor) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(given, Tensor):
        # A copy, because autograd would not notice a change to the caller's array before the backward pass.
        return torch.as_tensor(given.copy() if isinstance(given, np.ndarray | Array) else given, device="cpu")
    if given.requires_grad:
        raise ArgumentError(f"{name}: signs and base are ±1 and have no gradient. Pass them with .detach().")
    # PyTorch would skip the work, and return memory that was never written.
    if given.is_meta and not x.is_meta:
        raise DeviceError(f"{name}: x is on {x.device} but signs or base is on meta, and has no values. Load it first.")
    return given


def _empty(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _run(
    x: Tensor,
    signs: Tensor | None,
    base: Tensor | None,
    axis: int,
    norm: str,
    scale: float | None,
    order: str,
    block: int | None,
    inverse: bool,
    adjoint: bool,
) -> Tensor:
    # The transpose of either direction is the other one, made to use the same factor.
    if adjoint:
        if scale == 0:
            return x.new_zeros(x.shape)
        n = block or x.shape[normalize_axis("fwht", axis, x.shape)]
        inverse, norm, scale = not inverse, _OPPOSITE_NORM.get(norm, norm), None if scale is None else 1 / (scale * n)
    if signs is not None and signs.device != x.device:
        signs = signs.cpu()
    out = _empty(x)
    (plain.ifwht if inverse else plain.fwht)(
        operators.operand(x),
        axis,
        norm=norm,
        scale=scale,
        order=order,
        block=block,
        signs=signs,
        base=base,
        out=operators.operand(out),
        device=operators.device_for(x),
    )
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.settings, ctx.adjoint = inputs[3:-1], inputs[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    operators.refuse_tangent("fwht", grad)
    return _operator(grad, *ctx.saved_tensors, *ctx.settings, not ctx.adjoint), *[None] * 9


_operator = operators.define(
    "fwht",
    "(Tensor x, Tensor? signs, Tensor? base, int axis, str norm, float? scale, str order, SymInt? block, "
    "bool inverse, bool adjoint) -> Tensor",
    _run,
    _empty,
)
_operator.register_autograd(_backward, setup_context=_remember)
