"""The backend protocol on Core ML: float16 linear layers become programs, and NumPy does any other work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from ...core.dtypes import NDArray, float16, float32
from ...core.view import View
from ...plan import products
from ...plan.specs import Gemm, Scratch, Spec
from ..cpu.backend import CpuBackend
from ..protocol import Adapter, Frozen, Launch, Timer
from .neural_engine import Program


@dataclass
class Use:
    """What the launches inside `using` are to do, and what they did."""

    predict: bool
    program: Program | None = None


_use: ContextVar[Use | None] = ContextVar("use of Core ML", default=None)


@contextmanager
def using(*, predict: bool = True) -> Iterator[Use]:
    """Hands over the program that a launch in the block loads or finds. Without `predict`, it is not run.

    A program holds its weights on disk and its inputs in memory, so the backend reuses it only while a caller keeps it.
    """
    use = Use(predict)
    token = _use.set(use)
    try:
        yield use
    finally:
        _use.reset(token)


class CoreMlBackend(CpuBackend):
    """Core ML holds no arrays, so the buffers are host memory. It chooses the precision of its own sums."""

    def __init__(self) -> None:
        super().__init__(None)
        self._programs: WeakValueDictionary[Any, Program] = WeakValueDictionary()
        """Those whose weight is an input. One with a constant weight is found through that weight."""

    def prepare(self, spec: Spec, scratch: Scratch) -> list[Launch]:
        if isinstance(spec, Gemm) and _is_half_linear(spec):
            return [Launch("coreml", self._run, (spec.a, spec.b, spec.c, spec.out))]
        return super().prepare(spec, scratch)

    @contextmanager
    def timed(self) -> Iterator[Timer]:
        # Core ML has no clock, and the host's would count loading the program.
        yield lambda: None

    def _run(self, buffers: Sequence[NDArray], views: tuple[View, View, View | None, View]) -> None:
        a, b, c, out = views
        x, weight_io, y = (view.over(buffers[view.slot])[0] for view in (a, b, out))
        bias = None if c is None else c.over(buffers[c.slot])[0, 0]
        memory = buffers[b.slot]
        if type(memory) is Frozen:
            program, weight = self._with_constant(len(x), weight_io, memory, b), None
        elif weight_io.flags.c_contiguous:
            program, weight = self._with_input(len(x), weight_io, "io"), weight_io
        else:
            program, weight = self._with_input(len(x), weight_io, "oi"), weight_io.T
        use = _use.get() or Use(predict=True)
        use.program = program
        if use.predict:
            y[...] = program(x, bias, weight)

    def _with_constant(self, batch: int, weight_io: NDArray, memory: Frozen, view: View) -> Program:
        programs = memory.derived.setdefault(self, WeakValueDictionary())
        return self._loaded(programs, (batch, view), batch, weight_io, weight=weight_io.T)

    def _with_input(self, batch: int, weight_io: NDArray, layout: str) -> Program:
        return self._loaded(self._programs, (batch, weight_io.shape, layout), batch, weight_io, layout=layout)

    def _loaded(
        self, programs: WeakValueDictionary[Any, Program], key: Any, batch: int, weight_io: NDArray, **form: Any
    ) -> Program:
        program = programs.get(key)
        if program is None:
            in_features, out_features = weight_io.shape
            program = programs[key] = Program(batch, in_features, out_features, **form)
        return program


def _is_half_linear(spec: Gemm) -> bool:
    """Whether it is one float16 matrix product, with at most a bias after it."""
    all_half = all(view.dtype is float16 for view in products.views_of(spec).values())
    batch, rows = spec.out.shape[:-2], spec.out.shape[-2]
    bias_at_most = spec.c is None or (spec.beta == 1 and (rows == 1 or spec.c.strides[-2] == 0))
    unfused = spec.alpha == 1 and spec.activation is None and spec.residual is None
    return all_half and batch == (1,) and bias_at_most and unfused


# Planning asks for float32, the width of the sums of any product. Such work is left to NumPy.
ADAPTER = Adapter(kind="ane", description="Core ML", dtypes=(float16, float32), is_software=False, open=CoreMlBackend)
