"""Alembic's entry point. The caller holds the transaction and the migration lock."""

from alembic import context

from vega_celery.store.migrate import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    version_table_schema=context.config.attributes["schema"],
)
context.run_migrations()
