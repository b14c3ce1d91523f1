"""Steps, starts, waits and sleeps: each is made once, and gives the same answer in every replay."""

import builtins
import threading
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone
from unittest import mock

import pytest
from celery import Task, exceptions, signals
from kombu.exceptions import EncodeError
from sqlalchemy import event

from tests.support import probe
from tests.support.current import task, vega, workflow
from tests.support.stock import add, echo, fail, gated, record
from tests.support.waits import PATIENCE, path, reaches, until
from tests.workflows.bodies import do, effects, parked, work
from vega_celery import KeyHeld, TaskCancelled, WaitCycle, WaitTimeout, current_context
from vega_celery.store.connections import raw

MODULES = ["tests.workflows.bodies"]
CONF = {"vega_max_payload_bytes": 100_000}


@workflow
def order(name):
    ctx = current_context()
    probe.note("stretches", ctx.attempt)
    reserved = work.delay("reserve").get()
    charged = ctx.step(do, "charge")
    paid = vega.promise(name).get()
    ctx.sleep(0.05)
    return [reserved, charged, paid, vega.wait_all({"parcel": work.s("ship"), "sum": add.s(1, 2)}).get()]


def test_a_workflow_parks_goes_on_and_does_each_thing_once(site):
    handle = order.delay("paid")
    until(lambda: "charge" in effects() and handle.snapshot().state == "parked:deps")
    assert (handle.state, site.sql("SELECT worker_id FROM vega_tasks WHERE id = :id", id=handle.id)) == (
        "STARTED",
        [(None,)],
    )
    assert vega.promise("paid").resolve({"cents": 5900}) is True

    assert handle.get(PATIENCE) == ["reserve 1", "charge 1", {"cents": 5900}, {"parcel": "ship 1", "sum": 3}]
    assert effects() == ["reserve", "charge", "ship"]
    assert len(probe.notes("stretches")) >= 3
    assert (set(probe.notes("stretches")), handle.snapshot().attempt) == ({1}, 1)
    assert [child.snapshot.name for child in handle.tree().children] == ["bodies.work", "vega.wait_all"]


@workflow
def waits_for(name):
    return vega.promise(name).get()


def test_more_workflows_wait_than_there_are_processes(site):
    handles = [waits_for.delay("many") for _ in range(20)]
    for handle in handles:
        parked(handle)
    assert echo.delay("free").get(PATIENCE) == "free"
    vega.promise("many").resolve(1)
    assert [handle.get(PATIENCE) for handle in handles] == [1] * 20


@workflow
def parent_of_workflows(name):
    return [waits_for.delay(name).get(), vega.wait_all([waits_for.s(name)], then=doubles.s()).get()]


@workflow
def doubles(values):
    current_context().sleep(0.01)
    return add.delay(values[0], values[0])


def test_a_workflow_is_a_child_a_branch_and_a_then_and_may_return_a_handle(site):
    vega.promise("nested").resolve(4)
    assert parent_of_workflows.delay("nested").get(PATIENCE) == [4, 8]
    assert vega.map(doubles, [[item] for item in range(70)]).get(PATIENCE) == [2 * item for item in range(70)]


@task(ignore_result=True)
def modest():
    return "kept"


@workflow
def catches():
    seen = [modest.delay().get()]
    try:
        fail.delay("no stock").get()
    except ValueError as error:
        seen.append(str(error))
    cancelled = echo.apply_async(countdown=3600)
    cancelled.cancel()
    try:
        cancelled.get()
    except TaskCancelled as error:
        seen.append([error.reason, error.task_id == cancelled.id, cancelled.when_cancelled()])
    seen.append(repr(fail.delay("again").get(propagate=False)))
    current_context().sleep(0.01)
    return seen


def test_a_wait_gives_the_value_the_error_or_the_cancel(site):
    assert catches.delay().get(PATIENCE) == ["kept", "no stock", ["abort", True, "abort"], "ValueError('again')"]


@workflow
def impatient(timeout):
    child = gated.delay("slow")
    try:
        first = child.get(timeout=timedelta(seconds=timeout))
    except WaitTimeout as error:
        first = [isinstance(error, kind) for kind in (exceptions.TimeoutError, builtins.TimeoutError)]
    probe.note("first", first)
    second = child.get()
    current_context().sleep(0.01)
    return [first, second]


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_wait_that_timed_out_times_out_in_every_replay_and_leaves_its_task_alone(site, timeout):
    handle = impatient.delay(timeout)
    probe.noted("first")
    probe.release("slow")
    assert handle.get(PATIENCE) == [[True, True], "slow"]
    assert probe.notes("first")[1:] and all(first == [True, True] for first in probe.notes("first"))


def test_a_wait_that_ends_in_time_is_not_disturbed_by_its_timeout(site):
    handle = impatient.delay(3600)
    parked(handle)
    probe.release("slow")
    assert handle.get(PATIENCE) == ["slow", "slow"]


class Declined(Exception):
    pass


def decline(code):
    probe.note("effects", "decline")
    raise Declined(code)


@workflow
def copies():
    ctx = current_context()
    value = ctx.step(lambda: {1: (2, 3)})
    try:
        ctx.step(decline, code=51)
    except Declined as error:
        probe.note("seen", [repr(value), error.args, ctx.now().isoformat()])
    ctx.sleep(0.01)


def test_the_first_run_sees_what_a_replay_will(site):
    before = datetime.now(timezone.utc) - timedelta(seconds=1)
    copies.delay().get(PATIENCE)
    first, replayed = probe.notes("seen")
    assert first == replayed
    assert (first[:2], effects()) == (["{'1': [2, 3]}", [51]], ["decline"])
    assert before < datetime.fromisoformat(first[2]) < before + timedelta(seconds=2 * PATIENCE)


@workflow(autoretry_for=(Exception,), max_retries=2, default_retry_delay=0)
def unstorable(kind):
    def make():
        do("make")
        return threading.Lock() if kind == "lock" else "x" * 200_000

    current_context().step(make)


@pytest.mark.parametrize(
    ("kind", "error", "text"), [("lock", EncodeError, "step make cannot be stored"), ("large", ValueError, "vega_max")]
)
def test_a_step_whose_value_cannot_be_stored_fails_and_is_not_run_again(site, kind, error, text):
    handle = unstorable.delay(kind)
    with pytest.raises(error, match=text):
        handle.get(PATIENCE)
    assert (effects(), handle.snapshot().attempt) == (["make"], 3)


@workflow
def sleeps_until(seconds):
    ctx = current_context()
    began = ctx.now()
    ctx.sleep((began + timedelta(seconds=seconds)).astimezone(timezone(timedelta(hours=-5))))
    return (ctx.now() - began).total_seconds()


def test_a_sleep_until_a_moment_ends_no_earlier_and_one_that_is_past_does_not_park(site):
    assert sleeps_until.delay(0.3).get(PATIENCE) >= 0.3
    past = sleeps_until.delay(-60)
    past.get(PATIENCE)
    assert "parked:deps" not in path(past)


@workflow
def looks():
    child = gated.delay("looked at")
    mine = vega.promise("mine")
    seen = [child.ready(), child.state in ("PENDING", "STARTED"), child.snapshot().state.is_final, mine.resolve(1)]
    seen += [mine.resolve(2), mine.reject(ValueError()), echo.apply_async(countdown=3600).cancel()]
    probe.note("seen", seen)
    child.get()
    current_context().sleep(0.01)
    return [child.ready(), child.result, child.successful(), vega.handle(child.id).state, mine.get()]


def test_looks_at_a_handle_and_changes_to_it_are_recorded(site):
    handle = looks.delay()
    parked(handle)
    probe.release("looked at")
    assert handle.get(PATIENCE) == [True, "looked at", True, "SUCCESS", 1]
    assert probe.notes("seen") == [[False, True, False, True, False, False, "cancelled"]] * 3


@task(key="only", on_conflict="raise")
def exclusive():
    probe.hold("exclusive")


@workflow
def meets_a_held_key():
    try:
        exclusive.delay()
    except KeyHeld as error:
        error.holder.get()
        return error.holder.id


def test_a_start_that_was_refused_is_refused_in_every_replay(site):
    holder = exclusive.delay()
    handle = meets_a_held_key.delay()
    parked(handle)
    probe.release("exclusive")
    assert handle.get(PATIENCE) == holder.id
    assert handle.tree().children == []


class Hooked(Task):
    def apply_async(self, *args, **kwargs):
        probe.note("hooks", f"apply_async {self.name}")
        return super().apply_async(*args, **kwargs)

    def on_success(self, *_):
        probe.note("hooks", f"success {self.name}")

    def on_failure(self, *_):
        probe.note("hooks", "failure")

    def on_retry(self, *_):
        probe.note("hooks", "retry")


@task(base=Hooked, name="hooked")
def hooked():
    return 1


@signals.before_task_publish.connect(sender="hooked")
@signals.before_task_publish.connect(sender="hooked_branch")
def note_publish(sender=None, **_):
    probe.note("hooks", f"publish {sender}")


@task(name="hooked_branch")
def hooked_branch():
    return 1


@workflow(base=Hooked, name="unwinds", autoretry_for=(Exception,))
def unwinds():
    ctx = current_context()
    hooked.delay().get()
    vega.wait_all([hooked_branch.s()])
    try:
        vega.promise("unwinds").get()
    except BaseException:
        for call in (lambda: work.delay("start"), lambda: ctx.step(do, "step"), lambda: ctx.sleep(0)):
            try:
                call()
            except BaseException as again:
                probe.note("again", isinstance(again, Exception))
        raise ValueError("ignored") from None
    return "done"


def test_after_a_park_nothing_is_written_no_hook_fires_and_a_replayed_start_is_not_published(site):
    handle = unwinds.delay()
    assert probe.noted("again", 3) == [False] * 3
    reaches(handle, "parked:deps")
    vega.promise("unwinds").resolve()
    assert handle.get(PATIENCE) == "done"
    assert effects() == []
    assert sorted(probe.noted("hooks", 6)) == [
        "apply_async hooked",
        "apply_async unwinds",
        "publish hooked",
        "publish hooked_branch",
        "success hooked",
        "success unwinds",
    ]


@workflow
def swallows_its_park(name):
    try:
        return vega.promise(name).get()
    except BaseException:
        return "swallowed"


def test_what_a_body_returns_after_a_park_is_ignored(site):
    handle = swallows_its_park.delay("swallow")
    parked(handle)
    vega.promise("swallow").resolve("real")
    assert handle.get(PATIENCE) == "real"


@workflow
def in_blocks():
    with vega.scope("batch") as scope, vega.open_join(then=record.s()) as join:
        join.add(work.s("first"))
        borrowed = work.delay("in scope")
        vega.promise("blocks").get()
        join.add(borrowed)
        join.add(work.s("last")).get()
    scope.get()
    return join.get()


def test_an_open_scope_and_an_open_join_stay_open_across_a_park(site):
    handle = in_blocks.delay()
    parked(handle)
    until(lambda: len(effects()) == 2)
    (scope,) = handle.tree().children
    assert [scope.snapshot.state, scope.children[0].snapshot.state] == ["parked:deps"] * 2
    vega.promise("blocks").resolve()
    assert handle.get(PATIENCE) == ["first 1", "in scope 1", "last 1"]
    assert (sorted(effects()), len(probe.notes("record"))) == (["first", "in scope", "last"], 1)


@workflow(soft_time_limit=1, time_limit=2)
def outlasts_its_limits():
    current_context().sleep(2.2)
    return "in time"


def test_time_limits_cover_one_stretch_and_an_expiry_only_the_first(site):
    assert outlasts_its_limits.apply_async(expires=2).get(PATIENCE) == "in time"


@workflow
def slow_branch():
    probe.note("stretches")
    probe.hold("branch")


def test_a_workflow_gets_no_backup(site):
    join = vega.wait_all([slow_branch.s(), gated.s("plain")], backup_after=0.05)
    probe.noted("stretches")
    probe.noted("plain", 2)
    branch = join.tree().children[0].snapshot
    until(lambda: site.sql("SELECT backup_after FROM vega_tasks WHERE id = :id", id=branch.id) == [(None,)])
    probe.release("branch", "plain")
    join.get(PATIENCE)
    assert (len(probe.notes("stretches")), vega.handle(branch.id).snapshot().attempt) == (1, 1)


@workflow
def starts_in_a_step():
    ctx = current_context()
    child_id = ctx.step(lambda: work.delay("inner").id)
    ctx.sleep(0.01)
    return vega.handle(child_id).get()


def test_a_start_inside_a_step_belongs_to_the_step(site):
    handle = starts_in_a_step.delay()
    assert handle.get(PATIENCE) == "inner 1"
    assert (effects(), len(handle.tree().children)) == (["inner"], 1)


@workflow
def waits_for_itself(how):
    if how == "key":
        return echo.apply_async(key="mine").get()
    if how == "block":
        with vega.scope() as scope:
            return scope.get()
    return vega.handle(current_context().id).get()


@pytest.mark.parametrize("how", ["key", "block", "id"])
def test_a_wait_that_could_never_end_fails_with_its_cycle(site, how):
    with pytest.raises(WaitCycle):
        waits_for_itself.apply_async([how], key="mine").get(PATIENCE)


@workflow(key="one at a time")
def keyed_wait(name):
    probe.note("began", name)
    return vega.promise(name).get()


def test_a_parked_workflow_keeps_its_key(site):
    first = keyed_wait.delay("key 1")
    parked(first)
    second = keyed_wait.delay("key 2")
    assert second.snapshot().state == "parked:coordinator"
    for name in ("key 2", "key 1"):
        vega.promise(name).resolve(name)
    assert [first.get(PATIENCE), second.get(PATIENCE)] == ["key 1", "key 2"]
    assert probe.notes("began") == ["key 1", "key 1", "key 2"]


@workflow
def uses_others(task_id, name):
    other = vega.handle(task_id)
    child = echo.delay("child")
    promise = vega.promise(name)
    vega.promise(f"{name} go").get()
    return [other.get(), child.get(), promise.get()]


def test_nothing_that_a_live_run_needs_is_pruned_or_forgotten(site):
    other = echo.delay("other")
    other.get(PATIENCE)
    vega.promise("needed").resolve("promised")
    vega.promise("needed").get(PATIENCE)
    handle = uses_others.delay(other.id, "needed")
    parked(handle)
    child = vega.handle(handle.tree().children[0].snapshot.id)
    child.get(PATIENCE)
    for needed in (other, child, vega.promise("needed")):
        needed.forget()
    vega.prune(0)
    vega.promise("needed go").resolve()
    assert handle.get(PATIENCE) == ["other", "child", "promised"]

    until(lambda: vega.prune(0) == 0 and not handle.exists())
    assert site.sql("SELECT * FROM vega_steps WHERE task_id = :id", id=handle.id) == []


@task
def nothing():
    pass


class Counted(Task):
    """Counts statements from before the record is read, also those that go straight to PostgreSQL's driver."""

    def before_start(self, *_):
        self.request.statements = made = []
        thread = threading.get_ident()

        def note(*_):
            if threading.get_ident() == thread:
                made.append(None)

        engine, send = vega.runtime.database.engine, raw.last_result
        self.request.counting = counting = ExitStack()
        counting.enter_context(mock.patch.object(raw, "last_result", lambda *given: note() or send(*given)))
        event.listen(engine, "before_cursor_execute", note)
        counting.callback(event.remove, engine, "before_cursor_execute", note)


@workflow(base=Counted, bind=True)
def counts_to(self, number, name):
    ctx = current_context()
    for each in range(number):
        ctx.step(int, each)
        nothing.delay().ready()
        vega.promise(f"{name} {each}").resolve()
        nothing.apply_async(after=vega.promise(f"{name} {each} after"))
        with vega.scope():
            ctx.now()
    try:
        return vega.promise(name).get()
    finally:
        self.request.counting.close()
        probe.note("statements", len(self.request.statements))


def test_a_replay_reads_its_record_in_a_fixed_number_of_statements(site):
    def statements_of_a_replay(number):
        handle = counts_to.delay(number, f"go {number}")
        parked(handle)
        vega.promise(f"go {number}").resolve(number)
        assert handle.get(PATIENCE) == number
        return probe.notes("statements")[-1]

    assert 0 < statements_of_a_replay(1) == statements_of_a_replay(12)
