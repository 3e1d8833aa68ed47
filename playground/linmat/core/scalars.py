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
    """The expressions may call the helpers in shaders/math*.wgsl and native/cuda/math.cuh.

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
    on_booleans: str | None = None
    """The row that stands in for this one where all the arguments are booleans."""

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


def _comparison(name: str, sign: str) -> Scalar:
    plain, by_bits = f"x {sign} y", f"ordinal(x) {sign} ordinal(y)"
    wgsl = f"!ordered(x, y) || ({by_bits})" if sign == "!=" else f"ordered(x, y) && ({by_bits})"
    return Scalar(name, f"`x1 {sign} x2`, as booleans.", getattr(np, name), wgsl, plain, (plain, plain), 2, bool_)


def _test(name: str, summary: str, wgsl: str, of_integers: str) -> Scalar:
    return Scalar(name, summary, getattr(np, name), wgsl, f"bool({name}(x))", (of_integers, of_integers), result=bool_)


def _logical(name: str, summary: str, both: str, arity: int = 2) -> Scalar:
    return Scalar(name, summary, getattr(np, name), both, both, (both, both), arity, bool_, masks=arity)


def _bitwise(name: str, sign: str) -> Scalar:
    both, summary = f"x {sign} y", f"`x1 {sign} x2`, for int32 and bool."
    return Scalar(name, summary, getattr(np, name), None, None, (both, both), 2, booleans=bool_)


def _to_whole(name: str, summary: str, wgsl: str, cuda: str) -> Scalar:
    return Scalar(name, summary, getattr(np, name), f"as_rounded(x, {wgsl})", cuda, ("x", "x"), booleans=bool_, ulps=0)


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
    Scalar("divide", "`x1 / x2`, in floats.", np.divide, "divided(x, y)", "x / y", arity=2),
    Scalar("negative", "`-x`.", np.negative,
           "flip_sign(x)", "-x", ("-x", "int(-u32(x))"), booleans=None, ulps=0),
    Scalar("maximum", "The larger of `x1` and `x2`, or NaN if either is.", np.maximum,
           "with_nan_of(x, y, max(x, y))", "larger(x, y)", ("max(x, y)", "max(x, y)"),
           arity=2, booleans=bool_, ulps=0),
    Scalar("minimum", "The smaller of `x1` and `x2`, or NaN if either is.", np.minimum,
           "with_nan_of(x, y, min(x, y))", "smaller(x, y)", ("min(x, y)", "min(x, y)"),
           arity=2, booleans=bool_, ulps=0),
    Scalar("clip", "`x`, held between `min` and `max`.", lambda x, y, z: np.minimum(np.maximum(x, y), z),
           "with_nan_of(with_nan_of(x, y, 0.0), z, min(max(x, y), z))", "smaller(larger(x, y), z)",
           ("min(max(x, y), z)", "min(max(x, y), z)"), arity=3, booleans=bool_, ulps=0),
    Scalar("positive", "`+x`, which is a copy.", np.positive, "x", "x", ("x", "x"), booleans=None, ulps=0),
    Scalar("abs", "The absolute value of `x`.", np.abs,
           "from_bits(magnitude(x))", "fabs(x)", ("unsigned_size(x)", "int(unsigned_size(x))"), booleans=bool_, ulps=0),
    Scalar("sign", "-1, 0 or 1, by the sign of `x`. NaN stays NaN.", np.sign,
           "signum(x)", "signum(x)", ("clamp(x, -1, 1)", "(x > 0) - (x < 0)"), booleans=None, ulps=0),
    Scalar("copysign", "The size of `x1` with the sign of `x2`, in floats.", np.copysign,
           "with_sign_of(y, x)", "copysign(x, y)", arity=2, ulps=0),
    Scalar("square", "`x * x`.", np.square, "x * x", "x * x", ("x * x", "int(u32(x) * u32(x))"), ulps=1),
    Scalar("sqrt", "The square root of `x`.", np.sqrt, "square_root(x)", "sqrt(x)", ulps=1),
    Scalar("rsqrt", "`1 / sqrt(x)`.", lambda x: 1 / np.sqrt(x), "inverse_root(x)", "rsqrt(x)"),
    Scalar("reciprocal", "`1 / x`, in floats.", np.reciprocal, "divided(1.0, x)", "1 / x"),
    Scalar("pow", "`x1 ** x2`.", special.power,
           "power(x, y)", "power(x, y)", ("integer_power(x, y)", "integer_power(x, y)"), arity=2, ulps=8),
    Scalar("floor_divide", "`x1 // x2`, which rounds down. An int32 divided by zero gives 0.", np.floor_divide,
           "floored_quotient(x, y)", "floored_quotient(x, y)", ("integer_quotient(x, y)", "integer_quotient(x, y)"),
           arity=2),
    Scalar("remainder", "`x1 % x2`, which has the sign of `x2`. An int32 divided by zero leaves 0.", np.remainder,
           "floored_remainder(x, y)", "floored_remainder(x, y)", ("integer_remainder(x, y)", "integer_remainder(x, y)"),
           arity=2, ulps=1),
    _to_whole("floor", "`x` rounded down.", "floor(lifted(x))", "floor(x)"),
    _to_whole("ceil", "`x` rounded up.", "ceil(lifted(x))", "ceil(x)"),
    _to_whole("trunc", "`x` rounded toward zero.", "trunc(x)", "trunc(x)"),
    _to_whole("round", "`x` rounded to the nearest whole number, and a half to the even one.", "round(x)", "rint(x)"),

    Scalar("exp", "e to the power of `x`.", np.exp, "exponential(x)", "exp(x)"),
    Scalar("expm1", "`exp(x) - 1`, accurate near 0 too.", np.expm1, "exponential_less_one(x)", "expm1(x)"),
    Scalar("log", "The natural logarithm of `x`.", np.log, "logarithm(x, 0.693147181, 1.0)", "log(x)"),
    Scalar("log2", "The logarithm of `x` to base 2.", np.log2, "logarithm(x, 1.0, 1.44269504)", "log2(x)"),
    Scalar("log10", "The logarithm of `x` to base 10.", np.log10, "logarithm(x, 0.301029996, 0.434294482)", "log10(x)"),
    Scalar("log1p", "`log(1 + x)`, accurate near 0 too.", np.log1p, "log_of_one_plus(x)", "log1p(x)"),
    Scalar("sin", "The sine of `x`, which is in radians.", np.sin, "sine(x)", "sin(x)"),
    Scalar("cos", "The cosine of `x`, which is in radians.", np.cos, "cosine(x)", "cos(x)"),
    Scalar("tan", "The tangent of `x`, which is in radians.", np.tan, "tangent(x)", "tan(x)", ulps=6),
    Scalar("tanh", "The hyperbolic tangent of `x`.", np.tanh, "hyperbolic_tangent(x)", "tanh(x)"),
    Scalar("erf", "The error function of `x`.", special.erf, "error_function(x)", "erf(x)"),
    Scalar("sigmoid", "The logistic function, `1 / (1 + exp(-x))`.", lambda x: 1 / (1 + np.exp(-x)),
           "sigmoid(x)", "gated(Real(1), x)", ulps=6),

    _comparison("equal", "=="),
    _comparison("not_equal", "!="),
    _comparison("less", "<"),
    _comparison("less_equal", "<="),
    _comparison("greater", ">"),
    _comparison("greater_equal", ">="),
    _test("isnan", "Whether `x` is NaN.", "is_nan(x)", "false"),
    _test("isinf", "Whether `x` is infinite.", "magnitude(x) == INFINITY_BITS", "false"),
    _test("isfinite", "Whether `x` is neither infinite nor NaN.", "is_finite(x)", "true"),
    _test("signbit", "Whether `x` has a minus sign, as -0.0 does.", "bitcast<i32>(x) < 0", "x < 0"),
    _logical("logical_and", "Whether `x1` and `x2` are both true, or nonzero.", "x & y"),
    _logical("logical_or", "Whether `x1` or `x2` is true, or nonzero.", "x | y"),
    _logical("logical_xor", "Whether just one of `x1` and `x2` is true, or nonzero.", "x ^ y"),
    _logical("logical_not", "Whether `x` is false, or zero.", "x ^ 1", arity=1),
    Scalar("where", "`x1` where `condition` is true, and `x2` elsewhere.", np.where,
           "select(z, y, x != 0)", "x ? y : z", ("select(z, y, x != 0)", "x ? y : z"),
           arity=3, booleans=bool_, masks=1, ulps=0),

    _bitwise("bitwise_and", "&"),
    _bitwise("bitwise_or", "|"),
    _bitwise("bitwise_xor", "^"),
    Scalar("bitwise_invert", "`~x`, for int32 and bool.", np.invert,
           None, None, ("~x", "~x"), booleans=bool_, on_booleans="logical_not"),
    # Both languages leave a shift past 31 to the device. A negative count is a large one here, as in NumPy.
    Scalar("bitwise_left_shift", "`x1 << x2`, for int32. A count outside 0 to 31 gives 0.", np.left_shift, None, None,
           ("select(0u, u32(x) << (u32(y) & 31u), u32(y) < 32u)", "u32(y) < 32 ? int(u32(x) << y) : 0"), arity=2),
    Scalar("bitwise_right_shift", "`x1 >> x2`, for int32. A count outside 0 to 31 gives 0 or -1.", np.right_shift,
           None, None, ("x >> min(u32(y), 31u)", "x >> min(u32(y), 31u)"), arity=2),

    Scalar("relu", "`x` where it is positive, and 0 elsewhere.", lambda x: np.maximum(x, 0),
           "with_nan_of(x, x, max(x, 0.0))", "x < 0 ? Real(0) : x", ("max(x, 0)", "max(x, 0)"), ulps=0),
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
