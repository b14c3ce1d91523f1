"""Has Celery compose a call's message, with every override and publish signal, and intercepts the publish."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from celery import Celery, Task, signals
from celery.app.amqp import AMQP
from celery.backends.asynchronous import AsyncBackendMixin
from celery.backends.base import Backend

from vega_celery.calls import options
from vega_celery.calls.drafting import Drafter
from vega_celery.runtime import celery_private
from vega_celery.runtime.broker import routing
from vega_celery.runtime.broker.messages import Message
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import Tracked

Send = Callable[..., Any]
"""`Task.apply_async` of one task, or its substitute in eager mode."""

_PUBLISH_SIGNALS: Any = (signals.before_task_publish, signals.after_task_publish, signals.task_sent)


class _Unconnected(celery_private.Connection):
    """The connection of a `Recorder`. A real one is made only if an attribute of it is asked for."""

    def __init__(self, app: Celery[Any]) -> None:
        self._app = app

    def __getattr__(self, name: str) -> Any:
        return getattr(self._app.connection_for_write(), name)


class Recorder:
    """Takes the place of a producer. Gives the task's message to `take`, and passes on others, such as events."""

    serializer = None
    routed_to: Any = None  # the queue, which Celery does not tell a producer if it is a `Broadcast`

    def __init__(
        self, runtime: Runtime, name: str, task_id: str, take: Callable[[Message], object], is_part: bool = False
    ) -> None:
        """`is_part`: the task is part of a join and may never be sent, so its `task-sent` event waits for the send."""
        self._is_part = is_part
        self._runtime = runtime
        self._name = name
        self._task_id = task_id
        self._take: Callable[[Message], object] | None = take
        self.connection = _Unconnected(runtime.app)

    def __deepcopy__(self, memo: Any) -> Recorder:
        return self

    def publish(self, body: Any, headers: Any = None, **rest: Any) -> None:
        headers = headers or {}
        if "task" not in headers:  # an event
            if not self._is_part:
                self._runtime.mode.pass_on_event(body, headers=headers, **rest)
        elif self._take is not None and (headers["id"] == self._task_id or headers["task"] == self._name):
            take = self._take
            self._take = None  # only the first such message is the call's
            owes_event = self._is_part and self._runtime.app.conf.task_send_sent_event
            take(Message(body, headers, rest, owes_event=owes_event, routed_to=self.routed_to))
        else:
            with self._runtime.app.producer_or_acquire() as producer:
                producer.publish(body, headers=headers, **rest)


def compose(
    drafter: Drafter, send: Send, task_id: str, args: Any, kwargs: Any, take: Callable[[Message], object]
) -> Any:
    """Calls `send` with a `Recorder` as its producer, and returns what `send` returns.

    An error from `take` reaches the caller as a broker's error would, before `after_task_publish`.
    """
    runtime, task = drafter.runtime, drafter.task
    given = {**options.for_celery(runtime.app, drafter.given), "task_id": task_id}
    if drafter.is_fed and not given.get("shadow") and type(task).shadow_name is not Task.shadow_name:
        given["shadow"] = task.name  # `shadow_name` cannot be called while the first argument is unknown
    _leave_subscribing_to_the_waiter(runtime.app.backend)
    recorder = Recorder(runtime, task.name, task_id, take, is_part=drafter.is_part)
    return send(*drafter.with_marker(args, kwargs), producer=recorder, **given)


def is_observed(task: Tracked) -> bool:
    """Whether code other than Celery's and vega-celery's takes part in composing a message of the task."""
    app = task.app
    if any(signal.has_listeners(task.name) for signal in _PUBLISH_SIGNALS):
        return True
    amqp = app.amqp
    methods = [vars(base).get(name) for base in type(task).__mro__ for name in ("apply_async", "apply")]
    methods += [task.apply_async, app.send_task, amqp.create_task_message, amqp.send_task_message]
    methods.append(getattr(amqp.send_task_message, "vega_original", None))
    return type(amqp) is not AMQP or not all(map(_is_stock, filter(None, methods)))


def is_broadcast(runtime: Runtime, message: Message) -> bool:
    """Whether the message goes to every worker."""
    # The call or a router may have given a queue that the app does not list.
    known = [message.routed_to, *(message.options.get("declare") or ())]
    return routing.is_broadcast(runtime.app, message.options["exchange"], runtime.broker.driver, known)


def _is_stock(method: Any) -> bool:
    """Whether the method was defined in Celery or vega-celery.

    Its globals tell: `functools.wraps` gives a patch the name of the original, but not the original's globals.
    """
    function = method.__func__ if type(method) is MethodType else method
    module = function.__globals__["__name__"] if type(function) is FunctionType else ""
    return module in (Celery.__module__, Task.__module__, AMQP.__module__) or module.startswith("vega_celery.")


def _leave_subscribing_to_the_waiter(backend: Backend) -> None:
    """Keeps `send_task` from subscribing to the result of a recorded call.

    An asynchronous backend would do that through a server that may be down, and `get()` subscribes anyway.
    """
    if "on_task_call" not in vars(backend) and issubclass(type(backend), AsyncBackendMixin):
        backend.on_task_call = partial(_unless_recorded, backend.on_task_call)  # type: ignore[method-assign]


def _unless_recorded(on_task_call: Callable[[Any, str], Any], producer: Any, task_id: str) -> Any:
    is_recorded = isinstance(getattr(producer, "connection", None), _Unconnected)
    return None if is_recorded else on_task_call(producer, task_id)
