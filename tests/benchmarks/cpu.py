"""The CPU backend against NumPy, fht-cpu and onnxruntime, on NumPy arrays, with equal thread counts.

pip install fht-cpu onnx onnxruntime threadpoolctl
python -m tests.benchmarks.cpu [--threads 1 2] [--only TEXT]
"""

import argparse
import os
from functools import partial
from importlib.metadata import version

import fht_cpu
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from threadpoolctl import threadpool_info, threadpool_limits

import linmat as lm

from .cpu_timing import HEADER, butterfly, compare
from .timing import check, print_table

LAYERS = [(768, 3072), (4096, 4096)]
# Longer than any peer's idle threads spin, so that no contender shares the cores with the one before.
SETTLE = 0.15


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def fwht(rows, n, in_place, target, threads):
    x, out = normal(rows, n), np.empty((rows, n), np.float32)
    expected = butterfly(x[-64:].astype(np.float64))
    given = out if in_place else x
    contenders = {
        "linmat": lambda: lm.fwht(given, norm="backward", out=out),
        "fht-cpu": lambda: fht_cpu.fht(given, out=None if in_place else out, num_threads=threads),
    }
    for name, function in contenders.items():
        out[...] = x
        check(name, function()[-64:], expected)
    # Repeated in place, anything else would overflow.
    out[...] = 0
    return contenders, {"fht-cpu": target}


def onnx_layer(m, w, b, threads):
    tensors = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, (m, width))]
        for name, width in (("x", w.shape[1]), ("y", w.shape[0]))
    ]
    constants = [numpy_helper.from_array(w, "w"), numpy_helper.from_array(b, "b")]
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1)], "layer", *tensors, constants
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def product(m, k, n, layer_dtype, targets, threads):
    """`layer_dtype` is that of a `Linear`, or None for the function."""
    x, w, b = normal(m, k), normal(n, k), normal(n)
    if layer_dtype is None:
        contenders = {"linmat": lambda: lm.linear(x, w, b)}
    else:
        layer = lm.Linear.from_weights(w, b, dtype=layer_dtype)
        w, b = layer.weight.astype(np.float32), layer.bias.astype(np.float32)
        contenders = {"linmat": lambda: layer(x)}
    contenders["NumPy"] = lambda: x @ w.T + b
    if "onnxruntime" in targets:
        contenders["onnxruntime"] = partial(onnx_layer(m, w, b, threads), x)
    expected = x.astype(np.float64) @ w.T.astype(np.float64) + b
    for name, function in contenders.items():
        check(name, function(), expected)
    return contenders, targets


def workloads(threads):
    for rows, n in [(65536, 128), (32768, 256), (2048, 4096), (256, 32768)]:
        yield f"`fwht` {rows}×{n}, `out=`", partial(fwht, rows, n, False, 1.4)
        yield f"`fwht` {rows}×{n}, in place", partial(fwht, rows, n, True, 1.0)
    for in_place, how in [(False, "`out=`"), (True, "in place")]:
        yield f"`fwht` 1×2²⁴, {how}", partial(fwht, 1, 1 << 24, in_place, 1.6 if threads == 2 else None)
    for k, n in LAYERS:
        for m in (4, 16):
            yield f"`Linear` {k}→{n}, M = {m}", partial(product, m, k, n, "float32", {"NumPy": 2.5, "onnxruntime": 1.0})
    for k, n in LAYERS:
        for m in (1, 128, 1024):
            yield f"`linear` {k}→{n}, M = {m}", partial(product, m, k, n, None, {"NumPy": 0.95})
    for dtype in ("float16", "bfloat16"):
        yield f"`Linear` 4096→4096, M = 1, {dtype} weights", partial(product, 1, 4096, 4096, dtype, {"NumPy": 1.6})
    for name, dtype in [("linear", None), ("Linear", "float32")]:
        yield f"tiny `{name}` 8→8, M = 2", partial(product, 2, 8, 8, dtype, {"NumPy": 1 / 6})


def rows(threads, only, rounds):
    for title, make in workloads(threads):
        if only in title:
            yield from compare(title, *make(threads), rounds=rounds, settle=SETTLE * (threads > 1))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose titles hold this")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if preset := {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"} & set(os.environ):
        raise SystemExit(f"Unset {' and '.join(preset)}, so that NumPy picks its best kernel.")
    lm.set_default_device("cpu")
    blas = [f"{pool['internal_api']} {pool['architecture']}" for pool in threadpool_info() if "architecture" in pool]
    peers = [f"{name} {version(name)}" for name in ("numpy", "fht-cpu", "onnxruntime")]
    print(lm.default_device().description, *peers, *blas, sep="; ")
    for threads in options.threads:
        # A limit keeps linmat from using the BLAS, so none is set where the default is the count that is wanted.
        lm.set_num_threads(None)
        if lm.get_num_threads() != threads:
            lm.set_num_threads(threads)
        print(f"\nThreads: {threads}\n")
        with threadpool_limits(threads):
            print_table(HEADER, rows(threads, options.only, options.rounds))


if __name__ == "__main__":
    main()
