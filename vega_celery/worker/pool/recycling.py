"""Applies `--max-tasks-per-child` and `--max-memory-per-child` to each branch that a pool process runs.

billiard would count a whole parcel as one task.
"""

import sys
from collections.abc import Callable
from typing import Any

from billiard import compat, pool
from celery import signals

_billiard: Any = pool
_compat: Any = compat


class Allowance:
    """What this process may still do before it is replaced. Outside a prefork pool there is no limit."""

    def __init__(self) -> None:
        self.most_tasks = sys.maxsize
        self.most_kilobytes = 0
        self.tasks = 0

    @property
    def tasks_left(self) -> int:
        return self.most_tasks - self.tasks

    @property
    def is_used_up(self) -> bool:
        return self.tasks_left <= 0 or bool(self.most_kilobytes and _compat.mem_rss() > self.most_kilobytes)

    def take_over(self, worker: Any) -> None:
        """Counts tasks in place of `worker`, billiard's `Worker`. billiard still checks the memory after each job."""
        self.tasks = 0
        self.most_tasks = worker.maxtasks or sys.maxsize
        self.most_kilobytes = worker.max_memory_per_child or 0
        if worker.maxtasks:
            worker.maxtasks = None
            worker.wait_for_job = self._counting(worker.wait_for_job)

    def _counting(self, wait_for_job: Callable[[], Any]) -> Callable[[], Any]:
        def counted() -> Any:
            if self.tasks_left <= 0:
                sys.exit(_billiard.EX_RECYCLE)
            job = wait_for_job()
            if job:
                self.tasks += 1
            return job

        return counted


allowance = Allowance()


@signals.worker_process_init.connect
def _on_process_init(**_: Any) -> None:
    """Wraps the one call of billiard's work loop, which the process is about to enter, whether forked or spawned."""
    original = _billiard.Worker.workloop

    def workloop(worker: Any, *args: Any, **kwargs: Any) -> Any:
        _billiard.Worker.workloop = original
        allowance.take_over(worker)
        return original(worker, *args, **kwargs)

    _billiard.Worker.workloop = workloop
