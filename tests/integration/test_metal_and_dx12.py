"""The shaders in the languages of Metal and DX12, as far as a machine with neither can check them."""

import contextlib
import itertools
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from linmat.backends.webgpu import tuning
from linmat.backends.webgpu.driver import F16, INTEGER_DOT, SUBGROUPS
from linmat.backends.webgpu.variants import Matrices, Radix

from ..conformance.targets import open_target, retargeted
from ..conformance.test_large_work import EVERY_CASE, in_place, linear, shader_of

NAGA = "naga-wasm@30.1.0"
FEATURES = (frozenset(), frozenset({F16, INTEGER_DOT, SUBGROUPS}))
METAL_WORKGROUP_BYTES = 32 << 10
ONLY_IN_CHROMIUM = {"gemm_matrices.wgsl", "attention_matrices.wgsl"}


def all_work():
    """Each shader's case under each family's table, and then every variant forced. Subgroup matrices are Chromium's."""
    for (case, (work, forcing)), table in itertools.product(EVERY_CASE.items(), tuning.FAMILIES.values()):
        if shader_of(case) not in ONLY_IN_CHROMIUM:
            yield work, {"table": table} | forcing
    for variant in tuning.all_variants():
        if isinstance(variant, Radix):
            yield partial(in_place, 3, 8192), {"forced": variant}
        elif not isinstance(variant, Matrices):
            for rows, dtype in itertools.product((3, 136), ("float32", "float16", "bfloat16")):
                yield partial(linear, rows, 64, 136, dtype), {"forced": variant}


def planned_kernels(device):
    """By their text. None is compiled or run."""
    kernels, backend = {}, device.backend

    def collect(planned, target):
        kernels.update({kernel.source(): kernel for kernel in planned})
        return []

    for (work, forcing), features in itertools.product(all_work(), FEATURES):
        with (
            mock.patch.object(backend, "_launches", collect),
            mock.patch.object(backend, "target", backend.target._replace(features=features)),
            retargeted(device, **forcing, workgroup_bytes=METAL_WORKGROUP_BYTES),
            # The work checks its result, which nothing has computed.
            contextlib.suppress(AssertionError),
            np.errstate(all="ignore"),
        ):
            work(device, np.random.default_rng(0))
    return kernels


@pytest.fixture(scope="module")
def translated(tmp_path_factory):
    """A folder with each variant as WGSL, MSL and HLSL."""
    kernels = planned_kernels(open_target("webgpu"))
    assert {kernel.shader for kernel in kernels.values()} == set(map(shader_of, EVERY_CASE)) - ONLY_IN_CHROMIUM
    folder = tmp_path_factory.mktemp("shaders")
    for number, (source, kernel) in enumerate(kernels.items()):
        (folder / f"{number}-{kernel.name}.wgsl").write_text(source, "utf-8")
    install = [shutil.which("npm") or "npm", "install", "--silent", "--ignore-scripts", f"--prefix={folder}", NAGA]
    subprocess.run(install, check=True)
    script = shutil.copy(Path(__file__).with_name("naga.mjs"), folder)
    refused = subprocess.run(["node", script], cwd=folder, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
    assert refused == ""
    return folder


def test_every_variant_translates(translated):
    for wgsl in translated.glob("*.wgsl"):
        metal = wgsl.with_suffix(".msl").read_text("utf-8")
        assert "kernel void main_(" in metal
        # A kernel has 31 slots for buffers.
        assert metal.count("[[user(fake0)]]") <= 31
        assert "[numthreads(" in wgsl.with_suffix(".hlsl").read_text("utf-8")


def test_the_hlsl_passes_a_compilers_checks(translated):
    """Slang reads HLSL, and runs where Microsoft's compilers do not. This goes as far as its names and types."""
    slang = pytest.importorskip("slangpy")
    vector_conditions = "30056"
    compiler = slang.Device(slang.DeviceType.cpu, compiler_options={"disable_warnings": [vector_conditions]})

    def check(name, text):
        # Slang cannot cast 0 to an array of arrays. And as an entry point, `main` would have to run on a CPU.
        compiler.load_module_from_source(
            name, re.sub(r".* = \(\w+(\[\d+\]){2,}\)0;$|\[numthreads.*", "", text, flags=re.M)
        )

    for path in translated.glob("*.hlsl"):
        check(path.stem, text := path.read_text("utf-8"))
    with pytest.raises(slang.SlangCompileError, match="undefined identifier"):
        check("broken", text.replace("return;", "missing();"))
