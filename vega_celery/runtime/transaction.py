"""`vega.transaction`: tasks that are written with the application's own data, and run only if it commits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, scoped_session

from vega_celery.lifecycle.drafts import Draft
from vega_celery.runtime import ambient, background, checks
from vega_celery.runtime.core import Runtime
from vega_celery.settle import starting, timers
from vega_celery.settle.starting import Origin
from vega_celery.settle.work import Work
from vega_celery.store import callers, reads

# SQLAlchemy tells of a commit just before it happens. These are the pauses before each look for the rows;
# whatever is missed, a worker's timer finds.
_LOOKS = (0.002, 0.01, 0.05)
_STAGED = "vega_staged"


class CallersWrites:
    def __init__(self, runtime: Runtime, target: Session | Connection) -> None:
        self._runtime, self._target = runtime, target
        callers.require_same_store(runtime.database, self._connection())

    def stage(self, draft: Draft, origin: Origin) -> str:
        connection = self._connection()
        with callers.borrowed(self._runtime.database, connection) as transaction:
            task_id = starting.stage(Work(transaction), draft, origin)
        self._after_commit(connection, task_id)
        return task_id

    def _connection(self) -> Connection:
        # A session may commit inside the block, and go on with another connection.
        return self._target if isinstance(self._target, Connection) else self._target.connection()

    def _after_commit(self, connection: Connection, task_id: str) -> None:
        if not event.contains(connection, "commit", _on_commit):
            event.listen(connection, "commit", _on_commit)
            event.listen(connection, "rollback", _take_staged)
        vars(connection).setdefault(_STAGED, {}).setdefault(self._runtime, []).append(task_id)


def _take_staged(connection: Connection) -> Any:
    return vars(connection).pop(_STAGED, {})


def _on_commit(connection: Connection) -> None:
    for runtime, ids in _take_staged(connection).items():
        background.call_later(_LOOKS[0], partial(_look, runtime, ids, _LOOKS[1:]))


def _look(runtime: Runtime, ids: list[str], pauses: tuple[float, ...]) -> None:
    if not activate(runtime, ids) and pauses:
        background.call_later(pauses[0], partial(_look, runtime, ids, pauses[1:]))


def activate(runtime: Runtime, ids: list[str]) -> bool:
    """Starts those of the tasks that were committed. False if none was."""
    committed = reads.stripes(runtime.database, ids)
    if committed:
        runtime.apply(lambda work: timers.wake(work, ids), [found.stripe for found in committed])
    return bool(committed)


@contextmanager
def transaction(runtime: Runtime, target: Any) -> Iterator[None]:
    target = target() if isinstance(target, scoped_session) else target
    if not isinstance(target, Session | Connection):
        raise TypeError(f"vega.transaction takes a SQLAlchemy session or connection, not {checks.brief(target)}")
    with ambient.within(ambient.current()._replace(transaction=CallersWrites(runtime, target))):
        yield
