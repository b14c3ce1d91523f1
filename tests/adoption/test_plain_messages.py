"""A message that comes with no row is tracked on receipt."""

import pytest
from celery import Celery, chain

from tests.adoption.apps import backend_reaches, comes_to_rest, in_backend
from tests.adoption.steps import plain_record
from tests.support import PATIENCE, app, crashes, path, probe, reaches, task, until, vega
from tests.support.sites import close_app
from tests.support.stock import add, die, echo, gated
from vega_celery import UnknownTask

CONF = {"vega_lease_seconds": 2}


@task(key="sync-{domain}")
def sync(domain, gate):
    probe.note("sync", gate)
    probe.hold(gate)
    return gate


@task(key="report", on_conflict="share")
def report():
    probe.note("report")
    probe.hold("a")


@task(bind=True)
def retries_once(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return self.request.tenant


def adopted(result):
    def look():
        try:
            return vega.handle(result.id)
        except UnknownTask:
            return None

    return until(look, "its row")


@pytest.fixture
def stranger(backed):
    """Another service's app, which has neither the tasks nor Vega."""
    with Celery(set_as_current=False) as other:
        other.conf.update(backed.conf)
        yield other
        close_app(other)


def test_send_task_is_tracked_on_receipt(backed):
    result = app.send_task(add.name, [1, 2])
    assert result.get(PATIENCE) == 3
    assert path(adopted(result)) == ["idle", "queued", "running", "success"]


def test_a_message_in_celerys_first_protocol_is_tracked(backed, stranger):
    stranger.conf.task_protocol = 1
    result = stranger.send_task(add.name, [1, 2])
    assert result.get(PATIENCE) == adopted(result).get(PATIENCE) == 3


def test_it_can_be_cancelled_with_the_chain_that_it_leads(backed, stranger):
    result = chain(stranger.signature(gated.name, ["a"]), stranger.signature(plain_record.name), app=stranger).delay()
    probe.noted("a")
    assert adopted(result.parent).cancel() == "requested"
    backend_reaches(result, "REVOKED")


def test_it_can_be_cancelled_before_its_receipt(backed, stranger):
    first = stranger.signature(gated.name, ["a"], queue="aside")
    result = chain(first, stranger.signature(plain_record.name), app=stranger).delay()
    assert gated.AsyncResult(result.parent.id).cancel() == "cancelled"
    backed.deliver(*backed.take_messages("aside"))
    backend_reaches(result, "REVOKED")
    assert probe.notes("a") == []


def test_it_keeps_its_headers_and_links_through_a_retry(backed):
    result = app.send_task(retries_once.name, headers={"tenant": "acme"}, link=plain_record.s())
    assert result.get(PATIENCE) == "acme"
    assert probe.noted("record") == ["acme"]
    assert adopted(result).snapshot().attempt == 2


def test_it_is_recovered(backed):
    assert app.send_task(die.name, ["a"]).get(PATIENCE) == "a"
    assert probe.notes("a") == [1, 2]


def test_it_is_run_when_the_process_dies_before_writing_its_row(backed):
    crashes.arm("before last write")
    result = app.send_task(add.name, [1, 2])
    crashes.happened("before last write")
    assert result.get(PATIENCE) == 3


def test_its_duplicate_starts_no_second_body(backed):
    result = app.send_task(gated.name, ["a"], queue="aside")
    for message in backed.take_messages("aside") * 2:
        backed.deliver(message)
    probe.noted("skipped")
    probe.release("a")
    assert (result.get(PATIENCE), probe.notes("a")) == ("a", [1])


def test_it_waits_for_the_decorators_key_with_its_links(backed):
    sync.delay("x.org", "a")
    probe.noted("sync")
    result = app.send_task(sync.name, kwargs={"domain": "x.org", "gate": "b"}, link=plain_record.s())
    assert reaches(adopted(result), "parked:coordinator").key == "sync-x.org"
    probe.release("a", "b")
    assert result.get(PATIENCE) == "b"
    assert (probe.notes("sync"), probe.noted("record")) == (["a", "b"], ["b"])


def test_it_is_dropped_where_a_caller_would_share(backed):
    report.delay()
    probe.noted("report")
    result = app.send_task(report.name)
    assert adopted(result).when_cancelled(PATIENCE) == "dedupe"
    backend_reaches(result, "REVOKED")


def test_arguments_that_do_not_fit_fail_it_as_in_celery(backed):
    result = app.send_task(sync.name, [])
    with pytest.raises(TypeError, match="domain"):
        result.get(PATIENCE)
    assert adopted(result).snapshot().state == "error"


def test_its_ignore_result_is_honoured(backed):
    result = app.send_task(echo.name, [1], ignore_result=True)
    reaches(adopted(result), "success")
    comes_to_rest(backed)
    assert in_backend(result).state == "PENDING"


def test_a_tracked_message_is_celerys_with_one_more_header(backed):
    options = {"queue": "aside", "task_id": "same", "link": plain_record.s(), "time_limit": 5, "priority": 3}
    add.apply_async((1,), {"other": 2}, **options)
    app.send_task(add.name, (1,), {"other": 2}, ignore_result=False, **options)
    tracked, plain = backed.take_messages("aside")
    assert tracked.headers.pop("vega")
    assert tracked.headers == plain.headers
    assert tracked.payload == plain.payload
    unused = {"delivery_tag": None, "reply_to": None}  # only the rpc backend replies
    assert tracked.properties | unused == plain.properties | unused
