"""Finds a call's plan with as little planning as it can.

A call that was made before finds its plan by its whole key. When calls keep coming whose keys differ in the same few
numbers, such as an offset, a length or a scalar, those numbers become variables, and planning is traced into a
template (`plan/templates.py`). From then on such calls plan nothing: the template computes their launches' arguments.
"""

from __future__ import annotations

import itertools
from array import array
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from ..plan.templates import Pattern, Template, make_template, split
from .planning import FlatPlan, make_plan

Key: TypeAlias = tuple[Any, ...]
"""The arguments of `make_plan`."""

_MAX_PLANS = 1024
_MAX_FAMILIES = 24
"""For each operation."""
_MAX_TEMPLATES = 32
"""For each family."""
_MAX_SKELETONS = 256
_REMEMBERED_MISSES = 6


class _Family:
    """The calls that fit one pattern. Threads share it with no lock: a race can only lose a template."""

    def __init__(self, key: Key, variables: Sequence[int | None]) -> None:
        self.pattern = Pattern(key, variables)
        self.templates: tuple[Template, ...] = ()
        """The newest first. Each holds for a range of the variables, within which the same kernels suit."""
        self.plan = self.pattern.planner(())
        self.pinned: set[int] = set()
        """The places in the key of the numbers that planning turned out to depend on."""

    def trace(self, key: Key, values: Sequence[float]) -> FlatPlan:
        template = make_template(lambda symbols: make_plan(*self.pattern.with_values(key, symbols)).flat(), values)
        self.pinned = {place for place, variable in enumerate(self.pattern.variables) if variable in template.pinned}
        self.templates = (template, *self.templates[: _MAX_TEMPLATES - 1])
        self.plan = self.pattern.planner(self.templates)
        # A pinned NaN does not even equal itself.
        return self.plan(key) or make_plan(*key).flat()


_families: dict[str, tuple[_Family, ...]] = {}
"""By the operation's name, the newest first."""


plans: dict[Key, FlatPlan] = {}
"""By whole key. Calls look here themselves, and come to `plan_for` only on a miss."""
# The keys in `plans`, oldest first. What a template gave is cheap to make again, and must not crowd out the rest.
_planned: deque[Key] = deque()
_instantiated: deque[Key] = deque()
# Keeping such a plan costs half as much as making it, and most never come again. So one call in 31 is sampled, and
# only a key that is sampled twice is kept.
_turn_to_sample = itertools.cycle([False] * 30 + [True])
_sampled_hashes = array("q", [0]) * _MAX_PLANS


def plan_for(key: Key) -> FlatPlan:
    for family in _families.get(key[0].name, ()):
        plan: FlatPlan | None = family.plan(key)
        if plan:
            return _keep(key, plan, _instantiated) if next(_turn_to_sample) and _came_before(key) else plan
    return _keep(key, _without_template(key), _planned)


def _came_before(key: Key) -> bool:
    fingerprint = hash(key)
    place = fingerprint % len(_sampled_hashes)
    earlier, _sampled_hashes[place] = _sampled_hashes[place], fingerprint
    return earlier == fingerprint


def _keep(key: Key, plan: FlatPlan, order: deque[Key]) -> FlatPlan:
    order.append(key)
    plans[key] = plan
    if len(order) > _MAX_PLANS:
        plans.pop(order.popleft(), None)
    return plan


def _without_template(key: Key) -> FlatPlan:
    matches = [(family, family.pattern.match(key)) for family in _families.get(key[0].name, ())]
    pinned: set[int] = set()
    for family, values in matches:
        if values is not None:
            if not family.pinned:
                return family.trace(key, values)
            pinned |= family.pinned
    return _learn(key, pinned)


def _learn(key: Key, pinned: set[int]) -> FlatPlan:
    """Plans a call that no family can, and starts a family if it is the third of its kind."""
    numbers: list[float] = []
    misses = _recent_misses(split(key, numbers))
    variables = _variables(numbers, tuple(misses), pinned)
    misses.append(numbers)
    if variables is None:
        return make_plan(*key).flat()
    family = _Family(key, variables)
    values = family.pattern.match(key)
    if values is None:
        return make_plan(*key).flat()
    plan = family.trace(key, values)
    _families[key[0].name] = (family, *_families.get(key[0].name, ())[: _MAX_FAMILIES - 1])
    return plan


@lru_cache(maxsize=_MAX_SKELETONS)
def _recent_misses(skeleton: Any) -> deque[list[float]]:
    return deque(maxlen=_REMEMBERED_MISSES)


def _variables(numbers: list[float], misses: Sequence[list[float]], pinned: set[int]) -> list[int | None] | None:
    """For each number, its variable or None. None unless two earlier keys differ from this one in the same places."""
    changes = [({i for i, (a, b) in enumerate(zip(numbers, miss, strict=True)) if a != b}, miss) for miss in misses]
    for places, _ in sorted(changes, key=lambda change: len(change[0])):
        alike = [miss for others, miss in changes if others and others <= places]
        if len(alike) >= 2 and not places & pinned:
            # Numbers that have been equal each time, as a length is in the input and in the output, share a variable.
            histories: dict[tuple[Any, ...], int] = {}
            return [
                histories.setdefault((type(number), number, *(miss[i] for miss in alike)), len(histories))
                if i in places
                else None
                for i, number in enumerate(numbers)
            ]
    return None


def clear() -> None:
    """For when plans no longer hold: a device was lost, or is to use other kernels."""
    _families.clear()
    _recent_misses.cache_clear()
    plans.clear()
    _planned.clear()
    _instantiated.clear()
