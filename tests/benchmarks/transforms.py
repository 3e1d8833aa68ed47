"""Transforms of every kind against a copy of the same bytes, on one GPU. It needs only NumPy.

python -m tests.benchmarks.transforms cuda
python -m tests.benchmarks.in_browser --browser chromium "from tests.benchmarks import transforms; transforms.main()"
"""

import sys
from functools import partial

import numpy as np

import linmat as lm

from ..conformance.checks import ROUNDOFF
from .timing import check, print_table, seconds_within

ELEMENTS = 1 << 26
WIDTHS = (128, 4096, 576, 1408, 11008, 13824, 18944, 1 << 15, 1 << 16, 98304, 1 << 20, 1 << 24)
CASES = [
    *((n, -1, "natural") for n in WIDTHS),
    *((n, 0, "natural") for n in (768, 4096)),
    *((n, -1, "sequency") for n in (4096, 1 << 20)),
]


def filled(dtype, device):
    x = lm.empty((64, ELEMENTS // 64), dtype, device)
    x[...] = lm.asarray(np.random.default_rng(0).standard_normal(x.shape[1], np.float32), dtype, device)
    return x.reshape(-1)


def main(device="webgpu"):
    seconds = partial(seconds_within, 0.025, wait=lambda: lm.synchronize(device))
    arrays = {dtype: (filled(dtype, device), lm.empty(ELEMENTS, dtype, device)) for dtype in ("float32", "float16")}
    source, target = arrays["float32"]
    copy = seconds(lambda _: target.__setitem__(..., source)) / source.nbytes

    def cell(n, axis, order, dtype):
        count = ELEMENTS // n if axis else ELEMENTS // n // 8 * 8
        x, y = (each[: count * n].reshape((count, n) if axis else (n, count)) for each in arrays[dtype])
        y[...] = np.nan
        taken = seconds(lambda _: lm.fwht(x, axis, order=order, out=y))
        last = -1 if axis else (..., -1)
        expected = lm.fwht(x[last].numpy().astype(np.float64), order=order, device="cpu")
        check(f"fwht {n}", y[last].numpy(), expected, 1e-5 + ROUNDOFF[dtype])
        return f"{copy * x.nbytes / taken:.2f}"

    print(source.device.description, f"A copy moves {2e-9 / copy:.0f} GB/s.", sep=". ")
    rows = ([*map(str, case), *(cell(*case, dtype) for dtype in arrays)] for case in CASES)
    print_table(("`fwht`, speed ÷ a copy's: n", "axis", "order", *arrays), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
