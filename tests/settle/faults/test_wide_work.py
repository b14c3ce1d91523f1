"""No step grows with the width of the work, and the answer is the one that a single step would give."""

from functools import partial

import pytest

from tests.support import PATIENCE, by_hand, probe, task, until, vega
from tests.support.joined import counts, failure_of, written
from tests.support.stepping import caller_dies, finish, jobs, largest_step, one_step, tally
from tests.support.stock import add, echo, fail, record
from vega_celery import KeyHeld, NotResumable, UnknownTask, VegaError
from vega_celery.settle import admission, timers
from vega_celery.store import parcels, workers
from vega_celery.store.claims import Claimant

KEYED, PLAIN = 400, 5000
MOST_STRIPES, MOST_KEYED_EVENTS, MOST_EVENTS = 110, 250, 3100


@task(key="sync-{domain}")
def sync(domain):
    return domain


@task(key="fetch-{url}", on_conflict="share")
def fetch(url):
    return url


@task(key="export-{number}", on_conflict="raise")
def export(number):
    return number


def branch(join, number):
    found = vega.runtime.database.run(
        lambda it: it.exec_driver_sql(
            f"SELECT id FROM vega_tasks WHERE parent_id = '{join.id}' AND branch = {number}"
        ).all()
    )
    return vega.handle(found[0][0])


def reach_deadline(join):
    vega.runtime.apply(lambda work: timers.wake(work, [join.id], early=True))


@pytest.mark.parametrize("name", ["sync", "export"])
def test_a_keyed_map_is_written_admitted_and_cancelled_a_few_keys_at_a_time(bare, name):
    keyed = globals()[name]
    with largest_step() as most:
        join = vega.map(keyed, range(KEYED))
        assert (tally(join), counts(join)) == ({"queued": KEYED}, (0, 0, KEYED))
        assert join.cancel() == "cancelled"
        assert tally(join) == {"cancelled": KEYED}
    assert most["stripes"] < MOST_STRIPES and most["events"] < MOST_KEYED_EVENTS
    assert keyed.delay(KEYED - 1).snapshot().state == "queued"


def test_a_gate_lets_a_keyed_map_through_a_few_keys_at_a_time_and_in_order(bare):
    by_hand.report_for_duty()
    first = echo.delay()
    join = vega.wait_all([echo.si(n).set(key=f"k{n % 150}") for n in range(KEYED)], after=first)
    with largest_step() as most:
        by_hand.succeed(by_hand.claim(first))
    assert most["stripes"] < MOST_STRIPES and most["events"] < MOST_KEYED_EVENTS
    line = bare.sql("SELECT branch FROM vega_tasks WHERE key = 'k7' ORDER BY key_slot IS NULL, key_turn")
    assert ([it for (it,) in line], tally(join)) == ([7, 157, 307], {"queued": 150, "parked:coordinator": 250})


def test_a_deadline_ends_a_wide_map_a_page_at_a_time(bare):
    with largest_step() as most:
        join = vega.map(echo, range(PLAIN), merge="none", deadline=3600)
        reach_deadline(join)
    assert most["events"] < MOST_EVENTS
    assert tally(join) == {"cancelled": PLAIN}
    error = failure_of(join)
    assert f"{PLAIN} of {PLAIN} branches" in str(error)
    assert [(it.branch, type(it.error).__name__) for it in error.failures] == [
        (number, "DeadlineExceeded") for number in range(PLAIN)
    ]
    assert bare.sql("SELECT max(length(error)) FROM vega_tasks")[0][0] < 300_000


def test_failures_that_are_read_from_the_store_are_those_of_the_decision(bare):
    by_hand.report_for_duty()
    lent = echo.delay()
    join = vega.wait_all([*(echo.s(n) for n in range(1200)), fail.s(), record.s(), lent], deadline=3600)
    by_hand.fail(by_hand.claim(branch(join, 1200)))
    by_hand.succeed(by_hand.claim(branch(join, 1201)))
    reach_deadline(join)
    by_hand.succeed(by_hand.claim(lent))
    error = failure_of(join)
    assert "branch 1200" in str(error) and "1202 of 1203" in str(error)
    assert [(it.branch, type(it.error).__name__) for it in error.failures[-3:]] == [
        (1199, "DeadlineExceeded"),
        (1200, "ValueError"),
        (1202, "DeadlineExceeded"),
    ]


def test_a_bushy_and_a_deep_tree_are_cancelled_whole(bare):
    with vega.scope() as scope:
        for _ in range(30):
            vega.wait_all([vega.map.s(echo, range(70)), vega.map.s(echo, range(110))])
        last = echo.delay()
    for _ in range(150):
        last = echo.apply_async(parent=last, after=last)
    with largest_step() as most:
        scope.cancel()
    assert most["events"] < MOST_EVENTS
    assert bare.sql("SELECT DISTINCT state, reason FROM vega_tasks WHERE parent_id IS NOT NULL") == [
        ("cancelled", "parent")
    ]


def test_many_dependents_hear_a_few_at_a_time_and_in_order(bare):
    by_hand.report_for_duty()
    first = echo.delay()
    waiters = [echo.apply_async(after=first, key="one" if n % 100 == 0 else None) for n in range(1100)]
    with largest_step() as most:
        by_hand.succeed(by_hand.claim(first))
    assert most["stripes"] < MOST_STRIPES and most["events"] < MOST_KEYED_EVENTS
    assert len(vega.find(state="queued", limit=None)) == 1090
    assert waiters[0].snapshot().state == "queued"


@pytest.mark.parametrize("how", ["after", "borrowed", "borrowed behind a gate"])
def test_waiting_for_many_locks_a_few_at_a_time(bare, how):
    by_hand.report_for_duty()
    gate, many = echo.delay(), [echo.delay(n) for n in range(200)]
    for early in many[::2]:
        by_hand.succeed(by_hand.claim(early), 0)
    with largest_step() as most:
        if how == "after":
            waiter = echo.apply_async(after=many)
        else:
            waiter = vega.wait_all(many, echo.s(), after=[gate] * ("gate" in how))
        by_hand.succeed(by_hand.claim(gate))
    assert most["stripes"] < MOST_STRIPES
    for late in many[1::2]:
        assert waiter.snapshot().state == "parked:deps"
        by_hand.succeed(by_hand.claim(late), 1)
    assert waiter.snapshot().state == "queued"


def test_a_deadline_counts_a_borrowed_branch_that_ended_in_time(bare):
    by_hand.report_for_duty()
    lent = echo.delay()
    joins = [vega.wait_all([lent], deadline=3600) for _ in range(50)]
    with caller_dies():
        by_hand.succeed(by_hand.claim(lent), 7)
        reach_deadline(joins[-1])
    finish()
    assert joins[-1].get(PATIENCE) == [7]


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (lambda: echo.s().set(after="nobody"), UnknownTask),
        (lambda: echo.s().set(task_id="twice"), ValueError),
        (lambda: echo.s().set(task_id="held") | echo.s(), ValueError),
        (lambda: echo.s().set(key="held", on_conflict="raise"), KeyHeld),
        (lambda: vega.handle("held"), ValueError),
    ],
)
def test_a_wide_call_that_is_refused_writes_nothing(bare, last, error):
    echo.apply_async(task_id="held", key="held", ignore_result=True)
    with pytest.raises(error):
        vega.wait_all([echo.s().set(task_id="twice"), *(sync.s(n) for n in range(120)), last()])
    assert (written(bare), jobs()) == (1, [])


def test_a_wide_map_that_would_raise_over_its_own_key_writes_nothing(bare):
    with pytest.raises(KeyHeld, match="export-7"):
        vega.map(export, [*range(120), 7])
    assert (written(bare), jobs()) == (0, [])


def test_a_wide_join_does_not_raise_over_a_task_that_it_borrows_or_that_is_ending(bare):
    lent, ending = export.apply_async([119], task_id="lent"), export.delay(118)
    by_hand.claim(ending)
    ending.cancel()
    join = vega.wait_all([*(export.s(n) for n in range(119)), export.s(119).set(task_id=lent.id)])
    assert (tally(join), counts(join)) == ({"queued": 118, "parked:coordinator": 1}, (0, 0, 120))


def test_a_key_that_is_taken_while_a_wide_map_is_written_drops_its_item(bare):
    with caller_dies():
        join = vega.map(export, range(120), tolerate=1)
    holder = export.delay(119)
    finish()
    late = branch(join, 119).snapshot()
    assert (late.reason, late.cause_id, tally(join)) == ("dedupe", holder.id, {"queued": 119, "cancelled": 1})


def test_a_wide_map_shares_each_key_once(bare):
    vega.map(fetch, [n % 60 for n in range(180)])
    assert len(vega.find(name=fetch.name, limit=None)) == 60


def test_a_join_that_is_cancelled_while_it_is_written_can_be_resumed_whole(bare):
    with caller_dies():
        join = vega.map(sync, range(120), deadline=0.001)
        assert bare.sql("SELECT wake_at FROM vega_tasks WHERE id = :id", id=join.id) == [(None,)]
        join.cancel()
        with pytest.raises(NotResumable, match="still being settled"):
            join.resume()
    again = join.resume()
    assert (tally(join), tally(again)) == ({"cancelled": 120}, {"queued": 120})


@pytest.mark.parametrize(("cancel_rest", "rest"), [(False, "queued"), (True, "cancelled")])
def test_a_join_that_fires_while_it_is_written_treats_the_later_branches_alike(bare, cancel_rest, rest):
    by_hand.report_for_duty()
    with caller_dies():
        join = vega.wait_one([sync.s(n) for n in range(120)], cancel_rest=cancel_rest)
        by_hand.succeed(by_hand.claim(branch(join, 0)), "first")
    finish()
    assert (join.get(PATIENCE), tally(join)) == ("first", {"success": 1, rest: 119})


def test_a_gate_that_opens_while_the_join_is_written_keeps_its_window(bare):
    by_hand.report_for_duty()
    gate = echo.delay()
    with caller_dies():
        join = vega.map(sync, range(120), max_parallel=70, after=gate)
        by_hand.succeed(by_hand.claim(gate))
    finish()
    assert tally(join) == {"queued": 70, "idle": 50}


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_nothing_begins_that_a_cascade_has_yet_to_reach(bare, how):
    by_hand.report_for_duty()
    lent = echo.delay()
    join = vega.wait_all(
        [*(sync.s(n) for n in range(120)), vega.map.s(echo, range(200)), lent], tolerate="all", deadline=3600
    )
    with caller_dies():
        join.cancel() if how == "cancel" else reach_deadline(join)
    last = branch(join, 119)
    assert last.snapshot().state == "queued"
    assert by_hand.delivery(last)() is None
    parcel = bare.sql("SELECT id, stripe FROM vega_parcels")[0]
    assert parcels.claim(vega.runtime.database, *parcel, 10, Claimant("token/1", by_hand.WORKER_ID, "host"))[0] == []
    by_hand.claim(lent)
    finish()
    assert tally(join) == {"cancelled": 121}


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_a_body_that_ends_before_a_cascade_reaches_it_counts_as_cancelled(bare, how):
    by_hand.report_for_duty()
    inner = vega.wait_all.s([echo.s().set(task_id="nested"), echo.s(), echo.s()], cancel_rest=True, task_id="inner")
    join = vega.wait_all([*(sync.s(n) for n in range(120)), inner], tolerate="all", deadline=3600)
    ending = [branch(join, 119), vega.handle("nested"), echo.apply_async(parent=branch(join, 118))]
    claims, dependent = [by_hand.claim(it) for it in ending], echo.apply_async(after=ending[0])
    with caller_dies():
        join.cancel() if how == "cancel" else reach_deadline(join)
        assert [it.snapshot().state for it in ending] == ["running"] * 3
        for claim in reversed(claims):
            by_hand.succeed(claim)
    finish()
    read = partial(bare.sql, "SELECT state, reason, cause_id FROM vega_tasks WHERE id = :id")
    assert [tuple(read(id=it.id)[0]) for it in (*ending, vega.handle("inner"))] == [
        (state, "parent", join.id) for state in ("success", "success", "success", "cancelled")
    ]
    assert (dependent.snapshot().reason, tally(join)) == ("dep-failure", {"cancelled": 120, "success": 1})
    assert vega.check() == []


def test_a_key_and_a_compensation_wait_for_the_last_page_of_a_cascade(bare):
    by_hand.report_for_duty()
    join = vega.map(sync, range(150), key="order", compensate=record.s())
    running, heir = by_hand.claim(branch(join, 149)), echo.apply_async(key="order")
    with caller_dies():
        join.cancel()
    finish()
    assert (heir.snapshot().state, vega.find(name=record.name)) == ("parked:coordinator", [])
    by_hand.succeed(running, "done")
    assert [heir.snapshot().state, *(it.state for it in vega.find(name=record.name))] == ["queued", "queued"]


def test_prune_leaves_a_tree_that_has_jobs(bare):
    join = vega.map(sync, range(120))
    with caller_dies():
        join.cancel()
    one_step()
    assert vega.prune(0) == 0
    finish()
    assert vega.prune(0) == 121


def test_upkeep_finishes_what_a_dead_caller_left(bare):
    bare.configure(vega_lease_seconds=2)
    with caller_dies():
        kept, cancelled = vega.map(sync, range(120)), vega.map(record, range(2500))
    finish_writing = [it for it in jobs() if it.root_id == cancelled.id]
    while finish_writing and vega.runtime.go_on(*finish_writing[0]):
        pass
    with caller_dies():
        cancelled.cancel()
    assert {it.root_id for it in jobs()} == {kept.id, cancelled.id}
    bare.start_worker(concurrency=2)
    assert kept.get(PATIENCE) == list(range(120))
    until(lambda: tally(cancelled) == {"cancelled": 2500})
    assert probe.notes("record") == []


def test_a_wide_nested_join_is_fed_compensated_and_erased_whole(site):
    def fed(last):
        return echo.s(1) | vega.wait_all.s([*(add.s(n) for n in range(1100)), last], compensate=record.s())

    assert vega.wait_all([fed(add.s(1100))]).get(PATIENCE) == [list(range(1, 1102))]
    until(lambda: not jobs())
    assert site.sql("SELECT count(*) FROM vega_tasks WHERE payload IS NOT NULL AND name = 'stock.add'") == [(0,)]
    failure_of(vega.wait_all([fed(fail.si())]))
    assert probe.noted("record")[0][:-1] == list(range(1, 1101))
    until(lambda: site.sql("SELECT count(*) FROM vega_tasks WHERE spent") == [(1100,)])


def poison():
    admit = admission.dependencies_met

    def checked(work, row):
        assert row.id != "poisoned", "it cannot be admitted"
        admit(work, row)

    admission.dependencies_met = checked


def test_a_job_that_keeps_failing_is_given_up_and_holds_up_no_other_waiter(bare):
    bare.configure(vega_lease_seconds=1)
    by_hand.report_for_duty()
    first = echo.delay()
    waiters = [echo.apply_async([n], after=first, task_id="poisoned" if n == 3 else None) for n in range(60)]
    with caller_dies():
        by_hand.succeed(by_hand.claim(first))
    bare.start_worker(concurrency=1, prelude=poison)
    poisoned = waiters.pop(3)
    assert [it.get(PATIENCE) for it in waiters] == [n for n in range(60) if n != 3]
    assert "it cannot be admitted" in str(failure_of(poisoned, VegaError))
    assert [it.reason for it in poisoned.events() if it.type == "task:given-up"] == ["step"]
    assert waiters[-1].events()[2].at < poisoned.snapshot().finished_at
    assert jobs() == []


def test_check_finds_jobs_that_are_overdue_while_a_worker_lives(bare):
    with caller_dies():
        join = vega.map(sync, range(120))
    bare.sql("UPDATE vega_deferred SET due_at = due_at - 3600")
    assert vega.check() == []
    workers.beat(vega.runtime.database, "stuck", "stuck", ["celery"])
    assert [(it.task_id, it.rule) for it in vega.check()] == [(join.id, "overdue-step")]

    while vega.runtime.go_on(*jobs()[0]):
        assert vega.check() == []


@pytest.mark.parametrize(("policy", "reason"), [("replace", "dedupe"), ("latest", "orphaned-intent")])
def test_a_long_line_is_superseded_a_few_at_a_time(bare, policy, reason):
    holder, *line = (echo.apply_async(key="k") for _ in range(200))
    with largest_step() as most:
        newcomer = echo.apply_async(key="k", on_conflict=policy)
    assert most["stripes"] < MOST_STRIPES and most["events"] < 100
    assert {(it.reason, it.cause_id) for it in (waiter.snapshot() for waiter in line)} == {(reason, newcomer.id)}
    assert [it.snapshot().state for it in (holder, newcomer)] == (
        ["cancelled", "queued"] if policy == "replace" else ["queued", "parked:coordinator"]
    )
