"""Keeps an `async def` workflow to one call at a time, since a replay matches calls by their order."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_USE_A_JOIN = "To run tasks at once, start a join such as vega.wait_all(...), and await that"


class Awaiting:
    def __init__(self) -> None:
        self.body: asyncio.Task[Any] | None = None  # set if the body is `async def`
        self._unawaited: tuple[str, Coroutine[Any, Any, Any]] | None = None

    @property
    def is_async(self) -> bool:
        return self.body is not None and asyncio._get_running_loop() is not None

    def later(self, what: str, make: Callable[[], Awaitable[T]]) -> Coroutine[Any, Any, T]:
        """The coroutine that makes the call. It must be awaited before any other call."""
        self.require_none()

        async def run() -> T:
            self._unawaited = None
            self._require_body(what)
            return await make()

        coroutine = run()
        self._unawaited = (what, coroutine)
        return coroutine

    def require_none(self) -> None:
        """Raises if a call was not awaited, which would otherwise be skipped without a word."""
        if self._unawaited is not None:
            what, coroutine = self._unawaited
            self._unawaited = None
            coroutine.close()
            raise RuntimeError(f"{what} has not been awaited, and a workflow awaits one call at a time. {_USE_A_JOIN}")

    def require_no_timeout(self, what: str) -> None:
        """Raises inside `asyncio.timeout()`, whose timer would not outlive a park. Only the loop knows of one."""
        timers = getattr(asyncio._get_running_loop(), "_scheduled", ()) if self.is_async else ()
        owners = (getattr(timer._callback, "__self__", None) for timer in timers if not timer.cancelled())
        if any(type(owner).__name__ == "Timeout" and getattr(owner, "_task", None) is self.body for owner in owners):
            raise RuntimeError(f"asyncio.timeout() would never fire on {what}: call handle.get(timeout=...)")

    def refuse_second(self) -> NoReturn:
        raise RuntimeError(f"a workflow makes one call at a time. {_USE_A_JOIN}")

    def _require_body(self, what: str) -> None:
        """asyncio's own timers and tasks do not outlive a park. From Python 3.12, `wait_for` makes no task."""
        has_timeout = any(frame.f_code is asyncio.wait_for.__code__ for frame, _ in traceback.walk_stack(None))
        if has_timeout or asyncio.current_task() is not self.body:
            raise RuntimeError(
                f"{what} must be awaited by the workflow's body itself, one call at a time, and not through gather, "
                f"create_task or wait_for. {_USE_A_JOIN}. For a timeout, call handle.get(timeout=...)"
            )
