"""Who holds a key and who waits for it. These columns change only under the key's own stripe."""

from sqlalchemy import bindparam, select

from vega_celery.lifecycle.states import State
from vega_celery.store.database import stripe_of
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks
from vega_celery.store.step import Step

_contends = (tasks.c.key == bindparam("key")) & tasks.c.key_turn.is_not(None)
_in_line = select(tasks.c.id, tasks.c.key_turn, tasks.c.key_limit).where(
    _contends, tasks.c.state == State.PARKED_COORDINATOR.value
)
_FIRST = _in_line.order_by(tasks.c.key_turn).limit(1)
_LAST = _in_line.order_by(tasks.c.key_turn.desc()).limit(1)
_HOLDERS = select(tasks.c.key_slot, tasks.c.id).where(tasks.c.key == bindparam("key"), tasks.c.key_slot.is_not(None))
_OTHERS = select(tasks.c.id).where(_contends, tasks.c.key_slot.is_(None), tasks.c.id != bindparam("me"))
_NAMESAKES = _OTHERS.where(tasks.c.name == bindparam("name"))


def lock(step: Step, key: str) -> None:
    step.transaction.lock([stripe_of(key)])


def holders(step: Step, key: str) -> dict[int, str]:
    """Task ids by slot. A unique index on (key, slot) makes the database itself refuse a second holder."""
    lock(step, key)
    return {found.key_slot: found.id for found in step.execute(_HOLDERS, key=key)}


def first_in_line(step: Step, key: str) -> tuple[str, int] | None:
    """The next waiter's id and its limit."""
    found = step.execute(_FIRST, key=key).first()
    return None if found is None else (found.id, found.key_limit or 1)


def last_turn(step: Step, key: str) -> int:
    """0 if nobody waits."""
    found = step.execute(_LAST, key=key).first()
    return 0 if found is None else int(found.key_turn)


def waiters(step: Step, key: str, but: str, name: str | None = None, limit: int | None = None) -> list[Row]:
    """Contenders that do not hold the key: those in line, and those not yet due."""
    statement = (_OTHERS if name is None else _NAMESAKES).limit(limit)
    return list(step.rows(step.execute(statement, key=key, me=but, name=name).scalars()).values())
