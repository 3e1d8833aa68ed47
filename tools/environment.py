"""Make .venv, and bring it up to date when the requirements or the C sources change."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .system import SetupError, require, venv_module

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "linmat-requirements.sha256"
OLDEST_MINOR = 11
TORCH = "torch==2.13.0"
# It requires PyTorch, so in requirements-dev.txt it would bring PyPI's build along.
ACCELERATE = "accelerate>=1.10,<2"

# For .venv's Python: the one that runs this file may be too old to have tomllib.
_PRINT_BUILD_REQUIREMENTS = """
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["build-system"]["requires"], sep="\\n")
"""


def update() -> None:
    """Install the development tools and an editable linmat, unless that is done already."""
    # An editable install points at the checkout and compiles its C, so a move or a change of either needs it again.
    files = [ROOT / name for name in ("pyproject.toml", "setup.py", "requirements-dev.txt")]
    files += sorted(path for path in (ROOT / "native" / "cpu").iterdir() if path.is_file())
    inputs = [bytes(ROOT), *(path.read_bytes() for path in files)]
    wanted = hashlib.sha256(b"\0".join(inputs)).hexdigest()
    if PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted:
        return
    if not (PYTHON.exists() and (VENV / "bin" / "pip").exists()):
        python, version = _find_python()
        require([venv_module(python, version)])
        run([python, "-m", "venv", "--clear", str(VENV)], "Making .venv")
    # With the build's own requirements installed, the site can rebuild linmat's wheel offline.
    to_build = subprocess.check_output([str(PYTHON), "-c", _PRINT_BUILD_REQUIREMENTS], cwd=ROOT, text=True)
    run(
        [str(PYTHON), "-m", "pip", "install", "-q", "-r", "requirements-dev.txt", *to_build.splitlines(), "-e", "."],
        "Installing linmat and its development tools into .venv",
    )
    STAMP.write_text(wanted)


def add_torch() -> None:
    """Give .venv a CPU build of PyTorch, and accelerate.

    PyPI's build for Linux carries several GB of CUDA, so it must be asked for.
    """
    install = [str(PYTHON), "-m", "pip", "install", "-q"]
    if not _is_installed("torch"):
        print("Looking for a CPU build of PyTorch", flush=True)
        if subprocess.run([*install, f"{TORCH}+cpu"], capture_output=True, check=False).returncode:
            if not os.environ.get("LINMAT_REQUIRE_TORCH"):
                print("pip found none, so the tests of linmat.torch will be skipped. See docs/torch.md to run them.")
                return
            run([*install, TORCH], "Installing PyPI's build of PyTorch")
    if not _is_installed("accelerate"):
        run([*install, ACCELERATE], "Installing accelerate")


def _is_installed(module: str) -> bool:
    find = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return not subprocess.run([str(PYTHON), "-c", find], check=False).returncode


def _find_python() -> tuple[str, str]:
    """A Python that is new enough, and its version. The `python3` of macOS and of older systems is not."""
    minor = sys.version_info.minor
    if minor >= OLDEST_MINOR:
        return sys.executable, f"3.{minor}"
    for newer in range(OLDEST_MINOR + 9, OLDEST_MINOR - 1, -1):
        if path := shutil.which(f"python3.{newer}"):
            return path, f"3.{newer}"
    raise SetupError(
        f"linmat needs Python 3.{OLDEST_MINOR} or later, and this is 3.{minor}. Install one (macOS: brew install "
        "python; Ubuntu 22.04: sudo apt-get install python3.11-venv), or name one: make PYTHON=/path/to/python."
    )


def run(command: list[str], title: str) -> None:
    print(title, flush=True)
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        raise SetupError(f"{title} failed; the reason is above.")
