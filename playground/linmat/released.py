"""Keeps the module paths of the first release importable. Its pickles name them."""

from __future__ import annotations

import sys

from .core import dtypes, errors
from .engine import array, device, profiling
from .ops import tuner

MOVED = {"array": array, "device": device, "dtypes": dtypes, "errors": errors, "profiling": profiling, "tuner": tuner}


def keep_importable() -> None:
    """Aliases, not files: importing a file `array.py` would put it in the place of the function `linmat.array`."""
    package = sys.modules[__package__ or "linmat"]
    for name, module in MOVED.items():
        sys.modules[f"{package.__name__}.{name}"] = module
        vars(package).setdefault(name, module)
