"""Erases the values that were still needed when `forget()` was called."""

from functools import partial
from typing import TYPE_CHECKING

from vega_celery.settle import forgetting
from vega_celery.store import forgotten, overview, reads

if TYPE_CHECKING:
    from vega_celery.worker.node import Node


def erase_due(node: "Node") -> None:
    database = node.runtime.database
    if ids := forgotten.due(database, overview.clock(database)):
        node.apply_alone(partial(forgetting.look_again, ids=ids), [it.stripe for it in reads.stripes(database, ids)])
