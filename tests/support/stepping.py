"""Ways to see the steps of wide work one by one."""

from contextlib import contextmanager
from unittest import mock

from tests.support import current, vega
from vega_celery.runtime.core import Runtime
from vega_celery.store.database import Database


@contextmanager
def caller_dies():
    """The block's calls commit their first step, and leave their jobs undone."""
    with mock.patch.object(Runtime, "go_on", return_value={}):
        yield


def jobs():
    return current.site.sql("SELECT root_id, stripe FROM vega_deferred ORDER BY seq")


def one_step():
    vega.runtime.go_on(*jobs()[0])


def finish():
    """The store must be whole between any two steps."""
    while jobs():
        assert vega.check() == []
        one_step()


@contextmanager
def largest_step():
    """Gives a dict that ends up with the most `events` that one step wrote, and the most `stripes` that one held."""
    most, begin, held = {}, Database._begin, []
    first = current.site.sql("SELECT coalesce(max(seq), 0) FROM vega_events")[0][0]

    def noting(database, connection, stripes, shared):
        held.append(stripes)  # the step adds to this very set
        return begin(database, connection, stripes, shared)

    with mock.patch.object(Database, "_begin", noting):
        yield most
    most["stripes"] = max(map(len, held), default=0)
    steps = current.site.sql("SELECT count(*) FROM vega_events WHERE seq > :first GROUP BY at", first=first)
    most["events"] = max(count for (count,) in steps)


def tally(handle):
    """How many of its children are in each state."""
    found = current.site.sql("SELECT state, count(*) FROM vega_tasks WHERE parent_id = :id GROUP BY 1", id=handle.id)
    return dict(map(tuple, found))
