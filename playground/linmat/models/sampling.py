"""Choosing the next token on the device."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core import options
from ..core.errors import ArgumentError
from ..engine.array import Array
from ..ops.elementwise import FUNCTIONS
from ..ops.fusion import fuse
from ..ops.reductions import cumulative_sum, top_k

exp, where = FUNCTIONS["exp"], FUNCTIONS["where"]
_COLDEST, _HOTTEST = 1e-20, 1e20


class Sampling(NamedTuple):
    temperature: float
    top_p: float
    candidates: int | None
    """How many of the best tokens are sorted out and drawn from. None draws from all, in the order of their ids."""

    @staticmethod
    def checked(what: str, temperature: Any, top_k: Any, top_p: Any, vocabulary: int) -> Sampling:
        temperature = options.finite(what, "temperature", temperature)
        if temperature < 0:
            raise ArgumentError(f"{what}: temperature is {temperature} but must be 0 or more.")
        top_p = 1.0 if top_p is None else options.finite(what, "top_p", top_p)
        if not 0 < top_p <= 1:
            raise ArgumentError(f"{what}: top_p is {top_p} but must be above 0 and at most 1.")
        most = vocabulary if top_k is None else min(options.integer(what, "top_k", top_k, minimum=1), vocabulary)
        candidates = 1 if temperature == 0 else None if most == vocabulary and top_p == 1 else most
        return Sampling(min(max(temperature, _COLDEST), _HOTTEST), max(top_p, _COLDEST), candidates)


@fuse
def _weights(scores: Any, best: Any, temperature: Any) -> Any:
    return exp((scores - best) / temperature)


@fuse
def _eligible_sums(weights: Any, sums: Any, total: Any, top_p: Any) -> Any:
    """A token stays if those before it hold less than `top_p` of the total."""
    return where((weights > 0) & ((sums - weights < top_p * total) | (top_p >= 1)), sums, 0.0)


@fuse
def _reached(sums: Any, total: Any, draw: Any) -> Any:
    return where((sums > 0) & (sums >= draw * total), 1.0, 0.0)


def choose(scores: Array, candidates: int | None, temperature: Array, top_p: Array, draw: Array) -> Any:
    """The id, as an int32 array of one element. `draw` is uniform between 0 and 1, and `scores` a vector.

    The tokens' weights are laid end to end, and the draw points at one of them.
    """
    if candidates == 1:
        return scores.argmax(keepdims=True)
    ids = None
    if candidates is not None:
        scores, ids = top_k(scores, candidates)
    weights = _weights(scores, scores.max() if ids is None else scores[:1], temperature)
    sums = cumulative_sum(weights)
    sums = _eligible_sums(weights, sums, sums[-1:], top_p)
    chosen = _reached(sums, sums.max(), draw).argmax(keepdims=True)
    return chosen if ids is None else ids[chosen]
