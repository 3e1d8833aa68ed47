"""How both kinds of GPU do a `TopK` spec, in rounds.

In the first, each workgroup keeps the k largest of a tile, as a sorted list. While k is small beside a tile, the lists
are laid end to end and go through the same again. Otherwise they are merged, several at a time, and cut to k.
Equal elements never change their order, so a position in any round breaks a tie as the first index would.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..core.dtypes import int32
from ..core.view import View, ceil_div
from ..plan.reductions import computed_in
from ..plan.specs import Scratch, TopK

WAYS = 4
"""The lists that a round merges into one."""
SIFT = {"THREADS": 256, "EACH": 16, "MOST": 100}
"""For the kernel that keeps few of many. That many finalists fit in the least workgroup memory."""

_SIFTED = SIFT["THREADS"] * SIFT["EACH"]


class Round(NamedTuple):
    """One dispatch.

    "x" is what is left of each row, and after the first round "places" has their indices. "out" and "out_indices" get a
    list of `kept` for each `taken` of those, of which the last may be shorter.
    """

    views: dict[str, View]
    taken: int
    kept: int
    merges: bool
    """Whether "x" is sorted lists, `WAYS` to each `taken`."""

    @property
    def sifts(self) -> bool:
        """Whether it has the kernel for few of many. If it neither merges nor sifts, it has a sorting network."""
        return self.kept <= SIFT["MOST"] and self.views["x"].shape[-1] > SIFT["THREADS"]


def views_of(spec: TopK) -> dict[str, View]:
    return {"out": spec.out, "out_indices": spec.indices, "x": spec.x}


@contextmanager
def candidates(x: View, count: int, scratch: Scratch) -> Iterator[tuple[View, View]]:
    """Room for the values and the indices of `count` elements of each row."""
    shape = (*x.shape[:-1], count)
    with scratch.borrow(computed_in(x.dtype), shape) as values, scratch.borrow(int32, shape) as indices:
        yield values, indices


def rounds(views: dict[str, View], tile: int, scratch: Scratch) -> Iterator[Round]:
    """`tile` is the most elements that the sorting network takes."""
    x, k = views["x"], views["out"].shape[-1]
    tile = _SIFTED if k <= SIFT["MOST"] else tile
    if x.shape[-1] <= tile:
        yield Round(views, tile, k, merges=False)
        return
    most = _left(x.shape[-1], tile, min(k, tile))
    with candidates(x, most, scratch) as one, candidates(x, most, scratch) as other:
        read = {name: view for name, view in views.items() if not name.startswith("out")}
        taken, merges = tile, False
        while (length := read["x"].shape[-1]) > taken:
            kept = min(k, taken)
            values, indices = (view.narrow(-1, 0, _left(length, taken, kept)) for view in one)
            yield Round({"out": values, "out_indices": indices, **read}, taken, kept, merges)
            read, one, other = {"x": values, "places": indices}, other, one
            merges = WAYS * k > tile
            taken = WAYS * kept if merges else tile
        yield Round({**views, **read}, taken, k, merges)


def _left(length: int, taken: int, kept: int) -> int:
    before_last = ceil_div(length, taken) - 1
    return before_last * kept + min(kept, length - before_last * taken)
