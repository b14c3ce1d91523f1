"""What the fork server imports, so that each worker need not."""

import gc
import importlib

for _module in (
    *("celery.apps.worker", "celery.bin.celery", "celery.concurrency.prefork", "celery.worker.consumer"),
    *("celery.backends.redis", "kombu.transport.redis", "kombu.transport.sqlalchemy", "psycopg", "pytest"),
    *("sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "alembic.command", "tests.support.worker_main"),
):
    importlib.import_module(_module)

# Otherwise each child's first full collection copies every page.
gc.freeze()
