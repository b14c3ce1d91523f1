"""The cooperative flag that a body reads."""

import time
from collections.abc import Callable
from itertools import count

from vega_celery.lifecycle.errors import Aborted
from vega_celery.lifecycle.states import CancelReason
from vega_celery.runtime import wakeups
from vega_celery.store import claims
from vega_celery.store.claims import Claim
from vega_celery.store.connections.errors import is_outage
from vega_celery.store.database import Database

NAP = 0.005


class CancelWatch:
    """Knows whether the attempts of one delivery are to stop. Made before the claim, so that no ring is missed."""

    def __init__(self, database: Database, token: str | None) -> None:
        """With no token there is no worker to ring, and the row is read at each look."""
        self.claims: list[Claim] = []
        self._database = database
        self._rings = count().__next__ if token is None else wakeups.listen(token)
        self._heard = self._rings()
        self._reasons: dict[str, CancelReason] = {}

    def reason(self, task_id: str) -> CancelReason | None:
        rings = self._rings()
        if rings != self._heard:
            self._heard = rings
            try:
                self._reasons = claims.reasons_to_stop(self._database, self.claims)
            except Exception as error:
                # The bell rings again for as long as there is a reason.
                if not is_outage(error):
                    raise
        return self._reasons.get(task_id)


class Signal:
    """Whether the running task was cancelled. Once a body has seen that it was, it ends `cancelled`."""

    def __init__(self, ask: Callable[[], CancelReason | None] = lambda: None) -> None:
        self._ask = ask
        self.seen: CancelReason | None = None

    @property
    def reason(self) -> CancelReason | None:
        self.seen = self.seen or self._ask()
        return self.seen

    @property
    def aborted(self) -> bool:
        return self.reason is not None

    def raise_if_aborted(self) -> None:
        if self.reason is not None:
            raise Aborted(self.seen)

    def sleep(self, seconds: float) -> None:
        """Like `time.sleep`, but raises `Aborted` as soon as the task is cancelled."""
        until = time.monotonic() + seconds
        self.raise_if_aborted()
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, NAP))
            self.raise_if_aborted()
