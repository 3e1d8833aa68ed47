"""The work that the WebGPU benchmarks time, natively and in a browser, with its targets, inputs and exact results."""

import math
import re
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

CUBLAS, PEER, COPY, PROXY, TRANSFERS = "cuBLAS", "best peer", "copy", "JsProxy dispatch", "bare transfers + kernel"

# Inputs repeat a seeded pool, which is cheap in any language. Its length is prime, so no two rows are alike.
POOL = 1_000_003
STARTS = (0, 500_009)


class Case(NamedTuple):
    name: str
    kind: str
    """What bounds it: "product" (arithmetic), "matvec", "fwht" and "copy" (memory), "host" or "transfer"."""
    function: str
    m: int
    k: int
    n: int
    """A transform or a copy has m rows of n."""
    batch: int = 1
    dtype: str = "float32"
    targets: tuple = ()
    """Pairs of a baseline and a ratio: the least ratio of rates, or for "host" and "transfer" the greatest of times."""
    subgroup_matrices: bool | None = None

    @property
    def shapes(self):
        if self.kind in ("fwht", "copy"):
            return [(self.m, self.n)]
        lead = (self.batch,) * (self.batch > 1)
        return [(*lead, self.m, self.k), (self.n, self.k) if self.function == "linear" else (*lead, self.k, self.n)]

    @property
    def flops(self):
        return 2 * self.batch * self.m * self.k * self.n

    @property
    def nbytes(self):
        """A mat-vec's weight, or what a transform or a copy reads and writes."""
        return math.prod(self.shapes[-1]) * np.dtype(self.dtype).itemsize * (2 if len(self.shapes) == 1 else 1)

    @property
    def sampled_rows(self):
        """The rows of the result, over all batches, that are checked. They end with the last."""
        rows = self.batch * self.m
        step = rows // max(3, min(257, 32768 // self.n)) | 1
        return range((rows - 1) % step, rows, step)

    @property
    def work(self):
        """Equal for cases that differ only in how linmat is to do them."""
        return self._replace(name="", targets=(), subgroup_matrices=None)

    def shrunk(self):
        """A few milliseconds of the same work, for checking the benchmark itself."""
        if self.kind in ("fwht", "copy"):
            return self._replace(m=max(3, 16384 // self.n))
        m, k, n = (size if size <= 48 else 48 + size % 4 for size in (self.m, self.k, self.n))
        return self._replace(m=m, k=k, n=n, batch=min(self.batch, 3))


def product(m, k, n, targets, batch=1, dtype="float32", function="matmul", subgroup_matrices=None):
    shape = f"{batch} batches of " * (batch > 1) + (f"{m}³" if m == k == n else f"{m}×{k}×{n}")
    way = {None: "", True: ", with subgroup matrices", False: ", without subgroup matrices"}[subgroup_matrices]
    name = f"{dtype} `{function}` {shape}{way}"
    return Case(name, "product", function, m, k, n, batch, dtype, tuple(targets.items()), subgroup_matrices)


def matvec(m, dtype, target, function="linear"):
    name = f"{dtype} `{function}`, M = {m}, weight {'16384×4096' if function == 'linear' else '4096×16384'}"
    return Case(name, "matvec", function, m, 4096, 16384, dtype=dtype, targets=((COPY, target),))


def fwht(n, target):
    return Case(f"float32 `fwht`, n = {n}, 256 MB", "fwht", "fwht", (64 << 20) // n, 0, n, targets=((COPY, target),))


SHARED = [
    product(4096, 4096, 4096, {CUBLAS: 0.85, PEER: 1.8}),
    *(
        product(*shape, {PEER: 1.3})
        for shape in [(1024,) * 3, (2048,) * 3, (4095, 4097, 4093), (512, 768, 3072), (64, 16384, 64)]
    ),
    product(128, 64, 128, {PEER: 1.3}, batch=96),
    product(4096, 4096, 4096, {PEER: 4}, dtype="float16", subgroup_matrices=True),
    product(4096, 4096, 4096, {PEER: 1.2}, dtype="float16", subgroup_matrices=False),
    *(matvec(m, dtype, 0.45 if m == 16 else 0.85) for dtype in ("float16", "float32") for m in (1, 4, 16)),
    *(fwht(1 << bits, 0.85) for bits in range(1, 14)),
]
IN_BROWSER = [
    *SHARED,
    Case("Host time of `linear` 4×64×64", "host", "linear", 4, 64, 64, targets=((PROXY, 0.5),)),
    Case("NumPy in, NumPy out, 2048³", "transfer", "matmul", 2048, 2048, 2048, targets=((TRANSFERS, 1.2),)),
]
NATIVE = [
    *SHARED,
    fwht(1 << 20, None),
    matvec(1, "float32", None, "matmul"),
    product(4096, 4096, 4096, {}, function="linear"),
]
DEVICE_COPY = Case("device copy, 256 MB", "copy", "copy", 16384, 0, 4096)


def select(cases, pattern, small):
    chosen = [case.shrunk() if small else case for case in cases if re.search(pattern, case.name.replace("`", ""))]
    if not chosen:
        raise SystemExit("\n  ".join([f"no row matches {pattern!r}. The rows are:", *(case.name for case in cases)]))
    return chosen


@cache
def pool(dtype):
    # RandomState's stream is the same in every NumPy, so the host and Pyodide agree.
    return np.random.RandomState(0).standard_normal(POOL).astype(np.float32).astype(dtype)


def flat(size, dtype, start, held_as=None):
    return np.resize(np.roll(pool(dtype), -start).astype(held_as or dtype), size)


def layout(case):
    """Each operand's shape, and where in the pool it starts."""
    return list(zip(case.shapes, STARTS[-len(case.shapes) :], strict=True))


def operands(case):
    return [flat(math.prod(shape), case.dtype, start).reshape(shape) for shape, start in layout(case)]


_exact = lru_cache(maxsize=1)(flat)


@cache
def reference(case):
    """The sampled rows of the result, in float64."""
    (shape, start), *weight = layout(case)
    rows = np.array(case.sampled_rows, np.int64)
    x = pool(case.dtype)[(start + rows[:, None] * shape[-1] + np.arange(shape[-1])) % POOL].astype(np.float64)
    if case.kind == "copy":
        return x
    if case.kind == "fwht":
        for bit in range(case.n.bit_length() - 1):
            x = np.array([[1.0, 1.0], [1.0, -1.0]]) @ x.reshape(-1, 2, 1 << bit)
        return x.reshape(len(rows), -1) / math.sqrt(case.n)
    [(shape, start)] = weight
    b = _exact(math.prod(shape), case.dtype, start, "float64").reshape(shape)
    if case.batch > 1:
        return np.einsum("rk,rkn->rn", x, b[rows // case.m])
    return x @ (b.T if case.function == "linear" else b)
