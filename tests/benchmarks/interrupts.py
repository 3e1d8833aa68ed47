"""How often Ctrl-C is lost, by real signals to a child process at random moments of its work.

python -m tests.benchmarks.interrupts [DEVICE] [COUNT]
"""

import itertools
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import linmat as lm


def work(device, folder):
    """Gives a function that loads, uploads, computes, captures, frees and reads, and checks what it gets."""
    ones = np.ones((8, 64), np.float32)
    weight, turns = lm.ones((64, 64), device=device), itertools.count()
    file = Path(folder, "weights.safetensors")
    lm.save_safetensors(file, {"weight": np.ones((256, 64), np.float32)})

    def step():
        turn = next(turns)
        x = lm.asarray(ones[: 1 + turn % 8], device=device)
        function = lm.capture(lm.linear, x, weight) if turn % 5 == 0 else lm.linear
        assert (function(x, weight).numpy() == 64).all()
        if turn % 3 == 0:
            loaded = lm.load_safetensors(file, device=device)["weight"]
            assert (lm.Executor(device).linear(ones, loaded.numpy()) == 64).all()
        if turn % 7 == 0:
            lm.empty_cache()

    return step


def child(device, folder):
    """Answers each signal with a line that says whether the work was stopped by it."""
    step, signals = work(device, folder), []

    def handler(*_):
        signals.append(1)
        raise KeyboardInterrupt

    for _ in range(40):
        step()
    signal.signal(signal.SIGINT, handler)
    outcome = "ready"
    while True:
        try:
            signals.clear()
            print(outcome, flush=True)
            while not signals:
                step()
            outcome = "lost"
        except KeyboardInterrupt:
            outcome = "arrived"


def outcomes(device, count, folder):
    command = [sys.executable, "-c", f"from {__spec__.name} import child; child({device!r}, {folder!r})"]
    found, delays = Counter(), random.Random(0)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            for _ in range(count):
                time.sleep(delays.uniform(0.001, 0.01))
                process.send_signal(signal.SIGINT)
                found[process.stdout.readline().strip() or "ended the process"] += 1
        finally:
            process.kill()
    return dict(found)


def main(device="webgpu", count="5000"):
    with tempfile.TemporaryDirectory() as folder:
        print(outcomes(device, int(count), folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
