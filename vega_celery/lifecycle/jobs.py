"""Work that a step had no room for, as it is stored until a later step does it."""

from enum import IntEnum
from typing import NamedTuple


class Job(IntEnum):
    """The numbers are stored. A tree's jobs are done in their order: stopping first, and undoing last."""

    SWEEP = 10  # cancel what is below the task, with the cause `other_id`
    SUPERSEDE = 15  # cancel more of those who wait for its key
    WAIT = 20  # arm or deliver its wait for `other_id`
    ANNOUNCE = 30  # tell those who wait for it
    ADMIT = 40
    OPEN = 50  # feed and release its branches, from `position` on
    WIDEN = 55  # let `position` more of its branches start
    WRITE = 60  # add the branches in `data`
    SEAL = 65  # all its branches are written
    GATE = 70  # open its gate, now that they are
    FREE_KEY = 80
    COMPENSATE = 90
    SPEND = 100  # mark the results that its compensation got
    ERASE = 110  # erase the arguments that its parts kept


class Deferred(NamedTuple):
    root_id: str
    stripe: int
    job: int
    task_id: str
    other_id: str | None = None
    detail: str | None = None
    position: int | None = None
    data: bytes | None = None
