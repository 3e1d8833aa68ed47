"""CUDA's faults, injected through a mock driver. test_cuda_card_faults.py causes real ones on a card."""

import gc
import itertools
import os
import signal
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import linmat as lm

from ..conformance.test_interrupts import interrupted
from . import mock_cuda

if sys.platform == "darwin":
    pytest.skip("there is no CUDA for macOS", allow_module_level=True)

from linmat.backends import cuda
from linmat.backends.cuda import compiler, cublaslt, launcher, memory
from linmat.interop import capsule

IMAGE = compiler.image


@pytest.fixture
def mock(monkeypatch):
    with mock_cuda.installed(monkeypatch) as mock:
        yield mock


def ones(mock, *shape):
    return lm.asarray(np.ones(shape, np.float32), device=mock.device)


def interrupt():
    raise KeyboardInterrupt


USES = {
    "kernel": lambda x: x + 1,
    "cublaslt": lambda x: x @ x,
    "new cublaslt plan": lambda x: x[1:] @ x,
    "read": lambda x: x.numpy(),
    "upload": lambda x: lm.asarray([1], device=x.device),
    "wait": lambda x: lm.synchronize(x.device),
    "capture": lambda x: lm.capture(lambda x: x + 1, x),
}


@pytest.mark.parametrize("first", USES)
@pytest.mark.parametrize("fault", ["ILLEGAL_ADDRESS", "CONTAINED"])
def test_a_sticky_error_is_a_lost_device_whichever_call_meets_it(mock, first, fault):
    x = ones(mock, 128, 128)
    x @ x, x + 1
    mock.sticky = getattr(mock.results, f"CUDA_ERROR_{fault}")
    with pytest.raises(lm.DeviceLostError, match=f"until this process restarts.*{fault}"):
        USES[first](x)
    for use in USES.values():
        with pytest.raises(lm.DeviceLostError):
            use(x)


def test_a_fault_during_a_wait_is_not_hidden_by_the_calls_after_it(mock):
    mock.before["cuCtxSynchronize"] = lambda: setattr(mock, "sticky", mock.results.CUDA_ERROR_LAUNCH_TIMEOUT)
    ones(mock, 1)
    with pytest.raises(lm.DeviceLostError, match="cuCtxSynchronize"):
        lm.synchronize(mock.device)


def test_other_errors_leave_the_device_usable(mock):
    x = ones(mock, 128, 128)
    for name, status, error, use in [
        ("cuLaunchKernelEx", mock.results.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, lm.DeviceError, "kernel"),
        ("cuGraphInstantiate", mock.results.CUDA_ERROR_OUT_OF_MEMORY, lm.OutOfMemoryError, "capture"),
        ("cublasLtCreate", 3, lm.OutOfMemoryError, "cublaslt"),
        ("cublasLtMatmul", 15, lm.DeviceError, "cublaslt"),
    ]:
        mock.before[name] = lambda status=status: status
        with pytest.raises(error) as caught:
            USES[use](x)
        assert type(caught.value) is error
        USES[use](x)
    assert (x.numpy().min(), mock.pushed) == (1, 0)


def test_a_failed_allocation_empties_the_pool_and_tries_again(mock):
    live = ones(mock, 4)
    lm.empty(40 << 20, device=mock.device)
    second = lm.empty(30 << 20, device=mock.device)
    with pytest.raises(lm.OutOfMemoryError, match=f"cannot allocate 167,772,160 bytes, with .* of {256 << 20:,} free"):
        lm.empty(40 << 20, device=mock.device)
    assert mock.used == second.nbytes + 256
    assert live.tolist() == [1] * 4


def test_a_kernel_that_does_not_compile_is_an_error_and_is_not_kept(mock, monkeypatch, tmp_path):
    monkeypatch.setenv("LINMAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "image", IMAGE)
    x = ones(mock, 4)
    with monkeypatch.context() as patch, pytest.raises(lm.DeviceError, match=r"(?s)compiling.*nonsense"):
        patch.setitem(compiler._files(), "elementwise.cu", b"nonsense")
        x + 1
    assert not list(tmp_path.rglob("*"))
    # The driver may refuse what another version left in the cache.
    mock.before["cuModuleLoadData"] = lambda: mock.results.CUDA_ERROR_INVALID_IMAGE
    x + 1
    assert (mock.calls.count("cuModuleLoadData"), mock.calls[-1]) == (2, "cuLaunchKernelEx")


def test_modules_are_bounded_and_those_in_use_stay(mock, monkeypatch):
    monkeypatch.setattr(launcher, "_MAX_MODULES", 4)
    x, rng = ones(mock, 2, 768), np.random.default_rng(0)
    step = lm.capture(lm.fwht, x)
    recorded = max(mock.modules)
    for _ in range(20):
        lm.fwht(x, base=rng.permutation(lm.hadamard(12)))
        lm.engine.plan_cache.clear()
        gc.collect(1)
    assert len(mock.modules) <= 6
    assert recorded in mock.modules
    assert mock.calls[mock.calls.index("cuModuleUnload") - 1] == "cuCtxSynchronize"
    del step


def test_ctrl_c_during_a_wait_loses_no_memory_and_holds_no_lock(mock):
    lent = ones(mock, 1000)
    lent.__dlpack__(), ones(mock, 2000)
    del lent
    for at_first_wait in (interrupt, lambda: mock.before.update(cuCtxSynchronize=interrupt)):
        mock.before["cuCtxSynchronize"] = at_first_wait
        with pytest.raises(KeyboardInterrupt):
            lm.empty_cache(mock.device)
    other = threading.Thread(target=lm.empty_cache, args=[mock.device], daemon=True)
    other.start(), other.join(60)
    assert (mock.used, mock.pushed) == (0, 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_capture_leaves_no_stream_in_use(mock):
    x, streams = ones(mock, 128, 128), mock.device.backend.streams
    x @ x
    for at in itertools.count():
        if not interrupted(lambda: lm.capture(lambda x: x @ x, x), at):
            break
        assert (mock.pushed, mock.capturing, gc.isenabled(), streams.chosen) == (0, False, True, False)
        assert not any(stream.users or stream.blas for stream in streams._known.values())
        gc.collect(1)
    assert at > 50


def test_ctrl_c_does_not_free_staging_memory_that_a_transfer_uses(mock):
    x = ones(mock, 4)
    mock.before["cuMemcpyDtoHAsync"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        x.numpy()
    assert mock.calls[-3:] == ["cuMemcpyDtoHAsync", "cuEventRecord", "cuCtxPopCurrent"]
    assert x.tolist() == [1] * 4


def test_the_collector_frees_nothing_inside_a_graph_capture(mock, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_POOLED_BYTES", 1000)
    x, cycle = ones(mock, 4), [[ones(mock, 1000)]]
    cycle[0].append(cycle[0])

    def collect_if_allowed():
        cycle.clear()
        return gc.isenabled() and gc.collect() and None

    mock.before["cuStreamBeginCapture"] = lambda: mock.before.update(cuLaunchKernelEx=collect_if_allowed)
    lm.capture(lambda x: x + 1, x)
    assert not (cycle or mock.spoilt)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_gets_an_error_though_another_thread_had_the_card(mock):
    x, inside, leave = ones(mock, 4), threading.Event(), threading.Event()
    mock.before["cuCtxSynchronize"] = lambda: inside.set() or not leave.wait()
    waiting = threading.Thread(target=lm.synchronize, args=[mock.device])
    waiting.start(), inside.wait()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60), mock.calls.clear()
            with pytest.raises(lm.DeviceError, match="spawn"):
                lm.fwht(np.ones(4), device=mock.device)
            with pytest.raises(lm.DeviceLostError):
                x.numpy()
            os._exit(len(mock.calls))
        finally:
            os._exit(99)
    leave.set(), waiting.join()
    assert os.waitpid(child, 0)[1] == 0
    assert x.tolist() == [1] * 4


def test_a_quantised_row_past_32_bit_indexing_is_refused(mock, monkeypatch):
    # The tiles' limit is the lower one, and they leave longer rows to the other kernels.
    monkeypatch.setattr("linmat.backends.cuda.lower_layer._LONGEST_ROW", 64)
    monkeypatch.setattr("linmat.backends.cuda.lower_quantized._LONGEST_ROW", 100)
    for bits in (None, 8):
        layer = lm.QuantizedLinear.from_weights(np.ones((1, 4096)), activation_bits=bits, device=mock.device)
        with pytest.raises(lm.OutOfMemoryError, match="limit of 100 that 32-bit indexing"):
            layer(ones(mock, 4096))


def test_signs_in_shared_memory_are_checked_on_every_call(mock):
    class Theirs:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, lent = ones(mock, 4), ones(mock, 4)
    borrowed = lm.from_dlpack(Theirs(lent))
    for signs, other in ((lent, borrowed), (borrowed, lent)):
        mock.device.backend.write(other._storage.buffer, np.float32([1, -1, 1, 1]))
        lm.fwht(x, signs=signs)
        mock.device.backend.write(other._storage.buffer, np.float32([1, 5, 1, 1]))
        with pytest.raises(lm.ArgumentError, match="element 1 is 5"):
            lm.fwht(x, signs=signs)


def test_exports_follow_dlpack(mock):
    x = ones(mock, 2, 3)
    for request, flags, kind in [({}, 0, 2), ({"copy": True}, 2, 2), ({"dl_device": (1, 0)}, 2, 1)]:
        exported = x.__dlpack__(max_version=(1, 0), **request)
        managed = capsule._open(exported)
        assert (managed.flags, managed.tensor.device_type, managed.tensor.shape[:2]) == (flags, kind, [2, 3])
    exported = x[:0].__dlpack__()
    assert capsule.contents(exported)[0].data is None
    for request in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError):
            x.__dlpack__(**request)
    with pytest.raises(lm.ArgumentError, match="stream is -2"):
        x.__dlpack__(stream=-2)


def test_a_tensor_is_imported_while_another_card_is_pytorchs_current_one(mock, monkeypatch):
    current, x = [1], ones(mock, 2, 3)

    class Tensor:
        __dlpack_device__, requires_grad = x.__dlpack_device__, False

        def is_neg(self):
            return False

        def __dlpack__(self, **request):
            if current[-1] != 0:
                raise BufferError("not on the current card")
            return x.__dlpack__(**request)

    @contextmanager
    def on_card(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=SimpleNamespace(device=on_card)))
    assert lm.from_dlpack(Tensor()).shape == (2, 3)
    assert current == [1]


@pytest.mark.parametrize(
    ("version", "advice"),
    [(12040, r"pip uninstall nvidia-cuda-nvrtc nvidia-cublas and then .*cuda12"), (11080, r"Update the driver\.$")],
)
def test_the_advice_for_an_older_driver_leads_somewhere(monkeypatch, version, advice):
    from cuda.bindings import driver

    for name, results in {"cuInit": (), "cuDeviceGetCount": (1,), "cuDriverGetVersion": (version,)}.items():
        monkeypatch.setattr(driver, name, lambda *_, results=results: (driver.CUresult.CUDA_SUCCESS, *results))
    monkeypatch.setattr(compiler, "version", lambda: (13, 0))
    monkeypatch.setattr(cublaslt, "library", lambda: None)
    with pytest.raises(lm.DeviceError, match=advice):
        cuda._cards()
