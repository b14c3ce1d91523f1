"""The retention job: prunes what is older than `vega_retention`."""

from vega_celery.settle import pruning
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.roster import Roster

_LONGEST_REST = 600


def prune(main: MainProcess, roster: Roster, retention: float) -> float:
    """Prunes if that falls to this worker, and returns the seconds until the job is to run again."""
    database = main.runtime.database
    # Several workers could safely prune at once. To save load, only the app's worker with the lowest id prunes.
    if all(main.id < peer.id for peer in roster.peers()):
        pruning.prune(database, retention)
    return min(max(retention / 10, main.beat_interval), _LONGEST_REST)
