"""Operations on PyTorch's and CuPy's CUDA tensors, with no copy and in the order of their current stream.

An operand's address and strides are read from the tensor. A DLPack capsule says the same, at many times the cost.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any

from ..core.dtypes import DType, as_dtype, bool_, int32, to_numpy
from ..core.errors import ArgumentError, DTypeError, IndexingError
from ..core.promotion import Kind, Origin, decide
from ..core.view import Shape, View
from ..plan import elementwise
from ..plan.operation import Operation
from . import host, memory, profiling, recording
from .array import Array
from .device import DeviceLike, of_kind, resolve
from .plan_cache import plan_for, plans
from .planning import Plan
from .profiling import Report


@lru_cache(maxsize=256)
def _library(kind: type) -> str | None:
    """A call asks this of each operand several times, so the answer is kept."""
    for library, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        # Another thread may be half way through importing it.
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return library
    return None


def _is_cupy(x: Any) -> bool:
    return _library(x.__class__) == "cupy"


def is_gpu_tensor(x: Any) -> bool:
    library = _library(x.__class__)
    return x.is_cuda if library == "torch" else library == "cupy"


def ordinal_of(x: Any) -> int:
    return int(x.device.id if _is_cupy(x) else x.get_device())


def _current_stream(x: Any) -> tuple[int, int]:
    """The card of `x`, and its library's stream there."""
    if _is_cupy(x):
        return x.device.id, sys.modules["cupy"].cuda.get_current_stream(x.device.id).ptr
    torch, ordinal = sys.modules["torch"], x.get_device()
    # The public way builds a Stream object, which takes longer than a launch.
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return ordinal, quick(ordinal) if quick else torch.cuda.current_stream(x.device).cuda_stream


@cache
def _dtype(theirs: Any) -> DType:
    return as_dtype(str(theirs).removeprefix("torch."), exact=True)


def shared(x: Any) -> Array:
    """The tensor as an `Array`, for work that is queued `beside` it."""
    dtype = _dtype(x.dtype)
    if _is_cupy(x):
        ordinal, address, strides = x.device.id, x.data.ptr, tuple(step // dtype.itemsize for step in x.strides)
        usable = not any(step % dtype.itemsize for step in x.strides)
    elif usable := x.layout is sys.modules["torch"].strided and not x.is_neg() and not x.is_nested:
        ordinal, address, strides = x.get_device(), x.data_ptr(), x.stride()
    if not usable or (not address and 0 not in x.shape):
        raise ArgumentError(f"this {type(x).__name__} is no plain strided array. Pass a dense copy of it.")
    return over_cuda(ordinal, address, dtype, tuple(x.shape), strides, x, for_one_call=True)


def cuda_backend(ordinal: int) -> Any:
    return resolve(f"cuda:{ordinal}").backend


def over_cuda(
    ordinal: int,
    address: int,
    dtype: DType | None,
    shape: Shape,
    strides: Shape | None,
    owner: object,
    *,
    readonly: bool = False,
    for_one_call: bool = False,
) -> Array:
    """An `Array` over the memory of `owner`, whose first element is at `address`."""
    if dtype is None or address % dtype.itemsize:
        raise DTypeError("a GPU tensor must hold aligned floats, int32 or bool to be shared.")
    view, below, nbytes = _placed(dtype, shape, strides, address % 256)
    device = resolve(f"cuda:{ordinal}")
    backend: Any = device.backend
    buffer = backend.sharing.borrow(address - below, nbytes, owner, for_one_call=for_one_call)
    return memory.borrowed(buffer, nbytes, view, device, readonly)


@lru_cache(maxsize=1024)
def _placed(dtype: DType, shape: Shape, strides: Shape | None, misalignment: int) -> tuple[View, int, int]:
    """The view from the 256-byte boundary before the data, the bytes below its first element, and all its bytes."""
    view = View.dense(dtype, shape) if strides is None else View(dtype, shape, strides)
    low, high = (index * dtype.itemsize for index in view.bounds())
    return view._replace(offset=((misalignment + low) % 256 - low) // dtype.itemsize), -low, high - low


def _is_float(x: Any) -> bool:
    """Complex data counts too, so that it is refused and not converted."""
    return bool(x.dtype.kind not in "biu" if _is_cupy(x) else x.is_floating_point() or x.is_complex())


def _convert(x: Any, dtype: str) -> Any:
    return x.astype(dtype) if _is_cupy(x) else x.to(getattr(sys.modules["torch"], dtype))


def empty_like(x: Any, view: View) -> Any:
    """The library allocates its own result, so that it frees it by its own rules."""
    if _is_cupy(x):
        with x.device:
            return sys.modules["cupy"].empty(view.shape, to_numpy(view.dtype))
    return x.new_empty(view.shape, dtype=getattr(sys.modules["torch"], view.dtype.name))


def beside(tensors: Sequence[Any]) -> AbstractContextManager[object]:
    """Puts the work inside the block in the order of the tensors' current streams."""
    streams = set(map(_current_stream, tensors))
    if len(streams) == 1:
        return _on(*streams.pop())
    with ExitStack() as scopes:
        for ordinal, stream in streams:
            # With one stream firmly chosen, the others fork from it and join it.
            sharing = cuda_backend(ordinal).sharing
            scopes.enter_context(sharing.use(sharing.stream))
            scopes.enter_context(_on(ordinal, stream))
        return scopes.pop_all()


def _on(ordinal: int, stream: int) -> AbstractContextManager[object]:
    scope: AbstractContextManager[object] = cuda_backend(ordinal).sharing.beside(stream)
    return scope


def copy(x: Any, dtype: DType | None = None) -> Array:
    """The tensor's values in a new `Array` on its own card. Integers become float64 unless `dtype` is given."""
    host.require_no_gradient(x, "the tensor")
    x = x if _is_float(x) else _convert(x, "float64")
    with beside([x]):
        return shared(x).astype(dtype or _dtype(x.dtype))


def to_host(x: Any) -> Any:
    """A GPU tensor as host data, and anything else as it is."""
    return x if not is_gpu_tensor(x) else x.get() if _is_cupy(x) else x.cpu()


def owned(x: Any) -> Any:
    """A GPU tensor as an `Array`, and anything else as it is."""
    return copy(x) if is_gpu_tensor(x) else x


def call(
    on_arrays: Callable[..., Any],
    op: Operation,
    operands: Sequence[Any],
    out: Any,
    out_dtype: Any,
    device: DeviceLike,
    like: int | None,
    report: Report | None,
) -> Any:
    """A call in which an operand or `out` is a GPU tensor, as the call `on_arrays` that share their memory."""
    if recording.active and recording.current():
        raise ArgumentError(f"capture: {op.name} was given another library's tensor. Wrap it with lm.from_dlpack.")
    if out is None and device is None and not (report or profiling.active):
        result = _on_plain_tensors(op, operands, out_dtype)
        if result is not None:
            return result
    given, tensors = [*operands, out], {}
    for i, x in enumerate(given):
        if x is not None and is_gpu_tensor(x):
            is_out = i == len(operands)
            if getattr(x, "requires_grad", False):
                host.require_no_gradient(x, f"{op.name}: {'out' if is_out else op.signature.operands[i].name}")
            tensors[i] = x if is_out or _is_float(x) else _promoted(op, operands, i)
    deciding = range(len(operands)) if like is None else [like]
    models = [tensors[i] for i in deciding if i in tensors]
    wants_tensor = models and Array not in [type(operands[i]) for i in deciding]

    def make_out(view: View) -> Array:
        nonlocal out
        out = empty_like(models[0], view)
        return shared(out)

    with beside(list(tensors.values())):
        for i, x in tensors.items():
            given[i] = shared(x)
        result = on_arrays(
            op, given[:-1], given[-1], out_dtype, device, like, report, make_out if wants_tensor else None
        )
        if type(result) is tuple and wants_tensor:
            return out, *(_as_tensor(x, models[0]) for x in result[1:])
    if len(operands) in tensors:
        host.note_write(out)
    return result if out is None else out


def _on_plain_tensors(op: Operation, operands: Sequence[Any], out_dtype: Any) -> Any:
    """The usual call, on PyTorch's float tensors alone, in half the time: no `Array` is made. Otherwise None."""
    first = operands[0]
    if _library(first.__class__) != "torch" or not first.is_cuda or out_dtype is not None:
        return None
    ordinal, stream = _current_stream(first)
    device, strided = resolve(f"cuda:{ordinal}"), sys.modules["torch"].strided
    backend: Any = device.backend
    borrow = backend.sharing.borrow
    views: list[View | None] = []
    buffers: list[Any] = []
    with backend.sharing.beside(stream):
        for x in operands:
            view = buffer = None
            if x is not None:
                if _library(x.__class__) != "torch" or x.get_device() != ordinal or not x.is_floating_point():
                    return None
                if x.requires_grad or x.layout is not strided or x.is_neg() or x.is_nested:
                    return None
                address, dtype = x.data_ptr(), _dtype(x.dtype)
                if not address or address % dtype.itemsize:
                    return None
                view, _, nbytes = _placed(dtype, tuple(x.shape), x.stride(), address % 256)
                buffer = borrow(address, nbytes, x, for_one_call=True)
            views.append(view)
            buffers.append(buffer)
        key = op, tuple(views), None, None, device, True, ()
        plan = Plan(*plans.get(key) or plan_for(key))
        if plan.further_results or plan.may_fault or plan.backend is not backend or backend.lost:
            return None
        result = empty_like(first, plan.result)
        if result.data_ptr() % 256:
            return None
        buffers.append(borrow(result.data_ptr(), plan.nbytes, result, for_one_call=True))
        buffers += [backend.allocate(x) if type(x) is int else x for x in plan.scratch]
        for _, run, arguments in plan.launches:
            run(buffers, arguments)
    return result


def _as_tensor(x: Array, model: Any) -> Any:
    tensor = empty_like(model, x._view)
    shared(tensor)[...] = x
    return tensor


def _promoted(op: Operation, operands: Sequence[Any], slot: int) -> Any:
    """A tensor of integers or booleans in the dtype that host data like it would get."""
    names = [f"{op.name}: {operand.name}" for operand in op.signature.operands]
    kinds = list(map(kind_of, operands, names))
    x, dtype = operands[slot], decide(op.name, op.signature, kinds, None, may_widen=True).operands[slot]
    assert dtype is not None
    converted = x if _name_of_dtype(x) == dtype.name else _convert(x, dtype.name)
    if dtype is int32 and converted is not x and bool((converted != x).any()):
        raise IndexingError(f"{names[slot]} goes from {x.min()} to {x.max()}, which is out of range for int32.")
    return converted


def _name_of_dtype(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")


def kind_of(x: Any, what: str) -> Kind | None:
    if x is None:
        return None
    if type(x) is Array or type(x) in (float, int, bool):
        return elementwise.kind_of(x._view if type(x) is Array else x)
    if not is_gpu_tensor(x):
        return host.kind_of(host.coerce(x, what)[1].element, what)
    if _is_float(x):
        return Kind(_dtype(x.dtype), Origin.ARRAY)
    name = _name_of_dtype(x)
    return Kind(bool_ if name == "bool" else int32, Origin.HOST if name in ("bool", "int32") else Origin.UNTYPED)


@contextmanager
def cuda_stream(stream: Any) -> Iterator[None]:
    """Sends this thread's CUDA work to `stream` inside the block: a PyTorch or CuPy stream, or a raw handle.

    Arrays may move between streams freely. linmat makes each stream wait for the one that used them last.
    """
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        address = (described() if callable(described) else described)[1]
    else:
        address = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(address, bool) or not hasattr(address, "__int__") or isinstance(address, float) or int(address) < 0:
        raise ArgumentError(f"cuda_stream takes a PyTorch or CuPy stream, or a handle as an integer, not {stream!r}.")
    resolve("cuda")
    from ..backends.cuda.sharing import card_of

    ordinal = card_of(int(address))
    with ExitStack() as scopes:
        for each in range(len(of_kind("cuda"))) if ordinal is None else [ordinal]:
            scopes.enter_context(cuda_backend(each).sharing.use(int(address)))
        yield
