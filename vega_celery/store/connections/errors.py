"""What an error of the database means. It is decided here, once."""

import re
import sqlite3
from enum import Enum, auto

from sqlalchemy import exc

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.connections.contact import Contact
from vega_celery.store.sql import sqlstate

TIMED_OUT, LOCK_TIMED_OUT, READ_ONLY = "57014", "55P03", "25006"
CONFLICTS = ("40001", "40P01")  # serialisation, deadlock

_PASSING = (*CONFLICTS, LOCK_TIMED_OUT, READ_ONLY, "25P03", "72000")  # a frozen transaction, an old snapshot
_PAST_A_LIMIT = ("54", "53400")  # the server's own, temp_file_limit
_SQLITE_PASSING = ("is locked", "locking protocol", "unable to open", "disk I/O", "disk is full")

# Neither driver gives a failed login its SQLSTATE, so these go by the words of the server, PgBouncer and libpq.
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
    "42501": "grant that to the user",
    "42P01": _MIGRATE,
    "3F000": "create the schema, or name one in vega_schema",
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
    """A statement timeout is passing, unless it was shown to be the work's own."""
    vars(timeout)["is_the_works_own"] = True


def blame_the_login(error: exc.DBAPIError) -> None:
    """For an error that came while connecting, and so says nothing about the work."""
    vars(error)["is_of_the_login"] = True


def refusal(error: exc.DBAPIError, database: str, contact: Contact) -> Exception | None:
    """What to raise in place of an error of the store's own connection, if a person has to act on it."""
    if (cure := _cure(error, contact)) is not None:
        lines = [line.strip() for line in str(error.orig).strip().splitlines()]
        # Of several hosts, the one that refused.
        cause = next((line for line in lines if _cure_of_login(line)), lines[0])
        return SetupError(f"cannot use the database {database}: {cause}{cure and f': {cure}'}")
    return too_long_to_wait(error)


def too_long_to_wait(error: exc.DBAPIError) -> ValueError | None:
    if sqlstate(error) != "54000" or "vega_waits_pkey" not in str(error.orig):
        return None
    return ValueError(
        "the ids of a task and of one that it waits for are too long together: PostgreSQL can index "
        "2,600 bytes of UTF-8 for the two, so give one of them a shorter task_id"
    )


def _cure(error: exc.DBAPIError, contact: Contact) -> str | None:
    said, code = str(error.orig), sqlstate(error)
    if isinstance(error.orig, sqlite3.Error):
        if "unable to open" in said and not contact.has_logged_in:
            return "name a file that this user can read and write"
        return next((cure for words, cure in _SQLITE_UNUSABLE.items() if words in said), None)
    if "is_of_the_login" in vars(error):
        return None if contact.has_logged_in else _cure_of_login(said)
    if code == READ_ONLY:
        return None if contact.could_write else WRITE_TO_THE_PRIMARY
    return _UNUSABLE.get(code or "")


def _cure_of_login(said: str) -> str | None:
    return next((cure for words, cure in _REFUSED_LOGINS.items() if re.search(words, said)), None)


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
