"""A cancel ends Celery's own chain or chord, wherever it strikes. It never hangs one."""

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, TaskRevokedError

from tests.adoption.apps import backend_reaches, comes_to_rest, in_backend, steps_of
from tests.adoption.steps import errback, plain_add, plain_gated, plain_record, replaces
from tests.support import PATIENCE, probe
from tests.support.stock import echo, gated, record


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("has_started", [True, False], ids=["running", "not started"])
def test_cancelling_a_step_ends_the_chain_there(backed, position, has_started):
    opening, *steps = steps_of(chain(gated.si(name) for name in "0abc").delay())
    if has_started:
        probe.release("0", *"abc"[:position])
        probe.noted("abc"[position])
    assert steps[position].revoke() == ("requested" if has_started else "cancelled")
    probe.release("0", *"abc".replace("abc"[position], ""))
    with pytest.raises(TaskRevokedError):
        steps[-1].get(PATIENCE)
    for step in (opening, *steps[:position]):
        backend_reaches(step, "SUCCESS")
    for step in steps[position:]:
        backend_reaches(step, "REVOKED")
    comes_to_rest(backed)
    assert [name for name in "abc" if probe.notes(name)] == list("abc"[: position + has_started])


def test_cancelling_a_chains_handle_stops_the_step_that_runs(backed):
    steps = steps_of((echo.s() | gated.si("a") | plain_record.s() | gated.si("b")).delay())
    probe.noted("a")
    steps[-1].cancel()
    assert steps[1].when_cancelled(PATIENCE) == "abort"
    for step in steps[1:]:
        backend_reaches(step, "REVOKED")
    assert (steps[0].state, probe.notes("record"), probe.notes("b")) == ("SUCCESS", [], [])


def test_a_step_cancelled_behind_an_untracked_one_ends_the_chain(backed):
    _, cancelled, last = steps_of((plain_gated.s("a") | record.s() | plain_record.s()).delay())
    cancelled.cancel()
    probe.release("a")
    backend_reaches(last, "REVOKED")
    assert probe.notes("record") == []


def test_celerys_revoke_of_a_later_step_ends_the_chain(backed):
    _, revoked, last = steps_of((gated.s("a") | record.s() | plain_record.s()).delay())
    backed.app.control.revoke(revoked.id, reply=True, limit=1, timeout=PATIENCE)
    probe.release("a")
    backend_reaches(last, "REVOKED")
    assert probe.notes("record") == []


def test_a_cancelled_step_that_finishes_anyway_still_ends_the_chain(backed):
    first, last = steps_of((gated.s("a", heed=False).set(link=record.s()) | plain_record.s()).delay())
    probe.noted("a")
    first.cancel()
    probe.release("a")
    backend_reaches(last, "REVOKED")
    assert backend_reaches(first, "SUCCESS").result == "a"
    assert probe.notes("record") == []


def test_a_cancel_calls_no_errback(backed):
    handle = gated.apply_async(["a"], link_error=errback.s())
    handle.cancel()
    backend_reaches(handle, "REVOKED")
    comes_to_rest(backed)
    assert probe.notes("errback") == []


@pytest.mark.parametrize("member", ["running", "finishing anyway", "waiting", "early in a chain", "late in a chain"])
def test_cancelling_a_member_fails_the_chord(backed, member):
    victim = gated.si("a", heed=member != "finishing anyway").set(countdown=3600 * (member == "waiting"))
    handle = victim.freeze()
    lane = {"early in a chain": victim | plain_add.s(1), "late in a chain": gated.s("b") | victim}.get(member, victim)
    result = chord([lane, plain_add.s(1, 1)], plain_record.s().on_error(errback.s())).delay()
    if member not in ("waiting", "late in a chain"):
        probe.noted("a")
    handle.revoke()
    probe.release("b", *["a"] * (member == "finishing anyway"))
    assert isinstance(backend_reaches(result, "FAILURE").result, ChordError)
    comes_to_rest(backed)
    assert (len(probe.noted("errback")), probe.notes("record")) == (1, [])


def test_revoking_a_chords_body_spares_the_header_and_ends_what_follows(backed):
    body = record.s()
    handle = body.freeze()
    last = chain(chord([gated.s("a"), echo.s(1)], body), echo.s(), plain_record.s()).delay()
    handle.revoke()
    probe.release("a")
    backend_reaches(last, "REVOKED")
    assert probe.notes("record") == []


def test_cancelling_a_chords_handle_stops_its_header(backed):
    result = chord([gated.s("a"), gated.s("b")], record.s()).delay()
    probe.noted("a")
    result.cancel()
    assert [member.when_cancelled(PATIENCE) for member in result.parent.results] == ["abort", "abort"]
    comes_to_rest(backed)
    assert result.state == "REVOKED"
    assert isinstance(backend_reaches(result, "FAILURE").result, ChordError)


def test_revoking_a_group_cancels_its_members(backed):
    result = group(gated.s("a"), gated.s("b").set(countdown=3600)).delay()
    probe.noted("a")
    result.revoke()
    with pytest.raises(TaskRevokedError):
        result.get(PATIENCE)
    assert [member.when_cancelled(PATIENCE) for member in result.results] == ["abort", "abort"]


@pytest.mark.parametrize("ending", ["group", "chord"])
def test_cancelling_the_step_before_a_fan_out_ends_it(backed, ending):
    first = gated.s("a")
    handle = first.freeze()
    members = group(record.s(), plain_record.s())
    result = (first | members if ending == "group" else first | members | plain_record.s()).delay()
    probe.noted("a")
    handle.cancel()
    for end in result.results if ending == "group" else [result]:
        backend_reaches(end, "REVOKED")
    assert probe.notes("record") == []


@pytest.mark.parametrize("replacement", ["task", "chain", "group"])
@pytest.mark.parametrize("victim", ["the task", "the replacement"])
def test_a_cancel_ends_a_replaced_task_and_its_chain(backed, replacement, victim):
    inner = gated.si("a")
    inner_handle = inner.freeze()
    canvas = {
        "task": inner,
        "chain": echo.s() | inner | record.s(),
        "group": group(inner, echo.s()),
    }
    last = (replaces.s(canvas[replacement]) | plain_record.s()).delay()
    probe.noted("a")
    (last.parent if victim == "the task" else inner_handle).revoke()
    comes_to_rest(backed)
    assert inner_handle.snapshot().state == "cancelled"
    assert in_backend(last).state in ("REVOKED", "FAILURE")
    assert probe.notes("record") == []
