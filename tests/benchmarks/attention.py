"""`attention` against PyTorch's on CUDA and against three separate calls, and a decoder's step as it is replayed.

python -m tests.benchmarks.attention DEVICE [prompts] [steps] [portable]
python -m tests.benchmarks.in_browser --browser chromium "from tests.benchmarks.attention import main; main('webgpu')"
"""

import importlib.util
import sys

import numpy as np

import linmat as lm

from ..conformance.attention_checks import attended
from .timing import check, print_table, seconds_within
from .webgpu_cases import without_matrices

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
# Heads, key heads, tokens, width, dtype and whether it is causal.
PROMPTS = [
    (32, 32, 2048, 64, "float16", False),
    (32, 32, 2048, 64, "float16", True),
    (32, 8, 2048, 128, "bfloat16", True),
    (32, 32, 2048, 80, "float16", False),
    (8, 8, 2048, 256, "float16", True),
    (9, 3, 512, 64, "float16", True),
    (9, 3, 512, 64, "float32", True),
    (32, 32, 2048, 64, "float32", False),
]
# Heads, key heads, width, the cache's capacity and its length.
STEPS = [
    (9, 3, 64, 1024, 128),
    (9, 3, 64, 1024, 1024),
    (9, 3, 64, 8192, 128),
    (9, 3, 64, 8192, 8192),
    (32, 8, 128, 1024, 128),
    (32, 8, 128, 8192, 128),
    (32, 8, 128, 8192, 2048),
    (32, 8, 128, 32768, 32768),
]
HEADER = ("Heads × tokens × width", "µs", "Speed ÷ PyTorch's", "÷ three calls'")
LAYERS, CALLS = 32, 128
NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


class Bench:
    def __init__(self, device):
        self.device, self.torch, self.drawn = device, None, 0
        if importlib.util.find_spec("torch"):
            import torch

            self.torch = torch if device.kind == "cpu" or torch.cuda.is_available() else None

    def random(self, shape, dtype):
        self.drawn += 7919
        return lm.asarray(np.resize(np.roll(NOISE, self.drawn), shape), dtype, self.device)

    def micros(self, function):
        return 1e6 * seconds_within(0.02, lambda _: function(), lambda: lm.synchronize(self.device))

    def peer_micros(self, arrays, causal):
        torch, on_cpu = self.torch, self.device.kind == "cpu"
        tensors = [
            torch.from_numpy(x.numpy() if x.dtype != "bfloat16" else x.astype("float32").numpy()) for x in arrays
        ]
        dtype = getattr(torch, str(arrays[0].dtype))
        q, k, v = (x.to("cpu" if on_cpu else "cuda", dtype)[None] for x in tensors)
        attend, grouped = torch.nn.functional.scaled_dot_product_attention, q.shape != k.shape
        wait = (lambda: None) if on_cpu else torch.cuda.synchronize
        return 1e6 * seconds_within(0.02, lambda _: attend(q, k, v, is_causal=causal, enable_gqa=grouped), wait)

    def prompt(self, heads, kv_heads, tokens, width, dtype, causal):
        q, k, v = arrays = [self.random((n, tokens, width), dtype) for n in (heads, kv_heads, kv_heads)]
        out = lm.attention(q, k, v, causal=causal)
        expected, _ = attended(*map(_on_host, (q[-1:, -70:], k[-1:], v[-1:])), causal=causal)
        check("attention", _on_host(out[-1:, -70:]), expected, TOLERANCE[dtype])
        ours = self.micros(lambda: lm.attention(q, k, v, causal=causal, out=out))
        peer = f"{self.peer_micros(arrays, causal) / ours:.2f}" if self.torch else ""
        separate = ""
        if heads == kv_heads and not causal:
            separate = f"{self.micros(lambda: lm.softmax(lm.gemm(q, k.mT, alpha=width**-0.5)) @ v) / ours:.2f}"
        return f"{heads} / {kv_heads} × {tokens} × {width}, {dtype}{', causal' * causal}", f"{ours:.0f}", peer, separate

    def prompts(self):
        cases = [case for case in PROMPTS if self.device.kind != "cpu" or case[2] < 2048]
        print_table(HEADER, (self.prompt(*case) for case in cases))

    def portable(self):
        """The first of the prompts as most browsers run it, without subgroup matrices."""
        with without_matrices(self.device.backend):
            print_table(HEADER, [self.prompt(*PROMPTS[0])])

    def step(self, heads, kv_heads, width, capacity, length):
        """A replay goes through a cache for each layer, as a model's does."""
        first = self.random((2, kv_heads, capacity, width), "float16")
        caches = [first + 0 for _ in range(LAYERS if capacity < 10000 else 4)]
        qkv = self.random((heads + 2 * kv_heads, 1, width), "float32")
        position, count = (lm.asarray([n], "int32", self.device) for n in (length - 1, length))
        attend = _replay(lambda x, cache: lm.attention(x[:heads], cache[0], cache[1], length=count), qkv, caches)
        expected, _ = attended(*map(_on_host, (qkv[:1], first[0, :1, :length], first[1, :1, :length])))
        check("attention", _on_host(attend(qkv)[:1]), expected)
        rotate = _replay(lambda x, cache: lm.rope_and_cache(x, position, cache), qkv, caches)
        attending, rotating = (self.micros(lambda f=f: f(qkv)) / CALLS for f in (attend, rotate))
        title = f"{heads} / {kv_heads} × {width}, {length} of {capacity}"
        return title, f"{attending:.1f}", f"{first[:, :, :length].size * 2e-3 / attending:.0f}", f"{rotating:.1f}"

    def steps(self):
        header = ("Heads × width, keys", "`attention`, µs", "GB/s", "`rope_and_cache`, µs")
        print_table(header, (self.step(*case) for case in STEPS if self.device.kind != "cpu" or case[3] < 10000))


def _replay(function, x, caches):
    """So many calls that the replay's own cost does not count."""
    return lm.capture(lambda x: [function(x, caches[i % len(caches)]) for i in range(CALLS)].pop(), x)


def _on_host(x):
    return x.astype("float32").numpy().astype(np.float64)


def main(device, *parts):
    bench = Bench(lm.zeros(1, device=device).device)
    print(bench.device.description + (f"; PyTorch {bench.torch.__version__}" if bench.torch else ""))
    for part in parts or ("prompts", "steps"):
        print()
        getattr(bench, part)()


if __name__ == "__main__":
    main(*sys.argv[1:])
