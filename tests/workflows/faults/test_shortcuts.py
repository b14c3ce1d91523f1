"""Workflows with and without the one-statement record. Both must leave the same rows after each call."""

from functools import partial
from importlib.util import find_spec

import pytest

from tests.conftest import open_site
from tests.support import PATIENCE, probe, until
from tests.support.current import vega, workflow
from tests.support.postgres import changed, through
from tests.support.stock import echo
from vega_celery import current_context
from vega_celery.runtime.workflows.workflow import Workflow
from vega_celery.settle import attempts
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import shortcuts
from vega_celery.store.schema import steps, tasks

CONF = {"vega_max_payload_bytes": 20_000}
PSYCOPG2 = pytest.mark.skipif(not find_spec("psycopg2"), reason="only the matrix installs psycopg2")
DIFFER_BY_RUN = {
    *("id", "root_id", "cause_id", "doom_id", "stripe", "seq", "claim", "worker", "worker_id", "options"),
    *("created_at", "started_at", "finished_at", "task_id", "at", "took", "until", "undo", "undo_id"),
    *("sent_at", "detail"),
}
"""Only whether these are set is compared."""
BODIES = {}
OUTCOMES = {"undos": "ValueError", "a_cancel_in_a_step": "TaskCancelled"}


def body(function):
    BODIES[function.__name__] = function


def raises():
    raise KeyError("100% 'quoted' {braces}")


@body
def values(ctx):
    for value in (None, 0, "", "订单 %s \\x00 \0", {"nested": [1.5, True]}, "x" * 10_000):
        ctx.step(lambda value=value: value, name="名 %(name)s")
    ctx.sleep(0.01)


@body
def errors(ctx):
    for function in (raises, object, lambda: "x" * 30_000):
        try:
            ctx.step(function, undo=echo.s())
        except Exception:
            continue
    ctx.sleep(0.01)


@body
def undos(ctx):
    ctx.step(str, 1, undo=echo.s())
    ctx.step(str, 2)
    raise ValueError


@body
def other_calls(ctx):
    ctx.now()
    ctx.patched("new")
    ctx.step(lambda: echo.apply_async(countdown=3600).cancel())
    echo.AsyncResult("no such task").ready()
    ctx.sleep(0.01)


@body
def a_retry(ctx):
    ctx.step(str, 1, undo=echo.s())
    if not plays.request.retries:
        raise plays.retry(countdown=0)
    ctx.step(str, 2)


@body
def a_cancel_in_a_step(ctx):
    ctx.step(lambda: vega.handle(ctx.id).cancel(), undo=echo.s())
    ctx.step(str, "never")


@body
def a_lost_claim(ctx):
    def lose_it():
        if ctx.attempt == 1:
            vega.runtime.apply(lambda work: attempts.settle(work, ctx.id, ctx.claim.epoch, lost))
        return ctx.attempt

    lost = Ending(How.LOST, by_body=False)
    ctx.step(lose_it, undo=echo.s())


@workflow
def plays(name):
    BODIES[name](current_context())


def stored(task_id):
    """The workflow's row and its record."""

    def plain(row):
        differ = DIFFER_BY_RUN
        if row.kind == "now" or row._mapping.get("answer") in ("error", "unstored"):
            differ = differ | {"value"}  # a time, or a traceback
        columns = {name: it for name, it in row._mapping.items() if name != "notifies"}  # set by the test's own wait
        return {name: it is not None if name in differ else as_text(it) for name, it in columns.items()}

    database = vega.runtime.database
    record = steps.select().where(steps.c.task_id == task_id).order_by(steps.c.number)
    return [plain(row) for row in database.all(tasks.select().where(tasks.c.id == task_id)) + database.all(record)]


def as_text(value):
    return repr(bytes(value)) if isinstance(value, bytes | memoryview) else value


def observe(has_shortcut):
    write, record = Workflow.write, shortcuts.record

    def noting_write(workflow, *args, **options):
        try:
            write(workflow, *args, **options)
        finally:
            probe.note(f"stored {workflow.claim.id}", stored(workflow.claim.id))

    def noting_record(*args):
        is_taken = has_shortcut and record(*args)
        probe.note("taken", is_taken)
        return is_taken

    Workflow.write, shortcuts.record = noting_write, noting_record


def is_at_rest(handle):
    row = stored(handle.id)[0]
    return row["state"] == "success" or not row["compensates"]


def play(site, has_shortcut):
    """By body, what was stored after each write, and at the end."""
    # One process, so that a recovered attempt begins after the one that lost its claim has ended.
    worker = site.start_worker(concurrency=1, prelude=partial(observe, has_shortcut))
    handles = {name: plays.delay(name) for name in BODIES}
    traces = {}
    for name, handle in handles.items():
        outcome = type(handle.get(PATIENCE, propagate=False)).__name__
        assert outcome == OUTCOMES.get(name, "NoneType")
        until(partial(is_at_rest, handle))
        undone = [node.snapshot.data for node in handle.tree().children]
        traces[name] = [*probe.notes(f"stored {handle.id}"), stored(handle.id)[1:], undone]
    worker.kill()
    taken = probe.notes("taken")
    assert (taken.count(True) > 20) == has_shortcut
    probe.empty()
    return traces


@pytest.fixture(
    scope="module",
    params=[
        ("direct", "psycopg", None),
        ("direct", "psycopg", "Odd %s schema"),
        ("pgbouncer", "psycopg", "jobs"),
        pytest.param(("direct", "psycopg2", "jobs"), marks=PSYCOPG2),
    ],
    ids=lambda parts: ", ".join(filter(None, parts)),
)
def traces(request, tmp_path_factory):
    way, driver, schema = request.param
    with open_site(request, tmp_path_factory.mktemp("site"), "postgres") as site, through(way, site) as url:
        site.configure(vega_database_url=changed(url, drivername=f"postgresql+{driver}"), vega_schema=schema)
        found = play(site, has_shortcut=True), play(site, has_shortcut=False)
        assert site.vega.check() == []
        return found


@pytest.mark.parametrize("name", BODIES)
def test_the_shortcut_leaves_what_the_settle_step_does(traces, name):
    short, long = (it[name] for it in traces)
    assert len(long) > 3
    assert short == long
