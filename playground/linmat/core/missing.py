"""The errors for names that NumPy has and linmat lacks. They are plain `AttributeError`s, as `hasattr` expects."""

from __future__ import annotations

import numpy as np

_HOW = "`x.numpy()` gives the NumPy array, or in a browser that cannot block, `await x.numpy_async()`."

# NumPy's older spellings of what linmat has under the array API standard's name.
_SPELLINGS = {
    "absolute": "abs",
    "concatenate": "concat",
    "dot": "matmul",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "mod": "remainder",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
    "transpose": "permute_dims",
}


def of_module(name: str) -> AttributeError:
    message = f"module 'linmat' has no attribute {name!r}"
    if name.startswith("_") or name not in dir(np):
        return AttributeError(message)
    ours = f"Use lm.{_SPELLINGS[name]}, or" if name in _SPELLINGS else "Use"
    return AttributeError(f"{message}. {ours} np.{name}: for an Array x, {_HOW}")


def of_array(name: str) -> AttributeError:
    message = f"'Array' object has no attribute {name!r}"
    if name.startswith("_") or not hasattr(np.ndarray, name):
        return AttributeError(message)
    return AttributeError(f"{message}. Use x.numpy().{name}: {_HOW}")
