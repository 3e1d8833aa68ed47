"""`DynamicExecutor`: products whose weights may change on every call, cached by shape alone."""

from __future__ import annotations

import math
from typing import Any

from ..backends.coreml import neural_engine
from ..core import options
from ..core.dtypes import as_dtype, float16, float32
from ..core.errors import ArgumentError, ShapeError
from ..engine import gpu_tensors, host, recording
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import DeviceLike
from ..engine.profiling import Report
from ..ops.creation import empty, zeros
from ..ops.gather import gather
from ..plan.products import Affine
from .executor_base import LINEAR, ExecutorBase, batch_of, run_on_neural_engine, shape_of
from .table import Table

_LAYOUTS = {"oi": LINEAR, "io": Affine("linear", False, None, weight_is_io=True)}


class DynamicExecutor(ExecutorBase):
    """Runs `x @ weight.T + bias` with one cache entry for each (batch, in, out), whatever the weights.

    >>> with lm.DynamicExecutor() as executor:
    ...     executor.prime([[1, 2], [3, 4]])
    ...     executor.update_rows([0], [[10, 20]])
    ...     executor.linear([1, 1]).tolist(), executor.one_hot([1]).tolist()
    ([13.0, 24.0], [[3.0, 4.0]])
    """

    def __init__(self, device: DeviceLike = None, *, max_entries: int = 64) -> None:
        super().__init__(device, max_entries=max_entries)
        self._table: Table | None = None

    def prepare(self, batch: int, in_features: int, out_features: int, *, dtype: Any = "float32") -> None:
        """Compiles ahead for this shape and dtype: both layouts, and `one_hot`."""
        sizes = {"batch": batch, "in_features": in_features, "out_features": out_features}
        batch, inputs, outputs = key = tuple(options.integer("prepare", *item, minimum=0) for item in sizes.items())
        with self._lock:
            self._require_open()
            programs = self._entries.get(key, {})
            if self._on_neural_engine:
                for layout in _LAYOUTS:
                    self._program(programs, key, layout)
            else:
                device = self._place((), as_dtype(dtype), reads_back=False)
                weight = empty((inputs, outputs), dtype, device)
                self._warm(weight.T, batch)
                self._warm(weight.reshape(outputs, inputs), batch)
                if inputs:
                    gather("one_hot", weight, zeros(batch, "int32", device), None)
            self._keep(key, programs)

    def linear(self, x: Any, weight: Any = None, bias: Any = None, *, layout: str = "oi", out: Any = None) -> Any:
        """`x @ weight.T + bias`, or `x @ weight + bias` for layout "io". With no weight, the primed one is used."""
        options.required("linear", x=x)
        layout = options.one_of("linear", "layout", layout, tuple(_LAYOUTS))
        ran = Report()
        with self._lock:
            self._require_open()
            if weight is None:
                layout, weight = "io", self._primed("linear with no weight", (x, bias, out))
            shape = shape_of(weight, "linear: weight") or ()
            batch = batch_of(x, shape[::-1] if layout == "io" else shape, bias)
            key = (batch, *(shape if layout == "io" else shape[::-1]))
            programs = self._entries.get(key, {})
            if self._on_neural_engine:
                result = run_on_neural_engine(self._program(programs, key, layout), x, bias, weight, out, key[2], ran)
            else:
                result = call(_LAYOUTS[layout], (x, weight, bias, None), out, None, self._chosen, 0, ran)
            self._finish(key, programs, ran)
        return result

    def prime(self, weight_io: Any) -> None:
        """Keeps a copy of an [in, out] weight on the device, for `linear(x)`, `one_hot` and `update_rows`."""
        options.required("prime", weight_io=weight_io)
        if recording.current():
            raise ArgumentError("capture cannot record prime. Call it before capturing.")
        with self._lock:
            self._require_open()
            weight = gpu_tensors.owned(weight_io)
            if len(shape := shape_of(weight, "prime: weight") or ()) != 2:
                raise ShapeError(f"prime: weight has shape {shape} but must be (in_features, out_features).")
            if isinstance(weight, Array):
                dtype = self._at_home(weight).dtype
            else:
                dtype = host.coerce(weight, "prime: weight")[1].dtype("prime: weight") or float32
            dtype = float16 if self._on_neural_engine else as_dtype(dtype)
            self._table = Table(weight, dtype, self._place((weight,), dtype, reads_back=False))

    def update_rows(self, rows: Any, values: Any) -> None:
        """Sets row `rows[i]` of the primed weight to `values[i]`. Only those rows move to the device."""
        options.required("update_rows", rows=rows, values=values)
        with self._lock:
            self._require_table("update_rows").update(rows, values)

    def one_hot(self, ids: Any, *, out: Any = None) -> Any:
        """One-hot rows times the primed weight, done as a gather: row `t` is the weight's row `ids[t]`."""
        options.required("one_hot", ids=ids)
        ran = Report()
        with self._lock:
            table = self._primed("one_hot", (ids, out))
            result = gather("one_hot", table, ids, out, like=1, report=ran)
            key = (math.prod(result.shape[:-1]), *table.shape)
            self._finish(key, self._entries.get(key, {}), ran)
        return result

    def close(self) -> None:
        with self._lock:
            super().close()
            self._table = None

    def _require_table(self, what: str) -> Table:
        self._require_open()
        if self._table is None:
            raise ArgumentError(f"{what} needs primed weights. Call prime(weight_io) first.")
        return self._table

    def _primed(self, what: str, operands: tuple[Any, ...]) -> Array:
        table = self._require_table(what)
        if record := recording.current():
            record.require(lambda: self._table is table, "the executor's primed weight")
        return table.on(self._place(operands, table.dtype))

    def _program(self, programs: dict[str, Any], key: tuple[int, ...], layout: str) -> Any:
        if layout not in programs:
            programs[layout] = neural_engine.Program(key[0], key[1], key[2], layout=layout)
        return programs[layout]
