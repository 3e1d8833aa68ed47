"""`DynamicExecutor`: products whose weights may change on every call, cached by shape alone."""

from __future__ import annotations

import math
from typing import Any

from ..core import options
from ..core.dtypes import as_dtype, float32
from ..core.errors import ArgumentError, ShapeError
from ..engine import gpu_tensors, host, recording
from ..engine.array import Array
from ..engine.device import DeviceLike
from ..engine.profiling import Report
from ..ops.creation import empty, zeros
from ..ops.gather import gather
from ..plan.products import Affine
from .executor_base import LINEAR, ExecutorBase, batch_of
from .routes import shape_of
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
        batch = options.integer("prepare", "batch", batch, minimum=0)
        inputs = options.integer("prepare", "in_features", in_features, minimum=0)
        outputs = options.integer("prepare", "out_features", out_features, minimum=0)
        key = batch, inputs, outputs
        with self._lock:
            self._require_open()
            held = self._held(key)
            dtype = self._route.weight_dtype(as_dtype(dtype))
            device = self._route.place((), dtype, reads_back=False)
            weight_io = empty((inputs, outputs), dtype, device)
            self._route.warm(_LAYOUTS["io"], weight_io, batch, None, held)
            self._route.warm(_LAYOUTS["oi"], weight_io.reshape(outputs, inputs), batch, None, held)
            if inputs:
                gather("one_hot", weight_io, zeros(batch, "int32", device), None)
            self._keep(key, held)

    def linear(self, x: Any, weight: Any = None, bias: Any = None, *, layout: str = "oi", out: Any = None) -> Any:
        """`x @ weight.T + bias`, or `x @ weight + bias` for layout "io". With no weight, the primed one is used."""
        options.required("linear", x=x)
        layout = options.one_of("linear", "layout", layout, tuple(_LAYOUTS))
        report = Report()
        with self._lock:
            self._require_open()
            if weight is None:
                layout, weight = "io", self._primed("linear with no weight", (x, bias, out))
            shape = shape_of(weight, "linear: weight") or ()
            shape_oi = shape[::-1] if layout == "io" else shape
            key = (batch_of(x, shape_oi, bias), *shape_oi[::-1])
            held = self._held(key)
            result = self._route.linear(_LAYOUTS[layout], x, weight, bias, out, held, report)
            self._finish(key, held, report)
        return result

    def prime(self, weight_io: Any) -> None:
        """Keeps a copy of an [in, out] weight on the device, for `linear(x)`, `one_hot` and `update_rows`."""
        options.required("prime", weight_io=weight_io)
        if recording.current():
            raise ArgumentError("capture cannot record prime. Call it before capturing.")
        with self._lock:
            self._require_open()
            weight = gpu_tensors.owned(weight_io)
            shape = shape_of(weight, "prime: weight") or ()
            if len(shape) != 2:
                raise ShapeError(f"prime: weight has shape {shape} but must be (in_features, out_features).")
            if isinstance(weight, Array):
                dtype = self._route.at_home(weight).dtype
            else:
                _, form = host.coerce(weight, "prime: weight")
                dtype = form.dtype("prime: weight") or float32
            dtype = self._route.weight_dtype(as_dtype(dtype))
            self._table = Table(weight, dtype, self._route.place((weight,), dtype, reads_back=False))

    def update_rows(self, rows: Any, values: Any) -> None:
        """Sets row `rows[i]` of the primed weight to `values[i]`. Only those rows move to the device."""
        options.required("update_rows", rows=rows, values=values)
        with self._lock:
            self._require_table("update_rows").update(rows, values)

    def one_hot(self, ids: Any, *, out: Any = None) -> Any:
        """One-hot rows times the primed weight, done as a gather: row `t` is the weight's row `ids[t]`."""
        options.required("one_hot", ids=ids)
        report = Report()
        with self._lock:
            table = self._primed("one_hot", (ids, out))
            result = gather("one_hot", table, ids, out, like=1, report=report)
            key = (math.prod(result.shape[:-1]), *table.shape)
            self._finish(key, self._held(key), report)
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
        return table.on(self._route.place(operands, table.dtype))
