"""A worker's claim and settle, called by the test itself, so that it decides what meets what."""

from contextlib import contextmanager
from functools import partial

from tests.support import current
from vega_celery.calls.workflows import check_undo
from vega_celery.lifecycle.drafts import new_id
from vega_celery.lifecycle.errors import Aborted
from vega_celery.runtime import ambient, codec
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.broker.messages import VegaHeader
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.runtime.workflows.stops import Held, Parked
from vega_celery.runtime.workflows.workflow import Workflow
from vega_celery.settle import timers
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import workers
from vega_celery.store.claims import Claimant
from vega_celery.store.database import stripe_of
from vega_celery.store.reads import task_reads
from vega_celery.worker import claiming, endings, running

WORKER_ID = "by-hand"


def _runtime():
    return current.site.vega.runtime


def report_for_duty():
    """Gives the claims a worker whose lease does not run out during a test."""
    workers.beat(_runtime().database, WORKER_ID, WORKER_ID, ())
    current.site.sql("UPDATE vega_workers SET expires_at = expires_at + 3600")


def delivery(handle, epoch=0, has_throttle=False):
    """A function that claims the task as its message would. It gives the claim, or None.

    On PostgreSQL a throttled task is claimed by the shortcut with `has_throttle`, and otherwise by the settle step.
    """
    database = _runtime().database
    stamp = VegaHeader(database.id, task_reads.standing(database, handle.id).stripe, epoch, "celery", 0, 0)
    stamp = stamp._replace(has_throttle=has_throttle)
    return lambda: claiming._claim(_runtime(), handle.id, stamp, Claimant(new_id(), WORKER_ID, WORKER_ID))


def claim(handle, epoch=0):
    claimed = delivery(handle, epoch)()
    assert claimed is not None, handle.snapshot()
    return claimed


def succeed(claimed, value=None):
    return running.commit(_runtime(), claimed, Ending(How.RETURNED, codec.encode(value, "json")))


def fail(claimed, error=None):
    stored = codec.encode_error(error or ValueError("it broke"), "json")
    return running.commit(_runtime(), claimed, Ending(How.RAISED, stored))


def follow(claimed, handle):
    """The end of a body that returned the handle."""
    return running.commit(_runtime(), claimed, Ending(How.FOLLOWS, follows=handle.id))


def halt(claimed):
    """The end of a body that saw its signal."""
    return running.commit(_runtime(), claimed, Ending(How.HALTED))


@contextmanager
def body_of(claimed):
    """Calls in the block come from the claimed task's body."""
    runtime = _runtime()
    attempt = Attempt(runtime, runtime.app.tasks["stock.echo"], claimed, CancelWatch(runtime.database, new_id()))
    attempt.in_body = True
    with ambient.within(ambient.Ambient(attempt, claimed.id)):
        yield


def stretch(claimed, body):
    """Runs `body` as the claimed task's workflow. Gives its ending, which `end` commits."""
    with body_of(claimed):
        attempt = ambient.current().attempt
        attempt.workflow = Workflow(_runtime(), claimed, attempt.signal, "json", partial(check_undo, _runtime()))
        try:
            return endings.of_return(attempt, attempt.workflow.run(body, body.__module__))
        except (Parked, Held, Aborted) as stop:
            return endings.of_exception(attempt, stop)


def end(claimed, ending):
    return running.commit(_runtime(), claimed, ending)


def claim_again(handle):
    """Claims the task as its latest message would."""
    [(epoch,)] = current.site.sql("SELECT epoch FROM vega_tasks WHERE id = :id", id=handle.id)
    return claim(handle, epoch)


def reach_timers(*handles):
    """As upkeep does once their timers are due."""
    ids = [handle.id for handle in handles]
    _runtime().apply(lambda work: timers.wake(work, ids, early=True), [stripe_of(it) for it in ids])
