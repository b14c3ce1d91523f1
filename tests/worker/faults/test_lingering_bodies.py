"""A body that its worker has told to stop may run on. Until it has stopped, nothing that it excludes begins."""

import os
import signal

import pytest
from celery import signals
from celery.exceptions import TimeLimitExceeded

from tests.support import PATIENCE, any_pool, faults, probe, reaches, task, until, vega
from tests.support.current import workflow
from tests.support.stock import record
from tests.worker.faults.test_deploys import on_postgres, paid, reasons, restoring_nothing
from vega_celery import current_context

CONF = {"vega_lease_seconds": 2}


@task(acks_late=True)
def cleaning_up():
    probe.note("begun", current_context().attempt)
    try:
        probe.hold("end", heed=False)
    finally:
        probe.note("cleaning")
        probe.hold("clean", heed=False)


@task
def deaf_to_signals():
    signal.signal(signal.SIGTERM, lambda *_: probe.note("signalled"))
    probe.note("begun")
    probe.hold("end")


def with_a_slow_hook():
    """At a hard time limit, Celery sends this signal before it kills the process."""

    @signals.task_failure.connect(weak=False)
    def hook(**_):
        probe.note("hook")
        probe.hold("hook", heed=False)


@task(time_limit=0.3)
def overrunning():
    probe.hold("never", heed=False)


def with_a_follower(lingering):
    """Starts the task under a key, and then another that waits for that key."""
    first = lingering.apply_async(key="account")
    reaches(first, "running")
    return first, record.apply_async(key="account")


def states_a_while_later(site, *handles):
    faults.leases_pass(site, 0.5)
    return [handle.snapshot().state for handle in handles]


def test_a_cold_shutdown_queues_a_task_again_once_its_clean_up_is_over(bare):
    worker = bare.start_worker(concurrency=1)
    first, second = with_a_follower(cleaning_up)
    probe.noted("begun")
    bare.start_worker(concurrency=1)
    os.kill(worker.pid, signal.SIGQUIT)
    probe.noted("cleaning")
    assert states_a_while_later(bare, first, second) == ["running", "parked:coordinator"]
    assert probe.notes("begun") == [1]
    probe.release("end", "clean")
    reaches(second, "success")
    assert (probe.notes("begun"), reasons(first), paid(bare, first)) == ([1, 2], ["interrupted"], 0)


@on_postgres
@pytest.mark.parametrize("has_row", [True, False], ids=["with a row", "with no row"])
def test_a_body_that_outlasts_a_cold_shutdowns_signal_and_finishes_runs_once(bare, has_row):
    worker = bare.start_worker(concurrency=1)
    sent = deaf_to_signals.delay() if has_row else bare.app.send_task(deaf_to_signals.name)
    probe.noted("begun")
    handle = bare.vega.handle(sent.id)
    os.kill(worker.pid, signal.SIGQUIT)
    probe.noted("signalled")
    assert states_a_while_later(bare, handle) == ["running"]
    probe.release("end")
    worker.wait_for_exit()
    assert (handle.snapshot().state, handle.snapshot().attempt) == ("success", 1)


def test_the_branches_of_a_parcel_are_queued_again_once_its_process_has_stopped(bare):
    worker = bare.start_worker(concurrency=1)
    join = bare.vega.wait_all(cleaning_up.s() for _ in range(64))
    probe.noted("begun")
    os.kill(worker.pid, signal.SIGQUIT)
    probe.noted("cleaning")
    faults.leases_pass(bare, 0.5)
    assert bare.sql("SELECT 1 FROM vega_tasks WHERE state = 'running'")
    probe.release("end", "clean")
    bare.start_worker(concurrency=1)
    reaches(join, "success")
    assert not bare.sql("SELECT 1 FROM vega_tasks WHERE recoveries > 0")


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_task_that_is_cancelled_for_a_lost_broker_is_queued_again_once_its_clean_up_is_over(own_servers, pool):
    site = own_servers
    site.configure(worker_cancel_long_running_tasks_on_connection_loss=True)
    if pool == "prefork":
        site.start_worker(concurrency=1, prelude=restoring_nothing)
    else:
        any_pool.start(site, pool)
    handle = cleaning_up.delay()
    probe.noted("begun")
    site.redis.stop()
    probe.noted("cleaning")
    assert states_a_while_later(site, handle) == ["running"]
    probe.release("clean")
    until(lambda: reasons(handle))
    assert (reasons(handle), paid(site, handle)) == (["interrupted"], 0)


@on_postgres
@pytest.mark.parametrize(("pool", "by"), [("prefork", "id"), ("prefork", "stamp"), ("gevent", "id")])
def test_a_terminated_task_keeps_its_key_until_its_clean_up_is_over(bare, pool, by):
    any_pool.start(bare, pool, concurrency=2)
    stamped = cleaning_up.s()
    stamped.stamp(batch="7")
    first, second = with_a_follower(stamped)
    probe.noted("begun")
    if by == "id":
        first.revoke(terminate=True)
    else:
        bare.app.control.revoke_by_stamped_headers({"batch": "7"}, terminate=True)
    probe.noted("cleaning")
    assert states_a_while_later(bare, first, second) == ["cancelling", "parked:coordinator"]
    probe.release("clean")
    reaches(second, "success")
    assert (first.snapshot().state, first.snapshot().reason) == ("cancelled", "abort")


@on_postgres
def test_a_terminated_task_that_keeps_its_key_can_be_killed(bare):
    bare.start_worker(concurrency=2)
    first, second = with_a_follower(cleaning_up)
    probe.noted("begun")
    first.revoke(terminate=True)
    probe.noted("cleaning")
    first.revoke(terminate=True, signal="SIGKILL")
    reaches(second, "success")
    assert first.snapshot().state == "cancelled"


@on_postgres
def test_a_terminated_task_with_no_key_ends_at_once(bare):
    bare.start_worker(concurrency=1)
    handle = cleaning_up.delay()
    probe.noted("begun")
    handle.revoke(terminate=True)
    probe.noted("cleaning")
    assert reaches(handle, "cancelled").reason == "abort"


@on_postgres
def test_a_body_that_outlasts_the_signal_still_hears_of_a_cancel(bare):
    worker = bare.start_worker(concurrency=1)
    handle = deaf_to_signals.delay()
    probe.noted("begun")
    os.kill(worker.pid, signal.SIGQUIT)
    probe.noted("signalled")
    assert handle.cancel() == "requested"
    reaches(handle, "cancelled")
    worker.wait_for_exit()
    assert "kills its processes" not in worker.logs()


def test_a_task_that_is_out_of_time_keeps_its_key_until_its_process_is_dead(bare):
    bare.start_worker(concurrency=2, prelude=with_a_slow_hook)
    first, second = with_a_follower(overrunning)
    probe.noted("hook")
    assert states_a_while_later(bare, first, second) == ["running", "parked:coordinator"]
    probe.release("hook")
    reaches(second, "success")
    with pytest.raises(TimeLimitExceeded):
        first.get(PATIENCE)


def fail_to_roll_back():
    """As a driver does whose query the signal has interrupted."""
    try:
        probe.note("begun")
        probe.hold("end", heed=False)
    except BaseException:
        raise OSError("another command is already in progress") from None
    return "done"


@task(acks_late=True)
def masking():
    return fail_to_roll_back()


@workflow(acks_late=True)
def masking_in_a_step():
    return current_context().step(fail_to_roll_back)


@task(acks_late=True)
def masking_in_a_block():
    with vega.open_join() as join:
        join.add(record.s("done"))
        fail_to_roll_back()
    return join


@on_postgres
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_an_error_in_the_clean_up_after_a_shutdowns_signal_fails_no_task(bare, pool):
    worker = any_pool.start(bare, pool)
    handles = [masking.delay(), masking_in_a_step.delay(), masking_in_a_block.delay()]
    probe.noted("begun", 3)
    os.kill(worker.pid, signal.SIGQUIT)
    worker.wait_for_exit()
    probe.release("end")
    bare.start_worker()
    assert [handle.get(PATIENCE) for handle in handles] == ["done", "done", ["done"]]
    assert [paid(bare, handle) for handle in handles] == [0, 0, 0]


@task
def wrapping_its_own_exit():
    try:
        raise SystemExit(2)
    except SystemExit as exited:
        raise ValueError("bad arguments") from exited


@on_postgres
def test_an_error_that_a_body_makes_of_its_own_exit_fails_it(bare):
    bare.start_worker(concurrency=1)
    with pytest.raises(ValueError, match="bad arguments"):
        wrapping_its_own_exit.delay().get(PATIENCE)
