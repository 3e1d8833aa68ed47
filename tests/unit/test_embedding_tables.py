"""How `Embedding` rounds a table, and what it and `lm.load` refuse."""

from pathlib import Path

import numpy as np
import pytest

import linmat as lm

from ..conformance.formats import BITS

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("size", "scale_dtype"), [(1, "float16"), (1e-12, "float32"), (1e12, "float32")])
def test_no_value_is_off_by_more_than_half_a_step(bits, size, scale_dtype):
    table = np.random.default_rng(bits).standard_normal((40, 100))
    table[0], table[1], table[2] = 0, np.abs(table[1]), table[2] * size
    embedding = lm.Embedding.from_weights(table, bits=bits, device="cpu")
    assert embedding.state_dict()["head.scales"].dtype == scale_dtype
    largest = np.maximum.reduceat(np.abs(table), range(0, 100, 32), 1).repeat(32, 1)[:, :100]
    # A float16 scale is rounded up by at most 2^-10.
    assert (np.abs(embedding.dequantize() - table) <= largest / (2**bits - 1) * (1 + 2**-10)).all()


@pytest.mark.parametrize("bits", [None, 4])
def test_a_table_of_no_rows(bits):
    embedding = lm.Embedding.from_weights(np.ones((0, 8)), bits=bits, device="cpu")
    assert (embedding([]).shape, embedding.as_linear(np.ones(8)).shape) == ((0, 8), (0,))


def test_a_table_follows_the_weight_of_its_linear():
    head = lm.Linear.from_weights(np.zeros((2, 2)), device="cpu")
    embedding = lm.Embedding.from_linear(head)
    head.weight = np.eye(2)
    assert embedding([1]).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("says", "table", "bits"),
    [
        ("bits is 7", np.ones((2, 2)), 7),
        (r"Embedding: table has shape \(2,\)", [1, 2], None),
        (r"Embedding: table is nan at \(0, 1\)", [[1, np.nan]], 8),
        ("too large for float32", [[1e300]], 8),
        ("too large for float32", [[1e39]], 8),
        ("table is None", None, None),
    ],
)
def test_bad_tables_are_named(says, table, bits):
    with pytest.raises((lm.ArgumentError, lm.ShapeError), match=says):
        lm.Embedding.from_weights(table, bits=bits, device="cpu")


def test_from_linear_takes_only_layers():
    with pytest.raises(lm.ArgumentError, match="from_weights"):
        lm.Embedding.from_linear(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("says", "changes"),
    [
        ("no saved layer.*load_safetensors", {"layer": None}),
        ("holds a 'Conv'", {"layer": np.frombuffer(b"Conv", np.uint8)}),
        ("not text", {"layer": np.ones(3, np.float32)}),
        ("format 2", {"format_version": np.int32([2])}),
        ("its table is a Embedding", {"head.layer": np.frombuffer(b"Embedding", np.uint8)}),
        ("lacks.*codes", {"head.codes": None}),
        ("not its own", {"stray": np.ones(1)}),
    ],
)
def test_load_names_what_is_wrong(tmp_path, says, changes):
    state = lm.Embedding.from_weights(np.ones((2, 8)), bits=4, device="cpu").state_dict() | changes
    lm.save_safetensors(tmp_path / "file", {key: value for key, value in state.items() if value is not None})
    with pytest.raises(lm.FormatError, match=says):
        lm.load(tmp_path / "file", device="cpu")


@pytest.mark.parametrize("name", ["levels", "zeros", "offsets", "embedding"])
def test_layers_saved_in_format_2_still_load(name):
    path, examples = FIXTURES / "format-2" / f"{name}.safetensors", FIXTURES / "format-2" / "examples.safetensors"
    layer, examples = lm.load(path, device="cpu"), lm.load_safetensors(examples, device="cpu")
    call = layer.as_linear if name == "embedding" else layer
    np.testing.assert_allclose(call(examples["x"]), examples[name], rtol=1e-5, atol=1e-3)
    stored = lm.load_safetensors(path, device="cpu")
    np.testing.assert_equal(layer.state_dict(), {key: np.asarray(value) for key, value in stored.items()})
