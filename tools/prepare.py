"""Get a checkout ready: `python3 -m tools.prepare venv npm chromium`."""

from __future__ import annotations

import argparse
import sys

from . import environment
from .system import PARTS, SetupError, require


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m tools.prepare", description="Install what is missing.")
    parser.add_argument("parts", nargs="+", choices=["venv", "torch", *PARTS])
    names = parser.parse_args().parts
    try:
        require([PARTS[name] for name in names if name in PARTS])
        if "venv" in names:
            environment.update()
        if "torch" in names:
            environment.add_torch()
    except SetupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
