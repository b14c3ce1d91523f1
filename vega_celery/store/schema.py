"""The tables. Times are seconds since 1970 by the database's clock."""

from typing import Any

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

metadata = MetaData()

Serial = BigInteger().with_variant(Integer, "sqlite")
Name = Text().with_variant(Text(collation="C"), "postgresql")


def _flag(name: str, default: bool = False) -> Column[bool]:
    return Column(name, Boolean, nullable=False, server_default=true() if default else false())


def _count(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False, server_default=text("0"))


def _where_set(column: str) -> dict[str, Any]:
    """Most rows are finished and have the column empty, so the index stays as small as the open work."""
    condition = text(f"{column} IS NOT NULL")
    return {"postgresql_where": condition, "sqlite_where": condition}


tasks = Table(
    "vega_tasks",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("id", Name, nullable=False),
    Column("name", Name, nullable=False),
    Column("kind", Name, nullable=False, server_default="task"),
    Column("state", Name, nullable=False),
    # Set when a cancel is accepted, and kept even if the body then ends with its real outcome.
    Column("reason", Name),
    Column("cause_id", Name),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    # The tree. `stripe` names its lock; `doom_id` is the cause with which new children are born cancelled.
    Column("parent_id", Name),
    Column("root_id", Name, nullable=False),
    Column("stripe", Integer, nullable=False),
    Column("role", Name, nullable=False, server_default="child"),
    Column("doom_id", Name),
    _flag("has_children"),
    _flag("spared"),
    _flag("cascades", True),
    # Waits: `watched` if others may wait for it, `has_gates` if it waits before it starts.
    _flag("watched"),
    _flag("has_gates"),
    _count("blockers"),
    # Delivery. `sent_at` is empty unless a message is wanted, and 0 while that message is in the outbox.
    Column("queue", Name),
    Column("priority", Integer),
    Column("delay", Double),
    Column("due_at", Double),
    Column("wake_at", Double),
    Column("sent_at", Double),
    _flag("rides"),
    # Attempts. `epoch` is the last one given out; only `live_epoch` and `twin_epoch` may write.
    _count("epoch"),
    Column("live_epoch", BigInteger),
    Column("settled_epoch", BigInteger),
    Column("claim", Name),
    Column("worker_id", Name),
    Column("worker", Name),
    Column("twin_epoch", BigInteger),
    Column("twin_claim", Name),
    Column("twin_worker_id", Name),
    Column("backup_after", Double),
    _count("attempt"),
    _count("retries"),
    _count("recoveries"),
    _count("max_recoveries"),
    # Keys. `key_turn` is set on every contender, `key_slot` on holders.
    Column("key", Name),
    Column("key_policy", Name),
    Column("key_limit", BigInteger),
    Column("key_turn", BigInteger),
    Column("key_slot", BigInteger),
    # As a branch, and as a join. `slack` is how many more successes are sure to decide nothing.
    Column("branch", BigInteger),
    Column("branch_name", Name),
    Column("plan", Name),
    Column("phase", Name),
    _flag("is_open"),
    _flag("named"),
    _flag("borrows"),
    _flag("compensates"),
    _count("total"),
    _count("succeeded"),
    _count("failed"),
    _count("slack"),
    _count("next_branch"),
    _flag("windowed"),
    # Resuming. `spent` marks a result that was handed to a compensation.
    Column("origin_id", Name),
    Column("resumed_id", Name),
    _flag("spent"),
    _flag("is_pruned"),  # some of its children are
    # Celery's side of an ending (result backend, links, chains) is owed while `report_at` is set.
    _flag("reports"),
    Column("report_at", Double),
    _flag("takes_input"),
    _flag("keeps_payload"),
    _flag("keeps_result", True),
    *(
        Column(name, LargeBinary)
        for name in (
            *("label", "meta", "payload", "options", "canvas", "shown"),
            *("input", "undo", "result", "error", "progress"),
        )
    ),
    # `call` tells a repeat of the call that wrote the row from another call with its id. The ids of what a task
    # starts are made from `run`, or else from its id. Celery knows the row by `known_as`, or else by its id.
    Column("call", Name),
    Column("run", Name),
    Column("known_as", Name),
    Column("backoff", Double),  # how much longer its message must be missing before it is sent again
    Column("redelivered", Boolean),
    Column("states", LargeBinary),  # the latest of its custom states and retries
    # Its value may become another task's input. With `hides_result`, it is kept for that alone.
    Column("is_wanted", Boolean),
    Column("hides_result", Boolean),
    Column("app", Name),  # whose broker and result backend it uses
    Column("shared_losses", BigInteger),  # how often it was lost together with others, at no cost
    Column("was_likeliest", Boolean),  # to be the cause of the last of those
    Index("vega_tasks_id", "id", unique=True),
    Index("vega_tasks_children", "parent_id", "branch", **_where_set("parent_id")),
    Index("vega_tasks_outbox", "queue", "sent_at", **_where_set("sent_at")),
    Index("vega_tasks_timers", "wake_at", **_where_set("wake_at")),
    Index("vega_tasks_reports", "report_at", **_where_set("report_at")),
    Index("vega_tasks_worker", "worker_id", **_where_set("worker_id")),
    Index("vega_tasks_twin_worker", "twin_worker_id", **_where_set("twin_worker_id")),
    Index("vega_tasks_contenders", "key", "state", "key_turn", **_where_set("key_turn")),
    Index("vega_tasks_holders", "key", "key_slot", unique=True, **_where_set("key_slot")),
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
    _flag("pending"),
    Index("vega_waits_target", "target_id"),
)

# Messages that are no row's own: one for a range of branches, or (with an epoch) a running task's backup.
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
    Index("vega_events_task", "task_id"),
    sqlite_autoincrement=True,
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

# What a step had no room for. Whoever left it goes on with it, and upkeep does from the tree's last `due_at`.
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

# Where the look-ups of a busy key begin, on PostgreSQL. `slots` are those below `number` that may still be held.
key_floors = Table(
    "vega_key_floors",
    metadata,
    Column("key", Name, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("slots", Name, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in ("line_from", "queued_from", "gated_from")),
    Column("at", Double, nullable=False),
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
    Column("tasks", Name),  # the names of those that it tracks, as JSON
    Column("is_stopping", Boolean),
    # The verdict on its silence, which holds while `judged_for` is its `expires_at`.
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
