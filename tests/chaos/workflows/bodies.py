"""Acts out a workflow. Each stretch, effect and undo, and each answer that a body gets, is written to a file."""

import json
import os
import time
from contextlib import contextmanager, suppress

from celery import current_task

from tests.chaos.bodies import RECOVERIES, WithoutBackend, recorded
from tests.support import current, task, vega
from tests.support.current import workflow
from vega_celery import JoinFailed, WaitTimeout, current_context

OPTIONS = {"base": WithoutBackend, "max_recoveries": RECOVERIES}


class Broken(Exception):
    """A failure that the workload asked for. Its arguments are the value that there would have been."""


def write(what, path, **details):
    claim = current_context().claim
    line = {"what": what, "path": path, "id": claim.id, "epoch": claim.epoch, "at": time.time(), **details}
    with open(current.site.folder / "probe" / f"{os.getpid()}.workflows", "a") as file:
        file.write(json.dumps(line) + "\n")


@contextmanager
def act(kind, path, **details):
    """Gives a value that names this one execution."""
    context, request = current_context(), current_task.request
    write("begin", path, kind=kind, worker=request.hostname, retries=request.retries, **details)
    try:
        yield [path, context.id, context.claim.epoch]
    except BaseException as error:
        write("end", path, raised=type(error).__name__, error=str(error)[:300])
        raise
    # A body that has been told of its cancel does not succeed by returning.
    write("end", path, raised="Aborted" if kind == "workflow" and context.signal.seen else None)


def do(kind, path, spec, **details):
    with act(kind, path, **details) as value:
        (current_context().signal.sleep if spec.get("heeds") else time.sleep)(spec["seconds"])
        for failure in range(spec["fails"]):
            with suppress(FileExistsError):
                (current.site.folder / "probe" / f"{path}.{kind}.{failure}.failed").touch(exist_ok=False)
                raise Broken(*value)
        return value


def as_step(spec):
    return do("step", spec["path"], spec, step_id=current_context().step_id)


@task(**OPTIONS)
def as_task(spec):
    with recorded(spec["path"]):
        return do("task", spec["path"], spec)


@task(**OPTIONS)
def as_then(merged, spec):
    with recorded(spec["path"]):
        return do("join", spec["path"], spec, merged=merged)


@task(**OPTIONS)
def as_undo(value, path, spec, run_id):
    with recorded(path):
        do("undo", f"{path}-undo", spec, given=value, undoes=path, run_id=run_id)


@workflow(bind=True, max_retries=None, **OPTIONS)
def as_workflow(self, spec):
    with act("workflow", spec["path"]) as value:
        try:
            for call in spec["calls"]:
                CALLS[call["kind"]](call)
        except (Broken, JoinFailed) as error:
            if self.request.retries < spec["retries"]:
                raise self.retry(exc=error, countdown=0.05) from error
            raise
        return value


def signature(spec):
    return (as_workflow if spec["kind"] == "workflow" else as_task).si(spec)


def undo_of(spec):
    if not (own := spec.get("undo")):
        return None
    undo = as_undo.s(spec["path"], own, current_context().id)
    key = current_task.request.args[0].get("key")
    return undo.set(key=key) if key and own["takes_key"] else undo


def saw(spec, how, answer, **details):
    write("saw", spec["path"], how=how, answer=answer, **details)


def ask(spec, get):
    try:
        saw(spec, "value", get())
    except Broken as error:
        saw(spec, "error", list(error.args), is_caught=bool(spec.get("is_caught")))
        if not spec.get("is_caught"):
            raise


def wait(spec, handle):
    write("arrived", spec["path"])
    try:
        ask(spec, lambda: handle.get(timeout=spec["timeout"]))
    except WaitTimeout:
        saw(spec, "timeout", None)
        saw(spec, "ready", handle.ready())
        if spec["insists"]:
            ask(spec, handle.get)


def step(spec):
    ask(spec, lambda: current_context().step(as_step, spec, undo=undo_of(spec)))


def start(spec):
    return signature(spec).apply_async(undo=undo_of(spec))


def sleep(spec):
    context = current_context()
    write("arrived", spec["path"])
    context.sleep(spec["seconds"])
    saw(spec, "slept", context.now().timestamp())


def join(spec):
    options = {"then": as_then.s(spec), "undo": undo_of(spec)}
    if spec["is_open"]:
        with vega.open_join(**options) as handle:
            for branch in spec["calls"]:
                handle.add(signature(branch))
    else:
        handle = vega.wait_all(map(signature, spec["calls"]), **options)
    ask(spec, handle.get)


def scope(spec):
    started = []
    with vega.scope():
        for call in spec["calls"]:
            step(call) if call["kind"] == "step" else started.append((call, start(call)))
    for call, handle in started:
        ask(call, handle.get)


CALLS = {
    "step": step,
    "task": lambda spec: wait(spec, start(spec)),
    "workflow": lambda spec: wait(spec, start(spec)),
    "promise": lambda spec: wait(spec, vega.promise(spec["path"])),
    "sleep": sleep,
    "join": join,
    "scope": scope,
}
