"""Real faults on a CUDA card, each in a process of its own. They need neither PyTorch nor CuPy."""

import sys

import pytest

from ..conformance.targets import open_target
from .children import output_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and signals")

PRELUDE = """
import gc, os, signal, threading, warnings, numpy as np, pytest, linmat as lm
warnings.simplefilter("ignore", DeprecationWarning)  # Of fork beside threads, which is what is tested.
lm.set_default_device("cuda")
x = lm.zeros((256, 256)) + 1
"""


@pytest.fixture(autouse=True)
def card():
    open_target("cuda")


@pytest.mark.parametrize("first", ["x.numpy()", "x @ x", "x + 1", "step(x)"])
def test_an_illegal_address_loses_the_device_and_spares_the_cpu(first):
    code = f"""
        layer, step = lm.Linear.from_weights(np.eye(4)), lm.capture(lambda x: x @ x, x)
        x @ x, lm.synchronize()
        wild = lm.interop.dlpack.over_cuda(0, 1 << 46, x.dtype, (4,), None, None)
        with pytest.raises(lm.DeviceLostError, match="ILLEGAL_ADDRESS"):
            wild += 1
            for _ in range(100_000):
                {first}
        for use in (x.numpy, lambda: x @ x, lambda: step(x), lambda: layer(np.ones(4)), lm.synchronize):
            pytest.raises(lm.DeviceLostError, use)
        print(layer.to("cpu")(np.ones(4)).sum())
        del x, step, wild, layer
        gc.collect()
    """
    assert output_of(PRELUDE, code) == ["4.0"]


@linux
def test_a_forked_child_gets_an_error_and_the_parent_goes_on():
    code = """
        step = lm.capture(lambda x: x @ x, x)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            pytest.raises(lm.DeviceError, lm.fwht, np.ones(4)).match("spawn")
            del x, step
            gc.collect()
            os._exit(int(lm.fwht(np.ones(4), device="cpu")[0] != 2))
        print(os.waitpid(child, 0)[1], step(x).numpy().min())
    """
    assert output_of(PRELUDE, code) == ["0", "256.0"]


@linux
def test_ctrl_c_during_launches_transfers_and_waits():
    code = """
        host = np.ones((2048, 2048), np.float32)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        lm.matmul(host, host)
        for turn in range(20):
            try:
                threading.Timer(turn / 500, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    lm.matmul(host, host)
            except KeyboardInterrupt:
                print((lm.matmul(host * turn, host) == 2048 * turn).all())
    """
    assert output_of(PRELUDE, code) == ["True"] * 20


def test_modules_are_unloaded_while_work_is_queued():
    code = """
        lm.backends.cuda.launcher._MAX_MODULES = 1
        rng, x = np.random.default_rng(0), np.eye(192, dtype=np.float32)
        resident = lm.asarray(x)
        step, results = lm.capture(lambda x: lm.fwht(x, norm="backward"), resident), []
        for base in [rng.permutation(lm.hadamard(12)) for _ in range(4)]:
            results.append((lm.fwht(resident, base=base, norm="backward"), np.kron(base, lm.hadamard(16))))
            lm.engine.plan_cache.clear()
        print(all((y.numpy() == h.T).all() for y, h in [*results, (step(resident), lm.hadamard(192))]))
    """
    assert output_of(PRELUDE, code) == ["True"]


def test_a_damaged_cache_and_exit_with_work_queued(tmp_path):
    code = """
        print(lm.fwht(x @ x)[0, 0].item())
        large = lm.zeros((4096, 4096))
        step = lm.capture(lambda x: x @ x, large)
        queued = [step(large) for _ in range(20)]
    """
    assert output_of(PRELUDE, code, LINMAT_CACHE_DIR=str(tmp_path)) == ["4096.0"]
    files = list((tmp_path / "cuda").iterdir())
    for file in files:
        file.write_bytes(file.read_bytes()[:999])
    assert files
    assert output_of(PRELUDE, code, LINMAT_CACHE_DIR=str(tmp_path)) == ["4096.0"]
