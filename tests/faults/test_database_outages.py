"""The database is down, restarted or locked, closes idle connections, or sits behind PgBouncer."""

import os
import signal
import time
from contextlib import closing

import pytest
from sqlalchemy.exc import OperationalError

from tests.conftest import require
from tests.support import PATIENCE, faults, path, probe, reaches, task, until, vega
from tests.support.faults import WIDE
from tests.support.pgbouncer import PgBouncer
from tests.support.stock import add, die, echo, gated, record
from vega_celery import current_context

LEASE = 2
CONF = {"vega_lease_seconds": LEASE}
ONE_RUN = ["idle", "queued", "running", "success"]
on_postgres = pytest.mark.parametrize("bare", ["postgres"], indirect=True)


@task
def finishes_when_told():
    probe.note("began", os.getpid())
    probe.hold("finish")
    current_context().progress(1, 1)
    probe.note("finished")
    return "done"


@task
def fans_out(number):
    current_context().progress(number)
    return vega.wait_all([add.s(number, 1), add.s(number, 2)], then=echo.s())


@task
def starts_when_told():
    probe.note("began")
    probe.hold("start")
    return record.delay("child")


def outlast_the_lease():
    """The outage itself: while it lasts there is no database to ask the time of."""
    over = time.monotonic() + 1.2 * LEASE
    until(lambda: time.monotonic() > over)


def test_workers_keep_what_they_have_received_or_finished_until_the_database_is_back(own_servers):
    site = own_servers
    worker = site.start_worker(concurrency=4)
    finishing, running = finishes_when_told.delay(), gated.delay("running")
    follower = record.apply_async(["follower"], after=finishing)
    killed = gated.delay("killed")
    received, unreadable = (record.apply_async([name], queue="held") for name in ("received", "unreadable"))
    messages = site.take_messages("held")
    for name in ("began", "running", "killed"):
        probe.noted(name)
    site.postgres.stop()

    with pytest.raises(OperationalError):
        record.delay("refused")
    site.deliver(messages[0])
    site.deliver(messages[1], body=b"{not json")
    probe.release("finish")
    probe.noted("finished")
    worker.logged(f"[{received.id}] received")
    outlast_the_lease()
    assert probe.notes("record") == []

    site.postgres.start()
    assert [handle.get(PATIENCE) for handle in (finishing, received, follower)] == ["done", "received", "follower"]
    reaches(unreadable, "error")
    assert killed.cancel() == "requested"
    assert killed.when_cancelled(PATIENCE) == "abort"
    probe.release("running")
    running.get(PATIENCE)
    assert [path(handle) for handle in (finishing, received, running)] == [ONE_RUN] * 3
    assert sorted(probe.notes("record")) == ["follower", "received"]


def test_a_body_that_starts_a_task_waits_for_the_database(own_servers):
    worker = own_servers.start_worker(concurrency=1)
    handle = starts_when_told.delay()
    probe.noted("began")
    own_servers.postgres.stop()
    probe.release("start")
    worker.logged("The database cannot be reached; waiting for it")
    own_servers.postgres.start()
    assert (handle.get(PATIENCE), handle.snapshot().attempt, probe.notes("record")) == ("child", 1, ["child"])


def test_a_process_that_dies_during_an_outage_is_recovered_after_it(own_servers):
    site = own_servers
    worker = site.start_worker(concurrency=1, vega_lease_seconds=3600)
    handle = finishes_when_told.delay()
    [pid] = probe.noted("began")
    site.postgres.stop()
    os.kill(pid, signal.SIGKILL)
    worker.logged("lost its process")
    probe.release("finish")
    site.postgres.start()
    assert reaches(handle, "success").attempt == 2


def test_after_a_restart_every_worker_gets_a_full_lease_to_report(own_servers):
    site = own_servers
    silent = site.start_worker("--queues", "slow", concurrency=1)
    site.start_worker(concurrency=1)
    handle = gated.apply_async(["a"], queue="slow")
    probe.noted("a")
    site.postgres.stop()
    silent.freeze()
    outlast_the_lease()
    site.start_worker(concurrency=1)  # it has never seen the database
    site.postgres.start()
    [(back_at,)] = site.postgres.execute("SELECT pg_postmaster_start_time()")
    [recovery] = until(lambda: faults.recoveries(handle))
    assert (recovery.at - back_at).total_seconds() >= LEASE


@pytest.mark.parametrize("bare", ["sqlite"], indirect=True)
def test_after_a_long_lock_on_sqlite_every_worker_gets_a_full_lease_to_report(bare):
    silent = bare.start_worker("--queues", "slow", concurrency=1)
    bare.start_worker(concurrency=1)
    lost, finishing = gated.apply_async(["a"], queue="slow"), finishes_when_told.delay()
    probe.noted("a")
    probe.noted("began")
    with faults.sqlite_locked(bare.url):
        silent.kill()
        probe.release("finish")
        outlast_the_lease()
        back_at = faults.clock(bare)
    assert reaches(finishing, "success").attempt == 1
    [recovery] = until(lambda: faults.recoveries(lost))
    assert recovery.at.timestamp() - back_at >= LEASE


@on_postgres
def test_idle_connections_that_the_server_closed_are_replaced(bare, databases):
    bare.start_worker(concurrency=2)
    finishing, cancelled = gated.delay("finishing"), gated.delay("cancelled")
    probe.noted("finishing")
    probe.noted("cancelled")

    def close_them_all():
        closing_all = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
        assert databases.execute(closing_all, bare.vega.runtime.database.url.database)

    close_them_all()
    assert cancelled.cancel() == "requested"
    probe.release("finishing")
    assert (finishing.get(PATIENCE), cancelled.when_cancelled(PATIENCE)) == ("finishing", "abort")
    assert (path(finishing), path(cancelled)) == (ONE_RUN, [*ONE_RUN[:3], "cancelling", "cancelled"])
    close_them_all()
    assert fans_out.delay(0).get(PATIENCE) == [1, 2]


@on_postgres
def test_everything_works_through_pgbouncer_with_one_server_connection(bare):
    require("pgbouncer")
    direct = bare.url
    with closing(PgBouncer(direct)) as pooler:
        bare.configure(vega_database_url=pooler.start().url, vega_lease_seconds=None)
        workers = [bare.start_worker(concurrency=2) for _ in range(2)]
        fans = [fans_out.apply_async([number], key="k") for number in range(10)]
        assert [handle.get(PATIENCE) for handle in fans] == [[number + 1, number + 2] for number in range(10)]
        assert [echo.delay(number).get(PATIENCE) for number in range(10)] == list(range(10))
        assert vega.map(echo, range(WIDE), countdown=0.01).get(PATIENCE) == list(range(WIDE))
        assert die.delay("a").get(PATIENCE) == "a"
        cancelled = gated.delay("cancelled")
        probe.noted("cancelled")
        cancelled.cancel()
        assert cancelled.when_cancelled(PATIENCE) == "abort"
        assert cancelled.id in {event.task_id for event in vega.subscribe(follow=False)}

        assert bare.sql("SELECT name FROM pg_prepared_statements") == []
        assert bare.sql("SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'") == []
        for worker in workers:
            worker.kill()
            assert "psycopg" not in worker.logs()
            assert "cannot reach" not in worker.logs()
        bare.configure(vega_database_url=direct)
