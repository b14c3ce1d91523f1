"""The one seam between tasks that workers run and tasks that run in the caller's process.

`LiveMode` (`runtime/live_mode.py`) is the product at work. Eager mode and users' tests are in `app/inline/modes.py`.
No other code asks which it is in: it calls `runtime.mode`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from celery import Task
from celery.backends.base import Backend
from celery.result import AsyncResult
from kombu import Producer

from vega_celery.runtime.broker.messages import Message
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.runtime.tracked import Tracked
from vega_celery.store.database import Database
from vega_celery.store.unit_of_work import Effects

T = TypeVar("T")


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

    @property
    @abstractmethod
    def composes_with_apply(self) -> bool:
        """Whether a call goes through `Task.apply`, as under Celery's `task_always_eager`, and not `send_task`."""

    @abstractmethod
    def leaves_to_celery(self, task: Tracked, needs_a_row: bool) -> bool:
        """Whether `apply_async` is Celery's own, and writes no row. `needs_a_row`: the call has an option of ours."""

    def tracks_apply(self, task: Tracked) -> bool:
        """Whether `Task.apply`, called directly, writes a row."""
        return False

    def after_call(self, task_id: str | None = None) -> None:  # noqa: B027
        """The caller has started, cancelled or otherwise changed tasks."""

    def raise_if_failed(self, result: "AsyncResult[Any]", options: Mapping[str, Any]) -> None:  # noqa: B027
        """Before a call returns its result."""

    # The broker.

    has_parcels: bool
    """Whether many branches may travel in one message."""

    @property
    @abstractmethod
    def publishes(self) -> bool:
        """Whether `after_commit` sends messages. If not, they stay in the outbox."""

    @abstractmethod
    def broadcast(self, message: Message, producer: Producer | None) -> bool:
        """Sends a message to every worker. False if it is to be an ordinary task instead."""

    @abstractmethod
    def revoke(self, celerys_revoke: Callable[[], object]) -> None: ...

    @abstractmethod
    def expect_reply(self) -> None:
        """Before a task starts whose result may come back as a message."""

    @abstractmethod
    def pass_on_event(self, event: Any, **options: Any) -> None:
        """Takes the arguments of `Producer.publish`, for an event that Celery made."""

    @abstractmethod
    def send_event(self, kind: str, hostname: str | None, /, **fields: Any) -> None: ...

    # The result backend, and reports.

    is_eager_request: bool
    """What a report's request says in `delivery_info`."""

    runs_steps_in_place = False
    """Whether to start a link or a step of a chain is to run it, so that an error from the start is its own."""

    @abstractmethod
    def uses_backend(self, owner: Any) -> bool:
        """Whether handles and bodies use the result backend of this app, task or result."""

    @abstractmethod
    def backend_to_report_to(self, task: "Task[Any, Any] | None") -> Backend: ...

    @abstractmethod
    def gives_up_report(self, task_id: str, error: Exception, is_hopeless: bool) -> bool:
        """For a report that has failed. False leaves it to be tried again. It may raise the error."""

    # Bodies, and waiting for them.

    @abstractmethod
    def watch(self, token: str) -> CancelWatch:
        """How the body of the delivery with this token hears of a cancel."""

    @abstractmethod
    def refuse_to_wait_in_a_task(self) -> None: ...

    @abstractmethod
    def wait(self, task_id: str, look: Callable[[], T | None], timeout: float | None) -> T:
        """The first answer of `look` that is not None."""

    @abstractmethod
    async def wait_async(self, task_id: str, look: Callable[[], T | None]) -> T: ...
