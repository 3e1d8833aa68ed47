"""Host data as users hand it over (NumPy, lists, PyTorch), and its way into a buffer."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from ..core import dtypes, ram
from ..core.dtypes import DType, NDArray, bfloat16, bool_, float64, int32
from ..core.errors import ArgumentError, DeviceError, DTypeError, FuseError, IndexingError, ShapeError
from ..core.promotion import Kind, Origin
from ..core.view import MAX_AXES, Shape, View

BFLOAT16_BITS = "bfloat16 bits"
# The element of a list, by NumPy's letter for the sort of its numbers.
_LISTS = {"f": "listed floats", "i": "listed integers", "u": "listed integers", "b": "listed booleans"}
_NAMED_KINDS = {
    BFLOAT16_BITS: Kind(bfloat16, Origin.HOST),
    _LISTS["f"]: Kind(float64, Origin.UNTYPED),
    _LISTS["i"]: Kind(int32, Origin.UNTYPED),
    _LISTS["b"]: Kind(bool_, Origin.UNTYPED),
}


def kind_of(element: np.dtype[Any] | str, what: str) -> Kind:
    if isinstance(element, str):
        return _NAMED_KINDS[element]
    if dtype := dtypes.of_host(element, what):
        return Kind(dtype, Origin.HOST)
    if element.kind == "b":
        return Kind(bool_, Origin.HOST)
    return Kind(int32, Origin.HOST if element.name == "int32" else Origin.UNTYPED)


class Form(NamedTuple):
    """All that planning needs to know about host data. Calls make it as a plain tuple, which is quicker."""

    element: np.dtype[Any] | str
    shape: Shape
    byte_strides: tuple[int, ...]
    aligned: bool

    def dtype(self, what: str) -> DType | None:
        """None for lists, integers and booleans, which take their dtype from the other operands."""
        if isinstance(self.element, str):
            return bfloat16 if self.element == BFLOAT16_BITS else None
        return dtypes.of_host(self.element, what)


def is_torch(data: object) -> bool:
    torch = sys.modules.get("torch")
    # Another thread may be half way through importing it.
    return torch is not None and isinstance(data, getattr(torch, "Tensor", ()))


def is_dask(data: object) -> bool:
    # Another thread may be in the middle of importing it.
    return isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ()))


def coerce(data: Any, what: str) -> tuple[NDArray, Form]:
    """`data` as a NumPy array, sharing its memory where it has any. bfloat16 comes as its bits."""
    element: str | None = None
    if is_torch(data):
        values, element = _from_torch(data, what)
    else:
        if getattr(data, "mask", None) is not None and isinstance(data, np.ndarray) and np.ma.is_masked(data):
            raise DTypeError(f"{what} has masked elements, and linmat has no masks. Pass x.filled(value).")
        if isinstance(data, list | tuple | range):
            _require_bounded(data, what)
        try:
            values = np.asarray(data)
        except (FuseError, DeviceError) as error:
            raise type(error)(f"{what}: {error}") from None
        except ValueError as error:
            raise ShapeError(f"{what} is not rectangular: {error}") from None
        except (TypeError, RuntimeError) as error:
            raise DTypeError(f"{what} cannot be read as host data: {error}") from None
        if dtypes.of_host(values.dtype, what) is bfloat16:
            values, element = values.view(np.uint16), BFLOAT16_BITS
        if isinstance(data, list | tuple) or type(data) is float:
            values = dtypes.decode(values, bfloat16) if element else values
            element = _LISTS[values.dtype.kind]
    return values, Form(element or values.dtype, values.shape, values.strides, values.flags.aligned)


def _require_bounded(data: Any, what: str) -> None:
    """NumPy visits every item before it refuses any, so the first of each level is measured here."""
    count = 1
    for _ in range(MAX_AXES + 1):
        if not isinstance(data, list | tuple | range) or not data:
            return ram.require(count * getattr(data, "nbytes", 8))
        count *= (data[-1] - data[0]) // data.step + 1 if isinstance(data, range) else len(data)
        data = data[0]
    raise ShapeError(f"{what} has lists within lists more than {MAX_AXES} deep, or holds itself.")


def require_no_gradient(data: Any, what: str) -> None:
    if is_torch(data) and data.requires_grad:
        raise ArgumentError(
            f"{what} requires gradients, which this function would drop. "
            "linmat.torch.linear and linmat.torch.fwht keep them; otherwise pass x.detach()."
        )


def note_write(out: Any) -> None:
    """Tells autograd that a tensor changed, so that a backward pass that saved it fails instead of being wrong."""
    if is_torch(out) and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)


def _from_torch(tensor: Any, what: str) -> tuple[NDArray, str | None]:
    torch = sys.modules["torch"]
    require_no_gradient(tensor, what)
    if tensor.device.type != "cpu":
        raise DeviceError(f"{what} is on PyTorch's device {tensor.device}, which linmat cannot use here. Pass x.cpu().")
    try:
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(np.uint16), BFLOAT16_BITS
        return tensor.numpy(), None
    except (TypeError, RuntimeError) as error:
        raise DTypeError(f"{what} ({tensor.dtype}) cannot be read: {error}") from None


def to_torch(bits: NDArray, dtype: DType) -> Any:
    torch = sys.modules["torch"]
    return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16) if dtype is bfloat16 else torch.from_numpy(bits)


def convert(values: NDArray, source: DType | None, target: DType) -> NDArray:
    """The result of `coerce` as contiguous bits of `target`. Copies only if it must."""
    if source is bfloat16:
        if target is bfloat16:
            ram.require(values.nbytes)
            return np.asarray(values, order="C")
        values = dtypes.decode(values, source)
    return dtypes.encode(values, target)


def require_int32(values: NDArray, what: str) -> None:
    """Refuses integers that would wrap on their way into int32."""
    if values.size and values.dtype != np.int32 and not -(1 << 31) <= int(values.min()) <= int(values.max()) < 1 << 31:
        raise IndexingError(f"{what} go from {values.min()} to {values.max()}, which is out of range for int32.")


def shared_view(form: Form, dtype: DType) -> View | None:
    """The view onto `span(values)`, or None if the data cannot be used as `dtype` where it lies."""
    element = form.element
    same = kind_of(element, "data") == (dtype, Origin.HOST) and (isinstance(element, str) or element.isnative)
    if not same or not form.aligned or any(step % dtype.itemsize for step in form.byte_strides):
        return None
    view = View(dtype, form.shape, tuple(step // dtype.itemsize for step in form.byte_strides))
    return view._replace(offset=-view.bounds()[0])


def span(values: NDArray) -> NDArray:
    """The memory from the lowest element of `values` to the highest, as a contiguous array."""
    if values.flags.c_contiguous:
        return values
    if values.flags.f_contiguous:
        return values.T
    rising = values[tuple(slice(None, None, -1 if step < 0 else 1) for step in values.strides)]
    reach = sum((n - 1) * step for n, step in zip(rising.shape, rising.strides, strict=True))
    return np.lib.stride_tricks.as_strided(rising, (reach // values.itemsize + 1,), (values.itemsize,))


class Packing(NamedTuple):
    """How to pack host data of one form. Broadcast axes stay collapsed, and a transposed matrix stays transposed."""

    view: View
    source: DType | None
    once: Any
    """The index that keeps one element of each broadcast axis."""
    order: tuple[int, ...]

    @staticmethod
    def plan(form: Form, dtype: DType) -> Packing:
        once = (*(slice(None) if step else slice(1) for step in form.byte_strides), ...)
        sizes = [n if step else min(n, 1) for n, step in zip(form.shape, form.byte_strides, strict=True)]
        order = tuple(sorted(range(len(sizes)), key=lambda axis: -abs(form.byte_strides[axis])))
        packed = View.dense(dtype, tuple(sizes[axis] for axis in order))
        view = packed.permute([order.index(axis) for axis in range(len(order))]).broadcast(form.shape)
        return Packing(view, form.dtype("data"), once, order)

    def pack(self, values: NDArray) -> NDArray:
        if self.view.dtype is int32:
            require_int32(values, "the integers")
        return convert(values[self.once].transpose(self.order), self.source, self.view.dtype)
