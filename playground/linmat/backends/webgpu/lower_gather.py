"""`Gather` specs as kernels."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.view import View, ceil_div
from ...plan.specs import Gather
from . import splitting
from .kernel import Kernel
from .lower_elementwise import by_runs
from .target import Target

_CLAIM_THREADS = 128


def gather(spec: Gather, target: Target) -> Iterator[Kernel]:
    whole = {"out": spec.out, "x": spec.x, "ids": spec.ids}
    table = "out" if spec.scatter else "x"
    length, rank = whole[table].shape[-2], spec.out.ndim
    cuts = [{table: -2, "claims": -2}, *splitting.along(whole, [*range(rank - 2), -1])]
    if spec.claims is not None:
        yield from _claims(spec, spec.claims, target)
        whole["claims"] = _in_rank(spec.claims.insert_axis(1), rank)
    for views, (first_row, *_), _ in splitting.parts(whole, cuts, target):
        vectors = [name for name in ("out", "x") if views[name].has_runs(-1, 4)]
        params = {"first_row": first_row, "rows": views[table].shape[-2], "length": length}
        params["first_id"] = views["ids"].offset
        views["out_faults"] = _in_rank(spec.faults, rank)
        yield by_runs("gather", {"TABLE": table, "WRAPS": spec.wraps}, views, vectors, params, ["row", "col"])


def _in_rank(view: View, rank: int) -> View:
    return view.broadcast((1,) * (rank - view.ndim) + view.shape)


def _claims(spec: Gather, claims: View, target: Target) -> Iterator[Kernel]:
    """Every part of the rows is cleared before any is claimed."""
    whole = {"out": claims, "ids": spec.ids._replace(shape=(spec.ids.bounds()[1],), strides=(1,))}
    for clear in (True, False):
        for views, (first_row, first_id), _ in splitting.parts(whole, [{"out": 0}, {"ids": 0}], target):
            (rows,), (count,) = views["out"].shape, views["ids"].shape
            params = {"first_row": first_row, "rows": rows, "length": claims.shape[0]}
            params.update(first_id=first_id, count=count)
            constants = {"CLEAR": clear, "WRAPS": spec.wraps, "THREADS": _CLAIM_THREADS}
            groups = ceil_div(count, _CLAIM_THREADS)
            yield Kernel("claim", "claim.wgsl", constants, views, ["col"], [], params, groups, atomic=["out"])
