"""Build linmat's wheels for every platform on one machine: `python -m tools.wheels`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from lite import ROOT
from lite.commands import BuildError
from lite.packages import library_wheel
from native.cpu import WASM

# Zig's target and the wheel's platform tag. wgpu, which linmat needs, has no wheels for musl.
PLATFORMS = {
    "linux-x86_64": ("x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64"),
    "linux-arm64": ("aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64"),
    "macos-x86_64": ("x86_64-macos.11.0", "macosx_11_0_x86_64"),
    "macos-arm64": ("aarch64-macos.11.0", "macosx_11_0_arm64"),
    "windows-x86_64": ("x86_64-windows-gnu", "win_amd64"),
    "windows-arm64": ("aarch64-windows-gnu", "win_arm64"),
    # Each release of Pyodide has a tag of its own, for Emscripten's libraries. The kernels use none of those.
    "pyodide": (WASM, "any"),
}


def build(platform: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        wheel = library_wheel(Path(scratch), *PLATFORMS[platform])
        return shutil.copyfile(wheel, folder / wheel.name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheels", description="Build linmat's wheels.")
    parser.add_argument("platforms", nargs="*", default=[*PLATFORMS], help=f"some of {', '.join(PLATFORMS)} (all)")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for them (dist)")
    options = parser.parse_args()
    if unknown := [name for name in options.platforms if name not in PLATFORMS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(PLATFORMS)}")
    try:
        for platform in options.platforms:
            print(build(platform, options.out), flush=True)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
