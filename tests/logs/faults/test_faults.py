"""Logs on other pools, and when a process ends or the database is slow."""

import os
import signal
import threading
import time
from functools import partial

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from tests.logs.bodies import assert_apart, counts, ended, has_logged, log, messages, says
from tests.support import PATIENCE, any_pool, by_hand, probe, task, until, vega
from tests.support.faults import WIDE
from vega_celery import current_context
from vega_celery.lifecycle.logs import Line
from vega_celery.store import logs
from vega_celery.worker.logs import writer

CONF = {"vega_log_level": "INFO"}
MODULES = ["tests.logs.bodies"]

on_postgres = pytest.mark.parametrize("bare", ["postgres"], indirect=True)
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"


@task
def is_killed():
    log.info("attempt %d", current_context().attempt)
    if current_context().attempt == 1:
        probe.hold("kill")
        os.kill(os.getpid(), signal.SIGKILL)


@task
def reports_progress():
    log.info("begun")
    current_context().progress(1, 2)
    probe.hold("progress")


@task(soft_time_limit=0.2)
def logs_for_ever():
    class Slow:
        def __str__(self):
            while True:
                time.sleep(0.01)

    log.debug(Slow())


def write_only_at_exit():
    writer._PERIOD, writer._OUTCOME_PATIENCE, writer._EXIT_PATIENCE = 3600, 0, PATIENCE
    writer.Writer.catch_up = lambda *_: None


def hold_little():
    writer._BACKLOG_BYTES, writer._OUTCOME_PATIENCE = 20_000, 0.1


def fail_to_write_poison():
    append = logs.append

    def refusing(database, parts):
        if any(b"poison" in line.record for part in parts for line in part.lines):
            raise ValueError("refused")
        append(database, parts)

    logs.append = refusing


def count_writes():
    append = logs.append
    logs.append = lambda database, parts: (probe.note("writes", len(parts)), append(database, parts))


@on_postgres
@pytest.mark.parametrize("pool", ["threads", "gevent", "solo"])
def test_every_pool_keeps_bodies_apart(bare, pool):
    any_pool.start(bare, pool, by_command=pool == "solo")
    assert_apart(1 if pool == "solo" else 3)


def test_lines_survive_a_kill(bare):
    bare.start_worker(concurrency=1)
    handle = is_killed.delay()
    has_logged(handle, "attempt 1")
    probe.release("kill")
    has_logged(handle, "attempt 2")
    assert [(line.attempt, line.message) for line in handle.logs()] == [(1, "attempt 1"), (2, "attempt 2")]


def test_a_process_that_is_recycled_writes_its_last_lines(bare):
    bare.start_worker("--max-tasks-per-child", "1", concurrency=1, prelude=write_only_at_exit)
    has_logged(says.delay("last"), "last")


@pytest.mark.parametrize(("bare", "pool"), [("sqlite", "threads"), ("postgres", "prefork")], indirect=["bare"])
def test_a_worker_that_is_stopped_writes_its_last_lines(bare, pool):
    worker = bare.start_worker(concurrency=1, pool=pool, prelude=write_only_at_exit)
    handle = ended(says.delay("last"))
    assert handle.logs() == []
    worker.stop()
    assert messages(handle) == ["last"]


@on_postgres
def test_a_stuck_write_holds_up_no_task_and_its_backlog_is_bounded(bare):
    worker = bare.start_worker(concurrency=1, prelude=hold_little)
    ended(says.delay())
    engine = bare.engine()
    with engine.begin() as connection:
        connection.exec_driver_sql("LOCK TABLE vega_logs IN EXCLUSIVE MODE")
        first = ended(says.delay("first"))
        until(lambda: bare.sql(WAITING)[0][0])
        second = reports_progress.delay()
        until(lambda: second.snapshot().progress)
        probe.release("progress")
        large = ended(counts.delay(100, width=1000))
        assert [it.snapshot().state for it in (first, second, large)] == ["success"] * 3
        worker.logged("the log lines of attempts that end now are dropped")
    engine.dispose()
    has_logged(first, "first")
    has_logged(second, "begun")
    has_logged(says.delay("healed"), "healed")
    assert large.logs() == []


@pytest.mark.parametrize("bare", ["sqlite"], indirect=True)
def test_lines_that_cannot_be_stored_fail_no_task_and_are_counted(bare):
    worker = bare.start_worker(concurrency=1, prelude=fail_to_write_poison)
    handle = says.delay("poison", gate="after")
    worker.logged("Log lines cannot be stored")
    probe.release("after")
    handle.get(PATIENCE)
    has_logged(handle, "after")
    assert [line.left_out for line in handle.logs()] == [1]


@pytest.mark.parametrize("bare", ["sqlite"], indirect=True)
def test_a_soft_time_limit_that_strikes_in_a_log_call_reaches_the_body(bare):
    bare.start_worker(concurrency=1, vega_log_level="DEBUG")
    with pytest.raises(SoftTimeLimitExceeded):
        logs_for_ever.delay().get(PATIENCE)


@on_postgres
def test_branches_are_written_together_and_silent_ones_not_at_all(bare):
    bare.start_worker(concurrency=1, prelude=count_writes)
    ended(vega.wait_all([says.s() for _ in range(WIDE)]))
    assert probe.notes("writes") == []
    ended(vega.map(says, range(8 * WIDE)))
    until(lambda: sum(probe.notes("writes")) == 8 * WIDE)
    assert len(probe.notes("writes")) < 2 * WIDE


@on_postgres
@pytest.mark.parametrize("erase", [lambda handle: vega.prune(0), lambda handle: handle.forget()])
def test_a_delete_waits_for_a_write_that_has_seen_the_task(bare, monkeypatch, erase):
    handle = says.delay()
    claim = by_hand.claim(handle)
    by_hand.succeed(claim)
    erasing = threading.Thread(target=partial(erase, handle))
    upsert_many = logs.upsert_many

    def once_the_delete_has_begun(*arguments):
        erasing.start()
        until(lambda: bare.sql(WAITING)[0][0] or not erasing.is_alive())
        upsert_many(*arguments)

    monkeypatch.setattr(logs, "upsert_many", once_the_delete_has_begun)
    logs.append(vega.runtime.database, [logs.Part(claim, 1, [Line.of(0, "INFO", "shop", "late")], False)])
    erasing.join()
    assert bare.sql("SELECT * FROM vega_logs") == []
