"""The one step that pyproject.toml cannot state: compiling the CPU kernels into the package.

LINMAT_BUILD_TARGET names a Zig target other than this machine. tools/wheels.py and the site use it.
"""

import os
import platform
import sys
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

sys.path.insert(0, str(Path(__file__).resolve().parent))
from native import cpu
from native.cpu.build import CompileError
from native.cpu.build import build as compile_kernels

ASKED_TARGET = os.environ.get("LINMAT_BUILD_TARGET")
FIRST_DARWIN_WITH_ZIG = 22  # macOS 13


def compiler_requirements() -> list[str]:
    """Zig, where PyPI has a build of it. An environment marker could not tell the version of macOS."""
    if sys.platform == "darwin":
        # A Python that was built for macOS 10 is told "10.16" by every later one. The kernel's release stays true.
        has_build = int(platform.release().partition(".")[0]) >= FIRST_DARWIN_WITH_ZIG
    else:
        has_build = sys.platform in ("linux", "win32")
    has_kernels = cpu.variants_of(ASKED_TARGET or cpu.host_target())
    return ["ziglang>=0.17,<0.18"] if has_build and has_kernels else []


class BuildKernels(Command):
    user_options = ()
    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib = ""

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build_py").build_lib

    def run(self) -> None:
        folder = cpu.LIBRARIES if self.editable_mode else Path(self.build_lib, "linmat", "native", "cpu", "lib")
        try:
            compile_kernels(folder, ASKED_TARGET or cpu.host_target())
        except CompileError as error:
            if ASKED_TARGET:
                raise
            self.warn(f"the CPU kernels were not built, so NumPy will do their work: {error}")


class Build(build):
    sub_commands = (*build.sub_commands, ("build_kernels", None))


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The library is loaded through ctypes, so it suits every Python on its platform.
        return "py3", "none", super().get_tag()[2]


setup(
    setup_requires=compiler_requirements(),
    distclass=PlatformDistribution,
    cmdclass={"build": Build, "build_kernels": BuildKernels, "bdist_wheel": PlatformWheel},
)
