"""What an attempt holds, and the reads and writes that it makes outside the settle step."""

from typing import NamedTuple

from sqlalchemy import bindparam, select, update

from vega_celery.lifecycle.drafts import call_id, lineage
from vega_celery.lifecycle.states import CancelReason
from vega_celery.store.database import Database
from vega_celery.store.schema import tasks
from vega_celery.store.sql import among


class Claimant(NamedTuple):
    """Who makes a claim."""

    token: str  # "delivery/pid": one delivery of one message, and the process that received it
    worker_id: str
    hostname: str
    is_monitored: bool = False  # the worker sends Celery's events for this delivery
    queue: str = ""  # which the message came from. An exchange may have chosen another than its row names.


class Claim(NamedTuple):
    """The columns of a claimed row that its attempt needs."""

    id: str
    epoch: int
    attempt: int
    retries: int
    stripe: int
    parent_id: str | None
    root_id: str
    role: str
    branch: int | None
    origin_id: str | None
    takes_input: bool
    keeps_result: bool
    reports: bool
    meta: bytes | None
    input: bytes | None
    call: str | None
    run: str | None
    redelivered: bool | None
    hides_result: bool | None
    is_monitored: bool | None
    is_workflow: bool | None
    calls: int | None
    parks: int | None
    lineage: str | None
    created_at: float

    @property
    def own_lineage(self) -> str:
        return lineage(self.lineage, self.id, self.created_at)

    def key_for(self, what: str) -> str:
        """An idempotency key for something that the task does, which is the same in the runs that resume it."""
        return call_id(self.own_lineage, 0, what)


CLAIMED = tuple(tasks.c[name] for name in Claim._fields)

_STANDING = select(tasks.c.id, tasks.c.reason, tasks.c.live_epoch, tasks.c.twin_epoch).where(among(tasks.c.id))
_FENCED = update(tasks).where(
    tasks.c.id == bindparam("task"),
    (tasks.c.live_epoch == bindparam("fence")) | (tasks.c.twin_epoch == bindparam("fence")),
)


def reasons_to_stop(database: Database, claims: list[Claim]) -> dict[str, CancelReason]:
    """By task id, why an attempt should stop: its cancel's reason, or `dedupe` if it has lost its claim."""
    rows = {row.id: row for row in database.all(_STANDING, ids=[claim.id for claim in claims])}
    reasons = {}
    for claim in claims:
        row = rows.get(claim.id)
        if row is not None and row.reason is not None:
            reasons[claim.id] = CancelReason(row.reason)
        elif row is None or claim.epoch not in (row.live_epoch, row.twin_epoch):
            reasons[claim.id] = CancelReason.DEDUPE
    return reasons


def write(database: Database, claim: Claim, **columns: bytes) -> None:
    """Sets `progress` or `states`, unless the attempt has lost its claim."""
    database.write(_FENCED, task=claim.id, fence=claim.epoch, **columns)
