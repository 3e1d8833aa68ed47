"""`Array`: a view of a buffer on a device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, final

import numpy as np

from ..core import options, ram
from ..core.dtypes import DType, NDArray, as_dtype, decode, int32
from ..core.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from ..core.view import Shape, View, normalize_axis
from . import hooks, recording
from .device import Device, resolve
from .storage import Storage, download, download_async, require_alive, require_blocking, upload

_UFUNCS = {np.add: "add", np.subtract: "subtract", np.multiply: "multiply", np.divide: "divide"}

# repr reads the values of arrays up to this size.
_SHOWN = 1024


@final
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
        asked = options.integers("reshape", shape[0] if len(shape) == 1 else shape)
        known = math.prod(n for n in asked if n != -1)
        sizes = tuple(self.size // known if n == -1 and known else n for n in asked)
        if asked.count(-1) > 1 or any(n < 0 for n in sizes) or math.prod(sizes) != self.size:
            raise ShapeError(f"reshape: shape {self.shape} has {self.size} elements, which do not make shape {asked}.")
        view = self._view.reshape(sizes)
        return self.copy().reshape(sizes) if view is None else Array(self._storage, view)

    def __getitem__(self, key: Any) -> Array:
        part = Array(self._storage, self._view.subscript(key))
        # As in NumPy, one element is a copy, or `a[0], a[1] = a[1], a[0]` would lose a value.
        single = not part.shape and not any(item is ... for item in (key if isinstance(key, tuple) else (key,)))
        return part.copy() if single else part

    def __setitem__(self, key: Any, value: Any) -> None:
        target = Array(self._storage, self._view.subscript(key))
        methods.assign(target, value)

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
        """A contiguous copy of the storage bits, without a read where the storage has a mirror."""
        recording.refuse("Reading an Array")
        mirror = self._storage.mirror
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

    def __add__(self, other: Any) -> Any:
        return methods.operator("add", self, other)

    def __radd__(self, other: Any) -> Any:
        return methods.operator("add", other, self)

    def __iadd__(self, other: Any) -> Any:
        return methods.operator("add", self, other, out=self)

    def __sub__(self, other: Any) -> Any:
        return methods.operator("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return methods.operator("subtract", other, self)

    def __isub__(self, other: Any) -> Any:
        return methods.operator("subtract", self, other, out=self)

    def __mul__(self, other: Any) -> Any:
        return methods.operator("multiply", self, other)

    def __rmul__(self, other: Any) -> Any:
        return methods.operator("multiply", other, self)

    def __imul__(self, other: Any) -> Any:
        return methods.operator("multiply", self, other, out=self)

    def __truediv__(self, other: Any) -> Any:
        return methods.operator("divide", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return methods.operator("divide", other, self)

    def __itruediv__(self, other: Any) -> Any:
        return methods.operator("divide", self, other, out=self)

    # Comparing identities would answer False for equal values, so these compare NumPy copies.
    def __eq__(self, other: object) -> Any:
        return self.numpy() == other

    def __ne__(self, other: object) -> Any:
        return self.numpy() != other

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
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
        if self.size > _SHOWN or not self._storage.backend.can_block() or recording.current():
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
