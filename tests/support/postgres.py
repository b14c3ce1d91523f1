"""What the tests of PostgreSQL's set-ups share."""

from contextlib import closing, contextmanager

import psycopg
import pytest
from sqlalchemy import make_url

from tests.conftest import require
from tests.support import PATIENCE, until, vega
from tests.support.faults import WIDE
from tests.support.pgbouncer import PgBouncer
from tests.support.servers import Databases
from tests.support.stock import add, echo

on_postgres = pytest.mark.parametrize("bare", ["postgres"], indirect=True)


def changed(url, **parts):
    return make_url(url).set(**parts).render_as_string(hide_password=False)


def set_default(url, setting):
    Databases(url).execute(f"ALTER DATABASE {make_url(url).database} SET {setting}")


@contextmanager
def through(way, site):
    """The site's URL, "direct" or through "pgbouncer"."""
    direct = site.url
    if way == "direct":
        yield direct
        return
    require("pgbouncer")
    with closing(PgBouncer(direct, size=10)) as pooler:
        try:
            yield pooler.start().url
        finally:
            site.configure(vega_database_url=direct)


@contextmanager
def holding(url, statement):
    with psycopg.connect(url) as other:
        other.execute(statement)
        yield


def someone_waits(url, seconds=0.0):
    """Until one statement has waited that long for a lock."""
    waiting = (
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' "
        "AND clock_timestamp() - query_start > %s * interval '1s'"
    )
    return until(lambda: Databases(url).execute(waiting, seconds), "a statement that waits for a lock")


def does_all_kinds_of_work():
    singles = [echo.delay(number) for number in range(5)]
    keyed = [echo.apply_async([number], key="锁", task_id=f"订单{number}") for number in range(5)]
    small = vega.wait_all({"左": add.s(1, 2), "右": add.s(3, 4)})
    narrow, wide = vega.map(echo, range(WIDE - 1)), vega.map(echo, range(WIDE))
    assert [handle.get(PATIENCE) for handle in singles + keyed] == [*range(5), *range(5)]
    assert small.get(PATIENCE) == {"左": 3, "右": 7}
    assert (narrow.get(PATIENCE), wide.get(PATIENCE)) == (list(range(WIDE - 1)), list(range(WIDE)))
    assert vega.handle("订单0").snapshot().key == "锁"
