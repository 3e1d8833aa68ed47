"""`Array`: a view of a buffer on a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, final

import numpy as np

from ..core import missing, options, ram
from ..core.dtypes import DType, NDArray, as_dtype, decode, int32
from ..core.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from ..core.view import Shape, View, normalize_axis
from . import downloads, hooks, recording
from .device import Device, resolve
from .hiding import hidden_from_numpy
from .storage import Storage, download, download_async, read_origin, require_alive, require_blocking, upload

_UFUNCS = {np.add: "add", np.subtract: "subtract", np.multiply: "multiply", np.divide: "divide"}

# repr reads the values of arrays up to this size.
_SHOWN = 1024


_Operator = Callable[["Array", Any], Any]


def _operators(name: str) -> tuple[_Operator, _Operator, _Operator]:
    """The plain, reflected and augmented operator of a scalar function."""

    def plain(self: Array, other: Any) -> Any:
        return methods.operator(name, self, other)

    def reflected(self: Array, other: Any) -> Any:
        return methods.operator(name, other, self)

    def augmented(self: Array, other: Any) -> Any:
        return methods.operator(name, self, other, out=self)

    return plain, reflected, augmented


@final
@missing.explained
class Array:
    """An array on a device. `lm.asarray`, `lm.zeros`, `lm.empty` and `lm.from_dlpack` make one.

    >>> a = lm.asarray([[1, 2], [3, 4]], dtype="float32")
    >>> (a @ a.T + 1).tolist()
    [[6.0, 12.0], [12.0, 26.0]]
    >>> a[:, 0] = 0
    >>> a.shape, a.dtype, a.numpy().tolist()
    ((2, 2), 'float32', [[0.0, 2.0], [0.0, 4.0]])
    """

    __slots__ = ("__weakref__", "_storage", "_view")

    def __init__(self, storage: Storage, view: View) -> None:
        self._storage = storage
        self._view = view

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return self._view.ndim

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def device(self) -> Device:
        return self._storage.device

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Array:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"mT needs two axes, but the array has shape {self.shape}.")
        return Array(self._storage, self._view.swap_last())

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in the given order, or reversed.

        >>> lm.zeros((2, 3, 4)).transpose(1, 0, 2).shape
        (3, 2, 4)
        """
        given = axes[0] if len(axes) == 1 else axes or None
        listed = range(self.ndim)[::-1] if given is None else options.integers("transpose", given)
        order = [normalize_axis("transpose", axis, self.shape) for axis in listed]
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"transpose: {tuple(listed)} does not name each axis of shape {self.shape} once.")
        return Array(self._storage, self._view.permute(order))

    def reshape(self, *shape: Any) -> Array:
        """The same elements in another shape, of which one length may be -1. Copies only if it must.

        >>> lm.zeros((2, 3, 4)).reshape(-1, 4).shape
        (6, 4)
        """
        sizes = options.reshaped(self.shape, shape[0] if len(shape) == 1 else shape)
        view = self._view.reshape(sizes)
        return self.copy().reshape(sizes) if view is None else Array(self._storage, view)

    def flatten(self) -> Array:
        """A copy with one axis."""
        return self.copy().reshape(self.size)

    @hidden_from_numpy
    def squeeze(self, axis: Any = None) -> Any:
        """A view without the given axes of length 1, or without all of them."""
        return methods.squeeze(self, axis)

    def dot(self, other: Any) -> Any:
        """As `numpy.dot`: the sums over this array's last axis and the last but one of `other`, or its only one."""
        return methods.dot(self, other)

    def __getitem__(self, key: Any) -> Array:
        if methods.holds_indices(key):
            return methods.take_at(self, key)
        part = Array(self._storage, self._view.subscript(key))
        # As in NumPy, one element is a copy, or `a[0], a[1] = a[1], a[0]` would lose a value.
        single = not part.shape and not any(item is ... for item in (key if isinstance(key, tuple) else (key,)))
        return part.copy() if single else part

    def __setitem__(self, key: Any, value: Any) -> None:
        if methods.holds_indices(key):
            return methods.put_at(self, key, value)
        methods.assign(Array(self._storage, self._view.subscript(key)), value)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("an Array with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def astype(self, dtype: Any) -> Array:
        """A dense copy in `dtype`, rounded to nearest even.

        >>> lm.asarray([257.0], "float32").astype("bfloat16").tolist()
        [256.0]
        """
        return methods.cast(self, as_dtype(dtype, exact=True))

    def copy(self) -> Array:
        """A dense copy on the same device."""
        return methods.cast(self, self._view.dtype)

    def to(self, device: Device | str) -> Array:
        """The array itself if it is on `device`, else a copy there.

        >>> lm.zeros(2).to("cpu").device.name
        'cpu'
        """
        place = resolve(device)
        if place is self.device:
            return self
        place._require(self.dtype, "to")
        return from_bits(self._host_bits(), self.dtype, place)

    def numpy(self) -> NDArray:
        """A NumPy copy. bfloat16 comes as exact float32.

        >>> lm.asarray([1, 2], "bfloat16").numpy()
        array([1., 2.], dtype=float32)
        """
        return decode(self._read_bits(), self.dtype)

    async def numpy_async(self) -> NDArray:
        """`numpy`, also in browsers that cannot block.

        >>> import asyncio  # In a notebook, write `await a.numpy_async()`.
        >>> asyncio.run(lm.zeros(2).numpy_async())
        array([0., 0.], dtype=float32)
        """
        source, bits = self._dense()
        await download_async(source._storage.backend, source._storage.buffer, source._byte_offset, bits)
        return decode(bits, self.dtype)

    def item(self) -> float:
        """The one element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"only an Array of one element is a scalar, and this one has shape {self.shape}.")
        number: float = self.numpy().item()
        return number

    def tolist(self) -> Any:
        return self.numpy().tolist()

    @hidden_from_numpy
    def sum(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
        """`lm.sum` of the array."""
        return methods.reduction("sum", self, axis, keepdims, out, None, None, dtype)

    @hidden_from_numpy
    def mean(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
        """`lm.mean` of the array."""
        return methods.reduction("mean", self, axis, keepdims, out, None, None, dtype)

    @hidden_from_numpy
    def max(self, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
        """`lm.max` of the array."""
        return methods.reduction("max", self, axis, keepdims, out, None, None)

    @hidden_from_numpy
    def min(self, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
        """`lm.min` of the array."""
        return methods.reduction("min", self, axis, keepdims, out, None, None)

    @hidden_from_numpy
    def argmax(self, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
        """`lm.argmax` of the array."""
        return methods.reduction("argmax", self, axis, keepdims, out, None, None)

    @hidden_from_numpy
    def argmin(self, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
        """`lm.argmin` of the array."""
        return methods.reduction("argmin", self, axis, keepdims, out, None, None)

    @hidden_from_numpy
    def any(self, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
        """`lm.any` of the array."""
        return methods.reduction("any", self, axis, keepdims, out, None, None)

    @hidden_from_numpy
    def all(self, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
        """`lm.all` of the array."""
        return methods.reduction("all", self, axis, keepdims, out, None, None)

    @hidden_from_numpy
    def var(
        self, axis: Any = None, *, correction: float = 0.0, ddof: Any = None, keepdims: bool = False, out: Any = None
    ) -> Any:
        """`lm.var` of the array."""
        return methods.spread("var", self, axis, keepdims, out, None, None, correction, ddof)

    @hidden_from_numpy
    def std(
        self, axis: Any = None, *, correction: float = 0.0, ddof: Any = None, keepdims: bool = False, out: Any = None
    ) -> Any:
        """`lm.std` of the array."""
        return methods.spread("std", self, axis, keepdims, out, None, None, correction, ddof)

    @hidden_from_numpy
    def cumsum(self, axis: int | None = None, dtype: Any = None, *, out: Any = None) -> Any:
        """`lm.cumulative_sum` of the array, or with no axis, of all its elements in row-major order."""
        return methods.cumulative_sum(self.reshape(-1) if axis is None else self, axis, dtype=dtype, out=out)

    @property
    def _byte_offset(self) -> int:
        return self._view.offset * self.dtype.itemsize

    def _dense(self) -> tuple[Array, NDArray]:
        """The array with no gaps, and room for it on the host."""
        recording.refuse("Reading an Array")
        require_alive(self._storage)
        return self if self._view.is_dense else self.copy(), ram.empty(self.shape, self.dtype.storage)

    def _read_bits(self) -> NDArray:
        require_blocking(self._storage.backend, "Array.numpy()")
        source, bits = self._dense()
        download(source._storage.backend, source._storage.buffer, source._byte_offset, bits)
        return bits

    def _host_bits(self) -> NDArray:
        """A contiguous copy of the storage bits, from the device unless the host has them or a file must serve."""
        recording.refuse("Reading an Array")
        mirror, origin = self._storage.mirror, self._storage.origin
        if origin is not None and not self._storage.backend.can_block():
            return np.asarray(self._view.over(read_origin(origin)), order="C")
        return self._read_bits() if mirror is None else self._view.over(mirror).copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ArgumentError("an Array reaches NumPy as a copy. np.from_dlpack shares the memory of one on the CPU.")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # `ndarray + Array` arrives here, and stays on the device. The rest of NumPy's functions work on a copy.
        if method == "__call__" and not kwargs:
            if ufunc is np.matmul:
                return methods.matmul(*inputs)
            if ufunc in _UFUNCS:
                return methods.operator(_UFUNCS[ufunc], *inputs)
        if method == "at" or any(isinstance(x, Array) for x in (*kwargs.get("out", ()), kwargs.get("where"))):
            return NotImplemented
        return getattr(ufunc, method)(*(x.numpy() if isinstance(x, Array) else x for x in inputs), **kwargs)

    def __dlpack__(self, **request: Any) -> Any:
        return hooks.dlpack_export(self, request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return hooks.dlpack_device(self)

    def __matmul__(self, other: Any) -> Any:
        return methods.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return methods.matmul(other, self)

    def __imatmul__(self, other: Any) -> Any:
        return methods.matmul(self, other, out=self, out_dtype=self.dtype)

    def __neg__(self) -> Any:
        return methods.operator("negative", self)

    def __pos__(self) -> Any:
        return methods.operator("positive", self)

    def __abs__(self) -> Any:
        return methods.operator("abs", self)

    def __invert__(self) -> Any:
        return methods.operator("bitwise_invert", self)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __lt__ = _operators("less")[0]
    __le__ = _operators("less_equal")[0]
    __gt__ = _operators("greater")[0]
    __ge__ = _operators("greater_equal")[0]

    # Comparing identities would answer False for equal values, so these compare NumPy copies.
    def __eq__(self, other: object) -> Any:
        return self.numpy() == other

    def __ne__(self, other: object) -> Any:
        return self.numpy() != other

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype is not int32:
            raise DTypeError(f"only an int32 Array with no axes is an index, not {self.dtype} of shape {self.shape}.")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._host_bits(), self.dtype.name, self.device.name)

    def _repr_html_(self) -> str:
        return hooks.html("array", self)

    def __repr__(self) -> str:
        facts = f"shape={self.shape}, dtype={self.dtype}, device={self.device}"
        backend = self._storage.backend
        if self.size > _SHOWN or not (backend.can_block() and downloads.allowed(backend)) or recording.current():
            return f"Array({facts})"
        try:
            return f"Array({np.array2string(self.numpy(), separator=', ', prefix='Array(')}, {facts})"
        except DeviceError:
            return f"Array(<lost>, {facts})"


def from_bits(bits: NDArray, dtype: DType, device: Device, *, mirror: bool | None = None) -> Array:
    """A copy of contiguous storage bits on `device`. int32, which may hold indices, keeps a `mirror` unless told."""
    backend = device.backend
    storage = Storage(device, backend, upload(backend, bits), bits.nbytes)
    if (dtype is int32 if mirror is None else mirror) and not backend.host_memory:
        storage.mirror = ram.empty(bits.shape, bits.dtype)
        storage.mirror[...] = bits
    return Array(storage, View.dense(dtype, bits.shape))


def _unpickle(bits: NDArray, dtype: str, device: str) -> Array:
    return from_bits(bits, as_dtype(dtype, exact=True), resolve(device))


# The seam: the one import that points up the layers. It comes last, because the operations need `Array`.
from ..ops import methods  # noqa: E402
