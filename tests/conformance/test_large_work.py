"""Every shader, with its work folded over the grid, cut to the binding limit, and cut short for a watchdog."""

from contextlib import contextmanager
from functools import partial
from importlib import resources
from unittest import mock

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu import lower_attention, tuning
from linmat.backends.webgpu.driver import Limits
from linmat.backends.webgpu.kernel import window
from linmat.backends.webgpu.target import Target
from linmat.backends.webgpu.variants import Direct, Matrices, Matvec, Radix, Small, Tile
from linmat.core.dtypes import float32
from linmat.core.view import View
from linmat.plan.specs import Gemm, Hadamard, Scratch

from .attention_checks import assert_attention, assert_rotated
from .checks import assert_exact, guarded, integers, normal, product, transform, walsh
from .formats import Format, random_layer
from .matrix_stand_in import matrices_on
from .targets import retargeted

TILE = Tile(32, 32, 16, 4, 4, unroll=False)
GRID_WIDTH, BINDING, BUDGET = 3, 1 << 17, 1 << 19
HURRIED = tuning.PORTABLE._replace(submit_work=BUDGET, busy=2)


def linear(m, k, n, dtype, device, rng):
    x, weight, bias = integers(rng, m, k), integers(rng, n, k), integers(rng, n)
    with guarded((m, n), "float32", device) as out:
        lm.linear(lm.asarray(x, dtype, device), lm.asarray(weight, dtype, device), bias, out=out, out_dtype="float32")
        assert_exact(out, product(x, weight.T) + bias)


def in_place(rows, n, device, rng):
    """A workgroup that ran twice would show here, and nowhere else."""
    x = integers(rng, rows, n)
    y = lm.asarray(x, device=device)
    expected = product(x, lm.hadamard(n).T) if n & (n - 1) else transform(x)
    assert_exact(lm.fwht(y, norm="backward", out=y), expected)


def sequency(device, rng):
    x = integers(rng, 2051, 32)
    assert_exact(lm.fwht(x, order="sequency", norm="backward", device=device), product(x, walsh(32, "sequency").T))


def add(device, rng):
    x = integers(rng, 520, 128)
    y = lm.asarray(x, device=device)
    y += 1
    assert_exact(y, x + 1)


def transpose(device, rng):
    x = integers(rng, 9, 128, 128)
    assert_exact(lm.asarray(x, device=device).mT.copy(), x.mT)


def take(device, rng):
    table, ids = integers(rng, 520, 128), rng.integers(0, 520, 520)
    assert_exact(lm.take(lm.asarray(table, device=device), ids), table[ids])


def scatter(device, rng):
    table, ids, values = integers(rng, 520, 128), rng.permutation(520)[:300], integers(rng, 300, 128)
    executor = lm.DynamicExecutor(device)
    executor.prime(table)
    executor.update_rows(ids, values)
    table[ids] = values
    with retargeted(device, table=tuning.PORTABLE):
        assert_exact(executor.one_hot(np.arange(520)), table)


def repeated_scatter(device, rng):
    table, ids, values = integers(rng, 70000), rng.integers(0, 70000, 70000), integers(rng, 70000)
    resident = lm.asarray(table, device=device)
    resident[lm.asarray(ids, "int32", device)] = table[ids] = values
    assert_exact(resident, table)


def fused(device, rng):
    x = integers(rng, 523, 128)
    centred = lm.fuse(lambda x: x - x.sum(-1, keepdims=True))
    assert_exact(centred(lm.asarray(x, device=device)), centred.__wrapped__(x))


def softmax(device, rng):
    chosen = rng.random((523, 128)).argsort(1) < 4
    y = lm.softmax(np.where(chosen, 0, -np.inf).astype(np.float32), device=device)
    np.testing.assert_allclose(y, chosen / 4, rtol=1e-6)


def packed_few_rows(device, rng):
    x, weight = integers(rng, 9, 256), integers(rng, 2004, 256, high=7)
    weight[:, ::64] = 7
    assert_exact(lm.QuantizedLinear.from_weights(weight, device=device)(x), product(x, weight.T))


def quantised(device, rng):
    x, weight = integers(rng, 523, 256), integers(rng, 20, 256, high=7)
    x[:, ::64], weight[:, ::64] = 127, 7
    layer = lm.QuantizedLinear.from_weights(weight, activation_bits=8, device=device)
    assert_exact(layer(x), product(x, weight.T))


def packed_tiles(device, rng):
    x, (layer, weight) = integers(rng, 300, 40), random_layer(rng, Format(5, "levels"), 204, 40, device)
    assert_exact(layer(x), product(x, weight.T))


def packed_matrices(device, rng):
    x, (layer, weight) = integers(rng, 500, 40, high=1), random_layer(rng, Format(4), 136, 40, device)
    assert_exact(layer(x.astype(np.float16)), product(x, weight.T))


def scaled_input(m, n, activation_bits, device, rng):
    x, gains = integers(rng, m, 1100), rng.choice([1.0, 2.0], 1100)
    x[:, 0] = 127 / gains[0]
    layer, weight = random_layer(
        rng, Format(4, "signed", None), n, 1100, device, gains=gains, activation_bits=activation_bits
    )
    assert_exact(layer(x), product(x * gains, weight.T))


def packed_rows(device, rng):
    ids, (layer, table) = rng.integers(0, 2000, 900), random_layer(rng, Format(5, "levels"), 2000, 72, device)
    assert_exact(lm.Embedding.from_linear(layer)(ids), table[ids])


def argmax(device, rng):
    x = integers(rng, 523, 128)
    assert_exact(lm.argmax(x, axis=1, device=device), x.argmax(1))


def column_sums(device, rng):
    x = integers(rng, 12, 8200)
    assert_exact(lm.sum(x, axis=0, device=device), x.sum(0))


def cumulative_sum(device, rng):
    x = integers(rng, 523, 128)
    assert_exact(lm.cumulative_sum(x, axis=1, device=device), x.cumsum(1))


def top_k(rows, n, k, device, rng):
    x = integers(rng, rows, n, high=50)
    assert_exact(lm.top_k(x, k, device=device)[1], np.argsort(-x, kind="stable")[:, :k])


def attention(heads, queries, keys, split, device, rng):
    q, k, v = normal(rng, 2 * heads, queries, 16), normal(rng, heads, keys, 16), normal(rng, heads, keys, 16)
    length = lm.asarray([keys - 3], "int32", device)
    with mock.patch.object(lower_attention, "_LONGEST_SPLIT", split):
        result = lm.attention(*(lm.asarray(x, "float32", device) for x in (q, k, v)), causal=True, length=length)
    assert_attention(result, q, k, v, causal=True, length=keys - 3)


def attention_in_halves(device, rng):
    q, k, v = (normal(rng, *shape, 16, dtype="float16") for shape in [(16, 270), (8, 33), (8, 33)])
    assert_attention(lm.attention(*(lm.asarray(x, "float16", device) for x in (q, k, v))), q, k, v, "float16")


def rope(device, rng):
    qkv, cache = normal(rng, 4, 523, 64), lm.zeros((2, 1, 523, 64), "float32", device)
    positions = rng.permutation(523)
    q = lm.rope_and_cache(lm.asarray(qkv, "float32", device), positions, cache)
    assert_rotated(q, qkv[:2], positions)
    assert_rotated(cache.numpy()[0][:, positions], qkv[2:3], positions)
    assert_exact(cache.numpy()[1][:, positions], qkv[3:])


CASES = {
    "attention_stream": (partial(attention, 2, 1, 2100, 512), {}),
    "attention_tiled": (partial(attention, 3, 25, 700, 1024), {}),
    "attention_matrices": (attention_in_halves, {"forced": Matrices(32, 32, 32, 16, 16)}),
    "attention_join": (partial(attention, 14, 1, 1100, 16), {}),
    "rope": (rope, {}),
    "gemm_tiled": (partial(linear, 300, 40, 204, "float32"), {"forced": TILE}),
    "gemm_direct": (partial(linear, 300, 40, 204, "float32"), {"forced": Direct()}),
    "gemm_small": (partial(linear, 300, 4, 204, "float32"), {"forced": Small()}),
    "gemm_matrices": (partial(linear, 300, 40, 136, "float16"), {"forced": Matrices(32, 32, 32, 16, 16)}),
    "gemm_matvec": (partial(linear, 1, 40, 2004, "float32"), {"forced": Matvec(8, 16)}),
    "gemm_matvec, wide": (partial(linear, 2, 72, 2004, "float16"), {"forced": Matvec(16, 8, width=2)}),
    "gemm_combine": (partial(linear, 600, 100, 24, "float32"), {"forced": TILE, "splits": 3}),
    "fwht": (partial(in_place, 1030, 64), {}),
    "fwht, in two parts": (partial(in_place, 19, 4096), {"forced": Radix(11, 3, 11)}),
    "fwht_base": (partial(in_place, 400, 192), {}),
    "fwht, in sequency order": (sequency, {}),
    "fwht_table": (partial(in_place, 255, 208), {"table": tuning.PORTABLE}),
    "elementwise": (add, {}),
    "transpose": (transpose, {}),
    "gather": (take, {}),
    "gather, scattering": (scatter, {}),
    "claim": (repeated_scatter, {}),
    "row_formula": (fused, {}),
    "rows": (softmax, {}),
    "reduce": (argmax, {}),
    "reduce, columns": (column_sums, {}),
    "scan": (cumulative_sum, {}),
    "top_k": (partial(top_k, 523, 100, 5), {}),
    "sift": (partial(top_k, 70, 1000, 5), {}),
    "merge": (partial(top_k, 9, 4200, 4200), {}),
    "quantize": (quantised, {}),
    "gemm_quantized": (packed_few_rows, {}),
    "gemm_integer": (quantised, {"forced": TILE}),
    "gemm_tiled, packed": (packed_tiles, {"forced": TILE}),
    "gemm_matrices, packed": (packed_matrices, {"forced": Matrices(32, 32, 32, 16, 16)}),
    "dequantize": (packed_rows, {}),
}
"""The name of a shader file, and what must be forced for the work to reach it."""

UNSPLIT = {
    "layer_row": (partial(scaled_input, 1, 300, None), {}),
    "layer_input": (partial(scaled_input, 32, 5, None), {}),
    "layer_rounded": (partial(scaled_input, 32, 5, 8), {}),
}
"""The same for shaders that leave to others what does not fit a binding."""
EVERY_CASE = CASES | UNSPLIT


def shader_of(case):
    return f"{case.partition(',')[0]}.wgsl"


def test_every_shader_has_a_case():
    files = [file for file in resources.files("linmat.shaders").iterdir() if file.name.endswith(".wgsl")]
    assert {file.name for file in files if "@compute" in file.read_text("utf-8")} == set(map(shader_of, EVERY_CASE))


def plans_of(case, device, rng, **changes):
    """Runs a case, and gives the dispatches of its shader, for each spec that had any."""
    (work, forcing), plans, plan = EVERY_CASE[case], [], device.backend.plan

    def spy(*args):
        kernels = plan(*args)
        plans.append([kernel for kernel in kernels if kernel.shader == shader_of(case)])
        return kernels

    with (
        mock.patch.object(device.backend, "plan", spy),
        matrices_on(device),
        retargeted(device, grid_width=GRID_WIDTH, **forcing | changes),
    ):
        work(device, rng)
    return [kernels for kernels in plans if kernels]


@pytest.mark.parametrize("case", CASES)
def test_work_past_the_grid_and_the_binding_limit(shader_gpu, rng, case):
    kernels = plans_of(case, shader_gpu, rng, binding_bytes=BINDING)[0]
    assert len({tuple(kernel.views.values()) for kernel in kernels}) > 1
    assert max(window(view)[1] for kernel in kernels for view in kernel.views.values()) <= BINDING
    assert max(kernel.groups for kernel in kernels) > GRID_WIDTH


@pytest.mark.parametrize("case", UNSPLIT)
def test_joined_work_passes_the_grid_and_gives_way_at_the_binding_limit(shader_gpu, rng, case):
    assert plans_of(case, shader_gpu, rng)[0][0].groups > GRID_WIDTH
    assert not plans_of(case, shader_gpu, rng, binding_bytes=BINDING)


@pytest.mark.parametrize("case", CASES)
def test_long_work_is_cut_short(shader_gpu, rng, case):
    kernels = plans_of(case, shader_gpu, rng, table=HURRIED)[0]
    assert all(kernel.part is not None for kernel in kernels)
    assert all(kernel.work <= BUDGET or kernel.dispatched == 1 for kernel in kernels)


@contextmanager
def submits_on(device):
    """Lists the number of dispatches in each submit."""
    sizes, driver = [], device.backend.driver
    submit = driver.submit
    lm.synchronize(device)
    with mock.patch.object(driver, "submit", lambda batch, stamps: (sizes.append(len(batch)), submit(batch, stamps))):
        yield sizes


@pytest.mark.parametrize("how", ["call", "replay", "profile"])
def test_the_pieces_are_submitted_apart(webgpu, rng, how):
    x = integers(rng, 520, 128)
    y = lm.asarray(x, device=webgpu)

    def count():
        nonlocal y
        y += 1

    with retargeted(webgpu, table=HURRIED):
        nothing = lm.zeros(0, device=webgpu)
        run = partial(lm.capture(lambda _: count(), nothing), nothing) if how == "replay" else count
        with submits_on(webgpu) as sizes:
            if how == "profile":
                with lm.profile() as p:
                    run()
                assert (p.calls[0].device_ns is None) == (webgpu.backend.driver.tick_ns is None)
            else:
                run()
            assert_exact(y, x + 1)
    assert len(sizes) > 1
    assert set(sizes) == {1}


def test_tiles_that_would_run_too_long_are_cut_along_k(shader_gpu, rng):
    with retargeted(shader_gpu, TILE, table=HURRIED), submits_on(shader_gpu) as sizes:
        linear(32, 1000, 32, "float32", shader_gpu, rng)
    assert len(sizes) == 4


@pytest.mark.parametrize("variant", [tuning.PORTABLE.large, TILE, Direct(), Matvec(8, 16)], ids=lambda each: each.name)
def test_the_longest_loops_run_to_their_end(shader_gpu, variant):
    """Mesa's software adapter leaves a loop after 65,535 turns, and says nothing."""
    k = 1 << 17
    ones = lm.asarray(np.ones((4, k), np.float32), device=shader_gpu)
    with retargeted(shader_gpu, variant):
        assert_exact(lm.linear(ones, ones), np.full((4, 4), k))


def planned(device, family, spec):
    target = Target(Limits(1 << 31, 1 << 31, 48 << 10), tuning.FAMILIES[family], frozenset())
    return device.backend.plan(spec, target, Scratch(3))


def dense_product(m, k, n):
    return Gemm(*(View.dense(float32, (1, *shape), slot) for slot, shape in enumerate([(m, k), (k, n), (m, n)])))


@pytest.mark.parametrize("family", tuning.FAMILIES)
@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (1024, 1 << 17, 1024), (1, 16384, 30000)], ids=str)
def test_no_dispatch_is_past_its_familys_budget(shader_gpu, family, shape):
    table, kernels = tuning.FAMILIES[family], planned(shader_gpu, family, dense_product(*shape))
    assert max(kernel.work for kernel in kernels) <= table.submit_work
    assert sum(kernel.work for kernel in kernels) >= 2 * np.prod(shape, dtype=np.int64)


def test_the_measured_sizes_stay_whole_on_nvidia(shader_gpu):
    rows = [Hadamard(*(View.dense(float32, ((1 << 26) // n, n), slot) for slot in range(2))) for n in (64, 4096)]
    for spec in (dense_product(4096, 4096, 4096), dense_product(4095, 4097, 4093), *rows):
        assert [kernel.part for kernel in planned(shader_gpu, "nvidia", spec)] == [None]
