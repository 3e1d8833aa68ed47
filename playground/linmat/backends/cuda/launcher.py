"""Turns described work into functions that queue it. They are the hot path of every call."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from ...core.errors import DeviceError, DeviceLostError
from ...core.view import View
from ...plan.symbols import pinned
from ..protocol import Launch, run_steps
from . import compiler, cublaslt, lower_gemm
from .blas_plan import BlasCall
from .context import Context
from .kernel import Kernel, Source, params_bytes
from .memory import Buffer, Pool
from .streams import Stream, Streams

# A kernel gets 48 KiB without asking, and some of that may be its own arrays.
_STATIC_SHARED_BYTES = 44 << 10
# Each base that a caller supplies is a variant of its own, so their number has no end.
_MAX_MODULES = 1024


class _Module:
    """A loaded variant. Every launch of it holds it."""

    def __init__(self, function: Any) -> None:
        self.function = function


class Launcher:
    def __init__(self, context: Context, streams: Streams, pool: Pool, capability: int) -> None:
        self._context = context
        self._streams = streams
        self._pool = pool
        self._capability = capability
        self._modules: dict[Source, _Module] = {}
        self._unused: list[Any] = []

    def _module(self, kernel: Kernel) -> _Module:
        self._modules[kernel.source] = module = self._modules.pop(kernel.source, None) or self._load(kernel)
        if len(self._modules) > _MAX_MODULES:
            del self._modules[next(iter(self._modules))]
        return module

    def _load(self, kernel: Kernel) -> _Module:
        call = self._context.call
        if unused := [self._unused.pop() for _ in range(len(self._unused))]:
            call(driver.cuCtxSynchronize)
            for handle in unused:
                call(driver.cuModuleUnload, handle)
        image = compiler.image(kernel.source, self._capability)
        try:
            handle = call(driver.cuModuleLoadData, image)
        except DeviceLostError:
            raise
        except DeviceError:
            handle = call(driver.cuModuleLoadData, compiler.image(kernel.source, self._capability, rebuild=True))
        module = _Module(call(driver.cuModuleGetFunction, handle, b"run"))
        weakref.finalize(module, self._unused.append, handle).atexit = False
        if kernel.shared_bytes > _STATIC_SHARED_BYTES:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, module.function, limit, kernel.shared_bytes)
        return module

    def kernel(self, kernel: Kernel) -> Launch:
        module, context, name = self._module(kernel), self._context, kernel.name
        function = module.function
        config = driver.CUlaunchConfig()
        config.gridDimZ = 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        if self._capability >= 90:
            # The kernel may start early, and waits for the one before by itself (common.cuh).
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        params = (ctypes.c_uint64 * (params_bytes(kernel.roles) // 8))()
        as_bytes = memoryview(params).cast("B")
        addresses, rest = as_bytes[: 8 * kernel.roles].cast("Q"), as_bytes[8 * kernel.roles :]
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(params))
        pointers_at, launch = ctypes.addressof(pointers), driver.cuLaunchKernelEx
        loaded = None

        def queue(
            stream: Stream, sizes: tuple[bytes, int, int], _: object, keep_alive: object = (pointers, module)
        ) -> None:
            nonlocal loaded
            if sizes is not loaded:
                loaded = None
                rest[:], config.gridDimX, config.gridDimY = sizes
                loaded = sizes
            config.hStream = stream.handle
            if status := launch(config, function, pointers_at, 0)[0]:
                context.fail(f"launching {name}", status)

        return self._launch(name, kernel.views, addresses, queue, (kernel.params(), kernel.blocks, kernel.batches))

    def blas(self, call: BlasCall) -> list[Launch]:
        """What cuBLASLt has no algorithm for goes to our own kernel, which is right for every product."""
        addresses = [0] * len(call.views)
        try:
            matmul = cublaslt.Matmul(call, self.session(self._streams.current()))
        except DeviceError:
            self._check_context()
            raise
        if not matmul.supported:
            return self._without_blas(pinned(call))

        def queue(stream: Stream, arguments: tuple[cublaslt.Sizes, BlasCall], buffers: Sequence[Buffer]) -> None:
            sizes, described = arguments
            try:
                done = matmul.run(stream.blas or self.session(stream), sizes, addresses, stream.address)
            except DeviceError:
                self._check_context()
                raise
            if not done:
                run_steps((launch, buffers) for launch in self._without_blas(described))

        return [self._launch(call.name, call.views, addresses, queue, (cublaslt.sizes_of(call), call))]

    def _without_blas(self, call: BlasCall) -> list[Launch]:
        return [self.kernel(kernel) for kernel in lower_gemm.small(call.as_gemm())]

    def _check_context(self) -> None:
        """cuBLASLt reports a lost context as a failure of its own. The driver tells the two apart."""
        self._context.call(driver.cuCtxSynchronize)

    def session(self, stream: Stream) -> cublaslt.Session:
        if stream.blas is None:
            workspace = self._pool.take(cublaslt.WORKSPACE_BYTES)
            stream.take(workspace.block)
            stream.blas = cublaslt.Session(workspace)
        session: cublaslt.Session = stream.blas
        return session

    def _launch(
        self, name: str, views: Sequence[Any], addresses: Any, queue: Callable[[Stream, Any, Any], None], sizes: Any
    ) -> Launch:
        """Checks the buffers' sizes, orders them on the current stream, fills in `addresses`, and queues the work."""
        present = {role: view for role, view in enumerate(views) if isinstance(view, View)}
        if any(view.bounds()[0] < 0 for view in present.values()):
            raise DeviceError(f"a view starts before its buffer: {views}")
        needs = tuple((role, view.slot, view.bounds()[1] * view.dtype.itemsize) for role, view in present.items())
        context, streams, current = self._context, self._streams, driver.cuCtxGetCurrent
        lock, ours = context.lock, context.address

        def run(buffers: Sequence[Buffer], arguments: tuple[Any, Any]) -> None:
            status, active = current()
            if status or int(active) != ours:
                if not status and not int(active) and context.ordinal == 0:
                    # CUDA's runtime would make this one current on a new thread too.
                    context.call(driver.cuCtxSetCurrent, context.handle)
                else:
                    with context:
                        return run(buffers, arguments)
            needs, sizes = arguments
            with lock:
                stream = streams.current()
                for i, slot, nbytes in needs:
                    block = buffers[slot].block
                    if block.nbytes < nbytes:
                        raise DeviceError(f"a view needs {nbytes:,} bytes of a buffer that has {block.nbytes:,}.")
                    if block.stream is not stream:
                        stream.take(block)
                    addresses[i] = block.address
                queue(stream, sizes, buffers)

        return Launch(name, run, (needs, sizes))
