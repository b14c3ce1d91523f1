"""One very wide join skews PostgreSQL's statistics, and must not make a step read all of it."""

import pytest
from sqlalchemy import text

from tests.support import vega
from tests.support.stock import echo
from vega_celery.store import tree

READ = text("SELECT pg_stat_get_xact_tuples_returned('vega_tasks_children'::regclass)")


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_page_of_a_wide_join_reads_no_other_page(bare):
    join = vega.map(echo, range(60 * tree.PAGE))
    bare.sql("ANALYZE vega_tasks")

    def read_a_page(work):
        connection = work.transaction.connection
        before = connection.scalar(READ)
        page = tree._read(work, [tree.Span(join.id, 0)], tree._undoomed)
        return len(page), connection.scalar(READ) - before

    found, read = vega.runtime.apply(read_a_page)
    assert found == tree.PAGE
    assert read < 2 * tree.PAGE
