"""`matmul`, `gemm` and `linear`."""

from __future__ import annotations

from typing import Any

from ..core import options
from ..core.errors import ArgumentError
from ..core.scalars import ACTIVATIONS
from ..engine.call import call
from ..engine.device import DeviceLike
from ..plan.products import Affine, Product

# Small products are called often enough for the making of these values to show.
_MATMUL = {precision: Product("matmul", precision == "fast") for precision in ("full", "fast")}
_AFFINE = {
    (precision, activation): Affine("linear", precision == "fast", activation)
    for precision in ("full", "fast")
    for activation in (None, *ACTIVATIONS)
}


def matmul(
    a: Any, b: Any, *, out: Any = None, out_dtype: Any = None, precision: str = "full", device: DeviceLike = None
) -> Any:
    """The matrix product `a @ b`, by the rules of `numpy.matmul`, at any rank.

    >>> lm.matmul([[1, 2], [3, 4]], [1, -1]).tolist()
    [-1.0, -1.0]
    """
    if a is None or b is None:
        options.required("matmul", a=a, b=b)
    try:
        op = _MATMUL[precision]
    except (KeyError, TypeError):
        op = Product("matmul", options.allows_tf32("matmul", precision))
    return call(op, (a, b, None), out, out_dtype, device)


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "full",
    device: DeviceLike = None,
) -> Any:
    """`alpha * op(a) @ op(b) + beta * c`, where `op` swaps the last two axes if asked to.

    `beta` defaults to 1 when `c` is given. With `beta=0`, `c` is not read. `c` changes only if it is `out`.

    >>> lm.gemm([[1, 2]], [[3, 4]], [[100]], alpha=2, trans_b=True).tolist()
    [[122.0]]
    """
    options.required("gemm", a=a, b=b)
    beta = float(c is not None) if beta is None else options.factor("gemm", "beta", beta, a, b, c)
    if beta and c is None:
        raise ArgumentError(f"gemm: beta is {beta} but there is no c to scale.")
    op = Product(
        "gemm",
        options.allows_tf32("gemm", precision),
        options.factor("gemm", "alpha", alpha, a, b, c),
        beta,
        options.flag("gemm", "trans_a", trans_a),
        options.flag("gemm", "trans_b", trans_b),
    )
    return call(op, (a, b, c), out, out_dtype, device)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "full",
    device: DeviceLike = None,
) -> Any:
    """`activation(x @ weight.T + bias) + residual`, for `x` of shape [..., in] and `weight` of shape [out, in].

    `activation` is None, "relu", "gelu" (the erf form), "gelu_tanh" or "silu".

    >>> lm.linear([3, 4], [[1, -1], [2, 0]], [0, 1], activation="relu").tolist()
    [0.0, 7.0]
    """
    if x is None or weight is None:
        options.required("linear", x=x, weight=weight)
    try:
        op = _AFFINE[precision, activation]
    except (KeyError, TypeError):
        op = Affine("linear", options.allows_tf32("linear", precision), options.activation("linear", activation))
    return call(op, (x, weight, bias, residual), out, out_dtype, device)
