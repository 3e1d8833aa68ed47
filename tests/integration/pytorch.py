"""PyTorch for the tests that need it. Its absence is a skip, unless LINMAT_REQUIRE_TORCH is set, as it is in CI."""

import importlib
import os

import pytest


def needed(module):
    if os.environ.get("LINMAT_REQUIRE_TORCH"):
        return importlib.import_module(module)
    return pytest.importorskip(module, reason=f"{module} is not installed; docs/torch.md says how to add it")


torch = needed("torch")

_no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
on_each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=_no_cuda)])


def random(*shape, place, dtype=torch.float64, grad=False):
    generator = torch.Generator().manual_seed(hash(shape) % 2**31)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(place, dtype).requires_grad_(grad)
