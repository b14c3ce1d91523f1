"""A heartbeat for a process that keeps a scope or an open join outside any task."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vega_celery.lifecycle.drafts import new_id
from vega_celery.store import workers
from vega_celery.store.database import Database

logger = logging.getLogger("vega_celery")

BEATS_PER_LEASE = 5


@contextmanager
def present(database: Database) -> Iterator[str]:
    """The id under which this process reports, for as long as the block lasts."""
    process_id, hostname, done = new_id(), socket.gethostname(), threading.Event()

    def report() -> None:
        # What was opened less than a lease ago is safe, so a short block never has to report.
        has_reported = False
        while not done.wait(database.lease / BEATS_PER_LEASE):
            try:
                workers.beat(database, process_id, hostname, ())
                has_reported = True
            except Exception as error:
                logger.warning("An open scope or join could not renew its lease: %r", error)
        if has_reported:
            with suppress(Exception):
                workers.leave(database, process_id)

    threading.Thread(target=report, name="vega-presence", daemon=True).start()
    try:
        yield process_id
    finally:
        done.set()
