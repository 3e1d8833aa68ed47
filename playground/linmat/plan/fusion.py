"""The plan of a fused function: its steps get dtypes and shapes, and are grouped into as few kernels as those allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..core.dtypes import DType, accumulator
from ..core.errors import ShapeError
from ..core.promotion import Counted, Signature
from ..core.view import Shape, View, broadcast_shapes
from .elementwise import apply, elementwise, kind_of, passed_as, signature_of
from .formulas import Builder, part_of
from .row_formulas import row_formula
from .specs import Scratch, Spec


class Node(NamedTuple):
    function: str
    arguments: tuple[int, ...]
    """An operand is numbered from -1 down, and the result of an earlier node from 0 up."""
    keepdims: bool | None = None
    """Set if the function totals the last axis of its one argument."""


def shape_after(name: str, node: Node, shapes: Sequence[Shape]) -> Shape:
    """Of a node whose arguments have these shapes."""
    if node.keepdims is None:
        shape = broadcast_shapes(*shapes)
        if shape is None:
            listed = " and ".join(str(shape) for shape in shapes if shape)
            raise ShapeError(f"{name}: {node.function}: shapes {listed} do not broadcast together.")
        return shape
    if shapes[0][-1] == 0 and node.function != "add":
        raise ShapeError(f"{name}: an empty axis has no {node.function}, and the shape is {shapes[0]}.")
    return (*shapes[0][:-1], *(1,) * node.keepdims)


class Graph:
    """The nodes as typed steps. Values are numbered as in `Step`."""

    def __init__(
        self, name: str, nodes: Sequence[Node], kinds: Sequence[Any], shapes: Sequence[Shape], default_float: DType
    ) -> None:
        self.builder = builder = Builder(name, kinds, default_float)
        self.inputs = len(kinds)
        self.shapes = list(shapes)
        self.totals: dict[int, bool] = {}
        """For each, whether it keeps its axis."""
        self._values: list[int] = []
        for node in nodes:
            given = [self.value_of(argument) for argument in node.arguments]
            shape = shape_after(name, node, [self.shapes[value] for value in given])
            if node.keepdims is None:
                value = builder.apply(node.function, given)
            else:
                value = builder.total(node.function, given[0])
                self.totals[value] = node.keepdims
            # A conversion has the shape of what it converts.
            for step in builder.steps[len(self.shapes) - self.inputs :]:
                converts = len(step.arguments) == 1 and len(self.shapes) not in self.totals
                self.shapes.append(self.shapes[step.arguments[0]] if converts else shape)
            self._values.append(value)

    def value_of(self, reference: int) -> int:
        return self._values[reference] if reference >= 0 else -1 - reference

    def view_of(self, reference: int) -> View:
        value = self.value_of(reference)
        return View.dense(self.builder.kinds[value].dtype, self.shapes[value])

    def arguments(self, value: int) -> tuple[int, ...]:
        return self.builder.steps[value - self.inputs].arguments


class Fused(NamedTuple):
    name: str
    arity: int
    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    @property
    def takes_numbers(self) -> bool:
        return True

    @property
    def signature(self) -> Signature:
        steps = [(node.function, tuple(-1 - i for i in node.arguments)) for node in self.nodes]
        return signature_of([f"operand {i}" for i in range(self.arity)], steps, self._result_dtype)

    def _result_dtype(self, counted: Counted) -> DType:
        # The dtypes do not depend on the shapes, so any with enough axes will do.
        shapes = [(1,) * (len(self.nodes) + 1)] * self.arity
        graph = Graph(self.name, self.nodes, counted.operands, shapes, counted.default_float)
        return graph.view_of(self.results[0]).dtype

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        found: list[Shape] = []
        for node in self.nodes:
            found.append(shape_after(self.name, node, [found[i] if i >= 0 else shapes[-1 - i] for i in node.arguments]))
        return found[self.results[0]] if self.results[0] >= 0 else shapes[-1 - self.results[0]]

    def further_results(self, shapes: Sequence[Shape], counted: Counted) -> list[View]:
        graph = Graph(self.name, self.nodes, counted.operands, shapes, counted.default_float)
        return [graph.view_of(result) for result in self.results[1:]]

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        outs = [out, *scratch.results]
        wide = accumulator(*(x.dtype for x in (*outs, *operands) if isinstance(x, View)))
        shapes = [x.shape if isinstance(x, View) else () for x in operands]
        graph = Graph(self.name, self.nodes, [kind_of(x) for x in operands], shapes, wide)
        pairs = zip(operands, graph.builder.kinds, strict=False)
        inputs = [x if isinstance(x, View) else passed_as(self.name, x, kind) for x, kind in pairs]
        targets = [(graph.value_of(result), view) for result, view in zip(self.results, outs, strict=True)]
        return _Scheduler(graph, inputs, wide, scratch).specs(targets)


class _Target(NamedTuple):
    """A value to store, lined up with the rows of a kernel."""

    value: int
    view: View
    """With a last axis that runs along the row, or is of length 1."""
    dropped: bool
    """Whether the value's own axes are only the leading ones, as after a total that does not keep its axis."""
    length: int


class _Scheduler:
    """One kernel serves the results that share their rows. A total that does not line up with those is stored first."""

    def __init__(self, graph: Graph, inputs: Sequence[View | float], wide: DType, scratch: Scratch) -> None:
        self._graph = graph
        self._stored: dict[int, View | float] = dict(enumerate(inputs))
        self._wide = wide
        self._scratch = scratch

    def specs(self, results: Sequence[tuple[int, View]]) -> Iterator[Spec]:
        groups: list[list[_Target]] = []
        for target in (self._target(value, view) for value, view in results if view.size):
            rows = target.view.shape[:-1], target.length
            group = next((group for group in groups if (group[0].view.shape[:-1], group[0].length) == rows), None)
            if group is None:
                groups.append([target])
            else:
                group.append(target)
        for group in groups:
            yield from self._kernel(group)

    def _target(self, value: int, view: View) -> _Target:
        graph, totals = self._graph, self._nearest_totals(value)
        dropped = not view.shape or any(graph.shapes[total] and not graph.totals[total] for total in totals)
        view = view.insert_axis(view.ndim) if dropped else view
        length = self._length_of(totals[0]) if totals and view.shape[-1] == 1 else view.shape[-1]
        return _Target(value, view, dropped, length)

    def _nearest_totals(self, value: int) -> list[int]:
        """Those that the value depends on through no other, and that are still to be computed."""
        reached, totals = {value}, []
        for each in range(value, -1, -1):
            if each in reached and each not in self._stored:
                if each in self._graph.totals:
                    totals.append(each)
                else:
                    reached.update(self._graph.arguments(each))
        return totals

    def _length_of(self, total: int) -> int:
        return self._graph.shapes[self._graph.arguments(total)[0]][-1]

    def _lines_up(self, total: int, dropped: bool, length: int) -> bool:
        scalar = not self._graph.shapes[total]
        return 0 < length == self._length_of(total) and (scalar or self._graph.totals[total] != dropped)

    def _store(self, total: int) -> Iterator[Spec]:
        dtype = self._graph.builder.kinds[total].dtype
        view = self._scratch.reserve(self._wide if dtype.is_float else dtype, self._graph.shapes[total])
        if view.size and self._length_of(total):
            yield from self._kernel([self._target(total, view)])
        elif view.size:
            yield apply(None, [0], view)
        self._stored[total] = view

    def _kernel(self, targets: Sequence[_Target]) -> Iterator[Spec]:
        """A value v may be needed both along the rows and across them. So here it is 2v, or if dropped 2v + 1."""
        graph, length = self._graph, targets[0].length
        wanted = {2 * target.value + target.dropped for target in targets}
        for value in range(len(graph.shapes) - 1, graph.inputs - 1, -1):
            uses = [dropped for dropped in (False, True) if 2 * value + dropped in wanted]
            if value in graph.totals and value not in self._stored:
                if all(self._lines_up(value, dropped, length) for dropped in uses):
                    uses = [False] if uses else []
                else:
                    yield from self._store(value)
            if value not in self._stored:
                wanted.update(2 * argument + dropped for argument in graph.arguments(value) for dropped in uses)

        known: dict[int, Any] = {}
        for value, x in self._stored.items():
            known[2 * value], known[2 * value + 1] = x, x.insert_axis(x.ndim) if isinstance(x, View) else x
        steps = [
            step._replace(arguments=tuple(2 * i + (dropped and value not in graph.totals) for i in step.arguments))
            for value, step in enumerate(graph.builder.steps, start=graph.inputs)
            for dropped in (False, True)
        ]

        def part(chosen: Sequence[_Target]) -> tuple[Any, list[Any], list[int]]:
            results = [2 * target.value + target.dropped for target in chosen]
            formula, reads, numbers = part_of(steps, 2 * graph.inputs, results, known)
            totals = [number for use, number in numbers.items() if use not in known and use // 2 in graph.totals]
            return formula, [known[use] for use in reads], totals

        formula, inputs, totals = part(targets)
        if totals:
            yield row_formula(formula, totals, inputs, [target.view for target in targets], length)
            return
        for whole_rows in (True, False):
            if alike := [target for target in targets if (target.view.shape[-1] == length) == whole_rows]:
                yield elementwise(*part(alike)[:2], [target.view for target in alike])
