"""Tasks with one key run one at a time, and each policy says what a newcomer does."""

import pytest

from tests.support import PATIENCE, path, probe, reaches, task, until, vega
from tests.support.joined import child, children, written
from tests.support.stock import add, die, echo, gated, record
from vega_celery import KeyHeld, current_context

CONF = {"vega_max_recoveries": 1}
POLICIES = ["queue", "drop", "replace", "latest", "share", "raise"]
WAITS = "parked:coordinator"


@task(key="sync-{domain}")
def sync(domain, full=False):
    probe.hold("sync")


@task(bind=True, key="{order[id]}-{region}", on_conflict="drop", autoretry_for=(OSError,))
def ships(self, order, region="eu"):
    probe.hold("ships")


@task(key=lambda user, urgent=False: None if urgent else f"user-{user}", key_limit=2)
def mails(user, urgent=False):
    probe.hold("mails")


@task(bind=True)
def retries_later(self):
    raise self.retry(countdown=600)


@task
def repeats(left, policy):
    probe.note("repeats", left)
    if left:
        successor = repeats.apply_async([left - 1, policy], key="loop", on_conflict=policy)
        probe.note("successor", successor.snapshot().state)


@task
def parents(how):
    kid = gated.delay("kid", heed=False)
    probe.hold("parent")
    if how == "fails":
        raise ValueError
    return kid if how == "returns it" else None


@task
def shares():
    probe.note("shared", gated.apply_async(["a"], key="k", on_conflict="share").id)
    probe.hold("sharer")


@task
def straggles():
    probe.note("straggles")
    probe.hold(f"attempt{current_context().attempt}", heed=False)


def holder(name="holder", **options):
    handle = gated.apply_async([name], options, key="k")
    probe.noted(name)
    return handle


def state(*handles):
    found = [handle.snapshot() for handle in handles]
    return [str(it.reason if it.state == "cancelled" else it.state) for it in found]


def test_queue_is_first_in_first_out_across_task_names(site):
    holder()
    waiters = [record.apply_async([number], key="k") for number in range(5)]
    assert state(*waiters) == [WAITS] * 5
    assert echo.apply_async([1], key="other").get(PATIENCE) == 1
    waiters[0].cancel(), waiters[2].cancel()
    assert state(waiters[1]) == [WAITS]
    probe.release("holder")
    waiters[-1].get(PATIENCE)
    assert probe.notes("record") == [1, 3, 4]
    assert path(waiters[1]) == ["idle", WAITS, "queued", "running", "success"]


def test_key_limit_allows_that_many(site):
    handles = [gated.apply_async([name], key="k", key_limit=2) for name in "abcd"]
    probe.noted("a"), probe.noted("b")
    assert state(*handles[2:]) == [WAITS] * 2
    probe.release("b")
    probe.noted("c")
    assert state(*handles) == ["running", "success", "running", WAITS]


def test_drop_cancels_the_newcomer(site):
    first = holder()
    dropped = record.apply_async(key="k", on_conflict="drop")
    assert (state(first, dropped), dropped.snapshot().cause_id) == (["running", "dedupe"], first.id)


def test_replace_starts_once_the_holder_has_stopped(site):
    first, waiter = holder(heed=False), record.apply_async(key="k")
    newcomer = echo.apply_async([1], key="k", on_conflict="replace")
    assert state(first, waiter, newcomer) == ["cancelling", "dedupe", WAITS]
    assert (first.snapshot().reason, first.snapshot().cause_id) == ("dedupe", newcomer.id)
    probe.release("holder")
    assert newcomer.get(PATIENCE) == 1


def test_latest_cancels_earlier_waiters_and_not_the_holder(site):
    first = holder()
    waiters = [record.apply_async([number], key="k", on_conflict="latest") for number in range(3)]
    assert state(first, *waiters) == ["running", "orphaned-intent", "orphaned-intent", WAITS]
    probe.release("holder")
    assert (waiters[-1].get(PATIENCE), probe.notes("record")) == (2, [2])


def test_share_gives_the_holder_only_under_its_own_name(site):
    first = holder()
    before = written(site)
    assert (gated.apply_async(["other"], key="k", on_conflict="share").id, written(site)) == (first.id, before)
    stranger = echo.apply_async([1], key="k", on_conflict="share")
    assert (state(stranger), echo.apply_async([2], key="k", on_conflict="share").id) == ([WAITS], stranger.id)


def test_shared_task_has_no_parent_and_outlives_whoever_started_it(site):
    sharer = shares.delay()
    shared = vega.handle(probe.noted("shared")[0])
    sharer.cancel()
    probe.release("a")
    assert (shared.get(PATIENCE), shared.snapshot().parent_id) == ("a", None)


def test_joins_share_one_branch(site):
    one, other = (vega.wait_all([gated.s("a").set(key="k", on_conflict="share")]) for _ in range(2))
    one.cancel()
    probe.release("a")
    assert (other.get(PATIENCE), probe.notes("a")) == (["a"], [1])


def test_raise_names_the_holder_and_writes_nothing(site):
    first = holder()
    before = written(site)
    with pytest.raises(KeyHeld, match="'k'") as raised:
        echo.apply_async(key="k", on_conflict="raise")
    assert (raised.value.holder.snapshot().id, written(site)) == (first.id, before)


@pytest.mark.parametrize("policy", POLICIES)
def test_free_key_starts_the_newcomer_and_is_free_again_when_it_ends(site, policy):
    for number in range(2):
        handle = echo.apply_async([number], key="k", on_conflict=policy)
        assert (handle.get(PATIENCE), path(handle)) == (number, ["idle", "queued", "running", "success"])


@pytest.mark.parametrize("policy", POLICIES)
def test_newcomer_queues_behind_a_holder_that_is_being_cancelled(site, policy):
    holder(heed=False).cancel()
    newcomer = gated.apply_async(["new"], key="k", on_conflict=policy)
    assert state(newcomer) == [WAITS]
    probe.release("holder", "new")
    assert newcomer.get(PATIENCE) == "new"


@pytest.mark.parametrize("policy", POLICIES)
def test_task_starts_its_own_successor(site, policy):
    repeats.apply_async([2, policy], key="loop", on_conflict=policy)
    assert (probe.noted("repeats", 3), probe.notes("successor")) == ([2, 1, 0], [WAITS] * 2)


def test_task_not_yet_due_blocks_nobody_under_queue(site):
    later = echo.apply_async(key="k", countdown=600)
    assert (echo.apply_async([1], key="k").get(PATIENCE), state(later)) == (1, ["queued"])


def test_task_that_falls_due_while_its_key_is_held_waits(site):
    holder()
    due = echo.apply_async([1], key="k", countdown=0.05)
    reaches(due, WAITS)
    probe.release("holder")
    assert due.get(PATIENCE) == 1


def test_task_not_yet_due_counts_for_the_other_policies(site):
    def start(policy):
        return echo.apply_async(key="k", on_conflict=policy, countdown=600)

    first = start("queue")
    assert (state(start("drop")), start("share").id) == (["dedupe"], first.id)
    with pytest.raises(KeyHeld):
        start("raise")
    second, third = start("replace"), start("latest")
    last = echo.apply_async([1], key="k", on_conflict="replace", countdown=0.05)
    assert (state(first, second, third), last.get(PATIENCE)) == (["dedupe", "orphaned-intent", "dedupe"], 1)


@pytest.mark.parametrize(("policy", "after"), [("drop", ["running", "dedupe"]), ("replace", ["dedupe", "success"])])
def test_conflicts_are_decided_once_after_is_met(site, policy, after):
    newcomer = echo.apply_async(key="k", on_conflict=policy, after=gated.delay("first"))
    first = gated.apply_async(["holder"], key="k", on_conflict="raise")
    probe.noted("holder")
    assert state(first, newcomer) == ["running", "parked:deps"]
    probe.release("first")
    until(newcomer.ready)
    assert state(first, newcomer) == after


def test_key_is_held_through_a_retry(site):
    first = retries_later.apply_async(key="k")
    until(lambda: path(first).count("queued") == 2)
    waiter = echo.apply_async([1], key="k")
    assert state(waiter) == [WAITS]
    first.cancel()
    assert waiter.get(PATIENCE) == 1


@pytest.mark.parametrize(("deaths", "end"), [(1, "success"), (2, "error")])
def test_key_is_held_through_recoveries_and_freed_by_the_last(site, deaths, end):
    gate = holder()
    first, waiter = die.apply_async(["a", deaths], key="k"), echo.apply_async(key="k")
    gate.cancel()
    assert reaches(waiter, "success").started_at >= reaches(first, end).finished_at


@pytest.mark.parametrize("how", ["fails", "is cancelled", "returns it"])
def test_key_is_held_until_the_holders_child_has_stopped(site, how):
    first, waiter = parents.apply_async([how], key="k"), echo.apply_async([1], key="k")
    probe.noted("kid")
    first.cancel() if how == "is cancelled" else probe.release("parent")
    reaches(first, "error", "cancelled", "parked:deps")
    assert state(waiter) == [WAITS]
    probe.release("kid")
    assert waiter.get(PATIENCE) == 1


def test_holder_that_succeeds_frees_the_key_while_its_child_runs_on(site):
    first = parents.apply_async(["succeeds"], key="k")
    probe.release("parent")
    assert echo.apply_async([1], key="k").get(PATIENCE) == 1
    reaches(child(first, 0), "running")


def test_join_holds_its_key_until_the_losers_that_it_cancelled_have_stopped(site):
    join = vega.wait_one([gated.s("loser", heed=False), gated.s("winner")], cancel_rest=True, key="k")
    waiter = echo.apply_async([1], key="k")
    probe.noted("loser")
    probe.release("winner")
    assert (join.get(PATIENCE), state(waiter)) == ("winner", [WAITS])
    probe.release("loser")
    assert waiter.get(PATIENCE) == 1


def test_backup_does_not_let_two_bodies_run_under_one_key(site):
    join = vega.wait_all([straggles.s().set(key="k")], backup_after=0.05)
    waiter = echo.apply_async(key="k")
    probe.noted("straggles")
    probe.release("attempt2")
    for _ in range(2):
        echo.apply_async(countdown=0.2).get(PATIENCE)
    assert (state(waiter), len(probe.notes("straggles"))) == ([WAITS], 1)
    probe.release("attempt1")
    assert (join.get(PATIENCE), waiter.get(PATIENCE)) == ([None], None)


def test_decorator_makes_the_key_from_the_arguments(site):
    handles = [sync.delay("a"), sync.delay(domain="a", full=True), sync.apply_async(["a"], key="{own}")]
    handles += [sync.apply_async(["a"], key=None), ships.delay({"id": 4}), ships.delay({"id": 4}, "eu")]
    handles += [mails.delay(1), mails.delay(1), mails.delay(1), mails.delay(1, urgent=True)]
    keys = ["sync-a", "sync-a", "{own}", None, "4-eu", "4-eu", "user-1", "user-1", "user-1", None]
    assert [handle.snapshot().key for handle in handles] == keys
    held_back = {at: found for at, found in enumerate(state(*handles)) if found not in ("queued", "running")}
    assert held_back == {1: WAITS, 5: "dedupe", 8: WAITS}
    assert [it.id for it in vega.find(key="sync-a", limit=2)] == [handles[1].id, handles[0].id]


def test_items_of_a_map_each_get_their_key(site):
    join = vega.map(sync, ["a", "b", "a"])
    assert [(it.key, it.state == WAITS) for it in children(join)] == [
        ("sync-a", False),
        ("sync-b", False),
        ("sync-a", True),
    ]
    probe.release("sync")
    assert join.get(PATIENCE) == [None] * 3


@pytest.mark.parametrize("key", ["x" * 10_000, "nul\0", "\ud800", "ключ'%"], ids=["long", "nul", "surrogate", "quote"])
def test_any_text_is_a_key(site, key):
    first = echo.apply_async(key=key, countdown=600)
    same, other = (echo.apply_async(key=it, on_conflict="drop", countdown=600) for it in (key, key + "2"))
    assert (state(same, other), vega.find(key=key)[-1].id) == (["dedupe", "queued"], first.id)


def test_second_chain_with_a_shared_first_step_goes_on_from_it(site):
    def submit(suffix):
        return (gated.s("a").set(key="k", on_conflict="share") | add.s(suffix)).delay()

    first, second = submit("!"), submit("?")
    probe.release("a")
    assert (first.get(PATIENCE), second.get(PATIENCE), probe.notes("a")) == ("a!", "a?", [1])


@pytest.mark.parametrize("policy", ["share", "raise"])
def test_policies_that_answer_at_the_call_are_refused_with_a_dependency(site, policy):
    first = gated.delay("first")
    with pytest.raises(ValueError, match="answered at the call"):
        echo.apply_async(key="refused", on_conflict=policy, after=first)
    assert vega.find(key="refused") == []
