"""The slow half of a call: checks, promotion, placement and compiling, done once per combination of forms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ..backends.protocol import Backend, Buffer, Launch
from ..core.dtypes import DType, accumulator, float32, float64, int32, promote
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.view import View
from ..plan.bases import Base
from ..plan.elementwise import copy
from ..plan.hadamard import unfused
from ..plan.operation import ASIDE, CODES, IDS, IN_PLACE, SIGNS, Operation
from ..plan.specs import Hadamard, Scratch, Spec
from . import host
from .device import Device, resolve

Operand: TypeAlias = View | host.Form | None
"""An `Array`'s view, the form of host data, or None for an operand that was left out."""


class Program(NamedTuple):
    launches: tuple[Launch, ...]
    scratch: tuple[int | Buffer, ...]
    """The buffers that follow the operands' and the output's: a size to allocate, or one that holds a constant."""


class Prepared:
    """One operation on operands of known forms, ready for its device."""

    def __init__(
        self, op: Operation, operands: Sequence[Operand], out: Operand, dtype: DType | None, device: Device, firm: bool
    ) -> None:
        self.op = op
        names = [f"{op.name}: {name}" for name in op.operand_names]
        given = [_dtype(x, name) for x, name in zip(operands, names, strict=False)]
        shape = op.result_shape([x and x.shape for x in operands])
        voters = [i for i, x in enumerate(operands) if x is not None and op.operand_names[i] not in ASIDE]
        for name, role, held in zip(names, op.operand_names, given, strict=False):
            if held is int32 and role not in (IDS, CODES):
                raise DTypeError(f"{name} is int32, which holds only ids for take. Make the Array with a float dtype.")

        arrays = [
            x.dtype
            for x, role in zip(operands, op.operand_names, strict=False)
            if isinstance(x, View) and role not in (SIGNS, IDS, CODES)
        ]
        if arrays and float64 not in arrays:
            given = [float32 if x is float64 else x for x in given]
        untyped = (
            float32 if arrays or any(given[i] for i in voters) or (firm and float64 not in device.dtypes) else float64
        )
        promoted = promote([given[i] or untyped for i in voters] or [float32])
        # A quantised layer answers in the dtype of x.
        dtype = dtype or (given[0] or untyped if CODES in op.operand_names and voters else promoted)
        wide = accumulator(promoted, dtype)
        if not firm and wide not in device.dtypes:
            device = resolve("cpu")
        device._require(wide, op.name)

        self.fresh = View.dense(dtype, shape)
        """The view of a result that the caller gave no `out` for."""
        self.result = self.fresh._replace(slot=len(operands))
        if out is not None:
            _check_out(op.name, out, self.result)
        self.device = device
        self.backend = device.backend
        self.staged: list[tuple[int, host.Packing | None]] = []
        """The host operands that are no buffer as they are. One with no packing is used where it lies."""
        self.views = [
            self._place(
                slot,
                x,
                (given[slot] or wide) if slot in voters else int32 if op.operand_names[slot] == IDS else float32,
            )
            for slot, x in enumerate(operands)
        ]
        if isinstance(out, host.Form):
            out = host.shared_view(out, dtype) if self.backend.host_memory else None
        self.writes_out = out is not None
        """Whether the kernels can write the caller's `out`. If not, they write a dense buffer that is copied there."""
        if out is not None:
            self.result = out._replace(slot=self.result.slot)
        self.nbytes = self.result.nbytes
        self.same_as_first = op.name in IN_PLACE and self.views[0] == self.result._replace(slot=0)
        self._programs: dict[str, Program] = {}
        self.apart: Program | None = None

    def _place(self, slot: int, operand: Operand, dtype: DType) -> View | None:
        if isinstance(operand, host.Form):
            view = host.shared_view(operand, dtype) if self.backend.host_memory else None
            if view is None:
                packing = host.Packing.plan(operand, dtype)
                self.staged.append((slot, packing))
                view = packing.view
            elif not view.is_dense:
                self.staged.append((slot, None))
            operand = view
        return operand and operand._replace(slot=slot)

    def program(self, overlap: str) -> Program:
        """The launches for an output that is "apart" from the inputs, the "same" as the first, or "tangled"."""
        program = self._programs.get(overlap)
        if program is None:
            program = self._programs[overlap] = self._compile(overlap)
            self.apart = self._programs.get("apart")
        return program

    def _compile(self, overlap: str) -> Program:
        out, backend = self.result, self.backend
        if out.size == 0:
            return Program((), ())
        scratch = Scratch(out.slot + 1)
        if overlap == "tangled":
            with scratch.borrow(out.dtype, out.shape) as apart:
                launches = list(self._launches(self.op.specs(self.views, apart, scratch), scratch))
                launches.append(backend.prepare(copy(apart, out), scratch))
        else:
            views = [out, *self.views[1:]] if overlap == "same" else self.views
            launches = list(self._launches(self.op.specs(views, out, scratch), scratch))
        buffers = (x if isinstance(x, int) else _matrix_on(backend, *x) for x in scratch.slots)
        return Program(tuple(launches), tuple(buffers))

    def _launches(self, specs: Iterator[Spec], scratch: Scratch) -> Iterator[Launch]:
        for spec in specs:
            if isinstance(spec, Hadamard) and spec.base is not None and not self.backend.fuses_base(spec):
                yield from self._launches(unfused(spec, scratch), scratch)
            else:
                yield self.backend.prepare(spec, scratch)


@lru_cache(maxsize=32)
def _matrix_on(backend: Backend, base: Base, dtype: DType) -> Buffer:
    values = base.matrix.astype(dtype.storage)
    buffer = backend.allocate(values.nbytes)
    backend.write(buffer, values)
    return buffer


def _dtype(operand: Operand, what: str) -> DType | None:
    return operand.dtype(what) if isinstance(operand, host.Form) else operand and operand.dtype


def _check_out(name: str, out: View | host.Form, result: View) -> None:
    if out.shape != result.shape:
        raise ShapeError(f"{name}: out has shape {out.shape} but the result has shape {result.shape}.")
    dtype = _dtype(out, f"{name}: out")
    if dtype is not result.dtype:
        found = dtype or (isinstance(out, host.Form) and out.element)
        remedy = f' Pass out_dtype="{dtype}" to convert it.' if dtype else ""
        raise DTypeError(f"{name}: out has dtype {found} but the result is {result.dtype}.{remedy}")
    strides = out.byte_strides if isinstance(out, host.Form) else out.strides
    if result._replace(strides=strides).repeats:
        raise ArgumentError(f"{name}: the elements of out (shape {out.shape}, strides {strides}) share memory.")


@lru_cache(maxsize=1024, typed=True)
def prepare(
    op: Operation, keys: tuple[Any, ...], out: Any, dtype: DType | None, device: Device, firm: bool
) -> Prepared:
    """The cached `Prepared`. Unless the choice of `device` is `firm`, float64 that it lacks goes to the CPU."""
    *operands, out = (key if key is None or isinstance(key, View) else host.Form(*key) for key in (*keys, out))
    return Prepared(op, operands, out, dtype, device, firm)
