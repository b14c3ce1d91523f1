"""The deferred-jobs job: does the jobs that upkeep's own transactions deferred, and those another process left."""

import threading
from collections import deque
from functools import partial

from vega_celery.runtime import rescues, setbacks
from vega_celery.runtime.core import Runtime
from vega_celery.settle import deferred_jobs
from vega_celery.store import deferred
from vega_celery.store import setbacks as stored_setbacks
from vega_celery.store.agenda import DEFERRED_JOB
from vega_celery.store.connections.errors import Meaning, meaning
from vega_celery.store.unit_of_work import UnitOfWork


class DeferredJobs:
    """The trees take turns, one transaction each."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._trees: dict[str, int] = {}  # by root id: the stripe of each tree that has jobs
        self._taken_over: deque[dict[str, int]] = deque()
        self._has_abandoned = False
        self.wanted = threading.Event()
        self._failed_on: dict[str, str] = {}  # by root id: the task whose job has failed and is backed off

    def take_over(self, trees: dict[str, int]) -> None:
        """Called by another thread of upkeep, whose transaction has deferred jobs in these trees."""
        self._taken_over.append(trees)
        self.wanted.set()

    def look_for_abandoned(self) -> None:
        self._has_abandoned = True
        self.wanted.set()

    def go_on(self) -> float | None:
        """Gives each tree one turn. Returns 0, to run again at once, if jobs are left."""
        while self._taken_over:
            self._trees |= self._taken_over.popleft()
        if self._has_abandoned:
            due = deferred.due(self._runtime.database)
            self._has_abandoned = False
            rescues.note(rescues.LEFT_UNDONE, due.keys() - self._trees.keys())
            self._trees |= due
        for root_id in list(self._trees):
            more = self._advance(root_id, self._trees[root_id])
            del self._trees[root_id]
            self._trees |= more
        return 0 if self._trees else None

    def _advance(self, root_id: str, stripe: int) -> dict[str, int]:
        """Runs one transaction of the tree's jobs, and returns the trees that have more.

        After an error the first job is tried alone, so that a job is backed off only for an error of its own.
        """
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
                    stored_setbacks.clear(self._runtime.database, DEFERRED_JOB, [task_id])
                return more
        return {root_id: stripe} if root_id not in self._failed_on else {}

    def _back_off(self, root_id: str, stripe: int, error: Exception) -> None:
        """Counts a setback for the tree's first job, and then puts that job off or gives it up."""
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
