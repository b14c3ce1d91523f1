"""Fills a store with copies of waiting tasks, quicker than they could be started."""

import psycopg

from vega_celery.store import schema

# Each table, with its columns that hold a task's id. The first says whose row it is.
_IDS = {
    schema.tasks: ("id", "root_id"),
    schema.steps: ("task_id", "target"),
    schema.waits: ("waiter_id", "target_id"),
    schema.events: ("task_id", "cause_id"),
}


def add(url, task_ids, count):
    """Copies the rows of those tasks `count` times, each time under new ids."""
    with psycopg.connect(url) as connection:
        for table, ids in _IDS.items():
            names = [column.name for column in table.columns if column.name != "seq"]
            values = [f"md5({name} || copy)::uuid::text" if name in ids else _quoted(name) for name in names]
            connection.execute(
                f"INSERT INTO {table.name} ({', '.join(map(_quoted, names))}) SELECT {', '.join(values)} "
                f"FROM generate_series(1, %s::int) copy, {table.name} WHERE {ids[0]} = ANY(%s)",
                (count, task_ids),
            )
        connection.commit()
        connection.autocommit = True
        connection.execute("VACUUM ANALYZE")  # or autovacuum would do it during the timings


def _quoted(name):
    return f'"{name}"'
