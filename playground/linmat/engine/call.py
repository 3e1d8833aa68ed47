"""The fast half of a call: describe the operands, find the plan, stage host data, launch, and answer.

Small calls spend their time here, so the usual ones take few steps, and those avoid further function calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends.protocol import Buffer
from ..core import ram
from ..core.dtypes import DType, NDArray, as_dtype, bfloat16, to_numpy
from ..core.errors import ArgumentError, DeviceError
from ..core.view import View
from ..plan.operation import Operation
from . import gpu_tensors, hooks, host, plan_cache, profiling, recording
from .array import Array
from .device import Device, DeviceLike, best, chosen, resolve
from .plan_cache import plan_for
from .planning import Aliases, Plan
from .profiling import Report
from .storage import Storage, download, extent_of, overlap, require_alive, require_blocking, upload

_ndarray = np.ndarray
_NUMBERS = (float, int, bool)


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
    keys, buffers, home, plain = _describe(op, operands)
    if not plain or (out is not None and type(out) not in (Array, _ndarray)):
        if any(map(gpu_tensors.is_gpu_tensor, (*operands, out))):
            return gpu_tensors.call(call, op, operands, out, out_dtype, device, like, report)
        if out is None and like is None and any(map(host.is_dask, operands)) and hooks.dask_takes(op, operands[0]):
            return hooks.dask_call(op, operands, out_dtype, device)
        _coerce(op, keys, buffers)

    if out is None:
        target = out_key = None
        aliases: Aliases = ()
        to_host = home is None if like is None else type(operands[like]) is not Array
    else:
        target, out_key, aliases = _describe_out(op, out, operands, buffers)
        to_host = type(out) is not Array
        home = home if to_host else _joined(op, home, target)
    plan = _find_plan(op, tuple(keys), out_key, out_dtype, device, home, aliases)
    if make_out is not None and out is None:
        return call(op, operands, make_out(plan.result), out_dtype, device, None, report)

    record = recording.current() if recording.active else None
    as_torch = not plain and any(map(host.is_torch, operands if like is None else [operands[like]]))
    if to_host and (record or not plan.backend.host_memory or plan.result.dtype is bfloat16):
        _require_host_answer(op, plan, as_numpy=out is None and not as_torch)
    if record:
        _watch(record, op, operands, buffers)
    if plan.staged:
        _stage(plan, buffers)
    buffer = _launch(op, plan, buffers, out, target, record, report)

    if plan.writes_out:
        answer = out
    elif to_host:
        answer = _on_host(plan, plan.result, buffer, out, target, as_torch)
    else:
        answer = Array(Storage(plan.device, plan.backend, buffer, plan.nbytes), plan.result)
        if record:
            record.made.add(answer._storage)
    return (answer, *_further_results(plan, buffers, to_host, as_torch)) if plan.further_results else answer


def _describe(op: Operation, operands: Sequence[Any]) -> tuple[list[Any], list[Any], Storage | None, bool]:
    """Each operand's key and buffer, the storage of an `Array` among them, and whether all were of the usual kinds.

    One of another kind is left as its own buffer, with no key.
    """
    keys: list[Any] = []
    buffers: list[Any] = []
    home = None
    plain = True
    for x in operands:
        kind = type(x)
        if kind is Array:
            keys.append(x._view)
            storage = x._storage
            if home is None:
                home = storage
            elif storage.backend is not home.backend:
                _joined(op, home, storage)
            x = storage.buffer
        elif x is None:
            keys.append(None)
        elif kind is _ndarray and x.dtype.kind == "f":
            keys.append((x.dtype, x.shape, x.strides, x.flags.aligned))
        elif kind in _NUMBERS and hasattr(op, "takes_numbers"):
            # -0.0 equals 0.0, and only its text tells it apart.
            keys.append((kind, x) if x else (kind, x, str(x)))
            x = None
        else:
            keys.append(None)
            plain = False
        buffers.append(x)
    return keys, buffers, home, plain


def _coerce(op: Operation, keys: list[Any], buffers: list[Any]) -> None:
    """Makes NumPy arrays of the operands that `_describe` left."""
    for slot, x in enumerate(buffers):
        if keys[slot] is None and x is not None:
            buffers[slot], keys[slot] = host.coerce(x, _name_of(op, slot))


def _name_of(op: Operation, slot: int) -> str:
    return f"{op.name}: {op.signature.operands[slot].name}"


def _joined(op: Operation, home: Storage | None, other: Storage) -> Storage:
    """Requires that two arrays of one call are on one opened device."""
    if home is not None and home.backend is not other.backend:
        _require_same(op, home.device, other.device)
        require_alive(home)
        require_alive(other)
    return other


def _require_same(op: Operation, first: Device, second: Device) -> None:
    if first is not second:
        raise DeviceError(f"{op.name} was given two devices, {first} and {second}. Move an array with .to(device).")


def _describe_out(op: Operation, out: Any, operands: Sequence[Any], buffers: Sequence[Any]) -> tuple[Any, Any, Aliases]:
    """The storage or the NumPy array behind `out`, its key, and the operands that overlap it."""
    target: Any
    key: Any
    if type(out) is Array:
        target, key, readonly = out._storage, out._view, out._storage.readonly
    else:
        if type(out) is _ndarray and out.dtype.kind == "f":
            target, key = out, (out.dtype, out.shape, out.strides, out.flags.aligned)
        elif isinstance(out, _ndarray) or host.is_torch(out):
            target, key = host.coerce(out, f"{op.name}: out")
        else:
            raise ArgumentError(f"{op.name}: out must be an Array or a NumPy array, not {type(out).__name__}.")
        readonly = not target.flags.writeable
    if readonly:
        raise ArgumentError(f"{op.name}: out is read-only.")
    if type(out) is Array and not target.backend.host_memory:
        return target, key, _aliases_on_gpu(target, operands)
    return target, key, _aliases_on_host(target.buffer if type(out) is Array else target, buffers)


def _aliases_on_gpu(out: Storage, operands: Sequence[Any]) -> Aliases:
    aliases: Aliases = ()
    for slot, x in enumerate(operands):
        if type(x) is Array:
            storage = x._storage
            if storage is out:
                aliases += ((slot, True),)
            elif (storage.shared or out.shared) and overlap(storage.extent, out.extent):
                aliases += ((slot, storage.extent[0] == out.extent[0]),)
    return aliases


def _aliases_on_host(out: NDArray, buffers: Sequence[Any]) -> Aliases:
    aliases: Aliases = ()
    for slot, x in enumerate(buffers):
        if x is out:
            aliases += ((slot, True),)
        elif isinstance(x, _ndarray) and np.may_share_memory(x, out):
            aliases += ((slot, extent_of(host.span(x))[0] == extent_of(host.span(out))[0]),)
    return aliases


def _find_plan(
    op: Operation,
    keys: tuple[Any, ...],
    out_key: Any,
    out_dtype: Any,
    device: DeviceLike,
    home: Storage | None,
    aliases: Aliases,
) -> Plan:
    """The plan for the device of the `Array`s, else the one that was chosen, else the best one."""
    place: Device | None
    if home is None:
        place = chosen(device)
    else:
        place = home.device
        if device is not None:
            _require_same(op, resolve(device), place)
    is_chosen = place is not None
    if place is None:
        place = best()
        if place.kind != "cpu" and not place.backend.can_block():
            place = resolve("cpu")
    if out_dtype is not None and type(out_dtype) is not DType:
        out_dtype = as_dtype(out_dtype, exact=True)
    plan = plan_for(op, keys, out_key, out_dtype, place, is_chosen, aliases)
    if plan.backend.lost or (home is not None and home.backend is not plan.backend):
        if home is not None:
            require_alive(home)
        plan_cache.clear()
        plan = plan_for(op, keys, out_key, out_dtype, place, is_chosen, aliases)
    return plan


def _require_host_answer(op: Operation, plan: Plan, as_numpy: bool) -> None:
    """Refuses, before any work, a call whose result could not reach the host."""
    recording.refuse(f"{op.name} with its result on the host")
    require_blocking(plan.backend, op.name)
    if as_numpy:
        to_numpy(plan.result.dtype)


def _watch(record: recording.Recording, op: Operation, operands: Sequence[Any], buffers: Sequence[Any]) -> None:
    for slot, x in enumerate(operands):
        if buffers[slot] is not None and type(x) is not Array:
            record.watch(buffers[slot], _name_of(op, slot))


def _stage(plan: Plan, buffers: list[Any]) -> None:
    backend = plan.backend
    for slot, packing in plan.staged:
        if packing is None:
            buffers[slot] = host.span(buffers[slot])
        else:
            packed = packing.pack(buffers[slot])
            buffers[slot] = packed if backend.host_memory else upload(backend, packed)


def _launch(
    op: Operation,
    plan: Plan,
    buffers: list[Any],
    out: Any,
    target: Any,
    record: recording.Recording | None,
    report: Report | None,
) -> Buffer:
    """Adds the result's buffer and the scratch ones to `buffers`, and runs or records the work. Gives the first."""
    backend = plan.backend
    if not plan.writes_out:
        buffer = backend.allocate(plan.nbytes)
    else:
        buffer = target.buffer if type(out) is Array else host.span(target)
    buffers.append(buffer)
    if plan.scratch:
        buffers += [backend.allocate(x) if type(x) is int else x for x in plan.scratch]
    if type(out) is Array:
        target.forget()
    elif target is not out:
        host.note_write(out)

    if not (record or report or profiling.active):
        for _, run, arguments in plan.launches:
            run(buffers, arguments)
        return buffer
    steps = [(launch, buffers) for launch in plan.launches]
    if report:
        report.placement = plan.device.name
    if record:
        record.add(backend, steps, [] if out is None else [target])
    else:
        profiling.run(op.name, plan.device, backend, steps, report)
    return buffer


def _on_host(plan: Plan, result: View, buffer: Buffer, out: Any, target: Any, as_torch: bool) -> Any:
    """A result that lies in a dense buffer, in `out` or as NumPy or PyTorch."""
    dtype = result.dtype
    if plan.backend.host_memory:
        bits = _ndarray(result.shape, dtype.storage, buffer)
    else:
        bits = ram.empty(result.shape, dtype.storage)
        download(plan.backend, buffer, 0, bits)
    if out is not None:
        target[...] = bits
        return out
    if as_torch:
        return host.to_torch(bits, dtype)
    return bits.view(to_numpy(bfloat16)) if dtype is bfloat16 else bits


def _further_results(plan: Plan, buffers: Sequence[Buffer], to_host: bool, as_torch: bool) -> list[Any]:
    views = plan.further_results
    if to_host:
        return [_on_host(plan, view, buffers[view.slot], None, None, as_torch) for view in views]
    storages = [Storage(plan.device, plan.backend, buffers[view.slot], view.nbytes) for view in views]
    if record := recording.current():
        record.made.update(storages)
    return [Array(storage, view._replace(slot=0)) for storage, view in zip(storages, views, strict=True)]
