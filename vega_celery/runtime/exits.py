"""Tells the end of a process, or of a greenlet, from an exception of the body's."""

from collections.abc import Iterator

from celery.exceptions import TaskPredicate

from vega_celery.runtime import celery_private


def ends_the_process(error: BaseException) -> bool:
    """Whether `error` is an exit, or a green pool's way to kill a task or to enforce its time limit."""
    from_pool = type(error).__module__.partition(".")[0] in ("gevent", "greenlet", "eventlet")
    return isinstance(error, SystemExit | KeyboardInterrupt) or (from_pool and not isinstance(error, Exception))


def cut_off_by(error: BaseException) -> BaseException | None:
    """The exit with which the worker cut off the body, if `error` is that exit or was raised in its clean-up.

    Such an error is no outcome: a driver whose query was interrupted may fail to roll back. `Retry` and its like are.
    """
    return None if isinstance(error, TaskPredicate) else next(filter(_is_the_workers, being_handled(error)), None)


def being_handled(error: BaseException | None) -> Iterator[BaseException]:
    """The exception that a handler has, and those of the handlers around it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__


def _is_the_workers(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return celery_private.was_told_to_exit()
    return type(error).__name__ == "GreenletExit"
