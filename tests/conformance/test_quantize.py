"""`lm.quantize` and `lm.Calibration`."""

import tracemalloc

import numpy as np
import pytest

import linmat as lm
from linmat.layers import quantize as module
from linmat.rounding import hessian
from linmat.rounding.calibration import moments


def inputs(rng, rows, width):
    """As in a transformer: correlated channels of different sizes, and a few that are far larger."""
    sizes = np.exp(0.5 * rng.standard_normal(width))
    sizes[::50] *= 20
    mixing = np.eye(width) + rng.standard_normal((width, 4)) @ rng.standard_normal((4, width)) / np.sqrt(width)
    return (rng.standard_normal((rows, width)) @ mixing * sizes).astype(np.float32)


def error(layer, weight, x):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    return np.linalg.norm(x @ (layer.dequantize() - weight).T) / np.linalg.norm(x @ weight.T)


def on_cpu(weight, **options):
    return lm.quantize(weight, device="cpu", **options)


@pytest.mark.parametrize(("width", "options"), [(256, {}), (100, {"bits": 3}), (200, {"bits": 5, "group_size": None})])
def test_calibration_helps_on_new_inputs_and_the_layer_is_its_weight(device, rng, width, options):
    weight, bias = rng.standard_normal((40, width), np.float32), rng.standard_normal(40, np.float32)
    seen, new = np.split(inputs(rng, 800, width), [700])
    layer = lm.quantize(weight, bias, calibration=seen, activation="relu", device=device, **options)
    assert layer.device == device
    assert error(layer, weight, new) < 0.6 * error(on_cpu(weight, **options), weight, new)
    expected = np.maximum(new.astype(np.float64) @ layer.dequantize().T + bias, 0)
    result = layer(lm.asarray(new, device=device)).numpy()
    assert np.linalg.norm(result - expected) < 1e-5 * np.linalg.norm(expected)


def test_the_device_sums_and_factors_as_float64_does(device, rng):
    x = inputs(rng, 700, 200)
    calibration = lm.Calibration(200, device=device)
    calibration.add(lm.asarray(x, device=device))
    matrix, exponent, rows = moments(calibration)
    exact = x.T.astype(np.float64) @ x / 4.0**exponent
    sizes = np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))
    assert rows == 700
    assert (np.abs(matrix - exact) / sizes).max() < 1e-5
    factor = np.tril(hessian.cholesky(matrix, device).numpy()).astype(np.float64)
    assert (np.abs(factor @ factor.T - exact) / sizes).max() < 1e-5


# Max's table of the best that fixed levels do on a Gaussian. A searched scale for each group must beat it.
@pytest.mark.parametrize(("bits", "bound"), [(2, 0.1175), (3, 0.03454), (4, 0.009497), (5, 0.002505), (6, 0.00064)])
def test_beats_the_best_fixed_levels_without_data(rng, bits, bound):
    weight = rng.standard_normal((128, 256))
    layer = on_cpu(weight, bits=bits)
    assert error(layer, weight, np.eye(256)) ** 2 < 0.95 * bound
    assert (layer.bits, layer.nbytes) == (bits, weight.size * (bits + 0.25) / 8 + 2 * 256)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [64, 192])
def test_beats_from_weights_without_data(rng, bits, width):
    for weight in (
        rng.standard_normal((256, width)),
        rng.standard_t(3, (256, width)),
        rng.uniform(-1, 1, (256, width)),
    ):
        nearest = lm.QuantizedLinear.from_weights(weight, bits=bits, device="cpu")
        assert error(on_cpu(weight, bits=bits), weight, np.eye(width)) < error(nearest, weight, np.eye(width))


def test_weights_that_a_rotation_would_harm_are_rounded_as_they_are(rng):
    x = rng.standard_normal((600, 128))
    ternary, uniform = rng.integers(-1, 2, (32, 128)) / 8, rng.uniform(-1, 1, (32, 128))
    for calibration in (None, x):
        np.testing.assert_array_equal(on_cpu(ternary, bits=2, calibration=calibration).dequantize(), ternary)
        assert error(on_cpu(uniform, calibration=calibration), uniform, x) < 1 / 16
    assert error(on_cpu(uniform, rotate=True), uniform, x) > 1 / 16
    x[:, 3] *= 100
    assert error(on_cpu(uniform, calibration=x), uniform, x) < 1 / 50


@pytest.mark.parametrize("group_size", [32, 256])
def test_error_feedback_uses_correlations_that_no_balance_can(rng, group_size):
    weight = rng.standard_normal((32, 256))
    x = rng.standard_normal((1200, 16)) @ rng.standard_normal((16, 256)) + 0.3 * rng.standard_normal((1200, 256))
    plain = error(on_cpu(weight, group_size=group_size), weight, x[1000:])
    usual, bold = (
        error(on_cpu(weight, group_size=group_size, calibration=x[:1000], **options), weight, x[1000:])
        for options in ({}, {"damping": 0.01})
    )
    assert bold < usual < 0.5 * plain


def test_channels_that_are_sorted_by_size_get_a_wider_rotation(rng):
    weight, x = rng.standard_normal((32, 384)), rng.standard_normal((600, 384)) * np.geomspace(0.1, 10, 384)
    chosen, blocks = (on_cpu(weight, calibration=x[:500], rotate=rotate) for rotate in (None, 64))
    assert error(chosen, weight, x[500:]) < 0.6 * error(blocks, weight, x[500:])
    assert "rotate=64" in repr(on_cpu(weight, calibration=rng.permutation(x, axis=1)))


def test_how_the_samples_are_given_does_not_matter(rng):
    weight, x = rng.standard_normal((8, 64)), inputs(rng, 600, 64)

    def refilled():
        buffer = np.empty((100, 64), np.float32)
        for part in np.split(x, 6):
            buffer[...] = part
            yield buffer

    shared = lm.Calibration(64, device="cpu")
    shared.add(x[:50])
    on_cpu(weight, calibration=shared)
    shared.add(x[50:])
    expected = on_cpu(weight, calibration=x).dequantize()
    for given in (x.reshape(3, 200, 64), [x[:1], x[:0], x[1:]], x.tolist(), refilled(), shared, shared, x * 2.0**-70):
        np.testing.assert_array_equal(on_cpu(weight, calibration=given).dequantize(), expected)
    assert (on_cpu(weight, calibration=x, seed=1).dequantize() != expected).any()


def test_memory_does_not_grow_with_the_samples(rng):
    weight, x = rng.standard_normal((8, 64)), inputs(rng, 500, 64)
    on_cpu(weight, calibration=x)
    tracemalloc.start()
    try:
        on_cpu(weight, calibration=(x.copy() for _ in range(100)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * x.nbytes


@pytest.mark.parametrize("case", ["dead", "huge", "vast", "half dead", "huge row", "growing", "few", "one"])
def test_awkward_samples_are_no_worse_than_none(rng, case):
    weight, x = rng.standard_normal((96, 128)), inputs(rng, 1300, 128).astype(np.float64)
    x[:, 5] *= {"dead": 0, "huge": 1e4, "vast": 1e12}.get(case, 1)
    if case == "half dead":
        x[:, :80] = 0
    seen, new = x[: {"few": 20, "one": 1}.get(case, 1100)], x[1100:]
    if case == "huge row":
        seen[3] *= 1e6
    if case == "growing":
        seen[512:] *= 1e200
    layer, plain = on_cpu(weight, calibration=seen), on_cpu(weight)
    assert error(layer, weight, new) <= error(plain, weight, new)
    # Inputs unlike any that were seen are still served.
    assert error(layer, weight, np.eye(128)) < 0.5


@pytest.mark.parametrize("rows", [1, 4, 32])
def test_noise_in_a_few_samples_is_not_believed(rng, rows):
    weight, x = rng.standard_normal((256, 128)), rng.standard_normal((rows, 128))
    layer, plain = on_cpu(weight, calibration=x), on_cpu(weight)
    assert error(layer, weight, x) < error(plain, weight, x)
    assert error(layer, weight, np.eye(128)) < 1.02 * error(plain, weight, np.eye(128))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sizes", [(1e9, 1e9), (1e30, 1e30), (1e-9, 1e-9), (1e-20, 1e20)])
def test_every_row_is_kept_beyond_the_range_of_float16(rng, bits, sizes):
    weight, x = rng.standard_normal((16, 128)) * np.geomspace(*sizes, 16)[:, None], inputs(rng, 300, 128)
    layer, plain = on_cpu(weight, bits=bits, calibration=x), on_cpu(weight, bits=bits)
    assert error(layer, weight, x) < error(plain, weight, x)
    for each in (layer, plain):
        assert (np.linalg.norm(each.dequantize() - weight, axis=1) < 3 / 2**bits * np.linalg.norm(weight, axis=1)).all()


@pytest.mark.parametrize("width", [1, 2, 7, 65, 67, 130])
def test_any_width_with_zeros_anywhere(rng, width):
    weight = rng.standard_normal((24, width))
    weight[3], weight[:, 1:2] = 0, 0
    for calibration in (None, inputs(rng, 200, width), np.zeros((5, width))):
        layer = on_cpu(weight, calibration=calibration)
        assert not layer.dequantize()[3].any()
        assert error(layer, weight, np.eye(width)) < 0.2
    assert not on_cpu(np.zeros((2, width)), calibration=np.ones(width)).dequantize().any()
    assert on_cpu(np.zeros((0, width)), calibration=np.ones(width)).dequantize().shape == (0, width)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": np.ones((64, 32))}, lm.ShapeError, r"\(64, 32\).*64 input features"),
        ({"calibration": [np.ones((2, 64)), np.ones((2, 65))]}, lm.ShapeError, r"\(2, 65\)"),
        ({"calibration": 3.0}, lm.ShapeError, "64 input features"),
        ({"calibration": np.full((2, 64), np.nan)}, lm.ArgumentError, r"nan at \(0, 0\)"),
        ({"calibration": np.full((2, 64), -np.inf)}, lm.ArgumentError, "-inf"),
        ({"calibration": np.ones((0, 64))}, lm.ArgumentError, "no rows"),
        ({"calibration": []}, lm.ArgumentError, "no rows"),
        ({"calibration": "some text"}, lm.ArgumentError, "is a str"),
        ({"bits": 7}, lm.ArgumentError, "2, 3, 4, 5, 6, 8"),
        ({"group_size": 20}, lm.ArgumentError, "multiple of 16"),
        ({"damping": 0}, lm.ArgumentError, "at least 0.01"),
        ({"rotate": 48}, lm.ShapeError, "blocks of 48"),
        ({"bias": np.ones(3)}, lm.ShapeError, r"bias has shape \(3,\)"),
        ({"weight": np.ones(64)}, lm.ShapeError, "out_features, in_features"),
        ({"weight": np.full((2, 64), np.nan)}, lm.ArgumentError, "weight is nan"),
        ({"weight": np.full((2, 64), 1e300)}, lm.ArgumentError, "too large for float32"),
    ],
)
def test_refusals(options, kind, message):
    with pytest.raises(kind, match=message):
        on_cpu(**{"weight": np.ones((2, 64)), **options})


def test_a_calibration_of_another_width_is_refused():
    with pytest.raises(lm.ShapeError, match="32 features"):
        on_cpu(np.ones((2, 64)), calibration=lm.Calibration(32, device="cpu"))


def test_a_long_job_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(module, "_QUIET_SECONDS", 0)
    on_cpu(np.ones((2, 64)), calibration=np.ones(64), progress=False)
    assert not "".join(capsys.readouterr())
    on_cpu(np.ones((2, 64)), calibration=np.ones(64))
    shown = "".join(capsys.readouterr())
    assert "Calibrating" in shown
    assert "Quantising: 100%" in shown
