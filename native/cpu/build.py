"""Compile the CPU kernels: `python -m linmat.native.cpu.build`. It takes Zig's C compiler, or else the system's."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from . import LIBRARIES, SOURCES, WASM, host_target, library_name, variants_of

# Only a multiply and an add in one expression are fused, so the source decides how a result is rounded.
_FLAGS = ("-std=gnu11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-ffp-contract=on", "-fno-strict-aliasing")
# An older compiler would take a builtin that it lacks for a function, and the library would not load.
_WARNINGS = ("-Wall", "-Wno-unused-function", "-Werror=implicit-function-declaration")
_SANITIZE = ("-g", "-Xclang", "-fsanitize=address", "-fsanitize=undefined", "-fsanitize-trap=undefined")
_ZIG = (sys.executable, "-m", "ziglang")


class CompileError(Exception):
    """The library could not be built."""


def build(folder: Path, target: str, flags: Sequence[str] = ()) -> Path:
    """Compiles the library for a Zig target into `folder`, where it replaces older builds."""
    if not variants_of(target):
        raise CompileError(f"there are no kernels for {target}")
    compiler = _compiler(target)
    common = [*compiler, *_FLAGS, *_WARNINGS, *(["-nostdlib"] if target == WASM else []), *flags]
    units = {name: [f"{name}.c"] for name in ("host", "pool")}
    for variant in variants_of(target):
        for dtype, size in (("float32", 4), ("float64", 8)):
            suffix = f"{variant.name}_{dtype}"
            defines = [f"-DSUFFIX={suffix}", f"-DREAL_BYTES={size}", f"-DVECTOR_BYTES={variant.vector_bytes}"]
            units[suffix] = ["kernels.c", *variant.flags, *defines]

    library = folder / library_name(target)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [str(Path(scratch, f"{name}.o")) for name in units]
        list(pool.map(lambda unit, out: _run(*common, "-c", *unit, "-o", out), units.values(), objects))
        linked = str(Path(scratch, library.name))
        if target == WASM:
            dynamic = ["--experimental-pic", "--unresolved-symbols=import-dynamic"]
            _run(*_ZIG, "wasm-ld", "-shared", *dynamic, "--strip-all", *objects, "-o", linked)
        else:
            _run(*compiler, "-shared", "-O2", *([] if "-g" in flags else ["-s"]), *objects, "-o", linked)
        folder.mkdir(parents=True, exist_ok=True)
        # A running process may have the old file mapped, so it is removed, never overwritten.
        for old in folder.glob("kernels-*"):
            old.unlink()
        shutil.move(linked, library)
    return library


def _compiler(target: str) -> list[str]:
    if find_spec("ziglang"):
        # Without a baseline, Zig would use whatever the building machine has.
        return [*_ZIG, "cc", "-target", target, "-mcpu=baseline"]
    if target != host_target():
        raise CompileError(f"building for {target} needs Zig: pip install ziglang")
    return shlex.split(os.environ.get("CC") or "clang")


def _run(*command: str) -> None:
    try:
        done = subprocess.run(command, cwd=SOURCES, capture_output=True, text=True, check=False)
    except OSError as error:
        raise CompileError(f"there is no ziglang, and {command[0]} did not start: {error.strerror}") from error
    if done.returncode:
        raise CompileError(done.stderr.strip() or f"{shlex.join(command)} ended with status {done.returncode}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m linmat.native.cpu.build", description="Compile the CPU kernels.")
    parser.add_argument("--target", default=host_target(), help="a Zig target (%(default)s)")
    parser.add_argument("--out", type=Path, default=LIBRARIES, help="the folder for the library")
    parser.add_argument("--sanitize", action="store_true", help="with AddressSanitizer and UBSan")
    options = parser.parse_args()
    try:
        print(build(options.out, options.target, _SANITIZE if options.sanitize else ()))
    except CompileError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
