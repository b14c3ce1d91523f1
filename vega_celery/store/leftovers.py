"""Deletes the rows that are no longer needed, a few at a time, and waits for no lock."""

from typing import Any

from sqlalchemy import ColumnElement, Executable, Table, delete, select, tuple_

from vega_celery.store.database import Database

_AT_ONCE = 2000


def deletion(table: Table, *conditions: ColumnElement[bool]) -> Executable:
    chosen = select(*table.primary_key).where(*conditions).limit(_AT_ONCE).with_for_update(skip_locked=True)
    return delete(table).where(tuple_(*table.primary_key).in_(chosen))


def delete_all(database: Database, statement: Executable, **parameters: Any) -> None:
    while database.write(statement, **parameters) == _AT_ONCE:
        pass
