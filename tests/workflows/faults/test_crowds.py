"""So many workflows wait for one promise that its deliveries are deferred, and meet their timeouts."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support import PATIENCE, by_hand, faults, path, probe, stepping, until
from tests.support.current import vega, workflow
from tests.workflows.bodies import parked
from vega_celery import WaitTimeout, current_context
from vega_celery.runtime import codec
from vega_celery.settle import attempts
from vega_celery.settle.attempts import Ending, How
from vega_celery.settle.records import recording
from vega_celery.store import waits, workflows
from vega_celery.store.claims import Claimant
from vega_celery.store.unit_of_work import FEW

WOKEN_ONCE = ["idle", "queued", "running", "parked:deps", "queued"]


@workflow
def waits_and_sleeps():
    try:
        answer = vega.promise("opened").get(timeout=3600)
    except WaitTimeout:
        answer = "timed out"
    current_context().sleep(3600)
    return answer


@pytest.fixture
def no_workers(bare):
    by_hand.report_for_duty()
    vega.runtime.has_broker = False


def go_on(handle):
    claim = by_hand.claim_again(handle)
    by_hand.end(claim, by_hand.stretch(claim, waits_and_sleeps.run))


def crowd(size):
    """Parked workflows. To save time only the first runs its body, and the rest record the same wait."""
    first, *rest = handles = [waits_and_sleeps.delay() for _ in range(size)]
    go_on(first)
    (wait,) = workflows.read(vega.runtime.database, first.id)

    def park(work, some):
        for row in work.rows(handle.id for handle in some).values():
            claim = attempts.claim(work, row.id, 0, Claimant(row.id, by_hand.WORKER_ID, by_hand.WORKER_ID))
            recording.record(work, claim, wait, None)
            attempts.settle(work, row.id, claim.epoch, Ending(How.PARKS, parks_on=wait))

    for some in batches(rest, 50):
        vega.runtime.apply(partial(park, some=some))
    return handles


def batches(handles, size):
    return [handles[at : at + size] for at in range(0, len(handles), size)]


def answers(site):
    """Of each workflow's wait, by its id."""
    found = site.sql("SELECT task_id, answer, value FROM vega_steps WHERE number = 0")
    return {it.task_id: codec.decode(it.value, None) if it.answer == "value" else it.answer for it in found}


def wakes(site):
    return dict(map(tuple, site.sql("SELECT task_id, count(*) FROM vega_events WHERE reason = 'woken' GROUP BY 1")))


def test_a_deferred_delivery_that_the_timer_overtook_does_nothing(bare, no_workers):
    handles = crowd(FEW + 10)
    early, queued, running, asleep, cancelled, *rest = handles
    by_hand.reach_timers(early)
    with stepping.caller_dies():
        vega.promise("opened").resolve("open")
    assert stepping.jobs()
    assert {handle.snapshot().state for handle in handles[1:]} == {"parked:deps"}

    with stepping.caller_dies():
        by_hand.reach_timers(queued, running, asleep)
        by_hand.claim_again(running)
        go_on(asleep)
        cancelled.cancel()
    stepping.finish()
    assert [path(handle)[4:] for handle in (running, asleep, cancelled)] == [
        ["queued", "running"],
        ["queued", "running", "parked:deps"],
        ["cancelled"],
    ]
    assert [path(handle) for handle in (early, queued, *rest)] == [WOKEN_ONCE] * (2 + len(rest))
    assert answers(bare) == {**{it.id: "open" for it in handles}, early.id: "error", cancelled.id: "none"}

    for handle in (early, queued, rest[0]):
        go_on(handle)
    for handle, answer in ((early, "timed out"), (queued, "open"), (asleep, "open"), (rest[0], "open")):
        by_hand.reach_timers(handle)
        go_on(handle)
        assert handle.get(0) == answer


def test_over_a_thousand_waiters_are_each_woken_once_while_their_timeouts_fall_due(bare, no_workers):
    handles = crowd(waits.MOST_TAKEN + 50)
    early, meanwhile = handles[:20], handles[20::3]
    by_hand.reach_timers(*early)
    with stepping.caller_dies():
        vega.promise("opened").resolve("open")
    assert bare.sql("SELECT 1 FROM vega_waits WHERE pending"), "some waits are yet to be taken"

    def deliver():
        while stepping.jobs():
            stepping.one_step()

    with ThreadPoolExecutor(1) as threads:
        delivering = threads.submit(deliver)
        for some in reversed(batches(meanwhile, 16)):
            by_hand.reach_timers(*some)
        delivering.result(PATIENCE)
    assert wakes(bare) == {handle.id: 1 for handle in handles}
    assert answers(bare) == {handle.id: "error" if handle in early else "open" for handle in handles}
    assert bare.sql("SELECT 1 FROM vega_waits WHERE pending") == []


@workflow
def notes_its_answers():
    ctx = current_context()
    try:
        answer = vega.promise("opened").get(timeout=3600)
    except WaitTimeout:
        answer = "timed out"
    probe.note(ctx.id, answer)
    ctx.sleep(0.01)
    return answer


def test_under_a_worker_each_waiter_keeps_one_answer_when_the_resolve_comes_among_the_timeouts(bare):
    bare.start_worker()
    first, *middle, last = handles = [notes_its_answers.delay() for _ in range(FEW + 20)]
    for handle in handles:
        parked(handle)
    falls_due = "UPDATE vega_tasks SET wake_at = :at WHERE id = :id"
    start = faults.clock(bare) + 0.5
    for number, handle in reversed(list(enumerate([first, *middle]))):
        bare.sql(falls_due, at=start + number * 0.02, id=handle.id)
    until(lambda: "queued" in path(first)[3:])
    vega.promise("opened").resolve("open")

    found = [handle.get(PATIENCE) for handle in handles]
    assert (found[0], last.get(0)) == ("timed out", "open")
    assert [probe.notes(handle.id) for handle in handles] == [[answer] * 2 for answer in found]
    assert wakes(bare) == {handle.id: 2 for handle in handles}
