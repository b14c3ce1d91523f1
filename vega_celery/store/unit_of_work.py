"""One transaction's view of the tasks: rows are locked when read, and written back in batches."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from sqlalchemy import CursorResult, Executable, bindparam, insert, select, update

from vega_celery.lifecycle.columns import BLOBS, DEFAULTS
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.lifecycle.sending import IN_OUTBOX
from vega_celery.lifecycle.states import FINAL, State, require_transition
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import Wait
from vega_celery.store import rules
from vega_celery.store.database import Transaction
from vega_celery.store.rows import UNNUMBERED, Changes, Row
from vega_celery.store.schema import deferred, events, tasks, waits
from vega_celery.store.sql import among, insert_many

_READ = select(*(column for column in tasks.c if column.name not in BLOBS)).where(among(tasks.c.id))
_READ_BLOB = {name: select(tasks.c[name]).where(tasks.c.id == bindparam("id")) for name in BLOBS}
_READ_BLOBS = select(tasks.c.id, *(tasks.c[name] for name in BLOBS)).where(among(tasks.c.id))
_INSERT = insert(tasks).inline()
_UPDATE = update(tasks).where(among(tasks.c.id))
_MOST_UNWRITTEN, _MOST_UNWRITTEN_BYTES = 2000, 4 << 20
BUDGET = 2000
"""What a step may cost before it defers the rest. The unit is a row that a statement changes among many."""
FEW = 40
"""A step takes up this many rows at once that may each be in a tree, and so under a lock, of their own."""
_STATEMENT_COST, _ROW_COST, _STRIPE_COST, BYTES_PER_UNIT = 10, 2, 40, 4096
_EVENT_COLUMNS = ("task_id", "what", "reason", "cause_id", "attempt")


@dataclass
class Effects:
    """What to do after the commit. Upkeep does the same from the rows if the process dies first."""

    messages: list[Any] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)
    parcels: list[Any] = field(default_factory=list)
    reports: list[str] = field(default_factory=list)
    followers: dict[str, str] = field(default_factory=dict)  # by a child, the parent that has ended as it did
    revokes: list[str] = field(default_factory=list)
    forgets: list[tuple[str, str]] = field(default_factory=list)  # results to take from the backend: (name, id)
    trees: dict[str, int] = field(default_factory=dict)  # those with deferred work: their stripes, by their roots


class UnitOfWork:
    def __init__(self, transaction: Transaction, has_broker: bool = True, is_bounded: bool = False) -> None:
        self.is_bounded = is_bounded
        self.room: float = BUDGET if is_bounded else math.inf
        self._deferred: list[Deferred] = []
        self._deferred_bytes = 0
        self._stripes: set[int] = set()
        self.transaction = transaction
        self.now = transaction.now
        self.has_broker = has_broker
        self.effects = Effects()
        # What has happened and whose consequences are still to be drawn.
        self.stopped: deque[Row] = deque()
        self.ended: deque[Row] = deque()
        self.waits_to_deliver: list[tuple[int, int, Row, Wait, Row | None]] = []
        self.freed_keys: dict[str, None] = {}
        self.to_admit: deque[Row] = deque()
        self.to_compensate: list[tuple[int, int, Row]] = []
        self._order = count()
        # What the caller has said of this change.
        self.caller_waits = False  # a new row's cycle, or its held key, is the caller's error
        self.reported_by_caller: set[str] = set()
        self.caller_has_reported = False
        self.building: set[str] = set()  # joins whose branches are still being written
        self.outgoing: dict[str, Row] = {}
        self.new_waits: list[dict[str, Any]] = []
        self.absent: set[str] = set()  # if one is written meanwhile, the unique index says so
        self.in_trees_with_no_sweep: set[str] = set()  # tasks for which that has been looked up
        self._rows: dict[str, Row] = {}
        self._new: dict[str, dict[str, Any]] = {}
        self._changes: Changes = {}
        self._events: list[tuple[Any, ...]] = []
        self._numbers = count(UNNUMBERED)

    @property
    def is_over_budget(self) -> bool:
        return self.room <= 0

    @property
    def jobs_due_at(self) -> float:
        """Upkeep leaves them to the step's own process until then."""
        return self.now + self.transaction.database.lease

    def defer(self, job: Job, row: Row, **details: Any) -> None:
        self.defer_in(row, job, row.id, **details)

    def defer_in(self, tree: Row, job: Job, task_id: str, **details: Any) -> None:
        """The job is done with those of the tree of the row `tree`."""
        self._deferred.append(Deferred(tree.root_id, tree.stripe, job.value, task_id, **details))
        self.effects.trees[tree.root_id] = tree.stripe
        self.in_trees_with_no_sweep.clear()
        self._deferred_bytes += len(details.get("data") or b"")
        if self._deferred_bytes > _MOST_UNWRITTEN_BYTES:
            self.flush()

    def defer_wait(self, tree: Row, wait: Wait) -> None:
        self.defer_in(tree, Job.WAIT, wait.waiter_id, other_id=wait.target_id, detail=wait.kind, position=wait.branch)

    def tell(self, waiter: Row, wait: Wait, target: Row | None) -> None:
        """The oldest waiter hears first. Parents are older than children, so `parent` outranks `dep-failure`."""
        heapq.heappush(self.waits_to_deliver, (waiter.seq, next(self._order), waiter, wait, target))

    def look_at_compensation(self, join: Row) -> None:
        """The youngest first, so that an inner join has started its compensation when the outer one looks."""
        heapq.heappush(self.to_compensate, (-join.seq, next(self._order), join))

    def rows(self, ids: Iterable[str]) -> dict[str, Row]:
        """Those of the rows that exist, each as it is under its tree's lock."""
        wanted = list(ids)
        missing = [task_id for task_id in wanted if task_id not in self._rows and task_id not in self.absent]
        if missing:
            found = self._read(missing)
            if not all(self.transaction.holds(values["stripe"]) for values in found):
                self.transaction.lock(values["stripe"] for values in found)
                found = self._read(missing)
                self.transaction.lock(values["stripe"] for values in found)
            self._rows.update((values["id"], Row(self._changes, values)) for values in found)
            self.absent.update(task_id for task_id in missing if task_id not in self._rows)
        return {task_id: self._rows[task_id] for task_id in wanted if task_id in self._rows}

    def find(self, task_id: str | None) -> Row | None:
        return None if task_id is None else self.rows([task_id]).get(task_id)

    def row(self, task_id: str, role: str = "task") -> Row:
        row = self.find(task_id)
        if row is None:
            raise UnknownTask(task_id, role)
        return row

    def has_read(self, task_id: str) -> bool:
        """Rows that the step holds in memory must not be changed behind its back."""
        return task_id in self._rows

    def read_blobs(self, rows: Iterable[Row]) -> None:
        """Saves a statement for each large column of each row."""
        for found in self.execute(_READ_BLOBS, ids=[row.id for row in rows]):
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
        if name not in vars(row):
            vars(row)[name] = self.transaction.connection.scalar(_READ_BLOB[name], {"id": row.id})
            self.room -= _STATEMENT_COST
        value: bytes | None = vars(row)[name]
        self.room -= len(value or b"") // BYTES_PER_UNIT
        return value

    def create(self, columns: dict[str, Any]) -> Row:
        if columns["id"] in self._rows:
            raise ValueError(f"task_id {columns['id']!r} is given twice in this join")
        if len(self._new) >= _MOST_UNWRITTEN:
            self.flush()  # PostgreSQL ends a transaction that is silent for a lease
        columns = {**columns, "state": State.IDLE.value, "created_at": self.now}
        row = Row(self._changes, {**dict.fromkeys(BLOBS), **columns, "seq": next(self._numbers)})
        self._rows[row.id] = row
        self._new[row.id] = columns
        self.room -= _ROW_COST
        self.note(row, State.IDLE.value)
        return row

    def move(self, row: Row, state: State, why: str | None = None) -> None:
        """The only way in which a row changes state."""
        old = row.state
        require_transition(row.id, old, state)
        row.state = state
        if old is State.QUEUED:
            row.set(rules.LEFT_THE_QUEUE)
            self.outgoing.pop(row.id, None)
        row.wake_at = None
        cancels = state in (State.CANCELLING, State.CANCELLED)
        self.note(row, state.value, row.reason if cancels else why, row.cause_id if cancels else None)
        if state is State.CANCELLING or (state in FINAL and old is not State.CANCELLING):
            self.stopped.append(row)
        if state in FINAL:
            row.set(rules.ended(self.now))
            self.ended.append(row)

    def succeed(self, row: Row, result: bytes | None, why: str | None = None) -> None:
        row.result = result or None
        self.move(row, State.SUCCESS, why)

    def fail(self, row: Row, error: bytes | None, cause_id: str | None = None) -> None:
        row.error = error
        row.cause_id = row.cause_id or cause_id
        self.move(row, State.ERROR)

    def send(self, row: Row, why: str | None = None) -> None:
        """Queues the row with a message of its own, which waits here until it is due."""
        if row.state is not State.QUEUED:
            self.move(row, State.QUEUED, why)
        row.rides, row.backoff = False, None
        if self.is_due(row):
            row.wake_at, row.sent_at = None, IN_OUTBOX
            self.outgoing[row.id] = row
        else:
            row.set_timer(Timer.DUE, row.due_at)

    def owe_report(self, row: Row, is_taken: bool = False) -> None:
        """For a row that has ended. With `is_taken`, the caller makes its report, or has made it."""
        if row.reports:
            delay = rules.report_delay(self.transaction.database.lease, is_taken, self.caller_has_reported)
            row.report_at = rules.report_at(row, self.now, delay)
            if not is_taken:
                self.effects.reports.append(row.id)

    def is_due(self, row: Row) -> bool:
        return row.due_at is None or row.due_at <= self.now

    def note(self, row: Row, what: str, reason: str | None = None, cause_id: str | None = None) -> None:
        self._events.append((row.id, what, reason, cause_id, row.attempt))

    def note_many(self, ids: Sequence[str], attempts: Sequence[int], state: State, **common: Any) -> None:
        self.flush()
        self.flush_events()
        self.room -= len(ids)
        common = {"what": state.value, "at": self.now, **common}
        insert_many(self.transaction.connection, events, common, {"task_id": ids, "attempt": attempts})

    def execute(self, statement: Executable, **parameters: Any) -> CursorResult[Any]:
        self.flush()
        self.room -= _STATEMENT_COST
        return self.transaction.connection.execute(statement, parameters)

    def flush(self) -> None:
        connection = self.transaction.connection
        if self._new:
            new = self._take_new()
            for batch in (new[at : at + 1000] for at in range(0, len(new), 1000)):
                names = dict.fromkeys(name for columns in batch for name in columns)
                if len(batch) == 1:
                    connection.execute(_INSERT, batch[0])
                    continue
                varying = {name: [row.get(name, DEFAULTS[name]) for row in batch] for name in names}
                # An array costs the driver several times as much as a plain value.
                common = {name: it[0] for name, it in varying.items() if it.count(it[0]) == len(it)}
                insert_many(connection, tasks, common, {name: it for name, it in varying.items() if name not in common})
        alike: dict[tuple[Any, ...], list[str]] = {}
        for task_id, changes in self._changes.items():
            alike.setdefault(tuple(changes.items()), []).append(task_id)
        self._changes.clear()
        by_columns: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for assignments, ids in alike.items():
            by_columns.setdefault(tuple(name for name, _ in assignments), []).append({**dict(assignments), "ids": ids})
        for updates in by_columns.values():
            connection.execute(_UPDATE, updates)
            self.room -= _STATEMENT_COST * len(updates)
        if self.new_waits:
            varying = {name: [wait[name] for wait in self.new_waits] for name in self.new_waits[0]}
            insert_many(connection, waits, {}, varying)
            self.new_waits = []
        if self._deferred:
            varying = dict(zip(Deferred._fields, map(list, zip(*self._deferred, strict=True)), strict=True))
            self._deferred, self._deferred_bytes = [], 0
            insert_many(connection, deferred, {"due_at": self.jobs_due_at}, varying)

    def flush_events(self) -> None:
        if self._events:
            columns = dict(zip(_EVENT_COLUMNS, zip(*self._events, strict=True), strict=True))
            self._events = []
            insert_many(self.transaction.connection, events, {"at": self.now}, columns)

    def unwritten(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The new rows and their events, for a caller that writes them itself."""
        return self._take_new(), [dict(zip(_EVENT_COLUMNS, event, strict=True)) for event in self._events]

    def _take_new(self) -> list[dict[str, Any]]:
        new = [{**columns, **self._changes.pop(task_id, {})} for task_id, columns in self._new.items()]
        self._new.clear()
        return new

    def _read(self, ids: list[str]) -> list[dict[str, Any]]:
        found = self.transaction.connection.execute(_READ, {"ids": ids})
        names = list(found.keys())
        rows = [dict(zip(names, values, strict=True)) for values in found]
        new_trees = {values["stripe"] for values in rows} - self._stripes
        self._stripes |= new_trees
        self.room -= _STATEMENT_COST + _ROW_COST * len(rows) + _STRIPE_COST * len(new_trees)
        return rows
