"""Celery's events where only the worker sends them, and the app's configuration says nothing of them."""

import pytest
from celery.exceptions import Ignore

from tests.adoption.apps import comes_to_rest
from tests.adoption.monitoring import monitoring
from tests.adoption.steps import delegates
from tests.conftest import open_site
from tests.support import PATIENCE, by_hand, current, faults, probe, reaches, task, vega
from tests.support.sites import embedded_conf
from tests.support.stock import add, die, echo, gated
from vega_celery.settle import cancelling
from vega_celery.settle.attempts import Ending, How
from vega_celery.worker import running

CONF = {"vega_max_recoveries": 1}


@task
def ignores(value=None):
    raise Ignore


@task(bind=True)
def retries_tomorrow(self):
    raise self.retry(countdown=86400)


@task(send_events=False)
def unwatched():
    raise Ignore


def with_heartbeat():
    """A worker's prelude. With neither heartbeats nor gossip, a worker's events cannot be turned on remotely."""
    faults.instrument()
    main = current.site.app.worker_main
    current.site.app.worker_main = lambda argv: main([word for word in argv if word != "--without-heartbeat"])


@pytest.fixture(scope="module", params=["-E", "remotely", "remotely, with a result backend", "remotely, on SQLite"])
def _watched(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("watched"), "postgres") as site:
        site.modules.append("tests.adoption.steps")
        site.configure(result_backend=site.conf["broker_url"] if "backend" in request.param else None)
        if "SQLite" in request.param:  # the broker stays Redis, since the embedded one has no events
            site.configure(vega_database_url=embedded_conf(site.folder)["vega_database_url"])
        site.start_worker(*(["-E"] if request.param == "-E" else []), concurrency=3, prelude=with_heartbeat)
        if request.param != "-E":
            assert site.app.control.enable_events(reply=True, limit=1, timeout=PATIENCE)  # as Flower does
        yield site


@pytest.fixture
def watched(_watched):
    _watched.activate()
    yield _watched
    _watched.settle_down()


@pytest.fixture
def monitor(watched):
    with monitoring(watched.app) as monitor:
        yield monitor


def test_an_ordinary_task_has_only_celerys_own_events(watched, monitor):
    handle = add.delay(1, 2)
    monitor.shows(handle, "SUCCESS")
    comes_to_rest(watched)
    monitor.shows(echo.delay(), "SUCCESS")
    kinds = sorted(event["type"] for event in monitor.events if event["uuid"] == handle.id)
    assert kinds == ["task-received", "task-started", "task-succeeded"]


def test_a_task_that_returned_a_handle_ends_as_that_does(monitor):
    assert monitor.shows(delegates.delay(add.s(1, 2)), "SUCCESS").result == "3"


def test_a_tree_that_a_caller_cancels_is_revoked(monitor):
    child = gated.s("a")
    in_body, parked = child.freeze(), delegates.delay(child)
    probe.noted("a")
    reaches(parked, "parked:deps")
    parked.cancel()
    monitor.shows(in_body, "REVOKED")
    monitor.shows(parked, "REVOKED")


def test_a_task_that_is_cancelled_before_its_retry_is_revoked(monitor):
    handle = retries_tomorrow.delay()
    monitor.shows(handle, "RETRY")
    handle.cancel()
    monitor.shows(handle, "REVOKED")


def test_a_task_that_is_lost_for_good_has_failed(monitor):
    assert "WorkerLostError" in monitor.shows(die.delay("a", times=9), "FAILURE").exception


def test_a_parcels_branches_end(monitor):
    join = vega.map(ignores.s(), range(70))
    join.get(PATIENCE)
    for branch in join.tree().children:
        monitor.shows(branch.snapshot, "SUCCESS")


def test_a_task_with_send_events_off_has_none(watched, monitor):
    handle = unwatched.delay()
    handle.get(PATIENCE)
    comes_to_rest(watched)
    monitor.shows(echo.delay(), "SUCCESS")
    assert handle.id not in monitor.state.tasks


def test_a_late_message_of_an_ended_task_does_not_leave_it_started(watched, monitor):
    handle = echo.apply_async(queue="unserved")
    [message] = watched.take_messages("unserved")
    watched.vega.runtime.commit(lambda work: cancelling.cancel(work, handle.id), [])  # no worker hears a revoke
    watched.deliver(message)
    monitor.shows(handle, "REVOKED")


def test_a_duplicate_message_of_a_waiting_task_does_not_leave_it_started(watched, monitor):
    awaited, handle = echo.apply_async(countdown=86400), echo.apply_async(queue="unserved")
    [message] = watched.take_messages("unserved")
    by_hand.report_for_duty()  # a worker that sends no events
    running.commit(watched.vega.runtime, by_hand.claim(handle), Ending(How.FOLLOWS, follows=awaited.id))
    watched.deliver(message)
    probe.noted("skipped")
    handle.cancel()
    monitor.shows(handle, "REVOKED")
