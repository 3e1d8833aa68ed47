"""What a quantised module shows as `weight`: a tensor that is decoded only when its values are needed.

Its values are a copy, so a write to it, or to any view of it, would be lost. Every such write is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from ..core.errors import ArgumentError

_PROPERTIES = "dtype shape ndim layout requires_grad grad grad_fn is_leaf is_nested"
_METHODS = "size dim numel nelement element_size is_floating_point is_complex __len__"
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES.split(), "is_sparse", "nbytes", "itemsize")),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
    torch.numel,
}
_PLACING = {Tensor.get_device, *(getattr(Tensor, name).__get__ for name in ("device", "is_cuda", "is_cpu", "is_meta"))}
_TRANSPOSING = {Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t}
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__}
_CAN_TAKE_MEMORY = torch.ops.aten._has_compatible_shallow_copy_type.default


def refusal() -> ArgumentError:
    return ArgumentError(
        "the weight and bias of a quantised layer are read-only, and this change would be lost. Change the float model "
        "(merge adapters, resize embeddings) before linmat.torch.quantize, leave the layer out with skip=, or take a "
        "copy with .clone()."
    )


class _LikeParameter(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, other: object) -> bool:
        """`torch.testing.assert_close` takes two tensors only if one is an instance of the other's type."""
        return type(other) in (cls, torch.nn.Parameter)


class ReadOnly(Tensor, metaclass=_LikeParameter):  # type: ignore[misc]
    """Stands for what `values` gives. `product` multiplies by a weight without decoding it, as `F.linear` would."""

    _values: Callable[[], Tensor]
    _product: Callable[[Tensor], Tensor] | None
    _is_transposed: bool
    _like: Tensor
    _kept: tuple[Tensor, int] | None = None
    """The values and their count of writes. They live as long as this does, since their address may be in use."""
    _wants_gradient = False

    @staticmethod
    def of(
        values: Callable[[], Tensor],
        shape: tuple[int, ...],
        like: Tensor,
        product: Callable[[Tensor], Tensor] | None = None,
        is_transposed: bool = False,
    ) -> ReadOnly:
        # Code that goes around both hooks below must find no memory, and PyTorch tells it so on the meta device.
        backing = like if like.shape == shape else torch.empty(shape, dtype=like.dtype, device="meta")
        self: ReadOnly = Tensor._make_subclass(ReadOnly, backing)
        self._values, self._product, self._is_transposed = values, product, is_transposed
        self._like = like
        return self

    def _decoded(self) -> Tensor:
        if self._kept is None or self._kept[0]._version != self._kept[1]:
            # A tensor that is made in inference mode does not count its writes.
            with torch.inference_mode(False):
                values = self._values()
            self._kept = values, values._version
        return self._kept[0]

    def _transposed(self) -> ReadOnly:
        return ReadOnly.of(
            lambda: self._decoded().T, self.shape[::-1], self._like, self._product, not self._is_transposed
        )

    def requires_grad_(self, requires_grad: bool = True) -> ReadOnly:
        """The gradient goes to this copy, and trains no layer."""
        if requires_grad or self._wants_gradient:
            self._wants_gradient = requires_grad
            self._decoded().requires_grad_(requires_grad)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Parameter(this)` takes `this.detach()`, insists on its type, and then only marks it. It must be a copy.
        if name == "_is_param":
            copy = self._decoded().detach().clone()
            torch.utils.swap_tensors(self, torch.nn.Parameter(copy, self._wants_gradient))
        elif name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._decoded().detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decoded().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and _is_read_only(args[0]):
            if func == Tensor.data.__set__:
                raise refusal()
            if func == Tensor.data.__get__:
                # Unlike `data`, it shares the count of writes.
                func = Tensor.detach
            if args[0]._wants_gradient:
                return _on_values(func, args, kwargs or {})
            if func in _DESCRIBING:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs or {})
            if func in _PLACING:
                return func(args[0]._like)
            if func in _TRANSPOSING and args[0]._product is not None:
                return args[0]._transposed()
        if not kwargs and (result := _without_decoding(func, args)) is not None:
            return result
        return _on_values(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For the few functions that never ask `__torch_function__`, such as `torch.tensor`."""
        kwargs = kwargs or {}
        if func is _CAN_TAKE_MEMORY:
            return _can_take_memory(*args)
        if kwargs.get("device") == torch.device("meta") and _is_read_only(args[0]):
            kwargs = kwargs | {"device": args[0]._like.device}
        return _on_values(func, args, kwargs)


def _is_read_only(x: object) -> TypeGuard[ReadOnly]:
    return type(x) is ReadOnly


def _can_take_memory(taker: Tensor, giver: Tensor) -> bool:
    """`taker.data = giver` calls no hook of the giver, but asks this first. That is the moment to give it memory."""
    if _is_read_only(giver):
        copy = giver._decoded().detach().clone()
        with torch._C.DisableTorchFunctionSubclass():
            torch._C.TensorBase.data.__set__(giver, copy)
        giver = copy
    return _is_read_only(taker) or bool(_CAN_TAKE_MEMORY.decompose(taker, giver))


# Only tensors on the meta device come this way, and all but ours get PyTorch's own answer.
_library = torch.library.Library("aten", "IMPL")
_library.impl(_CAN_TAKE_MEMORY, _can_take_memory, "AutogradMeta")


def _without_decoding(func: Any, args: Any) -> Tensor | None:
    is_linear = func is torch.nn.functional.linear
    if not (is_linear or func in _PRODUCTS) or len(args) < 2:
        return None
    x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
    if not _is_read_only(weight) or _is_read_only(x) or weight._product is None or weight._is_transposed == is_linear:
        return None
    # The layer's operator has none of these derivatives.
    if weight._wants_gradient or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    result = weight._product(x)
    return result if bias is None else result + bias.to(result.dtype)


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    decoded: list[tuple[Tensor, int]] = []

    def decode(tensor: ReadOnly) -> Tensor:
        values = tensor._decoded()
        decoded.append((values, values._version))
        return values

    def guard(tensor: Tensor) -> Tensor:
        if (
            tensor.layout is torch.strided
            and not tensor.requires_grad
            and any(torch._C._is_alias_of(tensor, each) for each, _ in decoded)
        ):
            return ReadOnly.of(tensor.detach, tensor.shape, tensor)
        return tensor

    given, named = tree_map_only(_is_read_only, decode, (args, kwargs))
    result = func(*given, **named)
    if any(values._version != version for values, version in decoded):
        raise refusal()
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    return tree_map_only(Tensor, guard, result) if isinstance(result, Tensor | tuple | list) else result
