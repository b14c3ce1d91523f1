"""The one gate between a queued row and its claim.

Every transaction ends with `screen`, which holds back what it has queued unless there is room. Every claim asks
`grants_claim`, since a pause may have begun, or a throttle been used up, after the message was sent.
"""

from vega_celery.lifecycle.flow import Waiter
from vega_celery.lifecycle.timers import Timer
from vega_celery.settle.flow.limits import Limits
from vega_celery.settle.flow.places import Places
from vega_celery.store import parcels, rules
from vega_celery.store.flow import claim_log, lines, passes
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork

_BACKUP_PAUSE = 1.0  # seconds between two looks at the paused queue of a backup


def screen(work: UnitOfWork) -> None:
    """Call when nothing more will be queued, and before the messages are collected."""
    paused = work.transaction.paused
    by_queue: dict[str, list[Row]] = {}
    for row in list(work.outgoing.values()):
        if row.queue in paused:
            work.hold_back(row)
        elif rules.needs_pass(row) and row.id not in work.let_through:
            by_queue.setdefault(row.queue or "", []).append(row)
    lines.lock(work, by_queue)
    for queue, rows in by_queue.items():
        _let_through_or_hold_back(work, queue, rows)
    for parcel in [parcel for parcel in work.effects.parcels if parcel.queue in paused and parcel.low is not None]:
        work.effects.parcels.remove(parcel)
        parcels.take(work, parcel.id)
        parcels.pause(work, parcel)
    if work.left_flow:
        lines.remove(work, work.left_flow)
        work.effects.queues |= lines.wake_throttles_of(work, work.left_flow)
    if work.held_back:
        work.effects.queues |= lines.add(work, work.held_back)
    work.effects.queues -= set(paused)
    work.left_flow, work.held_back = [], []


def _let_through_or_hold_back(work: UnitOfWork, queue: str, rows: list[Row]) -> None:
    """A row goes on at once only if nobody may be ahead of it. For any other, a release decides."""
    transaction, database = work.transaction, work.transaction.database
    waiters = [Waiter(row.seq, row.id, row.stripe, row.line, row.rate) for row in rows]
    keys = {waiter.line.throttle_key for waiter in waiters if waiter.rate}
    is_fair = any(row.fair_key for row in rows)
    is_first = (
        len(rows) <= FEW
        and all(database.app.covers(row.app, transaction.connection, database.lease) for row in rows)
        and not (is_fair and lines.has_turns(work, queue))
        and not (keys and lines.has_lines(work, keys))
    )
    if is_first and _has_room_for_all(work, queue, waiters):
        passes.add(work, queue, rows)
        work.let_through.update((row.id, work.now) for row in rows)
    else:
        for row in rows:
            work.hold_back(row)


def _has_room_for_all(work: UnitOfWork, queue: str, waiters: list[Waiter]) -> bool:
    if fair_keys := [waiter.line.fair_key for waiter in waiters if waiter.line.fair_key]:
        places = Places(work.transaction, queue)
        if not all(map(places.take, fair_keys)):
            return False
    return all(map(Limits(work, queue, waiters).take, waiters))


def grants_claim(work: UnitOfWork, row: Row, came_from: str) -> bool:
    """Counts the claim of a queued row against its throttle, or holds the row back. Call when all else allows it."""
    if _refused_until(work, row, came_from) is None:
        return True
    work.hold_back(row)
    return False


def grants_backup(work: UnitOfWork, row: Row, came_from: str = "") -> bool:
    """As `grants_claim`, for the backup of a running row. A backup waits as its row's timer."""
    if (until := _refused_until(work, row, came_from)) is not None:
        row.set_timer(Timer.BACKUP, until)
    return until is None


def may_send_backup(work: UnitOfWork, row: Row) -> bool:
    """Puts the backup off while its queue is paused."""
    return row.queue not in work.transaction.paused or grants_backup(work, row)


def _refused_until(work: UnitOfWork, row: Row, came_from: str) -> float | None:
    if paused := work.transaction.first_paused(row.queue, came_from):
        row.queue = paused  # so that it waits for the right queue to be unpaused
        return work.now + _BACKUP_PAUSE
    if (rate := row.rate) is None:
        return None
    return claim_log.add(work.transaction.connection, row.line.throttle_key, rate, work.now)
