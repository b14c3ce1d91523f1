"""`--max-tasks-per-child` and `--max-memory-per-child` in a pool process. billiard takes a parcel for one task."""

import sys
from collections.abc import Callable
from typing import Any

from billiard import compat, pool
from celery import signals

_billiard: Any = pool
_compat: Any = compat


class Allowance:
    """What this process may still do. Outside a prefork pool there is no limit."""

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
        """Counts in billiard's place. billiard still looks at the memory after each job."""
        self.tasks, self.most_tasks = 0, worker.maxtasks or sys.maxsize
        self.most_kilobytes = worker.max_memory_per_child or 0
        if worker.maxtasks:
            worker.maxtasks, worker.wait_for_job = None, self._counting(worker.wait_for_job)

    def _counting(self, wait_for_job: Callable[[], Any]) -> Callable[[], Any]:
        def counted() -> Any:
            if self.tasks_left <= 0:
                sys.exit(_billiard.EX_RECYCLE)
            job = wait_for_job()
            self.tasks += bool(job)
            return job

        return counted


allowance = Allowance()


@signals.worker_process_init.connect
def _on_process_init(**_: Any) -> None:
    """The process is about to enter its loop, whether it was forked or spawned."""
    billiards = _billiard.Worker.workloop

    def workloop(worker: Any, *args: Any, **kwargs: Any) -> Any:
        _billiard.Worker.workloop = billiards
        allowance.take_over(worker)
        return billiards(worker, *args, **kwargs)

    _billiard.Worker.workloop = workloop
