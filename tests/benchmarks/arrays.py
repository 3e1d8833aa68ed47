"""The array functions on 256 MB: elementwise ones against a copy, and reductions and `top_k` against PyTorch on CUDA.

python -m tests.benchmarks.arrays DEVICE [elementwise] [reductions] [shapes] [paces]
python -m tests.benchmarks.in_browser --browser chromium "from tests.benchmarks.arrays import main; main('webgpu')"

A run with PyTorch ends by printing its times. Where there is none, pass them in: `main('webgpu', baselines={...})`.
"paces" runs only when it is named, and times other values of the numbers in linmat/backends/teams.py.
"""

import json
import sys
from functools import cache, partial
from unittest import mock

import numpy as np

import linmat as lm
from linmat.backends import teams
from linmat.core.special import normal_cdf
from linmat.engine import plan_cache

from .timing import check, print_table, seconds_per_call

BYTES = 256 << 20
TOLERANCE = {"float32": 1e-5, "float16": 2e-3}
REDUCTIONS = ("sum", "max", "argmax")

# The dtype, the length of a row (None for all), and the axis.
LAYOUTS = {
    "all": ("float32", None, None),
    "rows of 64": ("float32", 64, 1),
    "rows of 4096": ("float32", 4096, 1),
    "4096 columns": ("float32", 4096, 0),
    "64 columns": ("float32", 64, 0),
}
OTHER_LAYOUTS = {
    **{f"rows of {n}": ("float32", n, 1) for n in (3, 8, 20, 100, 1000, 50257, 1000000)},
    **{f"{n} columns": ("float32", n, 0) for n in (2, 7, 1001, 1000000, 1 << 24)},
    **{f"{name}, float16": ("float16", *layout[1:]) for name, layout in LAYOUTS.items()},
}


def chain(x, y):
    return lm.maximum((x + y) * x - 0.5, y) * 2 + x


# Each with its number of operands and its reference. The operands are positive.
ELEMENTWISE = {
    "add": (2, np.add),
    "less": (2, np.less),
    "pow": (2, np.power),
    "exp": (1, np.exp),
    "log": (1, np.log),
    "sin": (1, np.sin),
    "tanh": (1, np.tanh),
    "erf": (1, lambda x: 2 * normal_cdf(x * np.sqrt(2)) - 1),
    "a fused chain of six": (2, lambda x, y: np.maximum((x + y) * x - 0.5, y) * 2 + x),
}


def open_torch():
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


@cache
def host_data(dtype):
    values = np.random.default_rng(0).random(BYTES // 4, np.float32)
    # Small enough for all of them to add up within float16.
    values += 1e-2
    values *= 2.0**-11 if dtype == "float16" else 1
    return values if dtype == "float32" else np.tile(values.astype(dtype), 2)


class Bench:
    def __init__(self, device, baselines):
        self.device, self.torch, self.baselines = device, open_torch(), dict(baselines or {})
        self.wait = partial(lm.synchronize, device)
        self._copies = {}

    def copies(self, dtype):
        """Ours and PyTorch's. Two of each take turns, so that none stays in the cache."""
        if dtype not in self._copies:
            ours = lm.asarray(host_data(dtype), dtype, self.device)
            theirs = self.torch and self.torch.from_numpy(host_data(dtype)).cuda()
            self._copies[dtype] = [ours, ours.copy()], self.torch and [theirs, theirs.clone()]
        return self._copies[dtype]

    def race(self, name, ours, theirs=None, calls=200, runs=3):
        """Microseconds a call: ours, and PyTorch's or None."""
        contenders = {"ours": (ours, self.wait)}
        if self.torch and theirs:
            contenders["theirs"] = (theirs, self.torch.cuda.synchronize)
        times = seconds_per_call(contenders, calls, runs)
        if "theirs" in times:
            self.baselines[name] = round(times["theirs"] * 1e6, 1)
        return times["ours"] * 1e6, self.baselines.get(name)

    def cell(self, *arguments, **options):
        ours, theirs = self.race(*arguments, **options)
        return f"{ours:.0f} µs" if theirs is None else f"{theirs / ours:.2f} ({ours:.0f} µs)"

    def elementwise(self):
        (x, y), tensors = self.copies("float32")
        out = lm.empty(x.shape, "float32", self.device)
        ours, theirs = self.race(
            "copy", lambda i: out.__setitem__(..., (x, y)[i % 2]), lambda i: tensors[i % 2].copy_(tensors[1 - i % 2])
        )
        copy_rate = 2 * BYTES / (theirs or ours)

        def cell(name, dtype):
            arity, reference = ELEMENTWISE[name]
            function = lm.fuse(chain) if " " in name else getattr(lm, name)
            operands = self.copies(dtype)[0]
            result = function(*operands[:arity])
            # Equal operands would hide a wrong comparison, so the check shifts one.
            shifted = [slice(i, i + (1 << 20)) for i in range(0, 4 * arity, 4)]
            expected = reference(*(host_data(dtype)[part].astype(np.float64) for part in shifted))
            check(name, function(*(operands[0][part] for part in shifted)), expected, TOLERANCE[dtype])
            time, _ = self.race(name, lambda i: function(*operands[:: -1 if i % 2 else 1][:arity]), calls=100)
            return f"{(arity * BYTES + result.nbytes) / time / copy_rate:.2f} ({time:.0f} µs)"

        names = [name for name in ELEMENTWISE if hasattr(lm, "fuse" if " " in name else name)]
        header = f"Bandwidth ÷ that of {'a CUDA' if theirs else 'our'} copy ({copy_rate / 1e3:.0f} GB/s)"
        print_table((header, *TOLERANCE), ([name, *(cell(name, dtype) for dtype in TOLERANCE)] for name in names))

    def reduction(self, name, layout, against_torch=True):
        """The checked call, and PyTorch's."""
        dtype, cols, axis = layout

        def shaped(flat):
            return flat if cols is None else flat[: len(flat) // cols * cols].reshape(-1, cols)

        ours, theirs = ([shaped(each) for each in copies or ()] for copies in self.copies(dtype))
        function = partial(getattr(lm, name), axis=axis)
        if against_torch:
            check_reduction(name, function(ours[1]), shaped(host_data(dtype)), axis)
        their_function = self.torch and getattr(self.torch, "amax" if name == "max" else name)
        arguments = () if axis is None else (axis,)
        return lambda i: function(ours[i % 2]), against_torch and (lambda i: their_function(theirs[i % 2], *arguments))

    def table(self, layouts, **options):
        def row(title, layout):
            return title, *(
                self.cell(f"{name}, {title}", *self.reduction(name, layout), **options) for name in REDUCTIONS
            )

        print_table(("Speed ÷ PyTorch's", *REDUCTIONS), (row(*each) for each in layouts.items()))

    def reductions(self):
        self.table(LAYOUTS)
        print()
        print_table(("Speed ÷ PyTorch's", "`top_k`"), [self.top_k(1, 150000, 50)])

    def shapes(self):
        self.table(OTHER_LAYOUTS, calls=50, runs=2)
        print()
        sizes = [(64, 150000, 50), (1, 150000, 2000), (1, 150000, 150000), (65536, 64, 8)]
        print_table(("Speed ÷ PyTorch's", "`top_k`"), (self.top_k(*each) for each in sizes))
        print()
        print_table(("Speed ÷ PyTorch's", "`cumulative_sum`"), map(self.scan, list(LAYOUTS)[:4]))

    def top_k(self, rows, n, k):
        ours, theirs = (copies and copies[0][: rows * n].reshape(rows, n) for copies in self.copies("float32"))
        expected = np.argsort(-host_data("float32")[:n], kind="stable")[:k]
        check("top_k", lm.top_k(ours, k)[1][0], expected, 0)
        title = f"{k} of {rows} × {n}"
        return title, self.cell(f"top_k, {title}", lambda _: lm.top_k(ours, k), lambda _: theirs.topk(k))

    def scan(self, title):
        _, cols, axis = LAYOUTS[title]
        shape, axis = (-1, cols) if cols else (1, -1), 1 if axis is None else axis
        ours, theirs = (copies and copies[0].reshape(shape) for copies in self.copies("float32"))
        line = (-1, slice(None, None, 1 if cols else 4096)) if axis else (slice(None), -1)
        terms = host_data("float32").reshape(shape).take(-1, 1 - axis)
        check("cumulative_sum", ours.cumsum(axis)[line], terms.cumsum(dtype=np.float64)[line[axis]])
        return title, self.cell(f"cumsum, {title}", lambda _: ours.cumsum(axis), lambda _: theirs.cumsum(axis), 20, 2)

    def paces(self):
        changes = [{}, {"waves": 1}, {"waves": 4}, {"least_turns": 1}, {"least_turns": 2}, {"least_turns": 8}]
        changes += [{"line_bytes": 64}, {"line_bytes": 256}, {"line_bytes": 512}, {"unroll": 2}, {"unroll": 8}]

        def cell(layout):
            times = [self.race("", *self.reduction(name, layout, False), 100, 2)[0] for name in ("sum", "argmax")]
            return " / ".join(f"{time:.1f}" for time in times)

        def row(change):
            with mock.patch.object(teams, "PACE", teams.PACE._replace(**change)):
                plan_cache.clear()
                cells = [cell(layout) for layout in LAYOUTS.values()]
            plan_cache.clear()
            return str(change), *cells

        print_table(("µs for `sum` / `argmax`", *LAYOUTS), map(row, changes))


def check_reduction(name, result, x, axis):
    """Of at most about 64 rows or columns, spread evenly."""
    if axis is not None:
        some = slice(None, None, -(x.shape[1 - axis] // 64 + 1) if x.shape[axis] < 1 << 19 else -x.shape[1 - axis])
        result, x = result[some], x[some] if axis else x[:, some]
    if name == "sum":
        check(name, result, x.sum(axis, np.float64), TOLERANCE[x.dtype.name])
    else:
        # Positive floats are in the order of their bits, and NumPy is slow with float16.
        found = getattr(x.view(f"i{x.itemsize}"), name)(axis)
        check(name, result, np.float64(found.view(x.dtype) if name == "max" else found), 0)


def main(device, *parts, baselines=None):
    bench = Bench(lm.zeros(1, device=device).device, baselines)
    print(bench.device.description + (f"; PyTorch {bench.torch.__version__}" if bench.torch else ""))
    for part in parts or ("elementwise", "reductions", "shapes"):
        print()
        getattr(bench, part)()
    if bench.torch:
        print(f"\nbaselines={json.dumps(bench.baselines, ensure_ascii=False)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
