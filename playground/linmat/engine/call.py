"""The fast half of a call: find its `Prepared`, gather the buffers, launch, and answer in the caller's kind.

Small calls spend their time here, so the usual ones avoid further function calls where they can.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends.protocol import Backend, Buffer
from ..core import ram
from ..core.dtypes import as_dtype, bfloat16, to_numpy
from ..core.errors import ArgumentError, DeviceError
from ..core.view import View
from ..plan.operation import Operation
from . import array, gpu_tensors, host, profiling, recording
from .device import Device, DeviceLike, best, chosen, resolve
from .prepared import Prepared, Program, prepare
from .profiling import Report
from .storage import Storage, download, require_alive, require_blocking, upload

_ndarray = np.ndarray


def call(
    op: Operation,
    operands: Sequence[Any],
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
    like: int | None = None,
    report: Report | None = None,
    make_out: Callable[[View], Any] | None = None,
) -> Any:
    """Runs `op`. If `like` is given, that operand alone decides the kind of the result.

    `report` is filled in. `make_out` supplies a missing `out`, once the result's shape and dtype are known.
    """
    Array = array.Array
    place = None if device is None else resolve(device)
    keys: list[Any] = []
    buffers: list[Any] = []
    resident = None  # The backend of the operands that are Arrays.
    unusual = False
    for x in operands:
        if x is None:
            keys.append(None)
        elif type(x) is Array:
            keys.append(x._view)
            storage = x._storage
            if storage.backend is not resident:
                if place is not None:
                    _agree(op, place, storage.device)
                    _require_alive(operands)
                place, resident = storage.device, storage.backend
            x = storage.buffer
        elif type(x) is _ndarray and x.dtype.kind == "f":
            keys.append((x.dtype, x.shape, x.strides, x.flags.aligned))
        elif gpu_tensors.is_gpu_tensor(x):
            return gpu_tensors.call(op, operands, out, out_dtype, device, like, report)
        else:
            if out is None and like is None and host.is_dask(x):
                from ..interop import dask_arrays

                if dask_arrays.takes(op, operands[0]):
                    return dask_arrays.call(op, operands, out_dtype, device)
            x, key = host.coerce(x, f"{op.name}: {op.operand_names[len(keys)]}")
            keys.append(key)
            unusual = True
        buffers.append(x)

    target: Any
    if out is None:
        target = out_key = None
        to_host = resident is None if like is None else type(operands[like]) is not Array
    elif isinstance(out, Array):
        target, out_key, to_host = out._storage, out._view, False
        if target.readonly:
            raise ArgumentError(f"{op.name}: out is read-only.")
        if target.backend is not resident:
            _agree(op, place, target.device)
            _require_alive((*operands, out))
            place, resident = target.device, target.backend
    elif gpu_tensors.is_gpu_tensor(out):
        return gpu_tensors.call(op, operands, out, out_dtype, device, like, report)
    else:
        (target, out_key), to_host = _host_out(op, out), True

    firm = True
    if place is None and (place := chosen()) is None:
        place, firm = best(), False
        if place.kind != "cpu" and not place.backend.can_block():
            place = resolve("cpu")
    dtype = None if out_dtype is None else as_dtype(out_dtype)
    prepared = prepare(op, tuple(keys), out_key, dtype, place, firm)
    backend = prepared.backend
    if backend.lost or (resident is not None and resident is not backend):
        _require_alive((*operands, out))
        prepare.cache_clear()
        prepared = prepare(op, tuple(keys), out_key, dtype, place, firm)
        backend = prepared.backend
    if make_out is not None and out is None:
        return call(op, operands, make_out(prepared.fresh), out_dtype, device, None, report)

    record = recording.current() if recording.active else None
    as_torch = False
    if to_host:
        if record:
            recording.refuse(f"{op.name} with its result on the host")
        if not backend.host_memory:
            require_blocking(backend, op.name)
        if out is None:
            as_torch = unusual and any(map(host.is_torch, operands if like is None else [operands[like]]))
            if prepared.fresh.dtype is bfloat16 and not as_torch:
                to_numpy(bfloat16)

    if record:
        for slot, x in enumerate(operands):
            if x is not None and type(x) is not Array:
                record.watch(buffers[slot], f"{op.name}: {op.operand_names[slot]}")
    for slot, packing in prepared.staged:
        if packing is None:
            buffers[slot] = host.span(buffers[slot])
        else:
            packed = packing.pack(buffers[slot])
            buffers[slot] = packed if backend.host_memory else upload(backend, packed)
    if prepared.writes_out:
        buffer = host.span(target) if to_host else target.buffer
        program = prepared.program(_overlap(prepared, buffers, buffer))
    else:
        buffer = backend.allocate(prepared.nbytes)
        program = prepared.apart or prepared.program("apart")
    buffers.append(buffer)
    if program.scratch:
        buffers += [backend.allocate(x) if type(x) is int else x for x in program.scratch]
    if out is not None:
        if not to_host:
            target.mirror = target.checked_signs = None
            if record:
                target.share()
        elif target is not out:
            host.note_write(out)
    if report is not None:
        report.placement = prepared.device.name
    if record:
        record.add(backend, [(launch, buffers) for launch in program.launches], [buffer] if out is not None else [])
    elif profiling.active or report is not None:
        _launch_timed(prepared, program, buffers, report)
    else:
        for launch in program.launches:
            launch.run(buffers)

    if prepared.writes_out:
        return out
    result = prepared.fresh
    if not to_host:
        storage = Storage(prepared.device, backend, buffer, prepared.nbytes)
        if record:
            record.made.add(storage)
        return Array(storage, result)
    if backend.host_memory:
        bits = _ndarray(result.shape, result.dtype.storage, buffer)
    else:
        bits = ram.empty(result.shape, result.dtype.storage)
        download(backend, buffer, 0, bits)
    if out is not None:
        target[...] = bits
        return out
    if as_torch:
        return host.to_torch(bits, result.dtype)
    return bits.view(to_numpy(bfloat16)) if result.dtype is bfloat16 else bits


def _agree(op: Operation, place: Device | None, other: Device) -> None:
    if place is not None and place is not other:
        raise DeviceError(f"{op.name} was given two devices, {place} and {other}. Move an array with .to(device).")


def _require_alive(operands: Sequence[Any]) -> None:
    for x in operands:
        if isinstance(x, array.Array):
            require_alive(x._storage)


def _host_out(op: Operation, out: Any) -> tuple[Any, Any]:
    """The NumPy array behind `out`, and its key."""
    if type(out) is _ndarray and out.dtype.kind == "f":
        target, key = out, (out.dtype, out.shape, out.strides, out.flags.aligned)
    elif isinstance(out, _ndarray) or host.is_torch(out):
        target, key = host.coerce(out, f"{op.name}: out")
    else:
        raise ArgumentError(f"{op.name}: out must be an Array or a NumPy array, not {type(out).__name__}.")
    if not target.flags.writeable:
        raise ArgumentError(f"{op.name}: out is read-only.")
    return target, key


def distance(backend: Backend, x: Buffer, y: Buffer) -> int | None:
    """The bytes from the start of `y` to that of `x` if the two overlap, and None if not."""
    if x is y:
        return 0
    if backend.host_memory:
        return int(x.ctypes.data - y.ctypes.data) if np.may_share_memory(x, y) else None
    apart: int | None = x.distance(y)
    return apart


def _overlap(prepared: Prepared, inputs: Sequence[Buffer], out: Buffer) -> str:
    overlap = "apart"
    for slot, x in enumerate(inputs):
        if x is not None and (shift := distance(prepared.backend, x, out)) is not None:
            if shift or slot or not prepared.same_as_first:
                return "tangled"
            overlap = "same"
    return overlap


def _launch_timed(prepared: Prepared, program: Program, buffers: Sequence[Buffer], report: Report | None) -> None:
    if program.launches:
        with prepared.backend.timed() as timer:
            for launch in program.launches:
                launch.run(buffers)
        if report is not None:
            report.timer = timer
        kernel = "+".join(dict.fromkeys(launch.kernel for launch in program.launches))
        profiling.record_call(profiling.Call(prepared.op.name, kernel, prepared.device, timer))
