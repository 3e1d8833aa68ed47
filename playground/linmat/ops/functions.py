"""The public scalar functions, under names that a type checker can see. A row with no line here is public too."""

from __future__ import annotations

from typing import Any, Protocol

from ..engine.device import DeviceLike
from .elementwise import FUNCTIONS
from .elementwise import clip as clip
from .elementwise import pow as pow


class _Unary(Protocol):
    def __call__(self, x: Any, /, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None) -> Any: ...


class _Binary(Protocol):
    def __call__(
        self, x1: Any, x2: Any, /, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None
    ) -> Any: ...


class _Ternary(Protocol):
    def __call__(
        self, condition: Any, x1: Any, x2: Any, /, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None
    ) -> Any: ...


abs: _Unary = FUNCTIONS["abs"]
add: _Binary = FUNCTIONS["add"]
bitwise_and: _Binary = FUNCTIONS["bitwise_and"]
bitwise_invert: _Unary = FUNCTIONS["bitwise_invert"]
bitwise_left_shift: _Binary = FUNCTIONS["bitwise_left_shift"]
bitwise_or: _Binary = FUNCTIONS["bitwise_or"]
bitwise_right_shift: _Binary = FUNCTIONS["bitwise_right_shift"]
bitwise_xor: _Binary = FUNCTIONS["bitwise_xor"]
ceil: _Unary = FUNCTIONS["ceil"]
copysign: _Binary = FUNCTIONS["copysign"]
cos: _Unary = FUNCTIONS["cos"]
divide: _Binary = FUNCTIONS["divide"]
equal: _Binary = FUNCTIONS["equal"]
erf: _Unary = FUNCTIONS["erf"]
exp: _Unary = FUNCTIONS["exp"]
expm1: _Unary = FUNCTIONS["expm1"]
floor: _Unary = FUNCTIONS["floor"]
floor_divide: _Binary = FUNCTIONS["floor_divide"]
gelu: _Unary = FUNCTIONS["gelu"]
gelu_tanh: _Unary = FUNCTIONS["gelu_tanh"]
greater: _Binary = FUNCTIONS["greater"]
greater_equal: _Binary = FUNCTIONS["greater_equal"]
isfinite: _Unary = FUNCTIONS["isfinite"]
isinf: _Unary = FUNCTIONS["isinf"]
isnan: _Unary = FUNCTIONS["isnan"]
less: _Binary = FUNCTIONS["less"]
less_equal: _Binary = FUNCTIONS["less_equal"]
log: _Unary = FUNCTIONS["log"]
log10: _Unary = FUNCTIONS["log10"]
log1p: _Unary = FUNCTIONS["log1p"]
log2: _Unary = FUNCTIONS["log2"]
logical_and: _Binary = FUNCTIONS["logical_and"]
logical_not: _Unary = FUNCTIONS["logical_not"]
logical_or: _Binary = FUNCTIONS["logical_or"]
logical_xor: _Binary = FUNCTIONS["logical_xor"]
maximum: _Binary = FUNCTIONS["maximum"]
minimum: _Binary = FUNCTIONS["minimum"]
multiply: _Binary = FUNCTIONS["multiply"]
negative: _Unary = FUNCTIONS["negative"]
not_equal: _Binary = FUNCTIONS["not_equal"]
positive: _Unary = FUNCTIONS["positive"]
reciprocal: _Unary = FUNCTIONS["reciprocal"]
relu: _Unary = FUNCTIONS["relu"]
remainder: _Binary = FUNCTIONS["remainder"]
round: _Unary = FUNCTIONS["round"]
rsqrt: _Unary = FUNCTIONS["rsqrt"]
sigmoid: _Unary = FUNCTIONS["sigmoid"]
sign: _Unary = FUNCTIONS["sign"]
signbit: _Unary = FUNCTIONS["signbit"]
silu: _Unary = FUNCTIONS["silu"]
sin: _Unary = FUNCTIONS["sin"]
sqrt: _Unary = FUNCTIONS["sqrt"]
square: _Unary = FUNCTIONS["square"]
subtract: _Binary = FUNCTIONS["subtract"]
tan: _Unary = FUNCTIONS["tan"]
tanh: _Unary = FUNCTIONS["tanh"]
trunc: _Unary = FUNCTIONS["trunc"]
where: _Ternary = FUNCTIONS["where"]
