"""A stand-in for CUDA's driver and cuBLASLt. It keeps memory and copies it, runs no kernel, and fails on request."""

import ctypes
import itertools
from contextlib import contextmanager

import linmat as lm
from linmat.backends.cuda.tuning import Target
from linmat.backends.protocol import Adapter
from linmat.core.dtypes import bfloat16, float16, float32, float64
from linmat.engine import device as registry
from linmat.engine import plan_cache

CAPACITY = 256 << 20
_GIVE_HANDLES = (
    "cuDeviceGet cuDevicePrimaryCtxRetain cuEventCreate cuStreamCreate cuStreamGetId cuModuleGetFunction "
    "cuGraphInstantiate"
)
_DO_NOTHING = (
    "cuCtxSetCurrent cuEventDestroy cuEventRecord cuEventQuery cuEventSynchronize cuStreamWaitEvent cuStreamDestroy "
    "cuFuncSetAttribute cuLaunchKernelEx cuGraphLaunch cuGraphDestroy cuGraphExecDestroy"
)


class Mock:
    def __init__(self, driver):
        self.results = driver.CUresult
        self.sticky = None
        """A status that every call gives from now on."""
        self.before = {}
        """By a call's name: what happens once when it is next made. It may raise, or return a status."""
        self.calls, self.memory, self.modules, self.pinned = [], {}, set(), []
        self.pushed, self.capturing, self.spoilt = 0, False, False
        self._handles = itertools.count(1000)

    def functions(self):
        """Each call's name, what it does, and how many results it has."""
        yield from ((name, lambda *_: next(self._handles), 1) for name in _GIVE_HANDLES.split())
        yield from ((name, lambda *_: None, 0) for name in _DO_NOTHING.split())
        for name in ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"):
            yield name, lambda to, source, nbytes, _: ctypes.memmove(to, source, nbytes), 0
        yield "cuCtxPushCurrent", lambda _: setattr(self, "pushed", self.pushed + 1), 0
        yield "cuCtxPopCurrent", lambda: setattr(self, "pushed", self.pushed - 1), 1
        yield "cuCtxGetCurrent", lambda: 1001, 1
        yield "cuCtxSynchronize", lambda: setattr(self, "spoilt", self.spoilt or self.capturing), 0
        yield "cuStreamIsCapturing", lambda _: False, 1
        yield "cuStreamBeginCapture", lambda *_: setattr(self, "capturing", True), 0
        yield "cuStreamEndCapture", lambda _: setattr(self, "capturing", False), 1
        yield "cuModuleLoadData", self._load, 1
        yield "cuModuleUnload", self.modules.remove, 0
        yield "cuMemAlloc", self._allocate, 1
        yield "cuMemFree", self.memory.pop, 0
        yield "cuMemHostAlloc", self._pin, 1

    def wrap(self, name, action, results):
        def function(*arguments):
            self.calls.append(name)
            status = self.before.pop(name, lambda: None)() or self.sticky
            value = None if status else action(*arguments)
            if isinstance(value, self.results):
                status = value
            return (status or self.results.CUDA_SUCCESS, value)[: 1 + results]

        function.__name__ = name
        return function

    @property
    def used(self):
        return sum(len(block) - 256 for block in self.memory.values())

    def _allocate(self, nbytes):
        if self.used + nbytes > CAPACITY:
            return self.results.CUDA_ERROR_OUT_OF_MEMORY
        block = ctypes.create_string_buffer(nbytes + 256)
        address = ctypes.addressof(block) + -ctypes.addressof(block) % 256
        self.memory[address] = block
        return address

    def _pin(self, nbytes, _):
        self.pinned.append(ctypes.create_string_buffer(nbytes))
        return ctypes.addressof(self.pinned[-1])

    def _load(self, image):
        self.modules.add(handle := next(self._handles))
        return handle

    def __getattr__(self, name):
        """cuBLASLt's functions. As in the real one, a lost context shows only as "execution failed"."""

        def function(*arguments):
            if name == "cublasLtGetStatusString":
                return b"an internal operation failed"
            if name == "cublasLtMatmulAlgoGetHeuristic":
                arguments[-1]._obj.value = 1
            return self.before.pop(name, lambda: 0)() or (13 if self.sticky else 0)

        if not name.startswith("cublasLt"):
            raise AttributeError(name)
        return function


@contextmanager
def installed(monkeypatch):
    """Gives the mock, with `device` set to a card that runs on it and answers to "cuda:0"."""
    from cuda.bindings import driver

    from linmat.backends.cuda import compiler, cublaslt
    from linmat.backends.cuda.backend import CudaBackend

    mock = Mock(driver)
    for name, action, results in mock.functions():
        monkeypatch.setattr(driver, name, mock.wrap(name, action, results))
    monkeypatch.setattr(driver, "cuMemGetInfo", lambda: (0, CAPACITY - mock.used, CAPACITY))
    monkeypatch.setattr(driver, "cuGetErrorString", lambda _: (0, b"injected"))
    monkeypatch.setattr(cublaslt, "library", lambda: mock)
    monkeypatch.setattr(cublaslt, "_destroy", lambda *_: None)
    monkeypatch.setattr(compiler, "image", lambda *_, **__: b"")
    backend = CudaBackend(0, Target(90, 132, 227 << 10))
    mock.device = lm.Device(
        Adapter("cuda", "mock", (float32, float16, bfloat16, float64), False, lambda: backend), "cuda"
    )
    monkeypatch.setitem(registry._by_name, "cuda:0", mock.device)
    try:
        yield mock
    finally:
        # Whatever is collected later must not reach the real driver.
        backend.context.failure = "the test is over"
        plan_cache.clear()
