"""Tells work that is too long for the server's `statement_timeout` from work that had to wait.

The error is the same for both. So the work is run once more, and may then wait only briefly for a lock. The work is
at fault if it times out again, and if a small test write was quick both before and after.
"""

from sqlalchemy import Connection, exc, insert, update

from vega_celery.lifecycle.drafts import new_id
from vega_celery.lifecycle.states import State
from vega_celery.store.connections import sessions
from vega_celery.store.schema import events, tasks

_TIMEOUT = "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"
# The server's timeout is divided by these.
_TEST_WRITE_DIVISOR = 2  # for the test write
_LOCK_WAIT_DIVISOR = 50  # for a wait for a lock in the second try


def brief_wait_if_healthy(connection: Connection) -> str | None:
    """The SQL that limits the second try's waits. None if a test write is slow, or if the server has no timeout."""
    task_id = new_id()
    is_test_row = tasks.c.id == task_id
    try:
        [(timeout,)] = sessions.begin(connection, _TIMEOUT)
        if not timeout:
            return None
        connection.exec_driver_sql(f"SET LOCAL statement_timeout = {max(timeout // _TEST_WRITE_DIVISOR, 1)}")
        for write in (
            insert(tasks).values(id=task_id, root_id=task_id, name="", state=State.IDLE.value, created_at=0, stripe=0),
            update(tasks).where(is_test_row).values(state=State.QUEUED.value),
            insert(events).values(task_id=task_id, what=State.QUEUED.value, attempt=0, at=0),
        ):
            connection.execute(write)
    except exc.DBAPIError:
        return None
    finally:
        sessions.roll_back(connection)
    return f"SET LOCAL lock_timeout = {max(timeout // _LOCK_WAIT_DIVISOR, 1)}"
