"""`attention`, `rope` and `rope_and_cache`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ..core import options
from ..core.dtypes import DType, bool_, float32, float64
from ..core.errors import ArgumentError, DTypeError
from ..engine import gpu_tensors, host
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import DeviceLike
from ..plan.attention import Attend
from ..plan.rotary import Rotate, RotateAndCache
from . import ids as indices

_USUAL_BASE = 10000.0
# Its negative powers must stay finite.
_LEAST_BASE = 1e-300
_MAX_SCALE = float(np.finfo(np.float32).max) / 2


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    mask: Any = None,
    scale: float | None = None,
    length: int | Array | None = None,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """`softmax(scale * q @ k.mT + mask) @ v` for `[..., heads, tokens, width]`, without storing the scores.

    `k` and `v` may have fewer heads, each shared by that many neighbours in `q`. `scale` is `1 / sqrt(width)` unless
    given. `mask` is floats to add, or booleans that are True where a query sees a key. Only the first `length` keys
    count: it is an int, or an int32 `Array` that stays on the device. With `causal`, the last query sees all of those,
    and each earlier one a key fewer. A query that sees no key gives zeros.

    >>> lm.attention([[0.0], [0.0]], [[1.0], [1.0], [1.0]], [[2.0], [4.0], [9.0]], causal=True, length=2).tolist()
    [[2.0], [3.0]]
    """
    if q is None or k is None or v is None:
        options.required("attention", q=q, k=k, v=v)
    if type(causal) is not bool:
        causal = options.flag("attention", "causal", causal)
    if scale is not None:
        scale = options.finite("attention", "scale", scale)
        if abs(scale) > _MAX_SCALE:
            raise ArgumentError(f"attention: scale is {scale} but must be within ±{_MAX_SCALE:.1e}.")
    mask_dtype = float32 if mask is None else _mask_dtype(mask, (q, k, v))
    if isinstance(length, Array):
        op = Attend("attention", causal, scale, None, mask_dtype, False)
        return call(op, (q, k, v, mask, indices.operand(length, "attention: length")), out, out_dtype, device)
    if length is not None and type(length) is not int:
        length = options.integer("attention", "length", length)
    return call(Attend("attention", causal, scale, length, mask_dtype), (q, k, v, mask, None), out, out_dtype, device)


def _mask_dtype(mask: Any, data: tuple[Any, ...]) -> DType:
    dtype = str(mask.dtype if hasattr(mask, "dtype") else host.coerce(mask, "attention: mask")[0].dtype)
    if "bool" in dtype:
        return bool_
    if "float" not in dtype:
        raise DTypeError(
            f"attention: mask is {dtype} but must be floats to add, or booleans. For ones and zeros, pass mask != 0."
        )
    return float64 if all(str(getattr(x, "dtype", "")).endswith("float64") for x in data) else float32


def rope(
    x: Any,
    positions: Any,
    *,
    base: float = _USUAL_BASE,
    interleaved: bool = False,
    frequencies: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The rotary embedding of `[..., tokens, width]`: pair i of a token turns by `position * base ** (-2 * i / width)`.

    Pair i is the elements i and `i + width / 2`, or with `interleaved`, 2i and 2i + 1. `positions` is integers or an
    int32 `Array`, one for each token. `frequencies` replaces the powers of `base`: `width / 2` numbers on the host.

    >>> lm.rope([[1.0, 0.0], [1.0, 0.0]], [0, 1]).round(3).tolist()
    [[1.0, 0.0], [0.54, 0.841]]
    """
    options.required("rope", x=x, positions=positions)
    op = _rotation("rope", base, interleaved, frequencies)
    return call(op, (x, indices.operand(positions, "rope: positions")), out, out_dtype, device)


def rope_and_cache(
    qkv: Any,
    positions: Any,
    cache: Array,
    *,
    base: float = _USUAL_BASE,
    interleaved: bool = False,
    frequencies: Any = None,
) -> Array:
    """All that a decoder does between its projection and `attention`, in one kernel. Returns the rotated queries.

    `qkv` is `[..., heads + 2 * kv_heads, tokens, width]`: the heads of the queries, then of the keys, then of the
    values. `cache` is `[2, ..., kv_heads, capacity, width]`, in any float dtype. The rotated keys go to `cache[0]` and
    the values to `cache[1]`, each token at its position. The options are those of `rope`.

    >>> cache = lm.zeros((2, 1, 3, 2))
    >>> q = lm.rope_and_cache([[[1.0, 0.0]], [[0.0, 1.0]], [[5.0, 6.0]]], [1], cache)
    >>> cache[1].tolist()
    [[[0.0, 0.0], [5.0, 6.0], [0.0, 0.0]]]
    """
    name = "rope_and_cache"
    if qkv is None or positions is None:
        options.required(name, qkv=qkv, positions=positions)
    if not isinstance(cache, Array):
        raise ArgumentError(f"{name}: cache must be an Array, not {type(cache).__name__}. Make it with lm.zeros.")
    positions = indices.operand(positions, "rope_and_cache: positions")
    checked = not isinstance(positions, Array)
    if checked and cache.ndim > 1:
        indices.check_range(positions, cache.shape[-2], name)
        if positions.size > 1 and not np.diff(np.sort(positions)).all():
            raise ArgumentError(f"{name}: positions repeat, but each token needs a row of the cache to itself.")
    op = RotateAndCache(name, _rotation(name, base, interleaved, frequencies), cache.shape, checked)
    queries: Array = call(op, (qkv, positions), cache, cache.dtype)[1]
    return queries


def _rotation(name: str, base: Any, interleaved: Any, frequencies: Any) -> Rotate:
    if type(base) is not float:
        base = options.finite(name, "base", base)
    if type(interleaved) is not bool:
        interleaved = options.flag(name, "interleaved", interleaved)
    if frequencies is None:
        return _checked_rotation(name, base, None, interleaved)
    if type(frequencies) is not np.ndarray:
        frequencies = gpu_tensors.to_host(frequencies)
        frequencies, _ = host.coerce(frequencies.tolist() if hasattr(frequencies, "tolist") else frequencies, name)
    if frequencies.ndim != 1 or frequencies.dtype.kind not in "fiu":
        given = f"{frequencies.dtype} of shape {frequencies.shape}"
        raise ArgumentError(f"{name}: frequencies is {given} but must be a vector of real numbers.")
    return _checked_rotation(name, base, np.asarray(frequencies, np.float64).tobytes(), interleaved)


@lru_cache(maxsize=64)
def _checked_rotation(name: str, base: float, frequencies: bytes | None, interleaved: bool) -> Rotate:
    if options.finite(name, "base", base) < _LEAST_BASE:
        raise ArgumentError(f"{name}: base is {base} but must be positive, and at least {_LEAST_BASE}.")
    if frequencies is not None and base != _USUAL_BASE:
        raise ArgumentError(f"{name} was given both base and frequencies, which replace it. Pass one of them.")
    if frequencies is not None and not np.isfinite(np.frombuffer(frequencies)).all():
        raise ArgumentError(f"{name}: frequencies holds NaN or an infinity, but must be finite.")
    return Rotate(name, base, frequencies, interleaved)
