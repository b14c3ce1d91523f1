"""What a running body sees of itself."""

from collections.abc import Awaitable, Callable, Coroutine
from datetime import datetime, timedelta
from typing import Any, TypeVar, overload

from vega_celery.runtime.cancel_signal import Signal
from vega_celery.runtime.workflows import steps, waiting
from vega_celery.runtime.workflows.workflow import Workflow

T = TypeVar("T")


class Context:
    """Outside a tracked task, a context is inert: it has no id, its signal never aborts, and progress is dropped."""

    id: str | None = None
    attempt: int = 1
    workflow: Workflow | None = None  # set while a workflow's body runs

    def __init__(self) -> None:
        self.signal = Signal()

    @property
    def meta(self) -> Any:
        return None

    @property
    def idempotency_key(self) -> str | None:
        """A key for the other system. Unlike `id` it is the same in a resumed run, unless the work has been undone."""
        return None

    def progress(
        self, done: float | None, total: float | None = None, message: str | None = None, **extra: Any
    ) -> None:
        """Shows on the snapshot within a moment. Call it as often as you like."""

    def step(
        self, function: Callable[..., T], /, *args: Any, name: str | None = None, undo: Any = None, **kwargs: Any
    ) -> T:
        """Calls the function, once for the whole run, and gives the stored copy of its value or its exception.

        `undo` is the signature of a tracked task. It gets the value if the workflow ends without success.
        """
        return steps.step(self._own_workflow("ctx.step"), function, args, kwargs, name, undo)  # type: ignore[no-any-return]

    @overload
    def astep(
        self, function: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **options: Any
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def astep(self, function: Callable[..., T], /, *args: Any, **options: Any) -> Coroutine[Any, Any, T]: ...
    def astep(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """`step`, typed for an `async def` workflow, in which the step of a plain function is awaited too."""
        return self.step(function, *args, **options)

    @property
    def step_id(self) -> str:
        """An idempotency key for the running step. It changes only once the step has been undone."""
        workflow = self._own_workflow("ctx.step_id")
        if workflow.inside is None or not workflow.is_in_step:
            raise RuntimeError("ctx.step_id names the running step, so read it inside the function given to ctx.step")
        return workflow.claim.key_for(workflow.inside.call.identity)

    def sleep(self, time: float | timedelta | datetime) -> Awaitable[None]:
        """Parks the workflow for that long, or until that aware datetime. Only an `async def` workflow awaits it."""
        return waiting.sleep(self._own_workflow("ctx.sleep"), time)  # type: ignore[no-any-return]

    def now(self) -> datetime:
        """The database's time in UTC, and the same in every replay."""
        return waiting.now(self._own_workflow("ctx.now"))

    def patched(self, name: str) -> bool:
        """True, unless this run passed the line before the line existed."""
        return waiting.patched(self._own_workflow("ctx.patched"), name)

    def _own_workflow(self, what: str) -> Workflow:
        if self.workflow is None:
            raise RuntimeError(f"{what} works only in the body of a running @vega.workflow, started with delay()")
        return self.workflow
