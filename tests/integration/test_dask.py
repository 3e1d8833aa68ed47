"""Dask arrays in, lazy ones out: against the same calls on NumPy, here and on a cluster of two processes."""

import os
import pickle

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from distributed import Client, LocalCluster

import linmat as lm
from linmat.interop import dask_tasks
from linmat.layers.parameter import Parameter

from ..conformance.targets import open_target


def random(*shape, dtype=np.float32):
    """Small integers, so that any way of cutting the work gives the same bits."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def never_computed(shape, dtype=np.float32):
    return da.from_delayed(dask.delayed(lambda: pytest.fail("computed at the call"))(), shape, dtype)


def check(lazy, expected, chunks=None, atol=0):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert chunks in (None, lazy.chunks)
    blocks = dask.compute(*lazy.to_delayed().flat, scheduler="sync")
    declared = [(block.shape, expected.dtype) for block in lazy.blocks.ravel()]
    assert [(block.shape, block.dtype) for block in blocks] == declared
    np.testing.assert_allclose(lazy.compute().astype(float), expected.astype(float), rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("shape", "given", "chunks"),
    [
        ((10, 8), (4, 8), ((4, 4, 2), (5,))),
        ((10, 8), (4, 3), ((4, 4, 2), (5,))),
        ((3, 4, 8), (2, 3, 5), ((2, 1), (3, 1), (5,))),
        ((8,), 3, ((5,),)),
        ((0, 8), (1, 3), ((0,), (5,))),
    ],
)
def test_linear_keeps_the_chunks_of_the_rows(shape, given, chunks):
    x, weight, bias = random(*shape), random(5, 8), random(5)
    lazy = lm.linear(da.from_array(x, given), weight, bias, activation="relu")
    check(lazy, np.maximum(x @ weight.T + bias, 0), chunks)


@pytest.mark.parametrize("lazy", ["x", "w", "b", "r", "xw", "xb", "xr", "xwbr"])
@pytest.mark.parametrize("residual", [(10, 5), (5,), (10, 1)])
def test_any_operand_of_linear_may_be_lazy(lazy, residual):
    plain = {"x": random(10, 8), "w": random(5, 8), "b": random(5), "r": random(*residual)}
    sizes = {"x": 4, "w": 2, "b": 3, "r": 3}
    x, w, b, r = (da.from_array(values, sizes[name]) if name in lazy else values for name, values in plain.items())
    chunks = (4, 4, 2) if "x" in lazy else (10,), (2, 2, 1) if "w" in lazy else (5,)
    check(lm.linear(x, w, b, residual=r), plain["x"] @ plain["w"].T + plain["b"] + plain["r"], chunks)


@pytest.mark.parametrize("x_dtype", [np.float16, np.float32, np.float64, np.int64, ml_dtypes.bfloat16])
def test_dtypes_follow_the_rules_for_numpy(x_dtype):
    # Wide inputs get digits that float32 would drop.
    x = random(6, 8, dtype=x_dtype) + x_dtype(2**30 if np.dtype(x_dtype).itemsize == 8 else 0) * (np.arange(8) == 0)
    lazy, weight = da.from_array(x, 4), np.eye(3, 8)
    others = [weight.astype(dtype) for dtype in (np.float16, np.float32, np.float64, np.int8)]
    for each in [*others, weight.tolist()]:
        check(lm.linear(lazy, each), lm.linear(x, each))
    check(
        lm.linear(lazy, lm.asarray(weight, "float32", "cpu")),
        lm.linear(x, lm.asarray(weight, "float32", "cpu")).numpy(),
    )
    check(lm.fwht(lazy, norm="backward", out_dtype="float64"), lm.fwht(x, norm="backward", out_dtype="float64"))
    for dtype in ("float32", "float64", "bfloat16"):
        layer = lm.Linear.from_weights(weight, dtype=dtype)
        check(layer(lazy), layer(x))


@pytest.mark.parametrize("function", [lm.fwht, lm.ifwht])
@pytest.mark.parametrize(
    ("options", "chunks"),
    [
        ({}, ((3, 3, 2), (24,))),
        ({"axis": 0, "order": "sequency", "norm": "forward"}, ((8,), (10, 10, 4))),
        ({"signs": [1, -1, -1] * 8}, ((3, 3, 2), (24,))),
        ({"block": 4, "signs": [1, -1, -1] * 8, "scale": 0.5}, ((3, 3, 2), (8, 12, 4))),
        ({"block": 12}, ((3, 3, 2), (12, 12))),
        ({"block": 8, "base": [[1, 1], [-1, 1]]}, ((3, 3, 2), (8, 8, 8))),
    ],
)
def test_a_transform_joins_only_what_it_must(function, options, chunks):
    x = random(8, 24)
    check(function(da.from_array(x, (3, 10)), **options), function(x, **options), chunks, atol=1e-6)


def test_joined_chunks_stay_within_dasks_chunk_size():
    with dask.config.set({"array.chunk-size": "1MiB"}):
        lazy = lm.fwht(da.ones((1000, 4096), chunks=(500, 64), dtype=np.float32))
    assert lazy.numblocks[1] == 1
    assert max(lazy.chunks[0]) * 4096 * 4 <= 1 << 20


def test_row_operations_are_lazy_and_other_calls_compute():
    x, gain = random(6, 8), random(8)
    lazy = da.from_array(x, (4, 3))
    check(lm.softmax(lazy, 0), lm.softmax(x, 0), atol=1e-6)
    check(lm.layer_norm(lazy, gain, da.from_array(gain, 5)), lm.layer_norm(x, gain, gain), atol=1e-6)
    check(lm.rms_norm(lazy), lm.rms_norm(x), atol=1e-6)
    layer, out = lm.Linear.from_weights(x), np.empty((6, 6), np.float32)
    computed = [lm.matmul(lazy, x.T), lm.Executor().linear(lazy, x), lm.linear(lazy, x, out=out), layer(lazy, out=out)]
    for result in [*computed, lm.linear(lm.asarray(x), lazy).numpy()]:
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, x @ x.T)


def test_quantized_layer():
    layer = lm.QuantizedLinear.from_weights(random(5, 64), random(5), rotate=32, activation_bits=8, activation="silu")
    x, residual = random(7, 64), random(7, 5)
    lazy = layer(da.from_array(x, (3, 20)), residual=da.from_array(residual, 2))
    check(lazy, layer(x, residual=residual), ((3, 3, 1), (5,)), atol=1e-4)


def test_rows_of_unknown_number():
    x, weight = random(10, 8), random(5, 8)
    lazy = da.from_array(x, (4, 3))
    picked = lazy[lazy[:, 0] > 0]
    np.testing.assert_array_equal(lm.linear(picked, weight).compute(), x[x[:, 0] > 0] @ weight.T)
    with pytest.raises(lm.ShapeError, match="compute_chunk_sizes"):
        lm.fwht(picked, axis=0)


def test_a_broadcast_residual_with_empty_chunks():
    x, weight, residual = random(6, 8), random(5, 8), random(1, 5)
    lazy = lm.linear(da.from_array(x, 4), weight, residual=da.from_array(residual, ((0, 1, 0), (5,))))
    check(lazy, x @ weight.T + residual)


def test_errors_come_at_the_call_and_nothing_is_computed():
    x = never_computed((4, 6))
    assert lm.Linear(6, 2)(x).shape == (4, 2)
    for error, text, action in [
        (lm.ShapeError, r"6 features \(shape \(4, 6\)\)", lambda: lm.linear(x, np.ones((2, 5)))),
        (lm.ShapeError, "expects 5", lambda: lm.Linear(5, 2)(x)),
        (lm.ShapeError, "residual", lambda: lm.Linear(6, 2)(x, residual=never_computed((3, 2)))),
        (lm.ShapeError, "block=2", lambda: lm.fwht(x)),
        (lm.ShapeError, "axis", lambda: lm.fwht(x, axis=2)),
        (lm.ShapeError, "axis", lambda: lm.fwht(never_computed(()))),
        (lm.DTypeError, "complex", lambda: lm.fwht(never_computed((4,), complex))),
        (lm.ArgumentError, "signs", lambda: lm.fwht(x, axis=0, signs=[1, 2, 1, 1])),
        (lm.DeviceError, "unknown device", lambda: lm.fwht(x, axis=0, device="gpu")),
    ]:
        with pytest.raises(error, match=text):
            action()


def test_a_result_keeps_the_weights_of_its_call():
    x, weight = random(4, 8), random(5, 8)
    lazy, layer, expected = da.from_array(x, 2), lm.Linear.from_weights(weight), x @ weight.T
    before = [lm.linear(lazy, weight), layer(lazy)]
    weight *= 2
    layer.weight = weight
    after = [lm.linear(lazy, weight), layer(lazy)]
    np.testing.assert_array_equal(dask.compute(*before, *after), [expected] * 2 + [2 * expected] * 2)
    assert layer(lazy).name == after[1].name != before[1].name


def test_calls_that_differ_in_an_option_alone_are_different_tasks():
    x = random(4, 4)
    calls = [{}, {"axis": 0}, {"scale": 2}, {"base": [[1, 1], [-1, 1]]}, {"base": [[1, -1], [1, 1]]}]
    lazy = [lm.fwht(da.from_array(x, 2), **options) for options in calls]
    np.testing.assert_array_equal(dask.compute(*lazy), [lm.fwht(x, **options) for options in calls])


def test_what_a_worker_keeps_is_bounded(monkeypatch):
    monkeypatch.setattr(dask_tasks, "_kept", {})
    monkeypatch.setattr(dask_tasks, "KEPT_BYTES", 250)
    cpu = open_target("cpu")

    def arrive(value):
        constant = dask_tasks.Constant(Parameter(np.full(25, value, np.float32), cpu.dtypes[0]))
        return pickle.loads(pickle.dumps(constant)).on(cpu)

    first, second = arrive(1), arrive(2)
    assert arrive(1) is first
    arrive(3)
    assert arrive(1) is first
    assert arrive(2) is not second


@pytest.fixture(scope="module")
def client():
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, memory_limit=0, **addresses) as cluster,
        Client(cluster, timeout=120, set_as_default=False) as client,
    ):
        client.wait_for_workers(2, timeout=120)
        yield client


def _start_profile(device, dask_worker):
    lm.set_default_device(device)
    dask_worker.linmat_scope = lm.profile()
    dask_worker.linmat_profile = dask_worker.linmat_scope.__enter__()
    return os.getpid()


def _end_profile(dask_worker):
    dask_worker.linmat_scope.__exit__(None, None, None)
    return [call.device.name for call in dask_worker.linmat_profile.calls], dask_worker.linmat_profile.bytes_uploaded


@pytest.mark.parametrize("kind", ["Linear", "QuantizedLinear"])
def test_each_worker_uses_its_own_device_and_uploads_the_weights_once(client, kind):
    gpu = open_target("webgpu").name
    weight, bias, x = random(96, 64), random(96) + len(kind), random(48, 64)  # Equal values would be shared.
    layer = getattr(lm, kind).from_weights(weight, bias)
    held = layer.nbytes if kind == "QuantizedLinear" else weight.nbytes + bias.nbytes
    defaults = dict(zip(client.nthreads(), (gpu, "cpu"), strict=True))
    processes = {client.run(_start_profile, name, workers=[at])[at] for at, name in defaults.items()}
    assert len(processes - {os.getpid()}) == 2

    # Three separate computations of six blocks on each worker, the last by a copy of the layer.
    for round_, each in enumerate((layer, layer, pickle.loads(pickle.dumps(layer)))):
        for number, address in enumerate(defaults):
            given = x + round_ + 3 * number
            future = client.compute(each(da.from_array(given, (8, 40))), workers=[address])
            np.testing.assert_allclose(future.result(timeout=300), layer(given), atol=1e-3)
            client.cancel(future)

    for address, (devices, uploaded) in client.run(_end_profile).items():
        assert devices == [defaults[address]] * 18
        assert uploaded == (held + 3 * x.nbytes if defaults[address] == gpu else 0)


def test_a_chain_on_the_cluster_and_a_device_that_was_asked_for(client):
    gpu = open_target("webgpu").name
    x, weight = random(40, 64), random(16, 64)
    client.run(_start_profile, gpu)
    layer = lm.Linear.from_weights(weight, device="cpu")
    lazy = lm.ifwht(layer(lm.fwht(da.from_array(x, (10, 24)), device="cpu")), axis=0, device="cpu")
    np.testing.assert_allclose(lazy.compute(scheduler=client), lm.ifwht(lm.fwht(x) @ weight.T, axis=0), atol=1e-4)
    assert {name for devices, _ in client.run(_end_profile).values() for name in devices} == {"cpu"}


def test_transforms_of_several_axes_and_of_integers():
    x = np.random.default_rng(0).integers(-9, 9, (8, 3, 12))
    lazy = lm.fwht(da.from_array(x, (4, 1, 5)), (0, -1), norm="backward", device="cpu")
    expected = np.einsum("ai,ijk,bk->ajb", lm.hadamard(8), x, lm.hadamard(12))
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected)
    with pytest.raises(lm.DTypeError, match="exactly"):
        lm.fwht(da.from_array(np.array([2**53 + 1, 0])), norm="backward", device="cpu").compute(scheduler="sync")
