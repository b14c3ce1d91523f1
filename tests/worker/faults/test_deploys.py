"""A task that its worker cuts off on purpose pays no recovery."""

import os
import signal

import pytest
from billiard.pool import Pool
from celery.exceptions import WorkerLostError
from kombu.transport import redis

from tests.support import PATIENCE, any_pool, probe, reaches, task, until
from tests.support.stock import gated
from vega_celery import current_context

CONF = {"vega_lease_seconds": 3600, "vega_max_recoveries": 1}
on_postgres = pytest.mark.parametrize("bare", ["postgres"], indirect=True)


@task(max_recoveries=0)
def charge():
    probe.note("charge")
    probe.hold("charge")


@task(acks_late=True)
def acks_late():
    probe.note("late", current_context().attempt)
    probe.hold("late")


def paid(site, handle):
    return site.sql("SELECT recoveries FROM vega_tasks WHERE id = :id", id=handle.id)[0][0]


def reasons(handle):
    return [event.reason for event in handle.events() if event.state == "queued"][1:]


@pytest.mark.parametrize(
    ("bare", "pool", "how"),
    [
        ("sqlite", "prefork", "cold"),
        ("postgres", "prefork", "cold"),
        ("postgres", "prefork", "soft"),
        ("postgres", "prefork", "remapped"),
        ("sqlite", "gevent", "cold"),
        ("postgres", "gevent", "cold"),
    ],
    indirect=["bare"],
)
def test_a_cold_shutdown_queues_its_tasks_again_at_once_and_for_free(bare, pool, how, monkeypatch):
    if how == "soft":
        bare.configure(worker_soft_shutdown_timeout=0.2)
    if how == "remapped":
        monkeypatch.setenv("REMAP_SIGTERM", "SIGQUIT")
    worker = any_pool.start(bare, pool, by_command=how == "remapped")
    healthy, once = [gated.delay("a"), acks_late.delay()], charge.delay()
    for name in ("a", "late", "charge"):
        probe.noted(name)
    os.kill(worker.pid, signal.SIGTERM if how == "remapped" else signal.SIGQUIT)
    worker.wait_for_exit()
    assert [(it.snapshot().state, reasons(it), paid(bare, it)) for it in healthy] == [
        ("queued", ["interrupted"], 0)
    ] * 2
    with pytest.raises(WorkerLostError):
        once.get(PATIENCE)
    assert len(probe.notes("charge")) == 1


def test_a_task_outlives_more_deploys_than_it_has_recoveries(bare):
    bare.configure(vega_lease_seconds=2)
    handle = gated.delay("a")
    for deploy in range(1, 5):
        worker = bare.start_worker(concurrency=1)
        probe.noted("a", deploy)
        os.kill(worker.pid, signal.SIGQUIT)
        worker.wait_for_exit()
    probe.release("a")
    bare.start_worker(concurrency=1)
    assert reaches(handle, "success").attempt == 5


@pytest.mark.parametrize(
    ("bare", "pool", "first"),
    [
        ("sqlite", "threads", signal.SIGQUIT),
        ("postgres", "threads", signal.SIGQUIT),
        ("postgres", "gevent", signal.SIGQUIT),
        ("postgres", "prefork", signal.SIGTERM),
    ],
    indirect=["bare"],
)
def test_a_worker_that_is_killed_while_it_stops_costs_no_recovery(bare, pool, first):
    """Celery cannot end a thread, and a soft shutdown may outlast the supervisor's patience."""
    bare.configure(vega_lease_seconds=2, worker_soft_shutdown_timeout=3600 * (pool == "gevent"))
    worker, handle = any_pool.start(bare, pool), gated.delay("a")
    probe.noted("a")
    os.kill(worker.pid, first)
    until(lambda: bare.sql("SELECT 1 FROM vega_workers WHERE is_stopping"))
    worker.kill()
    probe.release("a")
    bare.start_worker(concurrency=1)
    reaches(handle, "success")
    assert (reasons(handle), paid(bare, handle)) == (["interrupted"], 0)


def restoring_nothing():
    """kombu 5.7.0 ends the worker when it tries that on a lost connection."""
    redis.QoS.restore_unacked = lambda qos, client=None: None


def test_a_task_that_is_cancelled_for_a_lost_broker_pays_nothing(own_servers):
    site = own_servers
    site.configure(worker_cancel_long_running_tasks_on_connection_loss=True)
    site.start_worker(concurrency=1, prelude=restoring_nothing)
    handle = acks_late.delay()
    probe.noted("late")
    site.redis.stop()
    until(lambda: reasons(handle))
    assert (reasons(handle), paid(site, handle)) == (["interrupted"], 0)


def taking_busy_processes_for_idle():
    """As the pool does until it has read that a process took a task."""
    Pool._worker_active = lambda pool, process: False


@on_postgres
def test_a_task_whose_process_is_ended_to_shrink_the_pool_pays_nothing(bare):
    bare.start_worker(concurrency=2, prelude=taking_busy_processes_for_idle)
    handles = [gated.delay("a"), gated.delay("a")]
    probe.noted("a", 2)
    bare.app.control.pool_shrink(1)
    [handle] = until(lambda: [it for it in handles if reasons(it)])
    assert (reasons(handle), paid(bare, handle)) == (["interrupted"], 0)
