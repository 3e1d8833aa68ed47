"""`QuantizedLinear` on the CPU against a float32 `Linear` and onnxruntime's `MatMulNBits`, on NumPy arrays.

python -m tests.benchmarks.cpu_quantized [--threads 1 2] [--only TEXT] [--processor-time]
"""

import argparse
import importlib.util
import time

import numpy as np

import linmat as lm

from ..conformance.formats import Format, random_codes
from . import cpu_timing
from .cpu_timing import HEADER, compare
from .timing import check, print_table

K = N = 4096
EVEN = Format(4, "signed", 128, "float32")
OTHERS = [
    *(Format(bits, "levels", 64) for bits in (3, 4, 5)),
    Format(4, "signed", 32),
    Format(4, "offsets", 32),
    Format(4, "zeros", 128),
    Format(6, "signed", 16),
    Format(8, "signed", 32),
]
# The format, the bits of activations, and the rows.
WORK = [
    *((EVEN, activation_bits, m) for activation_bits in (None, 8) for m in (1, 4, 8, 16, 64, 512)),
    *((format, None, m) for format in OTHERS for m in (1, 16, 512)),
]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rounded(x, bits, group_size):
    groups = x.reshape(len(x), -1, group_size)
    scales = np.abs(groups).max(-1, keepdims=True) / np.float32(2 ** (bits - 1) - 1)
    return (np.rint(groups / scales) * scales).reshape(x.shape)


def onnxruntime_session(arguments, activation_bits):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    group_size, codes = arguments["group_size"], (arguments["codes"] + 8).astype(np.uint8)
    weights = {
        "codes": (codes[:, 0::2] | codes[:, 1::2] << 4).reshape(N, -1, group_size // 2),
        "scales": arguments["scales"],
    }
    settings = {"K": K, "N": N, "bits": 4, "block_size": group_size, "accuracy_level": 4 if activation_bits else 1}
    node = helper.make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **settings)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in "xy")
    graph = helper.make_graph(
        [node], "layer", [x], [y], [numpy_helper.from_array(w, name) for name, w in weights.items()]
    )
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = lm.get_num_threads()
    # Its threads would otherwise spin through the other contenders' turns.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def layers(format, activation_bits, m):
    x, (arguments, w) = normal(m, K), random_codes(np.random.default_rng(0), format, N, K)
    quantized = lm.QuantizedLinear.from_codes(**arguments, activation_bits=activation_bits)
    full = lm.Linear.from_weights(w, dtype="float32")
    contenders = {"linmat": lambda: quantized(x), "float32": lambda: full(x)}
    if format == EVEN and importlib.util.find_spec("onnxruntime"):
        session = onnxruntime_session(arguments, activation_bits)
        contenders["onnxruntime"] = lambda: session.run(None, {"x": x})[0]
    seen = rounded(x, activation_bits, format.group_size) if activation_bits else x
    check("linmat", quantized(x)[:4], seen[:4] @ w.T)
    check("float32", full(x)[:4], x[:4] @ w.T)
    if "onnxruntime" in contenders:
        # It rounds activations in its own way, so this only shows that it was given the same weight.
        error = np.linalg.norm(contenders["onnxruntime"]()[:4] - x[:4] @ w.T) / np.linalg.norm(x[:4] @ w.T)
        assert error < 0.02, error
    return contenders


def rows(only, rounds):
    for format, activation_bits, m in WORK:
        title = f"{format}, {f'{activation_bits}-bit' if activation_bits else 'float32'} activations, M = {m}"
        if only in title:
            contenders = layers(format, activation_bits, m)
            targets = {"float32": 0.9 if format.bits == 4 else None, "onnxruntime": 1.0 if m in (1, 16, 512) else None}
            targets = {peer: target for peer, target in targets.items() if peer in contenders}
            yield from compare(title, contenders, targets, rounds=rounds)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.cpu_quantized")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose titles hold this")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--processor-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    if options.processor_time:
        cpu_timing.clock = time.thread_time
    lm.set_default_device("cpu")
    print(f"{lm.default_device().description}; {K}→{N}")
    for threads in options.threads:
        lm.set_num_threads(threads)
        print(f"\nThreads: {threads}\n")
        print_table(HEADER, rows(options.only, options.rounds))


if __name__ == "__main__":
    main()
