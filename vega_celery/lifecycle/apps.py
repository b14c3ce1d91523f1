"""Which rows are an app's own, where several Celery apps use one store.

A row carries the id of the app that wrote it. One app can have several ids: its callers may name it or reach its
broker in another way than its workers do, and it may be renamed or moved.
"""

import zlib
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

LEASES_UNTIL_MOVED = 8
"""An app with no worker for this many leases has moved, if another app has its name and its tasks."""

LEASES_SIDE_BY_SIDE = 240
"""Two ids that have both had workers for this many leases are two apps, and neither has moved to the other."""


class Traits(NamedTuple):
    """Short hashes of an app's settings. Joined by dots, they are the app's id."""

    name: str
    host: str  # of the broker
    broker: str  # the rest of the broker's address
    backend: str  # empty if the app has no result backend
    queue: str  # the app's default queue

    @classmethod
    def of(cls, app_id: str) -> "Traits":
        """Parts that the id lacks are empty, and extra parts are ignored."""
        padded = [*app_id.split("."), "", "", "", ""]
        return cls(*padded[:5])


@dataclass(frozen=True)
class App:
    """What the store knows of one app id: a row of `vega_apps`."""

    id: str
    found_at: float
    served_from: float | None = None  # since when the id has had a worker without a gap
    served_until: float | None = None  # when the last lease of its workers ends; None if it never had a worker
    hears: frozenset[str] = frozenset()  # the ids whose messages have reached its workers
    beside: frozenset[str] = frozenset()  # the ids that have had workers alongside it for `LEASES_SIDE_BY_SIDE`
    tasks: frozenset[str] = frozenset()  # the `marks` of the tasks that its workers and callers track

    @property
    def traits(self) -> Traits:
        return Traits.of(self.id)

    def is_served(self, now: float) -> bool:
        """Whether the id has a live worker."""
        return self.served_until is not None and self.served_until > now


def marks(task_names: Iterable[str]) -> frozenset[str]:
    """Hashes of the names of the user's tasks. They are short, since every worker reads them again and again."""
    own = (name for name in task_names if not name.startswith("vega."))
    return frozenset(f"{zlib.crc32(name.encode()):x}" for name in own)


def ids_of(own: App, known: Collection[App], now: float, lease: float) -> set[str]:
    """Every id of the app, found by following ids from `own`.

    The search does not go on from an id that never had a worker, or one caller could join two apps.
    """
    ids = {own.id}
    unvisited = [own]
    while unvisited:
        current = unvisited.pop()
        for other in known:
            if other.id in ids:
                continue
            rivals = (app for app in known if app.served_until is not None and app.id not in (*ids, other.id))
            if _is_same(current, other) or (
                _may_take_over(own, current, other, now, lease) and not _belongs_to_a_rival(other, rivals, now)
            ):
                ids.add(other.id)
                if other.served_until is not None:
                    unvisited.append(other)
    return ids


def ids_to_report(own: App, ids: Iterable[App], now: float, lease: float) -> set[str]:
    """The app's ids whose links and chains `own` may route.

    An id that routes differently and has lately had workers is left out, since it may be a neighbouring app.
    """
    since = now - LEASES_UNTIL_MOVED * lease
    return {app.id for app in ids if _routes_alike(own, app) or not app.is_served(since)}


def may_be_a_neighbour(own: App, other: App, waited: float, lease: float) -> bool:
    """Whether `other` may yet get workers of its own, for a report that has waited `waited` seconds."""
    is_own_caller = other.served_until is None and _share_tasks(own.tasks, other.tasks)
    return not _routes_alike(own, other) and not (is_own_caller and waited >= LEASES_UNTIL_MOVED * lease)


def _share_tasks(one: Set[str], other: Set[str]) -> bool:
    """Whether most of the smaller set is in the larger. Two apps can both track a library's tasks."""
    return 2 * len(one & other) > min(len(one), len(other))


def _are_namesakes(one: App, other: App) -> bool:
    """Whether the names match and the tasks do not differ. A name alone proves little: many apps are called "proj"."""
    has_other_tasks = one.tasks and other.tasks and not _share_tasks(one.tasks, other.tasks)
    return one.traits.name == other.traits.name and not has_other_tasks


def _routes_alike(one: App, other: App) -> bool:
    return _are_namesakes(one, other) and one.traits.queue == other.traits.queue


def _is_same(one: App, other: App) -> bool:
    """Whether two ids are plainly one app: a message of one reached the other's workers, or they share a broker.

    On a shared broker they also need the same name or result backend, unless one has neither backend nor worker.
    """
    if other.id in one.hears or one.id in other.hears:
        return True
    ours, theirs = one.traits, other.traits
    is_compatible = (
        _are_namesakes(one, other)
        or ours.backend == theirs.backend
        or _has_no_backend_or_worker(one)
        or _has_no_backend_or_worker(other)
    )
    return (ours.host, ours.broker) == (theirs.host, theirs.broker) and is_compatible


def _has_no_backend_or_worker(app: App) -> bool:
    return not app.traits.backend and app.served_until is None


def _belongs_to_a_rival(app: App, rivals: Iterable[App], now: float) -> bool:
    """Whether `app` is the same as a rival whose workers are up, or is only a caller of a rival that had workers."""
    return any(_is_same(app, rival) and (rival.is_served(now) or app.served_until is None) for rival in rivals)


def _may_take_over(own: App, one: App, other: App, now: float, lease: float) -> bool:
    """Whether `other`, with no live worker, is `one` before a move, or a caller of `one` by another hostname."""
    if other.is_served(now) or any(other.id in app.beside or app.id in other.beside for app in (own, one)):
        return False
    if not _share_tasks(own.tasks | one.tasks, other.tasks):
        return False
    has_same_name = one.traits.name == other.traits.name
    is_caller_by_other_host = other.served_until is None and one.traits.broker == other.traits.broker
    if has_same_name and is_caller_by_other_host:
        return True
    is_abandoned = now - (other.served_until or other.found_at) >= LEASES_UNTIL_MOVED * lease
    if not is_abandoned:
        return False
    return has_same_name or (is_caller_by_other_host and other.traits.backend in ("", one.traits.backend))


def long_beside(own: App, known: Iterable[App], now: float, lease: float) -> set[str]:
    """The other ids that have had workers alongside `own` for `LEASES_SIDE_BY_SIDE`, without a gap."""
    since = now - LEASES_SIDE_BY_SIDE * lease
    lasting = {app.id for app in known if app.is_served(now) and (app.served_from or 0) <= since}
    return lasting - {own.id} if own.id in lasting else set()
