"""Uploads from NumPy in a browser: through linmat's mapped buffers, and by writeBuffer alone.

python -m tests.benchmarks.in_browser --browser CMD "from tests.benchmarks.upload import main; main()"
"""

from unittest import mock

import numpy as np

import linmat as lm
from linmat.backends.webgpu import browser

from .timing import print_table, seconds_per_call


def main(megabytes=256):
    data = np.random.default_rng(0).random(megabytes << 18, np.float32)

    def staged(_):
        return lm.asarray(data, device="webgpu")

    def plain(_):
        with mock.patch.object(browser, "_STAGE_BYTES", 2 * data.nbytes):
            return staged(0)

    if not np.array_equal(staged(0)[::4099].copy().numpy(), data[::4099]):
        raise SystemExit("the upload changed the data")
    ways = {"Mapped buffers": staged, "writeBuffer": plain}
    seconds = seconds_per_call({name: (way, lm.synchronize) for name, way in ways.items()}, calls=1)
    print_table(
        [f"{megabytes} MB", "GB/s"], ([name, f"{data.nbytes / each / 1e9:.2f}"] for name, each in seconds.items())
    )
