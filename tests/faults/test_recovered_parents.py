"""A body that runs again finds what its lost attempt started."""

import pytest
from celery.exceptions import WorkerLostError

from tests.support import PATIENCE, current, probe, reaches, task, vega
from tests.support.crashes import die_once
from tests.support.faults import WIDE
from tests.support.stock import echo, gated, record
from vega_celery import current_context

CONF = {"vega_lease_seconds": 3600}
WORKER = ("--concurrency", "3")


@task
def starts(first_calls, second_calls):
    """Each call is a value for `record`, or a value and a task id."""
    calls = first_calls if current_context().attempt == 1 else second_calls
    probe.note("ids", [record.apply_async(call[:1], task_id=(call[1:] or [None])[0]).id for call in calls])
    die_once("parent")


@task(bind=True)
def retries(self):
    probe.note("ids", record.delay("child").id)
    if not self.request.retries:
        raise self.retry(countdown=0)
    die_once("parent")


@task
def joins():
    inner = [vega.wait_all([record.s(1), record.s(2)]), vega.map(record, [3] * WIDE), vega.wait_one([record.s(5)])]
    outer = vega.wait_all(inner, then=record.s("then"))
    probe.note("ids", [join.id for join in (*inner, outer)])
    die_once("parent")
    return outer


@task
def scopes():
    with vega.scope("batch") as scope:
        probe.note("ids", [scope.id, gated.delay("early").id])
        die_once("parent")
        record.delay("late")
    return scope


@task
def gathers(borrowed_id, dies):
    with vega.open_join(then=record.s("then")) as join:
        probe.note("ids", [join.id, join.add(record.s(1)).id, join.add(record.s(1)).id])
        join.add(vega.handle(borrowed_id))
        if dies == "inside":
            die_once("parent")
        join.add(record.s(2))
    die_once("parent")
    return join


@task(cascade_errors=False)
def forgets_its_blocks():
    if current_context().attempt == 1:
        with vega.open_join(then=record.s()) as join, vega.scope() as scope:
            probe.note("ids", [join.id, scope.id, echo.apply_async(countdown=3600).id])
            die_once("parent")


@task(cascade_errors=False, max_recoveries=0)
def forgets_for_good():
    forgets_its_blocks()


@task
def commits():
    with current.site.engine().begin() as connection, vega.transaction(connection):
        probe.note("ids", record.delay("child").id)
    die_once("parent")


def children_end(parent):
    parent.get(PATIENCE)
    children = [node.snapshot.id for node in parent.tree().children]
    for child in children:
        vega.handle(child).get(PATIENCE)
    return children


def test_children_are_matched_by_name_arguments_and_count_in_any_order(site):
    parent = starts.delay([["a"], ["b"], ["a"]], [["b"], ["a"], ["a"], ["a"], ["c"]])
    children = children_end(parent)
    (a1, b, a2), second = probe.notes("ids")
    assert second[:3] == [b, a1, a2]
    assert children == [a1, b, a2, *second[3:]]
    assert sorted(probe.notes("record")) == ["a", "a", "a", "b", "c"]


def test_a_child_with_an_id_is_matched_by_it_whatever_its_arguments(site):
    assert children_end(starts.delay([["first", "named-child"]], [["second", "named-child"]])) == ["named-child"]
    assert probe.notes("record") == ["first"]


def test_a_retry_starts_afresh_and_its_recovery_does_not(site):
    children = children_end(retries.delay())
    assert probe.notes("ids") == [children[0], children[1], children[1]]
    assert probe.notes("record") == ["child"] * 2


def test_joins_are_found_again(site):
    assert joins.delay().get(PATIENCE) == [[1, 2], [3] * WIDE, 5]
    first, second = probe.notes("ids")
    assert first == second
    assert sorted(probe.notes("record")) == [1, 2, *[3] * WIDE, 5]
    assert len(probe.notes("then")) == 1


def test_a_scope_stays_open_and_gathers_the_tasks_of_both_attempts(site):
    parent = scopes.delay()
    reaches(parent, "parked:deps")
    first, second = probe.notes("ids")
    assert first == second
    scope = vega.handle(first[0])
    assert (scope.snapshot().state, scope.snapshot().counts.total) == ("parked:deps", 2)
    probe.release("early")
    parent.get(PATIENCE)
    assert (probe.notes("early"), probe.notes("record")) == ([1], ["late"])


@pytest.mark.parametrize("dies", ["inside", "after"])
def test_an_open_join_gets_each_branch_once(site, dies):
    assert gathers.delay(echo.delay("lent").id, dies).get(PATIENCE) == [1, 1, "lent", 2]
    first, second = probe.notes("ids")
    assert first == second
    assert sorted(probe.notes("record")) == [1, 1, 2]
    assert len(probe.notes("then")) == 1


@pytest.mark.parametrize("is_recovered", [True, False])
def test_blocks_that_no_attempt_is_left_to_close_are_orphaned(site, is_recovered):
    parent = forgets_its_blocks if is_recovered else forgets_for_good
    outcome = parent.delay().get(PATIENCE, propagate=False)
    assert outcome is None if is_recovered else isinstance(outcome, WorkerLostError)
    [ids] = probe.notes("ids")
    assert [vega.handle(it).when_cancelled(PATIENCE) for it in ids] == ["orphaned-intent", "orphaned-intent", "parent"]


def test_a_child_that_was_committed_in_a_transaction_is_found_again(site):
    [child] = children_end(commits.delay())
    assert (probe.notes("ids"), probe.notes("record")) == ([child, child], ["child"])
