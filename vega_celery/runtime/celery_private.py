"""All that leans on private names of Celery, kombu and billiard. A worker checks them when it starts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial, reduce, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any

import celery
from billiard import common, pool
from celery import canvas, result
from celery.app.amqp import AMQP

from vega_celery.lifecycle.errors import SetupError

_canvas: Any = canvas
_result: Any = result
_billiard: Any = common
_pool: Any = pool

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object

Chain: Any = _canvas._chain

_NAMES = {
    "billiard.common": ["_should_have_exited"],
    "billiard.pool": [
        *("Pool.TimeoutHandler.on_soft_timeout", "Pool.TimeoutHandler.on_hard_timeout"),
        *("Worker.workloop", "DEATH"),
    ],
    "billiard.process": ["BaseProcess.terminate_controlled"],
    "celery.app.amqp": ["AMQP._create_task_sender"],
    "celery.app.task": ["Task._get_exec_options", "Task.__trace__"],
    "celery.app.trace": ["TraceInfo", "build_tracer", "trace_ok_t"],
    "celery.canvas": ["_chain.run", "_chain.unchain_tasks", "Signature._apply_async", "Signature._type"],
    "celery.local": ["Proxy._Proxy__args", "Proxy._Proxy__kwargs"],
    "celery.result": ["AsyncResult._get_task_meta", "denied_join_result", "task_join_will_block"],
    "celery.utils.dispatch": ["Signal._live_receivers"],
    "celery.worker.control": ["Panel.data"],
    "celery.worker.request": [
        *("Request._announce_revoked", "Request._announce_cancelled", "Request._context"),
        *("Request._already_revoked", "Request._already_cancelled"),
    ],
    "kombu.connection": ["Connection._reraise_as_library_errors"],
    "kombu.transport.virtual": ["Channel._new_queue"],
}


def check(app: Any) -> None:
    if missing := list(_missing(app)):
        raise SetupError(
            f"vega-celery does not work with Celery {celery.__version__}, which lacks {', '.join(missing)}: "
            "install Celery 5.6 or 5.7, or a newer vega-celery"
        )


def _missing(app: Any) -> Iterator[str]:
    owners: list[Any] = [(module, import_module(module), names) for module, names in _NAMES.items()]
    owners += [("Celery", app, ["_tasks", "_pending"]), ("AsyncResult", result.AsyncResult("any", app=app), ["_cache"])]
    for where, owner, names in owners:
        for name in names:
            try:
                reduce(getattr, name.split("."), owner)
            except AttributeError:
                yield f"{where}.{name}"


def registry(app: Any) -> Any:
    """The app's tasks so far. `app.tasks` would finalise the app."""
    return app._tasks


def pending_tasks(app: Any) -> Iterator[tuple[Callable[..., Any], dict[str, Any]]]:
    """The function and options of each task that is decorated, and not yet in the registry."""
    for proxy in list(app._pending):
        with suppress(AttributeError):  # it has been used, and so registered
            (function,), options = (object.__getattribute__(proxy, it) for it in ("_Proxy__args", "_Proxy__kwargs"))
            yield function, options


def count_tasks(app: Any) -> int:
    """Changes when a task is decorated."""
    return len(app._tasks) + len(app._pending)


def task_of(signature: Any) -> Any:
    """The task that the signature was made from, if this process made it."""
    return signature._type


def default_options(task: Any) -> dict[str, Any]:
    return {"ignore_result": task.ignore_result, **task._get_exec_options()}


def prepared_arguments(task: Any, args: Any, kwargs: Any, serializer: str) -> tuple[Any, Any]:
    """As `Task.apply_async` hands them on: checked, and from Celery 5.7 with pydantic's models as dicts."""
    if task.typing and (header := getattr(task, "__header__", None)):
        header(*args, **kwargs)
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return (args, kwargs) if dump is None or serializer == "pickle" else dump(args, kwargs)


def release_chord(backend: Any, group_id: str) -> None:
    """On Redis, 5.7 lets one process claim the start of a chord's body, and passes over other reports meanwhile.

    A claim exists only once every member is counted. So this report is a repeat, and the claimant may be dead.
    """
    if hasattr(type(backend), "_chord_cleanup_script"):
        key = backend.get_key_for_group(group_id, ".c")
        if backend.get(key) not in (None, b"done", "done"):
            backend.delete(key)


def keep_chord_on_exit(backend: Any) -> None:
    """5.7 erases a chord's parts in a `finally`, also when the process is told to exit before the body is started."""
    if hasattr(type(backend), "_chord_cleanup_script") and not isinstance(backend._chord_cleanup_script, partial):
        backend._chord_cleanup_script = partial(_unless_exiting, backend._chord_cleanup_script)


def _unless_exiting(script: Callable[..., Any], **arguments: Any) -> Any:
    return isinstance(sys.exc_info()[1], SystemExit | KeyboardInterrupt) or script(**arguments)


def receivers(signal: Any, sender: Any) -> list[Any]:
    return list(signal._live_receivers(sender)) if signal.receivers else []


def is_in_worker_task() -> bool:
    return bool(_result.task_join_will_block())


def as_in_worker_task() -> Any:
    """The flag is one for all threads. Putting back another thread's True would leave it set for good."""
    return nullcontext() if is_in_worker_task() else _result.denied_join_result()


def was_told_to_exit() -> bool:
    """Whether this pool process has had a signal, whose handler raises SystemExit."""
    return bool(_billiard._should_have_exited[0])


def ended_by_pool(processes: Any) -> set[int]:
    """The ids of a prefork pool's processes that it has told to exit."""
    return {it.pid for it in list(processes._pool) if getattr(it, "_controlled_termination", False)}


def pipe_lock(processes: Any) -> Any:
    """The lock under which a prefork pool's processes write to one pipe. None where each has its own."""
    return getattr(processes._outqueue, "_wlock", None)


def wrap_goodbye(processes: Any, wrap: Callable[..., None]) -> None:
    """The pool answers a process that says it is exiting with SIGTERM. That becomes `wrap(it, pid, code)`."""
    handlers = processes._result_handler.state_handlers
    handlers[_pool.DEATH] = partial(wrap, handlers[_pool.DEATH])


def sqs_length(channel: Any, queue: str) -> int:
    """kombu does not count the messages that a delay queue still hides."""
    names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesDelayed", "DelaySeconds"]
    client = channel.sqs(queue=channel.canonical_queue_name(queue))
    found = client.get_queue_attributes(QueueUrl=channel._new_queue(queue), AttributeNames=names)["Attributes"]
    visible, hidden, delay = (int(found.get(name, 0)) for name in names)
    return visible + hidden if delay else visible


def wrap_task_senders(wrap: Callable[[Any, Any], Any]) -> None:
    """Every app's `amqp.send_task_message` becomes `wrap(app, it)`. That is made on first use."""
    create = AMQP._create_task_sender  # type: ignore[attr-defined]
    AMQP._create_task_sender = wraps(create)(lambda amqp: wrap(amqp.app, create(amqp)))  # type: ignore[attr-defined]


class Connection:
    """What `send_task` asks of a producer's connection. It turns no error into one of kombu's."""

    recoverable_connection_errors = ()
    _reraise_as_library_errors = nullcontext


class Signature(_Base):  # type: ignore[misc]
    """For a `Signature` that starts something other than a task."""

    def _apply_async(self, args: Any, kwargs: Any, **options: Any) -> Any:
        return self.start(args, options)


class Result(_Base):  # type: ignore[misc]
    """For an `AsyncResult` whose properties all come from `read_meta`."""

    _cache: dict[str, Any] | None

    def _get_task_meta(self) -> dict[str, Any]:
        return self._cache if self._cache is not None else self.read_meta()

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def cache(self, meta: dict[str, Any] | None) -> None:
        self._cache = meta


def meta_of(any_result: Any) -> dict[str, Any]:
    return dict(any_result._get_task_meta())


class Traced(_Base):  # type: ignore[misc]
    """For a `Task` that puts `around_tracer` around the tracer that a worker gives it."""

    @property
    def __trace__(self) -> Any:
        return vars(self).get("_vega_trace")

    @__trace__.setter
    def __trace__(self, tracer: Callable[..., Any] | None) -> None:
        self._vega_trace = tracer and self.around_tracer(tracer)

    tracer = __trace__


class QuietRequest(_Base):  # type: ignore[misc]
    """For a worker's `Request` whose `on_revoked` takes the place of Celery's announcement."""

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        self._already_revoked = True
        self.on_revoked(terminated=terminated, signum=signum, expired=expired)


class Request(_Base):  # type: ignore[misc]
    """For a worker's `Request` that has `before_revoked` and `before_cancelled`."""

    was_revoked = property(lambda self: self._already_revoked)
    was_cancelled = property(lambda self: self._already_cancelled)
    context = property(lambda self: self._context)

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        self.before_revoked(terminated)
        super()._announce_revoked(reason, terminated, signum, expired)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        self.before_cancelled()
        super()._announce_cancelled(*args, **kwargs)
