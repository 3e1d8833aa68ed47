"""Native WebGPU against cuBLAS and a device copy, which need an NVIDIA GPU and PyTorch.

python -m tests.benchmarks.webgpu
"""

import argparse
from functools import partial
from importlib.metadata import version

from . import cases, scoreboard, webgpu_cases
from .cuda_baselines import open_cuda


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    scoreboard.add_arguments(parser)
    arguments = parser.parse_args()

    board = scoreboard.Scoreboard(cases.select(cases.NATIVE, arguments.only, arguments.small), arguments)
    cuda = board.meet(webgpu_cases.describe(), open_cuda())
    board.facts["wgpu"] = version("wgpu")
    for case in board.cases:
        if not case.subgroup_matrices or webgpu_cases.MATRICES in board.features:
            board.record(case, scoreboard.OURS, partial(webgpu_cases.measure, case, board.budget))
    if cuda:
        board.record_cuda(cuda)
    board.finish(skipped=[cases.PEER])


if __name__ == "__main__":
    main()
