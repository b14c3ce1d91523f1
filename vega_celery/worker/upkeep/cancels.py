"""The cancels job: wakes running bodies whose task was cancelled, or whose claim was lost, with no revoke to say so.

One statement checks all of the worker's claims.
"""

from vega_celery.lifecycle.states import State
from vega_celery.runtime import wakeups
from vega_celery.store import workers
from vega_celery.worker.main_process import MainProcess


def wake_stopped(main: MainProcess) -> None:
    begun = main.deliveries.begun()
    if not (begun or main.deliveries.may_run_unseen or main.deferred_writes.lingering()):
        return
    claims = [held for held in workers.held_by(main.runtime.database, main.id) if held.epoch is not None]
    cancelled = {claim.delivery for claim in claims if claim.state == State.CANCELLING}
    # A delivery that is just before its claim or just after its end is woken too, which costs nothing.
    unclaimed = begun - {claim.delivery for claim in claims}
    for token in unclaimed | cancelled:
        wakeups.wake(token)
