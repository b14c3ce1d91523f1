"""`vega check` finds a report, a timer, a release or a placeholder that is overdue while workers live."""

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


def test_a_release_is_overdue_only_with_room_and_a_worker_in_an_unpaused_queue(bare):
    def second_of_two(queue, **options):
        first, second = (echo.apply_async(queue=queue, **options) for _ in range(2))
        return first, second.id

    first, throttled = second_of_two("due", throttle="1/m", throttle_key="due")
    by_hand.claim(first)
    first, _ = second_of_two("used up", throttle="1/d", throttle_key="used up")
    by_hand.claim(first)
    first, with_a_place = second_of_two("free", fair_key="tenant")
    by_hand.claim(first)
    second_of_two("full", fair_key="tenant")
    bare.sql("INSERT INTO vega_pauses VALUES ('paused', 0), ('unpaused', 0), ('unserved', 0)")
    single = {queue: echo.apply_async(queue=queue).id for queue in ("paused", "unpaused", "unserved")}
    in_parcels = vega.map(echo.s().set(queue="unpaused"), range(faults.WIDE)).id
    bare.sql("DELETE FROM vega_pauses WHERE queue <> 'paused'")
    bare.sql("UPDATE vega_throttles SET at = at + 86400 WHERE queue = 'used up'")
    bare.sql("UPDATE vega_throttles SET at = at - 600")
    bare.sql("UPDATE vega_lines SET served_at = served_at - 600")
    age(bare, 600)
    assert findings() == set()
    workers.beat(vega.runtime.database, "idle", "host", ["due", "used up", "free", "full", "paused", "unpaused"])
    bare.sql("UPDATE vega_workers SET seen_at = seen_at + 3600, expires_at = expires_at + 3600")
    stuck = (throttled, with_a_place, single["unpaused"], in_parcels)
    assert findings() == {("overdue-release", task_id) for task_id in stuck}
    for queue in ("due", "free", "unpaused"):
        vega.runtime.release_all(queue, PATIENCE)
    assert findings() == set()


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
