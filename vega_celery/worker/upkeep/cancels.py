"""Tells running bodies of cancels and lost claims that no revoke announced. One statement serves them all."""

from vega_celery.lifecycle.states import State
from vega_celery.runtime import wakeups
from vega_celery.store import workers
from vega_celery.worker.main_process import MainProcess


def wake_stopped(main: MainProcess) -> None:
    begun = main.deliveries.begun()
    if not begun and not main.deliveries.may_run_unseen:
        return
    claims = [it for it in workers.held_by(main.runtime.database, main.id) if it.epoch is not None]
    cancelled = {claim.delivery for claim in claims if claim.state == State.CANCELLING}
    # A delivery that is just before its claim or just after its end is rung too, which costs nothing.
    for token in (begun - {claim.delivery for claim in claims}) | cancelled:
        wakeups.wake(token)
