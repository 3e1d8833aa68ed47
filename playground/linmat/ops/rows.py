"""`softmax`, `layer_norm` and `rms_norm`."""

from __future__ import annotations

from typing import Any

from ..core import options
from ..engine.call import call
from ..engine.device import DeviceLike
from ..plan.rows import Normalize


def softmax(x: Any, axis: int = -1, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, with no overflow.

    -inf gives exactly 0, even in a row that holds nothing else. A row with NaN or +inf gives NaN throughout.

    >>> lm.softmax([1000, 1000, -np.inf]).tolist()
    [0.5, 0.5, 0.0]
    """
    return call(_checked("softmax", x, axis, 0.0), (x, None, None), out, out_dtype, device)


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    axis: int = -1,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along `axis`. The variance divides by the axis's length.

    `weight` and `bias` are vectors of that length. A row with NaN or an infinity gives NaN throughout.

    >>> lm.layer_norm([10, 30]).round(3).tolist()
    [-1.0, 1.0]
    """
    return call(_checked("layer_norm", x, axis, eps), (x, weight, bias), out, out_dtype, device)


def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    axis: int = -1,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` along `axis`.

    `weight` is a vector as long as the axis. A row with NaN or an infinity gives NaN throughout.

    >>> lm.rms_norm([5, -5], weight=[1, 2]).round(3).tolist()
    [1.0, -2.0]
    """
    return call(_checked("rms_norm", x, axis, eps), (x, weight, None), out, out_dtype, device)


def _checked(name: str, x: Any, axis: Any, eps: Any) -> Normalize:
    options.required(name, x=x)
    eps = options.eps(name, eps)
    return Normalize(name, options.integer(name, "axis", axis), eps)
