"""The method of the CPU benchmarks: contenders take turns, and each keeps the best of its rounds' medians."""

import statistics
import time

import numpy as np

HEADER = ("Work", "linmat", "Peer", "Speed ratio", "Target")
ROUND_SECONDS = 0.06
clock = time.perf_counter


def butterfly(x):
    """The unscaled transform of each row, one NumPy operation per half of a stage."""
    source, target = x.reshape(-1).copy(), np.empty(x.size, x.dtype)
    half = x.size // 2
    for _ in range(x.shape[-1].bit_length() - 1):
        np.add(source[0::2], source[1::2], out=target[:half])
        np.subtract(source[0::2], source[1::2], out=target[half:])
        source, target = target, source
    return np.ascontiguousarray(source.reshape(x.shape[-1], -1).T)


def _seconds(function, calls):
    start = clock()
    for _ in range(calls):
        function()
    return (clock() - start) / calls


def _median(function, shortest):
    calls = 1
    while _seconds(function, calls) * calls < shortest:
        calls *= 2
    times = []
    while len(times) < 3 or sum(times) * calls < ROUND_SECONDS:
        times.append(_seconds(function, calls))
    return statistics.median(times)


def _shown(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 999e-6 else f"{seconds * 1e3:.4g} ms"


def compare(title, contenders, targets, rounds, settle=0.0, shortest=2e-4):
    """A table row for each peer in `targets`. Calls are timed in groups that take at least `shortest` seconds."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(settle)
            best[name] = min(best[name], _median(function, shortest))
    for peer, target in targets.items():
        ratio = best[peer] / best["linmat"]
        verdict = f"{target:.2f} {'met' if ratio >= target else 'MISSED'}" if target else ""
        yield title, _shown(best["linmat"]), f"{peer} {_shown(best[peer])}", f"{ratio:.2f}", verdict
