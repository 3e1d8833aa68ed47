"""A layer's `norm` and `gate`, by every way that a device has of joining them to the product."""

import itertools

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu import lower_layer

from .checks import ACTIVATIONS, assert_within, guarded, integers, normal, placed, product
from .formats import COVERING, Format, random_layer, turned
from .targets import retargeted

TABLE = Format(4, "levels", 64)
LENGTHS = (7, 101, 2090, 33, 1, 257, 1059, 48, 300, 95)


def prepared(x, norm=None, gate=None, eps=1e-6, gate_activation="silu"):
    if gate is not None:
        x = x * ACTIVATIONS[gate_activation](gate)
    return x if norm is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * norm


def check(device, rng, format, shape, block, given, *, dtype="float32", lead=4, size=1.0, **options):
    """Returns the kernels that ran. `given` names the operands, and `block=None` leaves out the gains too."""
    m, k, n = shape
    x, bias, residual = normal(rng, m, k, dtype=dtype) * size, integers(rng, n), integers(rng, m, n)
    operands = {"norm": normal(rng, k), "gate": normal(rng, m, k, dtype=dtype)}
    operands = {name: operands[name] for name in given}
    turning, matrix = ({}, None) if block is None else turned(rng, k, block)
    layer, w = random_layer(rng, format, n, k, device, bias=bias, **turning)
    arrays = {
        name: placed(v, dtype if name == "gate" else "float32", device, lead=lead) for name, v in operands.items()
    }
    with guarded((m, n), "float32", device, gap=lead % 4) as out:
        with lm.profile() as profile:
            x_array = placed(x, dtype, device, lead=lead)
            layer(x_array, **arrays, **options, residual=residual, out=out, out_dtype="float32")
        values = prepared(x, **operands, **options)
        sizes = np.abs(values)
        if matrix is not None:
            values, sizes = product(values, matrix.T), product(sizes, np.abs(matrix.T))
        assert_within(out, product(values, w.T) + bias + residual, product(sizes, np.abs(w.T)) + 6, 32)
    return profile.calls[-1].kernel


@pytest.mark.parametrize("given", [["norm"], ["gate"], ["gate", "norm"]], ids="+".join)
@pytest.mark.parametrize("rows", [1, 3])
def test_they_join_the_layers_kernels(shader_device, rng, given, rows):
    device = shader_device
    kernels = check(device, rng, TABLE, (rows, 576, 61), 64, given)
    if device.kind == "cuda" and device.backend.target.capability >= 80:
        assert kernels == "layer_row" if rows == 1 else kernels.split("+")[:-1] == ["quantized_input"]
    elif device.kind not in ("cpu", "cuda"):
        # Beside a bias, a residual and gains, both at once are a binding too many for one dispatch.
        assert kernels == "layer_input+" * (rows * len(given) > 1) + ("layer_row" if rows == 1 else "gemm_quantized")


def sampled(device, cases):
    """A software adapter takes a second to compile each variant."""
    return list(cases)[:: 3 if device.is_software else 1]


def test_one_row_in_every_format(shader_device, rng):
    for format, k in sampled(shader_device, zip(COVERING, itertools.cycle(LENGTHS))):
        check(shader_device, rng, format, (1, k, 35), None if k % 2 else 0, ["norm"], lead=1)


def test_any_rotation_and_length(shader_device, rng):
    cases = [
        (1, 36, 4, []),
        (1, 1152, 128, []),
        (1, 40, 8, ["gate"]),
        (2, 96, 32, ["gate", "norm"]),
        (1, 512, 512, ["norm"]),
        (1, 72, 12, ["gate", "norm"]),
        (5, 6, 2, ["norm"]),
        (70, 1088, 64, ["norm"]),
        (1, 3072, 256, ["gate", "norm"]),
        (1, 4096, 64, ["norm"]),
        (1, 12_001, None, ["gate", "norm"]),
        (2, 40_000, None, ["norm"]),
        (3, 70_016, None, ["gate"]),
    ]
    for rows, k, block, given in sampled(shader_device, cases):
        check(shader_device, rng, TABLE, (rows, k, 9), block, given)


@pytest.mark.parametrize(
    ("format", "k", "n", "block", "given"),
    [
        (TABLE, 576, 1300, 64, ["norm"]),
        (TABLE, 8256, 16, 64, ["gate"]),
        (Format(5, "zeros", 16), 45, 19_030, None, ["norm"]),
    ],
    ids=str,
)
def test_weights_stream_past_one_row(shader_gpu, rng, monkeypatch, format, k, n, block, given):
    monkeypatch.setattr(lower_layer, "_MOST_FUSED", 800_000)
    with retargeted(shader_gpu, table=shader_gpu.backend.target.tuning._replace(busy=8)):
        assert check(shader_gpu, rng, format, (1, k, n), block, given).endswith("layer_row")


@pytest.mark.parametrize(("rows", "dtype", "name"), [(1, "float16", "gelu_tanh"), (3, "bfloat16", "relu")])
def test_half_types_and_other_activations(shader_device, rng, rows, dtype, name):
    check(shader_device, rng, TABLE, (rows, 128, 20), None, ["gate", "norm"], dtype=dtype, gate_activation=name)


@pytest.mark.parametrize("rows", [1, 3])
def test_squares_neither_overflow_nor_vanish(shader_device, rng, rows):
    for size, eps in [(2.0**100, 1e-6), (2.0**-100, 0.0), (2.0**-100, 1e-6), (2.0**-45, 2.0**-90), (0.01, 0.5)]:
        check(shader_device, rng, TABLE, (rows, 576, 61), 64, ["norm"], size=size, eps=eps)


def test_rounded_activations(shader_device, rng):
    x, norm, gate = normal(rng, 3, 128), normal(rng, 128), normal(rng, 3, 128)
    layer, _ = random_layer(rng, TABLE, 20, 128, shader_device, activation_bits=8, **turned(rng, 128, 64)[0])
    expected = layer(prepared(x, norm, gate).astype(np.float32))
    result = layer(x.astype(np.float32), norm=norm, gate=gate.astype(np.float32))
    assert np.abs(result - expected).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize("packed", [False, True])
def test_any_layer_and_layout(shader_device, rng, packed):
    w, norm, both = integers(rng, 16, 16), normal(rng, 16), normal(rng, 3, 2, 32)
    layer = lm.Linear.from_weights(w, device=shader_device)
    if packed:
        layer = lm.QuantizedLinear.from_codes(w.astype(int), np.ones((16, 1)), bits=4, device=shader_device)
    array = lm.asarray(both, "float32", shader_device)
    for pick in (lambda a: a, lambda a: a.transpose(1, 0, 2), lambda a: a[0, 1], lambda a: a[:0]):
        values = prepared(pick(both)[..., 16:], norm, pick(both)[..., :16])
        result = layer(pick(array)[..., 16:], gate=pick(array)[..., :16], norm=norm)
        assert_within(result, product(values, w.T), product(np.abs(values), np.abs(w.T)), 32)
    x, values = array[0, :1, :16], prepared(both[0, :1, :16], norm)
    layer(x, norm=norm, out=x)
    assert_within(x, product(values, w.T), product(np.abs(values), np.abs(w.T)), 32)


@pytest.mark.parametrize("make", [lm.Linear.from_weights, lm.QuantizedLinear.from_weights])
def test_bad_arguments_are_named(make):
    layer, x = make(np.ones((4, 64)), device="cpu"), np.ones((2, 64))
    for error, words, options in [
        (lm.ShapeError, r"norm has shape \(4,\).*\(64,\)", {"norm": np.ones(4)}),
        (lm.ShapeError, r"gate has shape \(8,\).*\(2, 64\)", {"gate": np.ones(8)}),
        (lm.ArgumentError, "eps is -1", {"norm": np.ones(64), "eps": -1}),
        (lm.ArgumentError, "gate_activation.*silu", {"gate": x, "gate_activation": "swish"}),
    ]:
        with pytest.raises(error, match=words):
            layer(x, **options)
