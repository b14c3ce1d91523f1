"""Writes and runs PostgreSQL statements that go straight to the driver, such as those of `store/shortcuts.py`.

They are templates: `run` fills in `{tasks}` and the like, and the driver fills in `%(name)s`.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, literal
from sqlalchemy.dialects.postgresql.base import PGDialect

from vega_celery.store.connections.raw import script_result
from vega_celery.store.database import Database
from vega_celery.store.schema import metadata


def sql(expression: Any) -> str:
    """A rule of `store/rules.py`, as text."""
    element = expression if isinstance(expression, ColumnElement) else literal(expression)
    return str(element.compile(dialect=PGDialect(paramstyle="named"), compile_kwargs={"literal_binds": True}))  # type: ignore[no-untyped-call]


def assignments(columns: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {sql(value)}" for name, value in columns.items())


def run(database: Database, template: str, parameters: dict[str, Any], names: tuple[str, ...] = ()) -> list[Any]:
    """`names` are the columns for `{names}` and `{values}`."""
    statement = _statement(template, database.prefix, database.driver, names)
    parameters["space"] = database.lock_space
    rows = database.run(lambda connection: script_result(connection, statement, parameters))
    return rows if database.driver == "psycopg" else list(map(_with_bytes, rows))


def _with_bytes(row: Sequence[Any]) -> list[Any]:
    """psycopg2 returns `bytea` as a memoryview."""
    return [bytes(value) if isinstance(value, memoryview) else value for value in row]


@lru_cache(maxsize=256)
def _statement(template: str, prefix: str, driver: str, names: tuple[str, ...]) -> str:
    prefix = prefix.replace("%", "%%")
    if driver != "psycopg":
        template = template.replace(")b", ")s")  # `%(name)b` has psycopg send an array in binary
    return template.format(
        **{table.removeprefix("vega_"): prefix + table for table in metadata.tables},
        names=", ".join(f'"{name}"' for name in names),
        values=", ".join(f"%({name})s" for name in names),
    )
