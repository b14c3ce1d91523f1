"""Each takes one safeguard out of the workers, to show that the run notices."""

from vega_celery.lifecycle.workflows import CARRIED, Answer, CallKind
from vega_celery.runtime.workflows.record import Record
from vega_celery.settle.flow import holding
from vega_celery.settle.workflows import undoing
from vega_celery.store import shortcuts, workflows
from vega_celery.store.flow import claim_log
from vega_celery.store.rows import Row
from vega_celery.worker.upkeep.resending import Resender

NAMES = ("epoch", "resend", "replay", "undo", "order", "throttle", "pause")


def epoch():
    Row.is_live = lambda row, _: row.live_epoch is not None
    shortcuts.succeed = lambda *_, **__: set()


def resend():
    Resender._gather = lambda *_: {}


def replay():
    """A replay runs the recorded steps again."""
    recorded = Record.replay

    def forgetful(record, asked):
        call = recorded(record, asked)
        return call._replace(answer=Answer.NONE.value) if call and call.kind == CallKind.STEP else call

    Record.replay = forgetful


def undo():
    """Only steps are undone, and no starts."""
    is_owed = undoing._is_owed
    undoing._is_owed = lambda call, started, draft: started is None and is_owed(call, started, draft)


def order():
    """The earliest call is undone first."""
    latest_first = workflows.with_undos

    def earliest_first(work, row, below, most):
        calls = reversed(latest_first(work, row, 2 * CARRIED, CARRIED))
        return [call for call in calls if below == 2 * CARRIED or call.number > below][:most]

    workflows.with_undos = earliest_first


def throttle():
    """Claims are neither logged nor refused."""
    claim_log.add = shortcuts.claim = lambda *_: None


def pause():
    """A message that is out is claimed, though its queue is paused."""
    grants_claim = holding.grants_claim
    holding.grants_claim = lambda work, row, queue: (
        row.queue in work.transaction.paused or grants_claim(work, row, queue)
    )
