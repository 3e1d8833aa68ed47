"""The host's time: for small calls, for a loop whose position moves, and for replays of many arguments.

python -m tests.benchmarks.host [DEVICE ...]
python -m tests.benchmarks.in_browser --browser chromium "from tests.benchmarks.host import main; main('cpu', 'webgpu')"

The clock stops before the wait for the device. On the CPU, the host's time is all the time.
"""

import itertools
import statistics
import sys
import time

import numpy as np

import linmat as lm

from .timing import check, print_table

STEPS, HEADS = 400, 4


def host_seconds(device, contenders, runs=15):
    """The median for each function, from interleaved runs after one that compiles."""
    times = [[] for _ in contenders]
    for _, (function, taken) in itertools.product(range(runs + 1), zip(contenders, times, strict=True)):
        lm.synchronize(device)
        start = time.perf_counter()
        function()
        taken.append(time.perf_counter() - start)
    lm.synchronize(device)
    return [statistics.median(taken[1:]) for taken in times]


def small_calls(device):
    x, w, b = (lm.asarray(np.ones(shape, np.float32), device=device) for shape in ((1, 64), (64, 64), (64,)))
    layer, y = lm.Linear.from_weights(w, b), x.copy()
    check("linear", layer(x), np.full((1, 64), 65.0))
    calls = {
        "`linear`": lambda: lm.linear(x, w, b),
        "A `Linear`": lambda: layer(x),
        "`fwht`": lambda: lm.fwht(x),
        "`fwht` with `out=`": lambda: lm.fwht(x, out=y),
        "`x * 2`": lambda: x * 2,
        "`y += x`": lambda: y.__iadd__(x),
    }

    def repeated(function):
        for _ in range(100):
            function()

    seconds = host_seconds(device, [lambda f=f: repeated(f) for f in calls.values()], runs=41)
    print_table(("A small call", "Time"), ((name, f"{t * 1e4:.1f} µs") for name, t in zip(calls, seconds, strict=True)))


def moving_loop(device, width):
    rng = np.random.default_rng(0)
    keys, query = (rng.standard_normal((HEADS, n, width), np.float32) for n in (STEPS, 1))
    cache, q, k = (lm.asarray(x, device=device) for x in (keys, query, keys[:, 0].copy()))
    # No run meets a scalar of an earlier one.
    scales = (0.1 + 1e-6 * i for i in itertools.count())

    def step(t, s):
        cache[:, t] = k
        return lm.softmax(q @ cache[:, : t + 1].mT * s)

    def identical():
        for _ in range(STEPS):
            step(STEPS // 2, 0.1)

    def moving():
        for t in range(STEPS):
            step(t, next(scales))

    same, moved = host_seconds(device, [identical, moving])
    cache[...] = keys
    keys[:, 333] = keys[:, 0]
    powers = np.exp(0.07 * query.astype(np.float64) @ keys[:, :334].mT)
    check("a moving step", step(333, 0.07), powers / powers.sum(-1, keepdims=True))
    return f"Width {width}", f"{same / STEPS * 1e6:.1f} µs", f"{moved / STEPS * 1e6:.1f} µs", f"{moved / same:.2f}"


def replay(device, count):
    def update(*arrays):
        for x in arrays:
            x += 1

    arrays = [lm.zeros(8, device=device) for _ in range(count)]
    step = lm.capture(update, *arrays)
    replayed, eager = host_seconds(device, [lambda: step(*arrays), lambda: update(*arrays)], runs=9)
    check("the replays", arrays[-1], np.full(8, 20.0))
    return f"{count:,}", f"{eager * 1e3:.2f} ms", f"{replayed * 1e3:.2f} ms", f"{replayed / eager:.2f}"


def main(*names):
    for name in names or [None]:
        device = lm.zeros(1, device=name).device
        print(f"\n{device!r}\n")
        small_calls(device)
        print()
        header = "A step of a loop", "Identical", "Moving", "Ratio"
        print_table(header, (moving_loop(device, width) for width in (64, 128)))
        print()
        header = "Arguments written", "Eager", "Replayed", "Ratio"
        print_table(header, (replay(device, count) for count in (10, 100, 1000)))


if __name__ == "__main__":
    main(*sys.argv[1:])
