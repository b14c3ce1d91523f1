"""Goes on with deferred jobs: those of upkeep's own steps, and those that another process has left undone."""

from collections import deque
from functools import partial

from vega_celery.runtime import rescues, setbacks
from vega_celery.runtime.core import Runtime
from vega_celery.settle import jobs
from vega_celery.settle.work import Work
from vega_celery.store import deferred
from vega_celery.store import setbacks as counted
from vega_celery.store.agenda import STEP
from vega_celery.store.errors import Meaning, meaning


class Steps:
    """The trees take turns, a step each."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._trees: dict[str, int] = {}
        self.handed_over: deque[dict[str, int]] = deque()
        self.has_due = False
        self._failed_on: dict[str, str] = {}  # by tree, the task

    def go_on(self) -> float | None:
        """Returns 0 if there is more."""
        while self.handed_over:
            self._trees |= self.handed_over.popleft()
        if self.has_due:
            self.has_due, due = False, deferred.due(self._runtime.database)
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
                    counted.clear(self._runtime.database, STEP, [task_id])
                return more
        return {root_id: stripe} if root_id not in self._failed_on else {}

    def _back_off(self, root_id: str, stripe: int, error: Exception) -> None:
        runtime = self._runtime
        if (first := runtime.apply(partial(deferred.first, root_id=root_id), [stripe])) is None:
            return
        job, task_id = first
        pause = setbacks.count(runtime, STEP, task_id, error, partial(jobs.give_up, job=job))

        def put_off(work: Work) -> str:
            row = work.row(task_id)
            deferred.put_off(work, row, job, pause or 0)
            return row.root_id

        if pause is not None:
            self._failed_on[runtime.apply(put_off, [stripe])] = task_id
