"""`Embedding`, float and packed, and every kind of layer through a file."""

import pickle

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, assert_within, guarded, integers, normal, product
from .formats import COVERING, Format, random_layer, turned


@pytest.mark.parametrize("format", COVERING, ids=str)
def test_rows_of_every_format_are_exact(shader_device, rng, format):
    for width in (7, 101, 1059):
        layer, table = random_layer(rng, format, 19, width, shader_device)
        ids = rng.integers(0, 19, (3, 5))
        with guarded((3, 5, width), "float32", shader_device, gap=1) as out:
            lm.Embedding.from_linear(layer)(lm.asarray(ids, "int32", shader_device), out=out)
            assert_exact(out, table[ids])


def test_the_result_follows_the_kind_and_shape_of_ids(device, rng):
    layer, table = random_layer(rng, Format(4, "levels", 64), 9, 128, device)
    for embedding in (lm.Embedding.from_linear(layer), lm.Embedding.from_weights(np.float32(table), device=device)):
        for ids in (3, [8, 0, 8], np.zeros((2, 0), np.int64)):
            rows = embedding(ids)
            assert (type(rows), rows.dtype) == (np.ndarray, "float32")
            assert_exact(rows, table[ids])
        ids = lm.asarray([[1, 2, 3], [4, 5, 6]], "int32", device)
        assert_exact(embedding(ids.T, out_dtype="bfloat16"), table[ids.numpy().T])
        with guarded((3, 2, 128), "float32", device) as out:
            embedding(ids, out=out.transpose(1, 0, 2))
            assert_exact(out, table[ids.numpy().T])


@pytest.mark.parametrize("block", [None, 64, 192])
def test_rows_come_back_in_the_original_basis(device, rng, block):
    arguments, turn = turned(rng, 192, block)
    layer, codes = random_layer(rng, Format(4, "levels", 64), 9, 192, device, **arguments)
    magnitude = np.linalg.norm(codes[[7, 2]], axis=1, keepdims=True) * arguments["gains"]
    assert_within(lm.Embedding.from_linear(layer)([7, 2]), (codes @ turn)[[7, 2]], magnitude, 16)


@pytest.mark.parametrize(("bits", "nbytes"), [(None, 4 * 64), (8, 64 + 4), (3, 24 + 4)])
def test_the_head_is_tied_to_the_table(device, rng, bits, nbytes):
    embedding = lm.Embedding.from_weights(np.float32(normal(rng, 50, 64)), bits=bits, device=device)
    assert (embedding.num_embeddings, embedding.embedding_dim, embedding.nbytes) == (50, 64, 50 * nbytes)
    table, x, ids = embedding.dequantize(), integers(rng, 5, 64), np.arange(50)
    on_device = lm.asarray(x, device=device), lm.asarray(ids, "int32", device)
    with lm.profile() as p:
        logits, rows = embedding.as_linear(on_device[0]), embedding(on_device[1])
    assert p.bytes_uploaded == 0
    assert_exact(rows, table)
    assert_within(logits, product(x, table.T), product(np.abs(x), np.abs(table.T)), 16)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_replay_reads_new_ids(device, rng, bits):
    embedding = lm.Embedding.from_weights(np.float32(normal(rng, 50, 64)), bits=bits, device=device)
    replay = lm.capture(embedding, lm.asarray([0, 0], "int32", device))
    assert_exact(replay(lm.asarray([49, 3], "int32", device)), embedding.dequantize()[[49, 3]])


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("ids", [[4], [-1], [0.5]])
def test_bad_ids_are_refused(device, bits, ids):
    embedding = lm.Embedding.from_weights(np.ones((4, 8), np.float32), bits=bits, device=device)
    with pytest.raises((IndexError, lm.DTypeError), match=r"out of range|must be integers"):
        embedding(ids)


def test_ids_that_the_device_computed_need_no_download(device):
    embedding = lm.Embedding.from_weights(np.arange(32, dtype=np.float32).reshape(4, 8), bits=8, device=device)
    logits = lm.asarray(np.float32([[0, 1, 9, 2]]), device=device)
    with lm.no_downloads():
        ids = lm.argmax(logits, axis=1)
        rows = embedding(ids)
    assert_exact(rows, embedding.dequantize()[[2]])
    with pytest.raises(IndexError, match="out of range"):
        embedding(ids + 2).numpy()


def test_every_layer_survives_a_file_and_a_pickle(device, rng, tmp_path):
    table, x, ids = np.float32(normal(rng, 20, 64)), np.float32(normal(rng, 5, 64)), np.array([19, 4])
    layers = [
        (lm.Linear.from_weights(table, table[:, 0], dtype="bfloat16", activation="relu", device=device), x),
        (random_layer(rng, Format(5, "offsets"), 20, 64, device, **turned(rng, 64, 64)[0])[0], x),
        (lm.Embedding.from_weights(np.float16(table), device=device), ids),
        (lm.Embedding.from_weights(table, bits=8, device=device), ids),
    ]
    for layer, given in layers:
        layer.save(tmp_path / "layer")
        loaded = lm.load(tmp_path / "layer", device=device)
        for twin in (loaded, pickle.loads(pickle.dumps(layer)), layer.to("cpu").to(device)):
            assert (type(twin), repr(twin)) == (type(layer), repr(layer))
            np.testing.assert_array_equal(twin(given), layer(given), strict=True)
