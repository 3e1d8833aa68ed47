"""Time a cold start to a first result, with linmat and with NumPy alone: `python -m tests.e2e.startup`."""

import argparse
import statistics
import time

from lite import FIRST_NOTEBOOK, precompile
from lite.build import build
from lite.serve import notebook_url
from playwright.sync_api import sync_playwright

from . import browser, servers

EXPECTED = "[5.0, -1.0, -2.0, 0.0]"
CELLS = {
    "numpy": "import numpy as np; print(np.float32([5, -1, -2, 0]).tolist())",
    "linmat": """import numpy as np, linmat as lm
await lm.init()
y = lm.fwht(lm.asarray(np.float32([1, 2, 3, 4]), device="webgpu"))
print((await y.numpy_async()).tolist())""",
}


def cold_start(playwright, site, cell):
    """Seconds from asking a new browser for the notebook until its kernel is ready, and until the cell's result."""
    with browser.chromium(playwright) as chromium, browser.visitor(chromium) as lab:
        start = time.perf_counter()
        lab.page.goto(notebook_url(site, FIRST_NOTEBOOK))
        lab.wait_for_kernel()
        ready = time.perf_counter() - start
        shown = lab.run(cell)
        done = time.perf_counter() - start
    assert shown.strip() == EXPECTED, shown
    return ready, done


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.e2e.startup", description=__doc__.partition(":")[0])
    parser.add_argument("--pairs", type=int, default=6, help="starts of each kind (%(default)s)")
    pairs = parser.parse_args().pairs
    build()
    print("The site is precompiled." if precompile.compiler() else "The site is NOT precompiled.")
    runs = {name: [] for name in CELLS}
    with sync_playwright() as playwright, servers.site() as site:
        for pair in range(pairs):
            for name in sorted(CELLS, reverse=pair % 2 == 0):
                ready, done = cold_start(playwright, site, CELLS[name])
                runs[name].append((done, done - ready))
                print(f"{name:7}{done:6.2f} s, of which the cell took {done - ready:.2f}", flush=True)

    (bare, bare_cell), (ours, our_cell) = (map(statistics.median, zip(*runs[name], strict=True)) for name in CELLS)
    print(f"Medians: NumPy {bare:.2f} s, linmat {ours:.2f} s. linmat adds {ours / bare - 1:.1%}.")
    # Until the cell, both starts do the same work, so this leaves out their noise.
    print(f"By the cells' own times, it adds {our_cell - bare_cell:.2f} s, or {(our_cell - bare_cell) / bare:.1%}.")


if __name__ == "__main__":
    main()
