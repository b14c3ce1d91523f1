"""What `vega_log_level` keeps, on a worker at Celery's default level, and how it is shown."""

import logging
import logging.config
import uuid
from datetime import datetime, timezone

import pytest
from celery import Task

from tests.adoption.variants import shared_site
from tests.logs.bodies import assert_apart, be_patient, counts, ended, has_logged, log, messages, says, task_log
from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.commands import TERMINAL, invoke, report, run, strict_json
from tests.support.current import workflow
from tests.support.faults import WIDE
from tests.support.stock import echo
from tests.web.conftest import Page, client_of
from vega_celery import UnknownTask, current_context
from vega_celery.inspection import logs as task_logs

CONF = {"vega_log_level": "info"}
MODULES = ["tests.logs.bodies"]
_shared_site = shared_site(lambda site, _: site.start_worker("--loglevel", "WARNING", prelude=be_patient))


@pytest.fixture(autouse=True)
def _no_lingering(monkeypatch):
    monkeypatch.setattr(task_logs, "_LATE_SECONDS", 0)


class Hooked(Task):
    def before_start(self, *_):
        log.warning("a hook")

    on_success = before_start


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


def redact(record):
    record.msg = record.msg.replace("4242", "****")
    return "refused" not in record.msg


@task(base=Hooked)
def uses_every_logger():
    alone, quiet, filtered = map(logging.getLogger, ("alone", "quiet", "filtered"))
    alone.propagate = False
    quiet.setLevel("ERROR")
    filtered.addFilter(redact)
    log.debug("too low")
    log.info("only for the log")
    task_log.warning("for both")
    logging.getLogger("celery.task").info("by Celery's name")
    alone.info("with no handler")
    logging.getLogger("quiet.child").warning("silenced by the app")
    filtered.info("card 4242")
    filtered.info("refused")
    for name in ("celery.app.trace", "kombu", "vega_celery", "sqlalchemy.engine"):
        logging.getLogger(name).error("not the body's")
    print("printed")
    echo.delay()


@task
def configures():
    root = logging.getLogger()
    handlers = root.handlers[:]
    log.info("before")
    logging.config.dictConfig({"version": 1, "disable_existing_loggers": False, "root": {"level": "WARNING"}})
    log.info("after")
    root.handlers = handlers


@task
def logs_awkwardly():
    log.info("%d items", "no number")
    log.info(Unprintable())
    log.info("nul\0 lone\ud800 \x1b[31m<b>é\rx\nsecond")
    log.info("a" * 5_000_000 + "z")
    try:
        raise ValueError("it broke")
    except ValueError:
        log.info("caught", exc_info=True)
    return "unharmed"


@task(bind=True)
def retries(self):
    log.info("try %d", self.request.retries)
    if not self.request.retries:
        raise self.retry(countdown=0)


@task
def item(number):
    if number % 2:
        log.info("item %d", number)


@task
def slow_at_first():
    attempt = current_context().attempt
    log.info("begins as %d", attempt)
    try:
        probe.hold("never" if attempt == 1 else "backup")
    finally:
        log.info("ends as %d", attempt)


@workflow
def waits_twice(each):
    def say(what):
        for number in range(each):
            log.info("%s %d", what, number)

    try:
        say("first")
        current_context().step(say, "step")
        current_context().sleep(0.05)
        say("second")
        current_context().sleep(0.05)
    finally:
        say("last")


def numbers(lines):
    """The number that each line should have, going by those before it."""
    position = -1
    return [position := position + 1 + line.left_out for line in lines]


def test_the_bodys_lines_are_kept_and_the_worker_prints_no_more(site):
    began = datetime.now(timezone.utc)
    lines = ended(uses_every_logger.delay()).logs()
    assert [(line.attempt, line.level, line.logger, line.message, line.left_out) for line in lines] == [
        (1, "INFO", "shop", "only for the log", 0),
        (1, "WARNING", "shop_tasks", "for both", 0),
        (1, "INFO", "celery.task", "by Celery's name", 0),
        (1, "INFO", "alone", "with no handler", 0),
        (1, "INFO", "filtered", "card ****", 0),
    ]
    assert began <= lines[0].at <= lines[-1].at <= datetime.now(timezone.utc)
    printed = site.workers[0].logs()
    assert [line.message for line in lines if line.message in printed] == ["for both"]


def test_a_new_configuration_of_logging_changes_nothing(site):
    assert messages(ended(configures.delay())) == ["before", "after"]


def test_awkward_lines_are_kept_and_stay_text(site):
    handle = logs_awkwardly.delay()
    assert handle.get(PATIENCE) == "unharmed"
    mismatched, unprintable, odd, huge, caught = messages(handle)
    assert mismatched.startswith("%d items [cannot be formatted: TypeError, at test_logs.py:")
    assert unprintable.startswith("Unprintable [cannot be formatted: RuntimeError")
    assert odd == "nul\0 lone\\ud800 \x1b[31m<b>é\rx\nsecond"
    assert huge == "a" * 8000 + "[4,984,001 characters left out]" + "a" * 7999 + "z"
    assert caught.startswith("caught\nTraceback")
    assert caught.endswith("ValueError: it broke")
    shown = r"nul\x00 lone\ud800 \x1b[31m<b>é\rx"
    assert f"{shown}\n    second\n" in run(site, "logs", handle.id)
    assert shown in run(site, "logs", handle.id, **TERMINAL)
    assert [line["message"] for line in report(site, "logs", handle.id)] == messages(handle)
    assert f"{shown} second" in Page(client_of(site).get(f"/logs/{handle.id}")).text


def test_bodies_that_run_at_once_keep_their_own_lines(site):
    assert_apart()


def test_each_attempt_has_its_lines(site):
    handle = ended(retries.delay())
    assert [(line.attempt, line.message) for line in handle.logs()] == [(1, "try 0"), (2, "try 1")]
    printed = [line.split("  ")[-1] for line in run(site, "logs", handle.id[:13]).splitlines()]
    assert printed == ["attempt 1", "try 0", "attempt 2", "try 1"]
    assert set(report(site, "logs", handle.id)[0]) == {"attempt", "at", "level", "logger", "message", "left_out"}


def test_a_backup_and_the_attempt_that_it_beats_keep_their_own_lines(site):
    branch = vega.handle(vega.wait_all([slow_at_first.s()], backup_after=0.05).tree().children[0].snapshot.id)
    has_logged(branch, "begins as 2")
    probe.release("backup")
    has_logged(branch, "ends as 1")
    assert [(line.attempt, line.message) for line in branch.logs()] == [
        (attempt, f"{what} as {attempt}") for attempt in (1, 2) for what in ("begins", "ends")
    ]


def test_the_first_and_the_last_lines_are_kept_and_a_follower_is_told_what_it_missed(site):
    handle = counts.delay(300, 1200, 1300, 5000)
    follower, followed = task_logs.Follower(vega.runtime, handle.id), []
    for stop in (300, 1200, 1300):
        has_logged(handle, str(stop - 1))
        followed += follower.read()
        probe.release(str(stop))
    lines = ended(handle).logs()
    followed += follower.read()
    assert [int(line.message) for line in lines] == numbers(lines) == [*range(500), *range(4500, 5000)]
    assert [int(line.message) for line in followed] == numbers(followed)
    assert numbers(followed) == [*range(500), *range(700, 1300), *range(4500, 5000)]
    assert "\n… 4,000 lines left out\n" in run(site, "logs", handle.id)
    assert "499 … 4,000 lines left out" in Page(client_of(site).get(f"/logs/{handle.id}")).text
    for most in (0, 5, 999, 1000, 1001):
        assert task_logs.tail(vega.runtime, handle.id, most) == (lines[max(1000 - most, 0) :], most < 1000)


def test_long_lines_are_limited_by_their_size(site):
    handle = ended(counts.delay(200, width=5000))
    lines = handle.logs()
    assert [int(line.message) for line in lines] == numbers(lines) == [*range(25), *range(174, 200)]
    size = "SELECT sum(length(lines)) FROM vega_logs, vega_tasks WHERE task_seq = seq AND id = :id"
    assert site.sql(size, id=handle.id)[0][0] <= 256 * 1024


def test_a_workflow_keeps_each_line_once_and_within_the_limits(site):
    short, long = waits_twice.delay(1), waits_twice.delay(400)
    assert messages(ended(short)) == ["first 0", "step 0", "second 0", "last 0"]
    logged = [f"{what} {number}" for what in ("first", "step", "second", "last") for number in range(400)]
    assert messages(ended(long)) == logged[:500] + logged[-500:]
    assert numbers(long.logs())[-1] == 1599


def test_each_branch_of_a_wide_map_has_its_own_lines(site):
    [(before,)] = site.sql("SELECT count(*) FROM vega_logs")
    branches = ended(vega.map(item, range(2 * WIDE))).tree().children
    assert until(lambda: site.sql("SELECT count(*) FROM vega_logs")[0][0] == before + WIDE)
    for branch in (node.snapshot for node in branches):
        assert messages(vega.handle(branch.id)) == [f"item {branch.branch}"] * (branch.branch % 2)


def test_follow_prints_until_the_task_has_ended(site, monkeypatch):
    handle = says.delay("first", gate="last")
    has_logged(handle, "first")
    read = task_logs.Follower.read
    monkeypatch.setattr(task_logs.Follower, "read", lambda self: (read(self), probe.release("last"))[0])
    printed = run(site, "logs", handle.id, "--follow", "--json").splitlines()
    assert [strict_json(line)["message"] for line in printed] == ["first", "last"]


def test_the_page_is_live_until_the_task_has_ended(site):
    handle = says.apply_async(["first"], {"gate": "last"}, task_id=f"a/{uuid.uuid4()}")
    has_logged(handle, "first")
    client = client_of(site)
    assert "data-live" in Page(client.get("/logs/", params={"id": handle.id})).tags
    probe.release("last")
    page = Page(client.get("/logs/", params={"id": ended(handle).id}))
    assert "data-live" not in page.tags
    assert page.text.endswith("INFO shop last")
    Page(client.get("/logs/unknown"), 404)


def test_a_task_with_no_lines_gets_a_note(site):
    silent, waiting = ended(says.delay()), says.apply_async(countdown=3600)
    assert silent.logs() == report(site, "logs", silent.id) == []
    result = invoke("--database", site.url, "logs", silent.id, "--follow")
    assert (result.stdout, 'vega_log_level = "INFO"' in result.stderr) == ("", True)
    assert "no body has begun" in Page(client_of(site).get(f"/logs/{waiting.id}")).text
    with pytest.raises(UnknownTask):
        vega.handle("unknown").logs()


@pytest.mark.parametrize("fails", [False, True])
def test_forget_erases_the_lines(site, fails):
    handle, other = ended(says.delay("secret", fails=fails)), ended(says.delay("other"))
    handle.forget()
    handle.forget()
    assert (handle.logs(), messages(other)) == ([], ["other"])
    assert task_logs.tail(vega.runtime, handle.id, 5) == ([], False)


def test_lines_are_pruned_with_their_task(site):
    ended(says.delay("old"))
    running = says.delay("recent", gate="gate")
    has_logged(running, "recent")
    reaches(running, "running")
    vega.prune(0)
    assert (messages(running), site.sql("SELECT count(*) FROM vega_logs")) == (["recent"], [(1,)])
