"""Celery's own chain, group, chord, link and replace, with tracked and untracked steps, and the Redis backend."""

import pytest
from celery import chord, group

from tests.adoption.apps import backend_reaches, comes_to_rest, in_backend, steps_of
from tests.adoption.steps import delegates, errback, plain_add, plain_record, replaces, total
from tests.support import PATIENCE, probe, reaches, task, vega
from tests.support.stock import add, echo, fail, gated, record
from vega_celery import UnknownTask


@task(ignore_result=True)
def delegates_unheard(name):
    return gated.delay(name)


@task
def returns_unknown():
    return echo.AsyncResult("nothing")


@task
def joins():
    return vega.wait_all([echo.s(1), echo.s(2)])


@task(bind=True, tracked=False)
def plain_replaces(self, replacement):
    return self.replace(self.app.signature(replacement))


def test_a_chain_mixes_tracked_and_untracked_steps(backed):
    result = (plain_add.s(1, 1) | add.s(1) | plain_add.s(1) | add.s(1) | add.s(1)).delay()
    assert result.get(PATIENCE) == 6
    assert [backend_reaches(step, "SUCCESS").result for step in steps_of(result)] == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("body", [total, plain_record], ids=["tracked body", "untracked body"])
def test_a_chord_mixes_tracked_and_untracked_members(backed, body):
    result = chord([add.s(1, 1), plain_add.s(1, 2), plain_add.s(1, 1) | add.s(2)], body.s()).delay()
    assert result.get(PATIENCE) == (9 if body is total else [2, 3, 4])


def test_a_previous_step_is_not_a_parent(backed):
    first, second = steps_of((echo.s(1) | gated.si("a")).delay())
    probe.noted("a")
    assert second.snapshot().parent_id is None
    assert first.cancel() == "too-late"
    probe.release("a")
    assert second.get(PATIENCE) == "a"


def test_every_step_of_a_chain_started_by_a_task_is_its_child(backed):
    parent = delegates.delay(echo.s(1) | add.s(1) | gated.si("a"), follow=False)
    probe.noted("a")
    assert [node.snapshot.name for node in parent.tree().children] == ["stock.echo", "stock.add", "stock.gated"]


def test_returning_a_chains_result_fails_the_task_and_says_what_to_return(backed):
    handle = delegates.delay(gated.s("a") | record.s())
    with pytest.raises(TypeError, match=r"return self\.replace"):
        handle.get(PATIENCE)
    comes_to_rest(backed)
    assert [node.snapshot.reason for node in handle.tree().children] == ["parent"]


def test_returning_the_handle_of_no_task_fails_the_task(backed):
    with pytest.raises(UnknownTask, match="unknown task 'nothing'"):
        returns_unknown.delay().get(PATIENCE)


def test_the_next_step_and_links_wait_for_a_returned_handle(backed):
    first = delegates.s(gated.s("a")).set(link=plain_record.s(name="link"))
    result = (first | record.s(name="next")).delay()
    reaches(result.parent, "parked:deps")
    probe.noted("a")
    assert (probe.notes("link"), probe.notes("next"), in_backend(result.parent).ready()) == ([], [], False)
    probe.release("a")
    assert result.get(PATIENCE) == "a"
    assert probe.noted("link") == probe.notes("next") == ["a"]
    assert backend_reaches(result.parent, "SUCCESS").result == "a"


def test_a_returned_handle_feeds_the_next_step_under_ignore_result(backed):
    probe.release("a")
    assert (delegates_unheard.s("a") | echo.s()).delay().get(PATIENCE) == "a"


def test_a_chord_waits_for_a_members_join(backed):
    assert chord([joins.s(), plain_add.s(1, 2)], echo.s()).delay().get(PATIENCE) == [[1, 2], 3]


def test_a_join_is_a_step_of_a_chain(backed):
    result = (plain_add.s(1, 1) | vega.wait_all.s([add.s(1), add.s(2)]) | plain_record.s()).delay()
    assert result.get(PATIENCE) == [3, 4]


def test_a_returned_handle_that_fails_calls_the_errbacks_and_ends_the_chain(backed):
    first = delegates.s(fail.s("below")).set(link_error=errback.s())
    result = (first | plain_record.s()).delay()
    assert str(backend_reaches(result, "FAILURE").result) == "below"
    assert probe.noted("errback") == [[result.parent.id, "ValueError", 1]]
    assert probe.notes("record") == []


def test_a_next_step_that_cannot_be_sent_fails_the_rest_of_the_chain(backed):
    result = (echo.s(1) | add.s("one", "too many") | plain_record.s()).on_error(errback.s()).delay()
    assert isinstance(backend_reaches(result, "FAILURE").result, TypeError)
    comes_to_rest(backed)
    first, refused, _ = steps_of(result)
    assert (in_backend(first).state, refused.snapshot().label, refused.state) == ("SUCCESS", "stock.add", "FAILURE")
    assert probe.notes("errback") == [[refused.id, "TypeError", 0]]


def test_links_may_be_groups_and_chords(backed):
    same = record.s(name="member")
    echo.apply_async([1], link=[group(same, same), chord([add.s(1), plain_add.s(2)], total.s() | record.s())])
    assert (probe.noted("member", 2), probe.noted("record")) == ([1, 1], [5])


def test_a_replacement_is_a_child_that_the_task_follows(backed):
    handle = replaces.delay(gated.s("a"))
    reaches(handle, "parked:deps")
    (child,) = handle.tree().children
    assert child.snapshot.name == "stock.gated"
    probe.release("a")
    assert handle.get(PATIENCE) == backend_reaches(handle, "SUCCESS").result == "a"


@pytest.mark.parametrize(
    ("replacement", "value"),
    [
        (lambda: plain_add.s(1, 2), 3),
        (lambda: add.s(1, 2) | plain_add.s(1), 4),
        (lambda: group(add.s(1, 2), plain_add.s(3, 4)), [3, 7]),
        (lambda: plain_add.s(1, 1) | group(add.s(1), plain_add.s(2)), [3, 4]),
        (lambda: group([]), []),
    ],
    ids=["task", "chain", "group", "chain that ends in a group", "empty group"],
)
def test_a_replacement_may_have_untracked_steps(backed, replacement, value):
    assert (replaces.s(replacement()) | echo.s()).delay().get(PATIENCE) == value


def test_an_untracked_replacement_that_fails_fails_the_task(backed):
    with pytest.raises(TypeError, match="unsupported operand"):
        replaces.delay(plain_add.s(1, None)).get(PATIENCE)


def test_an_untracked_task_is_replaced_by_a_tracked_one(backed):
    result = (plain_replaces.s(add.s(1, 2)) | add.s(1)).delay()
    assert result.get(PATIENCE) == 4
    assert vega.handle(result.parent.id).snapshot().name == "stock.add"
