"""Quantised layers against float16 ones, at every batch size. Calls are replayed, on weights that outgrow the cache.

python -m tests.benchmarks.low_bit DEVICE [rows] [between] [shapes] [small]
python -m tests.benchmarks.in_browser --browser chromium "from tests.benchmarks.low_bit import main; main('webgpu')"

"rows" is 4096→11008, "between" its other row counts, "shapes" two more shapes, and "small" one row of a small model.
A run with PyTorch ends by printing its times. Where there is none, pass them in: `main('webgpu', baselines={...})`.
`matrices=False` does without a browser's subgroup matrices.
"""

import copy
import json
import sys
from functools import cache

import numpy as np

import linmat as lm
from linmat.backends.webgpu.driver import MATRICES
from linmat.engine.device import resolve
from linmat.rounding.grids import gaussian_grid

from .timing import check, print_table, seconds_added

ROTATED_BYTES = 160 << 20
MOST_COPIES = 32
CHECKED_COLUMNS = 64
BLOCK = 64
# A wait for WebGPU takes a time that varies, most of all in a browser.
CUDA_SECONDS, WEBGPU_SECONDS = 0.005, 0.06 if sys.platform == "emscripten" else 0.02

PARTS = {
    "rows": ([(4096, 11008)], (1, 8, 32, 256, 2048)),
    "between": ([(4096, 11008)], (2, 4, 16, 24, 48, 64, 128, 512, 1024)),
    "shapes": ([(3584, 18944), (5120, 5120)], (1, 8, 32, 256, 2048)),
    "small": ([(576, 960), (576, 3072), (1536, 576), (576, 49152)], (1,)),
}
FOUR_BITS, EIGHT_BITS = "4 bits, groups of 128", "8 bits and activations, per row"
TABLE, RECIPE = "`lm.quantize`'s 4 bits", "the same, scaled and rotated"
FORMATS = (FOUR_BITS, EIGHT_BITS, TABLE, RECIPE)


@cache
def _random_bytes():
    return np.random.default_rng(0).integers(0, 256, (509, 16384), np.uint8)


def quantized(name, k, n, device):
    """A layer, and the float64 function that its last columns stand for."""
    rng, bytes_ = np.random.default_rng(1), _random_bytes()[np.arange(n) % 509, :k]
    if name == EIGHT_BITS:
        group, codes, options = k, bytes_.view(np.int8), {"bits": 8, "activation_bits": 8}
    elif name == FOUR_BITS:
        group, codes, options = 128, bytes_.view(np.int8) >> 4, {"bits": 4, "group_size": 128}
    else:
        group, codes, options = 64, bytes_ >> 4, {"bits": 4, "group_size": 64, "levels": gaussian_grid(4).levels}
    scales = rng.uniform(1e-3, 2e-3, (n, -(-k // group))).astype("float16" if "levels" in options else "float32")
    if name == RECIPE:
        options |= {"gains": rng.uniform(0.5, 2, k).astype("float16"), "signs": rng.choice([-1, 1], k), "rotate": BLOCK}
    last = codes[-CHECKED_COLUMNS:]
    levels = options["levels"][last] if "levels" in options else last
    weight = levels * scales[-CHECKED_COLUMNS:].astype(np.float64).repeat(group, 1)[:, :k]

    def reference(x):
        if name == RECIPE:
            x = lm.fwht(x * options["gains"], block=BLOCK, signs=options["signs"], device="cpu")
        if name == EIGHT_BITS:
            step = np.abs(x).max(1, keepdims=True).astype(np.float32) / np.float32(127)
            x = np.rint(x.astype(np.float32) / step) * step.astype(np.float64)
        return x @ weight.T

    return lm.QuantizedLinear.from_codes(codes, scales, **options, device=device), reference


def dense(k, n, device):
    weight = (_random_bytes()[:, :k].view(np.int8) / np.float16(1024))[np.arange(n) % 509]
    last = weight[-CHECKED_COLUMNS:].astype(np.float64)
    return lm.Linear.from_weights(weight, dtype="float16", device=device), lambda x: x @ last.T


def inputs(m, k, dtype):
    return np.random.default_rng(m).standard_normal((m, k), np.float32).astype(dtype)


def copies_for(nbytes):
    return min(max(2, -(-ROTATED_BYTES // nbytes)), MOST_COPIES)


def twin(layer):
    """`copy.copy` would unpack and pack a quantised layer's codes, which takes longer than all the timing."""
    return copy.copy(layer) if isinstance(layer, lm.Linear) else layer._on(layer.device)._holding(layer._contents())


def copies_of(layer, nbytes):
    return [layer, *(twin(layer) for _ in range(copies_for(nbytes) - 1))]


def seconds_of(name, layers, reference, x):
    """For one call. A replay runs every layer, and with few rows several times, so that its own start hardly counts."""
    device = layers[0].device
    turns = layers * max(1, MOST_COPIES // len(layers)) if len(x) <= 64 else layers[:3]
    given = lm.asarray(x, device=device)

    def each(x):
        for layer in turns:
            y = layer(x)
        return y

    step, rows = lm.capture(each, given), slice(None, None, -(-len(x) // 32))
    check(name, step(given)[rows, -CHECKED_COLUMNS:].numpy(), reference(x[rows].astype(np.float64)), 1e-3)
    budget = CUDA_SECONDS if device.kind == "cuda" else WEBGPU_SECONDS
    return seconds_added(budget, lambda: step(given), lambda: lm.synchronize(device)) / len(turns)


def pytorch_seconds(torch, m, k, n):
    x = torch.randn(m, k, dtype=torch.float16, device="cuda")
    weights = [torch.randn(n, k, dtype=torch.float16, device="cuda") for _ in range(copies_for(2 * k * n))]
    turns = weights * max(1, MOST_COPIES // len(weights)) if m <= 64 else weights
    torch.nn.functional.linear(x, weights[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weight in turns:
            torch.nn.functional.linear(x, weight)
    return seconds_added(CUDA_SECONDS, graph.replay, torch.cuda.synchronize) / len(turns)


def open_pytorch():
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def shape_table(device, k, n, counts, dtype, baselines):
    def line(name, layer, reference, nbytes):
        layers = copies_of(layer, nbytes)
        return [seconds_of(name, layers, reference, inputs(m, k, dtype)) * 1e6 for m in counts]

    def cell(time, *peers):
        return f"{time:.1f} ({', '.join('-' if peer is None else f'{peer / time:.2f}' for peer in peers)})"

    theirs = [baselines.get(f"{m} {k} {n}") for m in counts]
    ours = line("float16", *dense(k, n, device), 2 * k * n)
    rows = [
        ["PyTorch's float16 `linear`", *("-" if time is None else f"{time:.1f}" for time in theirs)],
        ["our float16 layer", *map(cell, ours, theirs)],
    ]
    times = {}
    for name in FORMATS:
        layer, reference = quantized(name, k, n, device)
        times[name] = line(name, layer, reference, layer.nbytes)
        rows.append([name, *map(cell, times[name], theirs, ours)])
    costs = (f"{turned / plain - 1:+.0%}" for plain, turned in zip(times[TABLE], times[RECIPE], strict=True))
    rows.append(["time for scaling and rotation", *costs])
    print_table((f"{k}→{n}, {dtype}: µs (speed ÷ PyTorch's, ÷ our float16's)", *(f"M = {m}" for m in counts)), rows)
    print()


def main(device, *parts, baselines=None, matrices=True):
    if not matrices:
        backend = resolve(device).backend
        backend.target = backend.target._replace(features=backend.target.features - {MATRICES})
    torch, baselines = open_pytorch(), dict(baselines or {})
    print(device if torch is None else f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}")
    for part in parts or ("rows",):
        shapes, counts = PARTS[part]
        for k, n in shapes:
            if torch:
                baselines.update((f"{m} {k} {n}", round(pytorch_seconds(torch, m, k, n) * 1e6, 1)) for m in counts)
            for dtype in ("float16", "float32") if part == "small" else ("float16",):
                shape_table(device, k, n, counts, dtype, baselines)
    if torch:
        print(f"baselines={json.dumps(baselines)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
