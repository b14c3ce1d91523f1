"""Reading tasks and their history. Each read is one statement, so it sees one moment."""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, FromClause, Row, Select, bindparam, case, func, null, select

from vega_celery.lifecycle.events import KNOWN
from vega_celery.lifecycle.states import WAITING
from vega_celery.store import templates
from vega_celery.store.database import Database
from vega_celery.store.reads import flow
from vega_celery.store.schema import events, steps, tasks
from vega_celery.store.sql import among, descending, flag, one_of

Found = Row[Any]

SHOWN = (
    "seq",
    "id",
    "name",
    "kind",
    "role",
    "label",
    "meta",
    "state",
    "reason",
    "cause_id",
    "attempt",
    "retries",
    "parent_id",
    "root_id",
    "stripe",
    "has_children",
    "branch",
    "branch_name",
    "key",
    "worker",
    "queue",
    "total",
    "succeeded",
    "failed",
    "origin_id",
    "resumed_id",
    "is_resumed_above",
    "shown",
    "progress",
    "error",
    "created_at",
    "due_at",
    "started_at",
    "finished_at",
    "reports",
    "report_at",
    "is_workflow",
    "is_waking",
    "is_held",
)


class Standing(NamedTuple):
    """Enough of a task's row to know whether a wait for it is over."""

    state: str
    reason: str | None
    attempt: int
    cause_id: str | None
    stripe: int
    name: str
    is_received: bool | None
    settled_epoch: int | None


def shown_result(columns: Any) -> Any:
    """The result column, but NULL where the value is kept only for another task and `ignore_result` hides it."""
    return case((columns.hides_result, null()), else_=columns.result)


def _shown(columns: Any) -> list[Any]:
    return [*(columns[name] for name in SHOWN), shown_result(columns).label("result")]


def awaited(table: FromClause) -> list[Any]:
    """The name, target and time of the call that a workflow is parked on. No other row costs a look-up."""
    row = table.c
    is_the_call = (steps.c.task_id == row.id) & (steps.c.number == row.parked_on)

    def of_the_call(name: str) -> Any:
        found = select(steps.c[name]).where(is_the_call).correlate(table).scalar_subquery()
        return case((row.parked_on.is_not(None), found)).label(f"awaited_{name}")

    return [of_the_call("name"), of_the_call("target"), row.wake_at]


def last_event_at(table: FromClause) -> ColumnElement[Any]:
    return select(func.max(events.c.at)).where(events.c.task_id == table.c.id).correlate(table).scalar_subquery()


def _for_snapshot(table: FromClause) -> list[Any]:
    return [*_shown(table.c), *awaited(table), *flow.for_snapshot(table)]


_BY_ID = select(*_for_snapshot(tasks)).where(among(tasks.c.id))
_ONE = select(*_for_snapshot(tasks)).where(tasks.c.id == bindparam("id"))
_FOR_REPORT = select(
    *_shown(tasks.c),
    *(tasks.c[name] for name in ("canvas", "payload", "options", "run", "known_as", "app", "is_monitored")),
    flag(tasks.c.keeps_result & tasks.c.hides_result.is_(None), "keeps_result"),
).where(among(tasks.c.id))
_STATES = select(tasks.c.states).where(tasks.c.id == bindparam("id"))
_STANDING = select(*tasks.c[Standing._fields]).where(tasks.c.id == bindparam("id"))
_STANDING_ON_POSTGRES = f"SELECT {', '.join(Standing._fields)} FROM {{tasks}} WHERE id = %(id)s"
_IN_A_LINE = select(
    *tasks.c["id", "parent_id", "stripe", "state", "reason", "spared", "is_workflow", "is_held", "resumed_id"],
    *tasks.c["role", "plan", "error_source"],
).where(among(tasks.c.id))
_HOLDS_KEY = select(tasks.c.id).where(tasks.c.id == bindparam("id"), tasks.c.key_slot.is_not(None))
_STRIPES = select(tasks.c.id, tasks.c.seq, tasks.c.stripe, tasks.c.state, tasks.c.reason).where(among(tasks.c.id))
_HISTORY = (
    select(events)
    .where(events.c.task_id == bindparam("id"), events.c.seq > bindparam("after"), one_of(events.c.what, KNOWN))
    .order_by(events.c.seq)
)
_WITH_PREFIX = (
    select(tasks.c.id)
    .where(tasks.c.id >= bindparam("prefix"), tasks.c.id < bindparam("beyond"))
    .order_by(tasks.c.id)
    .limit(bindparam("most"))
)
_WAITING_IN = (
    select(tasks.c.seq, tasks.c.id, tasks.c.stripe)
    .where(tasks.c.queue == bindparam("queue"), one_of(tasks.c.state, WAITING))
    .where(tasks.c.seq > bindparam("after"), tasks.c.seq <= bindparam("until"))
    .order_by(tasks.c.seq)
    .limit(100)
)


@cache
def _subtree(on_postgres: bool) -> Select[Any]:
    top = select(*_for_snapshot(tasks)).where(tasks.c.id == bindparam("id")).cte("subtree", recursive=True)
    child = tasks.alias("child")
    below = select(*_for_snapshot(child)).where(child.c.parent_id == top.c.id)
    return select(descending(top, below, on_postgres))


@cache
def _ancestry() -> Select[Any]:
    columns = [tasks.c[name] for name in ("id", "parent_id", "state", "spent", "lineage", "created_at")]
    found = select(tasks.c.id.label("of_id"), *columns).where(among(tasks.c.id)).cte("ancestry", recursive=True)
    return select(found.union_all(select(found.c.of_id, *columns).where(tasks.c.id == found.c.parent_id)))


def ancestry(database: Database, ids: Collection[str]) -> list[Found]:
    """Each of these tasks and its ancestors, with that task's id as `of_id`."""
    return database.all(_ancestry(), ids=ids)


def with_ancestors(database: Database, ids: Collection[str]) -> dict[str, Found]:
    """The `_IN_A_LINE` columns of these tasks and of their ancestors, by id. It takes a statement for each level."""
    found: dict[str, Found] = {}
    while ids:
        level = {row.id: row for row in database.all(_IN_A_LINE, ids=ids)}
        found |= level
        ids = {row.parent_id for row in level.values() if row.parent_id is not None and row.parent_id not in found}
    return found


def tasks_by_id(database: Database, ids: Collection[str]) -> list[Found]:
    return database.all(_BY_ID, ids=ids)


def task(database: Database, task_id: str) -> Found | None:
    """As `tasks_by_id`, which PostgreSQL plans anew at each call."""
    return next(iter(database.all(_ONE, id=task_id)), None)


def for_report(database: Database, ids: Collection[str]) -> list[Found]:
    return database.all(_FOR_REPORT, ids=ids)


def standing(database: Database, task_id: str) -> Standing | None:
    """Waits poll this, and going round SQLAlchemy halves its cost."""
    if database.is_postgres:
        found = templates.run(database, _STANDING_ON_POSTGRES, {"id": task_id})
    else:
        found = database.all(_STANDING, id=task_id)
    return Standing._make(found[0]) if found else None


def arguments(database: Database, ids: Collection[str], most_bytes: int) -> list[Found]:
    """The rows that have their arguments. If their `size` is more than `most_bytes`, those are left unread."""
    task = tasks.c
    size = func.length(task.payload) + func.coalesce(func.length(task.input), 0)
    small = (case((size <= most_bytes, task[name])).label(name) for name in ("payload", "input"))
    found = select(task.id, task.options, size.label("size"), *small).where(among(task.id), task.payload.is_not(None))
    return database.all(found, ids=ids)


def holds_key(database: Database, task_id: str) -> bool:
    return bool(database.all(_HOLDS_KEY, id=task_id))


def states(database: Database, task_id: str) -> bytes | None:
    """The task's latest custom states and retries, as stored."""
    return next((found.states for found in database.all(_STATES, id=task_id)), None)


def stripes(database: Database, ids: Collection[str]) -> list[Found]:
    return database.all(_STRIPES, ids=ids)


def subtree(database: Database, task_id: str) -> list[Found]:
    """The task and all below it, in the order started."""
    return sorted(database.by_index(_subtree(database.is_postgres), id=task_id), key=lambda found: found.seq)


def history(database: Database, task_id: str, after: int = 0) -> list[Found]:
    """The task's events. They are written under its row's or its tree's lock, so they commit in order."""
    return database.all(_HISTORY, id=task_id, after=after)


def ids_with_prefix(database: Database, prefix: str, most: int) -> list[str]:
    return [found.id for found in database.all(_WITH_PREFIX, prefix=prefix, beyond=prefix + "\U0010ffff", most=most)]


def newest_seq(database: Database) -> int:
    return int(database.all(select(func.max(tasks.c.seq)))[0][0] or 0)


def waiting_in(database: Database, queue: str, after: int, until: int) -> list[Found]:
    """A batch of the queue's tasks that have not begun to run, with `seq` above `after` and up to `until`."""
    return database.all(_WAITING_IN, queue=queue, after=after, until=until)
