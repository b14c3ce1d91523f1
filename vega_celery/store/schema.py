"""The tables. Times are seconds since 1970 by the database's clock."""

from typing import Any, get_args

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
    true,
)

from vega_celery.lifecycle import columns
from vega_celery.lifecycle.states import State

metadata = MetaData()

Serial = BigInteger().with_variant(Integer, "sqlite")
Name = Text().with_variant(Text(collation="C"), "postgresql")


_SQL_TYPES: dict[type, Any] = {
    str: Name,
    State: Name,
    int: BigInteger,
    float: Double,
    bool: Boolean,
    bytes: LargeBinary,
}
_SMALL_INTEGERS = ("stripe", "priority")


def _task_column(name: str) -> Column[Any]:
    """A column of `vega_tasks`, as `lifecycle/columns.py` declares it."""
    declared = columns.TYPES[name]
    kind, *optional = get_args(declared) or [declared]  # `X | None` gives X and NoneType
    default = columns.DEFAULTS[name]
    if isinstance(default, bool):
        default = true() if default else false()
    elif isinstance(default, int):
        default = text(str(default))
    sql_type = Integer if name in _SMALL_INTEGERS else _SQL_TYPES[kind]
    return Column(name, sql_type, nullable=bool(optional), server_default=default)


def _where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": text(condition), "sqlite_where": text(condition)}


def _where_set(column: str) -> dict[str, Any]:
    """Makes an index partial. Most rows are finished and have the column empty, so the index stays small."""
    return _where(f"{column} IS NOT NULL")


UNFILLED = "(error IS NOT NULL AND error_group IS NULL OR search IS NULL AND (label IS NOT NULL OR key IS NOT NULL))"
"""The rows that lack their search columns, since code for schema 0001 wrote them."""
LATE_INDEXES = {"vega_tasks_errors": "error_group IS NOT NULL", "vega_tasks_unfilled": UNFILLED}
"""Indexes on `seq`, with their conditions. A migration leaves them to `store/indexing.py` if the store is large."""


tasks = Table(
    "vega_tasks",
    metadata,
    Column("seq", Serial, primary_key=True),
    *(_task_column(name) for name in columns.TYPES if name != "seq"),
    Index("vega_tasks_id", "id", unique=True),
    Index("vega_tasks_children", "parent_id", "branch", **_where_set("parent_id")),
    Index("vega_tasks_outbox", "queue", "sent_at", **_where_set("sent_at")),
    Index("vega_tasks_timers", "wake_at", **_where_set("wake_at")),
    Index("vega_tasks_reports", "report_at", **_where_set("report_at")),
    Index("vega_tasks_worker", "worker_id", **_where_set("worker_id")),
    Index("vega_tasks_twin_worker", "twin_worker_id", **_where_set("twin_worker_id")),
    Index("vega_tasks_contenders", "key", "state", "key_turn", **_where_set("key_turn")),
    Index("vega_tasks_holders", "key", "key_slot", unique=True, **_where_set("key_slot")),
    *(Index(name, "seq", **_where(condition)) for name, condition in LATE_INDEXES.items()),
    sqlite_autoincrement=True,
)

waits = Table(
    "vega_waits",
    metadata,
    Column("waiter_id", Name, primary_key=True),
    Column("kind", Name, primary_key=True),
    Column("target_id", Name, primary_key=True),
    Column("branch", BigInteger, primary_key=True),
    Column("branch_name", Name),
    Column("pending", Boolean, nullable=False, server_default=false()),
    Index("vega_waits_target", "target_id"),
)

# The calls that workflows have recorded. `lifecycle/workflows.py` explains the columns.
steps = Table(
    "vega_steps",
    metadata,
    Column("task_id", Name, primary_key=True),
    Column("number", Integer, primary_key=True),
    *(Column(name, Name, nullable=False) for name in ("kind", "name", "digest", "answer")),
    Column("generation", Integer, nullable=False),
    *(Column(name, Name) for name in ("target", "given_id", "saw", "undo_id")),
    *(Column(name, Name) for name in ("site", "key", "closure", "doubt", "ruling")),
    *(Column(name, LargeBinary) for name in ("value", "detail", "undo", "inputs")),
    *(Column(name, Integer) for name in ("source", "replaces")),
    *(Column(name, Boolean, nullable=False) for name in ("ended_run", "is_recent")),
    *(Column(name, Double) for name in ("until", "at", "took")),
)

# The tasks of workflows' earlier attempts. `lifecycle/offers.py` explains the columns.
offers = Table(
    "vega_offers",
    metadata,
    Column("seq", Serial, primary_key=True),
    *(Column(name, Name, nullable=False) for name in ("task_id", "part_id", "call", "context", "form")),
    *(Column(name, Integer, nullable=False) for name in ("number", "branch")),
    *(Column(name, Name) for name in ("fed", "catch")),
    Index("vega_offers_likeness", "task_id", "call", "context", "fed"),
    Index("vega_offers_branch", "task_id", "number", "branch"),
)

# Messages that have no task row of their own: for a range of branches, or (with an epoch) for a running task's backup.
parcels = Table(
    "vega_parcels",
    metadata,
    Column("id", Name, primary_key=True),
    Column("task_id", Name, nullable=False),
    Column("stripe", Integer, nullable=False),
    Column("low", BigInteger),
    Column("high", BigInteger),
    Column("epoch", BigInteger),
    Column("name", Name, nullable=False),
    Column("queue", Name),
    Column("priority", Integer),
    Column("options", LargeBinary),
    Column("sent_at", Double, nullable=False),
    Column("worker_id", Name),
    Column("backoff", Double),
    Index("vega_parcels_outbox", "queue", "sent_at"),
    Index("vega_parcels_worker", "worker_id", **_where_set("worker_id")),
)

events = Table(
    "vega_events",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("task_id", Name, nullable=False),
    Column("what", Name, nullable=False),
    Column("reason", Name),
    Column("cause_id", Name),
    Column("attempt", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
    Column("detail", Name),  # JSON: what the row will not say later, such as the error that a retry was for
    Index("vega_events_task", "task_id"),
    sqlite_autoincrement=True,
)

# What bodies have logged, under `vega_log_level`. `epoch` is the claim's, and `part` orders its rows.
# A task's id can pass to another run, and its `seq` cannot.
logs = Table(
    "vega_logs",
    metadata,
    Column("task_seq", BigInteger, primary_key=True),
    Column("epoch", BigInteger, primary_key=True),
    Column("part", BigInteger, primary_key=True),
    Column("attempt", BigInteger, nullable=False),
    Column("lines", LargeBinary, nullable=False),
)

# Tasks whose value is to be erased once nothing needs it. Upkeep looks again at `due_at`.
forgotten = Table(
    "vega_forgotten",
    metadata,
    Column("task_id", Name, primary_key=True),
    Column("asked_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("vega_forgotten_due", "due_at"),
)

# Deferred jobs. The process that deferred a job goes on with it. Upkeep takes over at the tree's latest `due_at`.
deferred = Table(
    "vega_deferred",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("root_id", Name, nullable=False),
    Column("stripe", Integer, nullable=False),
    Column("job", Integer, nullable=False),
    Column("task_id", Name, nullable=False),
    Column("other_id", Name),
    Column("detail", Name),
    Column("position", BigInteger),
    Column("data", LargeBinary),
    Column("due_at", Double, nullable=False),
    Index("vega_deferred_tree", "root_id", "job", "seq"),
    Index("vega_deferred_task", "task_id", "job"),
    Index("vega_deferred_due", "due_at"),
    sqlite_autoincrement=True,
)

revokes = Table(
    "vega_revokes",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("task_id", Name, nullable=False),
    Column("at", Double, nullable=False),
    Index("vega_revokes_task", "task_id"),
    Index("vega_revokes_at", "at"),
)

# Where the look-ups of a busy key begin, on PostgreSQL. `slots` are the slots below `number` that may still be held.
key_floors = Table(
    "vega_key_floors",
    metadata,
    Column("key", Name, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("slots", Name, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in ("line_from", "queued_from", "gated_from")),
    Column("at", Double, nullable=False),
)

# Flow control. `lifecycle/flow.py` explains the terms.
pauses = Table(
    "vega_pauses",
    metadata,
    Column("queue", Name, primary_key=True),
    Column("at", Double, nullable=False),
)

# The tasks that are held back. `seq` and `stripe` are the task's.
waiters = Table(
    "vega_waiters",
    metadata,
    Column("task_id", Name, primary_key=True),
    Column("line_id", Name, nullable=False),
    Column("seq", BigInteger, nullable=False),
    Column("stripe", Integer, nullable=False),
    Column("claims", BigInteger),
    Column("period", Double),
    Index("vega_waiters_line", "line_id", "seq"),
)

lines = Table(
    "vega_lines",
    metadata,
    Column("id", Name, primary_key=True),
    *(Column(name, Name, nullable=False) for name in ("app", "queue", "fair_key", "throttle_key")),
    Column("head", BigInteger, nullable=False),  # no waiter has a lower `seq`
    Column("served_at", Double, nullable=False),
    Column("waits_for", Name, nullable=False),  # the id of a turn or of a throttle
    Column("rank", Double, nullable=False),  # among the lines that wait for that
    Index("vega_lines_order", "waits_for", "rank"),
    Index("vega_lines_key", "throttle_key"),
)

turns = Table(
    "vega_turns",
    metadata,
    Column("id", Name, primary_key=True),
    *(Column(name, Name, nullable=False) for name in ("app", "queue", "fair_key")),
    Column("at", Double, nullable=False),  # when it joined the back of the rotation
    Index("vega_turns_order", "queue", "at"),
)

throttles = Table(
    "vega_throttles",
    metadata,
    Column("id", Name, primary_key=True),
    *(Column(name, Name, nullable=False) for name in ("app", "queue", "throttle_key")),
    Column("at", Double, nullable=False),  # when to look at its lines again
    Index("vega_throttles_order", "queue", "at"),
    Index("vega_throttles_key", "throttle_key"),
)

passes = Table(
    "vega_passes",
    metadata,
    Column("task_id", Name, primary_key=True),
    Column("queue", Name, primary_key=True),
    *(Column(name, Name, nullable=False) for name in ("fair_key", "throttle_key")),
    Column("epoch", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
    Index("vega_passes_fair", "queue", "fair_key"),
    Index("vega_passes_key", "throttle_key"),
)

# A copy of each throttle key's last row in `vega_claim_log`. A claim locks it to take the next number.
last_claims = Table(
    "vega_last_claims",
    metadata,
    Column("throttle_key", Name, primary_key=True),
    Column("number", BigInteger, nullable=False),
    *(Column(name, Double, nullable=False) for name in ("at", "until")),
)

# Each throttle key's claims, numbered without a gap. No rate needs one after `until`.
claim_log = Table(
    "vega_claim_log",
    metadata,
    Column("throttle_key", Name, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("at", Double, nullable=False),
    Column("until", Double, nullable=False),
    Index("vega_claim_log_until", "until"),
)

workers = Table(
    "vega_workers",
    metadata,
    Column("id", Name, primary_key=True),
    Column("hostname", Name, nullable=False),
    Column("queues", Name, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("app", Name),
    Column("tasks", Name),  # the names of the tasks that the worker tracks, as JSON
    Column("is_stopping", Boolean),
    Column("processes", Integer),
    # The judgement on the worker's silence, which holds while `judged_for` equals `expires_at`.
    Column("judged_for", Double),
    Column("likeliest", Name),
    Column("is_blamed", Boolean),
)

# The apps that workers have met. `lifecycle/apps.py` explains the columns.
apps = Table(
    "vega_apps",
    metadata,
    Column("id", Name, primary_key=True),
    Column("found_at", Double, nullable=False),
    Column("served_from", Double),
    Column("served_until", Double),
    Column("hears", Name),
    Column("beside", Name),
    Column("tasks", Name, nullable=False),
)

# Rows that a job of upkeep has failed on.
setbacks = Table(
    "vega_setbacks",
    metadata,
    Column("task_id", Name, primary_key=True),
    Column("job", Name, primary_key=True),
    Column("failures", Integer, nullable=False),
    Column("retry_at", Double, nullable=False),
)

# One row. `oldest_code` is the oldest revision whose code can use this schema.
identity = Table(
    "vega_store",
    metadata,
    Column("id", Name, primary_key=True),
    Column("oldest_code", Name, nullable=False),
)
