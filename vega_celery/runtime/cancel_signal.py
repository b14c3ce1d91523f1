"""How a running body learns that its task was cancelled: `Signal`, and the `CancelWatch` that a signal asks."""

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

POLL_SECONDS = 0.005  # seconds between two checks of the signal during a sleep


class CancelWatch:
    """Knows whether the attempts of one delivery must stop. Make it before the claim, so that no wake-up is missed."""

    def __init__(self, database: Database, token: str | None) -> None:
        """Without a token there is no worker to send wake-ups, so every call of `reason` reads the rows."""
        self.claims: list[Claim] = []
        self._database = database
        self._count_wakeups = count().__next__ if token is None else wakeups.listen(token)
        self._wakeups_seen = self._count_wakeups()
        self._reasons: dict[str, CancelReason] = {}

    def reason(self, task_id: str) -> CancelReason | None:
        """Why the task must stop, or None. The database is read only after a new wake-up."""
        wakeup_count = self._count_wakeups()
        if wakeup_count != self._wakeups_seen:
            self._wakeups_seen = wakeup_count
            try:
                self._reasons = claims.reasons_to_stop(self._database, self.claims)
            except Exception as error:
                # An outage loses nothing: the worker repeats the wake-up for as long as there is a reason to stop.
                if not is_outage(error):
                    raise
        return self._reasons.get(task_id)


class Signal:
    """Whether the running task was cancelled. Once the body has seen the cancel, the task ends `cancelled`."""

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
            time.sleep(min(left, POLL_SECONDS))
            self.raise_if_aborted()
