"""The `linmat` command."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from . import backends
from .core.errors import ArgumentError, DeviceError, LinmatError
from .core.version import VERSION
from .engine.device import default_device, devices, of_kind


def info() -> int:
    """Prints the devices and why a backend is missing. Fails if LINMAT_DEVICE names one that is."""
    print(f"linmat {VERSION}, Python {platform.python_version()}, NumPy {np.__version__}")
    print("\nDevices, best first:")
    for device in devices():
        print(f"  {device.name:9} {device.description}{' (software)' * device.is_software}")
        print(f"  {'':9} {', '.join(device.dtypes)}")
    missing = []
    for kind in backends.KINDS:
        try:
            of_kind(kind)
        except DeviceError as error:
            missing.append(f"  {kind:9} {error}")
    if missing:
        print("\nNot available:", *missing, sep="\n")
    try:
        print(f"\nDefault: {default_device()}")
    except DeviceError as error:
        print(f"\nNo default: {error}")
        return 1
    return 0


def bench(device: str | None, as_json: bool, quiet: bool, sweeps: bool, **drawing: Any) -> int:
    from .bench import run, sweep

    given = {name: value for name, value in drawing.items() if value is not None}
    if given and not sweeps:
        raise ArgumentError("--seed, --count and --no-pytorch are options of a sweep. Add --sweep.")
    results = sweep(device, progress=not quiet, **given) if sweeps else run(device, progress=not quiet)
    print(json.dumps(results.to_dict(), indent=2) if as_json else results)
    return 0


def _model_command(name: str, **arguments: Any) -> int:
    from .models import commands

    getattr(commands, name)(**arguments)
    return 0


def _model_parser(commands: Any, name: str, summary: str, bits: int | None) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary)
    parser.add_argument("source", metavar="model", help="a folder, a .gguf file, a saved model, or a name on the Hub")
    parser.add_argument("--bits", type=int, default=bits, help=f"2 to 6, or 8 (default: {bits or 'as stored'})")
    parser.add_argument("--calibration", metavar="FILE", help="text like the model's later input, to round it better")
    parser.add_argument("--device", help="a name that `linmat info` lists (default: the default device)")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=partial(_model_command, name))
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="linmat")
    parser.add_argument("--version", action="version", version=f"linmat {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="list the devices, and say why a backend is missing").set_defaults(run=info)

    timing = commands.add_parser("bench", help="time a device against NumPy and its own copy bandwidth")
    timing.add_argument("--device", help="a name that `linmat info` lists (default: the default device)")
    timing.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of a table")
    timing.add_argument("--quiet", action="store_true", help="show no progress")
    timing.add_argument(
        "--sweep", dest="sweeps", action="store_true", help="time many drawn shapes, and list the worst"
    )
    timing.add_argument("--seed", type=int, help="what the sweep's shapes are drawn from (default: 0)")
    timing.add_argument("--count", type=int, help="how many shapes the sweep draws (default: 200)")
    timing.add_argument(
        "--no-pytorch", dest="pytorch", action="store_false", default=None, help="leave PyTorch out of the sweep"
    )
    timing.set_defaults(run=bench)

    talking = _model_parser(commands, "chat", "talk to a language model, a line at a time", None)
    talking.add_argument("--system", help="a system message to begin with")
    talking.add_argument("--max-new-tokens", type=int, default=512, help="in one answer (default: %(default)s)")
    talking.add_argument("--temperature", type=float, default=0.0, help="above 0, tokens are drawn at random")
    talking.add_argument("--top-k", type=int, help="draw only from this many of the likeliest tokens")
    talking.add_argument("--top-p", type=float, help="draw only from the likeliest that hold this probability")
    talking.add_argument("--seed", type=int, help="makes the draws repeat")

    packing = _model_parser(commands, "quantize", "pack a language model into one file", 4)
    packing.add_argument("out", help="the file to write")
    packing.add_argument("--report", metavar="FILE", help="other text, on which to compare with the float model")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    try:
        status: int = arguments.pop("run")(**arguments)
    except LinmatError as error:
        print(f"linmat: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return 0
    except OSError as error:
        print(f"linmat: {error}", file=sys.stderr)
        return 1
    return status
