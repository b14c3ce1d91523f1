"""Scopes and open joins that a process keeps outside any task."""

import os
import signal

import psutil

from tests.support import PATIENCE, crashes, faults, probe, until, vega
from tests.support.stock import echo, gated, record

CONF = {"vega_lease_seconds": 2}


def keep_blocks_open(dies_at_once=False):
    with vega.open_join(then=record.s()) as join:
        branch = join.add(gated.s("branch"))
        with vega.scope() as scope:
            probe.note("ids", [join.id, scope.id, branch.id, gated.delay("member").id])
            if dies_at_once:
                os.kill(os.getpid(), signal.SIGKILL)
            probe.hold("blocks")
            probe.note("late", [echo.delay().id, join.add(echo.s(2)).id])


def blocks_and_their_tasks():
    return [vega.handle(task_id) for task_id in probe.noted("ids")[0]]


def assert_orphaned(handles):
    assert [handle.when_cancelled(PATIENCE) for handle in handles] == ["orphaned-intent"] * 2 + ["parent"] * 2
    assert probe.notes("record") == []


def test_they_stay_open_for_as_long_as_their_process_lives(site):
    with crashes.caller(site, keep_blocks_open) as process:
        join, scope, *_ = blocks_and_their_tasks()
        faults.leases_pass(site, 1.7)
        probe.release(probe.EVERY_GATE)
        assert crashes.exit_code(process) == 0
    assert join.get(PATIENCE) == ["branch", 2]
    scope.get(PATIENCE)


def test_they_are_orphaned_when_it_dies_before_its_first_heartbeat(site):
    crashes.call_and_die(site, keep_blocks_open, True)
    assert_orphaned(blocks_and_their_tasks())


def test_they_are_orphaned_when_it_falls_silent_and_what_it_adds_later_never_runs(site):
    with crashes.caller(site, keep_blocks_open) as process:
        handles = blocks_and_their_tasks()
        beats = "SELECT 1 FROM vega_workers w JOIN vega_tasks t ON t.worker_id = w.id WHERE t.id = :id"
        until(lambda: site.sql(beats, id=handles[0].id), "its first heartbeat")
        faults.freeze(site, process.pid)
        assert_orphaned(handles)
        psutil.Process(process.pid).resume()
        probe.release("blocks")
        late = [vega.handle(task_id).snapshot() for task_id in probe.noted("late")[0]]
        assert crashes.exit_code(process) == 0
    assert [(it.state, it.attempt) for it in late] == [("cancelled", 0)] * 2
    assert_orphaned(handles)
