"""Sharing host memory with NumPy, ml_dtypes and PyTorch."""

import gc
import sys
import types

import ml_dtypes
import numpy as np
import pytest

import linmat as lm


def test_dtypes_equal_their_names_and_numpy_spellings():
    dtype = lm.zeros(1, np.half, "cpu").dtype
    for spelling in ("float16", "f2", np.float16, np.dtype("float16")):
        assert dtype == spelling
        assert spelling == dtype
    for other in ("float32", np.float32, "bfloat16", None, 3, "no such,,"):
        assert dtype != other
    assert np.zeros(1, dtype).dtype == np.float16
    assert {"float16": 1}[dtype] == 1


def test_dlpack_shares_both_ways():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    a = lm.from_dlpack(x[::-1, 1::2])
    a[0] = -1
    assert x[2].tolist() == [8, -1, 10, -1]
    back = np.from_dlpack(a.T)
    assert np.shares_memory(back, x)
    del a, x
    gc.collect()
    assert back.tolist() == [[-1, 5, 1], [-1, 7, 3]]


def test_two_arrays_over_one_memory_overlap():
    x = np.arange(16, dtype=np.float32)
    lm.from_dlpack(x[1:])[...] = lm.from_dlpack(x[:-1]) * 1
    expected = lm.fwht(x[:8].copy(), device="cpu")
    lm.fwht(lm.from_dlpack(x[:8]), out=lm.from_dlpack(x[4:12]))
    np.testing.assert_array_equal(x[4:12], expected)


def test_bfloat16_through_a_capsule():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    a = lm.asarray([1, 2.5], "bfloat16", "cpu")
    shared = lm.from_dlpack(Foreign(a))
    a[0] = 3
    assert (shared.dtype, shared.tolist()) == ("bfloat16", [3, 2.5])


def test_dlpack_refusals():
    frozen = np.broadcast_to(np.float32(1), (2,))
    with pytest.raises(lm.ArgumentError, match="read-only"):
        lm.from_dlpack(frozen)[0] = 2
    with pytest.raises(lm.DTypeError, match="int64"):
        lm.from_dlpack(np.arange(3))
    with pytest.raises(lm.ArgumentError, match="list"):
        lm.from_dlpack([1.0])


def test_numpy_bfloat16_needs_ml_dtypes(monkeypatch):
    y = lm.fwht(np.array([1, 2, 3, 4], ml_dtypes.bfloat16), device="cpu")
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, [5, -1, -2, 0])
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(lm.DTypeError, match="ml_dtypes"):
        lm.fwht(np.ones(4), out_dtype="bfloat16", device="cpu")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_in_gives_pytorch_out(dtype):
    from ..integration.pytorch import torch

    x = torch.tensor([1.0, 2, 3, 4], dtype=getattr(torch, dtype))
    y = lm.fwht(x, device="cpu")
    assert (type(y), y.dtype, y.tolist()) == (torch.Tensor, x.dtype, [5, -1, -2, 0])
    assert isinstance(lm.Linear(4, 2, device="cpu")(x), torch.Tensor)
    dyn = lm.DynamicExecutor("cpu")
    dyn.prime(x[:, None])
    assert dyn.one_hot(torch.tensor([3, 0])).equal(x[[3, 0], None])
    torch.from_dlpack(lm.from_dlpack(x))[0] = 7
    assert x[0] == 7
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    lm.fwht(x, out=x, device="cpu")
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with pytest.raises(lm.ArgumentError, match=r"linmat\.torch"):
        lm.fwht(x.requires_grad_(), device="cpu")


@pytest.mark.parametrize("layer", [lm.Linear, lm.QuantizedLinear])
def test_a_subclass_of_a_layer_may_have_any_metaclass(layer):
    class Registering(type):
        pass

    class Mine(layer, metaclass=Registering):
        pass

    assert type(Mine.from_weights(np.ones((2, 64)), device="cpu")) is Mine


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_library_that_another_thread_is_still_importing(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert lm.asarray(np.ones(2, np.float32), device="cpu").tolist() == [1, 1]
