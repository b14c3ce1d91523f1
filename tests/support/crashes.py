"""Crash points, patched into a process that a test started. One does nothing until the test arms it."""

import json
import os
import signal
from contextlib import contextmanager
from itertools import count

from tests.support import current, probe
from tests.support.sites import Site
from tests.support.waits import PATIENCE, until
from tests.support.workers import processes
from vega_celery.runtime import publisher
from vega_celery.settle import recovery
from vega_celery.store import branches, outbox, parcels, shortcuts
from vega_celery.worker import claiming, running
from vega_celery.worker.deliveries import Deliveries

STEPS = {
    "receipt": (Deliveries, "receive"),
    "claim": (claiming, "_claim"),
    "parcel claim": (parcels, "claim"),
    "next parcel claim": (shortcuts, "claim_from_parcel"),
    "settle": (running, "commit"),
    "last write": (outbox, "collect"),  # inside a transaction, with the commit still to come
    "branch write": (branches, "write_series"),
    "publish": (publisher, "send"),
    "recovery": (recovery, "reap"),
}


def arm(point, victim="process", skip=0):
    """`point` is "before STEP" or "after STEP". The victim is the "process", its whole "worker", or a "frozen" one."""
    assert point.partition(" ")[2] in STEPS
    draft = _file("draft")
    draft.write_text(json.dumps([victim, skip]))
    draft.rename(_file(point))


def happened(point):
    until(lambda: not _file(point).exists(), f"the crash {point}")


def install():
    for step, (owner, name) in STEPS.items():
        setattr(owner, name, _surrounded(step, getattr(owner, name)))


def _surrounded(step, original):
    before, after = _trigger(f"before {step}"), _trigger(f"after {step}")

    def surrounded(*args, **kwargs):
        before()
        result = original(*args, **kwargs)
        after()
        return result

    return surrounded


def _trigger(point):
    passes = count()

    def trigger():
        try:
            victim, skip = json.loads(_file(point).read_text())
            if next(passes) < skip:
                return
            _file(point).unlink()  # only one process can
        except FileNotFoundError:
            return
        os.kill(os.getpid() if victim == "process" else 0, signal.SIGSTOP if victim == "frozen" else signal.SIGKILL)

    return trigger


def _file(point):
    return current.site.folder / "probe" / f"crash-{point}"


@contextmanager
def caller(site, function, *args):
    """Runs a module-level function in a process of its own, which has the site's app and the crash points."""
    process = processes.Process(target=_run_caller, args=(site.folder, site.modules[1:], site.conf, function, args))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode


def call_and_die(site, function, *args):
    with caller(site, function, *args) as process:
        assert exit_code(process) == -signal.SIGKILL


def die_once(name):
    """In a body: kills its own process, the first time that it gets here."""
    probe.note(name)
    if len(probe.notes(name)) == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def _run_caller(folder, modules, conf, function, args):
    os.setsid()
    Site(folder, modules, conf).activate()
    install()
    function(*args)
