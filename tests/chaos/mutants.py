"""Each takes one safeguard out of the workers, to show that the run notices."""

from vega_celery.store import shortcuts
from vega_celery.store.rows import Row
from vega_celery.worker.upkeep.resending import Resender


def epoch():
    Row.is_live = lambda row, _: row.live_epoch is not None
    shortcuts.succeed = lambda *_, **__: set()


def resend():
    Resender._gather = lambda *_: {}
