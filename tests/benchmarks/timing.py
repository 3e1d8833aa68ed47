"""The method of all GPU benchmarks: warm up, queue many calls, wait once, and take the median of several runs."""

import itertools
import math
import statistics
import time

import numpy as np

# Enough copies of the data to push the first out of any GPU's cache before it is used again.
ROTATED_BYTES = 400 << 20


def copies_for(nbytes):
    return max(2, -(-ROTATED_BYTES // nbytes))


def seconds_per_call(contenders, calls=200, runs=5):
    """`contenders` maps a name to (function of the call's number, wait). Their runs are interleaved."""
    times = {name: [] for name in contenders}
    for run, (name, (function, wait)) in itertools.product(range(runs + 1), contenders.items()):
        wait()
        start = time.perf_counter()
        for i in range(calls if run else min(calls, 20)):
            function(i)
        wait()
        if run:
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def check(what, result, reference, tolerance=1e-5):
    """A fast wrong answer ends the benchmark."""
    error = np.linalg.norm(np.asarray(result, np.float64) - reference) / np.linalg.norm(reference)
    if not error <= tolerance:
        raise SystemExit(f"{what}: the result is off by {error:.1e} (relative norm), more than {tolerance:.0e}")


def print_table(header, rows):
    print(f"| {' | '.join(header)} |", f"|{'---|' * len(header)}", sep="\n")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def seconds_within(budget, function, wait, runs=3):
    """Seconds a call, with as many calls in a run as take about `budget` seconds. browser/measure.mjs does the same."""

    def run(calls):
        start = time.perf_counter()
        for i in range(calls):
            function(i)
        wait()
        return max(time.perf_counter() - start, 1e-4)

    run(2)
    calls, times = 1, []
    while len(times) <= runs:
        times.append(run(calls))
        if times[-1] < 0.6 * budget:
            calls, times = math.ceil(calls * min(budget / times[-1], 30)), []
    # The first run of its length may still have grown a pool.
    return statistics.median(times[1:]) / calls


def seconds_added(budget, function, wait, runs=3):
    """What each further call adds to a run of about `budget` seconds. The time of the wait drops out."""

    def run(calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait()
        return time.perf_counter() - start

    run(1)
    alone, further = statistics.median(run(1) for _ in range(runs)), 2
    while (added := run(1 + further) - alone) < 0.6 * budget:
        further = math.ceil(further * budget / max(added, budget / 8))
    return statistics.median([added, *(run(1 + further) - alone for _ in range(runs - 1))]) / further
