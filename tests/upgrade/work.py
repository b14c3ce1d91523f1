"""Tasks and calls that both releases run, so they use only what the released code has."""

from dataclasses import asdict, fields, is_dataclass, replace
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum

from tests.support import PATIENCE, current, probe, reaches, task, until, vega
from tests.support.stock import add, echo, fail, gated, record
from vega_celery import Failure, current_context

WIDE = 70
"""Enough branches to travel in parcels."""

RICH = {"price": Decimal("9.50"), "at": datetime(2030, 1, 2, 3, 4, tzinfo=timezone.utc), "text": "süß"}
EXPIRES = datetime(2100, 1, 1, tzinfo=timezone.utc)
OPTIONS = {"headers": {"customer": "ash"}, "queue": "mail", "priority": 3, "expires": EXPIRES, "soft_time_limit": 900}
AS_ASKED = {"customer": "ash", "queue": "mail", "priority": 3, "expires": EXPIRES.timestamp(), "soft_time_limit": 900}


@task(bind=True)
def describes(self, value=None):
    """How it was delivered: `AS_ASKED`, if it was called with `OPTIONS`."""
    request = self.request
    return {
        "customer": (request.headers or {}).get("customer"),
        "queue": request.delivery_info["routing_key"],
        "priority": request.delivery_info["priority"],
        "expires": request.expires and datetime.fromisoformat(request.expires).timestamp(),
        "soft_time_limit": request.timelimit and request.timelimit[1],
    }


@task
def packs():
    current_context().progress(2, 3, "packed jam", shelf=7)
    return RICH


@task(bind=True)
def updates_its_state(self, gate):
    self.update_state(state="PACKING", meta={"done": 1, "total": 4})
    probe.hold(gate)


@task(bind=True)
def retries(self, **options):
    if not self.request.retries:
        raise self.retry(countdown=0.1, **options)
    return [self.request.retries, (self.request.headers or {}).get("customer")]


@task
def total(values):
    return sum(values)


@task
def undoes(outcomes, name):
    probe.note(name, {branch: "failed" if isinstance(it, Failure) else it for branch, it in outcomes.items()})


@task
def hears(task_id):
    probe.note("errback", task_id)


@task
def follows(task_id):
    return vega.handle(task_id)


@task(bind=True)
def replaces(self, after):
    return self.replace(add.s(1, 2).set(after=after))


@task
def fails_until(gate):
    if not probe.notes(gate):
        raise ValueError("not yet")
    return gate


@task
def starts_children(name, fails=False):
    """Makes a call of each kind and notes the ids. Then it waits for its gate, or fails until that is mended."""
    runs = f"{name}'s children"
    children = [
        record.delay("twin", runs),
        record.delay("twin", runs),
        record.apply_async([RICH], {"name": runs}, headers={"customer": "ash"}, countdown=0.01),
        vega.wait_all({"a": record.s("a", runs), "b": echo.s("b") | record.s(runs)}, then=record.si("then", runs)),
        vega.map(record.s(runs), ["item"] * WIDE),
    ]
    with vega.open_join() as join:
        children += [join, join.add(record.s("added", runs))]
    probe.note(name, [child.id for child in children])
    if not fails:
        probe.hold(name)
    return vega.wait_all(
        [vega.handle(child.id) for child in children], then=fails_until.si("mended") if fails else None
    )


CHILD_RUNS = 7 + WIDE
"""How many bodies `starts_children` causes to note themselves."""


def create_store():
    vega.migrate()
    return current.site.sql("SELECT version_num FROM vega_version")[0][0]


def plain(value):
    """Without the classes of either release."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, BaseException):
        return [type(value).__name__, str(value)]
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: plain(it) for name, it in value.items()}
    return [plain(it) for it in value] if isinstance(value, list | tuple) else value


SNAPSHOT = (
    *("id", "name", "kind", "label", "meta", "state", "data", "error", "traceback", "reason", "cause_id", "progress"),
    *("attempt", "parent_id", "root_id", "branch", "key", "worker", "queue", "arguments", "counts", "resumed_from"),
    *("resumed_as", "created_at", "due_at", "started_at", "finished_at"),
)
EVENT = ("task_id", "type", "state", "reason", "attempt", "at", "cause_id")


def _picked(value, names):
    return {name: plain(getattr(value, name)) for name in names}


def read(ids=None):
    """The released fields of these tasks' trees, or of every task, by id."""
    if ids is None:
        snapshots = vega.find(limit=None)
    else:
        snapshots = [node.snapshot for task_id in ids for node in vega.handle(task_id).tree().walk()]
    # The first release gives a reused task the end of its earlier run.
    snapshots = [replace(it, finished_at=it.finished_at and max(it.finished_at, it.created_at)) for it in snapshots]
    return {
        it.id: {**_picked(it, SNAPSHOT), "events": [_picked(event, EVENT) for event in vega.handle(it.id).events()]}
        for it in snapshots
    }


def stream(cursor=None):
    """The events after the cursor, and the cursor after them."""
    events = list(vega.subscribe(cursor, follow=False))
    return [_picked(event, EVENT) for event in events], events[-1].cursor if events else cursor


def findings():
    return [asdict(finding) for finding in vega.check()]


def value_of(task_id):
    return vega.handle(task_id).get(timeout=PATIENCE)


def status_of(task_id):
    handle = vega.handle(task_id)
    return handle.state, handle.info


def cancel(task_id):
    vega.handle(task_id).cancel()


def resume(task_id):
    return vega.handle(task_id).resume().id


def finished_work():
    """Needs a worker. Returns ids by name, as the next two do."""
    failed = fail.apply_async(["no stock"], label="Order 43")
    cancelled = gated.delay("cancelled")
    reaches(cancelled, "running")
    cancelled.cancel()
    handles = {
        "success": packs.apply_async(label="Order 42", meta={"user": 7}),
        "error": failed,
        "cancelled": cancelled,
        "cancelled by its dependency": echo.apply_async(after=failed),
        "retried": retries.delay(),
        "tolerant join": vega.wait_all({"good": echo.s(1), "bad": fail.s()}, tolerate=1),
        "failed join": vega.wait_all([record.s(1, "charges"), fails_until.s("mended")], then=echo.s()),
        "failed before its then": vega.wait_all([fails_until.s("mended")], then=describes.s().set(**OPTIONS)),
        "failed task": fails_until.apply_async(["mended"], link=record.s("link of the failed task")),
        "failed parent": starts_children.delay("failed parent", fails=True),
    }
    for handle in handles.values():
        reaches(handle, "success", "error", "cancelled")
    return {name: handle.id for name, handle in handles.items()}


def work_under_way():
    """Needs a worker of four processes that does not serve "mail". Three are held at gates when it returns."""
    running = gated.apply_async(["running", 5], key="printer")
    parent = starts_children.delay("parent")
    cancelling = gated.delay("cancelling", heed=False)
    probe.noted("running")
    probe.noted("cancelling")
    cancelling.cancel()
    for child_id in probe.noted("parent")[0]:
        reaches(vega.handle(child_id), "success")

    undo = undoes.s("compensation")
    handles = {
        "running": running,
        "parent": parent,
        "cancelling": cancelling,
        "after": add.apply_async([1, 2], after=running),
        "keyed": echo.apply_async([RICH], key="printer"),
        "join": vega.wait_all([running, echo.s(1), echo.s(2) | add.s(3)], then=total.s()),
        "join with steps": vega.wait_all([running, vega.wait_one.s([echo.s(1)])], then=total.s() | add.s(10)),
        "compensated": vega.wait_all(
            {"charge": echo.s(59), "stock": fail.s().set(after=running.id)}, then=echo.s(), compensate=undo
        ),
        "gated map": vega.map(add.s(1), range(WIDE), then=total.s(), after=running),
        "map with a window": vega.map(add.s(1), range(3), max_parallel=1, after=running),
        "returned handle": follows.apply_async([running.id], link=record.s("link of the returned handle")),
        "replaced": replaces.delay(running.id),
        "retry": retries.apply_async(kwargs={"queue": "mail"}, headers={"customer": "ash"}),
        "options after": describes.apply_async(after=running, **OPTIONS),
        "options keyed": describes.apply_async(key="printer", **OPTIONS),
        "options then": vega.wait_all([running], then=describes.s().set(**OPTIONS)),
        "errback": fail.apply_async(after=running, link_error=hears.s()),
    }
    first = follows.s(running.id).set(task_id="first step", link=record.s("link of the chain"))
    handles["chain"] = (first | add.s(1) | add.s(2)).delay()
    for handle in (handles["returned handle"], handles["replaced"], vega.handle("first step")):
        until(lambda handle=handle: handle.snapshot().state == "parked:deps", "a body to return a handle")
    until(lambda: (it := handles["retry"].snapshot()).attempt and it.state == "queued", "the retry")
    until(lambda: _active() == {running.id, parent.id, cancelling.id}, "the worker to have done all that it can")
    return {name: handle.id for name, handle in handles.items()}


def _active():
    return {it.id for it in vega.find(state=["queued", "running", "cancelling"], limit=None) if it.queue != "mail"}


def work_for_no_worker():
    """For when no worker is up."""
    handles = {
        "lost": echo.apply_async(["lost"], queue="lossy"),
        "lost map": vega.map(add.s(1), range(WIDE), then=total.s(), queue="lossy"),
        "sent": add.delay(2, 2),
        "sent map": vega.map(add.s(2), range(WIDE), then=total.s()),
        "sent chain": (add.s(1, 1).set(link=record.s("link of the sent chain")) | add.s(1)).delay(),
        "countdown": add.apply_async([3, 3], countdown=0.1),
        "eta": add.apply_async([4, 4], eta=datetime.now(timezone.utc) + timedelta(seconds=0.1)),
        "far off": echo.apply_async(countdown=86400),
        "expired": echo.apply_async(countdown=0.2, expires=0.1),
        "options sent": describes.apply_async(**OPTIONS),
        "options delayed": describes.apply_async(countdown=0.1, **OPTIONS),
    }
    assert current.site.take_messages("lossy")
    return {name: handle.id for name, handle in handles.items()}


def order(**options):
    return vega.wait_all([add.s(1, 2), echo.s(4) | add.s(1)], then=total.s(), **options).id


def start_gated(name, options):
    return gated.apply_async([name], **options).id
