"""Whether a queue has tasks to release. These reads take no lock."""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Executable, exists, select

from vega_celery.lifecycle.flow import FIRST
from vega_celery.store.database import Database
from vega_celery.store.flow.lines import is_own_in
from vega_celery.store.flow.pauses import is_paused
from vega_celery.store.parcels import IS_OWN_PAUSED
from vega_celery.store.schema import parcels, throttles, turns
from vega_celery.store.sql import among, each_of, flag, now


class Due(NamedTuple):
    queue: str
    now: float
    next_throttle: float | None  # when the first of its throttles is due
    has_turns: bool  # a fair key waits for a place
    needs_no_place: bool  # tasks with no fair key wait for nothing, as after a pause

    @property
    def is_certain(self) -> bool:
        return bool(self.needs_no_place) or (self.next_throttle is not None and self.next_throttle <= self.now)


def has_any(until: ColumnElement[float]) -> ColumnElement[bool]:
    """Whether any of the queues in the parameter `released` may have something to release by that time."""

    def in_a_queue(table: Any, *conditions: ColumnElement[bool]) -> ColumnElement[bool]:
        return exists().where(among(table.c.queue, "released"), ~is_paused(table.c.queue), *conditions)

    return in_a_queue(turns) | in_a_queue(throttles, throttles.c.at <= until) | in_a_queue(parcels, IS_OWN_PAUSED)


def of(database: Database, queues: Collection[str]) -> list[Due]:
    """For those of the queues that are not paused."""
    found = database.all(_due(database.is_postgres), queues=queues, apps=database.app.ids)
    return [Due._make(it) for it in found]


@cache
def _due(on_postgres: bool) -> Executable:
    queue = select(each_of("queues", on_postgres).label("name")).subquery("served").c.name
    next_throttle = select(throttles.c.at).where(is_own_in(throttles, queue)).order_by(throttles.c.at).limit(1)
    has_turn = exists().where(is_own_in(turns, queue))
    has_parcels = exists().where(parcels.c.queue == queue, IS_OWN_PAUSED)
    return select(
        queue,
        now(),
        next_throttle.scalar_subquery(),
        flag(has_turn.where(turns.c.at > FIRST), "has_turns"),
        flag(has_turn.where(turns.c.at == FIRST) | has_parcels, "needs_no_place"),
    ).where(~is_paused(queue))
