"""Promotion: the dtypes of a call, from the roles that an operation declares and the kinds of operand that it got."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from .dtypes import DType, accumulator, bool_, float32, float64, int32, promote
from .errors import DTypeError


class Role(Enum):
    DATA = auto()
    """Values to compute with. Together they decide the result's dtype."""
    PARAMETER = auto()
    """What a layer holds besides its weight. It has no say in the result's dtype."""
    MASK = auto()
    """Selects or flips elements, and has no say in any dtype."""
    INDEX = auto()
    """int32 that names rows of a table, or steps of a grid."""


class Operand(NamedTuple):
    name: str
    """Only for messages."""
    role: Role = Role.DATA
    held: DType = float32
    """What host data becomes, unless it is `DATA`."""
    in_place: bool = False
    """Whether the operation's `specs` accept it and `out` as one view."""


class Origin(Enum):
    ARRAY = auto()
    """An `Array`, or another library's floats on a GPU. It is used as it is."""
    HOST = auto()
    """Data in one of our dtypes, which may be converted on its way."""
    UNTYPED = auto()
    """A list, or integers of another width."""
    NUMBER = auto()
    """A Python number, which takes the dtype of what it meets."""


class Kind(NamedTuple):
    """All that promotion asks of an operand. What has no dtype of ours gives float64, int32 or bool for its sort."""

    dtype: DType
    origin: Origin


UNTYPED = Kind(float64, Origin.UNTYPED)


class Counted(NamedTuple):
    """What the operands count as, once the rules for host data are applied."""

    operands: tuple[Kind | None, ...]
    data: tuple[Kind, ...]
    """Those that are `DATA`, and were given."""
    default_float: DType
    """What integers and Python numbers become where floats are needed."""

    @property
    def promoted(self) -> DType:
        return common(self.data, self.default_float)


def promoted(counted: Counted) -> DType:
    """The usual result dtype."""
    return counted.promoted


class Signature(NamedTuple):
    """What an operation declares."""

    operands: tuple[Operand, ...]
    result: Callable[[Counted], DType] = promoted
    exact: bool = False
    """Whether it computes with int32 and bool too. If not, such host data becomes floats, and `Array`s are refused."""
    needs_integers: bool = False
    """Whether lists of integers stay integers even with no int32 beside them."""
    keeps_out: bool = False
    """Whether it writes only a part of `out`, and leaves the rest as it is."""


class Outcome(NamedTuple):
    result: DType
    operands: tuple[DType | None, ...]
    """The dtype in which each operand reaches the kernels."""
    sums: DType
    """The dtype of float arithmetic."""
    counted: Counted


def _rank(dtype: DType) -> int:
    return 2 if dtype.is_float else 0 if dtype is bool_ else 1


def common(kinds: Sequence[Kind], default_float: DType) -> DType:
    """NumPy's rule: a Python number matters only if it is of a higher sort than all the others, as 0.5 is to int32."""
    typed = [kind.dtype for kind in kinds if kind.origin is not Origin.NUMBER]
    highest = max((kind.dtype for kind in kinds), key=_rank, default=float32)
    if any(_rank(dtype) == _rank(highest) for dtype in typed):
        return promote(typed)
    return default_float if highest.is_float else highest


def decide(
    name: str, signature: Signature, kinds: Sequence[Kind | None], out_dtype: DType | None, may_widen: bool
) -> Outcome:
    """`may_widen` says whether untyped data that is alone may count as float64."""
    counted = _count(name, signature, kinds, may_widen)
    result = signature.result(counted)
    if out_dtype is not None and _rank(out_dtype) < _rank(result):
        raise DTypeError(f"{name}: the result is {result}, which {out_dtype} cannot hold. Convert it with astype.")
    result = out_dtype or result
    sums = accumulator(result, *(kind.dtype for kind in counted.data if kind.origin is not Origin.NUMBER))
    held = map(_held, signature.operands, counted.operands, [sums] * len(kinds))
    return Outcome(result, tuple(held), sums, counted)


@lru_cache(maxsize=256)
def decide_ahead(
    name: str, signature: Signature, kinds: tuple[Kind | None, ...], out_dtype: DType | None, may_widen: bool
) -> Outcome:
    """`decide`, with operand dtypes that give the same result whichever of the operands are uploaded beforehand."""
    outcome = decide(name, signature, kinds, out_dtype, may_widen)
    held = list(zip(signature.operands, outcome.operands, strict=True))
    if not any(dtype is float64 for operand, dtype in held if operand.role is Role.DATA):
        return outcome
    # Beside a narrower Array, float64 host data would be narrowed.
    widened = [float64 if dtype and operand.role is Role.DATA else dtype for operand, dtype in held]
    return outcome._replace(operands=tuple(widened))


def _held(operand: Operand, kind: Kind | None, sums: DType) -> DType | None:
    if kind is None or kind.origin in (Origin.ARRAY, Origin.NUMBER):
        return kind and kind.dtype
    if operand.role is not Role.DATA:
        return int32 if operand.role is Role.INDEX else operand.held
    return sums if kind.origin is Origin.UNTYPED and kind.dtype.is_float else kind.dtype


def _count(name: str, signature: Signature, kinds: Sequence[Kind | None], may_widen: bool) -> Counted:
    given = [(operand, kind) for operand, kind in zip(signature.operands, kinds, strict=False) if kind is not None]
    for operand, kind in given:
        declared = signature.exact or operand.role is Role.INDEX or kind.dtype is operand.held
        if kind.origin is Origin.ARRAY and not (kind.dtype.is_float or declared):
            raise DTypeError(f'{name}: {operand.name} is {kind.dtype} but must be floats. Use astype("float32").')

    values = [kind for operand, kind in given if operand.role in (Role.DATA, Role.PARAMETER)]
    arrays = [kind.dtype for kind in values if kind.origin is Origin.ARRAY]
    narrow = bool(arrays) and float64 not in arrays
    data = [kind for operand, kind in given if operand.role is Role.DATA and kind.origin is not Origin.NUMBER]
    typed = [kind.dtype for kind in data if kind.origin is not Origin.UNTYPED]
    beside_floats = bool(arrays) or any(dtype.is_float for dtype in typed)
    only_masked = not data and any(kind.origin is Origin.ARRAY for _, kind in given)
    default_float = float64 if may_widen and not (beside_floats or only_masked) else float32
    stays_exact = signature.exact and not any(kind.dtype.is_float for kind in data)
    keeps_integers = stays_exact and (bool(typed) or signature.needs_integers)

    def count(operand: Operand, kind: Kind | None) -> Kind | None:
        if kind is None or operand.role is not Role.DATA or kind.origin in (Origin.ARRAY, Origin.NUMBER):
            return kind
        if kind.dtype.is_float and kind.origin is Origin.HOST:
            return Kind(float32, Origin.HOST) if narrow and kind.dtype is float64 else kind
        if keeps_integers or (stays_exact and kind.dtype is bool_):
            return kind
        return Kind(default_float, Origin.UNTYPED)

    counts = tuple(map(count, signature.operands, kinds))
    roles = (operand.role for operand in signature.operands)
    return Counted(
        counts, tuple(k for k, role in zip(counts, roles, strict=False) if k and role is Role.DATA), default_float
    )
