"""The dozen cuBLASLt calls that a product needs, through ctypes."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from ...core.dtypes import float32, float64
from ...core.errors import DeviceError, OutOfMemoryError
from .blas_plan import BlasCall, alignment, as_matrix

WORKSPACE_BYTES = 32 << 20

# The values of cublasLt.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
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
    lib.cublasLtMatmul.argtypes = [*[c_void_p] * 14, c_size_t, c_void_p]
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


class Matmul:
    """A `BlasCall` with its descriptors made and its algorithm chosen."""

    def __init__(self, call: BlasCall, session: Session) -> None:
        spec, double = call.spec, call.compute is float64
        views = [view for view in call.views[:4] if view]
        tf32 = spec.allow_tf32 and spec.a.dtype is float32
        compute = _COMPUTE_64F if double else _COMPUTE_TF32 if tf32 else _COMPUTE_32F
        self._operation = _Object("MatmulDesc", compute, _DATA_TYPES[call.compute])
        epilogue = _ACTIVATIONS[spec.activation] | (_EPILOGUE_BIAS if call.bias else 0)
        self._operation.set(_EPILOGUE, c_uint32(epilogue or _EPILOGUE_NONE))
        self._bias = call.bias and call.bias.offset * call.bias.dtype.itemsize
        if call.bias:
            # The heuristic looks at the bias's alignment, and reads nothing.
            self._operation.set(_BIAS_POINTER, c_void_p(session.workspace.block.address + (self._bias or 0) % 256))

        preference = _Object("MatmulPreference")
        preference.set(_MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        # The parts of a split sum may meet in the output only if that is as wide as the sum.
        in_place = _REDUCE_IN_PLACE if spec.out.dtype is call.compute else 0
        preference.set(_REDUCTIONS, c_uint32(_REDUCE_IN_COMPUTE_TYPE | in_place))
        self._layouts = []
        for i, view in enumerate(views):
            matrix = as_matrix(view)
            assert matrix is not None
            if i < 2:
                self._operation.set((_TRANSA, _TRANSB)[i], c_int(matrix.transposed))
            size = c_uint64(matrix.rows), c_uint64(matrix.cols), c_int64(matrix.ld)
            layout = _Object("MatrixLayout", _DATA_TYPES[view.dtype], *size)
            if view.shape[-3] > 1:
                layout.set(_BATCH_COUNT, c_int(view.shape[-3]))
                layout.set(_BATCH_STRIDE, c_int64(view.strides[-3]))
            preference.set(_ALIGNMENT_A + i, c_uint32(alignment(view)))
            self._layouts.append(layout)

        self._choice, found = _Heuristic(), c_int()
        described = [self._operation.pointer, *(layout.pointer for layout in self._layouts), preference.pointer]
        search = library().cublasLtMatmulAlgoGetHeuristic
        status = search(session.handle.pointer, *described, 1, byref(self._choice), byref(found))
        _check("MatmulAlgoGetHeuristic", 0 if status == _NOT_SUPPORTED else status)
        self.supported = not status and found.value > 0 and not self._choice.state

        scalar = c_double if double else c_float
        self._scalars = scalar(spec.alpha), scalar(spec.beta)
        self._offsets = [
            [view.subscript(index).offset * view.dtype.itemsize for view in views]
            for index in np.ndindex(*spec.out.shape[:-3])
        ]

    def run(self, session: Session, addresses: Sequence[int], stream: int) -> None:
        """`addresses` are those of the buffers of `BlasCall.views`."""
        if self._bias is not None:
            self._operation.set(_BIAS_POINTER, c_void_p(addresses[4] + self._bias))
        matmul, (alpha, beta) = library().cublasLtMatmul, map(ctypes.addressof, self._scalars)
        a, b, c, d = (layout.pointer for layout in self._layouts)
        for at in self._offsets:
            status = matmul(
                *(session.handle.pointer, self._operation.pointer),
                *(alpha, addresses[0] + at[0], a, addresses[1] + at[1], b),
                *(beta, addresses[2] + at[2], c, addresses[3] + at[3], d),
                *(ctypes.addressof(self._choice), session.workspace.block.address, WORKSPACE_BYTES, stream),
            )
            _check("Matmul", status)
