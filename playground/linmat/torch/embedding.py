"""`QuantizedEmbedding`: the rows of a packed table, which an output head can share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.errors import ArgumentError
from .quantized import QuantizedLinear, _dequantized
from .weights import refusal


class QuantizedEmbedding(torch.nn.Module):  # type: ignore[misc]
    """An `nn.Embedding` whose table is the [out, in] weight of `table`. Only the rows asked for are decoded.

    With `tied`, the model holds `table` elsewhere, as its output head, and a state has it only there.

    >>> table = lm.torch.QuantizedLinear(lm.QuantizedLinear.from_weights(7 * np.eye(3, 64), device="cpu"))
    >>> lm.torch.QuantizedEmbedding(table)(torch.tensor([2, 0]))[:, :3].tolist()
    [[0.0, 0.0, 7.0], [7.0, 0.0, 0.0]]
    """

    table: QuantizedLinear

    def __init__(self, table: QuantizedLinear, *, tied: bool = False, padding_idx: int | None = None) -> None:
        """`padding_idx` is only kept, for code that reads it. The table has no gradient for it to affect."""
        super().__init__()
        if not isinstance(table, QuantizedLinear):
            raise ArgumentError(
                f"QuantizedEmbedding takes a linmat.torch.QuantizedLinear, not {type(table).__name__}. "
                "linmat.torch.quantize converts PyTorch's modules."
            )
        self.num_embeddings, self.embedding_dim = table.out_features, table.in_features
        self.tied, self.padding_idx = tied, padding_idx
        if tied:
            object.__setattr__(self, "table", table)
        else:
            self.table = table

    def forward(self, input: Tensor) -> Tensor:
        held, ids = self.table._arguments(), input.reshape(-1)
        rows = held._replace(
            codes=held.codes.index_select(0, ids),
            scales=held.scales.index_select(0, ids),
            high_codes=None if held.high_codes is None else held.high_codes.index_select(0, ids),
        )
        return _dequantized(rows).to(self.table._like.dtype).reshape(*input.shape, self.embedding_dim)

    @property
    def weight(self) -> Tensor:
        """The whole table, for modules that read it. It is read-only, and decoded when its values are first used."""
        return self.table.weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise refusal()
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.table.bits}, tied={self.tied}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A tied table is no child, and must follow even if the head is outside the module that is moved."""
        if self.tied:
            self.table._apply(fn)
        return super()._apply(fn, recurse)
