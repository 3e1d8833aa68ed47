"""`Executor`: products with weights that the caller holds, cached by shape and by the weights' content."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core import options
from ..core.dtypes import DType, NDArray, as_dtype, float32, float64
from ..core.errors import ShapeError
from ..core.promotion import UNTYPED, Kind, Origin, decide_ahead
from ..engine import gpu_tensors, host
from ..engine.array import Array
from ..engine.device import Device
from ..engine.profiling import Report
from .executor_base import LINEAR, ExecutorBase, batch_of
from .parameter import Parameter, read
from .routes import is_resident, shape_of

_COMPARED_AT_ONCE = 1 << 18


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
        rows = max(_COMPARED_AT_ONCE // max(values.shape[1], 1), 1)
        parts = [slice(1)]
        parts += [slice(start, start + rows) for start in range(1, len(values), rows)]
        return all(np.array_equal(ours[part], theirs[part]) for part in parts)

    def on(self, dtype: DType, device: Device) -> Array:
        if dtype not in self._parameters:
            device._require(dtype, "Executor")
            self._parameters[dtype] = Parameter(host.convert(self.values, self.source, dtype), dtype, device)
        return self._parameters[dtype].on(device)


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
            if kept is None:
                weight = self._route.at_home(gpu_tensors.owned(weight))
            else:
                kept_as = self._route.weight_dtype(_beside_array(kept.source or float32, dtype))
                key = (*key, kept_as)
                weight = kept.on(kept_as, self._route.place_constant((), kept_as, reads_back=False))
            held = self._held(key)
            self._route.warm(LINEAR, weight, batch, dtype, held)
            self._keep(key, held)

    def linear(self, x: Any, weight: Any, bias: Any = None, *, out: Any = None) -> Any:
        """`x @ weight.T + bias`, in the kind of `x`."""
        options.required("linear", x=x, weight=weight)
        report = Report()
        with self._lock:
            batch = batch_of(x, shape_of(weight, "linear: weight"), bias)
            key, kept = self._find(weight, batch)
            if kept is not None:
                kept_as = self._route.weight_dtype(self._dtype(kept.source, _kind(x), _kind(bias)))
                key = (*key, kept_as)
                weight = kept.on(kept_as, self._route.place_constant((x, bias, out), kept_as))
            held = self._held(key)
            result = self._route.linear(LINEAR, x, weight, bias, out, held, report)
            self._finish(key, held, report)
        return result

    def _find(self, weight: Any, batch: int) -> tuple[tuple[Hashable, ...], _Weight | None]:
        """The entry's key, and the kept weight, or None for one that is used where it is."""
        self._require_open()
        options.required("Executor", weight=weight)
        shape = shape_of(weight, "linear: weight")
        if shape is None or len(shape) != 2:
            raise ShapeError(f"Executor: weight has shape {shape} but must be (out_features, in_features).")
        if self._route.uses_in_place(weight):
            return (batch, shape, str(weight.dtype)), None
        values, source = read(weight, "linear: weight")
        newest_first = dict.fromkeys(key[1] for key in reversed(self._entries))
        for kept in newest_first:
            if isinstance(kept, _Weight) and kept.equals(values, source):
                return (batch, kept), kept
        kept = _Weight(values, source)
        return (batch, kept), kept

    def _dtype(self, source: DType | None, x: Kind | None, bias: Kind | None) -> DType:
        """What the weight counts as beside these operands, by the rules of the functions."""
        kinds = (x, Kind(source, Origin.HOST) if source else UNTYPED, bias, None)
        may_widen = self._route.chosen is None or float64 in self._route.chosen.dtypes
        return decide_ahead(LINEAR.name, LINEAR.signature, kinds, None, may_widen).operands[1] or float32


def _beside_array(weight: DType, x: DType | None) -> DType:
    """What a host weight counts as beside `x`. It is float64 only if `x` is."""
    if x is float64:
        return float64
    return float32 if x is not None and weight is float64 else weight


def _kind(x: Any) -> Kind | None:
    """Lists, integers and all that the call itself will refuse count as untyped."""
    dtype = getattr(x, "dtype", None)
    name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    if name in ("float16", "bfloat16", "float32", "float64"):
        return Kind(as_dtype(name), Origin.ARRAY if is_resident(x) else Origin.HOST)
    return None if x is None else UNTYPED
