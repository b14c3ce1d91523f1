"""What `delay` and `apply_async` take, and what becomes of it."""

import os
import signal
import uuid
from datetime import datetime, timedelta, timezone
from unittest.mock import ANY

import pytest

from tests.support import PATIENCE, path, probe, reaches, task, until, vega
from tests.support.stock import add, echo, fail, gated, record
from vega_celery import Handle, current_context

WORKER = ("--queues", "celery,side")


@task
def reads_meta():
    return current_context().meta


@task
def starts(how):
    return {
        "plainly": lambda: echo.delay(),
        "by signature": lambda: echo.s().delay(),
        "detached": lambda: echo.apply_async(parent=None),
        "detached by signature": lambda: echo.s().set(parent=None).delay(),
    }[how]().id


@task(tracked=False)
def starts_untracked():
    probe.note("started", echo.delay().id)


@task
def starts_twins():
    return [record.delay("same").id for _ in range(2)]


@task(bind=True)
def notes_request(self, first_time=None):
    request = self.request
    probe.note(
        "request",
        {
            "queue": request.delivery_info["routing_key"],
            "priority": request.delivery_info["priority"],
            "tenant": request.headers["tenant"],
            "expires": request.expires,
            "timelimit": request.timelimit,
            "shadow": request.shadow,
            "transport": request.properties.get("MessageGroupId"),
            "meta": current_context().meta,
        },
    )
    if current_context().attempt == 1 and first_time == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if current_context().attempt == 1 and first_time == "retries":
        raise self.retry(countdown=0.01)


@task(bind=True)
def retries_in_an_hour(self):
    raise self.retry(countdown=3600)


@task
def returns_handle_of(task_id):
    return vega.handle(task_id)


@task
def returns_its_own_dependent():
    return echo.apply_async(after=current_context().id)


@task(ignore_result=True)
def is_ignored():
    return "unwanted"


def test_a_task_is_queued_and_sent_with_no_worker_up(bare):
    handle = add.delay(1, other=2)
    assert isinstance(handle, Handle)
    assert (handle.snapshot().state, vega.handle(handle.id).state) == ("queued", "PENDING")
    (message,) = bare.take_messages()
    assert (message.headers["id"], message.headers["task"]) == (handle.id, "stock.add")
    assert message.decode()[:2] == [[1], {"other": 2}]


@pytest.mark.parametrize("meta", [{"user": [1, None, "é"]}, 0, False, "", [], "nul \0 and \ud800", 2**70])
def test_meta_is_any_json_value(site, meta):
    handle = reads_meta.apply_async(meta=meta)
    assert repr(handle.get(PATIENCE)) == repr(handle.snapshot().meta) == repr(meta)


@pytest.mark.parametrize("label", ["Order №7 🛒", "nul \0 and \ud800", "100% 'quoted' :name", ""])
def test_a_label_stays_the_text_it_was(site, label):
    handle = echo.apply_async(label=label)
    assert handle.snapshot().label == label
    assert [snapshot.id for snapshot in vega.find(label=label)] == [handle.id]


@pytest.mark.parametrize("task_id", ["order/7?a=%s", "заказ 🛒", "it's {a,b}\\\n\"", "NULL", "007", " ", "🛒" * 512])
def test_an_id_is_any_string(site, task_id):
    handle = gated.apply_async(["a"], task_id=task_id)
    child = echo.apply_async([1], parent=task_id, after=task_id)
    probe.release("a")
    assert (handle.get(PATIENCE), child.get(PATIENCE)) == ("a", 1)
    assert vega.handle(task_id).tree().children[0].snapshot.root_id == task_id


def test_an_id_may_be_a_uuid(site):
    task_id = uuid.uuid4()
    assert echo.apply_async(task_id=task_id).id == str(task_id)


def test_starting_an_id_again_gives_the_task_that_exists(site):
    first = gated.apply_async(["once", "first"], task_id="order-1", label="first")
    probe.noted("once")
    while_running = gated.apply_async(["once", "second"], task_id="order-1", label="second")
    probe.release("once")
    assert first.get(PATIENCE) == while_running.get(PATIENCE) == "first"
    assert fail.apply_async(task_id="order-1", after=first).get(PATIENCE) == "first"
    assert (probe.notes("once"), first.snapshot().label) == ([1], "first")
    assert path(first) == ["idle", "queued", "running", "success"]


def test_equal_calls_from_one_body_are_two_tasks(site):
    assert len(set(starts_twins.delay().get(PATIENCE))) == 2
    assert probe.noted("record", 2) == ["same", "same"]


def test_after_waits_for_every_handle_and_id(site):
    done, one, other = echo.delay(), gated.delay("one"), gated.delay("other")
    done.get(PATIENCE)
    handle = echo.apply_async([1], after=[done, one, other.id, one.id])
    probe.release("one")
    one.get(PATIENCE)
    assert handle.snapshot().state == "parked:deps"
    probe.release("other")
    assert handle.get(PATIENCE) == 1


def test_after_nothing_waits_for_nothing(site):
    assert echo.apply_async([1], after=[]).get(PATIENCE) == 1


def test_a_dependency_that_has_already_failed_cancels_at_the_call(site):
    failed, running = fail.delay(), gated.delay("a")
    reaches(failed, "error")
    snapshot = echo.apply_async(after=[running, failed]).snapshot()
    assert (snapshot.state, snapshot.reason, snapshot.cause_id) == ("cancelled", "dep-failure", failed.id)


def test_a_dependency_is_met_only_by_the_outcome_of_the_handle_it_returned(site):
    inner = gated.delay("inner")
    outer = returns_handle_of.delay(returns_handle_of.delay(inner.id).id)
    dependent = echo.apply_async([1], after=outer)
    reaches(outer, "parked:deps")
    assert dependent.snapshot().state == "parked:deps"
    probe.release("inner")
    assert (outer.get(PATIENCE), dependent.get(PATIENCE)) == ("inner", 1)


def test_a_returned_handle_that_has_ended_gives_its_outcome(site):
    done = echo.delay({"a": 1})
    done.get(PATIENCE)
    assert returns_handle_of.delay(done.id).get(PATIENCE) == {"a": 1}


def test_returning_a_handle_that_waits_for_the_task_is_an_error(site):
    handle = returns_its_own_dependent.delay()
    assert handle.id in str(reaches(handle, "error").error)


@pytest.mark.parametrize("how", ["plainly", "by signature", "detached", "detached by signature"])
def test_the_running_task_is_the_parent_unless_detached(site, how):
    root = echo.delay()
    starter = starts.apply_async([how], parent=root)
    child = vega.handle(starter.get(PATIENCE)).snapshot()
    assert (child.parent_id, child.root_id) == ((None, child.id) if "detached" in how else (starter.id, root.id))


def test_an_untracked_task_is_no_parent(site):
    starts_untracked.delay()
    assert vega.handle(probe.noted("started")[0]).snapshot().parent_id is None


@pytest.mark.parametrize("as_link", [False, True])
def test_the_options_work_in_a_signature(site, as_link):
    parent, first, label = echo.delay(), gated.delay("first"), f"signed {as_link}"
    signature = reads_meta.si().set(label=label, meta=[1], after=first, parent=parent, key="k", on_conflict="queue")
    echo.apply_async(link=signature) if as_link else signature.delay()
    (snapshot,) = until(lambda: vega.find(label=label))
    assert (snapshot.state, snapshot.parent_id, snapshot.key) == ("parked:deps", parent.id, "k")
    probe.release("first")
    assert vega.handle(snapshot.id).get(PATIENCE) == [1]


@pytest.mark.parametrize("detour", ["none", "after", "key", "countdown", "dies", "retries"])
def test_celerys_and_the_transports_options_survive(site, detour):
    expires = datetime(2100, 1, 1, tzinfo=timezone.utc)
    options = {"queue": "side", "priority": 3, "headers": {"tenant": "acme"}, "expires": expires, "meta": "kept"}
    options |= {"time_limit": 300, "soft_time_limit": 200, "shadow": "alias", "MessageGroupId": "orders"}
    blocker = gated.apply_async(["blocker"], key="k")
    waits = {"after": {"after": blocker}, "key": {"key": "k"}, "countdown": {"countdown": 0.05}}.get(detour, {})
    handle = notes_request.apply_async([detour], **options, **waits)
    probe.release("blocker")
    handle.get(PATIENCE)
    expected = {"queue": "side", "priority": 3, "tenant": "acme", "expires": expires.isoformat(), "meta": "kept"}
    expected |= {"timelimit": [300, 200], "shadow": "alias", "transport": "orders"}
    # Celery's `retry` is a new call, to which it copies only its own options.
    again = {"dies": [expected], "retries": [{**expected, "transport": ANY}]}.get(detour, [])
    assert probe.notes("request") == [expected, *again]
    assert handle.snapshot().queue == "side"


def test_an_ignored_result_is_not_stored(site):
    assert reaches(is_ignored.delay(), "success").data is None


@pytest.mark.parametrize("given", ["seconds", "timedelta", "eta", "eta in another zone"])
def test_a_long_wait_is_queued_in_sql_and_shows_when_it_is_due(bare, given):
    eta = datetime(2100, 1, 1, 12, tzinfo=timezone(timedelta(hours=9 if "zone" in given else 0)))
    wait = {"seconds": {"countdown": 3600}, "timedelta": {"countdown": timedelta(hours=1)}}.get(given, {"eta": eta})
    snapshot = echo.apply_async(**wait).snapshot()
    due = eta if "eta" in given else snapshot.created_at + timedelta(hours=1)
    assert snapshot.state == "queued"
    assert snapshot.due_at.timestamp() == pytest.approx(due.timestamp(), abs=0.001)
    assert bare.take_messages() == []


def test_a_countdown_runs_once_and_not_early(site):
    handle, far = record.apply_async(["due"], countdown=0.3), record.apply_async(["far"], countdown=3600)
    due_at = handle.snapshot().due_at
    assert reaches(handle, "success").started_at >= due_at
    assert (probe.notes("record"), path(handle)) == (["due"], ["idle", "queued", "running", "success"])
    assert far.snapshot().state == "queued"


def test_a_time_that_has_passed_is_due_at_once(site):
    assert echo.apply_async([1], eta=datetime(2000, 1, 1)).get(PATIENCE) == 1
    assert echo.apply_async([2], countdown=-5).get(PATIENCE) == 2


def test_a_countdown_outlasts_its_dependency(site):
    handle = echo.apply_async(after=echo.delay(), countdown=3600)
    snapshot = reaches(handle, "queued")
    assert (snapshot.due_at - snapshot.created_at).total_seconds() == pytest.approx(3600)


def test_a_retry_waits_in_sql(site):
    handle = retries_in_an_hour.delay()
    until(lambda: handle.state == "RETRY")
    snapshot = handle.snapshot()
    assert (snapshot.state, snapshot.attempt) == ("queued", 1)
    assert snapshot.due_at >= snapshot.started_at + timedelta(seconds=3599)
    assert site.sql("SELECT sent_at FROM vega_tasks WHERE id = :id", id=handle.id) == [(None,)]
    assert handle.cancel() == "cancelled"
