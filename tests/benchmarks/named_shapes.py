"""Shapes that are easy to be slow on, timed and checked as a sweep's are. They need a GPU that has room for them.

python -m tests.benchmarks.named_shapes cuda webgpu
python -m tests.benchmarks.sweep --browser CMD --named
"""

import asyncio
import sys
from unittest import mock

import linmat as lm
from linmat.bench import sweeping
from linmat.bench.drawing import Case, Stored

from .timing import print_table

ELEMENTS = 1 << 26


def product(dtype, m, k, n):
    return Case("products", "linear", dtype, (Stored.of(m, k), Stored.of(n, k)), {})


def rows(operation, n):
    vectors, options = ([], {}) if operation == "softmax" else ([Stored.of(n)], {"eps": 1e-6})
    return Case("row operations", operation, "float32", (Stored.of(ELEMENTS // n, n), *vectors), options)


def transforms(dtype):
    for n in (128, 4096, 576, 1408, 11008, 13824, 18944, 1 << 15, 1 << 16, 98304, 1 << 20, 1 << 24):
        yield Case("transforms", "fwht", dtype, (Stored.of(ELEMENTS // n, n),), {})
    for n in (768, 4096):
        yield Case("transforms", "fwht", dtype, (Stored.of(1, n, ELEMENTS // n // 32 * 32),), {"axis": 1})
    for n in (4096, 1 << 20):
        yield Case("transforms", "fwht", dtype, (Stored.of(ELEMENTS // n, n),), {"order": "sequency"})


CASES = [
    *(product("float32", m, 4096, 11008) for m in (16, 24, 64)),
    *(product(dtype, 200, 3584, 4608) for dtype in ("float32", "float16")),
    product("float32", 1000, 1000, 1000),
    product("float16", 24, 4096, 11008),
    product("float16", 2047, 4097, 4093),
    *(rows(operation, n) for operation in ("softmax", "rms_norm") for n in (128, 4096)),
    rows("softmax", 50257),
    *(Case("copies", "copy", dtype, (Stored((8192, 8192), (1, 0)),), {}) for dtype in ("float32", "float16")),
    *transforms("float32"),
    *transforms("float16"),
]


async def measure(device):
    with mock.patch.object(sweeping, "draw", return_value=CASES):
        return await lm.bench.sweep_async(device, count=len(CASES), progress=False)


def report(sweep):
    cells = [
        [
            shot.case.label,
            shot.case.dtype,
            f"{shot.seconds * 1e6:.1f}",
            f"{1e-9 * sum(shot.case.sizes) / shot.seconds:.0f}",
            f"{shot.vs_floor:.2f}",
            f"{shot.vs_pytorch or 0:.2f}",
        ]
        for shot in sweep.shots
    ]
    print_table([sweep.device["description"], "dtype", "µs", "GB/s", "× floor", "× PyTorch"], cells)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        report(asyncio.run(measure(name)))
