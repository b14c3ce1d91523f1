"""Ordinary Celery code, which notes all that it can observe. Each call has a `tag`: its workflow and its own name."""

from datetime import datetime, timezone

from celery import Celery, Task, chain, chord, group, signals
from celery.canvas import StampingVisitor
from celery.exceptions import Ignore, Reject, Retry

from tests.adoption import surface
from tests.support import probe

_bodies = []
LONG_AGO, FAR_OFF = (datetime(year, 1, 1, tzinfo=timezone.utc) for year in (2001, 2099))
NOBODYS_QUEUE = "aside"


class OutOfStock(Exception):
    pass


def note(kwargs, task_id, what, *details):
    if "tag" in (kwargs or {}):
        probe.note("calls", [kwargs["tag"], task_id, what, *details])


def note_details(kwargs, task_id, details):
    """By name, what is compared across all workflows."""
    if "tag" in (kwargs or {}):
        probe.note("details", [kwargs["tag"], task_id, details])


class Observed(Task):
    def before_start(self, task_id, args, kwargs):
        note(kwargs, task_id, "before_start")

    def on_success(self, retval, task_id, args, kwargs):
        note(kwargs, task_id, "on_success", retval)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note(kwargs, task_id, "on_retry", exc)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note(kwargs, task_id, "on_failure", exc)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        note(kwargs, task_id, "after_return", status)


class Refusing(Observed):
    def before_start(self, task_id, args, kwargs):
        raise OutOfStock("before the start")


class RetryingOnFailure(Observed):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        super().on_failure(exc, task_id, args, kwargs, einfo)
        self.retry(countdown=0, throw=False)


class Shadowed(Observed):
    def shadow_name(self, args, kwargs, options):
        return f"shadow of {args[0]}"


class Rerouting(Observed):
    def on_replace(self, sig):
        return super().on_replace(sig.set(headers={"tenant": "from on_replace"}))


def _attribute(request, name):
    value = request.get(name)
    return value() if callable(value) else value


def _before_publish(sender, body, headers, exchange, routing_key, properties, declare, retry_policy, **_):
    route = {"exchange": exchange, "routing_key": routing_key, "declare": [it.name for it in declare or ()]}
    seen = {"sender": sender, "args": body[0], "headers": headers, "properties": properties, "policy": retry_policy}
    note_details(body[1], headers["id"], {"before_task_publish": {**seen, **route}})


def _after_publish(sender, body, headers, exchange, routing_key, **_):
    note_details(body[1], headers["id"], {"after_task_publish": [sender, headers["id"], exchange, routing_key]})


PUBLISH_RECEIVERS = {signals.before_task_publish: _before_publish, signals.after_task_publish: _after_publish}


def _on_prerun(task_id, task, args, kwargs, **_):
    request = task.request
    note_details(kwargs, task_id, {f"request.{name}": _attribute(request, name) for name in surface.REQUEST})
    kept = {name: request.get(name) for name in ("retries", "shadow", "stamps", "tenant")}
    kept |= {"priority": request.delivery_info["priority"], "limits": any(request.timelimit) and request.timelimit}
    note(kwargs, task_id, "task_prerun", args, {name: value for name, value in kept.items() if value})
    note(kwargs, task_id, "lineage", request.parent_id, request.root_id)
    note(kwargs, task_id, "group", bool(request.group))


_RECEIVERS = {
    **PUBLISH_RECEIVERS,
    signals.task_prerun: _on_prerun,
    signals.task_postrun: lambda task_id, kwargs, state, **_: note(kwargs, task_id, "task_postrun", state),
    signals.task_success: lambda sender, **_: note(sender.request.kwargs, sender.request.id, "task_success"),
    signals.task_failure: lambda task_id, kwargs, exception, **_: note(kwargs, task_id, "task_failure", exception),
    signals.task_retry: lambda request, **_: note(request.kwargs, request.id, "task_retry"),
    signals.task_revoked: lambda request, expired, **_: note(request.kwargs, request.id, "task_revoked", expired),
}


def observe_signals(prelude):
    prelude()
    for signal, receiver in _RECEIVERS.items():
        signal.connect(receiver, weak=False)


def plain_app(conf):
    app = Celery("workflows", set_as_current=False, task_cls=Observed)
    app.conf.update(conf, result_extended=True)
    for function, options in _bodies:
        app.task(name=function.__name__, shared=False, **{"bind": True, **options})(function)
    return app


class Calls:
    """`s.add("a", 1, 2)` is the signature of `add(1, 2)`, tagged `a`."""

    def __init__(self, app, workflow):
        self.app, self.workflow = app, workflow

    def __getattr__(self, name):
        return lambda tag, *args: self.app.tasks[name].s(*args, tag=f"{self.workflow}:{tag}")


def body(**options):
    return lambda function: _bodies.append((function, options))


def _inside(task, tag):
    return Calls(task.app, tag.partition(":")[0])


@body()
def add(self, one, other=0, tag=None):
    return one + other


@body()
def echo(self, *values, tag):
    return list(values)


@body()
def total(self, values, tag):
    return sum(values)


@body()
def fail(self, *values, tag):
    raise OutOfStock("no more", 3)


@body(ignore_result=True)
def unheard(self, value, tag):
    return value


@body(ignore_result=True, store_errors_even_if_ignored=True)
def fails_unheard(self, tag):
    raise OutOfStock("unheard")


@body(max_retries=2)
def flaky(self, failures, tag):
    if self.request.retries < failures:
        raise self.retry(exc=OutOfStock("not yet"), countdown=0)
    return self.request.retries


@body(autoretry_for=(OutOfStock,), max_retries=2, default_retry_delay=0)
def autoretried(self, failures, tag):
    if self.request.retries < failures:
        raise OutOfStock("not yet")
    return self.request.retries


@body()
def counts_down(self, left, tag):
    if left:
        raise self.retry(args=[left - 1], countdown=0.05)
    return self.request.retries


@body()
def retry_by_hand(self, tag):
    probe.note(tag)
    if len(probe.notes(tag)) == 1:
        raise Retry(when=0)
    return 1


@body(base=RetryingOnFailure)
def retried_by_hook(self, tag):
    return 1 / self.request.retries


@body(base=Refusing)
def refused(self, tag):
    return "ran"


@body()
def ignores(self, *values, tag):
    raise Ignore


@body()
def rejects(self, tag):
    raise Reject("not for us", requeue=False)


@body(acks_late=True)
def requeues(self, tag):
    probe.note(tag)
    if len(probe.notes(tag)) == 1:
        raise Reject("later", requeue=True)
    return "second delivery"


@body()
def progresses(self, tag):
    self.update_state(state="PROGRESS", meta={"current": 1, "total": 2})
    seen = self.backend.get_task_meta(self.request.id)
    return [seen["status"], seen["result"]]


@body()
def ends_itself(self, tag):
    self.update_state(state="SUCCESS", meta={"by": "hand"})
    raise Ignore


@body()
def unserialisable(self, tag):
    return {1}


@body()
def spawns(self, fails, tag):
    _inside(self, tag).add("child", 1, 2).delay()
    if fails:
        raise OutOfStock("after the start")


@body()
def returns_result(self, tag):
    return _inside(self, tag).add("child", 1, 2).delay()


@body()
def replaces(self, *given, tag):
    return self.replace(self.app.signature(given[-1]))


@body(ignore_result=True)
def replaces_unheard(self, replacement, tag):
    return self.replace(self.app.signature(replacement))


@body()
def widens(self, tag):
    self.add_to_chord(_inside(self, tag).add("added", 1))
    return 1  # the same, since Celery orders these two by their ids


@body()
def retries_elsewhere(self, tag):
    raise self.retry(exc=OutOfStock("not yet"), countdown=0, queue=NOBODYS_QUEUE)


@body(base=Shadowed)
def shadowed(self, value, tag):
    return self.request.shadow


@body(base=Rerouting)
def reroutes(self, replacement, tag):
    return self.replace(self.app.signature(replacement))


@body()
def delays(self, tag):
    self.app.tasks["add"].delay(1, 2, tag=f"{tag}'s child")
    self.app.tasks["add"].apply_async([3], {"tag": f"{tag}'s stranger"}, add_to_parent=False)
    return len(self.request.children)


@body(trail=False)
def leaves_no_trail(self, tag):
    _inside(self, tag).add("child", 1, 2).delay()


@body()
def calls_in_place(self, tag):
    add = self.app.tasks["add"]
    self.push_request(retries=7)
    pushed = [self.request.retries, len(self.request_stack)]
    self.pop_request()
    return [add(1, 2), add.apply([3, 4]).get(disable_sync_subtasks=False), pushed, self.request.retries]


@body()
def sends_its_twin(self, again, tag):
    if again:
        self.signature_from_request(args=[False], kwargs={"tag": f"{tag}'s twin"}, task_id=None).delay()


@body()
def sends_an_event(self, tag):
    self.send_event("task-counted", count=1)


@body(track_started=True)
def started(self, tag):
    return self.backend.get_state(self.request.id)


@body(throws=(OutOfStock,))
def fails_as_expected(self, tag):
    raise OutOfStock("expected")


@body(bind=False)
def errback(request, error, traceback, tag):
    note({"tag": tag}, None, "errback", request.id, error, request.args, request.kwargs)


@body(bind=False)
def errback_by_id(task_id, *, tag):
    return task_id


class Stamper(StampingVisitor):
    def on_signature(self, sig, **headers):
        return {"order": 42}


def _stamped(canvas):
    canvas.stamp(Stamper())
    return canvas


def _pair(s):
    return [s.add("a", 1), s.add("b", 2)]


WORKFLOWS = {
    "success": lambda s: s.add("a", 1, 2),
    "failure": lambda s: s.fail("a"),
    "options": lambda s: s.add("a", 1).set(headers={"tenant": "x"}, shadow="sum", time_limit=90, soft_time_limit=80),
    "countdown": lambda s: s.add("a", 1).set(countdown=0.05),
    "failing before_start": lambda s: s.refused("a").on_error(s.errback("e")),
    "retry": lambda s: s.flaky("a", 2).set(headers={"tenant": "x"}),
    "retries run out": lambda s: s.flaky("a", 9).on_error(s.errback("e")),
    "retry with new arguments": lambda s: s.counts_down("a", 2),
    "retry in a chain": lambda s: s.add("a", 1) | s.flaky("b") | s.add("c", 5),
    "retry in a chord": lambda s: chord([s.flaky("a", 1), s.add("b", 2)], s.total("t")),
    "retry from on_failure": lambda s: s.retried_by_hook("a"),
    "Retry raised by hand": lambda s: s.retry_by_hand("a"),
    "autoretry": lambda s: s.autoretried("a", 1),
    "autoretries run out": lambda s: s.autoretried("a", 9),
    "chain": lambda s: s.add("a", 1, 2) | s.add("b", 3) | s.echo("c", "x"),
    "immutable step": lambda s: s.add("a", 1) | s.add("b", 5).set(immutable=True),
    "stamped chain": lambda s: _stamped(s.flaky("a", 1) | s.add("b", 1)),
    "failure in a chain": lambda s: (s.add("a", 1) | s.fail("b") | s.add("c")).on_error(s.errback("e")),
    "group": lambda s: group(_pair(s)),
    "failure in a group": lambda s: group(s.add("a", 1), s.fail("b")),
    "chord": lambda s: chord(_pair(s), s.total("t")),
    "empty chord": lambda s: chord([], s.total("t")),
    "failure in a header": lambda s: chord([s.fail("a"), s.add("b", 1)], s.total("t").on_error(s.errback("e"))),
    "failure in a chord's body": lambda s: chord(_pair(s), s.fail("t").on_error(s.errback("e"))),
    "add_to_chord": lambda s: chord([s.widens("a")], s.total("t")),
    "group in a chain": lambda s: s.add("first", 1) | group(_pair(s)) | s.total("t") | s.add("last", 1),
    "chains in a chord": lambda s: chord([s.add("a", 1) | s.add("b", 1), s.add("c", 5) | s.add("d", 1)], s.total("t")),
    "failure in a header's chain": lambda s: chord([s.fail("a") | s.add("b"), s.add("c", 1)], s.total("t")),
    "chord in a chord": lambda s: chord([chord(_pair(s), s.total("inner")), s.add("c", 4)], s.total("t")),
    "chunks": lambda s: s.app.tasks["add"].chunks([(1, 1), (2, 2), (3, 3)], 2).group(),
    "link": lambda s: s.add("a", 1).set(link=s.add("l", 1), link_error=s.errback("e")),
    "several links": lambda s: s.add("a", 1).set(link=[s.add("l", 1), s.add("m", 2)]),
    "link to a chain": lambda s: s.add("a", 1).set(link=s.add("l", 1) | s.add("m", 2)),
    "errbacks": lambda s: s.fail("a").set(link=s.add("l"), link_error=[s.errback("e"), s.errback_by_id("f")]),
    "child": lambda s: s.spawns("a", False),
    "child of a failure": lambda s: s.spawns("a", True),
    "returned AsyncResult": lambda s: s.returns_result("a"),
    "replace with a task": lambda s: s.replaces("r", s.add("a", 1, 2)),
    "replace with a chain": lambda s: s.replaces("r", s.add("a", 1) | s.add("b", 2)),
    "replace with a group": lambda s: s.replaces("r", group(_pair(s))),
    "replace with a chord": lambda s: s.replaces("r", chord(_pair(s), s.total("t"))),
    "replace twice": lambda s: s.replaces("r", s.replaces("q", s.add("a", 1))),
    "replace in a chain": lambda s: chain(s.add("z", 1), s.replaces("r", s.add("a", 5)), s.add("b", 1)),
    "replace in a chord": lambda s: chord(
        [s.replaces("r", s.add("a", 1) | s.add("b", 1)), s.add("c", 5)], s.total("t")
    ),
    "replace with a link": lambda s: s.replaces("r", s.add("a", 1)).set(link=s.add("l", 1)),
    "replace with a failure": lambda s: s.replaces("r", s.fail("a")).on_error(s.errback("e")),
    "replace with a failing chain": lambda s: s.replaces("r", s.fail("a") | s.add("b")) | s.add("c"),
    "replace with a failing group": lambda s: s.replaces("r", group(s.fail("a"), s.add("b", 1))),
    "replace under ignore_result": lambda s: s.replaces_unheard("r", s.add("a", 5)) | s.add("b", 1),
    "replace with ignore_result": lambda s: s.replaces("r", s.unheard("a", 5)) | s.add("b", 1),
    "Ignore": lambda s: s.ignores("a").set(link=s.add("l")),
    "Ignore in a chain": lambda s: s.ignores("a") | s.echo("b"),
    "Reject": lambda s: s.rejects("a").on_error(s.errback("e")),
    "Reject with requeue": lambda s: s.requeues("a"),
    "expired at the call": lambda s: s.add("a", 1).set(expires=-1),
    "expired in a chain": lambda s: s.add("a", 1).set(expires=-1) | s.add("b"),
    "ignore_result": lambda s: s.unheard("a", 1),
    "ignore_result at the call": lambda s: s.add("a", 1).set(ignore_result=True),
    "ignore_result in a chain": lambda s: s.unheard("a", 1) | s.add("b", 1),
    "ignore_result in a chord": lambda s: chord([s.unheard("a", 1), s.add("b", 1)], s.total("t")),
    "errors kept under ignore_result": lambda s: s.fails_unheard("a"),
    "update_state": lambda s: s.progresses("a"),
    "update_state, then Ignore": lambda s: s.ends_itself("a"),
    "unserialisable result": lambda s: s.unserialisable("a"),
    "eta and expires": lambda s: s.add("a", 1).set(eta=LONG_AGO, expires=FAR_OFF),
    "expires in seconds": lambda s: s.flaky("a", 1).set(expires=3600),
    "message options": lambda s: s.flaky("a", 1).set(
        argsrepr="(hidden)", kwargsrepr="{hidden}", compression="zlib", priority=0, app_id="shop"
    ),
    "never taken": lambda s: s.add("a", 1).set(queue=NOBODYS_QUEUE),
    "during a retry": lambda s: s.retries_elsewhere("a"),
    "unfinished group": lambda s: group(s.add("a", 1), s.add("b", 1).set(queue=NOBODYS_QUEUE)),
    "si": lambda s: s.add("a", 1) | s.app.tasks["add"].si(5, tag="si:b"),
    "map": lambda s: s.app.tasks["add"].map([1, 2]),
    "starmap": lambda s: s.app.tasks["add"].starmap([(1, 2), (3, 4)]),
    "shadow_name": lambda s: s.add("a", 1) | s.shadowed("b"),
    "delay in a body": lambda s: s.delays("a"),
    "no trail": lambda s: s.leaves_no_trail("a"),
    "called in place": lambda s: s.calls_in_place("a"),
    "signature_from_request": lambda s: s.sends_its_twin("a", True).set(headers={"tenant": "x"}),
    "send_event": lambda s: s.sends_an_event("a"),
    "track_started": lambda s: s.started("a"),
    "throws": lambda s: s.fails_as_expected("a"),
    "replace through on_replace": lambda s: s.reroutes("r", s.add("a", 1)),
    "replace with a group of one": lambda s: s.replaces("r", group([s.add("a", 8, 8)])),
}
WAITS_FOR_A_TIMER = ("countdown", "retry with new arguments")
