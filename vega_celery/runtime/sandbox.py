"""A throw-away store whose tasks run in this process: for `task_always_eager`, and for users' tests."""

import os
import shutil
import tempfile
import weakref

from vega_celery.store.database import Database
from vega_celery.store.rehearsal import ThrowAwayDatabase


def temporary_database(owner: object) -> Database:
    """An empty store that is removed along with `owner`."""
    folder = tempfile.mkdtemp(prefix="vega-")
    database = ThrowAwayDatabase(folder)
    weakref.finalize(owner, _remove, database, folder, os.getpid())
    return database


def _remove(database: Database, folder: str, pid: int) -> None:
    if os.getpid() == pid:
        database.close()
        shutil.rmtree(folder, ignore_errors=True)


class Sandbox:
    """While one is `active`, it is the store of every Vega in the process."""

    active: "Sandbox | None" = None

    def __init__(self) -> None:
        self.database = temporary_database(self)
