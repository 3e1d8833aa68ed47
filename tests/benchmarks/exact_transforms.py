"""Transforms of int32 on one GPU. It needs only NumPy.

python -m tests.benchmarks.exact_transforms cuda
python -m tests.benchmarks.in_browser --browser CMD "from tests.benchmarks.exact_transforms import main; main()"
"""

import sys

import numpy as np

import linmat as lm

from .timing import check, print_table, seconds_within

ELEMENTS = 1 << 26
CASES = [(256, -1), (4096, -1), (1 << 20, -1), (4096, 0), (768, -1)]


def main(device="webgpu"):
    whole = lm.empty((64, ELEMENTS // 64), "int32", device)
    whole[...] = lm.asarray(np.random.default_rng(0).integers(-9, 9, whole.shape[1]), "int32", device)

    def row(n, axis):
        x = whole.reshape(-1)[: ELEMENTS // n * n].reshape((-1, n) if axis else (n, -1))
        last = -1 if axis else (..., -1)
        expected = lm.fwht(x[last].numpy().astype(np.float64), norm="backward", device="cpu")
        check(f"fwht {n}", lm.fwht(x, axis, norm="backward")[last].numpy(), expected, tolerance=0)
        seconds = seconds_within(0.025, lambda _: lm.fwht(x, axis, norm="backward"), lambda: lm.synchronize(device))
        return str(n), str(axis), f"{2e-9 * x.nbytes / seconds:.0f}"

    print(whole.device.description)
    print_table(("`fwht` of int32: n", "axis", "GB/s"), (row(*case) for case in CASES))


if __name__ == "__main__":
    main(*sys.argv[1:])
