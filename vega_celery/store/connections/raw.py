"""PostgreSQL statements sent straight to the driver."""

from typing import Any

from sqlalchemy import Connection, exc


def last_result(cursor: Any, script: str, parameters: Any = None) -> list[Any]:
    cursor.execute(script, parameters)
    if not hasattr(cursor, "pgresult"):  # psycopg2 keeps only the last
        return list(cursor.fetchall()) if cursor.description else []
    while cursor.nextset():
        pass
    return list(cursor.fetchall()) if cursor.pgresult.nfields else []


def script_result(connection: Connection, script: str, parameters: Any = None) -> list[Any]:
    """The last result of PostgreSQL statements sent in one round trip, without SQLAlchemy's cost per call."""
    raw: Any = connection.connection.dbapi_connection
    driver = connection.dialect.loaded_dbapi
    try:
        if parameters is None:
            cursor = raw.cursor()
        else:
            # A cursor that runs the same statement again keeps its adapters.
            kept = connection.connection.info
            cursor = kept.get(script) or kept.setdefault(script, raw.cursor())
        return last_result(cursor, script, parameters)
    except driver.Error as error:
        lost = bool(raw.closed)
        if lost:
            connection.invalidate()
            connection.engine.dispose()
        raise exc.DBAPIError.instance(
            script, None, error, driver.Error, hide_parameters=True, connection_invalidated=lost
        ) from error
    except BaseException:
        # Interrupted, by a time limit for one, with a reply still on its way.
        connection.invalidate()
        raise
