"""`vega_runtime` honours flow control under `advance()`. Eager mode honours only a pause."""

from dataclasses import replace

import pytest
from celery import Celery, chain

from tests.flow.floor import HELD, HOUR, state
from tests.support.joined import WIDE
from vega_celery import Vega, current_context

app = Celery("inline flow", broker="memory://", backend="cache+memory://", set_as_current=False)
vega = Vega(app, "sqlite:////no/such/folder/store.sqlite3")
ran = []


@vega.task
def note(value=None):
    ran.append(value)


@vega.task(throttle="2/h")
def limited(value):
    ran.append(value)


@vega.task(fair_key="{tenant}")
def serve(tenant):
    ran.append(tenant)


@vega.task(bind=True, throttle="9/s", throttle_key="{account}")
def stubborn(self, account):
    ran.append(account)
    if self.request.retries < 2:
        raise self.retry(args=[f"{account}+"], countdown=0)


@vega.task(bind=True, fair_key="mover")
def moves(self):
    ran.append(self.request.delivery_info["routing_key"])
    if not self.request.retries:
        raise self.retry(queue="other", countdown=0)


@vega.workflow(throttle="1/h")
def napper(name):
    for _ in range(2):
        current_context().sleep(60)
    return name


@pytest.fixture
def runtime(vega_runtime):
    ran.clear()
    yield vega_runtime
    assert vega.check() == []


@pytest.fixture
def eager(monkeypatch):
    ran.clear()
    monkeypatch.setitem(app.conf, "task_always_eager", True)
    yield
    vega.unpause("celery")
    assert vega.check() == []


def test_a_throttle_follows_advance(runtime):
    handles = [limited.delay(number) for number in range(5)]
    assert (runtime.drain(), state(handles[2])) == (2, HELD)
    assert [runtime.advance(seconds) for seconds in (3000, 601, 3000, 601)] == [0, 2, 0, 1]
    assert ran == [0, 1, 2, 3, 4]


def test_one_advance_covers_several_periods_and_no_more(runtime):
    vega.map(limited, range(WIDE))
    assert runtime.advance(3.5 * HOUR) == 8
    assert runtime.advance(0.6 * HOUR) == 2


def test_a_deadline_comes_in_its_place_among_the_periods(runtime):
    join = vega.map(limited, range(9), deadline=1.5 * HOUR)
    assert (runtime.advance(10 * HOUR), state(join)) == (4, "error")


def test_a_task_that_expires_while_it_is_throttled_is_cancelled(runtime):
    handles = [limited.apply_async([number], expires=60) for number in range(4)]
    limited.delay("fresh")
    runtime.advance(HOUR)
    assert (ran, state(handles[3])) == ([0, 1, "fresh"], "cancelled")


def test_a_retry_keeps_the_rate_and_the_key_of_its_call(runtime):
    stubborn.apply_async(["a"], throttle="1/h")
    assert [runtime.drain(), runtime.advance(60), runtime.advance(HOUR), runtime.advance(HOUR)] == [1, 0, 1, 1]
    assert ran == ["a", "a+", "a++"]


def test_a_retry_in_another_queue_obeys_that_queues_pause(runtime):
    vega.pause("other")
    handle = moves.delay()
    runtime.advance(60)
    assert (ran, state(handle)) == (["celery"], HELD)
    vega.unpause("other")
    runtime.drain()
    assert ran == ["celery", "other"]


def test_a_change_to_the_decorator_applies_only_to_later_calls(runtime, monkeypatch):
    for _ in range(3):
        limited.delay("old")
    monkeypatch.setattr(limited, "vega_options", replace(limited.vega_options, throttle=None))
    limited.delay("new")
    runtime.drain()
    assert ran == ["old", "old", "new"]


def test_a_workflows_wake_ups_do_not_count(runtime):
    first, second = napper.delay("first"), napper.delay("second")
    runtime.advance(200)
    assert (first.get(), state(second)) == ("first", HELD)
    runtime.advance(HOUR)
    assert second.get() == "second"


def test_fair_keys_take_turns(runtime):
    for tenant in "aaaaabb":
        serve.delay(tenant)
    assert runtime.drain() == 7
    assert "".join(ran) == "aababaa"


def test_a_link_and_the_later_steps_of_a_chain_inherit_no_fair_key(runtime):
    serve.apply_async(["a"], link=note.s())
    chain(serve.s("a"), note.s()).delay()
    assert runtime.drain() == 4
    keys = vega.runtime.database.run(lambda it: it.exec_driver_sql("SELECT name, fair_key FROM vega_tasks").all())
    assert {key for name, key in keys if name == note.name} == {None}


def test_a_task_that_was_queued_before_a_pause_keeps_its_link(runtime):
    note.apply_async(["first"], link=note.si("link"))
    vega.pause("celery")
    runtime.drain()
    assert ran == []
    vega.unpause("celery")
    runtime.drain()
    assert ran == ["first", "link"]


def test_a_pause_holds_however_much_time_passes(runtime):
    early = note.delay("early")
    vega.pause("celery")
    note.apply_async(["due"], countdown=60), limited.delay("limited"), vega.map(note, range(WIDE))
    note.apply_async(["elsewhere"], queue="other")
    assert (runtime.advance(10 * HOUR), ran, state(early)) == (1, ["elsewhere"], HELD)
    vega.unpause("celery")
    assert runtime.drain() == WIDE + 3


def test_time_that_passes_in_a_pause_saves_up_no_burst(runtime):
    vega.map(limited, range(9))
    runtime.drain()
    vega.pause("celery")
    assert runtime.advance(10 * HOUR) == 0
    vega.unpause("celery")
    assert runtime.drain() == 2


def test_eager_mode_ignores_throttles_and_fair_keys(eager):
    handles = [limited.delay(1) for _ in range(3)]
    handles += [serve.delay("a"), vega.map(limited, range(4), fair_key="a"), stubborn.delay("a")]
    assert {state(handle) for handle in handles} == {"success"}


def test_eager_mode_still_refuses_a_bad_rate(eager):
    with pytest.raises(ValueError, match="is no rate"):
        note.apply_async(throttle="0/s")


def test_eager_mode_honours_a_pause_and_runs_the_tasks_inside_unpause(eager):
    vega.pause("celery")
    handles = [note.delay("plain"), limited.delay("limited")]
    join = vega.map(note, range(3))
    assert ([state(handle) for handle in handles], ran) == ([HELD] * 2, [])
    vega.unpause("celery")
    assert (ran[:2], state(join)) == (["plain", "limited"], "success")


@vega.task(bind=True, throttle="9/s", throttle_key="crm", fair_key="old")
def refused(self, **options):
    if not self.request.retries:
        raise self.retry(countdown=0, **options)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"throttle": "1/h"}, ("1/h", "crm", "old")),
        ({"throttle": "2/h", "throttle_key": "spare"}, ("2/h", "spare", "old")),
        ({"throttle": None}, (None, None, "old")),
        ({"fair_key": "new"}, ("9/s", "crm", "new")),
    ],
)
def test_a_retry_can_be_given_another_rate_or_key(runtime, given, stored):
    handle = refused.delay(**given)
    runtime.advance(60)
    task = handle.snapshot()
    assert (task.throttle, task.throttle_key, task.fair_key) == stored
    assert state(handle) == (HELD if task.throttle == "1/h" else "success")


def test_a_retry_that_is_given_the_first_rate_has_the_default_key(runtime):
    handle = refused.apply_async(kwargs={"throttle": "1/h"}, throttle=None)
    runtime.drain()
    assert (handle.snapshot().throttle_key, state(handle)) == (refused.name, "success")
