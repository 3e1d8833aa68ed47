"""The element types, and their form in host memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from . import ram
from .errors import DTypeError

NDArray: TypeAlias = npt.NDArray[Any]


class DType(str):
    """An element type. It equals its name and NumPy's dtype of that name."""

    name: str
    itemsize: int
    storage: np.dtype[Any]
    """How NumPy holds the bits. It has no bfloat16, so that one is uint16."""
    is_float: bool

    def __new__(cls, name: str, storage: npt.DTypeLike) -> DType:
        self = super().__new__(cls, name)
        self.name = name
        self.storage = np.dtype(storage)
        self.itemsize = self.storage.itemsize
        self.is_float = "float" in name
        return self

    def __eq__(self, other: object) -> bool:
        return self is other if isinstance(other, DType) else self is _lookup(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name, True)


float16 = DType("float16", np.float16)
bfloat16 = DType("bfloat16", np.uint16)
float32 = DType("float32", np.float32)
float64 = DType("float64", np.float64)
int32 = DType("int32", np.int32)
bool_ = DType("bool", np.bool_)

_FLOATS = {dtype.name: dtype for dtype in (float32, float16, bfloat16, float64)}
_BY_NAME = {**_FLOATS, "int32": int32, "bool": bool_}

# Rounding to bfloat16 takes several temporaries, so a large array is done in parts.
_ROUNDED_AT_ONCE = 1 << 16


def _lookup(spelling: Any) -> DType | None:
    if isinstance(spelling, str) and spelling in _BY_NAME:
        return _BY_NAME[spelling]
    if spelling is None:  # NumPy would read None as float64.
        return None
    try:
        return _BY_NAME.get(np.dtype(spelling).name)
    except (TypeError, ValueError, SyntaxError):
        return None


def as_dtype(spelling: Any, exact: bool = False) -> DType:
    """The dtype for a name, or for any of NumPy's spellings of it. int32 and bool are refused unless `exact` is set."""
    dtype = _lookup(spelling)
    if dtype is None or not (dtype.is_float or exact):
        raise DTypeError(
            f"dtype {spelling!r} is not supported; use one of {', '.join(_BY_NAME if exact else _FLOATS)}."
        )
    return dtype


def of_host(dtype: np.dtype[Any], what: str) -> DType | None:
    """The float dtype of host data; None for integers and booleans."""
    if dtype.kind in "biu":
        return None
    if dtype.name not in _FLOATS:
        raise DTypeError(f"{what} has dtype {dtype}; linmat takes {', '.join(_FLOATS)}, integers and booleans.")
    return _FLOATS[dtype.name]


def promote(dtypes: Iterable[DType]) -> DType:
    """The narrowest dtype that holds all the given ones. Beside a float, int32 counts as float32."""
    distinct = set(dtypes)
    if len(distinct) > 1:
        distinct.discard(bool_)
    if len(distinct) == 1:
        return distinct.pop()
    return float64 if float64 in distinct else float32


def accumulator(*dtypes: DType) -> DType:
    """The dtype that float arithmetic on these runs in: half types are storage only."""
    return float64 if any(dtype is float64 for dtype in dtypes) else float32


def to_numpy(dtype: DType) -> np.dtype[Any]:
    """NumPy's dtype of the same name."""
    if dtype is not bfloat16:
        return dtype.storage
    try:
        import ml_dtypes
    except ImportError:
        raise DTypeError(
            'NumPy has no bfloat16: install ml_dtypes, ask for "float32", or pass an Array made by lm.asarray.'
        ) from None
    element: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return element


def encode(values: NDArray, dtype: DType) -> NDArray:
    """`values` as C-ordered, aligned storage bits, rounded to nearest even. Copies only if it must."""
    if dtype is not bfloat16 and values.dtype == dtype.storage and values.flags.c_contiguous and values.flags.aligned:
        return values
    bits = ram.empty(values.shape, dtype.storage)
    if dtype is not bfloat16:
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(bits, values, casting="unsafe")
    elif bits.size <= _ROUNDED_AT_ONCE:
        bits[...] = _round_to_bfloat16(values.reshape(-1)).reshape(bits.shape)
    else:
        flat, done = bits.reshape(-1), 0
        for part in np.nditer(values, ["external_loop", "buffered"], order="C", buffersize=_ROUNDED_AT_ONCE):
            rounded = _round_to_bfloat16(np.asarray(part))
            flat[done : done + rounded.size] = rounded
            done += rounded.size
    return bits


def _round_to_bfloat16(flat: NDArray) -> NDArray:
    single = encode(flat, float32)
    bits = single.view(np.uint32)
    if flat.dtype.itemsize > 2 and flat.dtype != np.float32:
        # Rounding twice can land on a false tie. Rounding to odd first cannot.
        bits = (bits - (np.abs(single) > np.abs(flat.astype(np.float64)))) | (single != flat)
    rounded = ((bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(single)] = 0x7FC0
    return rounded


def decode(bits: NDArray, dtype: DType) -> NDArray:
    """Storage bits as numbers: bfloat16 widens to exact float32, and the rest are returned as they are."""
    if dtype is not bfloat16:
        return bits
    wide = ram.empty(bits.shape, np.uint32)
    wide[...] = bits
    wide <<= 16
    return wide.view(np.float32)
