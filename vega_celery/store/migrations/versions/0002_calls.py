"""Columns for calls that repeat an id, for re-sends and for custom states, and tables of values to forget
and of early revokes.

Code for schema 0001 runs on beside it, and passes over all of these. No table is rewritten.
"""

import sqlalchemy as sa
from alembic import context, op

revision = "0002"
down_revision = "0001"

Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    schema = context.config.attributes["schema"]
    for name in ("call", "run", "known_as"):
        op.add_column("vega_tasks", sa.Column(name, Name), schema=schema)
    for table in ("vega_tasks", "vega_parcels"):
        op.add_column(table, sa.Column("backoff", sa.Double), schema=schema)
    for name in ("redelivered", "is_wanted", "hides_result"):
        op.add_column("vega_tasks", sa.Column(name, sa.Boolean), schema=schema)
    op.add_column("vega_tasks", sa.Column("states", sa.LargeBinary), schema=schema)
    for table, name in (("vega_tasks", "app"), ("vega_workers", "app"), ("vega_workers", "tasks")):
        op.add_column(table, sa.Column(name, Name), schema=schema)
    op.create_table(
        "vega_apps",
        sa.Column("id", Name, primary_key=True),
        sa.Column("found_at", sa.Double, nullable=False),
        sa.Column("served_from", sa.Double),
        sa.Column("served_until", sa.Double),
        sa.Column("hears", Name),
        sa.Column("beside", Name),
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
        "vega_forgotten",
        sa.Column("task_id", Name, primary_key=True),
        sa.Column("asked_at", sa.Double, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        schema=schema,
    )
    op.create_index("vega_forgotten_due", "vega_forgotten", ["due_at"], schema=schema)
    op.create_table(
        "vega_revokes",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("task_id", Name, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        schema=schema,
    )
    op.create_index("vega_revokes_task", "vega_revokes", ["task_id"], schema=schema)
    op.create_index("vega_revokes_at", "vega_revokes", ["at"], schema=schema)
    op.create_table(
        "vega_deferred",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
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
    op.create_index("vega_deferred_tree", "vega_deferred", ["root_id", "job", "seq"], schema=schema)
    op.create_index("vega_deferred_task", "vega_deferred", ["task_id", "job"], schema=schema)
    op.create_index("vega_deferred_due", "vega_deferred", ["due_at"], schema=schema)
