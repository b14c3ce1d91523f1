"""Starts a worker with any pool on a site."""

import pytest

from tests.matrix.conftest import CAN_SPAWN, CommandLineWorker
from tests.support import PATIENCE, until


class _Started(CommandLineWorker):
    pid = property(lambda self: self._process.pid)
    has_exited = property(lambda self: self._process.poll() is not None)

    def _is_ready(self):
        return " ready." in self.logs() or self.has_exited

    def kill(self):
        self.teardown()

    def wait_for_exit(self):
        self._process.wait(PATIENCE)


def start(site, pool, concurrency=4, by_command=False):
    """gevent, spawned processes and what Celery reads from the environment need a process of their own."""
    if pool in ("prefork", "threads") and not by_command:
        worker = site.start_worker(pool=pool, concurrency=concurrency, wait=False)
        until(lambda: " ready." in worker.logs() or has_exited(worker), worker.logs)
        return worker
    if pool == "spawn":
        if not CAN_SPAWN:
            pytest.skip("this Celery does not support spawned pool processes")
        site.conf |= {"worker_pool_start_method": "spawn", "imports": ["tests.matrix.app"]}
    site.pool = "prefork" if pool == "spawn" else pool
    return _Started(site, "--concurrency", str(concurrency), "--without-gossip")


def has_exited(worker):
    return worker.has_exited if isinstance(worker, _Started) else worker.container.status == "exited"
