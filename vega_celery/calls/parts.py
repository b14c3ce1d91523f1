"""Drafts a part of a join: a branch, a `then` or a compensation.

The call goes through the task's `apply_async`, so that overrides see it, but starts nothing.
"""

from contextvars import ContextVar
from typing import Any, NoReturn

from celery.result import AsyncResult

from vega_celery.calls import composing
from vega_celery.calls.composing import Recorder, Send
from vega_celery.calls.drafting import Drafter
from vega_celery.lifecycle.drafts import Draft, new_id
from vega_celery.runtime.broker.messages import Message, custom_headers
from vega_celery.runtime.celery_results import inheriting
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import Tracked

_OF_ARGUMENTS = ("argsrepr", "kwargsrepr")

_current: ContextVar["Part | None"] = ContextVar("vega_part", default=None)


class Answered(ValueError):
    """An override returned an existing task instead of sending this one. Only a whole branch can borrow a task."""

    def __init__(self, name: str, task_id: str) -> None:
        super().__init__(
            f"an override of apply_async answered {name} with task {task_id}, which exists. Only a whole branch can "
            "borrow a task: for a step, `then` or a compensation, use a task that starts it, or key= in place of a lock"
        )
        self.task_id = task_id


class Part(Recorder):
    """One call of a part. It travels through the overrides as the call's `producer`, and collects the draft."""

    def __init__(self, drafter: Drafter, task_id: str | None = None, is_template: bool = False) -> None:
        """`is_template`: the message will also serve other calls, which have other arguments."""
        self.is_template = is_template
        super().__init__(drafter.runtime, drafter.task.name, task_id or new_id(), self._refuse_untracked)
        self._drafter = drafter
        self._is_open = True  # until `call` returns
        self._has_new_id = task_id is None
        self.draft: Draft | None = None
        self.headers: dict[str, Any] = {}  # the message's custom headers

    def call(self, args: Any, kwargs: Any) -> Draft:
        """Calls the task's `apply_async`, and returns the draft that `compose` made meanwhile."""
        drafter = self._drafter
        token = _current.set(self)
        given = {**inheriting.marked(drafter.given), "task_id": self._task_id, "add_to_parent": False, "producer": self}
        try:
            result = drafter.task.apply_async(*drafter.with_marker(args, kwargs), **given)
        finally:
            self._is_open = False
            _current.reset(token)
        if self.draft is not None:
            return self.draft
        if isinstance(result, AsyncResult) and result.id != self._task_id:
            raise Answered(self._name, result.id)
        raise ValueError(
            f"{self._name} cannot be part of this join, since an override of apply_async or send_task did not send it. "
            "If that waits for a commit, start the join from transaction.on_commit()"
        )

    def compose(self, task: Tracked, send: Send, args: Any, kwargs: Any, given: dict[str, Any]) -> Any:
        """Drafts the call once it has passed the overrides.

        A call that an override put off until later is dropped, since its join has been refused by then.
        """
        if not self._is_open:
            return task.AsyncResult(self._task_id)
        is_fed = self._drafter.is_fed
        args = self._drafter.without_marker(args or ())
        task_id = given.get("task_id") or self._task_id
        drafter = Drafter(self._runtime, task, {**given, "task_id": None}, is_part=True, is_fed=is_fed)

        def take(message: Message) -> None:
            if composing.is_broadcast(self._runtime, message):
                raise ValueError(f"{task.name} goes to a broadcast queue, so it cannot be part of a join")
            if self.is_template:
                message.headers = {
                    name: value for name, value in message.headers.items() if name in given or name not in _OF_ARGUMENTS
                }
            draft = drafter.draft(message, (args, kwargs or {}))
            self.headers = custom_headers(message.headers)
            self.draft = draft
            draft.has_new_id = self._has_new_id and draft.id == self._task_id

        return composing.compose(drafter, send, str(task_id), args, kwargs, take)

    def _refuse_untracked(self, message: Message) -> NoReturn:
        raise TypeError(f"an override hands {self._name} to {message.headers['task']}, which is not tracked")


def waiting_for(task: Tracked, producer: Any) -> Part | None:
    """The part that this call of `apply_async` is for, if any. An override may have dropped the `producer`."""
    part = producer if isinstance(producer, Part) else _current.get()
    if part is None or part.draft is not None:
        return None
    return part if part is producer or part._name == task.name else None


def headers_of_join(runtime: Runtime, name: str, join_id: str, given: dict[str, Any]) -> dict[str, Any]:
    """The custom headers for the links and chain of a join that has no message of its own.

    To find them, Celery composes a message that is never sent.
    """
    headers = inheriting.marked(given).get("headers") or {}
    if runtime.mode.composes_with_apply:
        headers = dict(headers)
        inheriting.rewrite(headers)
        return custom_headers(headers)
    taken: list[Message] = []
    recorder = Recorder(runtime, name, join_id, taken.append, is_part=True)
    runtime.app.send_task(
        name,
        task_id=join_id,
        headers=dict(headers),
        producer=recorder,  # type: ignore[arg-type]
        ignore_result=True,
        add_to_parent=False,
    )
    return custom_headers(taken[0].headers if taken else headers)
