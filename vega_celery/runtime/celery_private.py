"""Every use of a private name of Celery, kombu or billiard. A starting worker checks that those names exist."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial, reduce, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any

import celery
from billiard import common, pool
from celery import Celery, Task, canvas, result
from celery.app.amqp import AMQP
from celery.utils.dispatch import Signal

from vega_celery.lifecycle.errors import SetupError

# The stubs lack these modules' private names.
_canvas: Any = canvas
_result: Any = result
_billiard: Any = common
_pool: Any = pool

# The base of the mixins below. As `Any`, it lets them use attributes of the classes that they are mixed into.
if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object

Chain: Any = _canvas._chain

_REQUIRED_NAMES = {
    "billiard.common": ["_should_have_exited"],
    "billiard.pool": [
        "Pool.TimeoutHandler.on_soft_timeout",
        "Pool.TimeoutHandler.on_hard_timeout",
        "Worker.workloop",
        "DEATH",
    ],
    "billiard.process": ["BaseProcess.terminate_controlled"],
    "celery.app.amqp": ["AMQP._create_task_sender"],
    "celery.app.task": ["Task._get_exec_options", "Task.__trace__"],
    "celery.app.trace": ["TraceInfo", "build_tracer", "trace_ok_t"],
    "celery.canvas": ["_chain.run", "_chain.unchain_tasks", "Signature._apply_async", "Signature._type"],
    "celery.local": ["Proxy._Proxy__args", "Proxy._Proxy__kwargs"],
    "celery.result": ["AsyncResult._get_task_meta", "denied_join_result", "task_join_will_block"],
    "celery.utils.dispatch": ["Signal._live_receivers"],
    "celery.worker.consumer": ["Consumer._restore_prefetch_count_after_connection_restart"],
    "celery.worker.control": ["Panel.data"],
    "celery.worker.request": [
        "Request._announce_revoked",
        "Request._announce_cancelled",
        "Request._context",
        "Request._already_revoked",
        "Request._already_cancelled",
    ],
    "kombu.connection": ["Connection._reraise_as_library_errors"],
    "kombu.transport.virtual": ["Channel._new_queue"],
}


def check(app: Celery[Any]) -> None:
    """Raises `SetupError` if the installed libraries lack a private name that this module uses."""
    if missing := list(_missing_names(app)):
        raise SetupError(
            f"vega-celery does not work with Celery {celery.__version__}, which lacks {', '.join(missing)}: "
            "install Celery 5.6 or 5.7, or a newer vega-celery"
        )


def _missing_names(app: Celery[Any]) -> Iterator[str]:
    owners: list[tuple[str, object, list[str]]] = [
        (module, import_module(module), names) for module, names in _REQUIRED_NAMES.items()
    ]
    owners.append(("Celery", app, ["_tasks", "_pending"]))
    owners.append(("AsyncResult", result.AsyncResult("any", app=app), ["_cache"]))
    for owner_name, owner, names in owners:
        for name in names:
            try:
                reduce(getattr, name.split("."), owner)
            except AttributeError:
                yield f"{owner_name}.{name}"


def registry(app: Celery[Any]) -> Any:
    """The app's tasks so far. `app.tasks` would finalise the app."""
    return app._tasks  # type: ignore[attr-defined]


def pending_tasks(app: Celery[Any]) -> Iterator[tuple[Callable[..., Any], dict[str, Any]]]:
    """The function and options of each task that is decorated, and not yet in the registry."""
    for proxy in list(app._pending):  # type: ignore[attr-defined]
        with suppress(AttributeError):  # the proxy has been used, so its task is registered
            (function,) = object.__getattribute__(proxy, "_Proxy__args")
            options = object.__getattribute__(proxy, "_Proxy__kwargs")
            yield function, options


def count_tasks(app: Celery[Any]) -> int:
    """The number of registered and pending tasks, which changes when a task is decorated."""
    return len(app._tasks) + len(app._pending)  # type: ignore[attr-defined]


def task_of(signature: canvas.Signature[Any]) -> Task[Any, Any] | None:
    """The task that the signature was made from, or None if another process made the signature."""
    return signature._type  # type: ignore[attr-defined, no-any-return]


def default_options(task: Task[Any, Any]) -> dict[str, Any]:
    """The options that Celery gives a call of the task unless the call has its own."""
    return {"ignore_result": task.ignore_result, **task._get_exec_options()}  # type: ignore[attr-defined]


def prepared_arguments(task: Task[Any, Any], args: Any, kwargs: Any, serializer: str) -> tuple[Any, Any]:
    """The arguments as `Task.apply_async` passes them on: checked, and from 5.7 with pydantic's models as dicts."""
    if task.typing and (header := getattr(task, "__header__", None)):
        header(*args, **kwargs)
    dump = getattr(task, "_dump_pydantic_arguments", None)
    if dump is None or serializer == "pickle":
        return args, kwargs
    return dump(args, kwargs)  # type: ignore[no-any-return]


def release_chord(backend: Any, group_id: str) -> None:
    """Removes Celery's claim on the start of a chord's body, so that this report can start the body.

    On Redis, Celery 5.7 lets one process claim that start, and ignores other reports meanwhile. The claim exists only
    once every member is counted. So a report that finds it is a repeat, and the claimant may be dead.
    """
    if hasattr(type(backend), "_chord_cleanup_script"):
        key = backend.get_key_for_group(group_id, ".c")
        if backend.get(key) not in (None, b"done", "done"):
            backend.delete(key)


def keep_chord_on_exit(backend: Any) -> None:
    """Keeps a chord's parts in Redis if the process exits before it has started the chord's body.

    Celery 5.7 erases the parts in a `finally`, which also runs when the process is told to exit.
    """
    if hasattr(type(backend), "_chord_cleanup_script") and not isinstance(backend._chord_cleanup_script, partial):
        backend._chord_cleanup_script = partial(_unless_exiting, backend._chord_cleanup_script)


def _unless_exiting(script: Callable[..., Any], **arguments: Any) -> Any:
    if isinstance(sys.exc_info()[1], SystemExit | KeyboardInterrupt):
        return True
    return script(**arguments)


def receivers(signal: Signal, sender: object) -> list[Any]:
    """The receivers that would be called if `sender` sent the signal."""
    return list(signal._live_receivers(sender)) if signal.receivers else []  # type: ignore[attr-defined]


def is_in_worker_task() -> bool:
    return bool(_result.task_join_will_block())


def as_in_worker_task() -> AbstractContextManager[None]:
    """Sets Celery's flag for "inside a worker's task" during a block, unless the flag is already set.

    All threads share the flag. A block that restored another thread's True would leave the flag set for good.
    """
    return nullcontext() if is_in_worker_task() else _result.denied_join_result()


def was_told_to_exit() -> bool:
    """Whether this pool process has received a signal whose handler raises SystemExit."""
    return bool(_billiard._should_have_exited[0])


def ended_by_pool(processes: Any) -> set[int]:
    """The ids of the processes that this prefork pool has told to exit."""
    return {process.pid for process in list(processes._pool) if getattr(process, "_controlled_termination", False)}


def pipe_lock(processes: Any) -> Any:
    """The lock under which a prefork pool's processes write to one shared pipe. None if each has its own pipe."""
    return getattr(processes._outqueue, "_wlock", None)


def wrap_exit_handler(processes: Any, wrap: Callable[..., None]) -> None:
    """Replaces the pool's handler for a process that announces its exit by `wrap(original, pid, code)`.

    The original handler sends SIGTERM to the process.
    """
    handlers = processes._result_handler.state_handlers
    handlers[_pool.DEATH] = partial(wrap, handlers[_pool.DEATH])


def restore_prefetch_in_the_loop(consumer: Any) -> None:
    """After a reconnect, Celery raises the prefetch count from the thread that acknowledges a task.

    On AMQP that thread would read the consumer's socket and take the replies that the loop waits for, for ever.
    """
    restore = consumer._restore_prefetch_count_after_connection_restart
    consumer._restore_prefetch_count_after_connection_restart = partial(consumer.call_soon, restore)


def sqs_length(channel: Any, queue: str) -> int:
    """The length of an SQS queue, including the messages that a delay queue still hides, which kombu leaves out."""
    names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesDelayed", "DelaySeconds"]
    client = channel.sqs(queue=channel.canonical_queue_name(queue))
    found = client.get_queue_attributes(QueueUrl=channel._new_queue(queue), AttributeNames=names)["Attributes"]
    visible, hidden, delay = (int(found.get(name, 0)) for name in names)
    return visible + hidden if delay else visible


def wrap_task_senders(wrap: Callable[[Celery[Any], Any], Any]) -> None:
    """Makes every app's `amqp.send_task_message` be `wrap(app, original)`. Celery creates it on first use."""
    create = AMQP._create_task_sender  # type: ignore[attr-defined]
    AMQP._create_task_sender = wraps(create)(lambda amqp: wrap(amqp.app, create(amqp)))  # type: ignore[attr-defined]


class Connection:
    """The attributes that `send_task` needs of a producer's connection. No error is converted to a kombu error."""

    recoverable_connection_errors = ()
    _reraise_as_library_errors = nullcontext


class Signature(_Base):  # type: ignore[misc]
    """Mixin for a `Signature` that starts something other than a task, through its own `start`."""

    def _apply_async(self, args: Any, kwargs: Any, **options: Any) -> Any:
        return self.start(args, options)


class Result(_Base):  # type: ignore[misc]
    """Mixin for an `AsyncResult` whose properties all come from its `recorded_meta`, or else its `read_meta`."""

    _cache: dict[str, Any] | None

    def _get_task_meta(self) -> dict[str, Any]:
        return self.recorded_meta() or self._cache or self.read_meta()

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def cache(self, meta: dict[str, Any] | None) -> None:
        self._cache = meta


def meta_of(any_result: result.AsyncResult[Any]) -> dict[str, Any]:
    """A copy of the dict that the result's properties read: its status, value, traceback and so on."""
    return dict(any_result._get_task_meta())  # type: ignore[attr-defined]


class Traced(_Base):  # type: ignore[misc]
    """Mixin for a `Task` whose `around_tracer` wraps the tracer that a worker gives the task."""

    @property
    def __trace__(self) -> Any:
        return vars(self).get("_vega_trace")

    @__trace__.setter
    def __trace__(self, tracer: Callable[..., Any] | None) -> None:
        self._vega_trace = self.around_tracer(tracer) if tracer else tracer

    tracer = __trace__


class UnannouncedRequest(_Base):  # type: ignore[misc]
    """Mixin for a worker's `Request` whose `on_revoked` replaces Celery's announcement of a revoke."""

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        self._already_revoked = True
        self.on_revoked(terminated=terminated, signum=signum, expired=expired)


class Request(_Base):  # type: ignore[misc]
    """Mixin for a worker's `Request`, whose `before_revoked` and `before_cancelled` precede Celery's announcements."""

    was_revoked = property(lambda self: self._already_revoked)
    was_cancelled = property(lambda self: self._already_cancelled)
    context = property(lambda self: self._context)

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        self.before_revoked(terminated)
        super()._announce_revoked(reason, terminated, signum, expired)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        self.before_cancelled()
        super()._announce_cancelled(*args, **kwargs)
