"""A shop whose tasks have other names in each release. The bodies are the same in all."""

from functools import partial
from types import FunctionType

from celery import chain
from celery.local import Proxy

from tests.support import current, probe
from tests.support.current import vega
from vega_celery import current_context

WIDE = 70
release = 1
_defined = []


def define(number):
    """Gives the site's next app the tasks of that release. Each function is renamed with its task."""
    global release
    release = number
    current.definitions[:] = [it for it in current.definitions if it[0].__module__ != __name__]
    for function, tracked, options in _defined:
        *aliases, name = [f"v{n}.{function.__name__}_{n}" for n in range(1, number + 1)]
        renamed = FunctionType(function.__code__, globals(), name.partition(".")[2], function.__defaults__)
        renamed.__qualname__ = renamed.__name__
        current.definitions.append((renamed, tracked, {**options, "name": name, "aliases": aliases}))


def load(number):
    define(number)
    current.site.configure()


def deploy(site, number):
    for worker in site.workers:
        worker.kill()
    load(number)
    return site.start_worker(pool="prefork", concurrency=6, prelude=partial(load, number))


def task(function=None, *, tracked=True, **options):
    def decorate(function):
        _defined.append((function, tracked, options))
        return Proxy(lambda: current.site.app.tasks[f"v{release}.{function.__name__}_{release}"])

    return decorate if function is None else decorate(function)


workflow = partial(task, tracked="workflow")


def effects(run):
    return sorted(probe.notes(f"effects {run}"))


def effect(run, what):
    probe.note(f"effects {run}", what)
    return what


@task
def charge(what, run):
    return effect(run, str(what))


@task
def ship(_, run):
    return effect(run, "ship")


@task
def refund(_, run):
    effect(run, "refund")


@task
def errback(task_id, *, run):
    effect(run, "errback")


@task
def needs_release(number, run):
    probe.note(f"keys {run}", current_context().idempotency_key)
    if release < number:
        raise ValueError("not in this release")
    return effect(run, "mended")


@task(bind=True, max_retries=None)
def retries(self, run):
    if release < 3:
        raise self.retry(countdown=0.3)
    if not probe.notes("retried"):
        probe.note("retried")
        raise self.retry(countdown=0)
    return effect(run, "retried")


@task
def pay(run):
    """As a step, it is cut short in each release but the last."""
    probe.note(f"keys {run}", current_context().step_id)
    until_release(3)


def until_release(number):
    if release < number:
        probe.hold("never", heed=False)


def start_everything(run):
    """Each kind of call that both a task and a workflow can make."""
    first = charge.delay("twin", run)
    handles = [
        first,
        charge.delay("twin", run),
        charge.apply_async(["linked", run], task_id=f"linked {run}", link=charge.si("link", run)),
        vega.wait_all({"a": charge.s("named", run), 1: charge.s("chained", run) | ship.s(run)}, then=ship.s(run)),
        vega.wait_all([first, vega.wait_one.s([charge.s("nested", run)])], compensate=refund.s(run)),
        vega.map(charge.s(run), range(WIDE)),
    ]
    with vega.open_join(then=ship.s(run)) as join:
        join.add(charge.s("added", run))
        join.add(first)
    return [*handles, join]


EVERYTHING = ["twin", "twin", "linked", "link", "named", "chained", "nested", "added", *["ship"] * 3]
EVERYTHING += map(str, range(WIDE))


@task
def recovered(run):
    """Each release makes one more of the same call, and is then killed."""
    ids = [it.id for it in start_everything(run)] + [charge.delay("again", run).id for _ in range(release)]
    probe.note(f"ids {run}", ids)
    until_release(3)


@task(cascade_errors=False)  # a cancel would race with the children
def resumed(run):
    handles = start_everything(run) + [charge.delay("again", run) for _ in range(release)]
    return vega.wait_all([*handles, needs_release.s(3, run)])


def run_everything(run):
    ctx = current_context()
    for handle in start_everything(run):
        handle.get()
    ctx.step(charge, "step", run)
    ctx.step(start_inside, run)


def start_inside(run):
    charge.delay("inside", run)


@workflow
def replayed(run):
    run_everything(run)
    for number in (2, 3):
        charge.delay("again", run).get()
        vega.promise(f"release {number}").get()


@workflow(cascade_errors=False)
def resumed_workflow(run):
    run_everything(run)
    for number in (2, 3):
        charge.delay("again", run).get()
        vega.wait_all([charge.s("beside", run), needs_release.s(number, f"{run} {number}")]).get()


@workflow(bind=True)
def retried_workflow(self, run):
    run_everything(run)
    vega.promise("release 3").get()
    if not self.request.retries:
        raise self.retry(countdown=0)


@workflow(bind=True)
def rearranged(self, run, is_retry=False):
    """In its retry the same tasks are in another join, or are started in another way."""
    if not is_retry:
        vega.wait_all([charge.s("kept", run), charge.s("moved", run)], then=charge.si("then", run)).get()
        vega.promise("release 3").get()
        raise self.retry([run, True], countdown=0)
    vega.wait_all([charge.s("new", run), charge.s("kept", run)], then=charge.si("then", run)).get()
    charge.delay("moved", run).get()


@workflow(cascade_errors=False)
def changed_join(run):
    vega.wait_all([charge.s("beside", run), needs_release.s(3, f"{run} {release}")], then=ship.s(run)).get()


@workflow
def changed_amount(run):
    charge.delay(f"amount {release}", run).get()
    needs_release.delay(3, run).get()


def start_inside_and_wait(run):
    probe.note(f"ids {run}", charge.delay("inside", run).id)
    until_release(3)


@workflow
def cut_short(run):
    current_context().step(pay if run == "pay" else start_inside_and_wait, run)


@workflow
def undone(run):
    charge.apply_async(["paid", run], undo=refund.s(run)).get()
    vega.promise("never").get()


def start_waiting(gate):
    """Work that the first release stores, and leaves to the last."""
    late = partial(charge.signature, after=gate)
    failing = needs_release.signature([9, "failing"], after=gate)
    return {
        "link": late(["first", "link"]).apply_async(link=ship.s("link")),
        "errback": failing.clone().apply_async(link_error=errback.s(run="errback")),
        "chain": chain(late(["first", "chain"]), ship.s("chain")).delay(),
        "then": vega.wait_all([late(["first", "then"])], then=ship.s("then")),
        "compensation": vega.wait_all(
            [charge.s("first", "compensation"), failing], compensate=refund.s("compensation")
        ),
    }
