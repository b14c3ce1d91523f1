"""Deferred jobs: work that was over one transaction's budget, as it is stored until a later transaction does it."""

from enum import IntEnum
from typing import NamedTuple


class Job(IntEnum):
    """The numbers are stored. A tree's jobs are done in their order: stopping first, and undoing last."""

    SWEEP = 10  # cancel the task's descendants, with the cause `other_id`
    SUPERSEDE = 15  # cancel more of the tasks that wait for the task's key
    WAIT = 20  # arm or deliver the task's wait for `other_id`
    ANNOUNCE = 30  # tell those who wait for the task
    ADMIT = 40  # admit the task
    OPEN = 50  # feed and release the join's branches, from `position` on
    WIDEN = 55  # let `position` more of the join's branches start
    WRITE = 60  # add the branches in `data` to the join; they resume those of the join `other_id`, if any
    SEAL = 65  # note that all the join's branches are written
    GATE = 70  # open the join's gate, now that all its branches are written
    RESTART = 75  # start again, below the task, what a cascade cancelled below `other_id`, whose result it has taken
    FREE_KEY = 80  # give up the task's key
    COMPENSATE = 90  # start the join's compensation, once its branches have stopped
    SPEND = 100  # mark the results that the join's compensation got
    ERASE = 110  # erase the arguments that the join's parts kept
    MARK = 120  # note on the unsuccessful tasks below the task that it has been resumed


class Deferred(NamedTuple):
    """A row of `vega_deferred`. The last four fields are the job's arguments."""

    root_id: str
    stripe: int
    job: int
    task_id: str
    other_id: str | None = None
    detail: str | None = None
    position: int | None = None
    data: bytes | None = None
