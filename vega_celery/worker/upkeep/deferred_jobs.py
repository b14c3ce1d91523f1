"""Goes on with deferred jobs: those of upkeep's own steps, and those that another process has left undone."""

import threading
from collections import deque
from functools import partial

from vega_celery.runtime import rescues, setbacks
from vega_celery.runtime.core import Runtime
from vega_celery.settle import deferred_jobs
from vega_celery.store import deferred
from vega_celery.store import setbacks as counted
from vega_celery.store.agenda import DEFERRED_JOB
from vega_celery.store.connections.errors import Meaning, meaning
from vega_celery.store.unit_of_work import UnitOfWork


class DeferredJobs:
    """The trees take turns, a step each."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._trees: dict[str, int] = {}
        self._taken_over: deque[dict[str, int]] = deque()
        self._has_abandoned = False
        self.wanted = threading.Event()
        self._failed_on: dict[str, str] = {}  # by tree, the task

    def take_over(self, trees: dict[str, int]) -> None:
        """From another thread of upkeep, whose own change has left these jobs."""
        self._taken_over.append(trees)
        self.wanted.set()

    def look_for_abandoned(self) -> None:
        self._has_abandoned = True
        self.wanted.set()

    def go_on(self) -> float | None:
        """Returns 0 if there is more."""
        while self._taken_over:
            self._trees |= self._taken_over.popleft()
        if self._has_abandoned:
            self._has_abandoned, due = False, deferred.due(self._runtime.database)
            rescues.note(rescues.LEFT_UNDONE, due.keys() - self._trees.keys())
            self._trees |= due
        for root_id in list(self._trees):
            more = self._step(root_id, self._trees[root_id])
            del self._trees[root_id]
            self._trees |= more
        return 0 if self._trees else None

    def _step(self, root_id: str, stripe: int) -> dict[str, int]:
        for alone in (False, True):
            try:
                more = self._runtime.go_on(root_id, stripe, alone)
            except Exception as error:
                if meaning(error) is not Meaning.OF_THE_ROW:
                    raise
                if alone:
                    self._back_off(root_id, stripe, error)
            else:
                if task_id := self._failed_on.pop(root_id, None):
                    counted.clear(self._runtime.database, DEFERRED_JOB, [task_id])
                return more
        return {root_id: stripe} if root_id not in self._failed_on else {}

    def _back_off(self, root_id: str, stripe: int, error: Exception) -> None:
        runtime = self._runtime
        if (first := runtime.apply(partial(deferred.first, root_id=root_id), [stripe])) is None:
            return
        job, task_id = first
        pause = setbacks.count(runtime, DEFERRED_JOB, task_id, error, partial(deferred_jobs.give_up, job=job))

        def put_off(work: UnitOfWork) -> str:
            row = work.row(task_id)
            deferred.put_off(work, row, job, pause or 0)
            return row.root_id

        if pause is not None:
            self._failed_on[runtime.apply(put_off, [stripe])] = task_id
