"""Sharing host and CUDA memory through DLPack.

NumPy makes and frees our capsules, and we correct what it cannot know: bfloat16, and addresses on a GPU.
"""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..core.dtypes import bfloat16, bool_, float16, float32, float64, int32
from ..core.errors import ArgumentError, DeviceError, DTypeError, ExportError
from ..core.promotion import Origin
from ..engine import host, memory, recording
from ..engine.array import Array
from ..engine.gpu_tensors import cuda_backend, over_cuda
from . import capsule
from .capsule import BFLOAT, BOOL, CPU, CUDA, CUDA_MANAGED, FLOAT, INT, UINT

_DTYPES = {
    (FLOAT, 16, 1): float16,
    (FLOAT, 32, 1): float32,
    (FLOAT, 64, 1): float64,
    (BFLOAT, 16, 1): bfloat16,
    (INT, 32, 1): int32,
    (BOOL, 8, 1): bool_,
}


def from_dlpack(x: Any) -> Array:
    """An `Array` that shares the memory of `x`, which is on the CPU or on CUDA and holds floats, int32 or bool."""
    if isinstance(x, Array):
        return x[...]
    if not hasattr(x, "__dlpack__"):
        raise ArgumentError(f"from_dlpack: {type(x).__name__} does not support DLPack; lm.asarray copies any data.")
    host.require_no_gradient(x, "from_dlpack: x")
    kind, ordinal = x.__dlpack_device__()
    if kind in (CUDA, CUDA_MANAGED):
        return _from_cuda(x, ordinal)
    if kind != CPU and not host.is_torch(x):  # PyTorch's pinned tensors name a device of their own.
        raise DeviceError(f"from_dlpack: x is on DLPack device type {int(kind)}; only CPU and CUDA memory is shared.")
    return _from_host(x)


class _AsBits:
    """A producer as NumPy should see it."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.was_bfloat16 = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0

    def __dlpack__(self, **request: Any) -> Any:
        exported = self._producer.__dlpack__(**request)
        tensor, _ = capsule.contents(exported)
        if (tensor.code, tensor.bits) == (BFLOAT, 16):
            tensor.code, self.was_bfloat16 = UINT, True
        return exported


def _from_host(x: Any) -> Array:
    producer = _AsBits(x)
    try:
        # These two skip the exchange, which refuses some of their arrays and in old versions drops write access.
        values = x if isinstance(x, np.ndarray) or host.is_torch(x) else np.from_dlpack(producer)
    except (BufferError, RuntimeError) as error:
        raise DTypeError(f"from_dlpack: x cannot be shared: {error}") from None
    values, form = host.coerce(values, "from_dlpack: x")
    if producer.was_bfloat16:
        form = form._replace(element=host.BFLOAT16_BITS)
    kind = host.kind_of(form.element, "from_dlpack: x")
    view = host.shared_view(form, kind.dtype) if kind.origin is Origin.HOST else None
    if not view:
        raise DTypeError(
            f"from_dlpack shares aligned floats, int32 and bool in this machine's byte order, and x has "
            f"{values.dtype!r} with strides {values.strides}. lm.asarray converts it."
        )
    buffer = host.span(values)
    return memory.borrowed(buffer, buffer.nbytes, view, readonly=not values.flags.writeable)


def _from_cuda(x: Any, ordinal: int) -> Array:
    if host.is_torch(x) and x.is_neg():
        raise ArgumentError("from_dlpack: x is negated lazily, which DLPack cannot say. Pass x.resolve_neg().")
    # The producer makes this stream wait for its own.
    stream = cuda_backend(ordinal).sharing.stream
    # PyTorch exports a tensor only while its card is the current one.
    on_its_card = sys.modules["torch"].cuda.device(ordinal) if host.is_torch(x) else nullcontext()
    try:
        with on_its_card:
            try:
                exported = x.__dlpack__(stream=stream, max_version=(1, 0))
            except TypeError:
                exported = x.__dlpack__(stream=stream)
    except BufferError as error:
        raise ArgumentError(f"the {type(x).__name__} cannot be shared: {error}") from None
    tensor, readonly = capsule.contents(exported)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    # The capsule stays unconsumed, so that dropping it runs the producer's deleter.
    return over_cuda(ordinal, address, dtype, shape, strides, exported, readonly=readonly)


def device_of(x: Array) -> tuple[int, int]:
    backend: Any = memory.backend_of(x)
    if backend.host_memory:
        return CPU, 0
    if not hasattr(backend, "sharing"):
        raise ExportError(f'an Array on {x.device} cannot be shared through DLPack. Use .to("cpu") or .numpy().')
    return CUDA, backend.sharing.ordinal


class _StandIn(np.ndarray[Any, Any]):
    """A NumPy array of the right shape and dtype for the capsule, which keeps the real memory alive."""

    owner: Array


def export(x: Array, request: dict[str, Any]) -> Any:
    recording.refuse("an export through DLPack")
    place = request.get("dl_device") and tuple(request["dl_device"])
    version = {"max_version": request.get("max_version")} if "max_version" in request else {}
    if place == (CPU, 0) and not memory.backend_of(x).host_memory and request.get("copy") is not False:
        exported = export(x.to("cpu"), version)
        capsule.mark_as_copy(exported)
        return exported
    kind, ordinal = device_of(x)
    if place not in (None, (kind, ordinal)):
        raise ExportError(f"an Array on {x.device} cannot be shared with DLPack device {place}.")
    if kind == CPU:
        exported = x._view.over(memory.lend(x)).__dlpack__(**request)
    elif request.get("copy"):
        exported = _export_cuda(x.copy(), ordinal, request.get("stream"), version)
        capsule.mark_as_copy(exported)
    else:
        exported = _export_cuda(x, ordinal, request.get("stream"), version)
    if x.dtype is bfloat16:
        capsule.contents(exported)[0].code = BFLOAT
    return exported


def _export_cuda(x: Array, ordinal: int, stream: Any, version: dict[str, Any]) -> Any:
    if stream is not None and (not isinstance(stream, int | np.integer) or stream < -1):
        raise ArgumentError(f"__dlpack__: stream is {stream!r} but must be None, -1 or a CUDA stream as an integer.")
    buffer, view = memory.lend(x), x._view
    stand_in = _StandIn(view.shape, view.dtype.storage, bytearray(8), strides=(0,) * view.ndim)
    stand_in.owner = x
    stand_in.flags.writeable = not memory.is_readonly(x)
    exported = np.ndarray.__dlpack__(stand_in, **version)
    tensor, _ = capsule.contents(exported)
    backend: Any = memory.backend_of(x)
    address = backend.sharing.lend(buffer, stream and int(stream)) + view.offset * view.dtype.itemsize
    tensor.data = address if view.size else None
    tensor.device_type, tensor.device_id = CUDA, ordinal
    for axis, step in enumerate(view.strides if tensor.strides else ()):
        tensor.strides[axis] = step
    return exported
