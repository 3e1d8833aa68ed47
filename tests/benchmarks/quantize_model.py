"""The time and the memory of calibrating and quantising a language model, on Linux.

python -m tests.benchmarks.quantize_model [MODEL] [--bits 4] [--chunks 32]
"""

import argparse
import re
import time
from pathlib import Path

from examples import quantize_model as example
from transformers import AutoTokenizer

import linmat as lm


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=example.MODEL)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--chunks", type=int, default=32, help="of 512 tokens")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batches = example.chunks_of(tokenizer, example.python_reference(), "the text", 512, options.chunks, spread=True)
    model = example.load_model(options.model)
    size, before = example.nbytes(model) / 1e6, megabytes("VmRSS")
    # This resets the process's peak, which loading the model has raised.
    Path("/proc/self/clear_refs").write_text("5")
    wall, cpu = time.perf_counter(), time.process_time()
    lm.torch.quantize(model, bits=options.bits, calibration=batches, progress=True)
    print(f"{time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU")
    peak = megabytes("VmHWM")
    print(f"The model: {size:.0f} MB in float32, and {example.nbytes(model) / 1e6:.1f} MB packed")
    print(f"The process: {before:.0f} MB before, with its libraries, and {peak:.0f} MB at the peak")
    print(f"The model and all that was added: {(size + peak - before) / size:.2f} times its float32 size")


if __name__ == "__main__":
    main()
