"""Has Celery compose a call's message, with every override and publish signal, and takes it in place of the broker."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from celery import Celery, Task, signals
from celery.app.amqp import AMQP
from celery.backends.asynchronous import AsyncBackendMixin

from vega_celery.calls import options
from vega_celery.calls.drafting import Drafter
from vega_celery.runtime import celery_private
from vega_celery.runtime.broker import routing
from vega_celery.runtime.broker.messages import Message
from vega_celery.runtime.core import Runtime

Send = Callable[..., Any]
"""`Task.apply_async` of one task, or what stands in for it."""

_PUBLISH_SIGNALS: Any = (signals.before_task_publish, signals.after_task_publish, signals.task_sent)


class _Unconnected(celery_private.Connection):
    def __init__(self, app: Any) -> None:
        self._app = app

    def __getattr__(self, name: str) -> Any:
        return getattr(self._app.connection_for_write(), name)


class Recorder:
    """Stands in for a producer. It gives the task's message to `take`, and passes on any other, such as an event."""

    serializer = None
    routed_to: Any = None  # the queue, which Celery does not tell a producer if it is a `Broadcast`

    def __init__(
        self, runtime: Runtime, name: str, task_id: str, take: Callable[[Message], object], is_part: bool = False
    ) -> None:
        """A part of a join may never be sent, so its `task-sent` event waits until it is."""
        self._is_part = is_part
        self._runtime, self._name, self._task_id = runtime, name, task_id
        self._take: Callable[[Message], object] | None = take
        self.connection = _Unconnected(runtime.app)

    def __deepcopy__(self, memo: Any) -> "Recorder":
        return self

    def publish(self, body: Any, headers: Any = None, **rest: Any) -> None:
        headers = headers or {}
        if "task" not in headers:
            if not self._is_part:
                self._runtime.mode.pass_on_event(body, headers=headers, **rest)
        elif self._take is not None and (headers["id"] == self._task_id or headers["task"] == self._name):
            take, self._take = self._take, None
            owes_event = self._is_part and self._runtime.app.conf.task_send_sent_event
            take(Message(body, headers, rest, owes_event, self.routed_to))
        else:
            with self._runtime.app.producer_or_acquire() as producer:
                producer.publish(body, headers=headers, **rest)


def compose(
    drafter: Drafter, send: Send, task_id: str, args: Any, kwargs: Any, take: Callable[[Message], object]
) -> Any:
    """Returns what Celery does. An error of `take` comes out as the broker's would, before `after_task_publish`."""
    runtime, task = drafter.runtime, drafter.task
    given = {**options.for_celery(runtime.app, drafter.given), "task_id": task_id}
    if drafter.is_fed and not given.get("shadow") and type(task).shadow_name is not Task.shadow_name:
        given["shadow"] = task.name  # it cannot be asked about an argument that is not there
    _leave_subscribing_to_the_waiter(runtime.app.backend)
    recorder = Recorder(runtime, task.name, task_id, take, is_part=drafter.is_branch)
    return send(*drafter.whole(args, kwargs), producer=recorder, **given)


def is_observed(task: Any) -> bool:
    """Whether any code but Celery's and the product's takes part when a message of the task is composed."""
    app = task.app
    if any(signal.has_listeners(task.name) for signal in _PUBLISH_SIGNALS):
        return True
    amqp = app.amqp
    methods = [vars(kind).get(name) for kind in type(task).__mro__ for name in ("apply_async", "apply")]
    methods += [task.apply_async, app.send_task, amqp.create_task_message, amqp.send_task_message]
    methods.append(getattr(amqp.send_task_message, "celerys", None))
    return type(amqp) is not AMQP or not all(map(_is_stock, filter(None, methods)))


def is_broadcast(runtime: Runtime, message: Message) -> bool:
    """The call or a router may have given a queue that the app does not list."""
    known = [message.routed_to, *(message.options.get("declare") or ())]
    return routing.is_broadcast(runtime.app, message.options["exchange"], runtime.broker.driver, known)


def _is_stock(method: Any) -> bool:
    """By where it was defined. `functools.wraps` gives a patch the name of the original, but not its globals."""
    function = method.__func__ if type(method) is MethodType else method
    module = function.__globals__["__name__"] if type(function) is FunctionType else ""
    return module in (Celery.__module__, Task.__module__, AMQP.__module__) or module.startswith("vega_celery.")


def _leave_subscribing_to_the_waiter(backend: Any) -> None:
    """`send_task` has such a backend listen for the result, through a server that may be down. So does `get()`."""
    if "on_task_call" not in vars(backend) and issubclass(type(backend), AsyncBackendMixin):
        backend.on_task_call = partial(_unless_recorded, backend.on_task_call)


def _unless_recorded(on_task_call: Any, producer: Any, task_id: str) -> Any:
    return None if isinstance(getattr(producer, "connection", None), _Unconnected) else on_task_call(producer, task_id)
