"""Sharing host and CUDA memory through DLPack.

NumPy makes and frees our capsules, and we correct what it cannot know: bfloat16, and addresses on a GPU.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ..core.dtypes import DType, bfloat16, float16, float32, float64, int32
from ..core.errors import ArgumentError, DeviceError, DTypeError, ExportError
from ..core.view import Shape, View
from ..engine import array, host, recording
from ..engine.device import resolve
from ..engine.storage import Storage, require_alive
from . import capsule
from .capsule import BFLOAT, CPU, CUDA, CUDA_MANAGED, FLOAT, UINT

_DTYPES = {(FLOAT, 16, 1): float16, (FLOAT, 32, 1): float32, (FLOAT, 64, 1): float64, (BFLOAT, 16, 1): bfloat16}


def from_dlpack(x: Any) -> array.Array:
    """An `Array` that shares the memory of `x`, which is on the CPU or on CUDA and has a float dtype."""
    if isinstance(x, array.Array):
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


def _from_host(x: Any) -> array.Array:
    producer = _AsBits(x)
    try:
        # These two skip the exchange, which refuses some of their arrays and in old versions drops write access.
        values = x if isinstance(x, np.ndarray) or host.is_torch(x) else np.from_dlpack(producer)
    except (BufferError, RuntimeError) as error:
        raise DTypeError(f"from_dlpack: x cannot be shared: {error}") from None
    values, form = host.coerce(values, "from_dlpack: x")
    if producer.was_bfloat16:
        form = form._replace(element=host.BFLOAT16_BITS)
    dtype = form.dtype("from_dlpack: x")
    view = dtype and host.shared_view(form, dtype)
    if not view:
        raise DTypeError(
            f"from_dlpack shares aligned floats in this machine's byte order, and x has {values.dtype!r} "
            f"with strides {values.strides}. lm.asarray converts it."
        )
    cpu, memory = resolve("cpu"), host.span(values)
    return array.Array(Storage(cpu, cpu.backend, memory, memory.nbytes, readonly=not values.flags.writeable), view)


def cuda_backend(ordinal: int) -> Any:
    return resolve(f"cuda:{ordinal}").backend


def _from_cuda(x: Any, ordinal: int) -> array.Array:
    if host.is_torch(x) and x.is_neg():
        raise ArgumentError("from_dlpack: x is negated lazily, which DLPack cannot say. Pass x.resolve_neg().")
    # The producer makes this stream wait for its own.
    stream = cuda_backend(ordinal).sharing.stream
    try:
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
    # The capsule stays unconsumed, so that dropping it runs the producer's deleter.
    return over_cuda(
        ordinal, (tensor.data or 0) + tensor.byte_offset, dtype, shape, strides, exported, readonly=readonly
    )


def over_cuda(
    ordinal: int,
    address: int,
    dtype: DType | None,
    shape: Shape,
    strides: Shape | None,
    owner: object,
    *,
    readonly: bool = False,
    for_one_call: bool = False,
) -> array.Array:
    """An `Array` over the memory of `owner`, whose first element is at `address`."""
    if dtype is None or address % dtype.itemsize:
        raise DTypeError("a GPU tensor must hold aligned float32, float16, bfloat16 or float64 to be shared.")
    view, below, nbytes = _placed(dtype, shape, strides, address % 256)
    device = resolve(f"cuda:{ordinal}")
    backend: Any = device.backend
    buffer = backend.sharing.borrow(address - below, nbytes, owner, for_one_call=for_one_call)
    storage = Storage(device, backend, buffer, nbytes, readonly)
    storage.share()
    return array.Array(storage, view)


@lru_cache(maxsize=1024)
def _placed(dtype: DType, shape: Shape, strides: Shape | None, misalignment: int) -> tuple[View, int, int]:
    """The view from the 256-byte boundary before the data, the bytes below its first element, and all its bytes."""
    view = View.dense(dtype, shape) if strides is None else View(dtype, shape, strides)
    low, high = (index * dtype.itemsize for index in view.bounds())
    return view._replace(offset=((misalignment + low) % 256 - low) // dtype.itemsize), -low, high - low


def device_of(x: array.Array) -> tuple[int, int]:
    backend: Any = x._storage.backend
    if backend.host_memory:
        return CPU, 0
    if not hasattr(backend, "sharing"):
        raise ExportError(f'an Array on {x.device} cannot be shared through DLPack. Use .to("cpu") or .numpy().')
    return CUDA, backend.sharing.ordinal


class _StandIn(np.ndarray[Any, Any]):
    """A NumPy array of the right shape and dtype for the capsule, which keeps the real memory alive."""

    storage: Storage


def export(x: array.Array, request: dict[str, Any]) -> Any:
    recording.refuse("an export through DLPack")
    place = request.get("dl_device") and tuple(request["dl_device"])
    version = {"max_version": request.get("max_version")} if "max_version" in request else {}
    if place == (CPU, 0) and not x._storage.backend.host_memory and request.get("copy") is not False:
        exported = export(x.to("cpu"), version)
        capsule.mark_as_copy(exported)
        return exported
    kind, ordinal = device_of(x)
    if place not in (None, (kind, ordinal)):
        raise ExportError(f"an Array on {x.device} cannot be shared with DLPack device {place}.")
    if kind == CPU:
        exported = x._view.over(x._storage.buffer).__dlpack__(**request)
    elif request.get("copy"):
        exported = _export_cuda(x.copy(), ordinal, request.get("stream"), version)
        capsule.mark_as_copy(exported)
    else:
        exported = _export_cuda(x, ordinal, request.get("stream"), version)
    if x.dtype is bfloat16:
        capsule.contents(exported)[0].code = BFLOAT
    return exported


def _export_cuda(x: array.Array, ordinal: int, stream: Any, version: dict[str, Any]) -> Any:
    if x.dtype is int32:
        raise ExportError("ids on a GPU cannot be shared, because they are checked on the host. Use .numpy().")
    if stream is not None and (not isinstance(stream, int | np.integer) or stream < -1):
        raise ArgumentError(f"__dlpack__: stream is {stream!r} but must be None, -1 or a CUDA stream as an integer.")
    storage, view = x._storage, x._view
    require_alive(storage)
    stand_in = _StandIn(view.shape, view.dtype.storage, bytearray(8), strides=(0,) * view.ndim)
    stand_in.storage, stand_in.flags.writeable = storage, not storage.readonly
    exported = np.ndarray.__dlpack__(stand_in, **version)
    tensor, _ = capsule.contents(exported)
    backend: Any = storage.backend
    storage.share()
    address = backend.sharing.lend(storage.buffer, stream and int(stream)) + view.offset * view.dtype.itemsize
    tensor.data, tensor.device_type, tensor.device_id = address if view.size else None, CUDA, ordinal
    for axis, step in enumerate(view.strides if tensor.strides else ()):
        tensor.strides[axis] = step
    return exported
