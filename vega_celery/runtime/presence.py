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
    """Logs from the background thread, since a heartbeat's thread must not wait for a log handler."""
    background.call_later(0, lambda: logger.warning(message, *args))


@contextmanager
def present(database: Database) -> Iterator[str]:
    """Sends heartbeats for as long as the block lasts. Yields the id under which this process sends them."""
    process_id = new_id()
    hostname = socket.gethostname()
    done = threading.Event()

    def send_heartbeats() -> None:
        # A scope or join that was opened less than a lease ago is safe, so a short block needs no heartbeat.
        has_sent = False
        renewed_at = time.monotonic()
        while not done.wait(database.lease / BEATS_PER_LEASE):
            try:
                workers.beat(database, process_id, hostname, ())
                if (silence := time.monotonic() - renewed_at) > database.lease:
                    warn("The lease of an open scope or join had run out after %.1f s, so it may be cancelled", silence)
                has_sent = True
                renewed_at = time.monotonic()
            except Exception as error:
                warn("An open scope or join could not renew its lease: %r", error)
        if has_sent:
            with suppress(Exception):
                workers.leave(database, process_id)

    threading.Thread(target=send_heartbeats, name="vega-presence", daemon=True).start()
    try:
        yield process_id
    finally:
        done.set()
