"""Ids and digests that are made from the names of renamed tasks.

A call is stored with today's names. An earlier attempt may have made it when its tasks had other names, so it is also
looked up in each other *spelling*. A value that holds no renamed task stays a plain string or plain bytes.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MOST_SPELLINGS = 1024

Renamed = Mapping[str, tuple[str, ...]]
"""By a task's name, its aliases."""
Spelling = frozenset[tuple[str, str]]
"""For each task that does not go by today's name: that name, and the alias in its place."""

TODAY: Spelling = frozenset()


class Spelled(Generic[T]):
    """A value that differs with the spelling. It is made once for each, when first asked for."""

    def __init__(self, renamed: Renamed, make: Callable[[Spelling], T]) -> None:
        self.renamed = renamed
        self._make = make
        self._made: dict[Spelling, T] = {}

    def under(self, spelling: Spelling) -> T:
        own = _only_of(self.renamed, spelling)
        if own not in self._made:
            self._made[own] = self._make(own)
        return self._made[own]


Text = str | Spelled[str]
Bytes = bytes | Spelled[bytes]


def of_name(name: str, aliases: tuple[str, ...]) -> Text:
    return Spelled({name: aliases}, lambda spelling: dict(spelling).get(name, name)) if aliases else name


def under(value: T | Spelled[T], spelling: Spelling) -> T:
    return value.under(spelling) if isinstance(value, Spelled) else value


def today(value: T | Spelled[T]) -> T:
    return under(value, TODAY)


def formerly(value: T | Spelled[T]) -> Iterator[T]:
    """The value in each spelling but today's."""
    if isinstance(value, Spelled):
        yield from (value.under(spelling) for spelling in _spellings(value.renamed) if spelling != TODAY)


def every(value: T | Spelled[T]) -> list[T]:
    """The value in each spelling, today's first."""
    return [today(value), *formerly(value)]


def combined(make: Callable[..., T], *values: Any) -> T | Spelled[T]:
    """`make(*values)`, in each spelling."""
    renamed = {name: its for value in values if isinstance(value, Spelled) for name, its in value.renamed.items()}
    if not renamed:
        return make(*values)
    return Spelled(renamed, lambda spelling: make(*(under(value, spelling) for value in values)))


def encoded(text: Text) -> Bytes:
    return text.encode() if isinstance(text, str) else combined(str.encode, text)


class Hash:
    """SHA-256 in each spelling at once, so that the arguments of a wide join need not be kept."""

    def __init__(self) -> None:
        self._renamed: Renamed = {}
        self._hashes = {TODAY: hashlib.sha256()}

    def update(self, *pieces: Bytes) -> None:
        for piece in pieces:
            if isinstance(piece, Spelled) and not piece.renamed.keys() <= self._renamed.keys():
                before, self._renamed = self._renamed, {**self._renamed, **piece.renamed}
                self._hashes = {it: self._hashes[_only_of(before, it)].copy() for it in _spellings(self._renamed)}
            for spelling, so_far in self._hashes.items():
                so_far.update(under(piece, spelling))

    def digest(self) -> Bytes:
        digests = {spelling: so_far.digest() for spelling, so_far in self._hashes.items()}
        return Spelled(self._renamed, digests.__getitem__) if self._renamed else digests[TODAY]


def _only_of(renamed: Renamed, spelling: Spelling) -> Spelling:
    return frozenset(pair for pair in spelling if pair[0] in renamed)


def _spellings(renamed: Renamed) -> Iterator[Spelling]:
    """Every mix of names. If those are too many, the mixes of tasks that were renamed together, as by a module's move.

    Either way a spelling of some tasks, cut down to fewer, is among the spellings of those.
    """
    if math.prod(len(aliases) + 1 for aliases in renamed.values()) <= MOST_SPELLINGS:
        for chosen in product(*((name, *aliases) for name, aliases in renamed.items())):
            yield frozenset(pair for pair in zip(renamed, chosen, strict=True) if pair[0] != pair[1])
    else:
        yield TODAY
        for back in range(1, max(map(len, renamed.values())) + 1):
            yield frozenset((name, aliases[max(len(aliases) - back, 0)]) for name, aliases in renamed.items())
