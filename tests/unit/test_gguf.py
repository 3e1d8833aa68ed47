"""`load_gguf` against the gguf package, and on damaged files."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest

import linmat as lm
from linmat.io.gguf_blocks import NAMES, TYPES

from ..conformance.gguf_files import gguf_bytes, text

Kind = gguf.GGMLQuantizationType
# Where a block's float16 numbers lie, for the types whose other bytes may be anything.
HALVES = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL"], slice(0, 2)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], slice(0, 4)),
    "Q6_K": slice(208, 210),
}


def random_blocks(name, shape, size=0.01):
    rng, (weights, nbytes) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[Kind[name]]
    blocks = rng.integers(0, 256, (np.prod(shape) // weights, nbytes), np.uint8)
    halves = blocks[:, HALVES[name]]
    halves[...] = rng.uniform(-size, size, (len(halves), halves.shape[1] // 2)).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def write(path, tensors, prepare=lambda writer: None):
    writer = gguf.GGUFWriter(path, "llama")
    prepare(writer)
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Kind[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_the_numbers_and_sizes_of_types_are_the_packages():
    assert {number: Kind(number).name for number in NAMES} == NAMES
    assert all(kind[:2] == gguf.GGML_QUANT_SIZES[Kind[name]] for name, kind in TYPES.items())


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize("size", [1e-6, 0.01, 6e4])
def test_quantised_types_have_the_packages_values(path, name, size):
    blocks = random_blocks(name, (6, 768), size)
    write(path, {"matrix": (name, blocks), "vector": (name, blocks[0]), "stack": (name, blocks.reshape(2, 3, -1))})
    model, expected = lm.load_gguf(path, device="cpu"), gguf.dequantize(blocks, Kind[name])
    found = model["matrix"].dequantize()
    if name.endswith("_K"):  # Each group's scale is a product, which is rounded to float16.
        largest = np.abs(expected).reshape(6, -1, 32).max(-1).repeat(32, 1)
        assert (np.abs(found - expected) <= 1e-3 * largest).all()
    else:
        np.testing.assert_array_equal(found, expected)
    if size < 1:
        assert model["matrix"].nbytes <= 1.12 * blocks.nbytes
    np.testing.assert_array_equal(model["vector"].numpy(), found[0], strict=True)
    np.testing.assert_array_equal(model["stack"].numpy(), found.reshape(2, 3, -1), strict=True)


@pytest.mark.parametrize(("name", "top"), [("Q4_K", 15), ("Q5_K", 31)])
def test_groups_that_are_centred_on_zero_as_real_ones_are_keep_the_bound(path, name, top):
    """There the rounding of a scale and of an offset count most beside the largest weight."""
    blocks = random_blocks(name, (4000, 256))
    blocks[:, 4:12], blocks[:, 12:16] = 255, 255
    halves = blocks[:, :4].view(np.float16)
    halves[:, 1] = halves[:, 0] * (top / 2)
    write(path, {"matrix": (name, blocks)})
    expected = gguf.dequantize(blocks, Kind[name])
    errors = np.abs(lm.load_gguf(path, device="cpu")["matrix"].dequantize() - expected)
    assert (errors.max(1) <= 1e-3 * np.abs(expected).max(1)).all()


@pytest.mark.parametrize(("name", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_floats_keep_their_dtype(path, name, dtype):
    stored = gguf.quantize(np.random.default_rng(0).standard_normal((3, 5), np.float32), Kind[name])
    write(path, {"tensor": (name, stored)})
    tensor = lm.load_gguf(path, device="cpu")["tensor"]
    assert (type(tensor), tensor.dtype) == (lm.Array, dtype)
    np.testing.assert_array_equal(tensor.astype("float32").numpy(), gguf.dequantize(stored, Kind[name]))


def test_metadata_and_alignment(path):
    values = {
        **{"uint8": 255, "int8": -1, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3},
        **{"uint64": 2**64 - 1, "int64": -4, "float32": 0.5, "float64": 0.1, "bool": True, "string": "größe"},
    }
    arrays = {"words": ["a", "", "ü"], "numbers": [1, 2], "nested": [[1], [2, 3]]}

    def prepare(writer):
        writer.add_custom_alignment(256)
        for key, value in values.items():
            getattr(writer, f"add_{key}")(key, value)
        for key, value in arrays.items():
            writer.add_array(key, value)

    write(path, {"a": ("F32", np.float32([1])), "b": ("F32", np.float32([2]))}, prepare)
    model = lm.load_gguf(path, device="cpu")
    assert model.metadata == {"general.architecture": "llama", "general.alignment": 256, **values, **arrays}
    assert {name: tensor.tolist() for name, tensor in model.items()} == {"a": [1], "b": [2]}


def test_names_skip_types_that_are_not_read(path):
    write(path, {"good": ("F32", np.float32([1])), "bad": ("Q3_K", np.zeros((1, 110), np.uint8))})
    with pytest.raises(lm.FormatError, match="'bad' has type Q3_K"):
        lm.load_gguf(path, device="cpu")
    with pytest.raises(lm.ArgumentError, match="no tensor 'other'"):
        lm.load_gguf(path, device="cpu", names=["other"])
    assert list(lm.load_gguf(path, device="cpu", names="good")) == ["good"]


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_loading_takes_little_more_than_the_file(path):
    write(path, {"matrix": ("Q4_K", random_blocks("Q4_K", (8192, 4096)))})
    lm.load_gguf(path, device="cpu", names=[])
    assert peak_bytes(lambda: lm.load_gguf(path, device="cpu")) <= 1.25 * path.stat().st_size


def array_of(kind, count, values=b""):
    return struct.pack("<IQ", kind, count) + values


GOOD = gguf_bytes(
    [
        ("q", Kind.Q4_K, (2, 256), random_blocks("Q4_K", (2, 256)).tobytes()),
        ("v", Kind.Q5_0, (32,), random_blocks("Q5_0", (32,)).tobytes()),
        ("f", Kind.F16, (2, 2), bytes(8)),
    ],
    [
        ("general.alignment", 4, struct.pack("<I", 32)),
        ("tokens", 9, array_of(8, 2, text("a") + text("bc"))),
        ("nested", 9, array_of(9, 1, array_of(6, 2, bytes(8)))),
    ],
)
ONE = ("t", Kind.F32, (8,), bytes(32))
DAMAGED = {
    "not with b'GGUF'": b"<html>",
    "version 4.*Upgrade": gguf_bytes([], version=4),
    "version 1": gguf_bytes([], version=1),
    "big-endian": gguf_bytes([], version=3 << 24),
    "truncated: tensor 'f'": GOOD[:-1],
    "inside key 'tokens'": GOOD[:100],
    "limit is 65,536": b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0),
    "inside key 'long'": gguf_bytes([], [("long", 9, array_of(8, 2**60))]),
    "'many' passes the limit": gguf_bytes([], [("many", 9, array_of(0, 2**22, bytes(2**22)))]),
    "'deep' passes the limit": gguf_bytes([], [("deep", 9, array_of(9, 1) * 5000)]),
    "'odd' has type 13": gguf_bytes([], [("odd", 13, b"")]),
    "alignment is 0": gguf_bytes([ONE], [("general.alignment", 4, bytes(4))]),
    "'t' occurs twice": gguf_bytes([ONE, ONE]),
    "'u' overlaps": gguf_bytes([("t", Kind.F32, (16,), bytes(32)), ("u", *ONE[1:])]),
    "claims 5 axes": gguf_bytes([("t", Kind.F32, (1,) * 5, bytes(4))]),
    "truncated: tensor 't'": gguf_bytes([("t", Kind.Q4_0, (2**62, 2**62), b"")]),
    "no array can have": gguf_bytes([("t", Kind.F32, (2**62, 0), b"")]),
    "blocks of 256": gguf_bytes([("t", Kind.Q6_K, (8, 32), bytes(210))]),
    "'t' has type number 999": gguf_bytes([("t", 999, (1,), b"")]),
    "'t' is damaged.*inf": gguf_bytes([("t", Kind.Q8_0, (1, 32), np.float16(np.inf).tobytes() + bytes(32))]),
    "'t' is damaged.*nan": gguf_bytes([("t", Kind.Q4_1, (1, 32), np.float16([1, np.nan]).tobytes() + bytes(16))]),
}


@pytest.mark.parametrize("says", DAMAGED)
def test_damage_is_named_in_little_memory(path, says):
    path.write_bytes(DAMAGED[says])
    load = lm.load_gguf

    def refused():
        with pytest.raises(lm.FormatError, match=says):
            load(path, device="cpu")

    assert peak_bytes(refused) < 1 << 20


def test_a_file_cut_anywhere_is_refused(path):
    for length in range(len(GOOD)):
        path.write_bytes(GOOD[:length])
        with pytest.raises(lm.FormatError, match="truncated"):
            lm.load_gguf(path, device="cpu")


@pytest.mark.filterwarnings("error")
def test_random_damage_loads_or_is_refused(path):
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(3000):
        data = bytearray(GOOD)
        for place in rng.integers(0, 300, rng.integers(1, 4)):
            data[place] = rng.choice([0, 1, 9, 32, 124, 128, 255, rng.integers(256)])
        path.write_bytes(data)
        try:
            layers = [t for t in lm.load_gguf(path, device="cpu").values() if isinstance(t, lm.QuantizedLinear)]
            outcomes.append(all(np.isfinite(layer.dequantize()).all() for layer in layers))
        except lm.FormatError:
            outcomes.append(None)
    assert set(outcomes) == {True, None}
