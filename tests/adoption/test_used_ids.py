"""Under `vega_track`, a call with the id of a task that has ended runs again. A duplicate message still does not."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from uuid import uuid4

import pytest

from tests.adoption.apps import comes_to_rest
from tests.adoption.variants import BY_NAME, shared_site
from tests.support import PATIENCE, app, crashes, path, probe, reaches, task, until, vega
from tests.support.stock import echo, record, record_failed

CONF = BY_NAME
_shared_site = shared_site()


@task(tracked=False, name="legacy.export")
def export(value):
    probe.note("export", value)
    if probe.notes("export") == ["breaks"]:
        raise ValueError("it broke")
    return value


@task(tracked=False, name="legacy.spawns")
def spawns():
    record.delay("same", name="child")


@task(tracked=False, name="legacy.fails")
def fails():
    raise ValueError("it broke")


@task
def starts(task_id, value, dies=False):
    handle = export.apply_async([value], task_id=task_id)
    until(handle.ready)
    if dies:
        crashes.die_once("dies")
    return handle.result


@pytest.fixture
def used():
    return f"export-{uuid4()}"


def run(value, task_id, **options):
    handle = export.apply_async([value], task_id=task_id, **options)
    until(handle.ready)
    return handle


def earlier_run(label):
    (snapshot,) = vega.find(label=label)
    return vega.handle(snapshot.id)


@pytest.mark.parametrize("ending", ["success", "error", "cancelled"])
def test_the_id_names_the_new_run_and_the_ended_one_is_kept(site, used, ending):
    options = {"countdown": 3600} if ending == "cancelled" else {}
    first = export.apply_async(["breaks" if ending == "error" else 1], task_id=used, label=used, **options)
    if ending == "cancelled":
        first.cancel()
    reaches(first, ending)
    history = path(first)

    second = export.apply_async([2], task_id=used)
    assert (second.id, second.get(PATIENCE), vega.handle(used).result) == (used, 2, 2)
    assert (second.snapshot().attempt, path(second)) == (1, ["idle", "queued", "running", "success"])
    earlier = earlier_run(used)
    assert earlier.id != used
    assert (earlier.snapshot().state, path(earlier)) == (ending, history)


def test_an_id_may_be_used_many_times(site, used):
    assert [run(value, used).result for value in (1, 2, 2, 3)] == probe.notes("export") == [1, 2, 2, 3]


def test_on_a_vega_task_the_id_stays_an_idempotency_key(site, used):
    assert [record.apply_async([value], task_id=used).get(PATIENCE) for value in (1, 2)] == [1, 1]
    assert probe.notes("record") == [1]


def test_a_body_may_use_the_id_again(site, used):
    first = starts.delay(used, 1)
    assert first.get(PATIENCE) == 1
    second = starts.delay(used, 2)
    assert second.get(PATIENCE) == 2
    assert [[node.snapshot.data for node in it.tree().children] for it in (first, second)] == [[1], [2]]


@pytest.mark.parametrize("first", ["apply_async", "send_task"])
def test_send_task_may_use_the_id_again(site, used, first):
    if first == "send_task":
        app.send_task(export.name, [1], task_id=used)
    else:
        export.apply_async([1], task_id=used)
    assert export.AsyncResult(used).get(PATIENCE) == 1
    app.send_task(export.name, [2], task_id=used)
    assert probe.noted("export", 2) == [1, 2]
    assert vega.handle(used).get(PATIENCE) == 2


def test_its_children_and_links_run_again_too(site, used):
    for times in (1, 2):
        handle = spawns.apply_async(task_id=used, link=record.si("same", name="link") | record.s(name="next"))
        assert [len(probe.noted(name, times)) for name in ("child", "link", "next")] == [times] * 3
        comes_to_rest(site)
        assert len(handle.tree().children) == 1


def test_its_errbacks_run_again_too(site, used):
    for times in (1, 2):
        fails.apply_async(task_id=used, link_error=record_failed.s())
        assert probe.noted("errback", times) == [used] * times
        comes_to_rest(site)


def test_what_waits_for_the_id_waits_for_the_new_run(site, used):
    run("breaks", used)
    export.apply_async([2], task_id=used, queue="aside")
    dependent, join = echo.apply_async([3], after=used), vega.wait_all([vega.handle(used)])
    assert dependent.snapshot().state == "parked:deps"
    site.deliver(*site.take_messages("aside"))
    assert (dependent.get(PATIENCE), join.get(PATIENCE)) == (3, [2])


def message_of(site, value, task_id, is_plain):
    if is_plain:
        app.send_task(export.name, [value], task_id=task_id, queue="aside")
    else:
        export.apply_async([value], task_id=task_id, queue="aside")
    (message,) = site.take_messages("aside")
    return message


each_message = pytest.mark.parametrize("is_plain", [False, True], ids=["stamped", "plain"])


@each_message
def test_a_duplicate_message_is_dropped_after_the_end(site, used, is_plain):
    message = message_of(site, 1, used, is_plain)
    site.deliver(message)
    assert export.AsyncResult(used).get(PATIENCE) == 1
    site.deliver(message)
    probe.noted("skipped")
    assert probe.notes("export") == [1]


@each_message
def test_a_duplicate_of_the_earlier_run_is_dropped_before_and_after_the_new_run(site, used, is_plain):
    old = message_of(site, 1, used, is_plain)
    site.deliver(old)
    assert export.AsyncResult(used).get(PATIENCE) == 1
    new = message_of(site, 2, used, is_plain=False)
    site.deliver(old)
    probe.noted("skipped")
    site.deliver(new)
    assert vega.handle(used).get(PATIENCE) == 2
    site.deliver(old)
    probe.noted("skipped", 2)
    assert probe.notes("export") == [1, 2]


@pytest.mark.parametrize("earlier", [[], [1]], ids=["a new id", "a used id"])
def test_a_recovered_parent_does_not_run_it_again(site, used, earlier):
    for value in earlier:
        run(value, used)
    assert starts.delay(used, 2, dies=True).get(PATIENCE) == 2
    assert (probe.notes("export"), len(probe.notes("dies"))) == ([*earlier, 2], 2)


def test_the_earlier_run_can_be_resumed(site, used):
    run("breaks", used, label=used)
    assert run(2, used).result == 2
    earlier = earlier_run(used)
    resumed = earlier.resume()
    assert resumed.get(PATIENCE) == "breaks"
    assert (resumed.snapshot().resumed_from, vega.handle(used).result) == (earlier.id, 2)
    assert probe.notes("export") == ["breaks", 2, "breaks"]


def test_a_run_that_was_resumed_keeps_its_successor_when_its_id_is_used_again(site, used):
    resumed = run("breaks", used).resume()
    resumed.get(PATIENCE)
    assert run(2, used).result == 2
    earlier = vega.handle(resumed.snapshot().resumed_from).snapshot()
    assert (earlier.state, earlier.resumed_as, vega.handle(used).snapshot().resumed_as) == ("error", resumed.id, None)


def test_from_a_sender_with_no_vega_only_a_redelivery_is_a_duplicate(site, used):
    message = message_of(site, 1, used, is_plain=True)
    unnamed = {name: value for name, value in message.headers.items() if name != "vega_call"}
    for times in (1, 2):
        site.deliver(message, headers=unnamed)
        probe.noted("export", times)
        comes_to_rest(site)
    with site.app.connection_for_write() as connection:
        parts = {name: getattr(message, name) for name in ("content_type", "content_encoding")}
        delivery = {"delivery_info": {"redelivered": True}}
        connection.Producer().publish(message.body, "celery", headers=unnamed, **parts, **delivery)
    probe.noted("skipped")
    assert probe.notes("export") == [1, 1]


def test_of_calls_at_the_same_moment_one_takes_the_id(site, used):
    run(0, used)
    with ThreadPoolExecutor(6) as threads:
        call = partial(app.tasks[export.name].apply_async, task_id=used, queue="aside", label=used)
        assert {handle.id for handle in threads.map(lambda value: call([value]), range(1, 7))} == {used}
    assert (len(vega.find(label=used)), len(site.take_messages("aside"))) == (1, 1)


@task(tracked=False, name="legacy.reschedules", bind=True)
def reschedules(self, left):
    probe.note("export", left)
    if left:
        self.apply_async([left - 1], task_id=self.request.id)


def test_a_task_may_send_itself_again_under_its_own_id(site, used):
    reschedules.apply_async([2], task_id=used)
    assert probe.noted("export", 3) == [2, 1, 0]


def test_a_repeat_of_an_idempotent_call_sends_its_link_once_and_another_link_is_sent(site, used):
    for name in ("link", "link", "other"):
        record.apply_async([1], task_id=used, link=plain_note.s(name)).get(PATIENCE)
        probe.noted(name)
        comes_to_rest(site)
    assert [probe.notes(name) for name in ("record", "link", "other")] == [[1], [1], [1]]


@task(tracked=False)
def plain_note(value, name):
    probe.note(name, value)
