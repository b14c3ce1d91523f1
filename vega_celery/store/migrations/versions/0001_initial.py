"""The first schema."""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic import context, op

revision = "0001"
down_revision = None

Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    schema = context.config.attributes["schema"]

    def index(name: str, table: str, *columns: str, unique: bool = False, where: str | None = None) -> None:
        partial: dict[str, Any] = {f"{kind}_where": sa.text(where) for kind in ("postgresql", "sqlite") if where}
        op.create_index(name, table, list(columns), unique=unique, schema=schema, **partial)

    op.create_table(
        "vega_tasks",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("id", Name, nullable=False),
        sa.Column("name", Name, nullable=False),
        sa.Column("kind", Name, nullable=False, server_default="task"),
        sa.Column("state", Name, nullable=False),
        sa.Column("reason", Name),
        sa.Column("cause_id", Name),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("started_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Column("parent_id", Name),
        sa.Column("root_id", Name, nullable=False),
        sa.Column("stripe", sa.Integer, nullable=False),
        sa.Column("role", Name, nullable=False, server_default="child"),
        sa.Column("doom_id", Name),
        sa.Column("has_children", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("spared", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("cascades", sa.Boolean, nullable=False, server_default=sa.true()),
        sa.Column("watched", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("has_gates", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("blockers", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("queue", Name),
        sa.Column("priority", sa.Integer),
        sa.Column("delay", sa.Double),
        sa.Column("due_at", sa.Double),
        sa.Column("wake_at", sa.Double),
        sa.Column("sent_at", sa.Double),
        sa.Column("rides", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("epoch", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("live_epoch", sa.BigInteger),
        sa.Column("settled_epoch", sa.BigInteger),
        sa.Column("claim", Name),
        sa.Column("worker_id", Name),
        sa.Column("worker", Name),
        sa.Column("twin_epoch", sa.BigInteger),
        sa.Column("twin_claim", Name),
        sa.Column("twin_worker_id", Name),
        sa.Column("backup_after", sa.Double),
        sa.Column("attempt", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("retries", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("recoveries", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("max_recoveries", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("key", Name),
        sa.Column("key_policy", Name),
        sa.Column("key_limit", sa.BigInteger),
        sa.Column("key_turn", sa.BigInteger),
        sa.Column("key_slot", sa.BigInteger),
        sa.Column("branch", sa.BigInteger),
        sa.Column("branch_name", Name),
        sa.Column("plan", Name),
        sa.Column("phase", Name),
        sa.Column("is_open", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("named", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("borrows", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("compensates", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("total", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("succeeded", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("failed", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("slack", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("next_branch", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("windowed", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("origin_id", Name),
        sa.Column("resumed_id", Name),
        sa.Column("spent", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("is_pruned", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("reports", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("report_at", sa.Double),
        sa.Column("takes_input", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("keeps_payload", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("keeps_result", sa.Boolean, nullable=False, server_default=sa.true()),
        sa.Column("label", sa.LargeBinary),
        sa.Column("meta", sa.LargeBinary),
        sa.Column("payload", sa.LargeBinary),
        sa.Column("options", sa.LargeBinary),
        sa.Column("canvas", sa.LargeBinary),
        sa.Column("shown", sa.LargeBinary),
        sa.Column("input", sa.LargeBinary),
        sa.Column("undo", sa.LargeBinary),
        sa.Column("result", sa.LargeBinary),
        sa.Column("error", sa.LargeBinary),
        sa.Column("progress", sa.LargeBinary),
        schema=schema,
        sqlite_autoincrement=True,
    )
    index("vega_tasks_children", "vega_tasks", "parent_id", "branch", where="parent_id IS NOT NULL")
    index("vega_tasks_contenders", "vega_tasks", "key", "state", "key_turn", where="key_turn IS NOT NULL")
    index("vega_tasks_holders", "vega_tasks", "key", "key_slot", unique=True, where="key_slot IS NOT NULL")
    index("vega_tasks_id", "vega_tasks", "id", unique=True)
    index("vega_tasks_outbox", "vega_tasks", "queue", "sent_at", where="sent_at IS NOT NULL")
    index("vega_tasks_reports", "vega_tasks", "report_at", where="report_at IS NOT NULL")
    index("vega_tasks_timers", "vega_tasks", "wake_at", where="wake_at IS NOT NULL")
    index("vega_tasks_twin_worker", "vega_tasks", "twin_worker_id", where="twin_worker_id IS NOT NULL")
    index("vega_tasks_worker", "vega_tasks", "worker_id", where="worker_id IS NOT NULL")
    op.create_table(
        "vega_waits",
        sa.Column("waiter_id", Name, primary_key=True),
        sa.Column("kind", Name, primary_key=True),
        sa.Column("target_id", Name, primary_key=True),
        sa.Column("branch", sa.BigInteger, primary_key=True),
        sa.Column("branch_name", Name),
        sa.Column("pending", sa.Boolean, nullable=False, server_default=sa.false()),
        schema=schema,
    )
    index("vega_waits_target", "vega_waits", "target_id")
    op.create_table(
        "vega_parcels",
        sa.Column("id", Name, primary_key=True),
        sa.Column("task_id", Name, nullable=False),
        sa.Column("stripe", sa.Integer, nullable=False),
        sa.Column("low", sa.BigInteger),
        sa.Column("high", sa.BigInteger),
        sa.Column("epoch", sa.BigInteger),
        sa.Column("name", Name, nullable=False),
        sa.Column("queue", Name),
        sa.Column("priority", sa.Integer),
        sa.Column("options", sa.LargeBinary),
        sa.Column("sent_at", sa.Double, nullable=False),
        sa.Column("worker_id", Name),
        schema=schema,
    )
    index("vega_parcels_outbox", "vega_parcels", "queue", "sent_at")
    index("vega_parcels_worker", "vega_parcels", "worker_id", where="worker_id IS NOT NULL")
    op.create_table(
        "vega_events",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("task_id", Name, nullable=False),
        sa.Column("what", Name, nullable=False),
        sa.Column("reason", Name),
        sa.Column("cause_id", Name),
        sa.Column("attempt", sa.BigInteger, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        schema=schema,
        sqlite_autoincrement=True,
    )
    index("vega_events_task", "vega_events", "task_id")
    op.create_table(
        "vega_workers",
        sa.Column("id", Name, primary_key=True),
        sa.Column("hostname", Name, nullable=False),
        sa.Column("queues", Name, nullable=False),
        sa.Column("seen_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        schema=schema,
    )
    store = op.create_table(
        "vega_store",
        sa.Column("id", Name, primary_key=True),
        sa.Column("oldest_code", Name, nullable=False),
        schema=schema,
    )
    op.bulk_insert(store, [{"id": uuid.uuid4().hex, "oldest_code": revision}])
