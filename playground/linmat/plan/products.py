"""Plans for `matmul`, `gemm` and `linear`: each becomes one `Gemm`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.errors import ShapeError
from ..core.promotion import Operand, Signature
from ..core.view import Shape, View, broadcast_shapes, merge_axes, require_broadcastable
from .elementwise import Expression
from .specs import Elementwise, Gemm, Scratch, Spec


class Product(NamedTuple):
    """alpha · op(a) @ op(b) + beta · c, by the rules of `numpy.matmul`."""

    name: str
    allow_tf32: bool
    alpha: float = 1.0
    beta: float = 0.0
    trans_a: bool = False
    trans_b: bool = False

    @property
    def signature(self) -> Signature:
        return Signature((Operand("a"), Operand("b"), Operand("c")))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        a, b, c = shapes
        if not a or not b:
            raise ShapeError(f"{self.name}: a has shape {a} and b has shape {b}, but both need an axis; scale with *.")
        if self.trans_a:
            a = (*a[:-2], *reversed(a[-2:]))
        if self.trans_b:
            b = (*b[:-2], *reversed(b[-2:]))
        depth = b[-2] if len(b) > 1 else b[0]
        if a[-1] != depth:
            raise ShapeError(f"{self.name}: the inner sizes of {self._given(shapes)} differ: {a[-1]} and {depth}.")
        batch = broadcast_shapes(a[:-2], b[:-2])
        if batch is None:
            given = self._given(shapes)
            raise ShapeError(f"{self.name}: the batch axes of {given} do not broadcast: {a[:-2]} and {b[:-2]}.")
        result = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
        if c is not None:
            require_broadcastable(f"{self.name}: c", c, result)
        return result

    def _given(self, shapes: Sequence[Any]) -> str:
        a, b, _ = shapes
        return f"a (shape {a}{', transposed' * self.trans_a}) and b (shape {b}{', transposed' * self.trans_b})"

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        a, b, c = operands
        results = [out] if c is None or self.beta == 0 else [out, c.broadcast(out.shape)]
        if b.ndim == 1:
            b, results = b.insert_axis(1), [view.insert_axis(view.ndim) for view in results]
        elif self.trans_b:
            b = b.swap_last()
        if a.ndim == 1:
            a, results = a.insert_axis(0), [view.insert_axis(view.ndim - 1) for view in results]
        elif self.trans_a:
            a = a.swap_last()
        out, c = results[0], results[1] if len(results) > 1 else None
        yield simplify(Gemm(a, b, out, c, alpha=self.alpha, beta=self.beta, allow_tf32=self.allow_tf32))


class Affine(NamedTuple):
    """activation(x @ weight.T + bias) + residual."""

    name: str
    allow_tf32: bool
    activation: str | None
    weight_is_io: bool = False
    """Whether the weight is given as [in, out]."""

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x"), Operand("weight"), Operand("bias"), Operand("residual")))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        x, weight, bias, residual = shapes
        weight = weight[::-1] if self.weight_is_io else weight
        if len(weight) != 2:
            raise ShapeError(f"linear: weight has shape {weight} but must be (out_features, in_features).")
        if not x:
            raise ShapeError(f"linear: x is a scalar but weight {weight} expects a last axis of {weight[1]}.")
        if x[-1] != weight[1]:
            raise ShapeError(f"linear: x has {x[-1]} features (shape {x}) but weight {weight} expects {weight[1]}.")
        if bias is not None and bias != weight[:1]:
            raise ShapeError(f"linear: bias has shape {bias} but weight {weight} needs {weight[:1]}.")
        result = (*x[:-1], weight[0])
        if residual is not None:
            require_broadcastable("linear: residual", residual, result)
        return result

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        x, weight, *addends = operands
        if x.ndim == 1:
            x, out = x.insert_axis(0), out.insert_axis(0)
        bias, residual = (view and view.broadcast(out.shape) for view in addends)
        b = weight if self.weight_is_io else weight.swap_last()
        spec = Gemm(x, b, out, bias, residual, activation=self.activation, allow_tf32=self.allow_tf32)
        yield simplify(spec)


def views_of(spec: Gemm) -> dict[str, View]:
    """The views that are present, by field name."""
    views = {"a": spec.a, "b": spec.b, "out": spec.out, "c": spec.c, "residual": spec.residual}
    return {name: view for name, view in views.items() if view is not None}


def map_views(spec: Gemm, change: Callable[[str, View], View]) -> Gemm:
    changed: dict[str, Any] = {name: change(name, view) for name, view in views_of(spec).items()}
    return replace(spec, **changed)


def epilogue(spec: Gemm, sums: View) -> Elementwise:
    """The rest of the work, once `sums` holds a @ b."""
    operands: list[View | float] = [spec.alpha, sums]
    operands += [spec.beta, spec.c] if spec.c else []
    operands += [spec.residual] if spec.residual else []
    steps: list[tuple[str, tuple[int, ...]]] = []

    def step(function: str, *arguments: int) -> int:
        steps.append((function, arguments))
        return len(operands) + len(steps) - 1

    y = step("multiply", 0, 1)
    if spec.c:
        y = step("add", y, step("multiply", 2, 3))
    if spec.activation:
        y = step(spec.activation, y)
    if spec.residual:
        step("add", y, len(operands) - 1)
    return Expression("epilogue", len(operands), tuple(steps)).spec(operands, spec.out)


def transposed(spec: Gemm) -> Gemm:
    """The same work, written as outᵀ = bᵀ @ aᵀ."""
    return map_views(replace(spec, a=spec.b, b=spec.a), lambda _, view: view.swap_last())


def simplify(spec: Gemm) -> Gemm:
    """Broadcasts the batch axes, merges them, and folds those that share one `b` into M."""
    batch = spec.out.shape[:-2]
    spec = _merge_batch(map_views(spec, lambda _, view: view.broadcast((*batch, *view.shape[-2:]))))
    while spec.out.shape[-3] > 1 and spec.b.strides[-3] == 0:
        # Folding needs the last batch axis to continue the rows of every view but b.
        rows = [view.permute([-3, -2, -1]) for name, view in views_of(spec).items() if name != "b"]
        if merge_axes(rows, keep=1)[0].ndim > 2:
            break
        spec = _merge_batch(map_views(spec, _fold_into_rows))
    return spec


def _fold_into_rows(name: str, view: View) -> View:
    if name == "b":
        return view.narrow(-3, 0, 1)
    count, m, width = view.shape[-3:]
    step = view.strides[-2] if m > 1 else view.strides[-3]
    return view._replace(
        shape=(*view.shape[:-3], 1, count * m, width), strides=(*view.strides[:-3], 0, step, view.strides[-1])
    )


def _merge_batch(spec: Gemm) -> Gemm:
    views = views_of(spec)
    merged = dict(zip(views, merge_axes(list(views.values()), keep=2), strict=True))
    return map_views(spec, lambda name, _: merged[name])
