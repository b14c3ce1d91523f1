"""However ash's task waits, and though birch's task or call ends the wait, it runs in ash's context.

Each way runs in the caller, and returns how many bodies are to say whose they are.
"""

from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta, timezone

import pytest

from tests.addons import packages
from tests.support import current, probe, reaches, task, until, vega
from tests.support.crashes import die_once
from tests.support.faults import WIDE, losing_messages
from tests.support.sites import UNFINISHED
from tests.support.stock import echo, fail, gated

CONF = {"vega_lease_seconds": 2}
WAYS = []


def note_customer():
    probe.note("seen", packages.installed.customer())


@task
def witness(value=None):
    """It takes one argument, so as an errback it is sent, and not called in place."""
    note_customer()


@task(bind=True)
def retries(self, countdown):
    note_customer()
    if not self.request.retries:
        raise self.retry(countdown=countdown)


@task
def dies():
    note_customer()
    die_once("death")


@task
def fails_once():
    note_customer()
    if len(probe.notes("seen")) == 1:
        raise ValueError("it broke")


@task
def straggles():
    note_customer()
    if len(probe.notes("seen")) == 1:
        probe.hold("never")


@task
def starts_children(after):
    witness.apply_async(after=after)
    return vega.wait_all([witness.s()], then=witness.s(), after=after)


@task
def follows(task_id):
    return vega.handle(task_id)


@task(bind=True)
def replaces(self, after):
    return self.replace(witness.s().set(after=after))


def acting_for(name):
    return packages.installed.acting_for(name)


@contextmanager
def ash_behind_birch(fails=False, **options):
    """The block acts for ash. It is given a running task of birch's, which ends after it."""
    with acting_for("birch"):
        birchs = gated.apply_async(["birch"], {"fails": fails}, **options)
    probe.noted("birch")
    with acting_for("ash"):
        yield birchs
    probe.release("birch")


def parked(name):
    until(lambda: vega.find(name=name, state="parked:deps"), f"{name} to be parked")


def way(function):
    WAYS.append(function)
    return function


@way
def delay():
    with ash_behind_birch():
        witness.delay()
    return 1


@way
def countdown():
    with ash_behind_birch():
        witness.apply_async(countdown=0.2)
    return 1


@way
def eta():
    with ash_behind_birch():
        witness.apply_async(eta=datetime.now(timezone.utc) + timedelta(seconds=0.2))
    return 1


@way
def after():
    with ash_behind_birch() as birchs:
        witness.apply_async(after=birchs)
    return 1


@way
def key():
    with ash_behind_birch(key="printer"):
        reaches(witness.apply_async(key="printer"), "parked:coordinator")
    return 1


@way
def retry_at_once():
    with ash_behind_birch():
        retries.delay(0)
    return 2


@way
def retry_later():
    with ash_behind_birch():
        retries.delay(0.2)
    return 2


@way
def killed_process():
    with ash_behind_birch():
        dies.delay()
    return 2


@way
def lost_message():
    with ash_behind_birch(), losing_messages(current.site):
        witness.delay()
    return 1


@way
def transaction():
    with ExitStack() as stack:
        stack.enter_context(packages.installed.transaction())
        with acting_for("ash"):
            witness.delay()
            vega.wait_all([witness.s()], then=witness.s())
        with acting_for("birch"):
            stack.close()
    return 3


def resumed_by_birch(handle):
    reaches(handle, "error")
    with acting_for("birch"):
        handle.resume()


@way
def resume():
    with acting_for("ash"):
        handle = fails_once.delay()
    resumed_by_birch(handle)
    return 2


@way
def resumed_join():
    with acting_for("ash"):
        handle = vega.wait_all([fails_once.s()], then=witness.s())
    resumed_by_birch(handle)
    return 3


@way
def children():
    with ash_behind_birch() as birchs:
        reaches(starts_children.delay(birchs.id), "parked:deps")
    return 3


@way
def branches():
    with ash_behind_birch():
        vega.wait_all([witness.s(), witness.s()])
    return 2


@way
def gated_branches():
    with ash_behind_birch() as birchs:
        vega.wait_all([witness.s(), witness.s()], after=birchs)
    return 2


@way
def chain_branch():
    with ash_behind_birch() as birchs:
        vega.wait_all([witness.s() | witness.s()], after=birchs)
    return 2


@way
def nested_join():
    with ash_behind_birch() as birchs:
        vega.wait_all([echo.s() | vega.wait_one.s([witness.s()], then=witness.s())], after=birchs)
    return 2


@way
def then():
    with ash_behind_birch() as birchs:
        vega.wait_all([birchs], then=witness.s())
    return 1


@way
def then_that_is_a_chain():
    with ash_behind_birch() as birchs:
        vega.wait_all([birchs], then=witness.s() | witness.s())
    return 2


@way
def compensation():
    with ash_behind_birch(fails=True) as birchs:
        vega.wait_all([birchs], compensate=witness.s() | witness.s())
    return 2


@way
def open_join():
    with ash_behind_birch() as birchs, vega.open_join(then=witness.s()) as join:
        reaches(join.add(witness.s()), "success")
        join.add(birchs)
    return 2


@way
def wide_map():
    with ash_behind_birch() as birchs:
        vega.map(witness, range(WIDE), then=witness.s(), after=birchs)
    return WIDE + 1


@way
def wide_join():
    with ash_behind_birch():
        vega.wait_all([witness.s(item) for item in range(WIDE)])
    return WIDE


@way
def map_with_a_window():
    with ash_behind_birch() as birchs:
        vega.map(witness, range(3), max_parallel=1, after=birchs)
    return 3


@way
def backup():
    with ash_behind_birch():
        vega.wait_all([straggles.s()], backup_after=0.1)
    return 2


@way
def link_and_chain_step():
    with ash_behind_birch():
        (echo.s().set(link=witness.s()) | witness.s()).delay()
    return 2


@way
def link_after_a_returned_handle():
    with ash_behind_birch() as birchs:
        reaches(follows.apply_async([birchs.id], link=witness.s()), "parked:deps")
    return 1


@way
def chain_after_a_returned_handle():
    with ash_behind_birch() as birchs:
        (follows.s(birchs.id) | witness.s() | witness.s()).delay()
        parked(follows.name)
    return 2


@way
def link_after_a_replacement():
    with ash_behind_birch() as birchs:
        reaches(replaces.apply_async([birchs.id], link=witness.s()), "parked:deps")
    return 2


@way
def chain_after_a_replacement():
    with ash_behind_birch() as birchs:
        (replaces.s(birchs.id) | witness.s()).delay()
        parked(replaces.name)
    return 2


@way
def link_of_a_join():
    with ash_behind_birch() as birchs:
        vega.wait_all([birchs], link=witness.s())
    return 1


@way
def errback():
    with ash_behind_birch():
        fail.apply_async(link_error=witness.s())
    return 1


@way
def errback_after_a_returned_handle():
    with ash_behind_birch(fails=True) as birchs:
        reaches(follows.apply_async([birchs.id], link_error=witness.s()), "parked:deps")
    return 1


@way
def errback_of_a_join():
    with ash_behind_birch(fails=True) as birchs:
        vega.wait_all([birchs], link_error=witness.s())
    return 1


@pytest.mark.parametrize("way", WAYS)
def test_a_task_runs_in_the_context_of_its_call(site, way):
    bodies = site.in_caller(way)
    probe.noted("seen", bodies)
    until(lambda: not vega.find(state=UNFINISHED), lambda: f"these to end: {vega.find(state=UNFINISHED)}")
    assert probe.notes("seen") == ["ash"] * bodies
