"""The functions that make and arrange arrays answer a tensor with a tensor."""

import numpy as np
import pytest

import linmat as lm

from .pytorch import torch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
@pytest.mark.parametrize(
    "program",
    [
        lambda on, x: on.concat([x, x], axis=1),
        lambda on, x: on.stack([x, x]),
        lambda on, x: on.broadcast_to(x, (2, 4, 3)),
        lambda on, x: on.expand_dims(x, -1),
        lambda on, x: on.squeeze(x),
        lambda on, x: on.permute_dims(x, (2, 0, 1)),
        lambda on, x: on.flip(x, -1),
        lambda on, x: on.reshape(x, (3, 2), copy=False),
        lambda on, x: on.full_like(x, 1),
        lambda on, x: on.zeros_like(x),
    ],
)
def test_a_tensor_gives_a_tensor(program, dtype):
    x = torch.arange(6).reshape(2, 1, 3).to(getattr(torch, dtype))
    result = program(lm, x)
    assert (type(result), result.dtype) == (torch.Tensor, x.dtype)
    np.testing.assert_array_equal(result.float().numpy(), program(np, x.float().numpy()), strict=True)


def test_a_tensor_that_requires_gradients_is_refused():
    with pytest.raises(lm.ArgumentError, match="gradients"):
        lm.flip(torch.ones(2, requires_grad=True))
