"""The finished descriptions of work that a backend runs.

Broadcasting is already settled, as strides of 0. No output is empty, and no output overlaps an input unless its spec
allows it. Float arithmetic is float64 if any view is, and float32 otherwise. Any number may be a `Symbol`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from ..core.dtypes import DType, NDArray, int32
from ..core.formats import BlockFormat
from ..core.view import Shape, View
from .bases import Base
from .formulas import Formula

TOTALS = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}
"""The scalar functions that can total a row, and what they start from."""
ROW_OPS = ("softmax", "layer_norm", "rms_norm")


@dataclass(frozen=True)
class Gemm:
    """out = activation(alpha · a @ b + beta · c) + residual.

    `a` is (*batch, M, K), `b` is (*batch, K, N), and the rest are (*batch, M, N), with at least one batch axis.
    K may be 0. A bias is a `c` whose rows all share one address.
    """

    a: View
    b: View
    out: View
    c: View | None = None
    residual: View | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: str | None = None
    allow_tf32: bool = False


class Checked(NamedTuple):
    """For int32 on a GPU: a butterfly that overflows, or that `halves` an odd sum, sets the last of `faults`."""

    faults: View
    halves: bool


@dataclass(frozen=True)
class Hadamard:
    """out = signs_after ⊙ scale · H · (signs_before ⊙ x), along the last axis.

    All views share one shape, with at least one leading axis. The last length is a power of two. `x` may equal `out`.
    """

    x: View
    out: View
    scale: float = 1.0
    signs_before: View | None = None
    signs_after: View | None = None
    base: Base | None = None
    """If set, H is kron(base, Sylvester) and the last length is a power of two times its order. A backend with no
    kernel for that does the steps of `hadamard.unfused`."""
    order: str = "natural"
    """That of the rows of H, if there is no base: also "dyadic", "sequency", or "zigzag", which is sequency order
    turned round at every odd index of the last leading axis. That axis then has an even length."""
    checked: Checked | None = None
    """If set, `x` and `out` are int32, and there is no scale, no signs and no base. Only GPUs are given this."""


@dataclass(frozen=True)
class Elementwise:
    """outs = formula(*inputs), for any number of both.

    All views share one shape, with at least one axis. An input may be a number, or the very view of an output.
    """

    formula: Formula
    inputs: tuple[View | float, ...]
    outs: tuple[View, ...]

    @property
    def views(self) -> list[View]:
        return [*self.outs, *(x for x in self.inputs if isinstance(x, View))]


@dataclass(frozen=True)
class RowFormula:
    """`Elementwise`, where some steps are totals: they combine their one argument over the whole last axis.

    All views share one shape, with at least one leading axis. An output whose last stride is 0 holds a value for each
    row. No input overlaps an output.
    """

    formula: Formula
    totals: tuple[int, ...]
    """The numbers of those values. Each one's function is among `TOTALS`."""
    inputs: tuple[View | float, ...]
    outs: tuple[View, ...]

    @property
    def views(self) -> list[View]:
        return [*self.outs, *(x for x in self.inputs if isinstance(x, View))]


FAULT_WORDS = 4


@dataclass(frozen=True)
class Gather:
    """out[..., 0, :] = x[..., id, :], or with `scatter`, out[..., id, :] = x[..., 0, :], where id is ids[..., 0, 0].

    Those three are (*leading, rows, cols), with at least one leading axis. Only the table, which is `x` or with
    `scatter` `out`, has other than one row, or a stride along its rows. Only floats may differ in dtype.
    """

    x: View
    ids: View
    out: View
    faults: View
    """`FAULT_WORDS` int32. An id out of range takes zeros or writes nothing, and a GPU notes here 1, the id and the
    number of rows. A CPU raises the error itself."""
    scatter: bool = False
    wraps: bool = False
    """Whether negative ids count from the end."""
    claims: View | None = None
    """Set if scattered ids may repeat: scratch of one int32 for each row. The ids then fill their buffer in order, and
    of equal ones the last is written."""


@dataclass(frozen=True)
class Require:
    """Reports that a transform of int32 has no exact result, if the one bool of `wrong` is true."""

    wrong: View
    faults: View
    """As in `Gather`. A GPU sets the last word, and a CPU raises the error itself."""


@dataclass(frozen=True)
class RowOp:
    """out = op(x) · weight + bias along the last axis, where op is one of `ROW_OPS`. "softmax" takes only `x`.

    All views share one shape, with at least one leading axis. A row with NaN or an infinity gives NaN throughout,
    except that "softmax" takes -inf to 0, even where the row holds nothing else.

    The norms first scale a row, and √eps with it, by the power of two that brings the largest near 1, so that no square
    overflows or vanishes. The mean is kept within the row's range, which makes it exact for a constant row.
    """

    op: str
    x: View
    out: View
    weight: View | None = None
    bias: View | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class Reduce:
    """out[..., 0] = the terms of x along its last axis, combined by a row of the table of scalar functions.

    `x` is (*leading, n) and the other views are (*leading, 1), with at least one leading axis, and n > 0. A term is an
    element converted to `dtype`, which is bool, int32, float32 or float64. `out` holds floats if and only if that does.
    Floats are added pairwise or better, in an order that only the views decide.
    """

    function: str
    """One of `reductions.IDENTITIES`."""
    dtype: DType
    x: View
    out: View
    finds_index: bool = False
    """If set, `out` is int32, and gets the index of the first term that is the result. A NaN beats every number."""
    pivot: View | None = None
    """If set, a term is x - pivot, rounded once. It has the dtype of `x`."""
    centre: View | None = None
    """If set, a term is (x - pivot - centre)²."""
    divisor: float = 1.0
    root: bool = False
    """A sum of floats is divided by `divisor`, and then with `root` gives its square root."""


@dataclass(frozen=True)
class Scan:
    """out[..., i] = carry + x[..., 0] + ... + x[..., i], in `dtype`, which is int32, float32 or float64.

    Both are (*leading, n), and `carry` is (*leading, 1), with at least one leading axis. `out` holds floats if and only
    if `dtype` does. The error grows with log(n).
    """

    dtype: DType
    x: View
    out: View
    carry: View | None = None
    exclusive: bool = False
    """If set, each sum stops before x[..., i]."""


@dataclass(frozen=True)
class TopK:
    """The k largest elements of each row of `x`, (*leading, n), in falling order, with at least one leading axis.

    `out` has the dtype of `x` and `indices` is int32; both are (*leading, k). NaN is the largest, the two zeros are
    equal, and equal elements keep their order.
    """

    x: View
    out: View
    indices: View


@dataclass(frozen=True)
class Quantize:
    """Rounds each group of each row of `x`, (M, K), to codes within ±`largest`, half to even.

    scale = max|x| / largest and code = round(x / scale), in float32. A group of zeros has scale 0, and one with a NaN
    or an infinity has scale NaN; the codes of both are 0. `codes` is dense int32, (M, groups · group / 4), and holds
    int8 codes in order. `scales` is dense float32, (M, groups). `group` is a multiple of 32, and may reach past K.
    """

    x: View
    codes: View
    scales: View
    group: int
    largest: int


@dataclass(frozen=True)
class QuantizedGemm:
    """out = activation(x @ weight.T + bias) + residual, with float32 sums.

    `out`, `bias` and `residual` are (M, N), at any strides. `codes`, `high_codes` and `scales` are the weight's N dense
    rows, as core/formats.py lays them out, with `group` codes to a scale.

    `x` is (M, K) at any strides. With `x_scales`, the two are instead the `codes` and `scales` of a `Quantize` with the
    same `group`, and `x` is cut to the weight's padded K.
    """

    x: View
    codes: View
    scales: View
    out: View
    format: BlockFormat
    group: int
    high_codes: View | None = None
    x_scales: View | None = None
    bias: View | None = None
    residual: View | None = None
    activation: str | None = None


@dataclass(frozen=True)
class Prologue:
    """A layer's x becomes rms_norm(x · activation(gate), norm, eps), as far as `gate` and `norm` are set.

    `gate` has the shape of x, and `norm` is (K,). If x and `out` have one half type, it may be rounded to that.
    """

    norm: View | None
    eps: float
    gate: View | None
    activation: str


@dataclass(frozen=True)
class QuantizedLayer:
    """`product`, whose float `x` is first multiplied by `factors`, rotated in blocks, and rounded, as far as is set.

    A backend with no kernels that join these does the steps of `quantized.unfused`.
    """

    product: QuantizedGemm
    factors: View | None = None
    """(K,)."""
    block: int | None = None
    largest: int | None = None
    """That of the `Quantize`."""
    fast: bool = False
    """Whether the turned `x` may be rounded to 11 bits. That, or rounding the weight, is always allowed between an `x`
    and an `out` of half types."""
    fits_float16: bool = False
    """Whether the weight, in either basis, and the bias are known to lie in float16's range."""
    prologue: Prologue | None = None
    """It comes before all the rest. A backend with no kernel that joins it does the steps of `prologue.apart`."""


@dataclass(frozen=True)
class Dequantize:
    """out = the (N, K) weight that packed rows stand for, at any strides. The rest is as in `QuantizedGemm`."""

    codes: View
    scales: View
    out: View
    format: BlockFormat
    group: int
    high_codes: View | None = None


@dataclass(frozen=True)
class Attention:
    """out = softmax(scale · q @ k.T + mask) @ v, over the keys that each query sees. One that sees none gives zeros.

    `q` and `out` are (*batch, members, queries, width): the members are the heads that share their keys. `k` and `v`
    are (*batch, 1, keys, width), and `mask` is (*batch, members, queries, keys). There is at least one batch axis and
    one key. The values may have a width of their own. A bool mask hides a key with False, and a float one with -inf.
    """

    q: View
    k: View
    v: View
    out: View
    scale: float
    causal: bool = False
    """If set, the last query sees all the keys that count, and each earlier one a key fewer."""
    mask: View | None = None
    length: View | None = None
    """int32, (*batch, 1, 1, 1): how many keys count. The others are not read."""
    faults: View | None = None
    """Comes with `length`. One out of range counts as 0, and a GPU notes here 2, the length and the number of keys.
    A CPU raises the error itself."""


@dataclass(frozen=True)
class Rope:
    """Turns pair i of each row of `x` by its position times `turns[i]`.

    `x`, `positions` and `out` are (*batch, heads, tokens, width), with at least one batch axis. The int32 positions
    have no stride along a row. `turns` is dense int32, (width / 2, 2): the lower and the upper word of a fraction of a
    whole turn, in units of 2⁻⁶⁴. `x` may equal `out`.
    """

    x: View
    positions: View
    turns: View
    out: View
    interleaved: bool = False
    """Whether pair i is the elements 2i and 2i + 1, rather than i and i + width / 2."""
    keys: View | None = None
    values: View | None = None
    """If set, both are (*batch, kv_heads, capacity, width), and differ only in their offsets. `x` and `positions` then
    have 2 · kv_heads more heads than `out`. The first half are turned and the others copied, to the rows of `keys` and
    of `values` that their positions name."""
    faults: View | None = None
    """Comes with those, as in `Gather`."""


Spec: TypeAlias = (
    Gemm
    | Attention
    | Rope
    | Hadamard
    | Elementwise
    | RowFormula
    | Gather
    | Require
    | RowOp
    | Reduce
    | Scan
    | TopK
    | Quantize
    | QuantizedGemm
    | QuantizedLayer
    | Dequantize
)


class Constant(Protocol):
    """A hashable description of a small matrix that kernels read, such as a `Base`."""

    @property
    def matrix(self) -> NDArray: ...


class Scratch:
    """The temporary buffers of one call. They take the slots from `first_slot` on."""

    def __init__(self, first_slot: int) -> None:
        self.slots: list[int | tuple[Constant, DType] | tuple[()]] = []
        """A size in bytes, a matrix that the buffer always holds, or () for the device's note of faults."""
        self.results: list[View] = []
        """The results after the first, of an operation that has several."""
        self._first_slot = first_slot
        self._free: list[int] = []

    @contextmanager
    def borrow(self, dtype: DType, shape: Shape) -> Iterator[View]:
        """A dense view for the steps planned inside the block. Later steps reuse its buffer."""
        if not self._free:
            self._free.append(len(self.slots))
            self.slots.append(0)
        index = self._free.pop()
        view, held = View.dense(dtype, shape, self._first_slot + index), self.slots[index]
        assert not isinstance(held, tuple)
        self.slots[index] = max(held, view.nbytes)
        try:
            yield view
        finally:
            self._free.append(index)

    def reserve(self, dtype: DType, shape: Shape) -> View:
        """A dense view whose buffer no other step gets."""
        view = View.dense(dtype, shape, self._first_slot + len(self.slots))
        self.slots.append(view.nbytes)
        return view

    @property
    def sizes(self) -> list[int]:
        """The bytes of each buffer that is not a constant."""
        return [size for size in self.slots if not isinstance(size, tuple)]

    def faults(self) -> View:
        self.slots.append(())
        return View.dense(int32, (FAULT_WORDS,), self._first_slot + len(self.slots) - 1)

    def constant(self, constant: Constant, dtype: DType) -> View:
        self.slots.append((constant, dtype))
        return View.dense(dtype, constant.matrix.shape, self._first_slot + len(self.slots) - 1)

    @contextmanager
    def borrow_like(self, dtype: DType, model: View) -> Iterator[View]:
        """`borrow`, with the shape of `model` and its axes in the same order in memory."""
        order = sorted(range(model.ndim), key=lambda axis: -abs(model.strides[axis]))
        with self.borrow(dtype, model.permute(order).shape) as view:
            yield view.permute([order.index(axis) for axis in range(model.ndim)])
