"""Tells running bodies of cancels and lost claims that no revoke announced. One statement serves them all."""

from typing import TYPE_CHECKING

from vega_celery.lifecycle.states import State
from vega_celery.signals import bell
from vega_celery.store import workers

if TYPE_CHECKING:
    from vega_celery.worker.node import Node


def ring_for_stopped(node: "Node") -> None:
    begun = node.deliveries.begun()
    if not begun and not node.deliveries.may_run_unseen:
        return
    claims = [it for it in workers.held_by(node.runtime.database, node.id) if it.epoch is not None]
    cancelled = {claim.delivery for claim in claims if claim.state == State.CANCELLING}
    # A delivery that is just before its claim or just after its end is rung too, which costs nothing.
    for token in (begun - {claim.delivery for claim in claims}) | cancelled:
        bell.ring(token)
