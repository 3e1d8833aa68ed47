"""Uploads from NumPy in a browser: through linmat's mapped buffers, and by writeBuffer alone.

python -m tests.benchmarks.in_browser --browser CMD "from tests.benchmarks.upload import main; main()"
python -m tests.benchmarks.upload   # PyTorch's upload of the same array
"""

from unittest import mock

import numpy as np

import linmat as lm

from .timing import print_table, seconds_per_call


def _data(megabytes):
    return np.random.default_rng(0).random(megabytes << 18, np.float32)


def _report(data, contenders):
    rates = ([name, f"{data.nbytes / each / 1e9:.2f}"] for name, each in seconds_per_call(contenders, calls=1).items())
    print_table([f"{data.nbytes >> 20} MB", "GB/s"], rates)


def main(megabytes=256):
    from linmat.backends.webgpu import browser

    data = _data(megabytes)

    def staged(_):
        return lm.asarray(data, device="webgpu")

    def plain(_):
        with mock.patch.object(browser, "_STAGE_BYTES", 2 * data.nbytes):
            return staged(0)

    if not np.array_equal(staged(0)[::4099].copy().numpy(), data[::4099]):
        raise SystemExit("the upload changed the data")
    _report(data, {"Mapped buffers": (staged, lm.synchronize), "writeBuffer": (plain, lm.synchronize)})


def baseline(megabytes=256):
    import torch

    data = _data(megabytes)
    _report(data, {"PyTorch": (lambda _: torch.from_numpy(data).cuda(), torch.cuda.synchronize)})


if __name__ == "__main__":
    baseline()
