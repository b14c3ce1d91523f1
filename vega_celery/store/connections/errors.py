"""What an error of the database means. It is decided here, once."""

import re
import sqlite3
from enum import Enum, auto

from sqlalchemy import exc

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.connections.contact import Contact
from vega_celery.store.sql import sqlstate

# PostgreSQL's SQLSTATE codes.
TIMED_OUT = "57014"
LOCK_TIMED_OUT = "55P03"
READ_ONLY = "25006"
CONFLICTS = ("40001", "40P01")  # serialisation, deadlock

_IDLE_IN_TRANSACTION = "25P03"
_SNAPSHOT_TOO_OLD = "72000"
_PASSING = (*CONFLICTS, LOCK_TIMED_OUT, READ_ONLY, _IDLE_IN_TRANSACTION, _SNAPSHOT_TOO_OLD)
_PAST_A_LIMIT = ("54", "53400")  # prefixes: the server's built-in limits, and temp_file_limit
_SQLITE_PASSING = ("is locked", "locking protocol", "unable to open", "disk I/O", "disk is full")

# The cure for each refused login. Neither driver gives a failed login its SQLSTATE, so the patterns match the text
# that the server, PgBouncer and libpq send.
_REFUSED_LOGINS = {
    r"authentication failed|no password supplied|role .* does not exist|no such user|not permitted to log in": (
        "check the user and the password"
    ),
    r"database .* does not exist|no such database": "check its name, or create it",
    r"pg_hba\.conf": "let this host and user in, in the server's pg_hba.conf",
    r"permission denied (for|to)|must be member of": "grant that to the user",
    r"invalid (dsn|connection option|integer value|port number|\w+ value|value for parameter)|service .* not found"
    r"|unrecognized configuration parameter|unsupported startup parameter": "correct the connection's options",
    r"does not support SSL|SSL required|certificate": "correct the connection's SSL options",
}
_MIGRATE = "run `vega migrate`"
_UNUSABLE = {
    "42501": "grant that to the user",  # insufficient privilege
    "42P01": _MIGRATE,  # no such table
    "3F000": "create the schema, or name one in vega_schema",  # no such schema
}
_SQLITE_UNUSABLE = {
    "readonly database": "let this user write to the file and its folder",
    "no such table: vega_": _MIGRATE,
    "is not a database": "",
}
WRITE_TO_THE_PRIMARY = "name the primary, not a hot standby, and a user that is not read-only"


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


def blame_the_work(timeout: exc.DBAPIError) -> None:
    """Marks a statement timeout as the work's own fault. Any other timeout counts as passing."""
    vars(timeout)["is_the_works_own"] = True


def blame_the_login(error: exc.DBAPIError) -> None:
    """Marks an error that came while connecting, and so says nothing about the work."""
    vars(error)["is_of_the_login"] = True


def refusal(error: exc.DBAPIError, database: str, contact: Contact) -> Exception | None:
    """What to raise in place of an error of the store's own connection, if a person has to act on it."""
    if (cure := _cure(error, contact)) is not None:
        lines = [line.strip() for line in str(error.orig).strip().splitlines()]
        # With several hosts the error has lines for each. Show the line of the host that refused the login.
        cause = next((line for line in lines if _cure_of_login(line)), lines[0])
        advice = f": {cure}" if cure else ""
        return SetupError(f"cannot use the database {database}: {cause}{advice}")
    return wait_ids_too_long(error)


def wait_ids_too_long(error: exc.DBAPIError) -> ValueError | None:
    """What to raise if the error says that a wait's two ids are too long for the index of `vega_waits`."""
    if sqlstate(error) != "54000" or "vega_waits_pkey" not in str(error.orig):
        return None
    return ValueError(
        "the ids of a task and of one that it waits for are too long together: PostgreSQL can index "
        "2,600 bytes of UTF-8 for the two, so give one of them a shorter task_id"
    )


def _cure(error: exc.DBAPIError, contact: Contact) -> str | None:
    """What a person must do about the error. Empty if there is no advice to give; None if nobody has to act."""
    message = str(error.orig)
    code = sqlstate(error)
    if isinstance(error.orig, sqlite3.Error):
        if "unable to open" in message and not contact.has_logged_in:
            return "name a file that this user can read and write"
        return next((cure for words, cure in _SQLITE_UNUSABLE.items() if words in message), None)
    if "is_of_the_login" in vars(error):
        return None if contact.has_logged_in else _cure_of_login(message)
    if code == READ_ONLY:
        return None if contact.could_write else WRITE_TO_THE_PRIMARY
    return _UNUSABLE.get(code or "")


def _cure_of_login(message: str) -> str | None:
    return next((cure for words, cure in _REFUSED_LOGINS.items() if re.search(words, message)), None)


def _is_passing(error: BaseException) -> bool:
    if not isinstance(error, exc.DBAPIError):
        return isinstance(error, exc.TimeoutError)
    if isinstance(error.orig, sqlite3.Error):
        return any(words in str(error.orig) for words in _SQLITE_PASSING)
    code = sqlstate(error) or ""
    if "is_the_works_own" in vars(error) or code.startswith(_PAST_A_LIMIT):
        return False
    if "is_of_the_login" in vars(error) or error.connection_invalidated or code in _PASSING:
        return True
    return isinstance(error, exc.OperationalError | exc.InterfaceError)
