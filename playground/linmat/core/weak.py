"""A weak set that runs no Python when a member dies.

`weakref.WeakSet` drops its dead in a callback, and Python swallows a Ctrl-C that arrives in one.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakSet(Generic[T]):
    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def update(self, members: Iterable[T]) -> None:
        for member in members:
            self.add(member)

    def __contains__(self, member: T) -> bool:
        return weakref.ref(member) in self._references

    def __len__(self) -> int:
        return len(self._references)

    def __iter__(self) -> Iterator[T]:
        return iter([member for reference in self._references.copy() if (member := reference()) is not None])
