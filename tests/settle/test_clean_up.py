"""Tasks started to clean up after a cancel or a failure are spared its cascade. No others are."""

import asyncio
from contextlib import suppress

import pytest
from celery import Task

from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.stock import echo, gated
from vega_celery import Aborted, current_context


def start(label, job=None):
    """A task that is still unfinished when its starter ends, so that a cascade would find it."""
    return (job or gated.si(label)).set(label=label).delay()


@task
def unwinds(where, heed=True):
    start("work")
    try:
        gated("body", heed=heed, fails=True)
    except (Aborted, ValueError) as error:
        if where == "except":
            start("alert")
            raise
        if where == "wrapped":
            start("alert")
            raise RuntimeError("wrapped") from error
        if where == "nested":
            try:
                raise KeyError
            except KeyError:
                start("alert")
        raise
    finally:
        if where == "finally":
            start("alert")


@task
async def unwinds_slowly():
    start("work")
    try:
        probe.note("body")
        while not probe.notes("fail now"):
            await asyncio.sleep(0.01)
        raise ValueError
    finally:
        await asyncio.sleep(0)
        start("alert")


@task
def recovers_from_an_error(then):
    gated("body", heed=False)
    try:
        raise KeyError
    except KeyError:
        start("fallback")
    if then == "fails":
        raise ValueError


@task
def reads_and_starts():
    probe.note("body")
    until(lambda: current_context().signal.aborted)
    start("too late")


@task
def swallows_the_abort():
    try:
        gated("body")
    except Aborted:
        start("alert")
    start("too late")


@task
def cleans_up_with(what, heed):
    try:
        gated("body", heed=heed, fails=True)
    finally:
        if what == "a join":
            vega.wait_all([gated.s("alert"), echo.s(2)], then=echo.s(), label="alert")
        elif what == "a countdown":
            gated.apply_async(["alert"], countdown=0.05, label="alert")
        elif what == "a scope":
            with vega.scope("alert"):
                gated.delay("alert")
        elif what == "a sequence":
            gated.apply_async(["alert"], after=gated.delay("alert"), label="alert")
        else:
            start("alert", delegates.si())


@task
def delegates():
    gated("alert")
    return echo.delay()


@task
def unwinds_in_a_scope(is_caught=False):
    with suppress(ValueError if is_caught else ()), vega.scope("scope"):
        start("work")
        try:
            gated("body", fails=True)
        finally:
            start("alert")


class Hooked(Task):
    def on_failure(self, *_):
        start("on_failure")

    def on_success(self, *_):
        start("on_success")

    def after_return(self, *_):
        start("after_return")


@task(base=Hooked)
def hooked(fails):
    gated("body", heed=False, fails=fails)


@task(autoretry_for=(ValueError,), max_retries=1, default_retry_delay=0)
def alerts_on_each_try():
    try:
        raise ValueError
    except ValueError:
        start(f"alert {current_context().attempt}")
        raise


@task
def is_sent_as_errback(task_id):
    probe.note("errback", current_context().id)
    return gated("alert")


@task
def is_called_as_errback(request, error, traceback):
    probe.note("errback", start("alert").id)


@task
def unwinds_at_length():
    try:
        raise ValueError
    except ValueError:
        start("alert")
        gated("body", heed=False)
        raise


def labelled(handle, label):
    def look():
        return [node.snapshot.id for node in handle.tree().walk() if node.snapshot.label == label]

    return vega.handle(until(look, label)[0])


def runs_to_its_end(handle, label):
    probe.release(label)
    return labelled(handle, label).when_cancelled(PATIENCE) is None and labelled(handle, label).successful()


def end(handle, by):
    probe.noted("body")
    if "cancel" in by:
        handle.cancel()
    if "failure" in by:
        probe.release("body")
        probe.note("fail now")
    reaches(handle, "error" if "failure" in by else "cancelled")
    return handle


ENDS = ["a cancel", "a failure", "a failure after an unseen cancel"]


@pytest.mark.parametrize("by", ENDS)
@pytest.mark.parametrize("where", ["except", "finally", "wrapped", "nested"])
def test_a_task_started_while_the_body_unwinds_is_spared(site, where, by):
    handle = end(unwinds.delay(where, heed="unseen" not in by), by)
    assert labelled(handle, "work").when_cancelled(PATIENCE) == "parent"
    assert runs_to_its_end(handle, "alert")


@pytest.mark.parametrize("by", ENDS[:2])
def test_an_async_bodys_clean_up_is_spared(site, by):
    handle = end(unwinds_slowly.delay(), by)
    assert labelled(handle, "work").when_cancelled(PATIENCE) == "parent"
    assert runs_to_its_end(handle, "alert")


@pytest.mark.parametrize("by", ENDS)
@pytest.mark.parametrize("what", ["a join", "a countdown", "a scope", "a sequence", "a task with a child"])
def test_clean_up_may_be_any_kind_of_work(site, what, by):
    handle = end(cleans_up_with.delay(what, "unseen" not in by), by)
    assert runs_to_its_end(handle, "alert")
    assert {node.snapshot.reason for child in handle.tree().children for node in child.walk()} == {None}


def test_a_task_started_for_an_error_that_the_body_survived_is_not_spared(site):
    handle = end(recovers_from_an_error.delay("fails"), "a failure")
    assert labelled(handle, "fallback").when_cancelled(PATIENCE) == "parent"


@pytest.mark.parametrize(("then", "state"), [("fails", "error"), ("returns", "success")])
def test_nor_does_it_escape_a_cancel(site, then, state):
    handle = recovers_from_an_error.delay(then)
    probe.noted("body")
    handle.cancel()
    probe.release("body")
    reaches(handle, state)
    snapshot = labelled(handle, "fallback").snapshot()
    assert (snapshot.state, snapshot.reason, snapshot.attempt) == ("cancelled", "parent", 0)


def test_reading_the_signal_spares_nothing(site):
    handle = end(reads_and_starts.delay(), "a cancel")
    assert labelled(handle, "too late").snapshot().reason == "parent"


def test_sparing_ends_with_the_except_block(site):
    handle = end(swallows_the_abort.delay(), "a cancel")
    assert labelled(handle, "too late").snapshot().reason == "parent"
    assert runs_to_its_end(handle, "alert")


def test_clean_up_outlives_a_cancel_from_above_and_yields_to_its_own(site):
    root = echo.apply_async(countdown=3600)
    handle = end(unwinds.apply_async(["except"], parent=root), "a failure")
    root.cancel()
    alert = labelled(handle, "alert")
    assert alert.snapshot().reason is None
    alert.cancel()
    assert alert.when_cancelled(PATIENCE) == "abort"


def test_a_branchs_clean_up_outlives_the_failure_of_its_join(site):
    join = end(vega.wait_all([unwinds.s("except")]), "a failure")
    assert runs_to_its_end(join, "alert")


@pytest.mark.parametrize("by", ENDS[:2])
def test_clean_up_in_a_scope_is_spared(site, by):
    handle = end(unwinds_in_a_scope.delay(), by)
    assert labelled(handle, "work").when_cancelled(PATIENCE) == "parent"
    assert runs_to_its_end(handle, "alert")


def test_clean_up_in_a_scope_that_was_cancelled_is_spared(site):
    handle = unwinds_in_a_scope.delay()
    probe.noted("body")
    labelled(handle, "scope").cancel()
    end(handle, "a failure")
    assert runs_to_its_end(handle, "alert")


def test_clean_up_for_an_exception_that_ends_only_the_scope_is_spared(site):
    probe.release("body")
    handle = unwinds_in_a_scope.delay(is_caught=True)
    handle.get(PATIENCE)
    assert labelled(handle, "work").when_cancelled(PATIENCE) == "parent"
    assert runs_to_its_end(handle, "alert")


def test_the_alert_of_the_last_try_is_spared(site):
    handle = alerts_on_each_try.delay()
    reaches(handle, "error")
    assert runs_to_its_end(handle, "alert 2")


@pytest.mark.parametrize(("fails", "is_cancelled"), [(True, False), (True, True), (False, True)])
def test_tasks_started_from_hooks_are_spared(site, fails, is_cancelled):
    handle = hooked.delay(fails)
    probe.noted("body")
    if is_cancelled:
        handle.cancel()
    probe.release("body")
    assert runs_to_its_end(handle, "on_failure" if fails else "on_success")
    assert runs_to_its_end(handle, "after_return")


@pytest.mark.parametrize("how", ["sent", "called"])
def test_an_errback_is_spared(site, how):
    errback = is_sent_as_errback if how == "sent" else is_called_as_errback
    root = echo.apply_async(countdown=3600)
    gated.apply_async(["body"], {"fails": True, "heed": False}, parent=root, link_error=errback.s())
    probe.release("body")
    (task_id,) = probe.noted("errback")
    root.cancel()
    probe.release("alert")
    assert vega.handle(task_id).get(PATIENCE) == "alert"


def test_clean_up_that_a_cancel_caught_while_the_body_unwound_is_started_again(site):
    handle = unwinds_at_length.delay()
    probe.noted("body")
    handle.cancel()
    caught = labelled(handle, "alert")
    assert caught.when_cancelled(PATIENCE) == "parent"
    probe.release("body")
    reaches(handle, "error")
    again = vega.handle(caught.snapshot().resumed_as)
    probe.release("alert")
    assert (again.get(PATIENCE), again.snapshot().parent_id) == ("alert", handle.id)
