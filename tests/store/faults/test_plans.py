"""One very wide join skews PostgreSQL's statistics, and must not make a walk read it again and again."""

from functools import partial

import pytest
from sqlalchemy import text

from tests.support import vega
from tests.support.stock import echo
from vega_celery.store import tree
from vega_celery.store.reads import causes, overview, task_reads

WIDTH, NESTED = 60 * tree.PAGE, 20
READ = text(
    "SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_index WHERE indrelid = 'vega_tasks'::regclass"
)


def with_rows_read(read):
    """Gives what `read(work)` returns, and the index entries that it went through."""

    def counted(work):
        connection = work.transaction.connection
        connection.execute(text("SET LOCAL statement_timeout = '20s'"))
        before = connection.scalar(READ)
        return read(work), connection.scalar(READ) - before

    return vega.runtime.apply(counted)


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_cancel_of_many_wide_joins_goes_through_each_branch_about_once(bare, monkeypatch):
    joins, width = 60, tree.PAGE // 3
    with vega.scope() as scope:
        for _ in range(joins):
            vega.map(echo, range(width))
    unreached, entries = tree.unreached, []

    def counted(step, *rest):
        before = step.transaction.connection.scalar(READ)
        found = unreached(step, *rest)
        entries.append(step.transaction.connection.scalar(READ) - before)
        return found

    monkeypatch.setattr(tree, "unreached", counted)
    scope.cancel()
    assert vega.find(state="queued") == []
    assert joins * width <= sum(entries) <= 4 * joins * width


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_walk_reads_only_what_it_finds(bare, monkeypatch):
    wide = vega.map(echo, range(WIDTH))
    bare.sql("ALTER TABLE vega_tasks SET (autovacuum_enabled = off)")
    bare.sql("ANALYZE vega_tasks")
    small = vega.wait_all([vega.wait_all.s([echo.s(number)]) for number in range(NESTED)])
    database = vega.runtime.database

    def as_a_reader(read, work):
        monkeypatch.setattr(database, "by_index", lambda statement, **values: list(work.execute(statement, **values)))
        return read(database)

    page, read = with_rows_read(lambda work: tree._read(work, [tree.Span(wide.id, 0)], tree._not_yet_cancelled))
    assert (len(page), read < 2 * tree.PAGE) == (tree.PAGE, True)

    small.cancel()
    readers = {
        "subtree": (lambda it: len(task_reads.subtree(it, small.id)), 2 * NESTED + 1),
        "outlines": (lambda it: len(overview.outlines_below(it, [small.id], 50, 1000)), 2 * NESTED),
        "unfinished": (lambda it: overview.has_unfinished_below(it, small.id), False),
        "tally": (lambda it: sum(causes.subtree_tally(it, small.id).values()), 2 * NESTED + 1),
    }
    results = {name: with_rows_read(partial(as_a_reader, read)) for name, (read, _) in readers.items()}
    assert {name: found for name, (found, _) in results.items()} == {name: it for name, (_, it) in readers.items()}
    assert {name: read for name, (_, read) in results.items() if read > tree.PAGE} == {}
