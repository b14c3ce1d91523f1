"""Adds nullable columns, new tables, two indexes and, on PostgreSQL, a trigger.

`lifecycle/columns.py` and `store/schema.py` explain them.

Code for schema 0001 runs on beside it, and passes over all of these. No table is rewritten.
"""

from typing import Any

import sqlalchemy as sa
from alembic import context, op

revision = "0002"
down_revision = "0001"

Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")

_COLUMNS: dict[str, dict[str, Any]] = {
    "vega_tasks": {
        **{"call": Name, "run": Name, "known_as": Name, "backoff": sa.Double, "redelivered": sa.Boolean},
        **{"states": sa.LargeBinary, "is_wanted": sa.Boolean, "hides_result": sa.Boolean, "app": Name},
        **{"shared_losses": sa.BigInteger, "was_likeliest": sa.Boolean, "is_monitored": sa.Boolean},
        **dict.fromkeys(("is_workflow", "is_waking", "is_held", "is_received"), sa.Boolean),
        **dict.fromkeys(("calls", "parks", "parked_on", "undone_from"), sa.BigInteger),
        **dict.fromkeys(("lineage", "likeness", "offered_by", "fair_key", "throttle_key", "successors"), Name),
        **{"throttle_claims": sa.BigInteger, "throttle_period": sa.Double},
        **dict.fromkeys(("search", "error_text", "error_group"), sa.LargeBinary),
        **{"error_source": Name, "failed_at": sa.Double, "is_resumed_above": sa.Boolean, "may_ride": sa.Boolean},
        "notifies": Name,
    },
    "vega_parcels": {"backoff": sa.Double},
    "vega_events": {"detail": Name},
    "vega_workers": {
        **{"app": Name, "tasks": Name, "is_stopping": sa.Boolean, "processes": sa.Integer},
        **{"judged_for": sa.Double, "likeliest": Name, "is_blamed": sa.Boolean},
    },
}
_INDEXES = {
    "vega_forgotten": {"due": ["due_at"]},
    "vega_revokes": {"task": ["task_id"], "at": ["at"]},
    "vega_deferred": {"tree": ["root_id", "job", "seq"], "task": ["task_id", "job"], "due": ["due_at"]},
    "vega_offers": {"likeness": ["task_id", "call", "context", "fed"], "branch": ["task_id", "number", "branch"]},
    "vega_waiters": {"line": ["line_id", "seq"]},
    "vega_lines": {"order": ["waits_for", "rank"], "key": ["throttle_key"]},
    "vega_turns": {"order": ["queue", "at"]},
    "vega_throttles": {"order": ["queue", "at"], "key": ["throttle_key"]},
    "vega_passes": {"fair": ["queue", "fair_key"], "key": ["throttle_key"]},
    "vega_claim_log": {"until": ["until"]},
}
_TASK_INDEXES = {
    "vega_tasks_errors": "error_group IS NOT NULL",
    "vega_tasks_unfilled": (
        "(error IS NOT NULL AND error_group IS NULL OR search IS NULL AND (label IS NOT NULL OR key IS NOT NULL))"
    ),
}
_FEW_TASKS = 10_000
# For `store/notifications.py`. The function runs only for a row that a caller has waited for.
_NOTIFY = """
CREATE OR REPLACE FUNCTION {prefix}vega_notify() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.finished_at IS NOT NULL OR NEW.notifies = 'change'
        AND (NEW.state <> OLD.state OR NEW.progress IS DISTINCT FROM OLD.progress) THEN
        PERFORM pg_catalog.pg_notify('vega_tasks', CAST(NEW.seq AS text));
    END IF;
    RETURN NULL;
END $$"""
_TRIGGER = """
CREATE TRIGGER vega_notify AFTER UPDATE OF state, progress ON {prefix}vega_tasks
FOR EACH ROW WHEN (NEW.notifies IS NOT NULL) EXECUTE FUNCTION {prefix}vega_notify()"""


def upgrade() -> None:
    schema = context.config.attributes["schema"]
    for table, columns in _COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind), schema=schema)
    op.create_table(
        "vega_forgotten",
        sa.Column("task_id", Name, primary_key=True),
        sa.Column("asked_at", sa.Double, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        schema=schema,
    )
    op.create_table(
        "vega_key_floors",
        sa.Column("key", Name, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("slots", Name, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("line_from", "queued_from", "gated_from")),
        sa.Column("at", sa.Double, nullable=False),
        schema=schema,
    )
    op.create_table(
        "vega_revokes",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("task_id", Name, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        schema=schema,
    )
    op.create_table(
        "vega_deferred",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("root_id", Name, nullable=False),
        sa.Column("stripe", sa.Integer, nullable=False),
        sa.Column("job", sa.Integer, nullable=False),
        sa.Column("task_id", Name, nullable=False),
        sa.Column("other_id", Name),
        sa.Column("detail", Name),
        sa.Column("position", sa.BigInteger),
        sa.Column("data", sa.LargeBinary),
        sa.Column("due_at", sa.Double, nullable=False),
        schema=schema,
        sqlite_autoincrement=True,
    )
    op.create_table(
        "vega_apps",
        sa.Column("id", Name, primary_key=True),
        sa.Column("found_at", sa.Double, nullable=False),
        sa.Column("served_from", sa.Double),
        sa.Column("served_until", sa.Double),
        sa.Column("hears", Name),
        sa.Column("beside", Name),
        sa.Column("tasks", Name, nullable=False),
        schema=schema,
    )
    op.create_table(
        "vega_setbacks",
        sa.Column("task_id", Name, primary_key=True),
        sa.Column("job", Name, primary_key=True),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("retry_at", sa.Double, nullable=False),
        schema=schema,
    )
    op.create_table(
        "vega_steps",
        sa.Column("task_id", Name, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        *(sa.Column(name, Name, nullable=False) for name in ("kind", "name", "digest", "answer")),
        sa.Column("generation", sa.Integer, nullable=False),
        *(sa.Column(name, Name) for name in ("target", "given_id", "saw", "undo_id")),
        *(sa.Column(name, Name) for name in ("site", "key", "closure", "doubt", "ruling")),
        *(sa.Column(name, sa.LargeBinary) for name in ("value", "detail", "undo", "inputs")),
        *(sa.Column(name, sa.Integer) for name in ("source", "replaces")),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("ended_run", "is_recent")),
        *(sa.Column(name, sa.Double) for name in ("until", "at", "took")),
        schema=schema,
    )
    op.create_table(
        "vega_offers",
        sa.Column("seq", Serial, primary_key=True),
        *(sa.Column(name, Name, nullable=False) for name in ("task_id", "part_id", "call", "context", "form")),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("number", "branch")),
        *(sa.Column(name, Name) for name in ("fed", "catch")),
        schema=schema,
    )
    op.create_table(
        "vega_logs",
        *(sa.Column(name, sa.BigInteger, primary_key=True) for name in ("task_seq", "epoch", "part")),
        sa.Column("attempt", sa.BigInteger, nullable=False),
        sa.Column("lines", sa.LargeBinary, nullable=False),
        schema=schema,
    )
    _create_flow_tables(schema)
    if (bind := op.get_bind()).dialect.name == "postgresql":
        prefix = f"{bind.dialect.identifier_preparer.quote_schema(schema)}." if schema else ""
        for statement in (_NOTIFY, _TRIGGER):
            bind.exec_driver_sql(statement.format(prefix=prefix))
    for table, indexes in _INDEXES.items():
        for name, indexed in indexes.items():
            op.create_index(f"{table}_{name}", table, indexed, schema=schema)
    # Writers wait for this transaction, so a large table is left for `store/indexing.py` to index afterwards.
    seq = sa.table("vega_tasks", sa.column("seq"), schema=schema).c.seq
    if op.get_bind().scalar(sa.select(seq).order_by(seq).offset(_FEW_TASKS).limit(1)) is None:
        for name, condition in _TASK_INDEXES.items():
            where = sa.text(condition)
            op.create_index(name, "vega_tasks", ["seq"], schema=schema, postgresql_where=where, sqlite_where=where)


def _create_flow_tables(schema: str | None) -> None:
    def create(table: str, primary_key: int, optional: tuple[str, ...] = (), **columns: Any) -> None:
        """`primary_key` is how many of the first columns make it up."""
        made = (
            sa.Column(name, kind, primary_key=index < primary_key, nullable=name in optional)
            for index, (name, kind) in enumerate(columns.items())
        )
        op.create_table(table, *made, schema=schema)

    big, double = sa.BigInteger, sa.Double
    in_queue: dict[str, Any] = {"id": Name, "app": Name, "queue": Name}
    keys: dict[str, Any] = {"fair_key": Name, "throttle_key": Name}
    create("vega_pauses", 1, queue=Name, at=double)
    rate: dict[str, Any] = {"claims": big, "period": double}
    create("vega_waiters", 1, tuple(rate), task_id=Name, line_id=Name, seq=big, stripe=sa.Integer, **rate)
    create("vega_lines", 1, **in_queue, **keys, head=big, served_at=double, waits_for=Name, rank=double)
    create("vega_turns", 1, **in_queue, fair_key=Name, at=double)
    create("vega_throttles", 1, **in_queue, throttle_key=Name, at=double)
    create("vega_passes", 2, task_id=Name, queue=Name, **keys, epoch=big, at=double)
    for table, primary_key in (("vega_last_claims", 1), ("vega_claim_log", 2)):
        create(table, primary_key, throttle_key=Name, number=big, at=double, until=double)
