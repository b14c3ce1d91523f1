"""What surrounds a call: the running attempt, the innermost scope, and the caller's transaction."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from vega_celery.lifecycle.drafts import call_id

if TYPE_CHECKING:
    from vega_celery.runtime.context import Attempt
    from vega_celery.runtime.transaction import CallersWrites


class Predecessor(NamedTuple):
    """The task whose links, next step or chord are being started."""

    run: str
    headers: dict[str, Any] | None = None  # its custom headers, if they start late and so outside its context
    task_id: str | None = None
    root_id: str | None = None

    @property
    def call(self) -> str:
        """Names the calls that start them, however often those are made."""
        return call_id(self.run, 0, "next")


class Replacing(NamedTuple):
    """The running code ends this row, which stands in for that many tasks above it."""

    task_id: str
    nesting: int


class Ambient(NamedTuple):
    attempt: "Attempt | None" = None
    parent_id: str | None = None
    scope: Any = None
    transaction: "CallersWrites | None" = None
    predecessor: Predecessor | None = None
    replacing: Replacing | None = None
    starts_chord: bool = False  # Celery tries once to start a chord's body, so that start waits out an outage


_NOTHING = Ambient()
_current: ContextVar[Ambient] = ContextVar("vega_ambient", default=_NOTHING)

current = _current.get


@contextmanager
def within(ambient: Ambient) -> Iterator[None]:
    token = _current.set(ambient)
    try:
        yield
    finally:
        _current.reset(token)


def outside_any_task(parent_id: str | None, predecessor: Predecessor | None = None) -> Any:
    return within(Ambient(parent_id=parent_id, predecessor=predecessor))
