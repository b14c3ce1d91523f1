"""A worker's claim and settle, called by the test itself, so that it decides what meets what."""

from contextlib import contextmanager

from tests.support import current
from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import ambient, codec
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.broker.messages import VegaHeader
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import workers
from vega_celery.store.claims import Claimant
from vega_celery.store.reads import task_reads
from vega_celery.worker import claiming, running

WORKER_ID = "by-hand"


def _runtime():
    return current.site.vega.runtime


def report_for_duty():
    """Gives the claims a worker whose lease does not run out during a test."""
    workers.beat(_runtime().database, WORKER_ID, WORKER_ID, ())
    current.site.sql("UPDATE vega_workers SET expires_at = expires_at + 3600")


def delivery(handle, epoch=0):
    """A function that claims the task as its message would. It gives the claim, or None."""
    database = _runtime().database
    stamp = VegaHeader(database.id, task_reads.standing(database, handle.id).stripe, epoch, "celery", 0, 0)
    return lambda: claiming._claim(_runtime(), handle.id, stamp, Claimant(new_id(), WORKER_ID, WORKER_ID))


def claim(handle, epoch=0):
    claimed = delivery(handle, epoch)()
    assert claimed is not None, handle.snapshot()
    return claimed


def succeed(claimed, value=None):
    return running.commit(_runtime(), claimed, Ending(How.RETURNED, codec.encode(value, "json")))


def fail(claimed):
    return running.commit(_runtime(), claimed, Ending(How.RAISED, codec.encode_error(ValueError("it broke"), "json")))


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
