"""`celery.contrib` on an untracked task, and on one tracked in either way."""

import pytest
from celery.contrib import migrate
from celery.contrib.abortable import AbortableAsyncResult, AbortableTask
from celery.contrib.django.task import DjangoTask
from celery.contrib.testing.worker import start_worker

from tests.adoption.apps import backend_reaches, comes_to_rest
from tests.adoption.variants import BY_NAME, WITH_BACKEND, either, in_both_ways, shared_site
from tests.support import PATIENCE, app, crashes, probe, task, until, vega

CONF = BY_NAME
_shared_site = shared_site(params=[WITH_BACKEND])
pytestmark = pytest.mark.parametrize("way", ["untracked", "legacy", "decorated"])


def in_every_way(**options):
    def define(function):
        task(function, name=f"untracked.{function.__name__}", tracked=False, **options)
        return in_both_ways(**options)(function)

    return define


@in_every_way(bind=True, base=AbortableTask)
def abortable(self):
    probe.note("began")
    until(self.is_aborted)
    return "aborted"


@in_every_way(base=DjangoTask)
def notes(value):
    probe.note("ran", value)
    return value


def assert_row(way, result, state):
    if way != "untracked":
        assert until(lambda: (found := vega.handle(result.id).snapshot()).state.is_final and found).state == state


def test_the_result_of_an_abortable_task_aborts_it(site, way):
    result = either(way, abortable).delay()
    probe.noted("began")
    try:
        assert not result.is_aborted()
        result.abort()
    except AttributeError:
        AbortableAsyncResult(result.id).abort()  # or the body would hold its process
        raise
    assert result.get(PATIENCE) == "aborted"
    assert_row(way, result, "success")


def test_an_abortable_task_is_aborted_by_its_id(site, way):
    result = either(way, abortable).delay()
    probe.noted("began")
    either(way, abortable).AsyncResult(result.id).abort()
    assert backend_reaches(result, "SUCCESS").result == "aborted"


def call_on_commit(way):
    from django.conf import settings
    from django.db import transaction

    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
    with transaction.atomic():
        either(way, notes).delay_on_commit("rolled back")
        transaction.set_rollback(True)
    with transaction.atomic():
        either(way, notes).delay_on_commit("delay")
        either(way, notes).apply_async_on_commit(["apply_async"], countdown=0.05)
        assert vega.find(name=either(way, notes).name, state="queued") == probe.notes("ran") == []


def test_delay_on_commit_waits_for_the_commit(site, way):
    with crashes.caller(site, call_on_commit, way) as process:
        assert crashes.exit_code(process) == 0
    probe.noted("ran", 2)
    comes_to_rest(site)
    assert sorted(probe.notes("ran")) == ["apply_async", "delay"]


def test_a_message_that_is_moved_to_another_queue_runs_there_once(site, way):
    result = either(way, notes).apply_async([1], queue="aside", expires=3600)
    migrate.move_task_by_id(result.id, app.amqp.queues["celery"], source=["aside"], app=site.app, timeout=PATIENCE)
    assert (result.get(PATIENCE), probe.notes("ran"), site.take_messages("aside")) == (1, [1], [])
    assert_row(way, result, "success")


def run_on_an_embedded_worker(way):
    with start_worker(
        app._get_current_object(), perform_ping_check=False, queues=["inside"], shutdown_timeout=PATIENCE
    ):
        result = either(way, notes).apply_async([1], queue="inside", countdown=0.05)
        assert result.get(PATIENCE) == 1
        assert_row(way, result, "success")


def test_the_embedded_test_worker_runs_it(site, way):
    with crashes.caller(site, run_on_an_embedded_worker, way) as process:
        assert crashes.exit_code(process) == 0
    assert probe.notes("ran") == [1]
