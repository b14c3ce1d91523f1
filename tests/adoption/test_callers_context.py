"""What add-ons put in a message at the call reaches the body, however long it waits and whoever sends it.

The add-on here copies a context variable to a header in each of the three usual places, and restores it for the body.
"""

from collections import Counter
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
from celery import Celery, Task, signals
from celery.exceptions import Reject
from sqlalchemy.orm import Session

from tests.adoption.apps import app_built_by, comes_to_rest
from tests.adoption.variants import shared_site
from tests.support import PATIENCE, app, crashes, current, faults, probe, reaches, sites, task, vega
from tests.support.stock import echo, fail, gated

CONF = {"vega_lease_seconds": 2}
PLACES = ("apply_async", "send_task", "before_task_publish")

# Whatever is composed outside a caller's block and outside a body shows as a stranger's.
TENANT = ContextVar("tenant", default="stranger")


@contextmanager
def as_tenant(name):
    token = TENANT.set(name)
    try:
        yield
    finally:
        TENANT.reset(token)


def header(place):
    return {} if TENANT.get() is None else {place: TENANT.get()}


def of(tenant):
    return {} if tenant is None else dict.fromkeys(PLACES, tenant)


class TenantTask(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        options["headers"] = {**(options.get("headers") or {}), **header("apply_async")}
        return super().apply_async(args, kwargs, **options)


class TenantApp(Celery):
    def send_task(self, name, args=None, kwargs=None, **options):
        options["headers"] = {**(options.get("headers") or {}), **header("send_task")}
        return super().send_task(name, args, kwargs, **options)


def before_publish(sender, headers, **_):
    headers.update(header("before_task_publish"))
    probe.note("published", [sender, headers["id"], "before"])


def after_publish(sender, headers, **_):
    probe.note("published", [sender, headers["id"], "after"])


RECEIVERS = {
    signals.before_task_publish: before_publish,
    signals.after_task_publish: after_publish,
    signals.task_prerun: lambda task, **_: TENANT.set(task.request.get("before_task_publish")),
    signals.task_postrun: lambda **_: TENANT.set("stranger"),
}


def build(conf):
    with mock.patch.object(sites, "Celery", partial(TenantApp, task_cls=TenantTask)):
        return current.site._build()


def install(prelude):
    prelude()
    faults.instrument()
    for signal, receiver in RECEIVERS.items():
        signal.connect(receiver)


def prepare(site, stack):
    site.start_worker(concurrency=4, prelude=partial(install, stack.enter_context(app_built_by(site, build))))
    for signal, receiver in RECEIVERS.items():
        signal.connect(receiver)
        stack.callback(signal.disconnect, receiver)


_shared_site = shared_site(prepare)


@task(bind=True, acks_late=True)
def whose(self, *values, first=None):
    """Notes its id and headers. `first` is how its first run ends."""
    headers = self.request.headers or {}
    probe.note("ran", [self.request.id, {name: headers[name] for name in (*PLACES, "own") if name in headers}])
    if first == "dies":
        crashes.die_once("dies")
    elif first is not None and len(probe.notes("ran")) == 1:
        if first == "retries":
            raise self.retry(countdown=0.05)
        if first == "requeues":
            raise Reject(requeue=True)
        if first == "hangs":
            probe.hold("never")
        raise ValueError("the first run")


@task(bind=True)
def hands_over(self, how, fails):
    """Ends as a task of birch's does, so birch's is the context at hand when its own end is known."""
    with as_tenant("birch"):
        theirs = gated.s("a", fails=fails)
        if how == "replaces":
            return self.replace(theirs)
        return vega.wait_all([theirs]) if how == "joins" else theirs.delay()


@task(bind=True, key="plain")
def keyed(self):
    probe.note("keyed", [self.request.get("send_task"), TENANT.get()])


def headers_seen(runs):
    return [headers for _, headers in probe.noted("ran", runs)]


def published():
    return Counter((task_id, when) for name, task_id, when in probe.notes("published") if name == whose.name)


def once_for_each(ids):
    return Counter((task_id, when) for task_id in ids for when in ("before", "after"))


def ashs_gate(**options):
    with as_tenant("ash"):
        handle = gated.apply_async(["a"], **options)
    probe.noted("a")
    return handle


def in_a_transaction():
    engine = current.site.engine()
    with Session(engine) as session, session.begin(), vega.transaction(session):
        handle = whose.delay()
    engine.dispose()
    return handle


def lost():
    with faults.losing_messages(current.site):
        return whose.delay()


CALLS = {
    "at once": (lambda: whose.delay(), 1),
    "countdown": (lambda: whose.apply_async(countdown=0.2), 1),
    "eta": (lambda: whose.apply_async(eta=app.now() + timedelta(seconds=0.2)), 1),
    "after": (lambda: whose.apply_async(after=ashs_gate()), 1),
    "key": (lambda: ashs_gate(key="k") and whose.apply_async(key="k"), 1),
    "key and countdown": (lambda: ashs_gate(key="k") and whose.apply_async(key="k", countdown=0.2), 1),
    "replaced holder": (lambda: ashs_gate(key="k") and whose.apply_async(key="k", on_conflict="replace"), 1),
    "transaction": (in_a_transaction, 1),
    "lost message": (lost, 1),
    "recovery": (lambda: whose.delay(first="dies"), 2),
    "requeue": (lambda: whose.delay(first="requeues"), 2),
}


@pytest.mark.parametrize("way", [pytest.param(it, marks=[pytest.mark.faults] * (it == "lost message")) for it in CALLS])
def test_a_task_has_its_callers_context_and_is_announced_once_at_the_call(site, way):
    call, runs = CALLS[way]
    with as_tenant("birch"):
        handle = call()
    at_the_call = published()
    probe.release("a")
    handle.get(PATIENCE)
    assert probe.notes("ran") == [[handle.id, of("birch")]] * runs
    assert at_the_call == published() == once_for_each([handle.id])


def test_a_caller_with_no_context_is_not_given_the_key_holders(site):
    ashs_gate(key="k")
    with as_tenant(None):
        whose.apply_async(key="k")
    probe.release("a")
    assert headers_seen(1) == [{}]


def test_a_retry_is_a_call_from_the_body(site):
    with as_tenant("birch"):
        handle = whose.delay(first="retries")
    handle.get(PATIENCE)
    assert headers_seen(2) == [of("birch")] * 2
    assert published() == once_for_each([handle.id] * 2)


def test_a_resumed_run_has_the_first_callers_context(site):
    with as_tenant("birch"):
        handle = whose.delay(first="fails")
    reaches(handle, "error")
    with as_tenant("ash"):
        resumed = handle.resume()
    resumed.get(PATIENCE)
    assert probe.notes("ran") == [[handle.id, of("birch")], [resumed.id, of("birch")]]
    assert published() == once_for_each([handle.id])


def test_a_plain_message_keeps_its_context_while_it_waits_for_a_key(site):
    ashs_gate(key="plain")
    with as_tenant("birch"):
        app.send_task(keyed.name)
    probe.noted("skipped")
    probe.release("a")
    assert probe.noted("keyed") == [["birch", "birch"]]


def opened():
    with vega.open_join(then=whose.s()) as join:
        join.add(whose.s())
        join.add(ashs_gate())


JOINS = {
    "branches": (lambda: vega.wait_all([whose.s(), whose.s()]), 2),
    "gated branches": (lambda: vega.wait_all([whose.s(), whose.s()], after=ashs_gate()), 2),
    "a chain as a branch": (lambda: vega.wait_all([whose.s() | whose.s()]), 2),
    "a nested join": (lambda: vega.wait_all([echo.s() | vega.wait_all.s([whose.s()], then=whose.s())]), 2),
    "then": (lambda: vega.wait_all([ashs_gate()], then=whose.s()), 1),
    "a chain as then": (lambda: vega.wait_one([ashs_gate()], then=whose.s() | whose.s()), 2),
    "compensation": (lambda: vega.wait_all([fail.s(), ashs_gate()], compensate=whose.s()), 1),
    "wide map": (lambda: vega.map(whose, range(faults.WIDE)), faults.WIDE),
    "max_parallel": (lambda: vega.map(whose, range(3), max_parallel=1), 3),
    "open join": (opened, 2),
    "backup": (lambda: vega.wait_all([whose.s(first="hangs")], backup_after=0.1), 2),
}


@pytest.mark.parametrize("way", JOINS)
def test_each_part_of_a_join_has_its_callers_context_and_is_announced_once_at_the_call(site, way):
    call, runs = JOINS[way]
    with as_tenant("birch"):
        call()
    at_the_call = published()
    probe.release("a")
    assert headers_seen(runs) == [of("birch")] * runs
    comes_to_rest(site)
    assert at_the_call == published() == once_for_each({task_id for task_id, _ in probe.notes("ran")})


def test_each_branch_of_an_open_join_has_the_context_that_added_it(site):
    with as_tenant("ash"), vega.open_join() as join, as_tenant("birch"):
        join.add(whose.s())
    assert headers_seen(1) == [of("birch")]


def test_a_receiver_sees_each_item_of_a_wide_map(site):
    def add_item(body, headers, **_):
        headers["own"] = body[0][0]

    signals.before_task_publish.connect(add_item)
    try:
        join = vega.map(whose, range(faults.WIDE))
    finally:
        signals.before_task_publish.disconnect(add_item)
    join.get(PATIENCE)
    items = {node.snapshot.id: node.snapshot.branch for node in join.tree().children}
    assert {task_id: headers.get("own") for task_id, headers in probe.notes("ran")} == items


def followed(first, fails):
    """By two tasks, of which one has a header of its own."""
    marked = whose.si().set(headers={"own": "yes"})
    return first.set(link_error=[whose.si(), marked]) if fails else first.set(link=marked) | whose.si()


def assert_both_follow_as(tenant):
    assert sorted(headers_seen(2), key=len) == [of(tenant), {**of(tenant), "own": "yes"}]


each_tenant = pytest.mark.parametrize("tenant", ["ash", None], ids=["a context", "none"])


@each_tenant
@pytest.mark.parametrize("how", ["returns a handle", "replaces", "joins"])
@pytest.mark.parametrize("fails", [False, True], ids=["link and step", "errbacks"])
def test_what_follows_late_has_its_predecessors_context(site, tenant, how, fails):
    first = hands_over.s(how, fails)
    handle = first.freeze()
    with as_tenant(tenant):
        followed(first, fails).delay()
    reaches(handle, "parked:deps")
    probe.release("a")
    assert_both_follow_as(tenant)


@each_tenant
def test_what_follows_a_join_has_the_context_of_the_joins_call(site, tenant):
    with as_tenant("birch"):
        theirs = gated.delay("a")
    with as_tenant(tenant):
        followed(vega.wait_all.s([theirs], then=echo.s()), fails=False).delay()
    probe.release("a")
    assert_both_follow_as(tenant)


@pytest.mark.faults
@each_tenant
def test_what_follows_a_crash_has_its_predecessors_context(site, tenant):
    comes_to_rest(site)
    crashes.arm("after settle")
    with as_tenant(tenant):
        followed(echo.s(), fails=False).delay()
    crashes.happened("after settle")
    assert_both_follow_as(tenant)
