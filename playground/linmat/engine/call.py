"""The fast half of a call: describe the operands, find the plan, stage host data, launch, and answer.

Small calls spend their time here, so the usual ones take few steps, and those avoid further function calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends.protocol import Backend, Buffer
from ..core import ram
from ..core.dtypes import DType, NDArray, as_dtype, bfloat16, to_numpy
from ..core.errors import ArgumentError, DeviceError
from ..core.view import View
from ..plan.operation import Operation
from . import gpu_tensors, hooks, host, plan_cache, profiling, recording
from .array import Array
from .device import Device, DeviceLike, best, chosen, resolve
from .plan_cache import plan_for, plans
from .planning import Aliases, FlatPlan, Plan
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

    target: Any
    if out is None:
        target = out_key = None
        aliases: Aliases = ()
        to_host = home is None if like is None else type(operands[like]) is not Array
    else:
        target, out_key, aliases = _describe_out(op, out, operands, buffers)
        to_host = type(out) is not Array
        if not to_host and (home is None or home.backend is not target.backend):
            home = _joined(op, home, target)
    place, is_chosen = (home.device, True) if home is not None and device is None else _place(op, device, home)
    if out_dtype is not None and type(out_dtype) is not DType:
        out_dtype = as_dtype(out_dtype, exact=True)
    key = op, tuple(keys), out_key, out_dtype, place, is_chosen, aliases
    plan = plans.get(key) or plan_for(key)
    backend: Backend = plan[1]
    if backend.lost or (home is not None and home.backend is not backend):
        plan = _after_a_loss(key, home)
    place, backend, result, nbytes, staged, writes_out, launches, scratch, further_results, may_fault = plan
    if make_out is not None and out is None:
        return call(op, operands, make_out(result), out_dtype, device, None, report)

    record = recording.current() if recording.active else None
    as_torch = not plain and any(map(host.is_torch, operands if like is None else [operands[like]]))
    if to_host and (record or not backend.host_memory or result.dtype is bfloat16):
        _require_host_answer(op, backend, result, as_numpy=out is None and not as_torch)
    if record:
        _watch(record, op, operands, buffers)
    if staged:
        _stage(backend, staged, buffers)
    buffer = backend.allocate(nbytes) if not writes_out else host.span(target) if to_host else target.buffer
    buffers.append(buffer)
    if scratch:
        buffers += [backend.allocate(x) if type(x) is int else x for x in scratch]
    if type(out) is Array:
        target.forget()
    elif target is not out:
        host.note_write(out)

    if record or report or profiling.active:
        _launch_observed(op, Plan.of(plan), buffers, target, record, report)
    else:
        for _, run, arguments in launches:
            run(buffers, arguments)
    if may_fault:
        recording.expect_faults(backend)

    if writes_out:
        answer = out
    elif to_host:
        answer = _on_host(backend, result, buffer, out, target, as_torch)
    else:
        answer = Array(Storage(place, backend, buffer, nbytes), result)
        if record:
            record.made.add(answer._storage)
    return (answer, *_further_results(Plan(*plan), buffers, to_host, as_torch)) if further_results else answer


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
    if type(out) is Array:
        storage = out._storage
        if storage.readonly:
            raise ArgumentError(f"{op.name}: out is read-only.")
        return storage, out._view, _aliases_in_storage(storage, operands, buffers)
    key: Any
    if type(out) is _ndarray and out.dtype.kind == "f":
        target, key = out, (out.dtype, out.shape, out.strides, out.flags.aligned)
    elif isinstance(out, _ndarray) or host.is_torch(out):
        target, key = host.coerce(out, f"{op.name}: out")
    else:
        raise ArgumentError(f"{op.name}: out must be an Array or a NumPy array, not {type(out).__name__}.")
    if not target.flags.writeable:
        raise ArgumentError(f"{op.name}: out is read-only.")
    return target, key, _aliases_on_host(target, buffers)


def _aliases_in_storage(out: Storage, operands: Sequence[Any], buffers: Sequence[Any]) -> Aliases:
    """Memory that was never shared with another library has just one storage."""
    aliases: Aliases = ()
    for slot, x in enumerate(operands):
        if type(x) is Array:
            storage = x._storage
            if storage is out:
                aliases += ((slot, True),)
            elif (storage.shared or out.shared) and overlap(storage.extent, out.extent):
                aliases += ((slot, storage.extent[0] == out.extent[0]),)
        elif out.shared and out.backend.host_memory:
            return _aliases_on_host(out.buffer, buffers)
    return aliases


def _aliases_on_host(out: NDArray, buffers: Sequence[Any]) -> Aliases:
    aliases: Aliases = ()
    for slot, x in enumerate(buffers):
        if x is out:
            aliases += ((slot, True),)
        elif isinstance(x, _ndarray) and np.may_share_memory(x, out):
            aliases += ((slot, extent_of(host.span(x))[0] == extent_of(host.span(out))[0]),)
    return aliases


def _place(op: Operation, device: DeviceLike, home: Storage | None) -> tuple[Device, bool]:
    """The device of the `Array`s, else the one that was chosen, else the best one. And whether somebody chose."""
    place = chosen(device)
    if place is not None:
        if home is not None:
            _require_same(op, place, home.device)
        return place, True
    place = best()
    return place if place.kind == "cpu" or place.backend.can_block() else resolve("cpu"), False


def _after_a_loss(key: plan_cache.Key, home: Storage | None) -> FlatPlan:
    """The plan was for a device that was lost, or the `Array`s were."""
    if home is not None:
        require_alive(home)
    plan_cache.clear()
    return plan_for(key)


def _require_host_answer(op: Operation, backend: Backend, result: View, as_numpy: bool) -> None:
    """Refuses, before any work, a call whose result could not reach the host."""
    recording.refuse(f"{op.name} with its result on the host")
    require_blocking(backend, op.name)
    if as_numpy:
        to_numpy(result.dtype)


def _watch(record: recording.Recording, op: Operation, operands: Sequence[Any], buffers: Sequence[Any]) -> None:
    for slot, x in enumerate(operands):
        if buffers[slot] is not None and type(x) is not Array:
            record.watch(buffers[slot], _name_of(op, slot))


def _stage(backend: Backend, staged: Sequence[tuple[int, host.Packing | None]], buffers: list[Any]) -> None:
    for slot, packing in staged:
        if packing is None:
            buffers[slot] = host.span(buffers[slot])
        else:
            packed = packing.pack(buffers[slot])
            buffers[slot] = packed if backend.host_memory else upload(backend, packed)


def _launch_observed(
    op: Operation,
    plan: Plan,
    buffers: list[Any],
    target: Any,
    record: recording.Recording | None,
    report: Report | None,
) -> None:
    """Records the work, or runs it under a clock."""
    steps = [(launch, buffers) for launch in plan.launches]
    if report:
        report.placement = plan.device.name
    if record:
        record.add(plan.backend, steps, [] if target is None else [target])
    else:
        profiling.run(op.name, plan.device, plan.backend, steps, report)


def _on_host(backend: Backend, result: View, buffer: Buffer, out: Any, target: Any, as_torch: bool) -> Any:
    """A result that lies in a dense buffer, in `out` or as NumPy or PyTorch."""
    dtype = result.dtype
    if backend.host_memory:
        bits = _ndarray(result.shape, dtype.storage, buffer)
    else:
        bits = ram.empty(result.shape, dtype.storage)
        download(backend, buffer, 0, bits)
    if out is not None:
        target[...] = bits
        return out
    if as_torch:
        return host.to_torch(bits, dtype)
    values = bits.view(to_numpy(bfloat16)) if dtype is bfloat16 else bits
    # NumPy's own functions give a scalar for a result with no axes.
    return values if result.shape else values[()]


def _further_results(plan: Plan, buffers: Sequence[Buffer], to_host: bool, as_torch: bool) -> list[Any]:
    views = plan.further_results
    if to_host:
        return [_on_host(plan.backend, view, buffers[view.slot], None, None, as_torch) for view in views]
    storages = [Storage(plan.device, plan.backend, buffers[view.slot], view.nbytes) for view in views]
    if record := recording.current():
        record.made.update(storages)
    return [Array(storage, view._replace(slot=0)) for storage, view in zip(storages, views, strict=True)]
