"""Ways to look at a join from a test."""

import pytest

from tests.support import PATIENCE, until, vega
from vega_celery import Failure, JoinFailed

WIDE = 80
"""Enough alike branches to be written as a run, and to travel in parcels."""


def children(handle):
    return [node.snapshot for node in handle.tree().children]


def child(handle, number):
    return vega.handle(children(handle)[number].id)


def states(handle):
    return [str(snapshot.state) for snapshot in children(handle)]


def counts(handle):
    """Succeeded, failed and pending."""
    found = handle.snapshot().counts
    assert found.total == found.succeeded + found.failed + found.pending
    return found.succeeded, found.failed, found.pending


def counted(handle, *expected):
    until(lambda: counts(handle) == expected, lambda: f"counts of {expected}, not {counts(handle)}")


def failure_of(handle, kind=JoinFailed):
    with pytest.raises(kind) as raised:
        handle.get(PATIENCE)
    return raised.value


def stopped(handle):
    """The handle, once its whole tree has ended."""

    def unfinished():
        return [node.snapshot for node in handle.tree().walk() if not node.snapshot.state.is_final]

    until(lambda: not unfinished(), lambda: f"these to end: {unfinished()}")
    return handle


def redundant(handle):
    return [(event.reason, event.cause_id) for event in handle.events() if event.type == "join:redundant"]


def plain(value):
    """The value with each `Failure` as its error's repr, or else its reason."""
    if isinstance(value, Failure):
        return repr(value.error) if value.error is not None else f"<{value.reason}>"
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def written(site):
    return site.sql("SELECT count(*) FROM vega_tasks")[0][0]
