"""Tells the end of a process, or of a greenlet, from an exception of the body's."""


def ends_the_process(error: BaseException) -> bool:
    """Whether `error` is an exit, or a green pool's way to kill a task or to enforce its time limit."""
    from_pool = type(error).__module__.partition(".")[0] in ("gevent", "greenlet", "eventlet")
    return isinstance(error, SystemExit | KeyboardInterrupt) or (from_pool and not isinstance(error, Exception))
