"""`rope` and `rope_and_cache`, against float64."""

import numpy as np
import pytest

import linmat as lm

from .attention_checks import assert_attention, assert_rotated, rotated
from .checks import GUARD, assert_exact, dtypes_of, guarded, normal
from .layouts import scattered


@pytest.mark.parametrize("interleaved", [False, True])
def test_far_positions_keep_their_accuracy(device, rng, interleaved):
    positions = [0, 1, 100_003, 16_777_217, -77_777]
    for dtype in dtypes_of(device):
        x = normal(rng, 3, 5, 80, dtype=dtype)
        with guarded(x.shape, dtype, device, gap=4) as out:
            lm.rope(lm.asarray(x, dtype, device), positions, base=5e5, interleaved=interleaved, out=out)
            assert_rotated(out, x, positions, base=5e5, interleaved=interleaved)


@pytest.mark.parametrize("interleaved", [False, True])
def test_in_place_at_any_strides_with_given_frequencies(device, rng, interleaved):
    for width in (2, 10, 14):
        x, values = scattered(rng, (2, 3, 4, width), "float16", device)
        positions, frequencies = rng.integers(0, 10**5, (2, 1, 4)), rng.random(width // 2) * 8
        lm.rope(x, lm.asarray(positions, "int32", device), frequencies=frequencies, interleaved=interleaved, out=x)
        assert_rotated(x, values, positions, frequencies=frequencies, interleaved=interleaved)


@pytest.mark.parametrize(("width", "interleaved"), [(64, False), (6, True)])
def test_keys_and_values_land_at_their_positions(device, rng, width, interleaved):
    qkv, positions = normal(rng, 2, 3, 10, width).swapaxes(1, 2), np.array([[[4, 0, 2]], [[1, 2, 3]]])
    layers = lm.full((2, 2, 2, 2, 5, width), GUARD, dtype="float16", device=device)
    given = lm.asarray(qkv.swapaxes(1, 2), "float32", device).transpose([0, 2, 1, 3])
    q = lm.rope_and_cache(given, positions, layers[1], interleaved=interleaved)
    assert q.dtype == "float32"
    assert_rotated(q, qkv[:, :6], positions, interleaved=interleaved)
    written = layers.numpy()
    for i, (rows,) in enumerate(positions):
        assert_rotated(written[1, 0, i][:, rows], qkv[i, 6:8], rows, interleaved=interleaved)
        assert_exact(written[1, 1, i][:, rows], qkv[i, 8:])
        written[1, :, i][:, :, rows] = GUARD
    assert (written == GUARD).all()


def test_one_recording_decodes_every_position(device, rng):
    tokens, cache = normal(rng, 10, 6, 64), lm.full((2, 2, 6, 64), np.nan, dtype="float32", device=device)
    position = lm.asarray([0], "int32", device)

    def step(qkv):
        q = lm.rope_and_cache(qkv, position, cache)
        position[...] = position + 1
        return lm.attention(q, cache[0], cache[1], length=position)

    inputs = [lm.asarray(tokens[:, t : t + 1], "float32", device) for t in range(6)]
    replay = lm.capture(step, inputs[0])
    position[0] = 0
    result = np.concatenate([replay(x).numpy() for x in inputs], axis=1)
    q, k = np.split(rotated(tokens[:8], np.arange(6)), [6])
    assert_attention(result, q, k, tokens[8:], causal=True)


@pytest.mark.parametrize("wrong", [-1, 5])
def test_a_position_outside_the_cache_is_never_silent(device, wrong):
    memory, qkv = lm.zeros((2, 2, 7, 64), "float32", device), lm.ones((10, 1, 64), dtype="float32", device=device)
    for positions in ([wrong], lm.asarray([wrong - 1], "int32", device) + 1):
        with pytest.raises(IndexError, match=f"{wrong} is out of range"):
            lm.rope_and_cache(qkv, positions, memory[:, :, 1:6]).numpy()
    assert not memory.numpy().any()


@pytest.mark.parametrize(
    ("shape", "positions", "options", "error", "words"),
    [
        ((2, 7), [0, 1], {}, lm.ShapeError, "even width"),
        ((2, 8), 5, {}, lm.ShapeError, "one for each token"),
        ((2, 2, 2, 8), [[0, 1], [2, 3]], {}, lm.ShapeError, "all the axes"),
        ((2, 8), [0.5, 1], {}, lm.DTypeError, "integers"),
        ((2, 8), [0, 1], {"base": 0}, lm.ArgumentError, "positive"),
        ((2, 8), [0, 1], {"frequencies": [1, 2]}, lm.ShapeError, "needs 4"),
        ((2, 2), [0, 1], {"frequencies": [np.inf]}, lm.ArgumentError, "finite"),
        ((2, 2), [0, 1], {"frequencies": [1], "base": 5}, lm.ArgumentError, "both"),
    ],
)
def test_bad_input(shape, positions, options, error, words):
    with pytest.raises(error, match=words):
        lm.rope(np.ones(shape, np.float32), positions, device="cpu", **options)


def test_a_bad_cache_is_refused():
    qkv, cache = np.ones((4, 2, 8), np.float32), lm.zeros((2, 1, 5, 8), device="cpu")
    with pytest.raises(lm.ArgumentError, match="must be an Array"):
        lm.rope_and_cache(qkv, [0, 1], cache.numpy())
    with pytest.raises(lm.ShapeError, match="kv_heads"):
        lm.rope_and_cache(qkv, [0, 1], cache[0])
    with pytest.raises(lm.ArgumentError, match="repeat"):
        lm.rope_and_cache(qkv, [1, 1], cache)
