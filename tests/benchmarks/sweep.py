"""`linmat bench --sweep` in a browser, beside PyTorch on the same card. It holds a CUDA context throughout.

python -m tests.benchmarks.sweep --browser CMD [--seed 0] [--count 200] [--json FILE] [in_browser's other options]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from linmat.bench import Shot, Sweep, pytorch
from linmat.bench.drawing import Case, Stored

from . import named_shapes
from .cuda_baselines import open_cuda

CODE = """import json, linmat as lm
print(json.dumps((await lm.bench.sweep_async("webgpu", seed={seed}, count={count}, progress=False)).to_dict()))"""
NAMED = """import json, tests.benchmarks.named_shapes as named
print(json.dumps((await named.measure("webgpu")).to_dict()))"""


def shot_of(row):
    operands = tuple(Stored(tuple(shape), tuple(axes)) for shape, axes in row["operands"])
    case = Case(row["group"], row["operation"], row["dtype"], operands, row["options"])
    return Shot(case, row["seconds"], row["floor_seconds"], row["error"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--json", type=Path, help="a file for every case's figures")
    parser.add_argument("--named", action="store_true", help="time the shapes of named_shapes.py instead")
    arguments, passed_on = parser.parse_known_args()
    if cuda := open_cuda():
        cuda.torch.zeros(1, device="cuda")
    code = NAMED if arguments.named else CODE.format(**vars(arguments))
    command = [sys.executable, "-m", "tests.benchmarks.in_browser", *passed_on, code]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = json.loads(output.splitlines()[-1])
    sweep = Sweep(found["device"], found["seed"], tuple(map(shot_of, found["shots"])))
    if cuda:
        sweep = pytorch.compared(sweep, "cuda", progress=False)
    (named_shapes.report if arguments.named else print)(sweep)
    if arguments.json:
        arguments.json.write_text(json.dumps(sweep.to_dict()))


if __name__ == "__main__":
    main()
