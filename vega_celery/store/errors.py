"""What an error of the database means. It is decided here, once."""

import sqlite3
from enum import Enum, auto

from sqlalchemy import exc

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.sql import sqlstate


class Meaning(Enum):
    PASSING = auto()  # the same call may work once the database is back
    OF_THE_ROW = auto()  # this piece of work failed, and others can go on
    OF_THE_PROCESS = auto()  # nothing will work until the settings change


def meaning(error: BaseException) -> Meaning:
    if isinstance(error, SetupError):
        return Meaning.OF_THE_PROCESS
    return Meaning.PASSING if _is_passing(error) else Meaning.OF_THE_ROW


def is_outage(error: BaseException) -> bool:
    return meaning(error) is Meaning.PASSING


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, exc.DBAPIError) and isinstance(error.orig, sqlite3.Error):
        return any(words in str(error.orig) for words in ("is locked", "unable to open", "disk I/O", "disk is full"))
    if isinstance(error, exc.DBAPIError):
        code = sqlstate(error) or ""
        # Class 54 is a value past one of the server's limits. 25006 is a primary that became a standby.
        passing = isinstance(error, exc.OperationalError | exc.InterfaceError) and not code.startswith("54")
        return passing or error.connection_invalidated or code == "25006"
    return isinstance(error, exc.TimeoutError)
