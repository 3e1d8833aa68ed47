"""A linear layer's function as the operator `linmat::linear`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.errors import ArgumentError
from ..ops import products as plain
from . import operators

_LARGEST_HALF = torch.finfo(torch.float16).max


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str = "full",
) -> Tensor:
    """`linmat.linear`, with gradients for all four tensors. It follows `torch.autocast` as `F.linear` does.

    >>> weight = torch.tensor([[1.0, -1.0], [2.0, 0.0]], requires_grad=True)
    >>> lm.torch.linear(torch.tensor([3.0, 4.0]), weight, activation="relu").sum().backward()
    >>> weight.grad.tolist()
    [[0.0, 0.0], [3.0, 4.0]]
    """
    operators.check("linear", x=x, weight=weight, bias=bias, residual=residual)
    if not isinstance(precision, str) or not (activation is None or isinstance(activation, str)):
        raise ArgumentError(f"linear: activation is {activation!r} and precision is {precision!r}, but both are names.")
    x, weight, bias = operators.autocast(x), operators.autocast(weight), operators.autocast(bias)
    return _operator(x, weight, bias, residual, activation, precision)


def _empty(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *_: Any) -> Tensor:
    dtype = x.dtype
    for other in (weight, bias, residual):
        dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
    return x.new_empty((*x.shape[:-1], *weight.shape[:1]), dtype=dtype)


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, precision: str
) -> Tensor:
    result, device = _empty(x, weight, bias, residual), operators.device_for(x)
    *given, residual, out = map(operators.operand, (x, weight, bias, residual, result))
    plain.linear(*given, activation=activation, residual=residual, out=out, precision=precision, device=device)
    return result


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, residual, ctx.activation, ctx.precision = inputs
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    # A frozen layer keeps no input alive.
    fused = ctx.activation is not None
    ctx.save_for_backward(
        x if fused or needs_weight else None, weight if fused or needs_x else None, bias if fused else None
    )
    ctx.residual_shape = None if residual is None else residual.shape


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    operators.refuse_tangent("linear", grad)
    x, weight, bias = ctx.saved_tensors
    needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:4]

    def product(left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
        return _operator(left, right, addend, None, None, ctx.precision)

    inner = grad
    if ctx.activation is not None:
        # The fused kernel never stored what went into the activation, so that is computed again.
        inner = _through(ctx.activation, grad, product(x, weight, bias).to(grad.dtype))
    return (
        product(inner, weight.T) if needs_x else None,
        product(_rows(inner).T, _rows(x).T) if needs_weight else None,
        _rows(inner).sum(0) if needs_bias else None,
        grad.sum_to_size(ctx.residual_shape) if needs_residual else None,
        None,
        None,
    )


def _rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2)


def _through(activation: str, grad: Tensor, z: Tensor) -> Tensor:
    """`grad` times the activation's slope at `z`, by operations that have derivatives themselves."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, z, 0)
    if z.dtype is torch.float16:  # The forward pass kept z in float32. At an infinity, these slopes would be NaN.
        z = z.clamp(-_LARGEST_HALF, _LARGEST_HALF)
    if activation == "silu":
        wide = z.to(torch.promote_types(z.dtype, torch.float32))
        gate = wide.sigmoid()
        return (grad * gate * (1 + wide * (1 - gate))).to(grad.dtype)
    return torch.ops.aten.gelu_backward(grad, z, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation])


_operator = operators.define(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str? activation, str precision) -> Tensor",
    _run,
    _empty,
)
_operator.register_autograd(_backward, setup_context=_remember)
