"""Memory stays flat, grows as the work does, and what cannot fit is refused before it is allocated."""

import gc
import itertools
import os
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, integers, transform
from .targets import CPUS, SELECTED

MEBIBYTE = 1 << 20
WEBGPUS = [name for name in SELECTED if name.startswith("webgpu")]
ONE_OF_EACH = [name for name in SELECTED if name not in (*CPUS[1:], *WEBGPUS[:-1])]


def process_bytes():
    if sys.platform == "emscripten":
        import pyodide_js

        return pyodide_js._module.HEAPU8.length
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return pytest.importorskip("psutil").Process().memory_info().rss


def footprint(device):
    lm.synchronize(device)
    # wgpu's bind groups are dropped all at once when their cache is full, so their number is never level.
    bind_groups = getattr(getattr(device.backend, "driver", None), "_bind_groups", {})
    assert len(bind_groups) <= 4096
    bind_groups.clear()
    # So are the blocks of parameters.
    if parameters := getattr(device.backend, "_parameters", None):
        assert len(parameters.offsets) <= 4096
        parameters.start_over()
    gc.collect()
    buffers = 0 if device.kind == "cpu" else len(device.backend.pool._all)
    return np.array([lm.memory_in_use(device), buffers, sys.getallocatedblocks(), process_bytes()])


@pytest.mark.parametrize("device", ONE_OF_EACH, indirect=True)
def test_ten_thousand_calls_with_changing_shapes_leave_memory_flat(device, rng):
    x, executor = lm.asarray(integers(rng, 30, 64), device=device), lm.DynamicExecutor(device)
    kinds = (
        lambda m, k: executor.linear(x[:m, :k], np.ones((3, k), np.float32)),
        lambda m, k: lm.take(x[:, :k], range(m)),
        lambda m, k: x[:m, :k] * 2,
        lambda m, k: lm.fwht(lm.asarray(np.ones((m * 64 + k, 2), np.float32), device=device)),
    )
    # Odd widths all take one shader. Every fourth call has a shape that was never seen, and fills the caches further.
    shapes = rng.permutation(list(itertools.product(range(4, 30), range(5, 55, 2)))).tolist()

    def run(calls):
        for call in calls:
            index = call // 4 + 3 - call % 4
            result = kinds[index % 4](*shapes[index // 4])
            if call % 101 == 0:
                assert np.isfinite(result.numpy()).all()

    run(range(5000))
    before = footprint(device)
    run(range(5000, 10_000))
    live, buffers, objects, process = footprint(device) - before
    assert live == 0
    assert buffers <= 64
    # One object left behind by each new shape would be 1,250.
    assert objects < 1000
    assert process < 16 * MEBIBYTE


@contextmanager
def measured(device, monkeypatch):
    """Gives a list that then holds the host's peak plus the bytes that were asked of the device."""
    asked, total, allocate = [], [], device.backend.allocate
    with monkeypatch.context() as patch:
        if device.kind != "cpu":
            patch.setattr(device.backend, "allocate", lambda nbytes: (allocate(nbytes), asked.append(nbytes))[0])
        tracemalloc.start()
        try:
            yield total
        finally:
            total.append(tracemalloc.get_traced_memory()[1] + sum(asked))
            tracemalloc.stop()


def peak_of(device, monkeypatch, function, *operands):
    """The second call's, because the first one also compiles."""
    function(*operands)
    with measured(device, monkeypatch) as peak:
        function(*operands)
    return peak[0]


@pytest.mark.parametrize("device", [*ONE_OF_EACH, *(name for name in SELECTED if name == "cpu-numpy")], indirect=True)
def test_memory_grows_as_the_work_does(device, rng, monkeypatch):
    w = integers(rng, 64, 192)
    layers = (
        lm.Linear.from_weights(w, w[:, 0], activation="relu", device=device),
        lm.QuantizedLinear.from_weights(w, rotate=True, activation_bits=8, device=device),
    )
    functions = (lm.softmax, lambda x: x.astype("bfloat16"), lambda x: lm.fwht(x, block=64), *layers, lm.fwht)
    # The shaders of the last two take seconds to compile in software.
    for function in functions[: -2 if device.is_software else None]:
        inputs = [
            lm.asarray(np.ones((rows, 192), np.float32), device=device)
            for rows in ((30, 300) if device.is_software else (400, 4000))
        ]
        usual, tenfold = (peak_of(device, monkeypatch, function, x) for x in inputs)
        assert tenfold <= min(11 * usual, 6 * inputs[1].nbytes)


def stretched(x, shape):
    return lm.Array(x._storage, x._view.broadcast(shape))


@pytest.mark.parametrize("device", [*ONE_OF_EACH, *(name for name in SELECTED if name == "cpu-numpy")], indirect=True)
def test_broadcast_operands_are_not_expanded(device, rng, monkeypatch):
    row, w = integers(rng, 1, 512), integers(rng, 3, 512)
    tall = stretched(lm.asarray(row, "float32" if device.is_software else "float16", device), (512, 512))
    weight, wide = lm.asarray(w, device=device), np.broadcast_to(row, (512, 512))
    repeated, layer = np.tile(row @ w.T, (512, 1)), lm.Linear.from_weights(w, device=device)
    for function, expected in [
        (lambda: lm.linear(tall, weight), repeated),
        (lambda: lm.linear(weight, wide), repeated.T),
        (lambda: layer(wide), repeated),
        (lambda: stretched(weight, (90, 3, 512)) @ weight.T, np.tile(w @ w.T, (90, 1, 1))),
        (lambda: lm.take(tall, [511, 0]), wide[:2]),
    ]:
        assert_exact(function(), expected)
        with measured(device, monkeypatch) as peak:
            function()
        # Expanded, the smallest would take half a mebibyte.
        assert peak[0] < MEBIBYTE // 8


def test_what_cannot_fit_is_refused_before_anything_large_is_allocated(device, monkeypatch):
    # NumPy caps even a broadcast array at the address space, which in WebAssembly is less than these become as floats.
    side = 40_000 if sys.maxsize < 1 << 32 else 1 << 21
    huge, column = np.broadcast_to(np.int8(1), (side, side)), np.broadcast_to(np.float32(1), (side, 1))
    live = lm.zeros(4, device=device)
    for attempt in [
        lambda: lm.empty((side, side), device=device),
        lambda: lm.zeros((side, side), "int32", device),
        lambda: lm.zeros(1 << 70, device=device),
        lambda: lm.asarray(huge, device=device),
        lambda: lm.asarray(huge, "bfloat16", device),
        lambda: lm.asarray(huge, "int32", device),
        lambda: lm.matmul(column, column.T, device=device),
        lambda: lm.softmax(huge, out_dtype="float32", device=device),
        lambda: lm.take(live, huge),
        lambda: stretched(live[:1], (side, side)).numpy(),
        lambda: lm.hadamard(1 << 21),
    ]:
        with measured(device, monkeypatch) as peak, pytest.raises(lm.OutOfMemoryError, match=r"(limit of|free) ?[\d.]"):
            attempt()
        assert peak[0] < 32 * MEBIBYTE
    assert (live + 1).tolist() == [1] * 4


def test_more_than_two_to_the_31_elements_work_wherever_one_buffer_holds_them(webgpu, rng):
    # test_cuda_variants.py has CUDA's.
    rows, last = (1 << 21) + 3, integers(rng, 3, 1024, high=1)
    limit = webgpu.backend.driver.limits.buffer_bytes // 256 * 256
    if rows * 1024 * 2 > limit:
        with pytest.raises(lm.OutOfMemoryError, match=f"limit of {limit:,}"):
            lm.empty((rows, 1024), "float16", webgpu)
        return
    x = lm.empty((rows, 1024), "float16", webgpu)
    # An index that wrapped at 2³¹ would land on the first rows.
    x[:3], x[-3:] = -last, last
    lm.fwht(x, norm="backward", out=x)
    assert_exact(x[:3].numpy(), transform(-last))
    assert_exact(x[-3:].numpy(), transform(last))
