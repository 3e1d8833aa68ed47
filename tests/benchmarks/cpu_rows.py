"""The CPU's softmax and norms against PyTorch's, on the same threads: python -m tests.benchmarks.cpu_rows"""

import itertools

import numpy as np
import torch
from torch.nn import functional

import linmat as lm

from .cpu_timing import compare
from .timing import check, print_table

SHAPES = [(16384, 128), (512, 4096), (64, 4096), (2000, 577), (32, 50257)]


def contenders(op, x, weight):
    """Both allocate their result."""
    tensor, factors, shape = torch.from_numpy(x), torch.from_numpy(weight), x.shape[-1:]
    return {
        "softmax": (lambda: lm.softmax(x, device="cpu"), lambda: torch.softmax(tensor, -1)),
        "softmax, axis 0": (lambda: lm.softmax(x, 0, device="cpu"), lambda: torch.softmax(tensor, 0)),
        "layer_norm": (
            lambda: lm.layer_norm(x, weight, weight, device="cpu"),
            lambda: functional.layer_norm(tensor, shape, factors, factors),
        ),
        "rms_norm": (
            lambda: lm.rms_norm(x, weight, device="cpu"),
            lambda: functional.rms_norm(tensor, shape, factors, 1e-6),
        ),
    }[op]


def ratio(op, shape):
    rng = np.random.default_rng(0)
    ours, theirs = contenders(op, rng.standard_normal(shape, np.float32), rng.standard_normal(shape[-1], np.float32))
    check(op, ours(), theirs().numpy())
    # Each contender's threads spin for a while after its turn, and would take cores from the other's.
    (row,) = compare(op, {"linmat": ours, "PyTorch": theirs}, {"PyTorch": None}, rounds=2, settle=0.05)
    return row[3]


def rows():
    for threads, op in itertools.product(
        sorted({1, lm.get_num_threads()}), ("softmax", "layer_norm", "rms_norm", "softmax, axis 0")
    ):
        lm.set_num_threads(threads)
        torch.set_num_threads(threads)
        yield [op, str(threads), *(ratio(op, shape) for shape in SHAPES)]


if __name__ == "__main__":
    print_table(["Speed ÷ PyTorch's", "Threads", *(f"{m}×{n}" for m, n in SHAPES)], rows())
