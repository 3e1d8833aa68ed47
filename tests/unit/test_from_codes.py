"""`QuantizedLinear.from_codes`: what it makes of its arguments, what it refuses, and its saved form."""

import numpy as np
import pytest

import linmat as lm

from ..conformance.formats import BITS, EVERY_KIND, Format, random_codes, random_layer, turned

CODES, SCALES = np.ones((2, 64), int), np.ones((2, 2), np.float32)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make(codes=CODES, scales=SCALES, bits=4, **more):
    return lm.QuantizedLinear.from_codes(codes, scales, bits=bits, device="cpu", **more)


@pytest.mark.parametrize("format", EVERY_KIND, ids=str)
@pytest.mark.parametrize(("rows", "width"), [(0, 40), (3, 1), (5, 101)])
def test_the_saved_codes_are_a_stream_of_bits(rng, format, rows, width):
    arguments, weight = random_codes(rng, format, rows, width)
    state = make(**arguments).state_dict()
    bits = (arguments["codes"][..., None] >> np.arange(format.bits)) & 1
    stream = np.packbits(bits.reshape(rows, width * format.bits), 1, bitorder="little")
    np.testing.assert_array_equal(state["codes"], stream, strict=True)
    again = lm.QuantizedLinear.from_state_dict(state, device="cpu")
    np.testing.assert_array_equal(again.dequantize(), weight)
    np.testing.assert_equal(again.state_dict(), state)


@pytest.mark.parametrize("bits", BITS)
def test_codes_take_their_bits_and_no_more(rng, bits):
    arguments, _ = turned(rng, 576, 64)
    layer, _ = random_layer(rng, Format(bits, "signed", 64), 192, 576, "cpu", **arguments)
    assert 8 * layer.nbytes == 192 * 576 * (bits + 0.25) + 576 * 16


def test_a_weight_of_several_chunks(rng):
    layer, weight = random_layer(rng, Format(5, "zeros", 128), 300, 4100, "cpu")
    np.testing.assert_array_equal(layer.to("cpu").dequantize(), weight)


@pytest.mark.parametrize(("width", "groups", "size"), [(64, 1, None), (96, 2, 48), (576, 5, 128), (100, 7, 16)])
def test_the_group_follows_from_the_scales(width, groups, size):
    assert make(np.ones((2, width), int), np.ones((2, groups))).group_size == size


@pytest.mark.parametrize(
    ("given", "zeros", "asked", "held"),
    [
        ("float16", 8, None, "float16"),
        ("float16", 7.123, None, "float32"),
        ("float64", 8, None, "float32"),
        ("float64", 8, "float16", "float16"),
        ("float16", 8, np.float32, "float32"),
    ],
)
def test_scales_are_narrowed_only_when_asked(given, zeros, asked, held):
    state = make(scales=SCALES.astype(given), zeros=zeros, scale_dtype=asked).state_dict()
    assert state["scales"].dtype == state["zeros"].dtype == held


def test_the_layer_keeps_no_argument(rng):
    arguments = random_codes(rng, Format(4, "zeros"), 3, 64)[0] | turned(rng, 64, None)[0]
    arguments["bias"] = np.ones(3, np.float32)
    layer, x = make(**arguments), np.ones(64, np.float32)
    before = layer(x)
    for name in ("codes", "scales", "zeros", "gains", "bias"):
        arguments[name][...] = 0
    np.testing.assert_array_equal(layer(x), before)


@pytest.mark.parametrize(
    ("error", "says", "arguments"),
    [
        (lm.ArgumentError, "signed.* from -8 to 7", {"codes": CODES * 8}),
        (lm.ArgumentError, "from 0 to 15", {"codes": CODES * 16, "zeros": 8}),
        (lm.ArgumentError, "from 0 to 3", {"codes": -CODES, "bits": 2, "levels": range(4)}),
        (lm.ArgumentError, "out of range", {"codes": CODES.astype(np.uint64) << 63, "bits": 8}),
        (lm.DTypeError, "must be integers", {"codes": CODES * 1.0}),
        (lm.ShapeError, r"codes has shape \(64,\)", {"codes": CODES[0]}),
        (lm.ArgumentError, "codes is None", {"codes": None}),
        (lm.ArgumentError, "bits is 7", {"bits": 7}),
        (lm.ArgumentError, "scales is nan", {"scales": SCALES * np.nan}),
        (lm.ArgumentError, "zeros is inf", {"zeros": np.inf}),
        (lm.ShapeError, r"needs \(2, 2\)", {"scales": np.ones((3, 2))}),
        (lm.ShapeError, r"zeros has shape \(2,\)", {"zeros": [8, 8]}),
        (lm.ShapeError, "must be .out_features, groups.", {"scales": [1, 1]}),
        (lm.ShapeError, "groups are of 8", {"scales": np.ones((2, 8))}),
        (lm.ShapeError, "groups are of 50.*pass group_size", {"codes": np.ones((2, 100), int)}),
        (lm.ShapeError, "Pass group_size", {"scales": np.ones((2, 3))}),
        (lm.ArgumentError, "zeros and levels", {"zeros": 8, "levels": range(16)}),
        (lm.ArgumentError, "holds 0.5.*whole numbers", {"levels": np.arange(16) / 2}),
        (lm.ArgumentError, "holds 128", {"levels": np.arange(16) * 16}),
        (lm.ShapeError, r"need \(16,\)", {"levels": range(8)}),
        (lm.ArgumentError, "up to 6 bits", {"bits": 8, "levels": range(-128, 128)}),
        (lm.DTypeError, "range of float16", {"scales": SCALES * 1e5, "scale_dtype": "float16"}),
        (lm.DTypeError, "range of float16", {"scales": SCALES * 1e-9, "scale_dtype": "float16"}),
        (lm.DTypeError, "scale_dtype is bfloat16", {"scale_dtype": "bfloat16"}),
        (lm.ArgumentError, "too large for float32", {"codes": CODES * 7, "scales": SCALES * 1e38}),
        (lm.ArgumentError, "negative", {"gains": -np.ones(64)}),
        (lm.ShapeError, "gains has shape", {"gains": np.ones(2)}),
        (lm.ArgumentError, "Pass rotate too", {"signs": np.ones(64)}),
        (lm.ArgumentError, "signs must", {"signs": np.zeros(64), "rotate": True}),
        (lm.ShapeError, "blocks of 48", {"rotate": 48}),
        (lm.ArgumentError, "multiple of 32", {"scales": np.ones((2, 4)), "activation_bits": 8}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(error, says, arguments):
    with pytest.raises(error, match=says):
        make(**arguments)


@pytest.mark.parametrize(
    ("arguments", "version"),
    [
        ({"rotate": True, "activation_bits": 8}, 1),
        ({"bits": 3}, 2),
        ({"zeros": 8}, 2),
        ({"scale_dtype": "float16"}, 2),
        ({"gains": np.ones(64)}, 2),
        ({"group_size": 48}, 2),
    ],
)
def test_a_layer_is_saved_in_the_oldest_format_that_holds_it(arguments, version):
    assert make(**arguments).state_dict()["format_version"] == [version]


@pytest.mark.parametrize(
    ("says", "changes"),
    [
        ("not its own", {"format_version": np.array([1])}),
        ("its codes are", {"bits": np.array([5])}),
        ("zeros has shape", {"zeros": np.ones((2, 3))}),
        ("zeros and offsets", {"offsets": np.ones((2, 2))}),
        ("scales has shape", {"in_features": np.array([2**31 - 1])}),
        ("groups are of 7", {"group_size": np.array([7])}),
        ("lacks its signs", {"block": np.array([64])}),
        ("gains is nan", {"gains": np.full(64, np.nan)}),
    ],
)
def test_a_damaged_state_is_named(says, changes):
    with pytest.raises(lm.FormatError, match=says):
        lm.QuantizedLinear.from_state_dict(make(zeros=8).state_dict() | changes, device="cpu")
