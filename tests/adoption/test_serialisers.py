"""Arguments and results are stored with the task's own serialiser, under the app's `accept_content`."""

import json
from datetime import datetime, timezone
from decimal import Decimal
from fractions import Fraction
from functools import partial

import pytest
from kombu import serialization
from kombu.exceptions import ContentDisallowed, EncodeError

from tests.adoption.steps import replaces
from tests.support import PATIENCE, app, probe, task, vega
from tests.support.sites import Site
from tests.support.stock import echo, fail
from vega_celery import Failure, Unreadable


def dump_set(value):
    if not isinstance(value, set):
        raise TypeError(f"cannot serialise {value!r}")
    return {"__set__": sorted(value)}


serialization.register(
    "custom",
    partial(json.dumps, default=dump_set),
    partial(json.loads, object_hook=lambda it: set(it["__set__"]) if "__set__" in it else it),
    content_type="application/x-custom",
    content_encoding="utf-8",
)

CONF = {"accept_content": ["json", "pickle", "msgpack", "custom"], "result_serializer": "pickle"}

# Each is a value that only its own serialiser can carry unchanged.
VALUES = {
    "json": {"at": datetime(2030, 1, 2, tzinfo=timezone.utc), "price": Decimal("1.10")},
    "pickle": Fraction(1, 3),
    "msgpack": {b"raw": b"\0\xff"},
    "custom": {"sizes": {1, 2}},
}
each_serialiser = pytest.mark.parametrize(("serializer", "value"), VALUES.items(), ids=list(VALUES))


@task(bind=True)
def retries_once(self, value):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return value


@task(serializer="pickle")
def pickled(value):
    return value


@task
def describes(values):
    return [type(value).__name__ for value in values]


@each_serialiser
def test_a_value_survives_parking_and_a_retry(backed, serializer, value):
    handle = retries_once.apply_async([value], serializer=serializer, after=echo.delay())
    assert handle.get(PATIENCE) == handle.snapshot().data == value


@each_serialiser
def test_a_plain_message_keeps_its_serialiser(backed, serializer, value):
    result = app.send_task(retries_once.name, [value], serializer=serializer)
    assert result.get(PATIENCE) == vega.handle(result.id).get(PATIENCE) == value


@each_serialiser
def test_a_value_passes_through_a_join_and_a_chain(backed, serializer, value):
    step = echo.s().set(serializer=serializer)
    join = vega.wait_all([step.clone([value])], then=step.clone())
    assert join.get(PATIENCE) == [value]
    assert (step.clone([value]) | step.clone()).delay().get(PATIENCE) == value


@pytest.mark.parametrize("serializer", VALUES)
def test_a_failure_survives_as_an_argument_and_a_result(backed, serializer):
    then = retries_once.s().set(serializer=serializer)
    failure, value = vega.wait_all([fail.s("no stock"), echo.s(1)], then=then, tolerate=1).get(PATIENCE)
    assert (type(failure), str(failure.error), value) == (Failure, "no stock", 1)
    assert describes.apply_async([[failure]], serializer=serializer).get(PATIENCE) == ["Failure"]


def test_a_replacing_chain_keeps_its_own_serialiser(backed):
    replacement = app.signature(makes_fraction.name, serializer="pickle") | pickled.s()
    assert replaces.delay(replacement).get(PATIENCE) == Fraction(1, 3)


@task(serializer="pickle")
def makes_fraction():
    return Fraction(1, 3)


def test_arguments_that_the_serialiser_refuses_raise_at_the_call(backed):
    with pytest.raises(EncodeError, match="msgpack"):
        echo.apply_async([Fraction(1, 3)], serializer="msgpack", task_id="refused")
    assert not backed.sql("SELECT 1 FROM vega_tasks WHERE id = 'refused'")


class Tripwire:
    def __reduce__(self):
        return probe.note, ("unpickled",)


@task(serializer="pickle")
def makes_tripwire():
    return Tripwire()


def test_an_app_that_does_not_accept_pickle_never_unpickles_a_result(backed):
    handle = makes_tripwire.delay()
    handle.when_cancelled(PATIENCE)
    strict = Site(backed.folder, backed.modules[1:], {**backed.conf, "accept_content": ["json"]})
    try:
        seen = strict.vega.handle(handle.id)
        assert isinstance(seen.snapshot().data, Unreadable)
        with pytest.raises(ContentDisallowed):
            seen.get(PATIENCE)
        assert probe.notes("unpickled") == []
    finally:
        strict.close()
    handle.get(PATIENCE)
    assert probe.notes("unpickled")


def test_a_caller_sends_pickle_that_it_does_not_itself_accept(backed):
    sender = Site(backed.folder, backed.modules[1:], {**backed.conf, "accept_content": ["json"]})
    try:
        sent = sender.app.tasks[pickled.name].apply_async([Fraction(1, 3)], queue="aside")
        assert [message.headers["id"] for message in backed.take_messages("aside")] == [sent.id]
    finally:
        sender.close()
