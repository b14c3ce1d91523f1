"""Workflows whose code differs from one release to the next. A worker runs the release that it was started with."""

from functools import partial

from celery import Task

from tests.support import current, probe
from tests.support.current import task, vega, workflow
from vega_celery import current_context

release = 1


def deploy(site, number):
    for worker in site.workers:
        worker.kill()
    return site.start_worker(pool="threads", prelude=partial(_load, number))


def _load(number):
    global release
    release = number
    if number == 2:
        _redefine()


def _redefine():
    """The changes that are not inside a body."""

    def with_a_new_argument(run, currency):
        return order(run)

    changed = []
    for function, tracked, options in current.definitions:
        name = function.__name__
        if name in ("new_signature", "new_signature_with_autoretry"):
            function = with_a_new_argument
        if name == "plain_task":
            tracked = True
        if name != "unregistered":
            changed.append((function, tracked, options))
    current.definitions[:] = changed
    current.site.configure()


def effect(what, run):
    probe.note(f"effects {run}", what)
    return what


def effects(run):
    return probe.notes(f"effects {run}")


@task
def work(what, run):
    return effect(what, run)


@task
def undo(value, run):
    effect(f"undo {value}", run)


@task
def errback(task_id, *, run):
    effect("errback", run)


class Hooked(Task):
    def before_start(self, task_id, args, kwargs):
        if release == 2 and "before_start" in self.name:
            raise KeyError("a missing setting")  # the line of failing_before_start

    def on_failure(self, error, task_id, args, kwargs, info):
        effect("on_failure", args[0])

    def on_retry(self, error, task_id, args, kwargs, info):
        effect("on_retry", args[0])

    def on_success(self, value, task_id, args, kwargs):
        effect("on_success", args[0])


def begin(run):
    current_context().step(effect, "charge", run, undo=undo.s(run))


def finish(run):
    shipping = work.apply_async(["ship", run], after=vega.promise(f"packed {run}"))
    vega.promise(f"paid {run}").get()
    return shipping.get()


def order(run):
    begin(run)
    return finish(run)


hooked = partial(workflow, base=Hooked)


@hooked()
def new_step(run):
    begin(run)
    if release == 2:
        current_context().step(effect, "check", run)  # the line of new_step
    return finish(run)


@hooked()
def new_start(run):
    if release == 2:
        work.delay("check", run)  # the line of new_start
    return order(run)


@hooked()
def other_arguments(run):
    if release == 2:
        current_context().step(effect, "charge twice", run)  # the line of other_arguments
    return order(run)


@hooked()
def caught(run):
    begin(run)
    if release == 2:
        try:
            current_context().sleep(1)  # the line of caught
        except BaseException:
            for call in (
                partial(work.delay, "handler", run),
                partial(begin, run),
                lambda: vega.promise(f"packed {run}").cancel(),
            ):
                try:
                    call()
                except BaseException:
                    probe.note(f"refused {run}")
            return "caught"
    return finish(run)


@hooked()
def early_return(run):
    begin(run)
    return finish(run) if release != 2 else None


@hooked()
def early_error(run):
    begin(run)
    if release == 2:
        raise KeyError("a slip")  # the line of early_error
    return finish(run)


@hooked(bind=True)
def early_retry(self, run):
    begin(run)
    if release == 2:
        raise self.retry(countdown=0)  # the line of early_retry
    return finish(run)


@hooked()
def return_in_a_scope(run):
    begin(run)
    with vega.scope():  # the line of return_in_a_scope
        return finish(run) if release != 2 else None


@hooked()
def error_in_a_scope(run):
    begin(run)
    with vega.scope():  # the line of error_in_a_scope
        if release == 2:
            raise KeyError("a slip")
        return finish(run)


@hooked()
def new_signature(run):
    return order(run)


@hooked(autoretry_for=(Exception,), default_retry_delay=0)
def new_signature_with_autoretry(run):
    return order(run)


@hooked()
def failing_before_start(run):
    return order(run)


@hooked()
def plain_task(run):
    return order(run) if release != 2 else effect("plain body", f"{run} aside")


@hooked()
def unregistered(run):
    return order(run)


def retry_once(self, run):
    begin(run)
    if not self.request.retries:
        raise self.retry(countdown=3600)
    return "done"


@hooked(bind=True)
def retries_with_a_slip(self, run):
    return retry_once(self, run) if release != 2 else {}["currency"]


@hooked(bind=True)
def retries_with_failing_before_start(self, run):
    return retry_once(self, run)


@workflow
def patched(run):
    """Release 2 adds a guarded step, and release 3 removes the guard."""
    ctx = current_context()
    begin(run)
    vega.promise(f"first {run}").get()
    if release == 3 or (release == 2 and ctx.patched("check")):
        ctx.step(effect, "check", run)
    ctx.step(effect, "pack", run)
    vega.promise(f"second {run}").get()
    vega.promise(f"third {run}").get()
    return ctx.step(effect, "ship", run)
