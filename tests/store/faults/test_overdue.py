"""`vega check` finds a report, a timer or a placeholder that is overdue while workers live."""

import time

from tests.support import PATIENCE, by_hand, faults, probe, reaches, task, until, vega
from tests.support.stock import echo, gated
from vega_celery.settle import timers
from vega_celery.store import workers

CONF = {"vega_lease_seconds": 0.5}


@task(bind=True)
def replaced(self, gate):
    return self.replace(gated.s(gate) | echo.s())


@task(tracked=False)
def plain():
    return 1


@task(bind=True)
def replaced_by_plain(self):
    return self.replace(plain.s().set(queue="held") | echo.s())


def findings():
    return {(finding.rule, finding.task_id) for finding in vega.check()}


def age(site, seconds):
    moved = ", ".join(f"{name} = {name} - {seconds}" for name in ("created_at", "finished_at", "wake_at", "due_at"))
    site.sql(f"UPDATE vega_tasks SET {moved}")


def test_a_timer_and_a_report_are_overdue_only_while_a_worker_lives(bare):
    timed, _ = echo.apply_async(countdown=1), echo.apply_async(countdown=3600)
    reported = echo.apply_async(link=echo.s())
    by_hand.succeed(by_hand.claim(reported))
    age(bare, 60)
    assert findings() == set()
    workers.beat(vega.runtime.database, "idle", "host", ["celery"])
    bare.sql("UPDATE vega_workers SET seen_at = seen_at + 3600, expires_at = expires_at + 3600")
    assert findings() == {("overdue-timer", timed.id), ("overdue-report", reported.id)}
    bare.is_damaged = True


def slow_timers():
    wake = timers._wake
    timers._wake = lambda work, row: (probe.note("woken"), time.sleep(0.03), wake(work, row))


def test_a_backlog_that_is_being_worked_off_is_no_finding(bare):
    bare.configure(vega_lease_seconds=10)
    vega.wait_all([echo.s().set(countdown=1, queue="held") for _ in range(300)])
    age(bare, 600)
    bare.start_worker(concurrency=1, prelude=slow_timers)
    probe.noted("woken")
    assert findings() == set()


def test_a_placeholder_is_overdue_once_nothing_is_left_to_end_it(bare):
    bare.configure(vega_lease_seconds=5)
    bare.start_worker(concurrency=2)
    slow, untraceable, stuck = replaced.delay("slow"), replaced_by_plain.delay(), replaced.delay("stuck")
    for handle in (slow, untraceable, stuck):
        reaches(handle, "parked:deps")
    probe.noted("slow"), probe.noted("stuck")
    placeholders = {it.parent_id: it.id for it in vega.find(name="vega.replacement")}
    [step] = [it for it in vega.find(name=gated.name) if it.parent_id == stuck.id]
    bare.sql("UPDATE vega_tasks SET canvas = NULL WHERE id = :id", id=step.id)  # the rest of its chain is lost
    vega.handle(step.id).cancel()
    until(lambda: vega.handle(step.id).ready() and not bare.sql("SELECT 1 FROM vega_tasks WHERE report_at > 0"))
    faults.leases_pass(bare, 0)
    age(bare, 600)
    assert findings() == {("overdue-placeholder", placeholders[stuck.id])}
    age(bare, 86400)
    assert findings() == {("overdue-placeholder", placeholders[it.id]) for it in (stuck, untraceable)}
    probe.release("slow")
    assert slow.get(PATIENCE) == "slow"
    bare.is_damaged = True
