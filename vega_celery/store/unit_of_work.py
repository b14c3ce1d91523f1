"""One transaction's view of the tasks: rows are locked when read, and written back in batches."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from sqlalchemy import Connection, CursorResult, Executable, bindparam, insert, select, update

from vega_celery.lifecycle import search
from vega_celery.lifecycle.columns import BLOBS, DEFAULTS
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.events import Detail
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.lifecycle.search import Source
from vega_celery.lifecycle.sending import IN_OUTBOX
from vega_celery.lifecycle.states import FINAL, State, require_transition
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import Wait
from vega_celery.store import rules, sources
from vega_celery.store.database import Transaction
from vega_celery.store.rows import UNNUMBERED, Changes, Row
from vega_celery.store.schema import deferred, events, tasks, waits
from vega_celery.store.sql import among, insert_many

_READ = select(*(column for column in tasks.c if column.name not in BLOBS)).where(among(tasks.c.id))
_READ_BLOB = {name: select(tasks.c[name]).where(tasks.c.id == bindparam("id")) for name in BLOBS}
_READ_BLOBS = select(tasks.c.id, *(tasks.c[name] for name in BLOBS)).where(among(tasks.c.id))
_INSERT = insert(tasks).inline()
_UPDATE = update(tasks).where(among(tasks.c.id))
_MOST_UNWRITTEN = 2000  # new rows in memory
_MOST_UNWRITTEN_BYTES = 4 << 20  # of deferred jobs' data in memory
_ROWS_PER_INSERT = 1000

BUDGET = 2000
"""What a transaction may cost before it defers the rest. The unit is a row that a statement changes among many."""
FEW = 40
"""How many rows a transaction takes up at once, if each may be in a tree, and so under a lock, of its own."""
BYTES_PER_UNIT = 4096
_STATEMENT_COST = 10
_ROW_COST = 2
STRIPE_COST = 40

_EVENT_COLUMNS = ("task_id", "what", "reason", "cause_id", "attempt")


@dataclass
class Effects:
    """What to do after the commit. Upkeep does the same from the rows if the process dies first."""

    messages: list[Any] = field(default_factory=list)  # each an `outbox.StoredMessage`, to publish
    unsent: list[str] = field(default_factory=list)  # the tasks whose messages were left in the outbox
    parcels: list[Any] = field(default_factory=list)  # each a `parcels.Parcel`, to publish
    reports: list[str] = field(default_factory=list)  # the tasks whose end Celery is to be told of
    followers: dict[str, str] = field(default_factory=dict)  # by a child's id, the parent that took its outcome
    revokes: list[str] = field(default_factory=list)  # cancelled tasks that run, or whose messages are out
    forgets: list[tuple[str, str]] = field(default_factory=list)  # results to take from the backend: (name, id)
    queues: set[str] = field(default_factory=set)  # those that may now have tasks to release
    trees: dict[str, int] = field(default_factory=dict)  # the trees with deferred jobs: each stripe, by root id


def _insert_rows(connection: Connection, rows: list[dict[str, Any]]) -> None:
    if len(rows) == 1:
        connection.execute(_INSERT, rows[0])
        return
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name, DEFAULTS[name]) for row in rows] for name in names}
    # A value that all rows share is sent once, since an array costs the driver several times as much.
    common = {name: values[0] for name, values in columns.items() if values.count(values[0]) == len(values)}
    varying = {name: values for name, values in columns.items() if name not in common}
    insert_many(connection, tasks, common, varying)


class UnitOfWork:
    def __init__(self, transaction: Transaction, publishes: bool = True, is_bounded: bool = False) -> None:
        self.is_bounded = is_bounded
        self.budget_left: float = BUDGET if is_bounded else math.inf  # what is left of the budget
        self._deferred: list[Deferred] = []
        self._deferred_bytes = 0
        self._stripes: set[int] = set()
        self.transaction = transaction
        self.now = transaction.now
        self.publishes = publishes
        self.effects = Effects()
        # What has happened and whose consequences are still to be drawn.
        self.stopped: deque[Row] = deque()  # rows that have just got their verdict
        self.ended: deque[Row] = deque()  # rows that have just reached a final state
        self.waits_to_deliver: list[tuple[int, int, Row, Wait, Row | None]] = []  # a heap: see `tell`
        self.freed_keys: dict[str, None] = {}  # an ordered set
        self.to_admit: deque[Row] = deque()
        self.to_evaluate: deque[Row] = deque()  # races that are decided once all their reused branches have arrived
        self.to_compensate: list[tuple[int, int, Row]] = []  # a heap: see `queue_compensation`
        self._order = count()  # breaks ties in the heaps, and numbers the events
        # What the caller has said of this change.
        self.caller_waits = False  # a new row's cycle, or its held key, is the caller's error
        self.reported_by_caller: set[str] = set()
        self.caller_has_reported = False
        self.building: set[str] = set()  # joins whose branches are still being written
        self.outgoing: dict[str, Row] = {}  # rows whose messages are to be sent
        self.let_through: dict[str, float] = {}  # those that flow control has passed, and when each can be claimed
        self.held_back: list[str] = []  # tasks that are to be put in their lines
        self.left_flow: list[str] = []  # tasks that have ended while they had a place in a line, or a pass
        self.new_waits: list[dict[str, Any]] = []
        self.absent: set[str] = set()  # ids with no row; if one gets a row meanwhile, the unique index says so
        self.free_keys: dict[str, Any] = {}  # the `keys.Standing` of locked keys that have no holder and no waiter
        self.in_trees_with_no_sweep: set[str] = set()  # tasks whose trees were found to have no deferred sweep
        self._rows: dict[str, Row] = {}
        self._new: dict[str, dict[str, Any]] = {}
        self._changes: Changes = {}
        self._sources: dict[str, Source | None] = {}  # by the id of a cause, as read
        self._events: dict[int, tuple[Any, ...]] = {}
        self._details: dict[int, str] = {}  # by the number of an unwritten event
        self._just_queued: dict[str, tuple[int, State]] = {}  # the number of the unwritten event, and the state before
        self._numbers = count(UNNUMBERED)

    @property
    def is_over_budget(self) -> bool:
        return self.budget_left <= 0

    @property
    def jobs_due_at(self) -> float:
        """Until this time, upkeep leaves deferred jobs to the process that deferred them."""
        return self.now + self.transaction.database.lease

    def defer(self, job: Job, row: Row, **details: Any) -> None:
        self.defer_in(row, job, row.id, **details)

    def defer_in(self, tree: Row, job: Job, task_id: str, **details: Any) -> None:
        """Defers a job for `task_id`, to be done with the jobs of the tree that the row `tree` is in."""
        self._deferred.append(Deferred(tree.root_id, tree.stripe, job.value, task_id, **details))
        self.effects.trees[tree.root_id] = tree.stripe
        self.in_trees_with_no_sweep.clear()
        self._deferred_bytes += len(details.get("data") or b"")
        if self._deferred_bytes > _MOST_UNWRITTEN_BYTES:
            self.flush()

    def defer_wait(self, tree: Row, wait: Wait) -> None:
        self.defer_in(tree, Job.WAIT, wait.waiter_id, other_id=wait.target_id, detail=wait.kind, position=wait.branch)

    def queue_delivery(self, waiter: Row, wait: Wait, target: Row | None) -> None:
        """Queues a wait for delivery, oldest waiter first.

        Parents are older than their children, so the reason `parent` outranks `dep-failure`.
        """
        heapq.heappush(self.waits_to_deliver, (waiter.seq, next(self._order), waiter, wait, target))

    def queue_compensation(self, join: Row) -> None:
        """Queues the join, youngest first, so an inner join starts its compensation before the outer join looks."""
        heapq.heappush(self.to_compensate, (-join.seq, next(self._order), join))

    def rows(self, ids: Iterable[str]) -> dict[str, Row]:
        """The rows among `ids` that exist, each as it is under its tree's lock."""
        wanted = list(ids)
        missing = [task_id for task_id in wanted if task_id not in self._rows and task_id not in self.absent]
        if missing:
            found = self._read(missing)
            if not all(self.transaction.holds(values["stripe"]) for values in found):
                # The rows may have changed before their stripes were taken, so they are read again.
                self.transaction.lock(values["stripe"] for values in found)
                found = self._read(missing)
                self.transaction.lock(values["stripe"] for values in found)
            self._rows.update((values["id"], Row(self._changes, values)) for values in found)
            self.absent.update(task_id for task_id in missing if task_id not in self._rows)
        return {task_id: self._rows[task_id] for task_id in wanted if task_id in self._rows}

    def find(self, task_id: str | None) -> Row | None:
        return None if task_id is None else self.rows([task_id]).get(task_id)

    def row(self, task_id: str, role: str = "task") -> Row:
        """As `find`, but raises `UnknownTask`, whose message calls the task by `role`."""
        row = self.find(task_id)
        if row is None:
            raise UnknownTask(task_id, role)
        return row

    def has_read(self, task_id: str) -> bool:
        """Whether the row is held in memory. A statement must not change such a row without updating the copy."""
        return task_id in self._rows

    def read_blobs(self, rows: Iterable[Row]) -> None:
        """Reads all large columns of the rows at once, which saves `blob` a statement for each."""
        ids = [row.id for row in rows if not all(name in vars(row) for name in BLOBS)]
        for found in self.execute(_READ_BLOBS, ids=ids) if ids else ():
            vars(self._rows[found.id]).update(zip(BLOBS, found[1:], strict=True))

    def was_set(self, ids: Iterable[str], **columns: Any) -> None:
        """A statement has set these columns, and the rows in memory must agree."""
        for task_id in ids:
            if task_id in self._rows:
                vars(self._rows[task_id]).update(columns)

    def was_renamed(self, old_id: str, new_id: str, columns: Sequence[str]) -> None:
        """A statement has replaced the id in these columns, and the rows in memory must agree."""
        self._rows[new_id] = self._rows.pop(old_id)
        self.absent.add(old_id)
        for row in self._rows.values():
            vars(row).update({name: new_id for name in columns if getattr(row, name) == old_id})

    def blob(self, row: Row, name: str) -> bytes | None:
        """A large column of the row, which is read on first use."""
        if name not in vars(row):
            vars(row)[name] = self.transaction.connection.scalar(_READ_BLOB[name], {"id": row.id})
            self.budget_left -= _STATEMENT_COST
        value: bytes | None = vars(row)[name]
        self.budget_left -= len(value or b"") // BYTES_PER_UNIT
        return value

    def create(self, columns: dict[str, Any]) -> Row:
        """A new idle row, which the next `flush` inserts."""
        if columns["id"] in self._rows:
            raise ValueError(f"task_id {columns['id']!r} is given twice in this join")
        if len(self._new) >= _MOST_UNWRITTEN:
            self.flush()  # PostgreSQL ends a transaction that is silent for a lease
        columns = {**columns, "state": State.IDLE.value, "created_at": self.now}
        row = Row(self._changes, {**dict.fromkeys(BLOBS), **columns, "seq": next(self._numbers)})
        self._rows[row.id] = row
        self._new[row.id] = columns
        self.budget_left -= _ROW_COST
        self.note(row, State.IDLE.value)
        return row

    def move(self, row: Row, state: State, why: str | None = None) -> None:
        """The only way in which a row changes state."""
        old = row.state
        require_transition(row.id, old, state)
        if state in FINAL and old in (State.QUEUED, State.PARKED_COORDINATOR) and rules.is_in_flow(row):
            self.left_flow.append(row.id)
            row.rides = False
        row.state = state
        if old is State.QUEUED:
            row.set(rules.LEFT_THE_QUEUE)
            self.outgoing.pop(row.id, None)
            self._just_queued.pop(row.id, None)
        if old is State.PARKED_DEPS and (row.is_workflow or row.is_held):
            if row.is_held and state is not State.ERROR:
                self.set_error(row, None)  # it said why the run was held
            row.parked_on = row.is_held = None
        row.wake_at = None
        if state in (State.CANCELLING, State.CANCELLED):
            self.note(row, state.value, row.reason, row.cause_id)
        else:
            self.note(row, state.value, why)
        if state is State.CANCELLING or (state in FINAL and old is not State.CANCELLING):
            self.stopped.append(row)
        if state in FINAL:
            row.set(rules.ended(self.now))
            self.ended.append(row)

    def succeed(self, row: Row, result: bytes | None, why: str | None = None) -> None:
        row.result = result or None
        self.move(row, State.SUCCESS, why)

    def fail(self, row: Row, error: bytes | None, cause_id: str | None = None) -> None:
        row.cause_id = row.cause_id or cause_id
        self.move(row, State.ERROR)
        self.set_error(row, error, cause_id)

    def set_error(self, row: Row, error: bytes | None, cause_id: str | None = None) -> None:
        """With a `cause_id`, the row has failed because of that task, and is counted under that task's error."""
        row.error = error
        if error is None:
            row.set(dict.fromkeys(search.ERROR_COLUMNS))
        else:
            row.set(search.error_columns(row.name, error, self.now, self._source(cause_id), bool(row.is_held)))

    def blame(self, row: Row, cause_id: str) -> None:
        """Counts a row that was cancelled for the sake of another task under that task's error, if it has one."""
        if source := self._source(cause_id):
            row.set(dict(zip(search.ERROR_COLUMNS, (source.text, source.group, source.id, self.now), strict=True)))

    def send(self, row: Row, why: str | None = None) -> None:
        """Queues the row with a message of its own, which is held back by a timer until it is due."""
        if (old := row.state) is not State.QUEUED:
            self.move(row, State.QUEUED, why)
            if why is None:
                self._just_queued[row.id] = next(reversed(self._events)), old
        row.rides = False
        row.backoff = None
        if self.is_due(row):
            row.wake_at = None
            row.sent_at = IN_OUTBOX
            self.outgoing[row.id] = row
        else:
            row.set_timer(Timer.DUE, row.due_at)

    def hold_back(self, row: Row) -> None:
        """Parks a queued row until flow control releases it.

        If only this transaction has seen it queued, and no reason goes with that, its history does not say so.
        """
        number, old = self._just_queued.get(row.id, (None, None))
        self.move(row, State.PARKED_COORDINATOR)
        self.held_back.append(row.id)
        if number is not None:
            del self._events[number]
        if old is State.PARKED_COORDINATOR:
            self._events.popitem()  # it has been parked all along

    def owe_report(self, row: Row, is_taken: bool = False) -> None:
        """Notes that an ended row needs a report. With `is_taken`, the caller makes the report, or has made it."""
        if row.reports:
            delay = rules.report_delay(self.transaction.database.lease, is_taken, self.caller_has_reported)
            row.report_at = rules.report_at(row, self.now, delay)
            if not is_taken:
                self.effects.reports.append(row.id)

    def is_due(self, row: Row) -> bool:
        return row.due_at is None or row.due_at <= self.now

    def note(self, row: Row, what: str, reason: str | None = None, cause_id: str | None = None) -> None:
        """Adds an event to the row's history."""
        self._events[next(self._order)] = (row.id, what, reason, cause_id, row.attempt)

    def describe(self, row: Row, detail: Detail) -> None:
        """Gives a detail to the event that has just been added to the row's history."""
        number = next(number for number in reversed(self._events) if self._events[number][0] == row.id)
        self._details[number] = detail.dump()

    def note_many(self, ids: Sequence[str], attempts: Sequence[int], state: State, **common: Any) -> None:
        """Writes an event for each of the rows that one statement has moved to `state`."""
        self.flush()
        self.flush_events()
        self.budget_left -= len(ids)
        common = {"what": state.value, "at": self.now, **common}
        insert_many(self.transaction.connection, events, common, {"task_id": ids, "attempt": attempts})

    def execute(self, statement: Executable, **parameters: Any) -> CursorResult[Any]:
        """Runs a statement, after writing what has changed in memory so that the statement sees it."""
        self.flush()
        self.budget_left -= _STATEMENT_COST
        return self.transaction.connection.execute(statement, parameters)

    def flush(self) -> None:
        """Writes the new rows, the changes, the new waits and the deferred jobs. Events wait for `flush_events`."""
        connection = self.transaction.connection
        if self._new:
            new = self._take_new()
            for start in range(0, len(new), _ROWS_PER_INSERT):
                _insert_rows(connection, new[start : start + _ROWS_PER_INSERT])
        # Rows with the same changes share an update, and updates of the same columns are sent together.
        alike: dict[tuple[Any, ...], list[str]] = {}
        for task_id, changes in self._changes.items():
            alike.setdefault(tuple(changes.items()), []).append(task_id)
        self._changes.clear()
        by_columns: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for assignments, ids in alike.items():
            by_columns.setdefault(tuple(name for name, _ in assignments), []).append({**dict(assignments), "ids": ids})
        for updates in by_columns.values():
            connection.execute(_UPDATE, updates)
            self.budget_left -= _STATEMENT_COST * len(updates)
        if self.new_waits:
            varying = {name: [wait[name] for wait in self.new_waits] for name in self.new_waits[0]}
            insert_many(connection, waits, {}, varying)
            self.new_waits = []
        if self._deferred:
            varying = dict(zip(Deferred._fields, map(list, zip(*self._deferred, strict=True)), strict=True))
            self._deferred = []
            self._deferred_bytes = 0
            insert_many(connection, deferred, {"due_at": self.jobs_due_at}, varying)

    def flush_events(self) -> None:
        if self._events:
            columns = dict(zip(_EVENT_COLUMNS, zip(*self._events.values(), strict=True), strict=True))
            if self._details:
                columns["detail"] = tuple(self._details.get(number) for number in self._events)
            self._events = {}
            self._details = {}
            self._just_queued = {}
            insert_many(self.transaction.connection, events, {"at": self.now}, columns)

    def unwritten(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The new rows and their events, for a caller that writes them itself."""
        return self._take_new(), [dict(zip(_EVENT_COLUMNS, event, strict=True)) for event in self._events.values()]

    def _source(self, cause_id: str | None) -> Source | None:
        cause = self._rows.get(cause_id or "")
        if cause is not None and (group := vars(cause).get("error_group")):  # it may not have been written yet
            return Source(cause.error_source or cause.id, group, vars(cause)["error_text"])
        if cause_id is not None and cause_id not in self._sources:
            self._sources[cause_id] = sources.behind(self.transaction.connection, cause_id)
        return self._sources.get(cause_id or "")

    def _take_new(self) -> list[dict[str, Any]]:
        new = [{**columns, **self._changes.pop(task_id, {})} for task_id, columns in self._new.items()]
        self._new.clear()
        return new

    def _read(self, ids: list[str]) -> list[dict[str, Any]]:
        found = self.transaction.connection.execute(_READ, {"ids": ids})
        names = list(found.keys())
        rows = [dict(zip(names, values, strict=True)) for values in found]
        new_stripes = {values["stripe"] for values in rows} - self._stripes
        self._stripes |= new_stripes
        self.budget_left -= _STATEMENT_COST + _ROW_COST * len(rows) + STRIPE_COST * len(new_stripes)
        return rows
