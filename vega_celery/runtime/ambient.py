"""What surrounds a call: the running attempt, the innermost scope, and the caller's transaction."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from vega_celery.lifecycle.drafts import Draft, call_id
from vega_celery.runtime.attempt import Attempt, Unwinding
from vega_celery.runtime.context import Context
from vega_celery.settle.starting import Origin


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


class OpenTransaction(Protocol):
    """The caller's, inside `vega.transaction`."""

    def stage(self, draft: Draft, origin: Origin) -> str: ...


class Ambient(NamedTuple):
    attempt: Attempt | None = None
    parent_id: str | None = None
    scope_unwinding: Unwinding | None = None  # that of the innermost scope
    transaction: OpenTransaction | None = None
    predecessor: Predecessor | None = None
    replacing: Replacing | None = None
    starts_chord: bool = False  # Celery tries once to start a chord's body, so that start waits out an outage


_NOTHING = Ambient()
_current: ContextVar[Ambient] = ContextVar("vega_ambient", default=_NOTHING)

current = _current.get


def current_context() -> Context:
    return current().attempt or Context()


@contextmanager
def within(ambient: Ambient) -> Iterator[None]:
    token = _current.set(ambient)
    try:
        yield
    finally:
        _current.reset(token)


def outside_any_task(parent_id: str | None, predecessor: Predecessor | None = None) -> AbstractContextManager[None]:
    return within(Ambient(parent_id=parent_id, predecessor=predecessor))
