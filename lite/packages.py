"""Pack this checkout's own code for the kernel."""

import shutil
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from native import cpu

from . import NOTEBOOKS, ROOT, archives
from .commands import run

# The notebooks' own packages, and what loads with each. Notebooks kept in visitors' browsers import both.
HELPERS = {"linmat_tour": ["linmat"], "linmat_notebooks": ["linmat", "linmat_tour", "pytest", "hypothesis"]}
# What each carries besides its own folder.
_CARRIED = {"linmat_tour": ROOT / "examples" / "minilm.py", "linmat_notebooks": ROOT / "tests" / "conformance"}


def library_sources() -> dict[Path, Path]:
    """The files of linmat's wheel: where each goes in a clean tree, and where it is now."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = settings["tool"]["setuptools"]["package-dir"].values()
    files = [ROOT / name for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE")]
    files += [file for folder in folders for file in _files(ROOT / folder) if file.parent != cpu.LIBRARIES]
    return {file.relative_to(ROOT): file for file in files}


def helper_sources(name: str) -> dict[Path, Path]:
    """The files of one of the notebooks' packages, in the same form."""
    return {
        Path(name, file.relative_to(base)): file
        for source, base in ((NOTEBOOKS / name, NOTEBOOKS / name), (_CARRIED[name], _CARRIED[name].parent))
        for file in _files(source)
    }


def library_wheel(scratch: Path, target: str, platform: str) -> Path:
    """With the kernels of a Zig `target`, and tagged for `platform`."""
    # setuptools packs whatever an earlier build left in build/, so it gets a clean copy to work in.
    tree = _copy(library_sources(), scratch / "library")
    tag = f"--config-setting=--build-option=--plat-name={platform}"
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", tag, cwd=tree, LINMAT_BUILD_TARGET=target)
    (wheel,) = (tree / "dist").iterdir()
    return wheel


def helper_archive(name: str, scratch: Path) -> Path:
    files = {target.as_posix(): source.read_bytes() for target, source in helper_sources(name).items()}
    return archives.write(scratch / f"{name}.zip", files)


def _files(source: Path) -> Iterator[Path]:
    for path in [source, *sorted(source.rglob("*"))]:
        parts = path.relative_to(source).parts
        if path.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in parts):
            yield path


def _copy(files: dict[Path, Path], tree: Path) -> Path:
    for target, source in files.items():
        (tree / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, tree / target)
    return tree
