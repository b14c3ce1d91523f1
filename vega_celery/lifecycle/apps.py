"""Which rows are an app's own, where several Celery apps use one store.

A row carries the id of the app that wrote it. One app can have several ids: its callers may name it or reach its
broker in another way than its workers do, and it may be renamed or moved.
"""

import zlib
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

LEASES_UNTIL_MOVED = 8
"""An app that has had no worker for this long has moved, if another has its name and its tasks."""

LEASES_SIDE_BY_SIDE = 240
"""Two that have both had workers for this long are two apps, and no move."""


class Traits(NamedTuple):
    """Short hashes. Joined by dots, they are the app's id."""

    name: str
    host: str  # of the broker
    broker: str  # the rest of its address
    backend: str  # empty if it has none
    queue: str  # its default one

    @classmethod
    def of(cls, app_id: str) -> "Traits":
        return cls(*[*app_id.split("."), "", "", "", ""][:5])


@dataclass(frozen=True)
class App:
    id: str
    found_at: float
    served_from: float | None = None  # since when it has had a worker without a gap
    served_until: float | None = None  # when the last lease of its workers ends
    hears: frozenset[str] = frozenset()  # the apps whose messages have reached its workers
    beside: frozenset[str] = frozenset()
    tasks: frozenset[str] = frozenset()  # marks of those that its workers and callers track

    @property
    def traits(self) -> Traits:
        return Traits.of(self.id)

    def is_served(self, now: float) -> bool:
        return self.served_until is not None and self.served_until > now


def marks(task_names: Iterable[str]) -> frozenset[str]:
    """Short, since every worker reads them again and again."""
    own = (name for name in task_names if not name.startswith("vega."))
    return frozenset(f"{zlib.crc32(name.encode()):x}" for name in own)


def ids_of(own: App, known: Collection[App], now: float, lease: float) -> set[str]:
    """Every id of the app. One that never had a worker leads to no other, or a caller could join two apps."""
    ids, unvisited = {own.id}, [own]
    while unvisited:
        one = unvisited.pop()
        for other in known:
            if other.id in ids:
                continue
            rivals = (it for it in known if it.served_until is not None and it.id not in (*ids, other.id))
            if _is_same(one, other) or (_is_heir(own, one, other, now, lease) and not _has_kin(other, rivals, now)):
                ids.add(other.id)
                unvisited += [other] if other.served_until is not None else []
    return ids


def ids_to_report(own: App, ids: Iterable[App], now: float, lease: float) -> set[str]:
    """Those of its ids whose links and chains it may route. Any other that has workers may be a neighbour."""
    since = now - LEASES_UNTIL_MOVED * lease
    return {it.id for it in ids if _routes_alike(own, it) or not it.is_served(since)}


def may_be_a_neighbour(own: App, other: App, waited: float, lease: float) -> bool:
    """Whether workers of its own may yet come for a report that has waited so long."""
    is_own_caller = other.served_until is None and _share_tasks(own.tasks, other.tasks)
    return not _routes_alike(own, other) and not (is_own_caller and waited >= LEASES_UNTIL_MOVED * lease)


def _share_tasks(one: Set[str], other: Set[str]) -> bool:
    """Whether most of the smaller set is in the larger. Two apps can both track a library's."""
    return 2 * len(one & other) > min(len(one), len(other))


def _are_namesakes(one: App, other: App) -> bool:
    """A name alone proves little: many an app is called "proj"."""
    has_other_tasks = one.tasks and other.tasks and not _share_tasks(one.tasks, other.tasks)
    return one.traits.name == other.traits.name and not has_other_tasks


def _routes_alike(one: App, other: App) -> bool:
    return _are_namesakes(one, other) and one.traits.queue == other.traits.queue


def _is_same(one: App, other: App) -> bool:
    if other.id in one.hears or one.id in other.hears:
        return True
    a, b = one.traits, other.traits
    fits = _are_namesakes(one, other) or a.backend == b.backend or any(map(_has_no_backend_or_worker, (one, other)))
    return (a.host, a.broker) == (b.host, b.broker) and fits


def _has_no_backend_or_worker(app: App) -> bool:
    return not app.traits.backend and app.served_until is None


def _has_kin(app: App, others: Iterable[App], now: float) -> bool:
    """Whether it belongs with workers that are up, or is only a caller of workers that once were."""
    return any(_is_same(app, it) and (it.is_served(now) or app.served_until is None) for it in others)


def _is_heir(own: App, one: App, other: App, now: float, lease: float) -> bool:
    if other.is_served(now) or any(other.id in it.beside or it.id in other.beside for it in (own, one)):
        return False
    if not _share_tasks(own.tasks | one.tasks, other.tasks):
        return False
    has_name = one.traits.name == other.traits.name
    is_caller_by_other_host = other.served_until is None and one.traits.broker == other.traits.broker
    if has_name and is_caller_by_other_host:
        return True
    is_left = now - (other.served_until or other.found_at) >= LEASES_UNTIL_MOVED * lease
    return is_left and (has_name or (is_caller_by_other_host and other.traits.backend in ("", one.traits.backend)))


def long_beside(own: App, known: Iterable[App], now: float, lease: float) -> set[str]:
    since = now - LEASES_SIDE_BY_SIDE * lease
    lasting = {it.id for it in known if it.is_served(now) and (it.served_from or 0) <= since}
    return lasting - {own.id} if own.id in lasting else set()
