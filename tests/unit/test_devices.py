"""Which device is found, chosen and used."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import linmat as lm
from linmat.backends import webgpu
from linmat.backends.webgpu import native
from linmat.engine import device as registry

from ..conformance.targets import open_target


def adapter(name, api, kind, device_id=1):
    info = {"device": name, "backend_type": api, "adapter_type": kind, "vendor_id": 7, "device_id": device_id}
    return SimpleNamespace(info=info)


@pytest.fixture
def machine(monkeypatch):
    """Pretends that wgpu's adapters are the given ones, and that there is no CUDA."""

    def install(*adapters):
        found = native.rank(adapters)
        monkeypatch.setattr(native, "_search", lambda: found)
        monkeypatch.setattr(registry.backends, "KINDS", tuple(k for k in registry.backends.KINDS if k != "cuda"))
        for name, empty in (("_by_adapter", {}), ("_by_name", {}), ("_best", None)):
            monkeypatch.setattr(registry, name, empty)
        monkeypatch.delenv("LINMAT_DEVICE", raising=False)

    return install


def test_a_mac_defaults_to_metal(machine):
    machine(adapter("Intel UHD", "Metal", "IntegratedGPU"), adapter("Radeon Pro", "Metal", "DiscreteGPU", 2))
    assert [(d.name, d.kind) for d in lm.devices()] == [("metal", "metal"), ("metal:1", "metal"), ("cpu", "cpu")]
    assert lm.default_device().description == "Radeon Pro (Metal)"
    assert registry.resolve("webgpu") is registry.resolve("metal")


def test_each_gpu_is_listed_once_and_software_comes_last(machine):
    machine(
        adapter("WARP", "D3D12", "CPU", 9),
        *(adapter("RTX", api, "DiscreteGPU") for api in ("D3D12", "OpenGL", "Vulkan", "Vulkan", "D3D12")),
    )
    assert [(d.name, d.is_software) for d in lm.devices()] == [
        ("webgpu", False),
        ("webgpu:1", False),
        ("cpu", False),
        ("webgpu:2", True),
    ]
    for missing in ("metal", "webgpu:3"):
        with pytest.raises(lm.DeviceError, match=f"'{missing}' is not available"):
            lm.zeros(1, device=missing)


@pytest.fixture
def gpu_by_default(monkeypatch):
    open_target("webgpu")
    gpu = lm.Device(dataclasses.replace(webgpu.adapters()[0], is_software=False), "gpu")
    monkeypatch.setattr(registry, "_best", gpu)
    monkeypatch.delenv("LINMAT_DEVICE", raising=False)
    yield gpu
    lm.set_default_device(None)


def where(function, *args):
    with lm.profile() as p:
        result = function(*args)
    return p.calls[0].device.name, result.dtype.name


def test_only_unchosen_float64_falls_back_to_the_cpu(gpu_by_default):
    assert where(lm.fwht, np.ones(4, np.float32)) == ("gpu", "float32")
    assert where(lm.fwht, np.ones(4)) == where(lm.fwht, [1, 2]) == ("cpu", "float64")
    assert lm.Linear.from_weights(np.ones((2, 2))).device.name == "cpu"
    lm.set_default_device(gpu_by_default)
    assert where(lm.fwht, [1, 2]) == ("gpu", "float32")
    for attempt in (lm.fwht, lm.Linear.from_weights):
        with pytest.raises(lm.DTypeError, match="float64"):
            attempt(np.ones((2, 2)))


def test_only_unchosen_host_calls_leave_a_gpu_that_cannot_block(gpu_by_default, monkeypatch):
    monkeypatch.setattr(gpu_by_default.backend.driver, "can_block", lambda: False)
    x, layer = np.ones(4, np.float32), lm.Linear(4, 2)
    assert where(lm.fwht, x) == where(layer, x) == ("cpu", "float32")
    assert where(layer, lm.asarray(x)) == ("gpu", "float32")
    with pytest.raises(lm.DeviceError, match="numpy_async"):
        lm.fwht(x, device=gpu_by_default)


def run(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in ("XDG_RUNTIME_DIR", "LINMAT_DEVICE")}
    return subprocess.run(
        [sys.executable, *arguments], env={**inherited, **environment}, capture_output=True, text=True
    )


def test_info_lists_devices_quietly():
    gpu = open_target("webgpu")
    done = run("-m", "linmat", "info")
    assert (done.returncode, done.stderr) == (0, "")
    assert gpu.description in done.stdout


def test_info_says_why_a_backend_is_missing():
    done = run("-c", "import sys; sys.modules['wgpu'] = None; from linmat import cli; cli.main(['info'])")
    assert "wgpu could not be loaded" in done.stdout
    assert "  cpu " in done.stdout


def test_the_environment_sets_the_default():
    assert "Default: cpu" in run("-m", "linmat", "info", LINMAT_DEVICE="cpu").stdout
    done = run("-m", "linmat", "info", LINMAT_DEVICE="gpu")
    assert done.returncode == 1
    assert "LINMAT_DEVICE: unknown device 'gpu'" in done.stdout


def test_import_opens_no_device_and_loads_nothing_optional():
    done = run("-c", "import sys, linmat; print(len(linmat.engine.device._by_adapter), *sys.modules)")
    adapters, *loaded = done.stdout.split()
    assert adapters == "0"
    heavy = {"torch", "dask", "distributed", "tqdm", "wgpu", "cuda", "IPython", "ml_dtypes", "coremltools", "asyncio"}
    later = {"bench", "display", "layers", "backends.webgpu", "backends.cuda", "backends.cpu.library"}
    assert not set(loaded) & {*heavy, *(f"linmat.{name}" for name in later)}


def test_everything_but_linmat_torch_works_without_pytorch_and_dask():
    block = "import sys; sys.modules.update(torch=None, dask=None); import inspect, linmat as lm; "
    done = run("-c", block + "inspect.getmembers(lm); print(lm.Linear(2, 3, device='cpu')([1, 2]).shape); lm.torch")
    assert done.stdout.strip() == "(3,)"
    assert "linmat.torch needs PyTorch" in done.stderr.splitlines()[-1]


def test_cpu_work_loads_no_gpu_library():
    work = "import sys, linmat; linmat.fwht([1, 2], device='cpu')"
    loaded = run("-c", work + "; print({'wgpu', 'torch', 'cuda.bindings'} & set(sys.modules))")
    assert loaded.stdout.strip() == "set()"
