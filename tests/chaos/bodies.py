"""The tasks of the chaos run. Each writes what it does to a file, outside the store."""

import json
import os
import time
from contextlib import contextmanager

from celery import current_task

from tests.support import current, task, vega
from vega_celery import Failure, current_context

RECOVERIES = 100


def write(what, **details):
    context = current_context()
    line = {"what": what, "id": context.id, "attempt": context.attempt, "at": time.time(), **details}
    with open(current.site.folder / "probe" / f"{os.getpid()}.jsonl", "a") as file:
        file.write(json.dumps(line) + "\n")


@contextmanager
def recorded(path, **details):
    write("begin", path=path, worker=current_task.request.hostname, **details)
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


def shown(value):
    return {"failure": value.task_id} if isinstance(value, Failure) else value


@task(bind=True, max_recoveries=RECOVERIES)
def work(self, spec):
    with recorded(spec["path"], key=spec.get("options", {}).get("key")):
        context = current_context()
        (context.signal.sleep if spec["heeds"] else time.sleep)(spec["seconds"])
        if self.request.retries < spec["retries"]:
            raise self.retry(countdown=0.05)
        if spec["fails"]:
            raise ValueError(spec["path"])
        return [spec["path"], context.id, context.attempt]


@task(max_recoveries=RECOVERIES)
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
            return vega.map(work, spec["branches"], **options)
        branches = [signature(branch) for branch in spec["branches"]]
        if kind == "open":
            with vega.open_join(**options) as join:
                for branch in branches:
                    join.add(branch)
            return join
        if kind == "n":
            return vega.wait_n(spec["need"], branches, **options)
        return (vega.wait_one if kind == "one" else vega.wait_all)(branches, **options)


@task(max_recoveries=RECOVERIES)
def gather(merged, path):
    with recorded(f"{path}/then", merged=[shown(value) for value in merged]):
        return [path, current_context().id, current_context().attempt]


@task(max_recoveries=RECOVERIES)
def undo(outcomes, path):
    with recorded(f"{path}/undo", merged=[shown(value) for value in outcomes]):
        pass
