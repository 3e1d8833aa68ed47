"""The structures inside a DLPack capsule."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

from ..core.errors import ArgumentError

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
INT, UINT, FLOAT, BFLOAT, BOOL = 0, 1, 2, 4, 6
_READ_ONLY, _COPIED = 1, 2


class Tensor(ctypes.Structure):
    """DLTensor. The older kind of capsule starts with one."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


@cache
def _python_api() -> tuple[Any, Any]:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return name(("PyCapsule_GetName", ctypes.pythonapi)), pointer(("PyCapsule_GetPointer", ctypes.pythonapi))


def _open(capsule: object) -> Any:
    get_name, get_pointer = _python_api()
    name = get_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return Tensor.from_address(get_pointer(capsule, name))
    # Once a consumer has renamed a capsule, its contents may be freed.
    if name != b"dltensor_versioned":
        raise ArgumentError(f"__dlpack__ must give a DLPack capsule that is not yet used, and gave {capsule!r}.")
    managed = _Versioned.from_address(get_pointer(capsule, name))
    if managed.version[0] != 1:
        raise ArgumentError(f"the tensor came in DLPack {managed.version[0]}, and linmat reads version 1.")
    return managed


def contents(capsule: object) -> tuple[Any, bool]:
    """The `Tensor` in the capsule, valid while that lives, and whether it is read-only."""
    held = _open(capsule)
    return (held, False) if isinstance(held, Tensor) else (held.tensor, bool(held.flags & _READ_ONLY))


def mark_as_copy(capsule: object) -> None:
    """Tells the consumer that the memory is its alone. The older kind of capsule has no way to say so."""
    if isinstance(held := _open(capsule), _Versioned):
        held.flags |= _COPIED
