"""What surrounds a call: the running attempt, the innermost scope, and the caller's transaction."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from vega_celery.lifecycle.drafts import Draft, call_id
from vega_celery.runtime.attempt import Attempt, Unwinding
from vega_celery.runtime.context import Context
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.workflows.workflow import Workflow
from vega_celery.settle.starting import Origin


class Predecessor(NamedTuple):
    """The task whose links, next step or chord are being started."""

    run: str
    # The task's custom headers. Set only if what follows the task is started late, outside the task's context.
    headers: dict[str, Any] | None = None
    task_id: str | None = None
    root_id: str | None = None

    @property
    def call(self) -> str:
        """The id of the call that starts what follows the task. It is the same each time that call is repeated."""
        return call_id(self.run, 0, "next")


class Replacing(NamedTuple):
    """The running code is a replacement, or is ending the placeholder of a replacement."""

    task_id: str  # of the row that is being ended
    nesting: int  # how many tasks above that row it replaces


class OpenTransaction(Protocol):
    """The caller's transaction, inside `vega.transaction`."""

    is_over: bool

    def stage(self, draft: Draft, origin: Origin) -> str: ...


class Ambient(NamedTuple):
    """What a call needs to know about the code that makes it. It is kept in a context variable."""

    attempt: Attempt | None = None
    parent_id: str | None = None
    scope_unwinding: Unwinding | None = None  # the innermost scope's `Unwinding`
    transaction: OpenTransaction | None = None
    predecessor: Predecessor | None = None
    replacing: Replacing | None = None
    starts_chord: bool = False  # Celery tries once to start a chord's body, so that start waits out an outage


_NOTHING = Ambient()
_current: ContextVar[Ambient] = ContextVar("vega_ambient", default=_NOTHING)

current = _current.get


def current_context() -> Context:
    """The running attempt, or an inert `Context` outside a tracked task."""
    return current().attempt or Context()


def transaction() -> OpenTransaction | None:
    """The caller's transaction. An asyncio task has a copy of the block's context, and may outlive the block."""
    writes = current().transaction
    return None if writes is None or writes.is_over else writes


@contextmanager
def in_transaction(writes: OpenTransaction) -> Iterator[None]:
    try:
        with within(current()._replace(transaction=writes)):
            yield
    finally:
        writes.is_over = True


def workflow() -> Workflow | None:
    """The workflow whose body is running here, if any."""
    return getattr(current().attempt, "workflow", None)


def recorder(runtime: Runtime | None = None) -> Workflow | None:
    """The workflow that must record a call on this runtime's store. None inside a step, and outside any workflow."""
    running = workflow()
    if running is None or running.inside is not None:
        return None
    running.require_going()
    if runtime is not None and runtime is not running.runtime and runtime.database.id != running.runtime.database.id:
        refuse_in_workflow("a call on another store's task", "make it inside ctx.step")
    return running


def refuse_in_workflow(what: str, advice: str) -> None:
    """Raises in a workflow's body, outside a step."""
    if recorder() is not None:
        raise RuntimeError(f"{what} cannot be recorded, so each replay of the workflow would repeat it: {advice}")


@contextmanager
def within(ambient: Ambient) -> Iterator[None]:
    token = _current.set(ambient)
    try:
        yield
    finally:
        _current.reset(token)


def outside_any_task(parent_id: str | None, predecessor: Predecessor | None = None) -> AbstractContextManager[None]:
    """Calls in the block belong to no attempt, scope or transaction. They start children of `parent_id`."""
    return within(Ambient(parent_id=parent_id, predecessor=predecessor))
