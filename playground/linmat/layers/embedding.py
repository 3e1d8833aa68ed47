"""`Embedding`: a table of rows, float or packed, that is also the weight of an output head."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import options, packing
from ..core.dtypes import NDArray, float16, float32
from ..core.errors import ArgumentError, FormatError, ShapeError
from ..core.formats import PLANES, BlockFormat
from ..core.packing import Packed
from ..engine import gpu_tensors, recording
from ..engine.array import Array
from ..engine.device import DeviceLike
from ..ops import ids as indices
from ..ops.gather import gather, look_up
from ..plan.quantized import QuantizedTake
from . import codes as checks
from . import state
from .base import Layer
from .linear import Linear
from .parameter import read
from .quantized import QuantizedLinear

_KIND = "Embedding"
_FORMAT_VERSION = 1
_HEAD = "head."
_GROUP_SIZE = 32
# Below this, a float16 scale keeps too few digits to use its codes' range.
_SMALLEST_HALF_SCALE = 2.0**-20


class Embedding(Layer):
    """Rows of a table by their ids. `as_linear` multiplies by the same memory, as a tied output head does.

    >>> embedding = lm.Embedding.from_weights([[1, 2], [3, -4], [1, 8]], bits=4)
    >>> embedding([2, 1]).tolist(), embedding.as_linear([1, 1]).tolist()
    ([[1.0, 8.0], [3.0, -4.0]], [3.0, -1.0, 9.0])
    """

    _head: Linear | QuantizedLinear

    def __init__(self) -> None:
        raise ArgumentError("make an Embedding with Embedding.from_weights, .from_linear or .from_state_dict.")

    @classmethod
    def from_weights(cls, table: Any, *, bits: int | None = None, device: DeviceLike = None) -> Embedding:
        """A copy of the [rows, width] `table`: in its own dtype, or as codes of 2, 3, 4, 5, 6 or 8 `bits`.

        Each 32 codes share a scale. `device` defaults to the table's if that is an `Array`.
        """
        options.required(_KIND, table=table)
        if bits is not None and options.integer(_KIND, "bits", bits) not in PLANES:
            raise ArgumentError(f"{_KIND}: bits is {bits} but must be None or one of {', '.join(map(str, PLANES))}.")
        table = gpu_tensors.owned(table)
        shape = table.shape if hasattr(table, "shape") else read(table, f"{_KIND}: table")[0].shape
        if len(shape) != 2 or not shape[1]:
            raise ShapeError(f"{_KIND}: table has shape {tuple(shape)} but must be (rows, width), with some width.")
        if bits is None:
            return cls.from_linear(Linear.from_weights(table, device=device))
        head = QuantizedLinear._on(device, table.device if isinstance(table, Array) else None)
        return cls.from_linear(head._holding(_rounded(checks.finite(table, "table", _KIND), int(bits))))

    @classmethod
    def from_linear(cls, layer: Linear | QuantizedLinear) -> Embedding:
        """The table that is `layer`'s [out, in] weight, on the same memory. `as_linear` calls `layer`.

        This is the way to a table that `lm.quantize` rounded, or that `lm.load_gguf` read.
        """
        if not isinstance(layer, Linear | QuantizedLinear):
            raise ArgumentError(
                f"{_KIND}.from_linear takes a Linear or a QuantizedLinear, not {type(layer).__name__}. "
                "For an array use Embedding.from_weights."
            )
        embedding = cls.__new__(cls)
        embedding._tie(layer)
        return embedding

    def _tie(self, head: Linear | QuantizedLinear) -> None:
        self._head = head
        self._device, self._asked, self._chosen, self._direct = head._device, head._asked, head._chosen, head._direct

    def __call__(self, ids: Any, *, out: Any = None, out_dtype: Any = None) -> Any:
        """The rows, [..., width], in the kind of `ids`. Those of a packed table are float32."""
        options.required(_KIND, ids=ids)
        head = self._head
        device = self._device if type(ids) in self._direct else self._device_for(ids, None, out)
        if device is None:
            raise ArgumentError(f"{_KIND}: ids is a Dask array, which it does not take. Pass ids.compute().")
        if isinstance(head, Linear):
            weight = head._weight
            if record := recording.current():
                record.require(lambda: head._weight is weight, f"the table of {self!r}")
            return gather("embedding", weight.on(device), ids, out, out_dtype, like=1)
        codes, scales, _, factors, high_codes = (parameter and parameter.on(device) for parameter in head._parameters)
        given = indices.operand(ids, "embedding: ids")
        checked = indices.check_range(given, head.out_features, "embedding")
        op = QuantizedTake("embedding", head._op.weight_shape, head._op.format, head._op.block, checked)
        return look_up(op, (codes, given, high_codes, scales, factors), ids, out, out_dtype, like=1)

    def as_linear(
        self,
        x: Any,
        *,
        norm: Any = None,
        eps: float = 1e-6,
        residual: Any = None,
        out: Any = None,
        out_dtype: Any = None,
    ) -> Any:
        """`x @ table.T`, [..., rows], as a `Linear` or a `QuantizedLinear` with that weight gives it."""
        return self._head(x, norm=norm, eps=eps, residual=residual, out=out, out_dtype=out_dtype)

    def dequantize(self) -> NDArray:
        """The [rows, width] table that the layer stands for, as float32."""
        head = self._head
        return head.weight.astype(np.float32) if isinstance(head, Linear) else head.dequantize()

    @property
    def num_embeddings(self) -> int:
        return self._head.out_features

    @property
    def embedding_dim(self) -> int:
        return self._head.in_features

    @property
    def bits(self) -> int | None:
        """None for a table of floats."""
        return None if isinstance(self._head, Linear) else self._head.bits

    @property
    def nbytes(self) -> int:
        """What the layer takes on its device, as a table and a head together."""
        head = self._head
        return head.parameter_count * head.dtype.itemsize if isinstance(head, Linear) else head.nbytes

    def state_dict(self) -> dict[str, Any]:
        """All that makes the layer, as tensors that `save_safetensors` takes. docs/formats.md lists the keys."""
        head = {_HEAD + key: value for key, value in self._head.state_dict().items()}
        return {**state.header(_KIND, _FORMAT_VERSION), **head}

    def _restore(self, saved: Mapping[str, Any], device: DeviceLike) -> None:
        keys = [key for key in saved if str(key).startswith(_HEAD)] if isinstance(saved, Mapping) else []
        state.check(saved, _KIND, _FORMAT_VERSION, (f"{_HEAD}layer", f"{_HEAD}format_version"), tuple(keys))
        head = {key.removeprefix(_HEAD): saved[key] for key in keys}
        kinds: dict[str, type[Linear | QuantizedLinear]] = {"Linear": Linear, "QuantizedLinear": QuantizedLinear}
        if (kind := state.read_text(head, "layer")) not in kinds:
            raise FormatError(f"the saved {_KIND} is damaged: its table is a {kind}, not a {' or a '.join(kinds)}.")
        self._tie(kinds[kind].from_state_dict(head, device=device))

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(pickled)
        self._head._asked = self._asked

    def __repr__(self) -> str:
        held = f"dtype={self._head.dtype!r}" if isinstance(self._head, Linear) else f"bits={self.bits}"
        return f"Embedding({self.num_embeddings}, {self.embedding_dim}, {held}, device={self._device.name!r})"


def _rounded(table: NDArray, bits: int) -> checks.Contents:
    """The nearest codes, with float16 scales if every row's are within that dtype's range."""
    rows, width = table.shape
    format = BlockFormat(bits, _GROUP_SIZE)
    sizes = np.maximum(table.max(1).astype(np.float64), -table.min(1).astype(np.float64)) / format.middle
    if ((sizes == 0) | ((sizes >= _SMALLEST_HALF_SCALE) & (2 * sizes <= np.finfo(np.float16).max))).all():
        format = format._replace(scale_dtype=float16)
    packed, groups = Packed.empty(format, rows, width), format.groups(width)
    for part in packing.row_chunks(rows, width):
        padded = np.pad(table[part].astype(np.float64), ((0, 0), (0, groups * _GROUP_SIZE - width)))
        grouped = padded.reshape(len(padded), groups, _GROUP_SIZE)
        scales = _scales(grouped, format)
        steps = grouped / np.where(scales == 0, np.inf, scales)[..., None]
        codes = np.rint(steps).clip(*format.code_range).reshape(padded.shape)[:, :width]
        packing.pack(format, codes.astype(np.int8), scales, None, packed.rows(part))
    if format.scale_dtype is float32 and not np.isfinite(packed.scales).all():
        raise ArgumentError(f"{_KIND}: the table is too large for float32.")
    return checks.completed(checks.describe(table.shape, format, None, None, None), packed, None, None)


def _scales(grouped: NDArray, format: BlockFormat) -> NDArray:
    """The smallest with which no value is off by more than half a step.

    There is one more negative code than there are positive ones, so a scale's sign gives it to the longer side.
    """
    above, below = grouped.max(-1), -grouped.min(-1)
    longer, shorter = np.maximum(above, below), np.minimum(above, below)
    needed = np.maximum(longer / format.middle, shorter / (format.middle - 0.5))
    with np.errstate(over="ignore"):
        sizes = needed.astype(format.scale_dtype.storage)
    sizes = np.where(sizes < needed, np.nextafter(sizes, sizes.dtype.type(np.inf)), sizes)
    scales: NDArray = np.where(above > below, -sizes, sizes)
    return scales
