"""Turns described work into functions that queue it. They are the hot path of every call."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cuda.bindings import driver

from ...core.errors import DeviceError, DeviceLostError
from ...core.view import View
from . import compiler, cublaslt
from .blas_plan import BlasCall
from .context import Context
from .kernel import Kernel, Source
from .memory import Buffer, Pool
from .streams import Stream, Streams

Step: TypeAlias = Callable[[Sequence[Buffer]], None]

_STATIC_SHARED_BYTES = 48 << 10
# Each base that a caller supplies is a variant of its own, so their number has no end.
_MAX_MODULES = 1024


class _Module:
    """A loaded variant. Every step that launches it holds it."""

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

    def kernel(self, kernel: Kernel) -> Step:
        module, params, context = self._module(kernel), kernel.params(), self._context
        function = module.function
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = kernel.blocks, kernel.batches, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        if self._capability >= 90:
            # The kernel may start early, and waits for the one before by itself (common.cuh).
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(params))
        arguments, launch = ctypes.addressof(pointers), driver.cuLaunchKernelEx

        def queue(stream: Stream, keep_alive: object = (pointers, module)) -> None:
            config.hStream = stream.handle
            if status := launch(config, function, arguments, 0)[0]:
                context.fail(f"launching {kernel.name}", status)

        return self._step(kernel.views, memoryview(params.data).cast("B").cast("Q"), queue)

    def blas(self, call: BlasCall) -> Step | None:
        """None if cuBLASLt has no algorithm for it."""
        try:
            matmul, addresses = cublaslt.Matmul(call, self.session(self._streams.current())), [0] * len(call.views)
        except DeviceError:
            self._check_context()
            raise

        def queue(stream: Stream) -> None:
            try:
                matmul.run(stream.blas or self.session(stream), addresses, stream.address)
            except DeviceError:
                self._check_context()
                raise

        return self._step(call.views, addresses, queue) if matmul.supported else None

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

    def _step(self, views: Sequence[View | None], addresses: Any, queue: Callable[[Stream], None]) -> Step:
        """Checks the buffers' sizes, orders them on the current stream, fills in `addresses`, and queues the work."""
        needs = [(i, view.slot, view.bounds()[1] * view.dtype.itemsize) for i, view in enumerate(views) if view]
        if any(view.bounds()[0] < 0 for view in views if view):
            raise DeviceError(f"a view starts before its buffer: {views}")
        context, streams, current = self._context, self._streams, driver.cuCtxGetCurrent
        lock, ours = context.lock, context.address

        def run(buffers: Sequence[Buffer]) -> None:
            status, active = current()
            if status or int(active) != ours:
                if not status and not int(active) and context.ordinal == 0:
                    # CUDA's runtime would make this one current on a new thread too.
                    context.call(driver.cuCtxSetCurrent, context.handle)
                else:
                    with context:
                        return run(buffers)
            with lock:
                stream = streams.current()
                for i, slot, nbytes in needs:
                    block = buffers[slot].block
                    if block.nbytes < nbytes:
                        raise DeviceError(f"a view needs {nbytes:,} bytes of a buffer that has {block.nbytes:,}.")
                    if block.stream is not stream:
                        stream.take(block)
                    addresses[i] = block.address
                queue(stream)

        return run
