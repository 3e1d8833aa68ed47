"""Runs a `Transform`, so that integers give the exact answer or an error."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.dtypes import DType, NDArray, as_dtype, float32, float64, int32
from ..core.errors import DTypeError
from ..engine import gpu_tensors, host, recording
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import Device, DeviceLike, chosen
from ..plan.bases import is_power_of_two
from ..plan.exact import ExactTransform
from ..plan.hadamard import Transform

_WHOLE_BITS = {float32: 24, float64: 53}


def transform(
    op: Transform, x: Any, signs: Any, out: Any, out_dtype: Any, device: DeviceLike, like: int | None = None
) -> Any:
    kind = type(x)
    if kind is Array and x.dtype is int32:
        return call(_exact(op, x.device), (x, signs), out, out_dtype, device, like)
    if kind is Array or (kind is np.ndarray and x.dtype.kind == "f") or (values := _host_integers(op, x)) is None:
        return call(op, (x, signs), out, out_dtype, device, like)

    place = next((each.device for each in (signs, out) if isinstance(each, Array)), None) or chosen(device)
    if out_dtype is not None and as_dtype(out_dtype, exact=True) is int32:
        return call(_exact(op, place), (x, signs), out, out_dtype, device, like)
    real = float64 if place is None or float64 in place.dtypes else float32
    if _floats_suffice(op, values, real):
        return call(op, (x, signs), out, out_dtype, device, like)
    exact = _on_the_host(op, values, signs, real, may_round=out_dtype is not None)
    # The usual call settles the kind, the dtype and the place of the result. A transform of length 1 fills it.
    result = call(op, (x, signs), out, out_dtype, device, like)
    return call(Transform(op.name, -1, "ortho", None, "natural", 1, None), (exact, None), result, out_dtype, device)


def _exact(op: Transform, place: Device | None) -> ExactTransform:
    if op.scale != 1 and (op.scale is not None or op.norm == "ortho"):
        factor = 'norm="ortho"' if op.scale is None else f"scale={op.scale}"
        raise DTypeError(
            f'{op.name}: int32 is transformed exactly, which {factor} does not allow. Pass norm="backward", '
            'or convert x with astype("float32").'
        )
    if op.scale is not None:
        op = op._replace(norm="backward", scale=None)
    kind = None if place is None else place.kind
    return ExactTransform(op, float64 if kind == "cpu" else float32, on_gpu=kind in ("cuda", "webgpu"))


def _host_integers(op: Transform, x: Any) -> NDArray | None:
    """The values of `x`, if they are integers or booleans that can be had now."""
    element = str(getattr(x, "dtype", "")).lower()
    if host.is_dask(x) or "float" in element:
        return None
    values, form = host.coerce(gpu_tensors.to_host(x), f"{op.name}: x")
    return values if form.element != host.BFLOAT16_BITS and values.dtype.kind in "iub" and values.size else None


def _floats_suffice(op: Transform, values: NDArray, real: DType) -> bool:
    """Whether no sum can be rounded, nor a factor that should be exact."""
    n, limit = op.points(values.shape), 1 << _WHOLE_BITS[real]
    if op.divides and not is_power_of_two(n):
        return False
    if max(int(values.max()), -int(values.min())) * n <= limit:
        return True
    return bool(np.abs(values, dtype=np.float64).sum(tuple(op.axes(values.shape))).max() < limit / (1 + 2**-20))


def _on_the_host(op: Transform, values: NDArray, signs: Any, real: DType, may_round: bool) -> NDArray:
    """The result from exact sums. Unless the factor or the caller asks for rounding, `real` must hold it."""
    recording.refuse(f"{op.name} of host integers whose sums {real} may round")
    n = op.points(values.shape)
    signs = signs.astype("float32").numpy() if isinstance(signs, Array) else gpu_tensors.to_host(signs)
    sums = _exact_sums(op._replace(norm="backward" if op.name == "fwht" else "forward", scale=None), values, signs, n)
    divisor, factor = (n, 1.0) if op.divides else (1, op.factor(n))
    with np.errstate(over="ignore"):
        result: NDArray = (sums / divisor * factor).astype(real.storage)
    if may_round or factor != 1:
        return result
    # What the odd part of n does not divide has no exact form in any float.
    twos = divisor & -divisor
    odd = divisor // twos
    scaled = result.astype(np.float64) * twos
    held = np.frompyfunc(int, 1, 1)(scaled) if sums.dtype == object else scaled
    if (wrong := (sums % odd == 0) & (held != sums // odd)).any():
        place = tuple(int(i) for i in np.argwhere(wrong)[0])
        exact = f"{int(sums[place])}" + f"/{divisor}" * (divisor > 1)
        wider = 'device="cpu" for float64, ' if real is float32 else ""
        raise DTypeError(
            f"{op.name}: x is integers, and the result at {place} is {exact}, which {real} cannot hold exactly. "
            f'Pass {wider}out_dtype="int32" if it fits that, or out_dtype="{real}" to have it rounded.'
        )
    return result


def _exact_sums(op: Transform, values: NDArray, signs: Any, n: int) -> NDArray:
    """As float64 where that holds them, and else as Python's integers, from limbs that it does hold."""
    bits = _WHOLE_BITS[float64] - n.bit_length()
    if max(int(values.max()), -int(values.min())) < 1 << bits:
        return np.asarray(call(op, (values.astype(np.float64), signs), device="cpu", like=0))
    wide = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)
    high, low = (_exact_sums(op, limb, signs, n) for limb in (wide >> bits, wide & ((1 << bits) - 1)))
    whole = np.frompyfunc(int, 1, 1)
    return np.asarray((whole(high) << bits) + whole(low))
