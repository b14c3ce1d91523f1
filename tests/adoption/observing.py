"""Runs every workflow on one app, and tells what Celery's users could observe of each."""

import json
import re
from collections import defaultdict
from functools import partial

from celery.result import GroupResult

from tests.adoption import workflows
from tests.adoption.apps import app_built_by, in_backend, unsettled
from tests.support import PATIENCE, probe, until

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def observe(site, build):
    """By workflow, a flat dict of observations, with tags in place of ids."""
    with app_built_by(site, build) as prelude:
        site.app.finalize()
        results = {name: _start(site.app, name) for name in workflows.WORKFLOWS}
        # One process takes the queue in order, so both apps run each workflow's tasks in the same order.
        worker = site.start_worker(concurrency=1, prelude=partial(workflows.observe_signals, prelude))
        for name in workflows.WAITS_FOR_A_TIMER:
            until(in_backend(results[name]).ready, name)
        until(lambda: _is_quiet(site), lambda: f"these to end: {unsettled(site)}")
        calls = defaultdict(list)
        for tag, *call in probe.notes("calls"):
            name, _, tag = tag.partition(":")
            calls[name].append((tag, *call))
        seen = {name: _observations(site.app, result, calls[name]) for name, result in results.items()}
        worker.kill()
        return seen


def _start(app, name):
    return workflows.WORKFLOWS[name](workflows.Calls(app, name)).apply_async()


def _is_quiet(site):
    """Nothing happened while two tasks went through the queue, one after the other."""
    before = probe.notes("calls")
    if hasattr(site.app, "vega") and unsettled(site):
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
    text = json.dumps(seen, default=repr).replace("<Handle:", "<AsyncResult:")
    return json.loads(_ID.sub(lambda found: f"<{tags.get(found[0], 'id')}>", text))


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
