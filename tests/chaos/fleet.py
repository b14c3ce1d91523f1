"""The run's workers, kept at strength as a supervisor would."""

import os
import signal
import time
from contextlib import suppress

from sqlalchemy import make_url

PROXIED, SOFT, PLAIN = PLACES = range(3)
PROCESSES = 3


class Fleet:
    """One worker reaches PostgreSQL through the proxy, and one has a soft shutdown."""

    def __init__(self, site, proxy, prelude):
        self.site, self.prelude = site, prelude
        through_proxy = make_url(site.url).set(port=proxy.port).render_as_string(hide_password=False)
        self._conf = {
            PROXIED: {"vega_database_url": through_proxy},
            SOFT: {"worker_soft_shutdown_timeout": site.conf["vega_lease_seconds"] / 4},
            PLAIN: {},
        }
        self.workers = [self._start(place) for place in PLACES]
        for worker in self.workers:
            worker.wait_until_ready()

    def replace(self, worker):
        """Starts its successor, and leaves it to the caller to end it."""
        place = self.workers.index(worker)
        self.workers[place] = self._start(place)

    def _start(self, place):
        options = {"concurrency": PROCESSES, "prelude": self.prelude, "wait": False}
        return self.site.start_worker(**options, **self._conf[place])


def is_up(worker):
    return worker.container.status == "running"


def exits_within(worker, seconds):
    worker.container.process.join(seconds)
    return not is_up(worker)


def is_ready(worker):
    return is_up(worker) and " ready." in worker.logs()


def lost_its_broker(worker):
    """Celery 5.7 exits if Redis goes while it holds a message."""
    return "restore_unacked" in worker.logs()


def log_stacks(worker):
    """Has Celery print the stack of each thread."""
    before, give_up = len(worker.logs()), time.monotonic() + 5
    with suppress(ProcessLookupError):
        os.kill(worker.pid, signal.SIGUSR1)
    while "LOCAL VARIABLES" not in worker.logs()[before:].partition("\nMainThread\n")[2]:
        if not is_up(worker) or time.monotonic() > give_up:
            break
        time.sleep(0.1)


class Silence:
    """Follows a worker whose connections went silent, until it reports again and has moved on from what it held."""

    def __init__(self, site, worker):
        self.site, self.worker, self.began = site, worker, time.time()
        self._settled_at = self.began + site.conf["vega_lease_seconds"] / 2
        self._held = None

    def what_is_stuck(self):
        """None once the worker is back."""
        execute, hostname = self.site.postgres.execute, self.worker.hostname()
        reporting = execute(
            "SELECT id FROM vega_workers WHERE hostname = %s AND seen_at > %s", hostname, self._settled_at
        )
        if not reporting:
            return "has not reported"
        held = set(
            execute("SELECT id, epoch FROM vega_tasks WHERE worker_id = %s AND finished_at IS NULL", *reporting[0])
        )
        self._held = held if self._held is None else self._held & held
        return f"still holds {sorted(self._held)[:5]}" if self._held else None
