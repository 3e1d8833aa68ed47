"""`Executor`: products with weights that the caller holds, cached by shape and by the weights' content."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..backends.coreml import neural_engine
from ..core import options
from ..core.dtypes import DType, NDArray, as_dtype, float16, float32, float64
from ..core.errors import ShapeError
from ..core.promotion import UNTYPED, Kind, Origin, decide_ahead
from ..engine import gpu_tensors, host
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import Device
from ..engine.profiling import Report
from .executor_base import LINEAR, ExecutorBase, batch_of, run_on_neural_engine, shape_of
from .parameter import Parameter, read


class _Weight:
    """The copy of a host weight that later weights are compared with, and its copies on devices."""

    def __init__(self, values: NDArray, source: DType | None) -> None:
        self.values = values.copy(order="C")
        self.source = source
        self._parameters: dict[DType, Parameter] = {}

    def equals(self, values: NDArray, source: DType | None) -> bool:
        if (values.shape, values.dtype, source) != (self.values.shape, self.values.dtype, self.source):
            return False
        # Bits are compared, so that NaN equals itself and -0.0 is not 0.0.
        # The first row goes by itself, because an unrelated weight already differs there.
        ours, theirs = (x.view(f"u{x.itemsize}") for x in (self.values, values))
        rows = max((1 << 18) // max(values.shape[1], 1), 1)
        parts = [slice(1), *(slice(start, start + rows) for start in range(1, len(values), rows))]
        return all(np.array_equal(ours[part], theirs[part]) for part in parts)

    def on(self, dtype: DType, device: Device) -> Array:
        if dtype not in self._parameters:
            device._require(dtype, "Executor")
            self._parameters[dtype] = Parameter(host.convert(self.values, self.source, dtype), dtype, device)
        return self._parameters[dtype].on(device)


def _is_resident(x: Any) -> bool:
    return isinstance(x, Array) or gpu_tensors.is_gpu_tensor(x)


class Executor(ExecutorBase):
    """Runs `x @ weight.T + bias`, and keeps each host weight on the device for as long as it is among the recent ones.

    A host weight is compared with the kept copy on every call, which costs a pass over it: use `Linear` in hot loops.
    An `Array` weight is used where it is, and keyed by its shape.

    >>> with lm.Executor() as executor:
    ...     for weight in (np.eye(2), np.eye(2), -np.eye(2)):
    ...         y = executor.linear([1, 2], weight.astype(np.float32))
    ...     y.tolist(), executor.stats
    ([-1.0, -2.0], Stats(compiles=2, cache_hits=1, kernels=2))
    """

    def prepare(self, weight: Any, batch: int, *, dtype: Any = None) -> None:
        """Uploads and compiles ahead, for `x` of `batch` rows. `dtype` is that of `x`, if not the weight's."""
        batch = options.integer("prepare", "batch", batch, minimum=0)
        dtype = None if dtype is None else as_dtype(dtype)
        with self._lock:
            key, kept = self._find(weight, batch)
            if self._on_neural_engine:
                kept = self._program(key, kept, batch)
            elif isinstance(kept, _Weight):
                held = kept.source or float32
                if dtype is not None and float64 in (held, dtype):
                    held = float64 if dtype is float64 else float32
                key = (*key, held)
                self._warm(kept.on(held, self._place((), held, reads_back=False)), batch, dtype)
            else:
                self._warm(self._at_home(gpu_tensors.owned(weight)), batch, dtype)
            self._keep(key, kept)

    def linear(self, x: Any, weight: Any, bias: Any = None, *, out: Any = None) -> Any:
        """`x @ weight.T + bias`, in the kind of `x`."""
        options.required("linear", x=x, weight=weight)
        ran = Report()
        with self._lock:
            batch = batch_of(x, shape_of(weight, "linear: weight"), bias)
            key, kept = self._find(weight, batch)
            if self._on_neural_engine:
                kept = self._program(key, kept, batch)
                result = run_on_neural_engine(kept[1], x, bias, None, out, len(kept[0].values), ran)
            else:
                if isinstance(kept, _Weight):
                    dtype = self._dtype(kept.source, _kind(x), _kind(bias))
                    key = (*key, dtype)
                    weight = kept.on(dtype, self._place((x, bias, out), dtype))
                result = call(LINEAR, (x, weight, bias, None), out, None, self._chosen, 0, ran)
            self._finish(key, kept, ran)
        return result

    def _find(self, weight: Any, batch: int) -> tuple[tuple[Hashable, ...], Any]:
        """The entry's key, and the kept weight, or True for one that is used where it is."""
        self._require_open()
        options.required("Executor", weight=weight)
        shape = shape_of(weight, "linear: weight")
        if shape is None or len(shape) != 2:
            raise ShapeError(f"Executor: weight has shape {shape} but must be (out_features, in_features).")
        if _is_resident(weight) and not self._on_neural_engine:
            return (batch, shape, str(weight.dtype)), True
        values, source = read(weight, "linear: weight")
        held = dict.fromkeys(key[1] for key in reversed(self._entries) if isinstance(key[1], _Weight))
        kept = next((other for other in held if other.equals(values, source)), None) or _Weight(values, source)
        return (batch, kept), kept

    def _program(self, key: Hashable, kept: _Weight, batch: int) -> tuple[_Weight, Any]:
        outputs, inputs = kept.values.shape
        made: tuple[_Weight, Any] | None = self._entries.get(key)
        weight = host.convert(kept.values, kept.source, float16) if made is None else None
        return made or (kept, neural_engine.Program(batch, inputs, outputs, weight=weight))

    def _dtype(self, source: DType | None, x: Kind | None, bias: Kind | None) -> DType:
        """What the weight counts as beside these operands, by the rules of the functions."""
        kinds = (x, Kind(source, Origin.HOST) if source else UNTYPED, bias, None)
        may_widen = self._chosen is None or float64 in self._chosen.dtypes
        return decide_ahead(LINEAR.name, LINEAR.signature, kinds, None, may_widen).operands[1] or float32


def _kind(x: Any) -> Kind | None:
    """Lists, integers and all that the call itself will refuse count as untyped."""
    dtype = getattr(x, "dtype", None)
    name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    if name in ("float16", "bfloat16", "float32", "float64"):
        return Kind(as_dtype(name), Origin.ARRAY if _is_resident(x) else Origin.HOST)
    return None if x is None else UNTYPED
