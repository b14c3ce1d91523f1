"""All that differs between tasks that workers run and tasks that run in the caller's process.

`LiveMode` (`runtime/live_mode.py`) is for production. Eager mode and the mode for users' tests are in
`app/inline/modes.py`. No other code tests which mode is in force: it calls the methods of `runtime.mode`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from celery import Task
from celery.backends.base import Backend
from celery.result import AsyncResult
from kombu import Producer

from vega_celery.lifecycle.waits import Wanted
from vega_celery.runtime.broker.messages import Message
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.runtime.tracked import Tracked
from vega_celery.store.database import Database
from vega_celery.store.unit_of_work import Effects

T = TypeVar("T")


class BackendOwner(Protocol):
    """An app, a task or a result."""

    @property
    def backend(self) -> Backend: ...


class Waiter(ABC):
    """Waits for one task, once or again and again. Close it afterwards."""

    @abstractmethod
    def until(self, look: Callable[[], T | None], timeout: float | None) -> T:
        """Calls `look` until it returns something other than None, and returns that."""

    @abstractmethod
    async def until_async(self, look: Callable[[], T | None], timeout: float | None) -> T: ...

    def close(self) -> None:  # noqa: B027
        pass


class Mode(ABC):
    # The store.

    joins_transactions = True
    """Whether tasks that are started inside `vega.transaction` wait for its commit."""

    @property
    @abstractmethod
    def database(self) -> Database: ...

    @abstractmethod
    def after_commit(self, effects: Effects, producer: Producer | None) -> None:
        """Sends the messages and reports that a commit made necessary. It must not fail the caller."""

    # Calls.

    controls_flow = True
    """Whether a task's throttle and fair key apply."""

    @property
    @abstractmethod
    def composes_with_apply(self) -> bool:
        """Whether a call goes through `Task.apply`, as under Celery's `task_always_eager`, and not `send_task`."""

    @abstractmethod
    def leaves_to_celery(self, task: Tracked, needs_a_row: bool) -> bool:
        """Whether `apply_async` is left to Celery, and writes no row.

        `needs_a_row` says that the call has one of vega-celery's own options.
        """

    def tracks_apply(self, task: Tracked) -> bool:
        """Whether `Task.apply`, called directly, writes a row."""
        return False

    def after_call(self, task_id: str | None = None) -> None:  # noqa: B027
        """Called after the caller has started, cancelled or otherwise changed tasks."""

    def raise_if_failed(self, result: "AsyncResult[Any]", options: Mapping[str, Any]) -> None:  # noqa: B027
        """Called before a call returns its result. A mode that has run the task may raise the task's error here."""

    # The broker.

    has_parcels: bool
    """Whether many branches may travel in one message."""

    @property
    @abstractmethod
    def publishes(self) -> bool:
        """Whether `after_commit` sends messages. If not, the messages stay in the outbox."""

    @abstractmethod
    def broadcast(self, message: Message, producer: Producer | None) -> bool:
        """Sends a message to every worker. Returns False if the call must start an ordinary task instead."""

    @abstractmethod
    def revoke(self, celery_revoke: Callable[[], object]) -> None:
        """Calls `celery_revoke`, which broadcasts a revoke, if this mode has workers."""

    @abstractmethod
    def expect_reply(self) -> None:
        """Called before the start of a task whose result may come back as a message."""

    @abstractmethod
    def pass_on_event(self, event: Any, **options: Any) -> None:
        """Publishes an event that Celery made. The arguments are those of `Producer.publish`."""

    @abstractmethod
    def send_event(self, kind: str, hostname: str | None, /, **fields: Any) -> None: ...

    # The result backend, and reports.

    is_eager_request: bool
    """The value of `delivery_info["is_eager"]` in a report's request."""

    runs_steps_in_place = False
    """Whether starting a link or a step of a chain also runs it, so that an error from the start is the step's own."""

    @abstractmethod
    def uses_backend(self, owner: BackendOwner) -> bool:
        """Whether handles and bodies use the result backend of this app, task or result."""

    @abstractmethod
    def backend_to_report_to(self, task: "Task[Any, Any] | None") -> Backend: ...

    @abstractmethod
    def gives_up_report(self, task_id: str, error: Exception, is_hopeless: bool) -> bool:
        """Whether a report that has failed is given up. If not, it is tried again. This may raise the error."""

    # Bodies, and waits for tasks.

    @abstractmethod
    def watch(self, token: str) -> CancelWatch:
        """The watch through which the bodies of the delivery with this token learn of a cancel."""

    @abstractmethod
    def refuse_to_wait_in_a_task(self) -> None: ...

    @abstractmethod
    def waiter(self, task_id: str, wanted: Wanted) -> Waiter: ...
