"""Runs every workflow on one app, and tells what Celery's users could observe of each."""

import json
import os
import re
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from celery.result import GroupResult

from tests.adoption import surface, workflows
from tests.adoption.apps import app_built_by, in_backend
from tests.support import PATIENCE, probe, until

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_THESE_DAYS = re.compile(r"20(?!01|99)\d\d-\d\d-\d\dT[\d:.]+")
_PROCESS = re.compile(r"gen(\d+)@")


class Seen(NamedTuple):
    """Tags stand in place of ids."""

    workflows: dict  # by workflow, a flat dict of observations
    details: dict  # by a name of Celery's, and then by workflow and tag


def observe(site, build):
    with app_built_by(site, build) as prelude:
        site.app.finalize()
        with _hearing_publishes():
            results = {name: _start(site.app, name) for name in workflows.WORKFLOWS}
        # One process takes the queue in order, so both apps run each workflow's tasks in the same order.
        worker = site.start_worker(concurrency=1, prelude=partial(workflows.observe_signals, prelude))
        for name in workflows.WAITS_FOR_A_TIMER:
            until(in_backend(results[name]).ready, name)
        until(lambda: _is_quiet(site), lambda: f"these to end: {_unsettled(site)}")
        calls = defaultdict(list)
        for tag, *call in probe.notes("calls"):
            name, _, tag = tag.partition(":")
            calls[name].append((tag, *call))
        seen = {name: _observations(site.app, result, calls[name]) for name, result in results.items()}
        worker.kill()
        return Seen(seen, _details(site.app, results))


@contextmanager
def _hearing_publishes():
    for signal, receiver in workflows.PUBLISH_RECEIVERS.items():
        signal.connect(receiver)
    try:
        yield
    finally:
        for signal, receiver in workflows.PUBLISH_RECEIVERS.items():
            signal.disconnect(receiver)


def _unsettled(site):
    if not hasattr(site.app, "vega"):
        return []
    waiting = "(finished_at IS NULL AND coalesce(queue, '') != :queue) OR report_at IS NOT NULL"
    return site.sql(f"SELECT id, name, state FROM vega_tasks WHERE {waiting}", queue=workflows.NOBODYS_QUEUE)


def _start(app, name):
    return workflows.WORKFLOWS[name](workflows.Calls(app, name)).apply_async()


def _is_quiet(site):
    """Nothing happened while two tasks went through the queue, one after the other."""
    before = probe.notes("calls")
    if _unsettled(site):
        return False
    for _ in range(2):
        site.app.tasks["add"].delay(0).get(PATIENCE)
    return probe.notes("calls") == before


def _observations(app, result, calls):
    seen, tags = defaultdict(list), {}
    for tag, task_id, what, *details in calls:
        if task_id is not None:
            tags.setdefault(task_id, tag)
            seen[f"{tag} backend"] = _stored(app, task_id)
        if what in ("lineage", "group"):
            seen[f"{tag} {what}"] += details
        else:
            seen[f"{tag} calls"].append([what, *details])
    seen["outcome"] = _outcome(result)
    seen["backend"] = [_stored(app, it.id) for it in _leaves(result)]
    if not isinstance(result, GroupResult):
        seen["children"] = len(result.children or ())
    return json.loads(_ID.sub(lambda found: f"<{tags.get(found[0], 'id')}>", _text(seen)))


def _details(app, results):
    details, tags = defaultdict(lambda: defaultdict(list)), {app.thread_oid: "the caller"}
    for place, task_id, noted in probe.notes("details"):
        tags.setdefault(task_id, place.partition(":")[2])
        for name, value in noted.items():
            details[name][place].append(value)
    for task in app.tasks.values():
        for name in surface.SETTINGS if task.__module__ == workflows.__name__ else ():
            details[f"Task.{name}"][f":{task.name}"] = getattr(task, name, None)
    for workflow, result in results.items():
        is_group = isinstance(result, GroupResult)
        kind, looks = ("GroupResult", surface.GROUP_RESULT) if is_group else ("AsyncResult", surface.RESULT)
        for name, look in looks.items():
            details[f"{kind}.{name}"][f"{workflow}:"] = _answer(look, result)
    text = _THESE_DAYS.sub("<time>", _text(details))
    text = _PROCESS.sub(lambda found: "the caller@" if int(found[1]) == os.getpid() else "the worker@", text)
    return json.loads(_ID.sub(lambda found: f"<{tags.get(found[0], 'id')}>", text), object_hook=_comparable)


def _text(value):
    return json.dumps(value, default=repr).replace("<Handle:", "<AsyncResult:")


def _answer(look, result):
    try:
        return json.loads(_text(look(result)))
    except Exception as error:
        return ["raises", repr(error)]


def _comparable(found):
    """Without what tracking adds to a message, and what depends on the moment."""
    kept = {name: value for name, value in found.items() if name != "vega" and not name.startswith("vega_")}
    if "priority" not in kept:
        kept.pop("redelivered", None)  # outside `request.delivery_info`, it is how kombu's Redis transport marks it
    return {**kept, "expiration": "<seconds>"} if kept.get("expiration") else kept or None


def _leaves(result):
    if result is None:
        return []
    own = [leaf for it in result.results for leaf in _leaves(it)] if isinstance(result, GroupResult) else [result]
    return [*_leaves(result.parent), *own]


def _stored(app, task_id):
    meta = app.backend.get_task_meta(task_id)
    return [meta["status"], meta["result"]]


def _outcome(result):
    if not result.ready():
        return "never ready"
    try:
        return ["returns", result.get(PATIENCE)]
    except Exception as error:
        return ["raises", error]
