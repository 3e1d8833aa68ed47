"""What a quantised module shows as `weight`: a tensor that is decoded only when its values are needed.

Its values are a copy, so a write to it, or to any view of it, would be lost. Every such write is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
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


def refusal() -> ArgumentError:
    return ArgumentError(
        "the weight and bias of a quantised layer are read-only, and this change would be lost. Change the float model "
        "(merge adapters, resize embeddings) before linmat.torch.quantize, leave the layer out with skip=, or take a "
        "copy with .clone()."
    )


class ReadOnly(Tensor):  # type: ignore[misc]
    """Stands for what `values` gives. `product` multiplies by a weight without decoding it, as `F.linear` would."""

    _values: Callable[[], Tensor]
    _product: Callable[[Tensor], Tensor] | None
    _is_transposed: bool
    _like: Tensor
    _wants_gradient = False

    @staticmethod
    def of(
        values: Callable[[], Tensor],
        shape: tuple[int, ...],
        like: Tensor,
        product: Callable[[Tensor], Tensor] | None = None,
        is_transposed: bool = False,
    ) -> ReadOnly:
        # `other.data = this` takes the memory without asking. PyTorch refuses that of a tensor on the meta device.
        backing = like if like.shape == shape else torch.empty(shape, dtype=like.dtype, device="meta")
        self: ReadOnly = Tensor._make_subclass(ReadOnly, backing)
        self._values, self._product, self._is_transposed = values, product, is_transposed
        self._like = like
        return self

    def _decoded(self) -> Tensor:
        # A tensor that is made in inference mode does not count its writes.
        with torch.inference_mode(False):
            return self._values()

    def _transposed(self) -> ReadOnly:
        return ReadOnly.of(
            lambda: self._values().T, self.shape[::-1], self._like, self._product, not self._is_transposed
        )

    def requires_grad_(self, requires_grad: bool = True) -> ReadOnly:
        """Only a parameter that is made of this gets a gradient."""
        self._wants_gradient = requires_grad
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Parameter(this)` takes `this.detach()`, insists on its type, and then only marks it. It must be a copy.
        if name == "_is_param":
            torch.utils.swap_tensors(self, torch.nn.Parameter(self._decoded().clone(), self._wants_gradient))
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._decoded().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decoded().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if args and type(args[0]) is ReadOnly:
            if func in _PLACING:
                return func(args[0]._like)
            if func in _TRANSPOSING and args[0]._product is not None:
                return args[0]._transposed()
            if func == Tensor.data.__set__:
                raise refusal()
        if not kwargs and (result := _without_decoding(func, args)) is not None:
            return result
        return _on_values(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For the few functions that never ask `__torch_function__`, such as `torch.tensor`."""
        if (kwargs or {}).get("device") == torch.device("meta"):
            raise ArgumentError("this function cannot read a quantised weight as it is. Pass weight.clone().")
        return _on_values(func, args, kwargs or {})


def _without_decoding(func: Any, args: Any) -> Tensor | None:
    is_linear = func is torch.nn.functional.linear
    if not (is_linear or func in _PRODUCTS) or len(args) < 2:
        return None
    x, weight, bias = (*args, None)[:3]
    if type(weight) is not ReadOnly or type(x) is ReadOnly or weight._product is None:
        return None
    if weight._is_transposed == is_linear:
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
        if tensor.layout is torch.strided and any(torch._C._is_alias_of(tensor, each) for each, _ in decoded):
            return ReadOnly.of(lambda: tensor, tensor.shape, tensor)
        return tensor

    given, named = tree_map_only(ReadOnly, decode, (args, kwargs))
    result = func(*given, **named)
    if any(values._version != version or values.requires_grad for values, version in decoded):
        raise refusal()
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    return tree_map_only(Tensor, guard, result) if isinstance(result, Tensor | tuple | list) else result
