"""Prunes by `vega_retention`."""

from typing import TYPE_CHECKING

from vega_celery.settle import pruning

if TYPE_CHECKING:
    from vega_celery.worker.node import Node

_LONGEST_REST = 600


def prune(node: "Node", retention: float) -> float:
    """Returns the seconds until the next time."""
    database = node.runtime.database
    # Any worker may prune, and several at once. To spare the database, only the first of the app's workers does.
    if all(node.id < peer.id for peer in node.roster.peers()):
        pruning.prune(database, retention)
    return min(max(retention / 10, node.heartbeat.interval), _LONGEST_REST)
