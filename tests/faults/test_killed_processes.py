"""A pool process dies under a live worker. The lease is an hour, so no recovery here waits for one."""

import os
import signal
import threading
import time

import billiard
import pytest
from celery.exceptions import WorkerLostError

from tests.support import PATIENCE, faults, path, probe, reaches, task, until, vega
from tests.support.faults import WIDE
from tests.support.stock import die, echo, record
from vega_celery import JoinFailed, current_context

CONF = {"vega_lease_seconds": 3600, "vega_max_recoveries": 2}


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


@task(max_recoveries=0)
def at_most_once(item, fatal):
    probe.note("runs", item)
    if item == fatal:
        kill_this_process()
    return item


@task(max_recoveries=1)
def neighbourly(item, fatal):
    if item == fatal:
        kill_this_process()
    return item


@task(acks_late=True, reject_on_worker_lost=True, max_recoveries=1)
def redelivered_by_celery():
    probe.note("runs", current_context().attempt)
    kill_this_process()


@task
def terminated_once():
    if current_context().attempt == 1:
        os.kill(os.getpid(), signal.SIGTERM)
        probe.hold("never")
    return "stayed"


@task
def waits_in_its_first_attempt():
    probe.note("runs")
    if current_context().attempt == 1:
        probe.hold("never")


@task
def is_slow_to_leave_the_pipe():
    """Ends its process once, as on a busy machine. billiard blocks SIGTERM meanwhile, but in one thread only."""
    if current_context().attempt == 1:
        writer = billiard.current_process()._target.outq._writer
        send = writer.send_bytes
        writer.send_bytes = lambda message: (send(message), time.sleep(0.5))
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        os.kill(os.getpid(), signal.SIGTERM)
        probe.hold("never")
    return "ran again"


@task
def dies_when_told():
    probe.note("runs")
    probe.hold("die", heed=False)
    kill_this_process()


def test_recoveries_are_capped_and_only_the_last_loss_is_a_failure(site):
    handle = die.apply_async(["a", 99], link_error=record.si("errback"))
    with pytest.raises(WorkerLostError):
        handle.get(PATIENCE)
    assert probe.notes("a") == [1, 2, 3]
    assert path(handle) == ["idle", *["queued", "running"] * 3, "error"]
    assert probe.noted("record") == ["errback"]
    assert until(lambda: faults.hooks(handle)) == ["failure"]


def test_a_task_with_no_recoveries_runs_at_most_once(site):
    with pytest.raises(WorkerLostError):
        at_most_once.delay(1, 1).get(PATIENCE)
    assert probe.notes("runs") == [1]


def test_celerys_own_redelivery_does_not_get_round_the_cap(site):
    with pytest.raises(WorkerLostError):
        redelivered_by_celery.delay().get(PATIENCE)
    assert probe.notes("runs") == [1, 2]


def test_a_body_whose_process_is_told_to_exit_is_recovered(site):
    assert terminated_once.delay().get(PATIENCE) == "stayed"


def test_a_cancelling_task_ends_cancelled(site):
    handle = dies_when_told.delay()
    probe.noted("runs")
    assert handle.cancel() == "requested"
    probe.release("die")
    assert handle.when_cancelled(PATIENCE) == "abort"
    assert handle.snapshot().attempt == 1


def test_a_join_fires_once_its_lost_member_has_run_again(site):
    assert vega.wait_all([echo.s(1), die.s("a")], then=record.s()).get(PATIENCE) == [1, "a"]
    assert probe.notes("record") == [[1, "a"]]


def test_a_join_fails_when_its_lost_member_may_not_run_again(site):
    with pytest.raises(JoinFailed) as raised:
        vega.wait_all([echo.s(1), at_most_once.s(1, 1)]).get(PATIENCE)
    assert [(it.branch, type(it.error)) for it in raised.value.failures] == [(1, WorkerLostError)]


def test_an_item_that_kills_its_process_does_not_fail_its_neighbours(site):
    merged = vega.map(neighbourly.s(fatal=25), range(2 * WIDE), tolerate=1).get(PATIENCE)
    assert isinstance(merged.pop(25).error, WorkerLostError)
    assert merged == [item for item in range(2 * WIDE) if item != 25]


def test_at_most_once_holds_for_the_items_of_a_map(site):
    merged = vega.map(at_most_once.s(fatal=25), range(WIDE), tolerate=1).get(PATIENCE)
    assert isinstance(merged[25].error, WorkerLostError)
    assert sorted(probe.notes("runs")) == list(range(WIDE))


@pytest.mark.parametrize("_fleet", ["sqlite"], indirect=True)
def test_a_process_that_is_stopped_does_not_silence_a_pool_that_shares_one_pipe(site):
    assert is_slow_to_leave_the_pipe.delay().get(PATIENCE) == "ran again"


def test_a_task_that_is_stopped_with_its_whole_process_group_runs_again(site, fleet):
    handle = waits_in_its_first_attempt.delay()
    probe.noted("runs")
    fleet.worker.container.kill(signal.SIGTERM)
    fleet.worker.wait_for_exit()
    fleet.add()
    assert reaches(handle, "success").attempt == 2


@pytest.mark.parametrize(
    "_fleet", ["postgres"], indirect=True
)  # the embedded broker's pool shares one pipe and its lock
def test_a_message_that_was_handed_to_a_process_which_never_read_it_still_runs(site, fleet):
    pids = fleet.worker.pool_pids()
    for pid in pids:
        faults.freeze(site, pid)
    handle = at_most_once.delay(1, None)
    fleet.worker.logged(f"[{handle.id}] received")
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert handle.get(PATIENCE) == 1
