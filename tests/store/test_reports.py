"""Marking reports as made."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import NullPool

from tests.support import until, vega
from tests.support.stock import echo
from vega_celery.store import reports


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_row_that_is_locked_while_a_batch_is_marked_is_not_left_to_be_reported_again(bare):
    ids = [echo.delay().id for _ in range(3)]
    for task_id in ids:
        vega.handle(task_id).cancel()
    bare.sql("UPDATE vega_tasks SET reports = true, report_at = finished_at + 3600")
    owed = "SELECT id FROM vega_tasks WHERE report_at IS NOT NULL"
    with ThreadPoolExecutor() as threads, bare.engine(poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("SELECT FROM vega_tasks WHERE id = %s FOR UPDATE", (ids[0],))
        marked = threads.submit(reports.mark_made, vega.runtime.database, ids)
        until(lambda: bare.sql(owed) == [(ids[0],)])
    assert (marked.result(), bare.sql(owed)) == (3, [])
