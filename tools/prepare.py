"""Get a checkout ready: `python3 -m tools.prepare venv npm chromium`."""

from __future__ import annotations

import argparse
import sys

from . import environment, firefox
from .system import PARTS, SetupError, require

# What goes into .venv, in the order that it must.
STEPS = {
    "venv": environment.update,
    "torch": environment.add_torch,
    "firefox": firefox.add_firefox,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m tools.prepare", description="Install what is missing.")
    parser.add_argument("parts", nargs="+", choices=[*STEPS, *PARTS])
    names = parser.parse_args().parts
    try:
        require([PARTS[name] for name in names if name in PARTS])
        for name, step in STEPS.items():
            if name in names:
                step()
    except SetupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
