"""A heartbeat for a process that keeps a scope or an open join outside any task."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import background
from vega_celery.store import workers
from vega_celery.store.database import Database

logger = logging.getLogger("vega_celery")

BEATS_PER_LEASE = 5


def warn(message: str, *args: object) -> None:
    """For a heartbeat's thread, which must not wait for a log's handler."""
    background.call_later(0, lambda: logger.warning(message, *args))


@contextmanager
def present(database: Database) -> Iterator[str]:
    """The id under which this process reports, for as long as the block lasts."""
    process_id, hostname, done = new_id(), socket.gethostname(), threading.Event()

    def report() -> None:
        # What was opened less than a lease ago is safe, so a short block never has to report.
        has_reported, renewed_at = False, time.monotonic()
        while not done.wait(database.lease / BEATS_PER_LEASE):
            try:
                workers.beat(database, process_id, hostname, ())
                if (silence := time.monotonic() - renewed_at) > database.lease:
                    warn("The lease of an open scope or join had run out after %.1f s, so it may be cancelled", silence)
                has_reported, renewed_at = True, time.monotonic()
            except Exception as error:
                warn("An open scope or join could not renew its lease: %r", error)
        if has_reported:
            with suppress(Exception):
                workers.leave(database, process_id)

    threading.Thread(target=report, name="vega-presence", daemon=True).start()
    try:
        yield process_id
    finally:
        done.set()
