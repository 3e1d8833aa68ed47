"""The stand-ins that `fuse` calls a function with, and the tape on which they note what it does."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Self

import numpy as np

from ..core.dtypes import DType, as_dtype
from ..core.errors import DTypeError, FuseError
from ..core.promotion import decide
from ..core.scalars import SCALARS
from ..core.view import Shape, normalize_axis
from ..engine import gpu_tensors, host
from ..engine.array import Array
from ..plan.fusion import Fused, Node
from ..plan.reductions import Reduction
from .recorder import Recorder

_open: ContextVar[bool] = ContextVar("linmat is tracing a fused function", default=False)

# The positions along a row pass through float32.
_LONGEST_SEARCH = 1 << 24
_ADVICE = "fuse takes elementwise functions, and reductions over the last axis. Do the rest outside the function."


class Tape:
    def __init__(self, name: str) -> None:
        self.name = name
        self.operands: list[Any] = []
        self.nodes: list[Node] = []
        self._arrays: dict[int, int] = {}

    @staticmethod
    def is_open() -> bool:
        """If so, another fused function becomes a part of the one that is being traced."""
        return _open.get()

    def __enter__(self) -> Self:
        self._token = _open.set(True)
        return self

    def __exit__(self, *error: object) -> None:
        _open.reset(self._token)

    def argument(self, x: Any) -> Traced:
        return Traced(self, self.reference(x))

    def reference(self, x: Any) -> int:
        """As in `Node`. A Python number is an operand of its own at each use, since it takes that use's dtype."""
        if isinstance(x, Traced):
            if x.tape is not self:
                raise FuseError(f"fuse: a value of an earlier call of {x.tape.name} was kept. Return it instead.")
            return x.reference
        if type(x) not in (float, int, bool):
            if id(x) in self._arrays:
                return self._arrays[id(x)]
            self._arrays[id(x)] = -1 - len(self.operands)
        self.operands.append(x)
        return -len(self.operands)

    def add(self, function: str, *arguments: Any, keepdims: bool | None = None) -> Traced:
        self.nodes.append(Node(function, tuple([self.reference(x) for x in arguments]), keepdims))
        return Traced(self, len(self.nodes) - 1)

    def operation(self, results: tuple[int, ...]) -> Fused:
        return Fused(self.name, len(self.operands), tuple(self.nodes), results)

    def shape_of(self, reference: int) -> Shape:
        if reference < 0:
            return self._operand_shape(self.operands[-1 - reference])
        return self.operation((reference,)).result_shape([self._operand_shape(x) for x in self.operands])

    def _operand_shape(self, x: Any) -> Shape:
        if type(x) in (float, int, bool):
            return ()
        return tuple(x.shape) if hasattr(x, "shape") else host.coerce(x, f"{self.name}: an operand")[0].shape

    def dtype_of(self, reference: int) -> DType:
        kinds = [gpu_tensors.kind_of(x, f"{self.name}: an operand") for x in self.operands]
        return decide(self.name, self.operation((reference,)).signature, kinds, None, may_widen=True).result


class Traced(Recorder):
    """Stands for an array. It has `Array`'s operators and reductions, a shape and a dtype, but no values."""

    __slots__ = ("reference", "tape")
    # NumPy's operators then leave the work to ours.
    __array_priority__ = 100

    def __init__(self, tape: Tape, reference: int) -> None:
        self.tape = tape
        self.reference = reference

    @property
    def shape(self) -> Shape:
        return self.tape.shape_of(self.reference)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self.tape.dtype_of(self.reference)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<a value of shape {self.shape} that fuse is tracing in {self.tape.name}>"

    def astype(self, dtype: Any) -> Traced:
        return self.tape.add(f"as_{as_dtype(dtype, exact=True)}", self)

    def copy(self) -> Traced:
        return Traced(self.tape, self.reference)

    def record(self, name: str, operands: tuple[Any, ...], out: Any, out_dtype: Any) -> Traced:
        return self._delivered(name, self.tape.add(name, *operands), out, out_dtype)

    def _delivered(self, name: str, result: Traced, out: Any, out_dtype: Any) -> Traced:
        if out is not None and not (isinstance(out, Traced) and out.reference >= 0):
            self._refuse(f"{name} writes into an array from outside, with out= or an augmented assignment")
        if out is not None:
            _require_fits(name, result, out)
            out.reference = result.astype(out.dtype).reference if result.dtype is not out.dtype else result.reference
            return out
        return result if out_dtype is None else result.astype(out_dtype)

    def reduce(self, op: Reduction, out: Any, out_dtype: Any) -> Traced:
        name, shape = op.name, self.shape
        axes = sorted(normalize_axis(name, axis, shape) for axis in (range(len(shape)) if op.axes is None else op.axes))
        if axes != list(range(len(shape) - len(axes), len(shape))):
            self._refuse(f"{name} is over axis {', '.join(map(str, axes))} of shape {shape}")
        if len(axes) > 1 and (op.keepdims or name.startswith("arg")):
            self._refuse(f"{name} is over several axes of shape {shape}{', and keeps them' * op.keepdims}")
        x = self if op.dtype is None else self.astype(op.dtype)
        count = math.prod(shape[axis] for axis in axes)
        return self._delivered(
            name, _Reduction(x, len(axes), op.keepdims, count).named(name, op.correction), out, out_dtype
        )

    def _refuse(self, what: str) -> NoReturn:
        raise FuseError(f"{self.tape.name} cannot be fused: {what}. {_ADVICE}")

    def __eq__(self, other: object) -> Any:
        return self.tape.add("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return self.tape.add("not_equal", self, other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        row = next((row for row in SCALARS.values() if row.numpy is ufunc), None)
        if row is None or method != "__call__" or options:
            self._refuse(f"it calls NumPy's {ufunc.__name__}")
        return self.tape.add(row.name, *inputs)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse("this operation needs the values of an array that is only being traced")

    def __bool__(self) -> NoReturn:
        self._refuse("it branches on data, with if, while, and, or, not or bool(); lm.where chooses without a branch")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name not in vars(Array):
            raise AttributeError(f"a value that fuse is tracing has no attribute {name!r}")
        self._refuse(f"it uses Array.{name}")


def _require_fits(name: str, result: Traced, out: Traced) -> None:
    if result.shape != out.shape:
        out._refuse(f"{name} gives shape {result.shape}, and is assigned to a value of shape {out.shape}")
    if result.dtype.is_float and not out.dtype.is_float:
        raise DTypeError(
            f"{name}: the result is {result.dtype}, which {out.dtype} cannot hold. Convert it with astype."
        )


class _Reduction:
    """The reductions over some last axes of `x`, written with totals and scalar functions."""

    def __init__(self, x: Traced, axes: int, keepdims: bool, count: int) -> None:
        self._x, self._axes, self._keepdims, self._count = x, axes, keepdims, count
        self._add = x.tape.add

    def named(self, name: str, correction: float) -> Traced:
        x, add = self._x, self._add
        if name in ("sum", "max", "min"):
            return self._total({"sum": "add", "max": "maximum", "min": "minimum"}[name], x)
        if name in ("any", "all"):
            hits = self._total("add", add("as_bool" if name == "any" else "logical_not", x))
            return add("as_bool" if name == "any" else "logical_not", hits)
        if name in ("argmax", "argmin"):
            return self._search("maximum" if name == "argmax" else "minimum")
        floats = add("multiply", x, 1.0)
        if name == "mean":
            return add("divide", self._total("add", floats), self._count)
        deviations = add("subtract", floats, add("divide", self._total("add", floats, beside_x=True), self._count))
        squares = self._total("add", add("multiply", deviations, deviations))
        variance = add("divide", squares, max(self._count - correction, 0))
        return variance if name == "var" else add("sqrt", variance)

    def _total(self, function: str, terms: Traced, beside_x: bool = False) -> Traced:
        """With `beside_x`, in a shape that broadcasts against x."""
        if beside_x and 1 < self._axes < self._x.ndim:
            self._x._refuse(f"a variance is over several axes of shape {self._x.shape}, but not all")
        for _ in range(self._axes):
            terms = self._add(function, terms, keepdims=self._axes == 1 and (self._keepdims or beside_x))
        return terms if self._axes or function != "add" else self._add("add", terms, 0)

    def _search(self, function: str) -> Traced:
        """The first position that holds the extreme, or a NaN."""
        x, add, length = self._x, self._add, self._count
        if length > _LONGEST_SEARCH:
            x._refuse(f"it searches rows of {length:,}, and the limit is {_LONGEST_SEARCH:,}")
        extreme = self._total(function, x, beside_x=True)
        found = add("logical_or", add("equal", x, extreme), add("isnan", x))
        positions = np.arange(length, dtype=np.int32).reshape((length,) * self._axes)
        return self._total("minimum", add("where", found, add("as_int32", positions), length))


def _refusing(what: str) -> Callable[..., NoReturn]:
    return lambda self, *_: self._refuse(what)


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OTHER_OPERATORS = ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge")
_REDUCTIONS = ("sum", "mean", "max", "min", "var", "std", "argmax", "argmin", "any", "all")
_OPERATORS = (*(side + name for name in _BINARY for side in ("", "r", "i")), *_OTHER_OPERATORS)
# Array's own serve, since they only hand their operands to the scalar functions and the reductions.
for _name in (*(f"__{name}__" for name in _OPERATORS), *_REDUCTIONS):
    setattr(Traced, _name, getattr(Array, _name))
for _names, _what in [
    (("matmul", "rmatmul", "imatmul"), "it has a product, matmul (@)"),
    (("getitem", "setitem", "iter"), "it indexes an array"),
    (("float", "int", "index"), "it reads a value as a Python number"),
]:
    for _name in _names:
        setattr(Traced, f"__{_name}__", _refusing(_what))
