"""The tasks of the chaos run. Each writes what it does to a file, outside the store."""

import json
import os
import time
from contextlib import contextmanager
from functools import cached_property

from celery import Task, chain, chord, current_task, group
from celery.backends.base import DisabledBackend

from tests.support import current, task, vega
from vega_celery import Failure, State, current_context
from vega_celery.runtime.outages import through_outage

RECOVERIES = 100


class WithoutBackend(Task):
    """The app has a result backend for its chords. A task with none is settled and cancelled by other statements."""

    @cached_property
    def backend(self):
        return DisabledBackend(self.app)


def write(what, **details):
    context = current_context()
    line = {"what": what, "id": context.id, "attempt": context.attempt, "at": time.time(), **details}
    with open(current.site.folder / "probe" / f"{os.getpid()}.jsonl", "a") as file:
        file.write(json.dumps(line) + "\n")


@contextmanager
def recorded(path, **details):
    request = current_task.request
    write("begin", path=path, worker=request.hostname, is_limited=any(request.timelimit or ()), **details)
    try:
        yield
    except BaseException as error:
        write("end", raised=type(error).__name__)
        raise
    write("end", raised=None)


def signature(spec):
    if "branches" in spec:
        return fan_out.si(spec)
    own = work.si(spec).set(**spec.get("options", {}))
    return signature(spec["first"]) | own if "first" in spec else own


def native_canvas(spec):
    """All its ids are fixed, so that the caller can send it again after an outage."""
    stages = [
        [step.s(*([] if at else [None]), it).set(task_id=it["path"], **it["options"]) for it in stage]
        for at, stage in enumerate(spec["stages"])
    ]
    if spec["shape"] == "chain":
        return chain(*(only for (only,) in stages))
    *before, header, (body,) = stages
    joined = chord(header, body)
    joined.tasks = group(header).set(task_id=f"{spec['path']}.header")  # `chord()` drops a group's options
    return chain(before[0][0], joined) if before else joined


def shown(value):
    return {"failure": value.task_id} if isinstance(value, Failure) else value


def act(self, spec, **details):
    with recorded(spec["path"], **details):
        context = current_context()
        (context.signal.sleep if spec["heeds"] else time.sleep)(spec["seconds"])
        if self.request.retries < spec["retries"]:
            raise self.retry(countdown=0.05)
        if spec["fails"]:
            raise ValueError(spec["path"])
        return [spec["path"], context.id, context.attempt]


@task(bind=True, base=WithoutBackend, max_recoveries=RECOVERIES)
def work(self, spec):
    return act(self, spec, key=spec.get("options", {}).get("key"))


@task(bind=True, base=WithoutBackend, max_recoveries=RECOVERIES, key="limit1-domain-{spec[domain]}")
def sync(self, spec):
    return act(self, spec, key=f"limit1-domain-{spec['domain']}")


@task(bind=True, max_recoveries=RECOVERIES)
def step(self, given, spec):
    return act(self, spec, given=given)


@task(base=WithoutBackend, max_recoveries=RECOVERIES)
def fan_out(spec):
    with recorded(spec["path"]):
        if spec["aside"]:
            with vega.scope():
                earlier = []
                for aside in spec["aside"]:
                    earlier = [signature(aside).apply_async(after=earlier)]
        kind, path = spec["kind"], spec["path"]
        options = {**spec["rule"], "then": gather.s(path), "compensate": undo.s(path) if spec["compensates"] else None}
        if kind == "map":
            each = sync if "domain" in spec["branches"][0] else work
            return vega.map(each.s().set(**spec["limits"], **spec.get("item_flow", {})), spec["branches"], **options)
        branches = [signature(branch) for branch in spec["branches"]]
        if kind == "open":
            return add_one_by_one(branches, spec.get("waits_after"), options)
        if kind == "n":
            return vega.wait_n(spec["need"], branches, **options)
        return (vega.wait_one if kind == "one" else vega.wait_all)(branches, **options)


def add_one_by_one(branches, waits_after, options):
    with vega.open_join(**options) as join:
        for index, branch in enumerate(branches):
            while index == waits_after and through_outage(join.snapshot).state in (State.IDLE, State.PARKED_DEPS):
                time.sleep(0.1)
            join.add(branch)
            write("added", join=join.id, index=index)
    return join


@task(max_recoveries=RECOVERIES)
def gather(merged, path):
    with recorded(f"{path}/then", merged=[shown(value) for value in merged]):
        return [path, current_context().id, current_context().attempt]


@task(max_recoveries=RECOVERIES)
def undo(outcomes, path):
    with recorded(f"{path}/undo", merged=[shown(value) for value in outcomes]):
        pass
