"""`import linmat`, NumPy's import included, against `import numpy` alone. The target is a ratio of at most 2.

python -m tests.benchmarks.import_time
"""

import os
import statistics
import subprocess
import sys
import tempfile

RUNS = 21


def seconds(module, environment):
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main():
    with tempfile.TemporaryDirectory() as cache:
        # Both get bytecode, as they do from pip, whatever this checkout has.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        seconds("linmat", environment)
        pairs = [[seconds(module, environment) for module in ("numpy", "linmat")] for _ in range(RUNS)]
    numpy, linmat = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in pairs)
    print(f"numpy {numpy * 1e3:.0f} ms, linmat {linmat * 1e3:.0f} ms, ratio {ratio:.2f}: medians of {RUNS} pairs")


if __name__ == "__main__":
    main()
