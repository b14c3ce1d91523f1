"""Workflows and promises on vega-celery."""

import statistics
import time
import uuid
from functools import partial

from benchmarks import copies, statements, systems
from benchmarks.systems import vega as base
from benchmarks.systems import waiters
from benchmarks.systems.vega import app, item, vega
from benchmarks.systems.waiters import PATIENCE, REPLAYS, WARM_UPS
from vega_celery import current_context

__all__ = ["app"]  # for the worker

_BACKLOG = 200

prepare = base.prepare


def workers():
    return systems.celery_worker(__name__)


def empty(number):
    return number


def _make_calls(size, is_mixed=False):
    waiters.make_calls(size, is_mixed, partial(current_context().step, empty), item.delay, lambda child: child.get())


@vega.workflow
def stepper(size):
    began = systems.now()
    _make_calls(size)
    return systems.now() - began


@vega.workflow
def waiter(name, calls=0, is_mixed=False, pauses=False):
    _make_calls(calls, is_mixed)
    value = vega.promise(name).get(timeout=86400)
    waiters.tell("woke", systems.now())
    if pauses:
        waiters.hear("go on")
    return value


@vega.workflow
def sleeper(name):
    return vega.promise(name).get(timeout=86400)


def steps(size):
    """Steps a second, from the body's first line to its last."""
    stepper.delay(10 * WARM_UPS).get(PATIENCE)
    return {"steps a second": size / stepper.delay(size).get(PATIENCE)}


def wake_ups(times):
    """Milliseconds, on a handle that was got beforehand and with `vega.promise(name)` included, in turns."""
    held, looked_up = [], []
    for number, (name, handle) in enumerate(_parked(2 * (WARM_UPS + times))):
        if number % 2:
            looked_up.append(waiters.milliseconds_to_wake(lambda name=name: vega.promise(name).resolve(name)))
        else:
            held.append(waiters.milliseconds_to_wake(partial(vega.promise(name).resolve, name)))
        assert handle.get(PATIENCE) == name
    return waiters.percentiles("wake-up", held[WARM_UPS:]) | waiters.percentiles(
        "wake-up by name", looked_up[WARM_UPS:]
    )


def replays(calls):
    """A replay is what that many recorded calls add to a wake-up, so it includes the read of the record."""
    cases = {"nothing": (0, False), "steps": (calls, False), "a mix": (calls, True)}
    took = {case: [] for case in cases}
    for _ in range(REPLAYS):
        for case, arguments in cases.items():
            [(name, handle)] = _parked(1, *arguments)
            took[case].append(waiters.milliseconds_to_wake(partial(vega.promise(name).resolve, name)))
            assert handle.get(PATIENCE) == name
    bare = statistics.median(took.pop("nothing"))
    return {f"replay of {case}": statistics.median(times) - bare for case, times in took.items()}


def replay_statements(calls):
    """From `resolve()` to the next line, in all processes. The least of three, since upkeep's may fall among them."""
    counts = {}
    for case, arguments in {"nothing": (0, False), "steps": (calls, False), "a mix": (calls, True)}.items():
        counts[f"statements to wake after {case}"] = min(_statements_to_wake(*arguments) for _ in range(3))
    return counts


def park(limits):
    """Starts workflows, one `delay()` each, for the workers to park. What is left after `seconds` is copied in SQL."""
    wanted, seconds = limits
    began, started = systems.now(), 0
    while started < wanted and (not started or systems.now() - began < seconds):
        name = uuid.uuid4().hex
        handle = sleeper.delay(name)
        started += 1
        while started % _BACKLOG == 0 and waiters.broker().llen("celery") > _BACKLOG:
            time.sleep(0.1)
    sleepers = _count_parked(f"name = '{sleeper.name}'")
    waiters.await_count(sleepers, started)
    rate = started / (systems.now() - began)
    copies.add(systems.DATABASE, [handle.id, vega.promise(name).id], wanted - started)
    waiters.await_count(sleepers, wanted)
    return {"parked by the workers": started, "copied": wanted - started, "starts and parks a second": rate}


def at_rest(seconds):
    with statements.logged(systems.DATABASE, systems.POSTGRES_LOG) as log:
        time.sleep(seconds)
        count, milliseconds = log.take()
    return waiters.footprint() | {"idle statements": count / seconds, "idle database ms": milliseconds / seconds}


def _parked(count, *arguments):
    """That many waiters, each with its promise's name, once all are parked on their promises."""
    names = [uuid.uuid4().hex for _ in range(count)]
    handles = [waiter.delay(name, *arguments) for name in names]
    ids = ", ".join(f"'{handle.id}'" for handle in handles)
    on_promise = "(SELECT name FROM vega_steps WHERE task_id = id AND number = parked_on) LIKE 'promise %'"
    waiters.await_count(_count_parked(f"id IN ({ids}) AND {on_promise}"), count)
    return list(zip(names, handles, strict=True))


def _count_parked(condition):
    return f"SELECT count(*) FROM vega_tasks WHERE state = 'parked:deps' AND {condition}"


def _statements_to_wake(calls, is_mixed):
    [(name, handle)] = _parked(1, calls, is_mixed, True)
    promise = vega.promise(name)
    with statements.logged(systems.DATABASE, systems.POSTGRES_LOG) as log:
        promise.resolve(name)
        waiters.hear("woke")
        count, _ = log.take()
    waiters.tell("go on", 0)
    assert handle.get(PATIENCE) == name
    return count
