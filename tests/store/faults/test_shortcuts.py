"""Every kind of ending, with and without the one-statement paths and parcels. Both must leave the same traces."""

import os
import signal
import sys
from collections import defaultdict
from datetime import datetime, timezone

import pytest
from celery import signals
from celery.events.dispatcher import EventDispatcher
from celery.exceptions import Ignore, Reject
from celery.result import AsyncResult

from tests.conftest import open_site
from tests.support import PATIENCE, app, current, observed, probe, task, until, vega
from tests.support.sites import UNFINISHED
from tests.support.stock import echo
from tests.support.whole_parcels import claim_whole_parcels
from vega_celery import current_context
from vega_celery.calls.joins import series
from vega_celery.settle import attempts, new_trees
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import parcels, shortcuts
from vega_celery.worker import report_marks
from vega_celery.worker.deliveries import Deliveries

CONF = {"vega_max_recoveries": 1, "vega_max_payload_bytes": 20_000, "result_extended": True}
WIDTHS = {"single": 1, "branch": 2, "item": 4}
ODD = {"single": 0, "branch": 1, "item": 2}
OPTIONS = {
    "passes its soft limit": {"soft_time_limit": 3},
    "passes its hard limit": {"time_limit": 3},
    "has expired": {"expires": datetime(2020, 1, 1, tzinfo=timezone.utc)},
    "keeps no result": {"ignore_result": True},
}
ENDINGS = [
    *("returns", "returns nothing", "raises", "raises a BaseException", "retries", "autoretries"),
    *("ignores", "rejects", "requeues", "replaces", "returns a handle", "reports progress"),
    *("sees its cancel", "misses its cancel", "loses its claim", "exits"),
    *("is unserialisable", "is too large", "dies once", "dies always", *OPTIONS),
]
DIFFER_BY_RUN = {
    *("id", "parent_id", "root_id", "cause_id", "doom_id", "stripe", "seq", "claim", "worker", "settled_epoch"),
    *("created_at", "started_at", "finished_at", "due_at", "error", "states", "options"),
    *("failed_at", "error_text", "error_source"),
}
"""Only whether these are set is compared."""
NOT_COMPARED = {"call", "epoch", "sequel", "may_ride", "notifies"}
"""A branch that is written with others has no call of its own and may ride, and one given back has used an epoch.

The test's own wait sets `notifies`.
"""


class Stop(BaseException):
    pass


def wait_until_accepted():
    """Celery gives a message to another process if one dies before the pool has read that it took it.

    The row then records a duplicate, and upkeep recovers it, with or without the shortcuts.
    """
    [(token,)] = current.site.sql("SELECT claim FROM vega_tasks WHERE id = :id", id=current_context().id)
    probe.hold(token.partition("/")[0], heed=False)


def end(self, how):
    context, request = current_context(), self.request
    shown = (request.retries, request.argsrepr, request.timelimit, request.ignore_result, sorted(request.headers or ()))
    observed.heard(context.id, "body", context.attempt, bool(request.delivery_info["redelivered"]), *shown)
    is_first = context.attempt == 1
    if how == "raises":
        raise ValueError(how)
    if how == "raises a BaseException":
        raise Stop
    if how == "retries" and is_first:
        raise self.retry(countdown=0)
    if how == "autoretries" and is_first:
        raise ConnectionError
    if how == "ignores":
        raise Ignore
    if how == "rejects" or (how == "requeues" and is_first):
        raise Reject(how, requeue=how == "requeues")
    if how == "replaces":
        return self.replace(echo.s(how))
    if how == "reports progress":
        context.progress(1, 2)
    if how.endswith("its cancel"):
        vega.handle(context.id).cancel()
    if how == "passes its hard limit":
        # On a busy machine, SIGKILL would find the exiting process with a lock of the pool's, and stop the pool.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if how == "sees its cancel" or how.endswith("limit"):
        context.signal.sleep(PATIENCE)
    if how == "loses its claim" and is_first:
        lost = Ending(How.LOST, by_body=False)
        vega.runtime.apply(lambda work: attempts.settle(work, context.id, context.claim.epoch, lost))
        vega.handle(context.id).get(PATIENCE, disable_sync_subtasks=False)
        return "stale"
    if how == "exits":
        wait_until_accepted()
        sys.exit(3)
    if how == "dies always" or (how == "dies once" and is_first):
        wait_until_accepted()
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "returns a handle":
        return echo.delay(how)
    return {"returns nothing": None, "is unserialisable": object(), "is too large": "x" * 30_000}.get(how, how)


RETRYING = {"bind": True, "autoretry_for": (ConnectionError,), "default_retry_delay": 0}
TASKS = {
    "plain": task(end, name="plain", **RETRYING),
    "hooked": task(end, name="hooked", base=observed.Hooked, **RETRYING),
}


def switch_off(patch=setattr):
    for name in ("start", "claim", "claim_from_parcel"):
        patch(shortcuts, name, lambda *_, **__: None)
    patch(shortcuts, "succeed", lambda *_, **__: set())
    patch(new_trees, "start", lambda *_, **__: None)
    patch(series, "_SHORTEST_SERIES", sys.maxsize)
    patch(series, "_template_from", lambda *_: None)


def switch_on(patch=setattr):
    """A narrow map takes the way of a wide one."""
    patch(series, "_SHORTEST_SERIES", WIDTHS["item"])
    patch(parcels, "_FIRST_PIECES", 1)


def observe():
    celerys = EventDispatcher.send

    def send(dispatcher, kind, **fields):
        if dispatcher.enabled and kind.startswith("task-"):
            probe.note("event", [fields["uuid"], kind])
        return celerys(dispatcher, kind, **fields)

    EventDispatcher.send = send
    begin = Deliveries.begin
    Deliveries.begin = lambda deliveries, request: (begin(deliveries, request), probe.release(request.token))
    # A report that a killed process has yet to mark would be made again.
    note = report_marks.note
    report_marks.note = lambda database, claim, at_once: note(database, claim, True)
    observed.hear_other_signals()
    signals.task_prerun.connect(observed.on_prerun, sender=app.tasks["hooked"])
    signals.task_success.connect(observed.on_success, sender=app.tasks["hooked"])
    signals.task_postrun.connect(observed.on_postrun, sender=app.tasks["hooked"])


def with_shortcuts():
    switch_on()
    claim_whole_parcels()
    observe()


def without_shortcuts():
    switch_off()
    observe()


def start(kind, shape, how):
    items = [how if at == ODD[shape] else "returns" for at in range(WIDTHS[shape])]
    each = TASKS[kind].s().set(**OPTIONS.get(how, {}))
    if shape == "single":
        return each.delay(how)
    return (
        vega.map(each, items, tolerate="all") if shape == "item" else vega.wait_all([each.clone([it]) for it in items])
    )


def play(site, has_shortcuts):
    """By case, the traces of each of its rows."""
    with pytest.MonkeyPatch.context() as patch:
        (switch_on if has_shortcuts else switch_off)(patch.setattr)
        roots = {(kind, shape, how): start(kind, shape, how) for kind in TASKS for shape in WIDTHS for how in ENDINGS}
        assert bool(site.sql("SELECT id FROM vega_parcels")) == has_shortcuts
    worker = site.start_worker(concurrency=8, prelude=with_shortcuts if has_shortcuts else without_shortcuts)
    unfinished = "SELECT id FROM vega_tasks WHERE finished_at IS NULL OR report_at IS NOT NULL"
    until(lambda: not site.sql(unfinished), lambda: vega.find(state=UNFINISHED), 4 * PATIENCE)
    worker.stop()
    noted = defaultdict(lambda: defaultdict(list))
    for name in ("heard", "backend", "event"):
        for task_id, *what in probe.notes(name):
            noted[task_id][name].append(what)
    probe.empty()
    trees = {case: [node.snapshot for node in root.tree().walk()] for case, root in roots.items()}
    assert set(noted) <= {it.id for tree in trees.values() for it in tree}, "something was said of a parcel"
    return {case: [traces(site, it, noted[it.id]) for it in tree] for case, tree in trees.items()}


def traces(site, snapshot, noted):
    [row] = site.sql("SELECT * FROM vega_tasks WHERE id = :id", id=snapshot.id)
    columns = {name: it is not None if name in DIFFER_BY_RUN else it for name, it in row._mapping.items()}
    history = []
    for event in site.sql("SELECT what, reason, attempt FROM vega_events WHERE task_id = :id ORDER BY seq", id=row.id):
        # A branch that is claimed with a slow one is given back.
        history.pop() if event.reason == "unstarted" else history.append(tuple(event))
    result = AsyncResult(row.id, app=site.app) if site.app.conf.result_backend else None
    if row.kind != "task":
        columns["result"] = row.result is not None  # it holds the ids of the branches that failed
    return {
        **{name: value for name, value in columns.items() if name not in NOT_COMPARED},
        "error": type(snapshot.error).__name__,
        "history": history if row.kind == "task" else sorted(history, key=repr),
        "hooks and bodies": sorted(noted["heard"], key=repr),
        "backend": result and (result.state, type(result.result).__name__),
        "backend's writes": row.kind == "task" and {repr(it) for it in noted["backend"]},
        # Both Celery and the row's report write a success that was cancelled, and only Celery has the arguments.
        "backend's arguments": result and row.reason is None and result.args,
        "celery's events": {kind for (kind,) in noted["event"]},
    }


@pytest.fixture(scope="module", params=["sqlite, a backend", "postgres", "postgres, a backend, events"])
def plays(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with open_site(request, folder, request.param.partition(",")[0]) as site:
        backend = observed.backend_in(folder) if "backend" in request.param else None
        site.configure(result_backend=backend, worker_send_task_events="events" in request.param)
        found = play(site, has_shortcuts=True), play(site, has_shortcuts=False)
        assert site.vega.check() == []
        return found


@pytest.mark.timeout(10 * PATIENCE)
@pytest.mark.parametrize("how", ENDINGS)
def test_an_ending_leaves_the_same_traces(plays, how):
    differences = []
    for case in (case for case in plays[0] if case[2] == how):
        for at, (short, long) in enumerate(zip(plays[0][case], plays[1][case], strict=True)):
            if case[:2] == ("plain", "item") and how.startswith("dies") and 0 < at <= ODD["item"]:
                # Its success was waiting to be written with the others, so it runs again. Nothing had heard of it.
                same = ("state", "result", "recoveries", "backend", "backend's writes")
            else:
                same = long
            differences += [
                f"{case}, row {at}, {it}: {short[it]} != {long[it]}" for it in same if short[it] != long[it]
            ]
    assert not differences, "\n".join(differences)
