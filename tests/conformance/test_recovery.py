"""After a lost device a new one opens, and layers and executors work again from their own copy of the weights."""

import contextlib

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact


def lose(device):
    old = device.backend
    old.driver.destroy()
    with contextlib.suppress(lm.DeviceLostError):
        old.synchronize()
    assert old.lost


@pytest.fixture
def parts(rng):
    """Each row of the weight reaches 7, so its 4-bit codes are exact."""
    x, weight, bias = (rng.integers(-7, 8, shape).astype(np.float32) for shape in ((2, 64), (8, 64), (8,)))
    weight[:, 0] = 7
    return x, weight, bias


def test_layers_made_from_arrays_upload_their_own_copy_once(webgpu, parts):
    x, weight, bias = parts
    given = [lm.asarray(part, device=webgpu) for part in (weight, -bias)]
    plain, packed = lm.Linear.from_weights(*given), lm.QuantizedLinear.from_weights(given[0], bias)
    plain.bias = bias
    given[0][...] = 0
    lose(webgpu)

    # Saving needs no device at all.
    assert_exact(plain.state_dict()["weight"], weight)
    assert_exact(packed.dequantize(), weight)
    for layer, held in ((plain, weight.nbytes + bias.nbytes), (packed, packed.nbytes)):
        with lm.profile() as p:
            assert_exact(layer(x), x @ weight.T + bias)
            assert_exact(layer(lm.asarray(x, device=webgpu)), x @ weight.T + bias)
        assert p.bytes_uploaded == held + 2 * x.nbytes
        assert {call.device for call in p.calls} == {webgpu}


def test_a_rotated_layer_gives_the_same_bits_again(webgpu, rng):
    # This width has a base matrix, which lay on the lost device too.
    layer = lm.QuantizedLinear.from_weights(rng.standard_normal((8, 192)), rotate=True, device=webgpu)
    x = rng.standard_normal((2, 192)).astype(np.float32)
    before = layer(x)
    lose(webgpu)
    assert_exact(layer(x), before)


def test_executors_restore_host_weights_and_refuse_those_that_only_the_device_held(webgpu, parts):
    x, weight, bias = parts
    resident = lm.asarray(weight, device=webgpu)
    executor, primed, updated, from_array = lm.Executor(webgpu), *(lm.DynamicExecutor(webgpu) for _ in range(3))
    executor.linear(x, weight, bias)
    primed.prime(weight.T)
    updated.prime(weight.T)
    updated.update_rows([0], lm.asarray(bias[None], device=webgpu))
    from_array.prime(resident.T)
    lose(webgpu)

    assert executor.last_call.device_ns is None
    assert_exact(executor.linear(x, weight, bias), x @ weight.T + bias)
    assert executor.stats == (1, 1, 1)
    primed.update_rows([1], [bias])
    assert_exact(primed.linear(x), x @ np.vstack([weight.T[0], bias, weight.T[2:]]))
    for use in (lambda: executor.linear(x, resident), lambda: updated.linear(x), lambda: from_array.linear(x)):
        with pytest.raises(lm.DeviceLostError):
            use()
    from_array.prime(weight.T)
    assert_exact(from_array.linear(x), x @ weight.T)
