"""Prunes by `vega_retention`."""

from vega_celery.settle import pruning
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.roster import Roster

_LONGEST_REST = 600


def prune(main: MainProcess, roster: Roster, retention: float) -> float:
    """Returns the seconds until the next time."""
    database = main.runtime.database
    # Any worker may prune, and several at once. To spare the database, only the first of the app's workers does.
    if all(main.id < peer.id for peer in roster.peers()):
        pruning.prune(database, retention)
    return min(max(retention / 10, main.beat_interval), _LONGEST_REST)
