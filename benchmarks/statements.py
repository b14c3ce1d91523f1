"""Counts the statements that PostgreSQL runs, in its own log. Nothing is logged at other times."""

import re
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

_SETTING = "log_min_duration_statement"
_ENTRY = re.compile(rb"duration: ([\d.]+) ms  (statement|execute|parse|bind)")


class Log:
    def __init__(self, path):
        self._path = Path(path)
        self._offset = self._path.stat().st_size

    def take(self):
        """The number of statements since the last call, and the milliseconds that the server spent on them."""
        with self._path.open("rb") as log:
            log.seek(self._offset)
            entries = _ENTRY.findall(log.read())
            self._offset = log.tell()
        return sum(kind in (b"statement", b"execute") for _, kind in entries), sum(float(ms) for ms, _ in entries)


@contextmanager
def logged(url, path):
    _set(url, "0")
    try:
        yield Log(path)
    finally:
        _set(url, "-1")


def _set(url, value):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"ALTER SYSTEM SET {_SETTING} = {value}")
        connection.execute("SELECT pg_reload_conf()")
    # The server tells its sessions before it takes a new one.
    while _shown_to_a_new_session(url) != value:
        time.sleep(0.01)


def _shown_to_a_new_session(url):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(f"SHOW {_SETTING}").fetchone()[0]
