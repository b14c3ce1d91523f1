"""The setting, eager mode and the fixture, and lines that reach the store after their task has moved on."""

import asyncio
import logging
import subprocess
import sys
import uuid
from contextlib import nullcontext

import pytest
from celery import Celery

from tests.adoption.variants import no_worker, shared_site
from tests.logs.bodies import log, messages
from tests.support import by_hand, task, vega
from tests.support.sites import close_app
from tests.support.stock import echo
from vega_celery import SetupError, Vega, current_context, testing
from vega_celery.inspection import logs as task_logs
from vega_celery.lifecycle.drafts import retired_id
from vega_celery.lifecycle.logs import Line
from vega_celery.store import logs

CONF = {"vega_track": ["legacy.*"]}
_shared_site = shared_site(no_worker)

WITH_THE_SETTING_OFF = """
import logging, threading
before = dict(vars(logging.Logger))
from celery import Celery
from vega_celery import Vega
app = Celery(task_always_eager=True)
@Vega(app).task
def says():
    logging.getLogger("shop").warning("secret")
handle = says.delay()
assert handle.successful() and handle.logs() == []
assert vars(logging.Logger) == before and threading.active_count() == 1
"""


@task(tracked=False, name="legacy.export")
def legacy():
    pass


@pytest.fixture
def app():
    app = Celery("shop", set_as_current=False)
    Vega(app)
    yield app
    close_app(app)


def write(claim, *texts, number=1, may_exceed_limits=False):
    lines = [Line.of(0, "INFO", "shop", str(text)) for text in texts]
    logs.append(vega.runtime.database, [logs.Part(claim, number, lines, may_exceed_limits)])


def run(task_id=None, end=by_hand.succeed, epoch=0):
    handle = echo.apply_async(task_id=task_id)
    claim = by_hand.claim(handle, epoch)
    end(claim)
    return handle, claim


@pytest.mark.parametrize(("given", "level"), [(None, None), ("INFO", 20), ("Warn", 30), (15, 15), (0, 0)])
def test_a_level_is_a_name_or_a_number(app, given, level):
    app.conf.vega_log_level = given
    assert app.vega.runtime.settings.log_level == level


@pytest.mark.parametrize("given", ["LOUD", "", True, -1, 20.0, ["INFO"]])
def test_any_other_level_is_refused(app, given):
    app.conf.vega_log_level = given
    with pytest.raises(SetupError, match="vega_log_level must be a level's name") as refusal:
        app.vega.find()
    assert str(refusal.value).endswith(f"not {given!r}")


def test_with_the_setting_off_nothing_is_kept_or_installed(tmp_path):
    subprocess.run([sys.executable, "-c", WITH_THE_SETTING_OFF], check=True, cwd=tmp_path)


@pytest.mark.parametrize("is_eager", [True, False])
def test_a_task_that_runs_in_place_keeps_its_own_lines(app, caplog, is_eager):
    app.conf.update(vega_log_level=logging.INFO, task_always_eager=is_eager)

    @app.vega.task(shared=False)
    def inner():
        log.warning("inner")

    @app.vega.task(shared=False)
    def outer():
        log.info("before")
        child = inner.delay()
        log.info("after")
        return child.id

    with nullcontext() if is_eager else testing.isolated() as runtime:
        handle = outer.delay()
        if runtime:
            runtime.drain()
        log.warning("outside")
        assert (messages(handle), messages(app.vega.handle(handle.get()))) == (["before", "after"], ["inner"])
    assert [record.message for record in caplog.records if record.name == "shop"] == ["inner", "outside"]


def test_what_an_async_body_leaves_on_its_loop_reaches_no_log(app, caplog):
    app.conf.update(vega_log_level="INFO", task_always_eager=True)
    left = []

    def leftover(_):
        log.warning("of the first customer")
        raise ValueError("of the first customer")

    @app.vega.task(shared=False)
    async def first():
        left.extend([asyncio.Future(), current_context()])
        left[0].add_done_callback(leftover)

    @app.vega.task(shared=False)
    async def second():
        left[0].set_result(None)
        await asyncio.sleep(0)
        log.info("its own")

    earlier, later = first.delay(), second.delay()
    assert (messages(earlier), messages(later)) == ([], ["its own"])
    assert left[1].log.take() is None
    assert [record.name for record in caplog.records] == ["shop", "asyncio"]


def test_lines_are_still_expected_just_after_the_end(site, monkeypatch):
    follower = task_logs.Follower(vega.runtime, run()[0].id)
    for seconds, may_grow in ((3600, True), (0, False)):
        monkeypatch.setattr(task_logs, "_LATE_SECONDS", seconds)
        assert follower.may_grow() == may_grow


def test_late_lines_of_a_pruned_task_are_dropped_though_its_id_is_in_use_again(site):
    pruned, claim = run()
    vega.prune(0)
    write(claim, "late")
    again, _ = run(pruned.id)
    write(claim, "later", number=2)
    assert (again.logs(), site.sql("SELECT * FROM vega_logs")) == ([], [])


@pytest.mark.parametrize("end", [by_hand.succeed, by_hand.fail, by_hand.halt])
def test_late_lines_of_a_forgotten_task_are_dropped(site, end):
    handle, claim = run(end=end)
    handle.forget()
    write(claim, "late")
    assert handle.logs() == []


def test_lines_stay_with_their_run_when_a_rerun_takes_its_id(site):
    task_id = str(uuid.uuid4())
    first = by_hand.claim(legacy.apply_async(task_id=task_id))
    write(first, "early")
    follower = task_logs.Follower(vega.runtime, task_id)
    by_hand.succeed(first)
    rerun = legacy.apply_async(task_id=task_id)
    second = by_hand.claim(rerun, first.epoch + 1)
    write(first, "late", number=2)
    write(second, "new")
    by_hand.succeed(second)
    assert messages(rerun) == ["new"]
    assert messages(vega.handle(retired_id(task_id, first.call))) == ["early", "late"]
    assert [line.message for line in follower.read()] == ["early", "late"]


def test_a_write_may_be_repeated_and_stretches_may_come_out_of_order(site):
    handle, earlier = run()
    later = earlier._replace(epoch=earlier.epoch + 1)
    for claim, numbers in [(later, range(600, 1200)), (earlier, range(600))] * 2:
        write(claim, *numbers, may_exceed_limits=True)
    assert messages(handle) == [str(number) for number in (*range(500), *range(700, 1200))]
    assert sum(line.left_out for line in handle.logs()) == 200
