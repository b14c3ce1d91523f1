"""Tells work that is too long for the server's `statement_timeout` from work that had to wait.

The error is the same for both. So the work is run once more, and may then wait only briefly for a lock. It is
at fault if it times out again, and if a small write was quick both before and after.
"""

from sqlalchemy import Connection, exc, insert, update

from vega_celery.lifecycle.drafts import new_id
from vega_celery.lifecycle.states import State
from vega_celery.store.connections import sessions
from vega_celery.store.schema import events, tasks

_TIMEOUT = "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"
_QUICK, _BRIEF = 2, 50  # fractions of the timeout


def brief_wait_if_healthy(connection: Connection) -> str | None:
    """The setting for that second run. None if the store is slow to write, or if there is no timeout."""
    task_id = new_id()
    own = tasks.c.id == task_id
    try:
        [(timeout,)] = sessions.begin(connection, _TIMEOUT)
        if not timeout:
            return None
        connection.exec_driver_sql(f"SET LOCAL statement_timeout = {max(timeout // _QUICK, 1)}")
        for write in (
            insert(tasks).values(id=task_id, root_id=task_id, name="", state=State.IDLE.value, created_at=0, stripe=0),
            update(tasks).where(own).values(state=State.QUEUED.value),
            insert(events).values(task_id=task_id, what=State.QUEUED.value, attempt=0, at=0),
        ):
            connection.execute(write)
    except exc.DBAPIError:
        return None
    finally:
        sessions.roll_back(connection)
    return f"SET LOCAL lock_timeout = {max(timeout // _BRIEF, 1)}"
