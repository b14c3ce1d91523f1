"""What holds a join back or hurries it: gates, deadlines and backups. Also joins that stay open."""

from datetime import timedelta

import pytest

from tests.support import PATIENCE, path, probe, task, until, vega
from tests.support.joined import WIDE, child, children, counted, failure_of, plain, redundant, states, stopped
from tests.support.stock import die, echo, fail, gated, record
from vega_celery import Aborted, KeyHeld, current_context


@task
def by_attempt(name, fails=(), heed=True):
    """Each attempt waits for a gate of its own."""
    attempt = current_context().attempt
    probe.note(name, attempt)
    try:
        probe.hold(f"{name}{attempt}", heed)
    except Aborted:
        probe.note(f"{name}-aborted", attempt)
        raise
    if attempt in fails:
        raise ValueError(f"attempt {attempt}")
    return attempt


@task
def opens_and_dies():
    with vega.open_join(then=echo.s()) as join:
        join.add(record.s(1))
        join.add(record.s(1))
        die("opener")
        join.add(record.s(2))
    return join


def past(seconds):
    """Returns once the workers have seen that much time go by."""
    echo.apply_async(countdown=seconds).get(PATIENCE)


@pytest.mark.parametrize("width", [2, WIDE])
@pytest.mark.parametrize(("gate", "parked"), [("after", "parked:deps"), ("key", "parked:coordinator")])
def test_branches_stay_idle_until_the_gate_opens(site, gate, parked, width):
    first = gated.apply_async(["first"], key="k")
    join = vega.wait_all([echo.s(n) for n in range(width)], **{gate: first if gate == "after" else "k"})
    assert (join.snapshot().state, set(states(join))) == (parked, {"idle"})
    probe.release("first")
    assert join.get(PATIENCE) == list(range(width))


@pytest.mark.parametrize("width", [2, WIDE])
def test_countdown_gates_the_whole_join(site, width):
    waiting = vega.map(echo, range(width), countdown=600)
    join = vega.map(echo, range(width), then=echo.s(), countdown=0.2)
    due = join.snapshot().due_at or join.snapshot().created_at + timedelta(seconds=0.199)
    assert join.get(PATIENCE) == list(range(width))
    assert min(it.started_at for it in children(join)) >= due
    assert set(states(waiting)) == {"idle"}


@pytest.mark.parametrize("width", [2, WIDE])
def test_gate_that_fails_cancels_the_join_and_its_branches(site, width):
    join = vega.map(record, range(width), after=gated.delay("first", fails=True))
    probe.release("first")
    assert join.when_cancelled(PATIENCE) == "dep-failure"
    assert {(it.reason, it.attempt) for it in children(join)} == {("parent", 0)}
    counted(join, 0, width, 0)


def test_gated_join_does_not_fire_on_borrowed_or_no_branches(site):
    done, first = echo.delay(1), gated.delay("first")
    done.get(PATIENCE)
    joins = [vega.wait_all(branches, after=first) for branches in ([done], [])]
    assert [join.snapshot().state for join in joins] == ["parked:deps"] * 2
    probe.release("first")
    assert [join.get(PATIENCE) for join in joins] == [[1], []]


def test_join_holds_its_key_through_then(site):
    join = vega.wait_all([echo.s("then")], then=gated.si("then"), key="k")
    follower = echo.apply_async([1], key="k")
    probe.noted("then")
    assert follower.snapshot().state == "parked:coordinator"
    probe.release("then")
    assert (follower.get(PATIENCE), join.get(PATIENCE)) == (1, "then")


def test_key_policies_apply_to_a_whole_join(site):
    first = vega.wait_all([gated.s("a")], key="k")
    assert vega.wait_all([record.s()], key="k", on_conflict="share").id == first.id
    with pytest.raises(KeyHeld):
        vega.wait_all([record.s()], key="k", on_conflict="raise")
    dropped = vega.wait_all([record.s()], key="k", on_conflict="drop")
    assert (dropped.snapshot().reason, states(dropped)) == ("dedupe", ["cancelled"])
    assert vega.wait_all([echo.s(2)], key="k", on_conflict="replace").get(PATIENCE) == [2]
    assert (first.snapshot().reason, states(first), probe.notes("record")) == ("dedupe", ["cancelled"], [])


def test_deadline_fails_the_join_and_cancels_what_is_unfinished(site):
    join = vega.wait_all([gated.s("a"), echo.s().set(countdown=600)], then=record.s(), deadline=timedelta(seconds=0.1))
    assert [isinstance(it.error, TimeoutError) for it in failure_of(join).failures] == [True, True]
    assert [it.reason for it in children(stopped(join))] == ["parent", "parent"]
    assert probe.notes("record") == []


def test_deadline_with_tolerate_fires_with_what_has_come_back(site):
    back = echo.delay(1)
    back.get(PATIENCE)
    join = vega.wait_all({"back": back, "slow": gated.s("a")}, then=echo.s(), tolerate=1, deadline=0.1)
    value = join.get(PATIENCE)
    assert (value["back"], isinstance(value["slow"].error, TimeoutError)) == (1, True)
    assert child(join, 0).when_cancelled(PATIENCE) == "parent"


def test_deadline_ends_a_wait_n_that_is_short_of_successes(site):
    back = echo.delay(1)
    back.get(PATIENCE)
    assert [it.branch for it in failure_of(vega.wait_n(2, [back, gated.s("a")], deadline=0.1)).failures] == [1]


def test_deadline_covers_neither_the_gate_nor_then(site):
    done, first = echo.delay("then"), gated.delay("first")
    done.get(PATIENCE)
    join = vega.wait_one([done], then=gated.s(), after=first, deadline=0.05)
    for name in ("first", "then"):
        probe.noted(name)
        past(0.1)
        probe.release(name)
    assert join.get(PATIENCE) == "then"


@pytest.mark.parametrize("winner", [1, 2])
def test_first_success_of_a_branch_and_its_backup_aborts_the_other(site, winner):
    join = vega.wait_all([by_attempt.s("a")], then=record.s(), backup_after=0.05)
    assert sorted(probe.noted("a", 2)) == [1, 2]
    probe.release(f"a{winner}")
    assert join.get(PATIENCE) == [winner]
    assert probe.noted("a-aborted") == [3 - winner]
    assert (states(join), probe.notes("record")) == (["success"], [[winner]])


@pytest.mark.parametrize(("fails", "value"), [([1], 2), ([1, 2], "ValueError('attempt 2')")])
def test_backed_up_branch_fails_only_when_both_attempts_have(site, fails, value):
    join = vega.wait_all([by_attempt.s("a", fails)], tolerate=1, backup_after=0.05)
    probe.noted("a", 2)
    probe.release("a1")
    until(lambda: any(event.type == "task:attempt-dropped" for event in child(join, 0).events()))
    past(0.1)
    probe.release("a2")
    assert (plain(join.get(PATIENCE)), len(probe.notes("a"))) == ([value], 2)


def test_outcome_of_the_attempt_that_lost_is_stale(site):
    join = vega.wait_all([by_attempt.s("a", heed=False), gated.s("b").set(countdown=600)], backup_after=0.05)
    probe.noted("a", 2)
    probe.release("a2")
    counted(join, 1, 0, 1)
    probe.release("a1")
    assert until(lambda: redundant(join)) == [("stale", child(join, 0).id)]
    counted(join, 1, 0, 1)
    assert children(join)[0].data == 2


def test_cancel_aborts_a_branch_and_its_backup(site):
    join = vega.wait_all([by_attempt.s("a")], backup_after=0.05)
    probe.noted("a", 2)
    join.cancel()
    assert (sorted(probe.noted("a-aborted", 2)), states(stopped(join))) == ([1, 2], ["cancelled"])


def test_backup_of_a_chains_step_gets_the_same_value(site):
    join = vega.wait_all([echo.s("a") | by_attempt.s()], backup_after=0.05)
    probe.noted("a", 2)
    probe.release("a2")
    assert join.get(PATIENCE) == [2]


def test_open_join_takes_branches_while_earlier_ones_run(site):
    with vega.open_join(then=record.s()) as join:
        assert join.add(echo.s(1)).get(PATIENCE) == 1
        assert join.snapshot().state == "parked:deps"
        join.add(echo.delay(2))
        join.add(gated.s("c") | echo.s())
        join.add(vega.wait_all.s([echo.s(4)]))
    probe.release("c")
    assert join.get(PATIENCE) == [1, 2, "c", [4]]
    assert len(probe.notes("record")) == 1
    with pytest.raises(ValueError, match="closed"):
        join.add(echo.s())


def test_open_join_fires_when_sealed_if_all_has_ended(site):
    with vega.open_join(tolerate=1) as join:
        join.add(echo.s(1), name="good")
        join.add(fail.s("no"), name="bad")
        counted(join, 1, 1, 0)
    assert plain(join.snapshot().data) == {"good": 1, "bad": "ValueError('no')"}
    with vega.open_join() as empty:
        pass
    assert empty.get(PATIENCE) == []


def test_open_join_whose_block_raises_is_orphaned(site):
    with pytest.raises(KeyError), vega.open_join(then=record.s()) as join:
        branch = join.add(gated.s("a"))
        raise KeyError
    assert (join.snapshot().reason, branch.when_cancelled(PATIENCE)) == ("orphaned-intent", "parent")


def test_open_join_survives_its_tasks_recovery(site):
    opener = opens_and_dies.delay()
    assert opener.get(PATIENCE) == [1, 1, 2]
    assert (sorted(probe.notes("record")), len(children(opener))) == ([1, 1, 2], 1)


def test_gate_holds_back_the_branches_of_an_open_join(site):
    with vega.open_join(after=gated.delay("first")) as join:
        early = join.add(echo.s(1))
        assert early.snapshot().state == "idle"
        probe.release("first")
        early.get(PATIENCE)
        join.add(echo.s(2))
    assert join.get(PATIENCE) == [1, 2]


@pytest.mark.parametrize("how", ["deadline", "cancel", "failure"])
def test_branch_added_to_a_decided_open_join_never_runs(site, how):
    with vega.open_join(cancel_rest=True, deadline=0.05 if how == "deadline" else None) as join:
        if how == "cancel":
            join.cancel()
        elif how == "failure":
            join.add(fail.s())
        until(join.ready)
        late = join.add(record.s())
    assert (path(late), late.snapshot().reason) == (["idle", "cancelled"], "parent")
