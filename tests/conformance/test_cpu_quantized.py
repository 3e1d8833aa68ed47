"""The CPU's quantised kernels at the edges of their tiles, blocks and registers, on every variant."""

import numpy as np
import pytest

import linmat as lm
from linmat.engine import plan_cache

from .checks import assert_exact, guarded, integers, normal, product
from .formats import EVERY_KIND, random_layer
from .targets import CPUS, SELECTED, open_target
from .test_block_formats import rounded_inputs
from .test_quantized import on_the_grid

WAYS = [("dot", None), ("dot", 8), ("tiled", None)]


@pytest.fixture(params=[name for name in CPUS if name in SELECTED])
def cpu(request):
    yield open_target(request.param)
    plan_cache.clear()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("kernel", "activation_bits"), WAYS)
@pytest.mark.parametrize(
    ("m", "k", "n", "group_size"),
    [
        (1, 1, 1, None),
        (3, 32, 3, 32),
        (7, 259, 33, None),
        (7, 288, 33, 32),
        (5, 576, 17, 64),
        (1, 192, 9, 64),
        (1, 384, 9, 128),
        (1, 320, 9, None),
        (6, 640, 47, 128),
        (67, 96, 1030, 32),
        (197, 320, 19, 64),
        (4, 127, 31, None),
        (8, 128, 32, 32),
        (9, 129, 33, None),
        (21, 513, 5, None),
        (256, 1056, 3, 32),
        (257, 288, 33, 32),
    ],
)
def test_exact_on_integers(cpu, rng, monkeypatch, bits, kernel, activation_bits, m, k, n, group_size):
    x = on_the_grid(rng, m, k, activation_bits, group_size) if activation_bits else integers(rng, m, k)
    w, b, r = on_the_grid(rng, n, k, bits, group_size), integers(rng, n), integers(rng, m, n)
    options = {"bits": bits, "group_size": group_size, "activation_bits": activation_bits}
    layer = lm.QuantizedLinear.from_weights(w, b, activation="relu", device=cpu, **options)
    target = cpu.backend.target
    monkeypatch.setattr(cpu.backend, "target", target and target._replace(forced=kernel))
    plan_cache.clear()
    with guarded((m, n), "float32", cpu, gap=1) as out:
        with lm.profile() as p:
            layer(np.asfortranarray(x), residual=r, out=out)
        assert target is None or p.calls[0].kernel.endswith(f"{target.kernels.name}_quantized_{kernel}")
        assert_exact(out, np.maximum(product(x, w.T) + b, 0) + r)


@pytest.mark.parametrize("kind", EVERY_KIND, ids=str)
def test_every_kind_of_format_at_every_kind_of_group(cpu, rng, kind):
    """3 and 6 rows take each height of the dot kernel's tiles, 13 go in laps, and 257 in panels."""
    for group_size, k in [(16, 40), (32, 256), (48, 300), (64, 384), (128, 384), (256, 520), (96, 1100), (None, 77)]:
        format = kind._replace(group_size=group_size, scale_dtype="float32" if k == 384 else "float16")
        layer, w = random_layer(rng, format, 19, k, cpu)
        for x in (integers(rng, m, k) for m in (3, 6, 13, 257)):
            assert_exact(layer(x), product(x, w.T))
        if (group_size or 32) % 32 == 0:
            layer, w = random_layer(rng, format, 19, k, cpu, activation_bits=8)
            x = rounded_inputs(rng, 7, k, group_size)
            assert_exact(layer(x), product(x, w.T))


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_codes_and_inputs_do_not_saturate(cpu, bits):
    codes, x = np.full((2, 256), (1 << bits) - 1), np.float32([[127] * 256, [-127] * 256])
    layer = lm.QuantizedLinear.from_codes(codes, np.ones((2, 2)), bits=bits, zeros=0, activation_bits=8, device=cpu)
    assert_exact(layer(x), product(x, codes.T))


def test_a_long_row_does_not_overflow_its_integer_sums(cpu):
    # Both scales are 1, and every partial sum is exact in float32.
    k = 1 << 22
    x, w = np.full((1, k), 96, np.float32), np.full((1, k), 64, np.float32)
    x[0, :2], w[0, :2] = (127, 0), (0, 127)
    layer = lm.QuantizedLinear.from_weights(w, bits=8, group_size=None, activation_bits=8, device=cpu)
    assert_exact(layer(x), [[96.0 * 64 * (k - 2)]])


@pytest.mark.parametrize(("m", "activation_bits"), [(1, None), (7, None), (100, None), (260, None), (1, 8), (101, 8)])
def test_threads_change_no_bit(cpu, rng, m, activation_bits):
    w, x = normal(rng, 1031, 1024), normal(rng, m, 1024)
    layer = lm.QuantizedLinear.from_weights(w, activation_bits=activation_bits, activation="gelu", device=cpu)
    results = set()
    try:
        for threads in (1, 2, 3, 7):
            lm.set_num_threads(threads)
            results.add(layer(x).tobytes())
    finally:
        lm.set_num_threads(None)
    assert len(results) == 1
