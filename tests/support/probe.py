"""Files through which bodies and tests talk, outside the store. They are emptied after each test."""

import json
import os
import time

from tests.support import current
from tests.support.waits import until
from vega_celery import current_context

EVERY_GATE = "*"


def _file(kind, name):
    return current.site.folder / "probe" / f"{kind}-{name}"


def note(name, value=None):
    """Appends a JSON value to the named record."""
    file = os.open(_file("note", name), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(file, json.dumps(value, default=repr).encode() + b"\n")
    finally:
        os.close(file)


def notes(name):
    file = _file("note", name)
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def noted(name, times=1):
    """The record, once it has that many values."""
    return until(lambda: len(found := notes(name)) >= times and found, lambda: f"{times} of {name!r}: {notes(name)}")


def release(*gates):
    for gate in gates:
        _file("gate", gate).touch()


def hold(gate, heed=True):
    """In a body: blocks until the gate is released. With `heed`, a cancel raises `Aborted`."""
    nap = current_context().signal.sleep if heed else time.sleep
    while not (_file("gate", gate).exists() or _file("gate", EVERY_GATE).exists()):
        nap(0.01)


def empty():
    for file in (current.site.folder / "probe").iterdir():
        file.unlink()
