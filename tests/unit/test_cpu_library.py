"""Building the CPU kernels, and doing without them. tests/e2e/test_wheels.py builds them for other machines."""

import ctypes
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from linmat.native import cpu
from linmat.native.cpu import build

USE = """
import numpy as np, linmat as lm
for n in (4, 16):
    assert lm.fwht(np.ones(n, np.float32), device="cpu")[0] ** 2 == n
    assert (lm.Linear.from_weights(np.ones((n, n)), device="cpu")(np.ones(n)) == n).all()
print(lm.get_num_threads(), lm.zeros(1, device="cpu").device.description)
"""


def python(code, **variables):
    command = [sys.executable, "-W", "always", "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(("content", "reason"), [(None, "they are not built"), (b"damaged", "they did not load")])
def test_numpy_serves_with_one_warning(tmp_path, content, reason):
    if content:
        (tmp_path / cpu.library_name(cpu.host_target())).write_bytes(content)
    done = python(USE, LINMAT_CPU_LIBRARIES=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("RuntimeWarning: linmat's compiled CPU kernels are not in use") == 1
    assert reason in done.stderr
    assert done.stdout.startswith("1 ")
    assert "NumPy" in done.stdout
    assert reason in done.stdout


def test_kernels_can_be_chosen():
    first = cpu.variants_of(cpu.host_target())[0]
    for name, shown in (("numpy", "NumPy"), (first.name, f"{first.title} kernels")):
        done = python(USE, LINMAT_CPU_KERNELS=name)
        assert (done.returncode, done.stderr) == (0, "")
        assert shown in done.stdout
    assert f"LINMAT_CPU_KERNELS is 'mmx', but the choice here is numpy, {first.name}" in (
        python(USE, LINMAT_CPU_KERNELS="mmx").stderr
    )


def test_import_loads_no_kernels():
    done = python("import sys, linmat; print(*sys.modules)")
    assert {name for name in done.stdout.split() if name.startswith("linmat.") and "cpu" in name} == {
        "linmat.backends.cpu",
        "linmat.backends.cpu.threads",
    }


@pytest.fixture
def sources(tmp_path, monkeypatch):
    copy = shutil.copytree(cpu.SOURCES, tmp_path / "sources", ignore=shutil.ignore_patterns("lib"))
    for module in (cpu, build):
        monkeypatch.setattr(module, "SOURCES", copy)
    return copy


def test_a_changed_source_outdates_the_library(sources):
    assert (cpu.LIBRARIES / cpu.library_name(cpu.host_target())).exists()
    with (sources / "plan.h").open("a") as header:
        header.write("\n")
    assert not (cpu.LIBRARIES / cpu.library_name(cpu.host_target())).exists()


def test_a_failed_build_gives_the_reason_and_no_library(sources, tmp_path):
    (sources / "plan.h").write_text("#error broken on purpose\n")
    with pytest.raises(build.CompileError, match="broken on purpose"):
        build.build(tmp_path / "out", cpu.host_target())
    with pytest.raises(build.CompileError, match="no kernels for riscv64"):
        build.build(tmp_path / "out", "riscv64-linux-gnu")
    assert not (tmp_path / "out").exists()


def test_an_intel_mac_is_asked_whether_it_has_avx512(sources, tmp_path):
    # The kernels are the same on every system, and take a minute.
    (sources / "kernels.c").write_text("")
    assert b"hw.optional.avx512f" in build.build(tmp_path, "x86_64-macos.11.0", ["-Werror"]).read_bytes()


def test_the_systems_compiler_serves_where_there_is_no_zig(sources, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "find_spec", lambda name: None)
    # The one compiler that every machine with these tests has.
    monkeypatch.setenv("CC", shlex.join([sys.executable, "-m", "ziglang", "cc"]))
    (sources / "kernels.c").write_text("")
    assert ctypes.CDLL(str(build.build(tmp_path, cpu.host_target()))).lm_level() in (0, 1, 2)

    (sources / "kernels.c").write_text("static int newer(void) { return __builtin_of_a_later_release(); }")
    with pytest.raises(build.CompileError, match="__builtin_of_a_later_release"):
        build.build(tmp_path, cpu.host_target())
    with pytest.raises(build.CompileError, match="building for wasm32-freestanding needs Zig"):
        build.build(tmp_path, cpu.WASM)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(build.CompileError, match="no ziglang, and no-such-compiler did not start"):
        build.build(tmp_path, cpu.host_target())


@pytest.mark.parametrize(
    ("system", "release", "wanted"),
    [("darwin", "21.6.0", False), ("darwin", "22.1.0", True), ("freebsd14", "14.1", False), ("win32", "11", True)],
)
def test_a_source_install_asks_for_zig_only_where_it_exists(system, release, wanted):
    import setuptools.command.bdist_wheel

    with (
        mock.patch.object(setuptools, "setup") as setup,
        mock.patch.multiple(sys, platform=system, path=[*sys.path]),
        mock.patch("platform.release", return_value=release),
    ):
        runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))
    assert any(name.startswith("ziglang") for name in setup.call_args.kwargs["setup_requires"]) == wanted
