"""QuantizedLinear against float64, on weights and inputs that are rounded independently here."""

import copy
import pickle

import numpy as np
import pytest

import linmat as lm

from .checks import ACTIVATIONS, assert_exact, assert_within, guarded, integers, normal, placed, product


def nearest(values, bits, group_size):
    groups = values.reshape(*values.shape[:-1], -1, group_size or values.shape[-1])
    scales = (np.abs(groups).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)).astype(np.float32).astype(np.float64)
    return (np.rint(groups / scales) * scales).reshape(values.shape)


def on_the_grid(rng, rows, width, bits, group_size):
    """Values that round to themselves, with scales that are powers of two."""
    largest = 2 ** (bits - 1) - 1
    groups = integers(rng, rows, width // (group_size or width), group_size or width, high=largest)
    groups[..., 0] = largest
    return (groups * 2.0 ** rng.integers(-1, 1, (*groups.shape[:2], 1))).reshape(rows, width).astype(np.float32)


@pytest.mark.parametrize("activation_bits", [None, 8, 4])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("m", "k", "group_size"), [(1, 4224, 128), (11, 1056, 32), (11, 101, None)])
def test_exact_at_the_edges(device, rng, bits, activation_bits, m, k, group_size):
    x = on_the_grid(rng, m, k, activation_bits, group_size) if activation_bits else integers(rng, m, k)
    for n in (15, 17, 35):
        w, b = on_the_grid(rng, n, k, bits, group_size), integers(rng, n)
        options = {"bits": bits, "group_size": group_size, "activation_bits": activation_bits, "device": device}
        layer = lm.QuantizedLinear.from_weights(w, b, **options)
        assert_exact(layer.dequantize(), w)
        with guarded((m, n), "float32", device, gap=1) as out:
            layer(placed(x, "float32", device), out=out)
            assert_exact(out, product(x, w.T) + b)


@pytest.mark.parametrize("has_bias", [False, True])
def test_random_weights_round_to_nearest(device, rng, has_bias):
    x, w, b = normal(rng, 65, 128), normal(rng, 128, 128), normal(rng, 128)
    layer = lm.QuantizedLinear.from_weights(w, b if has_bias else None, device=device)
    assert_exact(layer.dequantize(), rounded := nearest(w, 4, 64))
    assert layer.nbytes == 128 * (64 + 8 + 4 * has_bias)
    with guarded((65, 128), "float32", device) as out:
        layer(x, out=out)
        assert_within(out, product(x, rounded.T) + has_bias * b, product(np.abs(x), np.abs(rounded.T)) + np.abs(b), 16)


def test_ties_go_to_even_and_zeros_stay_zeros(device):
    w = np.zeros((2, 64), np.float32)
    w[0, :5] = [7, 0.5, 1.5, 2.5, -3.5]
    layer = lm.QuantizedLinear.from_weights(w, group_size=32, activation_bits=4, device=device)
    assert layer.dequantize()[0, :5].tolist() == [7, 0, 2, 2, -4]
    assert_exact(layer(w), [[49 + 4 + 4 + 16, 0], [0, 0]])


def test_half_input_sums_in_float32(device):
    layer = lm.QuantizedLinear.from_weights(np.full((4, 3072), 4), device=device)
    x = np.full((1, 3072), 6, np.float16)
    np.testing.assert_allclose(layer(x, out_dtype="float32"), np.full((1, 4), 73728), rtol=1e-5)


def test_any_rank_strides_and_epilogue(device, rng):
    x, w, r = normal(rng, 3, 2, 64, dtype="bfloat16"), on_the_grid(rng, 9, 64, 4, 64), normal(rng, 3, 1)
    layer = lm.QuantizedLinear.from_weights(w, activation="silu", device=device)
    given = lm.asarray(x, "bfloat16", device).transpose(1, 0, 2)
    expected, magnitude = ACTIVATIONS["silu"](x.swapaxes(0, 1) @ w.T) + r, np.abs(x.swapaxes(0, 1)) @ np.abs(w.T) + 4
    with guarded((3, 2, 9), "bfloat16", device, lead=1) as out:
        layer(given, residual=r, out=out.transpose(1, 0, 2))
        assert_within(out.transpose(1, 0, 2), expected, magnitude, 16)
    assert (layer(given[0, :0]).shape, layer(given[0, :0]).dtype) == ((0, 9), "bfloat16")


@pytest.mark.parametrize("rotate", [True, 64])
def test_rotation(device, rng, rotate):
    x, w = normal(rng, 11, 192), normal(rng, 17, 192)
    layer = lm.QuantizedLinear.from_weights(w, bits=8, group_size=32, rotate=rotate, seed=5, device=device)
    block, signs = 192 if rotate is True else rotate, layer.state_dict()["signs"]
    turn = np.kron(np.eye(192 // block), lm.hadamard(block, "float64")) * signs / np.sqrt(block)
    stands_for = nearest(w @ turn.T, 8, 32) @ turn
    np.testing.assert_allclose(layer.dequantize(), stands_for, atol=1e-6)
    assert_within(
        layer(x), product(x, stands_for.T), np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(w, axis=1), 16
    )
    assert 60 < (signs == 1).sum() < 132


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_only_its_row(device, rng, bad):
    x, w = on_the_grid(rng, 11, 64, 8, 32), on_the_grid(rng, 17, 64, 8, 32)
    expected = product(x, w.T)
    x[4, 40], expected[4] = bad, np.nan
    layer = lm.QuantizedLinear.from_weights(w, bits=8, group_size=32, activation_bits=8, device=device)
    assert_exact(layer(x), expected)


@pytest.mark.parametrize(("bits", "width", "rotate"), [(4, 101, False), (8, 96, True)])
def test_state_survives_files_and_copies(device, rng, tmp_path, bits, width, rotate):
    options = {"bits": bits, "group_size": None, "rotate": rotate, "activation_bits": 8, "device": device}
    layer = lm.QuantizedLinear.from_weights(normal(rng, 17, width), normal(rng, 17), **options)
    lm.save_safetensors(tmp_path / "q", layer.state_dict())
    loaded = lm.QuantizedLinear.from_state_dict(lm.load_safetensors(tmp_path / "q", device=device), device=device)
    x = lm.asarray(normal(rng, 11, width), "float32", device)
    for twin in (loaded, copy.copy(layer), pickle.loads(pickle.dumps(layer)), layer.to("cpu").to(device)):
        assert repr(twin) == repr(layer)
        with lm.profile() as p:
            y = twin(x)
        assert p.bytes_uploaded == 0
        assert_exact(y, layer(x).numpy())
    assert_exact(lm.capture(layer, x * 0)(x), layer(x).numpy())


@pytest.mark.parametrize(
    ("says", "weight", "options"),
    [
        (r"nan at \(0, 1\)", [[1, np.nan]], {"group_size": None}),
        ("inf at", [[np.inf]], {"group_size": None}),
        ("too large", [[1e300]], {"group_size": None}),
        ("choice is 32, None", np.ones((1, 96)), {}),
        ("group_size is 48", np.ones((1, 96)), {"group_size": 48}),
        ("bits is 3", np.ones((1, 64)), {"bits": 3}),
        ("activation_bits is 16", np.ones((1, 64)), {"activation_bits": 16}),
        ("rotate=128", np.ones((1, 13696)), {"rotate": True}),
        (r"bias has shape \(2,\)", np.ones((1, 64)), {"bias": [1, 2]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_weights_and_options_are_named(says, weight, options):
    with pytest.raises((lm.ArgumentError, lm.ShapeError), match=says):
        lm.QuantizedLinear.from_weights(weight, device="cpu", **options)


@pytest.mark.parametrize(
    ("says", "key", "value"),
    [
        ("format 3", "format_version", [3]),
        ("signs must", "signs", [0] * 64),
        ("codes", "bits", [8]),
        ("bits", "bits", [5]),
    ],
)
def test_a_damaged_state_is_named(says, key, value):
    state = lm.QuantizedLinear.from_weights(np.ones((2, 64)), rotate=True, device="cpu").state_dict()
    with pytest.raises(lm.FormatError, match=says):
        lm.QuantizedLinear.from_state_dict({**state, key: np.array(value)}, device="cpu")
