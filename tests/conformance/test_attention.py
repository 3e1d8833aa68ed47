"""`attention`, against float64."""

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu import lower_attention, tuning
from linmat.backends.webgpu.variants import Matrices

from .attention_checks import assert_attention
from .checks import dtypes_of, guarded, normal
from .layouts import scattered
from .matrix_stand_in import matrices_on
from .targets import retargeted


def operands(rng, device, heads, kv_heads, queries, keys, width, dtype="float32", batch=()):
    shapes = [(heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, width)]
    values = [normal(rng, *batch, *shape, dtype=dtype) for shape in shapes]
    return values, [lm.asarray(x, dtype, device) for x in values]


def check(result, values, device, **options):
    assert_attention(result, *values, str(result.dtype) if device.kind == "cuda" else None, **options)


@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(1, 1, 64), (1, 131, 64), (3, 70, 96), (30, 70, 80), (1, 2500, 128), (67, 131, 64), (33, 40, 256)],
)
def test_grouped_heads_in_every_regime(device, rng, queries, keys, width):
    # A software adapter takes a second to compile each variant.
    for dtype in ["float16"] if device.kind == "webgpu" and (queries, keys) != (1, 131) else dtypes_of(device):
        values, arrays = operands(rng, device, 6, 2, queries, keys, width, dtype)
        for causal in (False, True):
            with guarded(values[0].shape, dtype, device, lead=8, gap=8) as out:
                check(lm.attention(*arrays, causal=causal, out=out), values, device, causal=causal)


@pytest.mark.parametrize(("heads", "queries"), [(3, 1), (48, 1), (3, 5), (3, 30)])
def test_a_long_cache_is_split(device, rng, heads, queries):
    """The last splits get no keys."""
    values, arrays = operands(rng, device, heads, 1, queries, 2000, 64, "float16")
    for length in (70, 1999):
        result = lm.attention(*arrays, causal=True, length=lm.asarray(length, "int32", device))
        check(result, values, device, causal=True, length=length)


@pytest.mark.parametrize("queries", [2, 40])
def test_any_strides_and_odd_widths(device, rng, queries):
    shapes = [(2, 1, 4, queries, 7), (1, 3, 2, 37, 7), (2, 3, 2, 37, 5)]
    (q, k, v), values = zip(*(scattered(rng, shape, "float16", device) for shape in shapes), strict=True)
    out, _ = scattered(rng, (2, 3, 4, queries, 5), "float32", device)
    lm.attention(q, k, v, scale=-0.25, out=out, out_dtype="float32")
    assert_attention(out, *values, scale=-0.25)


@pytest.mark.parametrize(("width", "value_width"), [(60, 64), (72, 32)])
def test_the_largest_tiles_that_fit(webgpu, rng, width, value_width):
    values = [normal(rng, 1, *shape, dtype="float16") for shape in [(131, width), (140, width), (140, value_width)]]
    with retargeted(webgpu, table=tuning.FAMILIES["nvidia"]._replace(busy=1)):
        result = lm.attention(*(lm.asarray(x, "float16", webgpu) for x in values), causal=True)
    assert_attention(result, *values, causal=True)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "value_width", "masked"), [(70, 101, 16, 16, True), (33, 200, 48, 32, False)]
)
def test_subgroup_matrices(shader_gpu, rng, monkeypatch, queries, keys, width, value_width, masked):
    """The keys grow, so that rows shrink their sums on the way. The longer ones are split."""
    for name in ("_SHORT_CACHE", "_LONGEST_SPLIT"):
        monkeypatch.setattr(lower_attention, name, 128)
    shapes = [(2, queries, width), (1, keys, width), (1, keys, value_width)]
    q, k, v = (normal(rng, *shape, dtype="float16") for shape in shapes)
    k *= 2.0 ** (5 * np.arange(keys) // keys - 1)[:, None]
    options = {"causal": True, "length": keys - 3}
    if masked:
        options["mask"] = (rng.random((queries, keys)) < 0.7) & (np.arange(queries) != 5)[:, None]
    arrays = [lm.asarray(x, "float16", shader_gpu) for x in (q, k, v)]
    arrays[2][:, keys - 3 :] = np.nan
    with matrices_on(shader_gpu), retargeted(shader_gpu, Matrices(32, 32, 32, 16, 16)), lm.profile() as profile:
        result = lm.attention(*arrays, **options)
    assert profile.calls[-1].kernel == "attention_matrices" + "+attention_join" * (keys > 128)
    assert_attention(result, q, k, v, "float16", **options)


def test_the_widest_head(device, rng):
    # A software adapter takes long to compile the widest keys.
    width = 72 if device.kind == "webgpu" else 1024
    values = [normal(rng, *shape) for shape in [(2, 9, width), (1, 21, width), (1, 21, 1024)]]
    check(lm.attention(*(lm.asarray(x, "float32", device) for x in values), causal=True), values, device, causal=True)


@pytest.mark.parametrize(("additive", "queries"), [(False, 40), (True, 2), (True, 40)])
def test_masks(device, rng, additive, queries):
    values, arrays = operands(rng, device, 4, 2, queries, 150, 64, "float16", batch=(2,))
    mask = rng.random((2, 1, queries, 150)) < 0.7
    mask[0, 0, 1], mask[1, 0, 0, :140] = False, False
    if additive:
        mask = np.where(mask, normal(rng, *mask.shape), -np.inf)
        mask[1, 0, 1, :70] = np.finfo(np.float32).min
    for given in (mask, lm.asarray(mask, "float32" if additive else "bool", device)):
        check(lm.attention(*arrays, mask=given, causal=True), values, device, mask=mask, causal=True)


@pytest.mark.parametrize(("queries", "capacity"), [(1, 300), (1, 3000), (40, 300)])
def test_one_recording_serves_every_length(device, rng, queries, capacity):
    (q, k, v), (resident, *_) = operands(rng, device, 6, 2, queries, capacity, 64, "float16")
    cache, length = lm.zeros((2, *k.shape), "float16", device), lm.asarray([1], "int32", device)
    step = lm.capture(lambda q: lm.attention(q, cache[0], cache[1], causal=True, length=length), resident)
    for count in (0, 1, 33, 128, 129, capacity):
        # What lies past the length must not be read.
        cache[...] = np.where(np.arange(capacity)[:, None] < count, [k, v], np.nan).astype(np.float16)
        length[0] = count
        for result in (step(resident), lm.attention(resident, cache[0], cache[1], causal=True, length=count)):
            check(result, (q, k, v), device, causal=True, length=count)


def test_each_sequence_may_have_its_own_length(device, rng):
    values, arrays = operands(rng, device, 6, 2, 1, 50, 64, batch=(3,))
    result = lm.attention(*arrays, length=lm.asarray([50, 0, 7], "int32", device))
    for i, length in enumerate([50, 0, 7]):
        check(result[i], [x[i] for x in values], device, length=length)


@pytest.mark.parametrize("wrong", [-1, 51, 2**31 - 1])
def test_a_length_out_of_range_is_never_silent(device, rng, wrong):
    values, arrays = operands(rng, device, 6, 2, 1, 50, 64)
    for length in (wrong, lm.asarray([wrong - 1], "int32", device) + 1):
        with pytest.raises(IndexError, match=f"length is {wrong} but must be from 0 to 50"):
            lm.attention(*arrays, length=length).numpy()
    check(lm.attention(*arrays), values, device)


@pytest.mark.parametrize("queries", [1, 67])
def test_large_scores_and_nan(device, rng, queries):
    (_q, k, v), (_, keys, values) = operands(rng, device, 6, 2, queries, 131, 64)
    chosen = k[:, :queries].repeat(3, 0) * 1e4
    chosen[0, -1, 3] = np.nan
    expected = v[:, :queries].repeat(3, 0)
    expected[0, -1] = np.nan
    np.testing.assert_allclose(lm.attention(chosen.astype(np.float32), keys, values).numpy(), expected, rtol=1e-6)


def test_host_data_and_empty_axes(device, rng):
    q, k, v = (normal(rng, 1, n, 64).astype(np.float32) for n in (1, 5, 5))
    result = lm.attention(q[0], k[0], v[0], device=device)
    assert type(result) is np.ndarray
    assert_attention(result[None], *(x.astype(np.float64) for x in (q, k, v)))
    assert lm.attention(q[:, :0], k, v, device=device).shape == (1, 0, 64)
    np.testing.assert_array_equal(lm.attention(q, k[:, :0], v[:, :0], device=device), np.zeros_like(q))


@pytest.mark.parametrize(
    ("shapes", "options", "error", "words"),
    [
        ([(8,), (5, 8), (5, 8)], {}, lm.ShapeError, "each must be"),
        ([(4, 2, 8), (2, 5, 6), (2, 5, 8)], {}, lm.ShapeError, "one width"),
        ([(4, 2, 8), (3, 5, 8), (3, 5, 8)], {}, lm.ShapeError, "multiple of the 3"),
        ([(4, 2, 8), (2, 5, 8), (2, 6, 8)], {}, lm.ShapeError, "same heads and tokens"),
        ([(2, 1, 2, 8), (3, 1, 5, 8), (3, 1, 5, 8)], {}, lm.ShapeError, "must broadcast"),
        ([(1, 1025)] * 3, {}, lm.ShapeError, "from 1 to 1024"),
        ([(2, 8)] * 3, {"mask": np.ones((3, 2), bool)}, lm.ShapeError, "mask has shape"),
        ([(2, 8)] * 3, {"mask": [1, 0]}, lm.DTypeError, "mask != 0"),
        ([(2, 8)] * 3, {"scale": np.nan}, lm.ArgumentError, "scale"),
        ([(2, 8)] * 3, {"causal": "yes"}, lm.ArgumentError, "causal"),
        ([(2, 8)] * 3, {"length": 1.5}, lm.ArgumentError, "length"),
    ],
)
def test_bad_input(shapes, options, error, words):
    with pytest.raises(error, match=words):
        lm.attention(*(np.ones(shape, np.float32) for shape in shapes), device="cpu", **options)
