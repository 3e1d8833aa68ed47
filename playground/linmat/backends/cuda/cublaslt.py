"""The dozen cuBLASLt calls that a product needs, through ctypes."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import float32, float64
from ...core.errors import DeviceError, OutOfMemoryError
from ...core.view import View
from ...plan import symbols
from .blas_plan import BlasCall, alignment, as_matrix

WORKSPACE_BYTES = 32 << 20

# The values of cublasLt.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
# In the order of `Sizes.layouts`.
_LAYOUT_ATTRIBUTES = ((2, c_uint64), (3, c_uint64), (4, c_int64), (5, c_int), (6, c_int64))
_MAX_WORKSPACE, _REDUCTIONS, _ALIGNMENT_A = 1, 3, 5
_REDUCE_IN_PLACE, _REDUCE_IN_COMPUTE_TYPE = 1, 2
_EPILOGUE_NONE, _EPILOGUE_BIAS = 1, 4
_ACTIVATIONS = {None: 0, "relu": 2, "gelu_tanh": 32}
_ALLOC_FAILED, _NOT_SUPPORTED = 3, 15


class _Heuristic(ctypes.Structure):
    _fields_ = (("algo", c_uint64 * 8), ("workspace", c_size_t), ("state", c_int), ("reserved", c_int * 5))


@cache
def library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        lib = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"cuBLASLt could not be loaded: {error}") from error
    lib.cublasLtGetStatusString.restype = ctypes.c_char_p
    return lib


def _check(name: str, status: int) -> None:
    if status:
        message = f"cublasLt{name} failed: {library().cublasLtGetStatusString(status).decode()}"
        raise OutOfMemoryError(message) if status == _ALLOC_FAILED else DeviceError(message)


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(library(), f"cublasLt{name}")(*arguments))


def _destroy(kind: str, pointer: c_void_p, process: int) -> None:
    # A forked child must leave CUDA alone. In a lost context this fails, and there is nothing left to free.
    if os.getpid() == process:
        getattr(library(), f"cublasLt{kind}Destroy")(pointer)


class _Object:
    """One of cuBLASLt's opaque objects, destroyed when this is dropped."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind = kind
        self.pointer = c_void_p()
        _call(f"{kind}Create", byref(self.pointer), *arguments)
        # At exit the driver may be gone first, and the process frees everything anyway.
        weakref.finalize(self, _destroy, kind, self.pointer, os.getpid()).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self.pointer, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


class Session:
    """A handle and its workspace, for one stream. Make it and drop it inside the context."""

    def __init__(self, workspace: Any) -> None:
        self.handle = _Object("")
        self.workspace = workspace


class Sizes(NamedTuple):
    """The numbers of a `BlasCall`, for its A, B, C and D in that order."""

    layouts: tuple[tuple[int, ...], ...]
    """Each one's rows, columns and leading dimension, and the count and stride of its batch."""
    alignments: tuple[int, ...]
    """In bytes."""
    offsets: tuple[tuple[int, ...], ...]
    """In bytes, for each turn of the loop over the other batch axes."""
    bias_offset: int | None
    alpha: float
    beta: float


def sizes_of(call: BlasCall) -> Sizes:
    spec, views = call.spec, [view for view in call.views[:4] if view]
    layouts = []
    for view in views:
        matrix = as_matrix(view)
        assert matrix is not None
        count = view.shape[-3]
        layouts.append((matrix.rows, matrix.cols, matrix.ld, count, view.strides[-3] if count > 1 else 0))
    turns = np.ndindex(*map(int, spec.out.shape[:-3]))
    offsets = tuple(tuple(_offset(view, index) for view in views) for index in turns)
    bias_offset = call.bias and _offset(call.bias, ())
    return Sizes(tuple(layouts), tuple(map(alignment, views)), offsets, bias_offset, spec.alpha, spec.beta)


def _offset(view: View, index: tuple[int, ...]) -> int:
    return (view.offset + sum(i * step for i, step in zip(index, view.strides, strict=False))) * view.dtype.itemsize


class Matmul:
    """The descriptors of a `BlasCall`. They are brought up to date when its sizes move.

    The algorithm is then chosen anew, so that a result does not depend on which sizes came before.
    """

    def __init__(self, call: BlasCall, session: Session) -> None:
        spec, double = call.spec, call.compute is float64
        views = [view for view in call.views[:4] if view]
        sizes = symbols.now(sizes_of(call))
        tf32 = spec.allow_tf32 and spec.a.dtype is float32
        compute = _COMPUTE_64F if double else _COMPUTE_TF32 if tf32 else _COMPUTE_32F
        self._operation = _Object("MatmulDesc", compute, _DATA_TYPES[call.compute])
        epilogue = _ACTIVATIONS[spec.activation] | (_EPILOGUE_BIAS if call.bias else 0)
        self._operation.set(_EPILOGUE, c_uint32(epilogue or _EPILOGUE_NONE))
        for attribute, view in zip((_TRANSA, _TRANSB), views, strict=False):
            matrix = as_matrix(view)
            assert matrix is not None
            self._operation.set(attribute, c_int(matrix.transposed))

        self._preference = _Object("MatmulPreference")
        self._preference.set(_MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        # The parts of a split sum may meet in the output only if that is as wide as the sum.
        in_place = _REDUCE_IN_PLACE if spec.out.dtype is call.compute else 0
        self._preference.set(_REDUCTIONS, c_uint32(_REDUCE_IN_COMPUTE_TYPE | in_place))
        self._layouts = [
            _Object("MatrixLayout", _DATA_TYPES[view.dtype], c_uint64(rows), c_uint64(cols), c_int64(ld))
            for view, (rows, cols, ld, *_) in zip(views, sizes.layouts, strict=True)
        ]
        self._scalars = (c_double * 2 if double else c_float * 2)()
        self._choice = _Heuristic()
        # ctypes takes its own objects several times as fast as it converts numbers, so they are made once.
        self._matrices = a, b, c, d = [c_void_p() for _ in range(4)]
        self._handle, self._workspace, self._stream, self._bias = (c_void_p() for _ in range(4))
        alpha, beta = byref(self._scalars), byref(self._scalars, ctypes.sizeof(self._scalars) // 2)
        layouts = [layout.pointer for layout in self._layouts]
        self._arguments = (
            *(self._handle, self._operation.pointer),
            *(alpha, a, layouts[0], b, layouts[1], beta, c, layouts[2], d, layouts[3]),
            *(byref(self._choice), self._workspace, c_size_t(WORKSPACE_BYTES), self._stream),
        )
        self._sizes: Sizes | None = None
        self.supported = self._resize(session, sizes)

    def _resize(self, session: Session, sizes: Sizes) -> bool:
        """Whether cuBLASLt has an algorithm for these sizes."""
        held, self._sizes = self._sizes, None
        for i, (layout, numbers) in enumerate(zip(self._layouts, sizes.layouts, strict=True)):
            for place, (attribute, kind) in enumerate(_LAYOUT_ATTRIBUTES):
                if held is None or numbers[place] != held.layouts[i][place]:
                    layout.set(attribute, kind(numbers[place]))
            if held is None or sizes.alignments[i] != held.alignments[i]:
                self._preference.set(_ALIGNMENT_A + i, c_uint32(sizes.alignments[i]))
        if sizes.bias_offset is not None:
            # The heuristic looks at the bias's alignment, and reads nothing.
            self._point_at_bias(session.workspace.block.address + sizes.bias_offset % 256)
        found = c_int()
        described = [self._operation.pointer, *(layout.pointer for layout in self._layouts), self._preference.pointer]
        search = library().cublasLtMatmulAlgoGetHeuristic
        status = search(session.handle.pointer, *described, 1, byref(self._choice), byref(found))
        _check("MatmulAlgoGetHeuristic", 0 if status == _NOT_SUPPORTED else status)
        if status or found.value < 1 or self._choice.state:
            return False
        self._scalars[:] = sizes.alpha, sizes.beta
        self._sizes = sizes
        return True

    def run(self, session: Session, sizes: Sizes, addresses: Sequence[int], stream: int) -> bool:
        """`addresses` are those of the buffers of `BlasCall.views`. False if there is no algorithm, and nothing ran."""
        if sizes is not self._sizes and not self._resize(session, sizes):
            return False
        if sizes.bias_offset is not None and (bias := addresses[4] + sizes.bias_offset) != self._bias.value:
            self._point_at_bias(bias)
        self._handle.value, self._workspace.value = session.handle.pointer.value, session.workspace.block.address
        self._stream.value = stream
        a, b, c, d = self._matrices
        for at in sizes.offsets:
            a.value, b.value = addresses[0] + at[0], addresses[1] + at[1]
            c.value, d.value = addresses[2] + at[2], addresses[3] + at[3]
            if status := library().cublasLtMatmul(*self._arguments):
                _check("Matmul", status)
        return True

    def _point_at_bias(self, address: int) -> None:
        self._bias.value = None
        self._operation.set(_BIAS_POINTER, c_void_p(address))
        self._bias.value = address
