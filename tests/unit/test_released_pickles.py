"""Pickles that the first release wrote open whole, although the modules that they name have moved."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import linmat as lm

from .children import output_of

PICKLES = Path(__file__).with_name("fixtures") / "pickles-fa9885f"


@pytest.fixture
def stored():
    return pickle.loads((PICKLES / "plain.pickle").read_bytes())


def test_layers_give_the_results_that_they_gave(stored):
    for layer, expected in stored["layers"].values():
        assert isinstance(layer, lm.Linear | lm.QuantizedLinear)
        np.testing.assert_allclose(layer(stored["x"]), expected, rtol=1e-5, atol=1e-5)


def test_arrays_keep_their_values_dtype_and_device(stored):
    for dtype, (array, values) in stored["arrays"].items():
        assert (type(array), array.dtype, array.device.name) == (lm.Array, dtype, "cpu")
        np.testing.assert_array_equal(array.numpy(), values)


def test_devices_dtypes_errors_and_reports(stored):
    device, dtype, error, stats, tuned = stored["others"]
    assert device is tuned.device is lm.zeros(1, device="cpu").device
    assert (dtype, type(error), error.args, stats.compiles) == ("bfloat16", lm.ShapeError, ("why",), 1)


def test_a_pytorch_model():
    from ..integration.pytorch import torch

    stored = torch.load(PICKLES / "torch.pickle", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])


def test_they_open_where_linmat_was_not_imported_first():
    code = f"import pickle; print(len(pickle.load(open({str(PICKLES / 'plain.pickle')!r}, 'rb'))['arrays']))"
    assert output_of(code) == ["5"]


@pytest.mark.parametrize(("module", "name"), [("array", "Array"), ("device", "Device"), ("errors", "ShapeError")])
def test_released_modules_still_import(module, name):
    assert getattr(importlib.import_module(f"linmat.{module}"), name) is getattr(lm, name)
