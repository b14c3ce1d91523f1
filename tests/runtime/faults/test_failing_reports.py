"""One task's report to Celery, however it fails, holds up no other's."""

import pytest
from celery import Task, chord
from celery.backends.filesystem import FilesystemBackend

from tests.support import app, by_hand, probe, task, until, vega
from tests.support.stock import echo, gated, record, record_failed
from vega_celery import KeyHeld
from vega_celery.runtime import codec
from vega_celery.settle.attempts import Ending, How
from vega_celery.worker import running

CONF = {"vega_lease_seconds": 0.5}


class Backend(FilesystemBackend):
    """Refuses the results of some tasks, and can hang, or be down with an error of its own."""

    def __init__(self, url=None, **options):
        folder = probe._file("results", "").parent.parent / "results"
        folder.mkdir(exist_ok=True)
        super().__init__(url=f"file://{folder}", **options)

    def _do_directory_test(self, key):
        pass

    def set(self, key, value):
        if probe.notes("hangs"):
            probe.note("hanging")
            probe.hold("backend", heed=False)
        if len(probe.notes("down")) == 1:
            probe.note("refused")
            raise RuntimeError("no answer")
        if b"poisoned" in key and b"SUCCESS" in (value if isinstance(value, bytes) else value.encode()):
            raise RuntimeError("too large")
        super().set(key, value)


class Unsendable(Task):
    def apply_async(self, *args, **kwargs):
        raise RuntimeError("a bug in an override")


@task(base=Unsendable, tracked=False)
def unsendable(value):
    pass


@task(tracked=False)
def raises(request, error, traceback):
    probe.note("raised")
    raise ConnectionError("a bug in an errback")


@task(key="printer", on_conflict="raise")
def prints(value):
    pass


@task(ignore_result=True)
def quiet(value=None):
    probe.note("quiet", value)
    return value


@pytest.fixture
def site(bare):
    bare.configure(result_backend=f"{__name__}:Backend")
    return bare


def unreported(signature, value=None, task_id=None):
    """Ends the task as a process does that dies before it has told Celery."""
    result = signature.apply_async()
    handle = vega.handle(task_id or result.id)
    fails = isinstance(value, Exception)
    how, encode = (How.RAISED, codec.encode_error) if fails else (How.RETURNED, codec.encode)
    running.commit(vega.runtime, by_hand.claim(handle), Ending(how, encode(value, "json"), celery_reports=True))
    return handle


def is_reported(site):
    return not site.sql("SELECT id FROM vega_tasks WHERE report_at IS NOT NULL")


def given_up(handle):
    return [event.reason for event in handle.events() if event.type == "task:given-up"]


def test_a_link_or_errback_that_fails_holds_up_no_other_report(site):
    gated.apply_async(["holder"], key="printer", queue="held")
    unreported(echo.s().set(link=prints.s()))
    unreported(echo.s().set(link_error=[prints.s(), record_failed.s()]), ValueError())
    unreported(echo.s().set(link_error=[raises.s(), record_failed.s()]), ValueError())
    healthy = unreported(echo.s().set(link=record.s("link")), 7)
    site.start_worker(concurrency=2)
    assert probe.noted("link") == [7]
    until(lambda: is_reported(site))
    assert app.backend.get_result(healthy.id) == 7
    assert (len(probe.noted("errback", 2)), len(probe.notes("raised"))) == (2, 1)
    assert [type(it.error) for it in vega.find(name="vega.unstarted")] == [KeyHeld] * 2


def test_a_report_that_keeps_failing_is_given_up_and_fails_what_waited(site):
    last = record.s("never").set(task_id="last")
    in_chain = unreported(echo.s().set(task_id="first", link=record.s("link")) | unsendable.s() | last, task_id="first")
    body = record.s("never").set(task_id="body")
    in_chord = unreported(chord([echo.s().set(task_id="poisoned"), echo.s()], body), task_id="poisoned")
    site.start_worker(concurrency=2)
    for handle in (in_chain, in_chord):
        assert until(lambda: given_up(handle)) == ["report"]  # noqa: B023
        assert handle.snapshot().state == "success"
    until(lambda: [app.backend.get_state(it) for it in ("first", "last", "body")] == ["SUCCESS", "FAILURE", "FAILURE"])
    until(lambda: is_reported(site))
    assert (probe.noted("link"), probe.notes("never")) == ([None], [])


def test_a_backend_that_is_down_is_waited_for(site):
    handle = unreported(echo.s(), 7)
    probe.note("down")
    site.start_worker(concurrency=1)
    probe.noted("refused", 16)
    assert site.sql("SELECT * FROM vega_setbacks") == []
    probe.note("down")
    until(lambda: app.backend.get_result(handle.id) == 7)


def test_a_backend_that_hangs_holds_up_only_the_reports_that_need_it(site):
    stored = unreported(echo.s(), 7)
    probe.note("hangs")
    site.start_worker(concurrency=1)
    probe.noted("hanging")
    by_hand.report_for_duty()
    unreported(quiet.s().set(link=quiet.s(), queue="held"), "link")
    assert probe.noted("quiet") == ["link"]
    probe.release("backend")
    until(lambda: app.backend.get_result(stored.id) == 7)
