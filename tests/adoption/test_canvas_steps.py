"""No step of a canvas is lost: when it is sent again, answered by an existing task, or is a replacement."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from uuid import uuid4

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, ImproperlyConfigured

from tests.adoption.apps import backend_reaches, comes_to_rest
from tests.adoption.variants import BY_NAME, EVERY_STORE, each_way, either, in_both_ways, needs_backend, shared_site
from tests.support import PATIENCE, app, crashes, current, probe, reaches, task, vega
from tests.support.joined import stopped
from tests.support.stock import add, echo, gated, record

CONF = BY_NAME
_shared_site = shared_site(params=EVERY_STORE)


@in_both_ways()
def charge(amount):
    probe.note("charge", amount)
    return amount


@task(on_success=lambda *_: probe.note("passed on"))
def price(amount):
    """Its hook is called once its next step has been started."""
    return amount


@task(key="report-{name}", on_conflict="share")
def report(name, fails=False):
    return gated(name, fails=fails)


@in_both_ways(bind=True)
def replaces(self, replacement, catches=False):
    try:
        return self.replace(app.signature(replacement))
    except TypeError:
        if catches:
            return "caught"
        raise


@in_both_ways(bind=True)
def replaces_with_nothing(self):
    return self.replace(chain())


def charges(site, times):
    probe.noted("charge", times)
    comes_to_rest(site)
    return sorted(probe.notes("charge"))


@each_way
def test_a_chain_sent_three_times_in_turn_charges_three_times(site, way):
    checkout = price.s() | either(way, charge).s()
    for amount in (1, 2, 3):
        checkout.delay(amount)
        assert charges(site, amount) == [1, 2, 3][:amount]


@each_way
def test_a_chain_sent_three_times_at_once_charges_three_times(site, way):
    checkout = gated.s() | either(way, charge).s()
    for name in "abc":
        checkout.delay(name)
    probe.release(*"abc")
    assert charges(site, 3) == ["a", "b", "c"]


@each_way
def test_a_chain_sent_from_threads_charges_for_each(site, way):
    checkout = price.s() | either(way, charge).s()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(checkout.delay, range(8)))
    assert charges(site, 8) == list(range(8))


@each_way
def test_a_chain_that_was_sent_may_be_a_link_and_a_branch_many_times(site, way):
    checkout = price.s() | either(way, charge).s()
    checkout.delay(1)
    for amount in (2, 3):
        echo.apply_async([amount], link=checkout)
    for amount in (4, 5):
        vega.wait_all([echo.s(amount) | checkout])
    assert charges(site, 5) == [1, 2, 3, 4, 5]


def test_an_explicit_id_on_a_step_stays_an_idempotency_key(site):
    checkout = price.s() | either("decorated", charge).s().set(task_id=f"charge-{uuid4()}")
    for amount in (1, 2, 3):
        assert checkout.delay(amount).get(PATIENCE) == 1
    probe.noted("passed on", 3)
    assert charges(site, 1) == [1]


@each_way
@pytest.mark.parametrize("member", [lambda it: it.s(1), lambda it: price.s(1) | it.s()], ids=["tasks", "chains"])
def test_a_group_sent_twice_runs_twice(site, way, member):
    both = group(member(either(way, charge)), member(either(way, charge)))
    both.delay()
    both.delay()
    assert charges(site, 4) == [1] * 4


CHORDS = {
    "a task as its body": lambda last: chord([echo.s(1), echo.s(2)], last),
    "a chain as its body": lambda last: chord([echo.s(1), echo.s(2)], price.s() | last),
    "chains as its members": lambda last: chord([echo.s(1) | price.s(), echo.s(2) | price.s()], last),
    "inside a chain": lambda last: echo.s(0) | group(add.s(1), add.s(2)) | last,
}


@needs_backend
@each_way
@pytest.mark.parametrize("shape", CHORDS)
def test_a_chord_sent_twice_runs_twice(site, way, shape):
    canvas = CHORDS[shape](either(way, charge).s())
    for times in (1, 2):
        canvas.delay()
        assert charges(site, times) == [[1, 2]] * times


def answered_step(by, when, fails=False):
    """A signature for which a task exists. That task's gate and value are "a"."""
    if by == "share":
        existing, step = report.delay("a", fails), report.si("a")
    else:
        existing = gated.delay("a", fails=fails)
        step = gated.si("unused").set(task_id=existing.id)
    probe.noted("a")
    if when == "ended":
        probe.release("a")
        reaches(existing, "success", "error")
        comes_to_rest(current.site)
    return step


each_answer = pytest.mark.parametrize(("by", "when"), [("id", "ended"), ("id", "running"), ("share", "running")])
each_place = pytest.mark.parametrize("place", ["first", "middle", "last"])


def send_chain(step, place):
    """Returns once the step has been answered."""
    before, after = ([] if place == "first" else [price.s(1)]), ([] if place == "last" else [record.s()])
    result = chain(*before, step, *after).delay()
    if before:
        probe.noted("passed on")
    return result


@each_answer
@each_place
def test_a_chain_goes_on_from_the_task_that_answered_a_step(site, by, when, place):
    result = send_chain(answered_step(by, when).set(link=record.s(name="link")), place)
    probe.release("a")
    assert (result.get(PATIENCE), probe.noted("link")) == ("a", ["a"])
    comes_to_rest(site)
    assert [probe.notes(name) for name in ("a", "unused", "link")] == [[1], [], ["a"]]
    assert probe.notes("record") == ([] if place == "last" else ["a"])


@each_answer
@each_place
def test_a_chain_fails_with_the_task_that_answered_a_step(site, by, when, place):
    result = send_chain(answered_step(by, when, fails=True).on_error(record.si("called", name="errback")), place)
    probe.release("a")
    with pytest.raises(ValueError, match="a broke"):
        result.get(PATIENCE)
    probe.noted("errback")
    comes_to_rest(site)
    assert [probe.notes(name) for name in ("a", "errback", "record")] == [[1], ["called"], []]


@each_answer
def test_a_group_has_the_value_of_the_task_that_answered_a_member(site, by, when):
    result = group(answered_step(by, when), echo.s("b")).delay()
    probe.release("a")
    assert (result.get(PATIENCE), probe.notes("a")) == (["a", "b"], [1])


@needs_backend
@each_answer
def test_a_chord_counts_the_task_that_answered_a_member(site, by, when):
    step = answered_step(by, when)
    results = [chord([step.clone(), echo.s(other)], record.s()).delay() for other in "bc"]
    probe.release("a")
    assert [result.get(PATIENCE) for result in results] == [["a", "b"], ["a", "c"]]
    comes_to_rest(site)
    assert (probe.notes("a"), len(probe.notes("record"))) == ([1], 2)


@needs_backend
@each_answer
def test_a_chord_fails_with_the_task_that_answered_a_member(site, by, when):
    result = chord([answered_step(by, when, fails=True), echo.s("b")], record.s()).delay()
    probe.release("a")
    assert isinstance(backend_reaches(result, "FAILURE").result, ChordError)
    assert probe.notes("record") == []


@needs_backend
def test_two_members_of_one_chord_may_share_a_task(site):
    result = chord([report.si("a"), report.si("a")], echo.s()).delay()
    probe.release("a")
    assert result.get(PATIENCE) == ["a", "a"]


@each_way
def test_a_group_of_one_as_a_replacement_gives_a_list(site, way):
    assert (either(way, replaces).s(group([add.s(8, 8)])) | echo.s()).delay().get(PATIENCE) == [16]


@needs_backend
@each_way
def test_a_chain_that_ends_in_a_group_of_one_as_a_replacement_gives_a_list(site, way):
    replacement = echo.s(8) | add.s(8)
    replacement.tasks = [echo.s(8), group([add.s(8)])]  # `|` itself would take the group for its one task
    assert either(way, replaces).delay(replacement).get(PATIENCE) == [16]


@each_way
def test_an_empty_chain_as_a_replacement_is_refused_as_in_celery(site, way):
    with pytest.raises(ImproperlyConfigured, match="empty chain"):
        either(way, replaces_with_nothing).delay().get(PATIENCE)
    comes_to_rest(site)


UNSTARTABLE = {
    "task": lambda: add.s(1, 2, 3),
    "chain": lambda: add.s(1, 2, 3) | echo.s(),
    "group": lambda: group(add.s(1, 2, 3), add.s(1, 2, 3)),
}


@each_way
@pytest.mark.parametrize("shape", UNSTARTABLE)
def test_a_replacement_that_cannot_start_raises_in_the_body_and_leaves_nothing_parked(site, way, shape):
    failing, catching = (either(way, replaces).delay(UNSTARTABLE[shape](), catches) for catches in (False, True))
    with pytest.raises(TypeError, match="positional argument"):
        failing.get(PATIENCE)
    assert catching.get(PATIENCE) == "caught"
    comes_to_rest(site)


@task(tracked=False, name="legacy.dies_replacing", bind=True)
def dies_replacing(self):
    with mock.patch.object(chain.__base__, "run", lambda *_, **__: crashes.die_once("dies")):
        return self.replace(echo.s(1) | echo.s())


def test_a_task_that_is_lost_while_it_starts_its_replacement_leaves_nothing_parked(site):
    handle = dies_replacing.delay()
    reaches(handle, "error")
    assert [(it.snapshot.name, it.snapshot.reason) for it in handle.tree().children] == [
        ("vega.replacement", "orphaned-intent")
    ]


def test_a_shared_branch_with_a_link_is_resumed_with_the_task_that_answered_it(site):
    report.delay("a")
    probe.noted("a")
    join = vega.wait_all([report.si("a").set(link=record.s()), echo.s("b")])
    join.cancel()
    resumed = stopped(join).resume()  # the other branch may have been running
    probe.release("a")
    assert (resumed.get(PATIENCE), probe.noted("record"), probe.notes("a")) == (["a", "b"], ["a"], [1])


@task(tracked=False, name="legacy.retried_when_lost", retry_on_worker_lost=True)
def retried_when_lost():
    crashes.die_once("dies")
    return "again"


def test_by_name_a_step_with_retry_on_worker_lost_runs_again(site):
    assert (retried_when_lost.s() | echo.s()).delay().get(PATIENCE) == "again"


@needs_backend
def test_a_chord_whose_send_broke_off_ends_when_it_is_sent_again(site):
    first, last, body = (str(uuid4()) for _ in range(3))

    def canvas():
        return chord([record.s(1).set(task_id=first), echo.s(2).set(task_id=last)], echo.s().set(task_id=body))

    with mock.patch.object(app.tasks[echo.name], "apply_async", side_effect=OSError), pytest.raises(OSError):
        canvas().delay()
    assert canvas().delay().get(PATIENCE) == [1, 2]
    assert probe.notes("record") == [1]
