"""The slow half of a call: checks, promotion, placement and compiling. `plan_cache.py` keeps it from being repeated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ..backends.protocol import Backend, Buffer, Launch
from ..core import ram
from ..core.dtypes import DType, float64
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.promotion import Kind, Origin, Outcome, decide
from ..core.view import View
from ..plan import elementwise, symbols
from ..plan.operation import Operation
from ..plan.specs import Constant, Scratch, Spec
from . import faults, host
from .device import Device, resolve

Given: TypeAlias = View | host.Form | float | None
"""An `Array`'s view, the form of host data, a Python number, or None for an operand that was left out."""

Aliases: TypeAlias = tuple[tuple[int, bool], ...]
"""The operands whose buffers overlap that of `out`: each one's slot, and whether the two start at the same byte."""


FlatPlan: TypeAlias = tuple[Any, ...]
"""A `Plan` and its launches as plain tuples, which Python makes and unpacks several times faster."""


class Plan(NamedTuple):
    """One operation on operands of known forms, ready for its device.

    A launch's buffers are those of the operands, then the result's, then those of `scratch`.
    """

    device: Device
    backend: Backend
    result: View
    """Dense, as it is where the caller gave no `out`."""
    nbytes: int
    staged: tuple[tuple[int, host.Packing | None], ...]
    """The host operands that are no buffer as they are, by slot. One with no packing is used where it lies."""
    writes_out: bool
    """Whether the kernels can write the caller's `out`. If not, they write a dense buffer that is copied there."""
    launches: tuple[Launch, ...]
    scratch: tuple[int | Buffer, ...]
    """Each is a size to allocate, or a buffer that holds a constant."""
    further_results: tuple[View, ...]
    """Their buffers are among those of `scratch`."""
    may_fault: bool
    """Whether a GPU is left to check indices."""

    def flat(self) -> FlatPlan:
        return tuple(self._replace(launches=tuple(map(tuple, self.launches))))  # type: ignore[arg-type]

    @staticmethod
    def of(flat: FlatPlan) -> Plan:
        plan = Plan(*flat)
        return plan._replace(launches=tuple(Launch(*launch) for launch in plan.launches))


def make_plan(
    op: Operation,
    keys: tuple[Any, ...],
    out_key: Any,
    out_dtype: DType | None,
    device: Device,
    chosen: bool,
    aliases: Aliases,
) -> Plan:
    """Unless somebody has `chosen` the device, float64 that it lacks goes to the CPU."""
    operands, out = [_given(key) for key in keys], _given(out_key)
    names = [f"{op.name}: {operand.name}" for operand in op.signature.operands]
    kinds = list(map(_kind, operands, names))
    shapes = [None if x is None else getattr(x, "shape", ()) for x in operands]
    shape = op.result_shape(shapes)
    dtypes = decide(op.name, op.signature, kinds, out_dtype, may_widen=not chosen or float64 in device.dtypes)
    device = _device_for(op.name, dtypes, device, chosen)
    backend, result = device.backend, View.dense(dtypes.result, shape)

    views, staged = _placed(operands, dtypes, backend)
    written = None if out is None else _written_view(op.name, out, result, backend)
    if written is None and result.nbytes > ram.UNCHECKED_BYTES:
        # What can never fit is refused before its work is planned.
        backend.allocate(symbols.now(result.nbytes))
    target = (written or result)._replace(slot=len(operands))
    scratch = Scratch(len(operands) + 1)
    if further := getattr(op, "further_results", None):
        scratch.results = [scratch.reserve(view.dtype, view.shape) for view in further(shapes, dtypes.counted)]
    launches: list[Launch] = []
    if any(view.size for view in (target, *scratch.results)):
        for spec in _specs(op, views, target, aliases if written else (), scratch):
            launches += backend.prepare(spec, scratch)
    buffers = tuple(_constant(backend, x) if isinstance(x, tuple) else x for x in scratch.slots)
    may_fault = not (backend.host_memory or getattr(op, "checked", True))
    return Plan(
        device,
        backend,
        result,
        result.nbytes,
        staged,
        bool(written),
        tuple(launches),
        buffers,
        tuple(scratch.results),
        may_fault,
    )


def _given(key: Any) -> Any:
    """Calls make their keys as plain tuples, which is quicker. That of a number starts with its type."""
    if key is None or isinstance(key, View):
        return key
    return key[1] if isinstance(key[0], type) else host.Form(*key)


def _kind(operand: Given, what: str) -> Kind | None:
    if isinstance(operand, host.Form):
        return host.kind_of(operand.element, what)
    return None if operand is None else elementwise.kind_of(operand)


def _device_for(name: str, dtypes: Outcome, device: Device, chosen: bool) -> Device:
    if not chosen and dtypes.sums not in device.dtypes:
        return resolve("cpu")
    device._require(dtypes.sums, name)
    return device


def _placed(
    operands: Sequence[Given], dtypes: Outcome, backend: Backend
) -> tuple[list[Any], tuple[tuple[int, host.Packing | None], ...]]:
    """Each operand as the kernels see it, and how those that are host data get there."""
    placed: list[Any] = []
    staged: list[tuple[int, host.Packing | None]] = []
    for slot, (operand, dtype) in enumerate(zip(operands, dtypes.operands, strict=True)):
        if isinstance(operand, host.Form):
            assert dtype is not None
            view = host.shared_view(operand, dtype) if backend.host_memory else None
            if view is None:
                packing = host.Packing.plan(operand, dtype)
                staged.append((slot, packing))
                view = packing.view
            elif not view.is_dense:
                staged.append((slot, None))
            operand = view
        placed.append(operand._replace(slot=slot) if isinstance(operand, View) else operand)
    return placed, tuple(staged)


def _written_view(name: str, out: View | host.Form, result: View, backend: Backend) -> View | None:
    """The checked `out`, if the kernels can write it where it lies."""
    if out.shape != result.shape:
        raise ShapeError(f"{name}: out has shape {out.shape} but the result has shape {result.shape}.")
    kind = _kind(out, f"{name}: out")
    assert kind is not None
    if kind.dtype is not result.dtype or kind.origin is Origin.UNTYPED:
        found = out.element if isinstance(out, host.Form) and not kind.dtype.is_float else kind.dtype
        remedy = f' Pass out_dtype="{kind.dtype}" to convert it.' if kind.dtype.is_float else ""
        raise DTypeError(f"{name}: out has dtype {found} but the result is {result.dtype}.{remedy}")
    strides = out.byte_strides if isinstance(out, host.Form) else out.strides
    if result._replace(strides=strides).repeats:
        raise ArgumentError(f"{name}: the elements of out (shape {out.shape}, strides {strides}) share memory.")
    if isinstance(out, View):
        return out
    return host.shared_view(out, result.dtype) if backend.host_memory else None


def _specs(op: Operation, views: Sequence[Any], out: View, aliases: Aliases, scratch: Scratch) -> Iterator[Spec]:
    """An output that overlaps an input is computed aside and copied, unless the two are one view that may be.

    If a part of the output is to stay, the input is copied aside instead.
    """
    operands, declared = list(views), op.signature.operands
    if op.signature.keeps_out:
        for slot, _ in aliases:
            operands[slot] = scratch.reserve(views[slot].dtype, views[slot].shape)
            if views[slot].size:
                yield elementwise.copy(views[slot], operands[slot])
        aliases = ()
    for slot, same_start in aliases:
        if not (same_start and declared[slot].in_place and views[slot] == out._replace(slot=slot)):
            with scratch.borrow(out.dtype, out.shape) as temporary:
                yield from op.specs(views, temporary, scratch)
                yield elementwise.copy(temporary, out)
            return
        operands[slot] = out
    yield from op.specs(operands, out, scratch)


def _constant(backend: Backend, matrix: tuple[Any, ...]) -> Buffer:
    return _matrix_on(backend, *matrix) if matrix else faults.note_of(backend)


@lru_cache(maxsize=32)
def _matrix_on(backend: Backend, constant: Constant, dtype: DType) -> Buffer:
    values = constant.matrix.astype(dtype.storage)
    buffer = backend.allocate(values.nbytes)
    backend.write(buffer, values)
    return buffer
