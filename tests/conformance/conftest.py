import zlib

import numpy as np
import pytest

from .targets import CPUS, SELECTED, open_target

pytest.register_assert_rewrite(f"{__package__}.checks")

WEBGPUS = [name for name in SELECTED if name.startswith("webgpu")]

collect_ignore = [] if "cuda" in SELECTED else ["test_cuda_variants.py"]


@pytest.fixture(params=SELECTED)
def device(request):
    return open_target(request.param)


@pytest.fixture(params=[name for name in SELECTED if name not in CPUS])
def gpu(request):
    return open_target(request.param)


@pytest.fixture(params=WEBGPUS)
def webgpu(request):
    return open_target(request.param)


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.originalname.encode()))


def pytest_generate_tests(metafunc):
    # Tests of single shader variants use the weakest WebGPU target alone: the shaders are the same on the other.
    if "shader_gpu" in metafunc.fixturenames:
        metafunc.parametrize("shader_gpu", WEBGPUS[-1:], indirect=True)


@pytest.fixture(params=[*(name for name in SELECTED if name not in WEBGPUS), *WEBGPUS[-1:]])
def shader_device(request):
    """Every device, but of the WebGPU targets only that of `shader_gpu`."""
    return open_target(request.param)


@pytest.fixture
def shader_gpu(request):
    return open_target(request.param)
