"""A heartbeat waits for nothing, and a worker that cannot use its database stops."""

import threading
from contextlib import ExitStack
from unittest import mock

import pytest
from sqlalchemy import make_url

from tests.support import PATIENCE, any_pool, current, faults, probe, reaches, until, vega
from tests.support.stock import echo, gated
from vega_celery.worker import report_marks
from vega_celery.worker.upkeep import cancels

CONF = {"vega_lease_seconds": 1}


def take_every_connection(stack):
    connections = current.site.vega.runtime.database._connections
    pool = connections.engine.pool
    while pool.checkedout() < pool.size() + pool._max_overflow or connections._spare:
        stack.enter_context(connections._take_spare() or connections.engine.connect())


def hold_up_all_else():
    def job(node):
        # Not before the pool has started: a fork waits until SQLite is at rest, which it then never would be.
        if node.consumer is None:
            return
        with ExitStack() as stack:
            take_every_connection(stack)
            probe.note("held")
            threading.Event().wait()

    cancels.wake_stopped = job


def test_a_worker_reports_while_its_other_jobs_hang_with_every_connection(bare):
    bare.start_worker(concurrency=1, prelude=hold_up_all_else)
    probe.noted("held")
    faults.leases_pass(bare, 2)


def test_an_open_scope_reports_while_its_process_uses_every_connection(bare):
    with bare.engine(isolation_level="AUTOCOMMIT").connect() as other, vega.scope(), ExitStack() as stack:
        take_every_connection(stack)
        beats = set()
        until(lambda: beats.update(other.exec_driver_sql("SELECT seen_at FROM vega_workers")) or len(beats) > 2)


def test_a_worker_logs_that_its_lease_had_run_out(bare):
    worker = bare.start_worker(concurrency=1)
    faults.leases_pass(bare, 0.2)
    faults.freeze(bare, worker.pid)
    then = faults.clock(bare) + 1.5
    until(lambda: faults.clock(bare) > then)
    worker.thaw()
    worker.logged("lease had run out")


def mistyped(site, what):
    if what == "database":
        return make_url(site.url).set(database="mistyped").render_as_string(False), '"mistyped" does not exist'
    site.sql("CREATE ROLE shop LOGIN PASSWORD 'right'")
    [(rules,)] = site.sql("SHOW hba_file")
    with open(rules, "r+") as file:
        trusted = file.read()
        file.seek(0)
        file.write(f"host all shop 127.0.0.1/32 scram-sha-256\n{trusted}")
    site.sql("SELECT pg_reload_conf()")
    return make_url(site.url).set(username="shop", password="wr0ng").render_as_string(False), "password authentication"


@pytest.mark.parametrize("what", ["database", "password"])
def test_a_worker_with_a_mistyped_address_stops_and_says_why_also_if_the_server_answers_late(own_servers, what):
    url, why = mistyped(own_servers, what)
    at_once = own_servers.start_worker(concurrency=1, wait=False, vega_database_url=url)
    at_once.wait_for_exit()
    own_servers.postgres.stop()
    late = own_servers.start_worker(concurrency=1, vega_database_url=url)
    own_servers.postgres.start()
    late.wait_for_exit()
    for worker in (at_once, late):
        assert worker.container.process.exitcode not in (0, None)
        assert why in worker.logs()
        assert "wr0ng" not in worker.logs()


def test_each_rescue_is_logged(bare):
    victim = bare.start_worker(concurrency=1)
    running = gated.delay("a")
    probe.noted("a")
    victim.kill()
    with faults.losing_messages(bare):
        lost = gated.delay("a")
    probe.release("a")
    bare.start_worker(concurrency=1)
    assert [running.get(PATIENCE), lost.get(PATIENCE)] == ["a", "a"]
    until(lambda: {task_id for task_id, _ in bare.rescues()} == {running.id, lost.id})


def test_a_recycled_process_leaves_no_report_to_be_rescued(bare):
    (bare.folder / "results").mkdir()
    bare.configure(result_backend=f"file://{bare.folder}/results", vega_lease_seconds=3)
    bare.start_worker("--max-tasks-per-child", "1", concurrency=1)
    assert [echo.delay(number).get(PATIENCE) for number in range(3)] == [0, 1, 2]
    until(lambda: not bare.sql("SELECT 1 FROM vega_tasks WHERE report_at IS NOT NULL"))
    assert bare.rescues() == []


def test_a_process_that_exits_waits_for_the_marks_on_their_way(monkeypatch):
    taken, may_end, order = threading.Event(), threading.Event(), []

    def mark_slowly(database, ids):
        taken.set()
        may_end.wait(PATIENCE)
        order.append(ids)

    monkeypatch.setattr(report_marks.reports, "mark_made", mark_slowly)
    report_marks.note("a database", mock.Mock(id="a"), at_once=False)
    assert taken.wait(PATIENCE)
    threading.Timer(0.05, may_end.set).start()
    report_marks._flush()
    assert order == [["a"]]


def test_a_gevent_worker_keeps_its_lease_while_it_waits_to_reconnect_to_its_broker(own_servers):
    site = own_servers
    site.configure(vega_lease_seconds=3)
    worker, handle = any_pool.start(site, "gevent"), gated.delay("a")
    probe.noted("a")
    site.redis.stop()
    until(lambda: "Trying again in 6.00 seconds" in worker.logs(), worker.logs)
    probe.release("a")
    assert reaches(handle, "success").attempt == 1
    assert "lease had run out" not in worker.logs()
