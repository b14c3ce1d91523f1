"""PostgreSQL statements sent straight to the driver."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, exc


def last_result(cursor: Any, script: str, parameters: Any = None) -> list[Any]:
    """Runs a script of one or more statements, and returns the rows of the last."""
    cursor.execute(script, parameters)
    if not hasattr(cursor, "pgresult"):  # psycopg2, which keeps only the last result
        return list(cursor.fetchall()) if cursor.description else []
    while cursor.nextset():
        pass
    return list(cursor.fetchall()) if cursor.pgresult.nfields else []


def script_result(connection: Connection, script: str, parameters: Any = None) -> list[Any]:
    """The last result of PostgreSQL statements sent in one round trip, without SQLAlchemy's cost per call."""

    def run(raw: Any) -> list[Any]:
        if parameters is None:
            cursor = raw.cursor()
        else:
            # A cursor that runs the same statement again keeps its adapters.
            cursors = connection.connection.info
            cursor = cursors.get(script) or cursors.setdefault(script, raw.cursor())
        return last_result(cursor, script, parameters)

    return _on_driver(connection, script, run)


def notifications(connection: Connection) -> list[str]:
    """Reads what has arrived, without waiting, and gives the payloads. psycopg2 adds them to its `notifies` instead."""

    def receive(raw: Any) -> list[str]:
        if not hasattr(raw, "pgconn"):
            raw.poll()
            return []
        raw.pgconn.consume_input()
        return [notice.extra.decode(errors="replace") for notice in iter(raw.pgconn.notifies, None)]

    return _on_driver(connection, "LISTEN", receive)


def _on_driver(connection: Connection, script: str, action: Callable[[Any], list[Any]]) -> list[Any]:
    """Calls `action` with the driver's connection, and raises its errors as SQLAlchemy would."""
    raw: Any = connection.connection.dbapi_connection
    driver = connection.dialect.loaded_dbapi
    try:
        return action(raw)
    except driver.Error as error:
        is_lost = bool(raw.closed)
        if is_lost:
            connection.invalidate()
            connection.engine.dispose()
        raise exc.DBAPIError.instance(
            script, None, error, driver.Error, hide_parameters=True, connection_invalidated=is_lost
        ) from error
    except BaseException:
        # The call was interrupted, for example by a time limit, and a reply may still be on its way.
        connection.invalidate()
        raise
