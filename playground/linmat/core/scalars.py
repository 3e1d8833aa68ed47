"""The table of scalar functions.

A row is all that a function needs. Elementwise kernels, product epilogues and `fuse` read it on every backend, it
becomes the public function of its name, and the conformance suite tests it on every device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import special
from .dtypes import DType, bfloat16, bool_, decode, encode, float16, float32, float64, int32
from .errors import ArgumentError

PARAMETERS = ("x", "y", "z")
"""What the expressions call their arguments."""


class Scalar(NamedTuple):
    """The expressions may call the helpers in shaders/math.wgsl and native/cuda/math.cuh.

    In CUDA, `Real` is float or double. A boolean argument is an int32 that is 0 or 1.
    """

    name: str
    summary: str
    """The public function's docstring. A row without one is not public."""
    numpy: Callable[..., Any]
    wgsl: str | None
    cuda: str | None
    """On floats. None for a function of integers alone."""
    integers: tuple[str, str] | None = None
    """WGSL and CUDA on int32. Without them, integers are converted to floats."""
    arity: int = 1
    result: DType | None = None
    """None for the promoted dtype of the arguments."""
    booleans: DType | None = int32
    """What booleans alone are promoted to, or None if they are refused."""
    masks: int = 0
    """How many of the first arguments are truth values, which have no say in the result's dtype."""
    ulps: float = 4
    """The error that the tests allow in float32, in units of the last place."""

    def expression(self, language: str, integer: bool) -> str:
        forms = self.integers if integer else (self.wgsl, self.cuda)
        text = forms[("wgsl", "cuda").index(language)] if forms else None
        if text is None:
            raise ArgumentError(f"the scalar function {self.name} has no form for {'int32' if integer else 'floats'}.")
        return text

    def gives_integer(self, integer: bool) -> bool:
        return integer if self.result is None else not self.result.is_float


def _operator(name: str, summary: str, sign: str, booleans: DType | None) -> Scalar:
    # A signed overflow is undefined in C++, so CUDA computes in unsigned integers, which wrap.
    plain, wrapping = f"x {sign} y", f"int(u32(x) {sign} u32(y))"
    return Scalar(name, summary, getattr(np, name), plain, plain, (plain, wrapping), 2, booleans=booleans, ulps=1)


def _rounding(dtype: DType, wgsl: str) -> Scalar:
    def numpy(x: Any) -> Any:
        return decode(encode(np.asarray(x), dtype), dtype).astype(x.dtype)

    return Scalar(f"as_{dtype}", "", numpy, wgsl, f"rounded<{dtype}>(x)", result=dtype, ulps=0)


# (1 + tanh(u)) / 2 is the logistic function of 2u. WGSL may assume that nothing overflows, so it bounds the cube.
_TANH_GATE = "1.5957691216057308 * x * (1.0 + 0.044715 * min(abs(x), 20.0) * min(abs(x), 20.0))"

# fmt: off
_ROWS = (
    _operator("add", "`x1 + x2`.", "+", bool_),
    _operator("subtract", "`x1 - x2`.", "-", None),
    _operator("multiply", "`x1 * x2`.", "*", bool_),
    Scalar("divide", "`x1 / x2`, in floats.", np.divide, "x / y", "x / y", arity=2),
    Scalar("negative", "`-x`.", np.negative,
           "flip_sign(x)", "-x", ("-x", "int(-u32(x))"), booleans=None, ulps=0),
    Scalar("maximum", "The larger of `x1` and `x2`, or NaN if either is.", np.maximum,
           "with_nan_of(x, y, max(x, y))", "x > y || x != x ? x : y", ("max(x, y)", "max(x, y)"),
           arity=2, booleans=bool_, ulps=0),
    Scalar("minimum", "The smaller of `x1` and `x2`, or NaN if either is.", np.minimum,
           "with_nan_of(x, y, min(x, y))", "x < y || x != x ? x : y", ("min(x, y)", "min(x, y)"),
           arity=2, booleans=bool_, ulps=0),
    Scalar("exp", "e to the power of `x`.", np.exp, "exponential(x)", "exp(x)"),

    Scalar("less", "`x1 < x2`.", np.less,
           "ordered(x, y) && x < y", "x < y", ("x < y", "x < y"), arity=2, result=bool_),
    Scalar("where", "`x1` where `condition` is true, and `x2` elsewhere.", np.where,
           "select(z, y, x != 0)", "x ? y : z", ("select(z, y, x != 0)", "x ? y : z"),
           arity=3, booleans=bool_, masks=1, ulps=0),

    # Unlike max(), the comparison keeps a NaN.
    Scalar("relu", "`x` where it is positive, and 0 elsewhere.", lambda x: np.maximum(x, 0),
           "select(x, 0.0, x < 0.0)", "x < 0 ? Real(0) : x", ("max(x, 0)", "max(x, 0)"), ulps=0),
    Scalar("gelu", "`x` times the normal distribution function of `x`.", lambda x: x * special.normal_cdf(x),
           "x * normal_cdf(x)", "Real(0.5) * x * erfc(x * Real(-0.70710678118654752))", ulps=256),
    Scalar("gelu_tanh", "GELU's approximation by tanh.",
           lambda x: special.gated(x, 1.5957691216057308 * x * (1 + 0.044715 * x * x)),
           f"x * logistic({_TANH_GATE})", "gated(x, Real(1.5957691216057308) * x * (1 + Real(0.044715) * x * x))",
           ulps=256),
    Scalar("silu", "`x` times the logistic function of `x`.", lambda x: special.gated(x, x),
           "x * logistic(x)", "gated(x, x)", ulps=8),

    # Conversions. A formula's floats all have one width, so narrowing within it only rounds.
    Scalar("as_bool", "", lambda x: x != 0, "magnitude(x) != 0u", "x != 0", ("x != 0", "x != 0"), result=bool_),
    Scalar("as_int32", "", special.truncated, "truncated(x)", "truncated(x)", ("x", "x"), result=int32),
    Scalar("as_float", "", np.asarray, "x", "x", ("f32(x)", "Real(x)"), result=float32, ulps=1),
    _rounding(float16, "from_float16_pairs(to_float16(vec4f(x)).xy).x"),
    _rounding(bfloat16, "bitcast<f32>(to_bfloat16(vec4f(x)).x << 16u)"),
    _rounding(float32, "x"),
    _rounding(float64, "x"),
)
# fmt: on

SCALARS = {row.name: row for row in _ROWS}

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
"""The rows that a product takes as `activation`."""


def scalar(name: str) -> Scalar:
    if name not in SCALARS:
        raise ArgumentError(f"there is no scalar function {name!r}.")
    return SCALARS[name]
