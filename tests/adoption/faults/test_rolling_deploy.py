"""Old and new releases side by side. No task is lost or run twice."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from celery import chord

from tests.adoption import shop
from tests.adoption.apps import app_built_by, in_backend, site_with_backend
from tests.support import PATIENCE, faults, probe, until
from tests.support.sites import close_app

CONF = {"vega_lease_seconds": 1, "vega_track_sends": False}


@contextmanager
def old_program(site, *arguments, **conf):
    command = [sys.executable, shop.__file__, json.dumps({**site.conf, **conf}), *arguments]
    with open(site.folder / "old.log", "ab") as log:
        environment = {**os.environ, "C_FORCE_ROOT": "1"}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def caller(build, conf):
    with build(conf) as app:
        yield app
        close_app(app)


@pytest.fixture(scope="module")
def deploy(request, tmp_path_factory):
    """The first step of a deploy. Both workers serve `celery`, and each has a queue named for its release."""
    folder = tmp_path_factory.mktemp("deploy")
    with site_with_backend(request, folder, shop_notes=str(folder / "probe")) as site:
        quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        with (
            old_program(site, "worker", "--pool", "solo", "--queues", "celery,old", *quiet),
            app_built_by(site, shop.new_release) as site.prelude,
            caller(shop.old_release, site.conf) as site.old_app,
        ):
            site.start_worker("--queues", "celery,new", concurrency=1, prelude=site.prelude)
            yield site


@pytest.fixture
def site(deploy):
    deploy.activate()
    yield deploy
    deploy.settle_down()


@pytest.fixture(params=["old caller", "new caller"])
def tasks(request, site):
    return (site.old_app if request.param == "old caller" else site.app).tasks


def test_a_new_caller_writes_no_row_and_reads_an_old_workers_result(site):
    result = site.app.tasks["shop.work"].apply_async(["a"], queue="old")
    assert (result.get(PATIENCE), probe.notes("a")) == ("a", [[0, "old"]])
    assert not site.sql("SELECT 1 FROM vega_tasks WHERE id = :id", id=result.id)


def test_options_that_need_a_row_are_refused(site):
    with pytest.raises(ValueError, match="vega_track_sends"):
        site.app.tasks["shop.work"].apply_async(["a"], key="k")


@pytest.mark.parametrize("route", ["new", "old new", "new new", "new old", "new old new", "new old old new new old"])
def test_each_attempt_runs_once_whichever_release_takes_it(site, tasks, route):
    first, *rest = route.split()
    link = tasks["shop.work"].si("link")
    result = tasks["shop.work"].apply_async(["a", rest], queue=first, link=link)
    assert result.get(PATIENCE) == "a"
    assert probe.notes("a") == [[retries, release] for retries, release in enumerate(route.split())]
    assert len(probe.noted("link")) == 1


def test_a_retry_that_an_old_worker_ran_stays_queued_and_is_not_sent_again(site):
    result = site.old_app.tasks["shop.work"].apply_async(["a", ["old"]], {"countdown": 0.1}, queue="new")
    assert result.get(PATIENCE) == "a"
    on_the_new = site.old_app.tasks["shop.work"].apply_async(["b", ["new", "old"]], queue="new")
    assert on_the_new.get(PATIENCE) == "b"
    # Only a worker that serves the queue would send them again.
    successor = site.start_worker("--queues", "old", concurrency=1, prelude=site.prelude)
    faults.leases_pass(site, 4)
    successor.stop()
    assert site.vega.handle(result.id).snapshot().state == "queued"
    assert (len(probe.notes("a")), len(probe.notes("b"))) == (2, 3)


def test_a_canvas_passes_between_releases(site, tasks):
    def step(name, queue, *retries):
        return tasks["shop.work"].si(name, retries).set(queue=queue)

    header = [step("a", "old") | step("b", "new") | step("c", "old", "new"), step("d", "new", "old"), step("e", "new")]
    result = chord(header, tasks["shop.collect"].s()).delay()
    assert result.get(PATIENCE) == [["c", "d", "e"]]
    assert [len(probe.notes(name)) for name in "abcde"] == [1, 1, 2, 2, 1]


def test_on_one_queue_every_attempt_runs_once(site, tasks):
    results = [tasks["shop.work"].delay(f"n{number}", ["celery"] * 2) for number in range(20)]
    for number, result in enumerate(results):
        assert result.get(PATIENCE) == f"n{number}"
        assert [retries for retries, _ in probe.notes(f"n{number}")] == [0, 1, 2]


def test_a_revoke_reaches_an_old_worker(site):
    result = site.app.tasks["shop.work"].apply_async(["a"], queue="old", countdown=3600)
    result.revoke()
    until(lambda: result.id in str(site.app.control.inspect(timeout=0.2).revoked()), "the revoke")
    assert in_backend(result).state == "REVOKED"


def test_an_old_beat_feeds_a_new_worker(site):
    schedule = {"tick": {"task": "shop.work", "schedule": 0.2, "args": ["tick"], "options": {"queue": "new"}}}
    with old_program(site, "beat", "--schedule", str(site.folder / "schedule"), beat_schedule=schedule):
        probe.noted("tick", 2)
    site.old_app.tasks["shop.collect"].apply_async(queue="new").get(PATIENCE)
    ticks = [it for it in site.vega.find(name="shop.work", limit=None) if it.data == "tick"]
    assert probe.notes("tick") == [[0, "new"]] * len(ticks)


def test_the_last_step_takes_the_backlog_and_callers_of_both_settings(site):
    """Only new workers serve the queue now, so tracked sends are turned on, one process after another."""
    conf = {**site.conf, "vega_track_sends": True}
    schedule = {"tick": {"task": "shop.work", "schedule": 0.2, "args": ["tick"], "options": {"queue": "last"}}}
    with caller(shop.new_release, conf) as tracking:
        results = {
            name: app.tasks["shop.work"].apply_async([name, ["last"]], queue="last")
            for name, app in (("old", site.old_app), ("plain", site.app), ("tracking", tracking))
        }
        beat = ["--beat", "--schedule", str(site.folder / "own-schedule")]
        changes = {"vega_track_sends": True, "beat_schedule": schedule}
        worker = site.start_worker("--queues", "last", *beat, concurrency=1, prelude=site.prelude, **changes)
        for name, result in results.items():
            assert result.get(PATIENCE) == site.vega.handle(result.id).get(PATIENCE) == name
            assert probe.notes(name) == [[0, "new"], [1, "new"]]
        until(lambda: any(it.data == "tick" for it in site.vega.find(queue="last")), "the worker's own beat")
        worker.stop()
