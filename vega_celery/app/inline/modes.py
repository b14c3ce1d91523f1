"""The modes in which tasks run in the caller's process, and the choice among all modes."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from celery import Task
from celery.backends.base import Backend, DisabledBackend
from celery.exceptions import TimeoutError
from celery.result import AsyncResult
from kombu import Producer

from vega_celery.app.inline import runner
from vega_celery.app.inline.isolation import IsolatedStore
from vega_celery.lifecycle.waits import Wanted
from vega_celery.runtime import ambient, waiting
from vega_celery.runtime.broker.messages import Message
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.live_mode import LiveMode
from vega_celery.runtime.mode import BackendOwner, Mode, Waiter
from vega_celery.runtime.tracked import Tracked
from vega_celery.store.database import Database
from vega_celery.store.unit_of_work import Effects

T = TypeVar("T")

logger = logging.getLogger("vega_celery")


def chooser(runtime: Runtime) -> Callable[[], Mode]:
    """A function that gives the current mode. A test may turn eager mode or an isolated store on at any time."""
    live = LiveMode(runtime)
    eager = EagerMode(runtime)
    isolated = IsolatedMode(runtime)

    def choose() -> Mode:
        if IsolatedStore.active is not None:
            return isolated
        return eager if _is_always_eager(runtime) else live

    return choose


def _is_always_eager(runtime: Runtime) -> bool:
    """A live worker skips the setting: Celery's settings are slow to read, and this is asked for every statement."""
    return not runtime.is_live_worker and bool(runtime.app.conf.task_always_eager)


class _OneLook(Waiter):
    def __init__(self, why_not: str) -> None:
        self._why_not = why_not

    def until(self, look: Callable[[], T | None], timeout: float | None) -> T:
        if (found := look()) is None:
            raise TimeoutError(self._why_not)
        return found

    async def until_async(self, look: Callable[[], T | None], timeout: float | None) -> T:
        return self.until(look, timeout)


class _InlineMode(Mode):
    """No broker and no worker: messages and reports stay in a temporary store, where `runner.drain` finds them."""

    has_parcels = False
    publishes = False
    is_eager_request = True
    advice: str  # ends the error for a caller who waits for a state that the task has not reached

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def after_commit(self, effects: Effects, producer: Producer | None) -> None:
        pass

    def broadcast(self, message: Message, producer: Producer | None) -> bool:
        return False

    def revoke(self, celery_revoke: Callable[[], object]) -> None:
        pass

    def expect_reply(self) -> None:
        pass

    def pass_on_event(self, event: Any, **options: Any) -> None:
        pass

    def send_event(self, kind: str, hostname: str | None, /, **fields: Any) -> None:
        pass

    def uses_backend(self, owner: BackendOwner) -> bool:
        return False

    def backend_to_report_to(self, task: "Task[Any, Any] | None") -> Backend:
        """As for Celery's eager tasks, a disabled backend unless the task has `store_eager_result`."""
        return task.backend if task and task.store_eager_result else DisabledBackend(self._runtime.app)

    def gives_up_report(self, task_id: str, error: Exception, is_hopeless: bool) -> bool:
        if not is_hopeless:
            raise error  # no upkeep will try again, so the caller must see the error
        return False

    def watch(self, token: str) -> CancelWatch:
        return CancelWatch(self.database, None)

    def refuse_to_wait_in_a_task(self) -> None:
        # Celery's flag is shared by all threads, and another thread may be running an eager task.
        if ambient.current().attempt is not None:
            waiting.refuse_in_a_task()

    def waiter(self, task_id: str, wanted: Wanted) -> Waiter:
        return _OneLook(f"task {task_id} has not got there, and no worker will take it further: {self.advice}")


class EagerMode(_InlineMode):
    """`task_always_eager`: each call runs all that it makes due, before it returns."""

    composes_with_apply = True
    runs_steps_in_place = True
    controls_flow = False  # the call would return with its task still waiting
    joins_transactions = False  # a test's transaction never commits
    advice = "it waits for something"

    @property
    def database(self) -> Database:
        return self._runtime.temporary_database

    def leaves_to_celery(self, task: Tracked, needs_a_row: bool) -> bool:
        return task.vega_options.by_name and not needs_a_row

    def tracks_apply(self, task: Tracked) -> bool:
        return not task.vega_options.by_name

    def after_call(self, task_id: str | None = None) -> None:
        runner.run_eagerly(self._runtime, task_id)

    def raise_if_failed(self, result: "AsyncResult[Any]", options: Mapping[str, Any]) -> None:
        if options.get("throw", self._runtime.app.conf.task_eager_propagates) and result.failed():
            raise result.result

    def gives_up_report(self, task_id: str, error: Exception, is_hopeless: bool) -> bool:
        super().gives_up_report(task_id, error, is_hopeless)
        # The task's link or next step has run in place, and the error came from that run.
        logger.error("The end of task %s cannot be passed on to Celery", task_id, exc_info=error)
        return True


class IsolatedMode(_InlineMode):
    """Inside `vega_celery.testing.isolated`: nothing runs until the test drains the store."""

    advice = "call drain() or advance() first"

    @property
    def database(self) -> Database:
        assert IsolatedStore.active is not None
        return IsolatedStore.active.database

    @property
    def composes_with_apply(self) -> bool:
        return _is_always_eager(self._runtime)

    def leaves_to_celery(self, task: Tracked, needs_a_row: bool) -> bool:
        return False
