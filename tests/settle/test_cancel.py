"""What a cancel or a failure reaches: down the tree, along dependencies, and into joins."""

from datetime import timedelta

import pytest
from sqlalchemy import event

from tests.support import PATIENCE, app, by_hand, path, probe, reaches, task, until, vega
from tests.support.stock import echo, fail, gated, record
from vega_celery import JoinFailed

FIVE = {"A": {"A1": {}, "A2": {}}, "B": {}}


@task
def node(name, below, fails=False):
    for child, its_own in below.items():
        node.apply_async([child, its_own], label=child)
    gated(name, fails=fails)


@task(cascade_errors=False)
def fails_alone():
    gated.delay("child")
    raise ValueError


@task(bind=True)
def retries_over_a_child(self):
    if not self.request.retries:
        gated.delay("child")
        raise self.retry(countdown=0)


@task
def starts_late(name):
    gated(name, heed=False)
    record.delay("escaped")


@task
def delegates(name):
    gated.delay(f"{name}'s other child")
    return gated.delay(name)


def later(**options):
    return record.apply_async(["ran"], countdown=3600, **options)


def verdict(handle):
    snapshot = handle.snapshot()
    return snapshot.state, snapshot.reason, snapshot.cause_id


def children(handle):
    return [vega.handle(child.snapshot.id) for child in handle.tree().children]


def five_running(fails=False):
    root = node.apply_async(["P", FIVE, fails], label="P")
    for name in ("P", "A", "B", "A1", "A2"):
        probe.noted(name)
    return {it.snapshot.label: vega.handle(it.snapshot.id) for it in root.tree().walk()}


def reasons(tasks):
    return {name: handle.when_cancelled(PATIENCE) for name, handle in tasks.items()}


def test_cancelling_the_root_stops_all_five(site):
    tasks = five_running()
    assert tasks["P"].cancel() == "requested"
    assert reasons(tasks) == {"P": "abort", "A": "parent", "A1": "parent", "A2": "parent", "B": "parent"}
    assert {handle.snapshot().cause_id for handle in tasks.values()} == {tasks["P"].id}


def test_cancelling_a_branch_leaves_its_parent_and_sibling(site):
    tasks = five_running()
    tasks["A"].cancel()
    probe.release("P", "B")
    assert reasons(tasks) == {"P": None, "A": "abort", "A1": "parent", "A2": "parent", "B": None}
    assert (tasks["P"].state, tasks["B"].state, tasks["A2"].snapshot().cause_id) == (
        "SUCCESS",
        "SUCCESS",
        tasks["A"].id,
    )


def test_a_root_that_raises_stops_the_other_four(site):
    tasks = five_running(fails=True)
    probe.release("P")
    assert reasons(tasks) == {"P": None, "A": "parent", "A1": "parent", "A2": "parent", "B": "parent"}
    assert (tasks["P"].state, tasks["A1"].snapshot().cause_id) == ("FAILURE", tasks["P"].id)


def test_a_cancel_reaches_every_kind_of_descendant_and_nothing_else(site):
    root, stranger = gated.delay("root"), gated.apply_async(["stranger"], key="k")
    child = gated.apply_async(["child"], parent=root)
    probe.noted("root"), probe.noted("child")
    waiting = [
        record.apply_async(parent=child, **how)
        for how in ({"queue": "unserved"}, {"countdown": 3600}, {"after": stranger}, {"key": "k"})
    ]
    root.cancel()
    assert [verdict(handle) for handle in waiting] == [("cancelled", "parent", root.id)] * 4
    assert child.when_cancelled(PATIENCE) == "parent"
    probe.release("stranger")
    assert (stranger.get(PATIENCE), probe.notes("record")) == ("stranger", [])


def test_a_cancel_is_one_transaction_however_deep_the_tree(bare):
    line = [later()]
    for _ in range(60):
        line.append(later(parent=line[-1]))
    statements = []
    event.listen(vega.runtime.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    line[0].cancel()
    assert statements.count("COMMIT") == 1
    assert len(statements) < 20
    assert {it.snapshot.state for it in line[0].tree().walk()} == {"cancelled"}


def test_cancel_says_what_it_did_each_time(site):
    waiting, running = later(), gated.delay("a", heed=False)
    probe.noted("a")
    assert [waiting.cancel(), waiting.cancel()] == ["cancelled", "too-late"]
    assert [running.revoke(), running.cancel()] == ["requested", "requested"]
    assert path(running).count("cancelling") == path(waiting).count("cancelled") == 1


@pytest.mark.parametrize(("job", "end"), [(echo, "success"), (fail, "error")])
def test_an_outcome_that_came_first_stands(site, job, end):
    handle = job.delay("x")
    before, events = repr(reaches(handle, end)), handle.events()
    assert handle.cancel() == "too-late"
    assert (repr(handle.snapshot()), handle.events()) == (before, events)


def test_a_cancel_that_is_too_late_leaves_dependents_alone(site):
    done = echo.delay()
    done.get(PATIENCE)
    done.cancel()
    assert echo.apply_async([1], after=done).get(PATIENCE) == 1


def test_the_cascade_passes_through_finished_tasks(site):
    probe.release("root", "middle")
    root = node.delay("root", {"middle": {"leaf": {}}})
    probe.noted("leaf")
    (middle,) = children(root)
    root.get(PATIENCE), middle.get(PATIENCE)
    assert root.cancel() == "too-late"
    assert children(middle)[0].when_cancelled(PATIENCE) == "parent"
    assert (root.snapshot().state, middle.snapshot().state) == ("success", "success")
    assert verdict(later(parent=middle)) == ("cancelled", "parent", root.id)


def test_a_grandchild_started_after_the_cancel_is_born_cancelled(site):
    root = later()
    child = starts_late.apply_async(["child"], parent=root)
    probe.noted("child")
    root.cancel()
    probe.release("child")
    reaches(child, "success")
    (grandchild,) = children(child)
    assert (verdict(grandchild), path(grandchild)) == (("cancelled", "parent", root.id), ["idle", "cancelled"])


def test_tasks_and_joins_under_a_failed_ancestor_are_born_cancelled(site):
    failed = fail.delay()
    reaches(failed, "error")
    stillborn = echo.apply_async(parent=failed)
    join = vega.wait_all([record.s(), record.s()], then=record.s(), parent=stillborn)
    assert {(it.snapshot.state, it.snapshot.reason) for it in stillborn.tree().walk()} == {("cancelled", "parent")}
    assert join.snapshot().cause_id == failed.id


@pytest.mark.parametrize(("job", "end"), [(fails_alone, "error"), (retries_over_a_child, "success")])
def test_children_outlive_a_retry_a_success_and_an_error_that_does_not_cascade(site, job, end):
    parent = job.delay()
    reaches(parent, end)
    probe.release("child")
    assert children(parent)[0].get(PATIENCE) == "child"
    assert echo.apply_async([1], parent=parent).get(PATIENCE) == 1


def test_a_childs_failure_does_not_travel_upward(site):
    parent = gated.delay("parent")
    sibling = gated.apply_async(["sibling"], parent=parent)
    reaches(fail.apply_async(parent=parent), "error")
    probe.release("parent", "sibling")
    assert (parent.get(PATIENCE), sibling.get(PATIENCE)) == ("parent", "sibling")


def test_cancelling_a_returned_handle_cancels_the_task_that_returned_it(site):
    parent = delegates.delay("inner")
    reaches(parent, "parked:deps")
    other, inner = children(parent)
    inner.cancel()
    assert verdict(parent) == ("cancelled", "dep-failure", inner.id)
    assert other.when_cancelled(PATIENCE) == "parent"


def test_a_task_that_waits_for_its_returned_handle_is_cancelled_at_once(site):
    parent = delegates.delay("inner")
    reaches(parent, "parked:deps")
    assert parent.cancel() == "cancelled"
    assert [child.when_cancelled(PATIENCE) for child in children(parent)] == ["parent", "parent"]


def test_an_accepted_cancel_stops_all_downstream_while_the_body_runs_on(site):
    heedless = gated.delay("a", heed=False)
    probe.noted("a")

    def downstream():
        return later(parent=heedless), later(after=heedless), vega.wait_all([heedless])

    made = [downstream()]
    heedless.cancel()
    made.append(downstream())
    assert heedless.snapshot().state == "cancelling"
    assert [join.snapshot().state for *_, join in made] == ["error", "error"]
    probe.release("a")
    assert heedless.get(PATIENCE) == "a"
    for child, dependent, join in [*made, downstream()]:
        assert verdict(child) == ("cancelled", "parent", heedless.id)
        assert verdict(dependent) == ("cancelled", "dep-failure", heedless.id)
        with pytest.raises(JoinFailed):
            join.get(0)


def test_the_first_reason_wins(site):
    root = later()
    child = gated.apply_async(["child"], {"heed": False}, parent=root)
    sibling = gated.apply_async(["sibling"], {"heed": False}, parent=root)
    probe.noted("child"), probe.noted("sibling")
    child.cancel(), root.cancel(), sibling.cancel()
    assert verdict(child) == ("cancelling", "abort", child.id)
    assert verdict(sibling) == ("cancelling", "parent", root.id)


def test_parent_outranks_dep_failure_in_one_cascade(site):
    root = later()
    child = later(parent=root, after=root)
    sibling = later(parent=root, after=child)
    outsider = later(after=sibling)
    outsiders_child = later(parent=outsider, after=root)
    root.cancel()
    got = [handle.snapshot().reason for handle in (root, child, sibling, outsider, outsiders_child)]
    assert got == ["abort", "parent", "parent", "dep-failure", "parent"]


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_celerys_own_revoke_is_a_cancel_and_abort_outranks_parent(bare, is_running):
    bare.start_worker(concurrency=1)
    until(lambda: app.control.ping(timeout=0.2, limit=1))
    root = gated.apply_async(["root"], countdown=0 if is_running else 3600)
    named, unnamed = later(parent=root), later(parent=root)
    if is_running:
        probe.noted("root")
    app.control.revoke([root.id, named.id])
    assert [it.when_cancelled(PATIENCE) for it in (root, named, unnamed)] == ["abort", "abort", "parent"]


def test_an_expired_task_is_cancelled_with_all_downstream(site):
    first = gated.delay("first")
    parked, at_once = record.apply_async(after=first, expires=-1), record.apply_async(expires=-1)
    child, dependent = later(parent=parked), later(after=parked)
    probe.release("first")
    got = [it.when_cancelled(PATIENCE) for it in (at_once, parked, child, dependent)]
    assert (got, probe.notes("record")) == (["abort", "abort", "parent", "dep-failure"], [])


def test_a_cancel_or_expiry_needs_neither_a_worker_nor_remote_control(bare):
    while_down = record.delay("while down")
    assert (while_down.cancel(), while_down.state) == ("cancelled", "REVOKED")
    expires = app.now() + timedelta(seconds=0.2)
    expired = record.apply_async(["expired"], expires=expires)
    until(lambda: app.now() > expires)
    bare.start_worker(concurrency=1, worker_enable_remote_control=False)
    assert expired.when_cancelled(PATIENCE) == "abort"
    running = gated.delay("running")
    probe.noted("running")
    behind_it = record.delay("behind it")
    assert (behind_it.cancel(), running.cancel()) == ("cancelled", "requested")
    assert running.when_cancelled(PATIENCE) == "abort"
    record.delay("last").get(PATIENCE)
    assert probe.notes("record") == ["last"]


def test_an_old_attempts_success_changes_nothing_once_the_task_is_cancelled(bare):
    by_hand.report_for_duty()
    handle = echo.apply_async(link=record.s())
    dependent, claim = echo.apply_async(after=handle), by_hand.claim(handle)
    handle.cancel()
    by_hand.halt(claim)
    events = list(vega.subscribe(follow=False))
    bare.take_messages()
    by_hand.succeed(claim, "late")
    assert (verdict(handle), handle.snapshot().data) == (("cancelled", "abort", handle.id), None)
    assert dependent.snapshot().reason == "dep-failure"
    assert (list(vega.subscribe(follow=False)), bare.take_messages()) == (events, [])


def test_clear_takes_what_has_not_started_in_one_queue(site):
    running, done = gated.apply_async(["running"], key="k"), echo.delay()
    delegating = delegates.delay("inner")
    probe.noted("running"), probe.noted("inner"), probe.noted("inner's other child")
    done.get(PATIENCE), reaches(delegating, "parked:deps")
    timed = later()
    taken = [timed, record.apply_async(after=running), record.apply_async(key="k"), later(parent=timed, after=timed)]
    elsewhere = echo.apply_async(queue="unserved")
    dependent, child = (echo.apply_async(queue="unserved", **{how: timed}) for how in ("after", "parent"))
    join = vega.wait_all([running])
    assert (vega.clear("celery"), vega.clear("celery"), vega.clear("unheard-of")) == (4, 0, 0)
    assert [verdict(it)[:2] for it in taken] == [("cancelled", "queue-clear")] * 4
    assert [it.snapshot().reason for it in (elsewhere, dependent, child)] == [None, "dep-failure", "parent"]
    probe.release("running", "inner")
    assert (join.get(PATIENCE), delegating.get(PATIENCE), probe.notes("record")) == (["running"], "inner", [])


def test_clear_takes_a_long_queue_and_its_messages_start_nothing(bare):
    join, single = vega.map(record, range(1100)), record.delay("single")
    assert vega.clear("celery") == 1101
    assert (join.snapshot().state, single.snapshot().reason) == ("error", "queue-clear")
    bare.start_worker(concurrency=1)
    record.delay("last").get(PATIENCE)
    assert probe.notes("record") == ["last"]


def test_clearing_the_queue_of_a_then_leaves_a_join_whose_branches_have_begun(site):
    join = vega.wait_all([gated.s("branch")], then=echo.s().set(queue="invoices"))
    probe.noted("branch")
    assert vega.clear("invoices") == 0
    assert join.snapshot().state == "parked:deps"
