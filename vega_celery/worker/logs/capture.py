"""Gives what a body logs to its attempt's log, and leaves the process's own output as it was.

A handler could not do this. It misses loggers that do not propagate, any new configuration removes it, and a level that
let INFO reach it would let INFO reach the other handlers. So two methods of `logging.Logger` are wrapped.
"""

import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from vega_celery.lifecycle.logs import Line
from vega_celery.runtime import ambient, time_limits
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.attempt_log import AttemptLog
from vega_celery.worker.logs.writer import writer

T = TypeVar("T")

_MACHINERY = {
    *("vega_celery", "celery", "kombu", "amqp", "billiard"),
    *("sqlalchemy", "alembic"),  # the store's statements may hold the rows of other tasks
    *("asyncio", "py"),  # they report what an earlier body has left behind, while a later one runs
}
_TASK_LOGGER = "celery.task"
_WORKERS_LOGGERS = ("root", "celery", _TASK_LOGGER)  # their levels say how much the worker prints

_formatter = logging.Formatter()
_installing = threading.Lock()
_is_installed = False


def run(attempt: Attempt, level: int, body: Callable[[], T]) -> T:
    """Calls `body`, and keeps what it logs at `level` or above."""
    if not _is_installed:
        _install()
    log = attempt.log = AttemptLog(attempt.runtime.database, attempt.claim, level)
    writer.open(log)
    try:
        return body()
    finally:
        writer.close(log)


def _install() -> None:
    global _is_installed
    with _installing:
        if not _is_installed:
            _wrap_loggers()
            _is_installed = True


def _wrap_loggers() -> None:
    is_enabled_anyway, original_filter = logging.Logger.isEnabledFor, logging.Logger.filter

    def is_enabled_for(self: logging.Logger, level: int) -> bool:
        return is_enabled_anyway(self, level) or (_log_for(self, level) is not None and _has_workers_level(self, level))

    def filter(self: logging.Logger, record: logging.LogRecord) -> Any:
        """Runs after the logger's own filters, which may redact. A record that only the log wants ends here."""
        passed: Any = original_filter(self, record)
        level = record.levelno or 0
        if not passed or (log := _log_for(self, level)) is None:
            return passed
        _keep(log, passed if isinstance(passed, logging.LogRecord) else record)
        return passed if is_enabled_anyway(self, level) or not _has_workers_level(self, level) else False

    logging.Logger.isEnabledFor = is_enabled_for  # type: ignore[method-assign]
    logging.Logger.filter = filter  # type: ignore[method-assign,assignment]


def _log_for(logger: logging.Logger, level: int) -> AttemptLog | None:
    """The log of the attempt that is running here, if it is for such a line."""
    attempt = ambient.current().attempt
    if attempt is None or attempt.log is None or level < attempt.log.level:
        return None
    is_the_bodys = logger.name.partition(".")[0] not in _MACHINERY or logger.name.startswith(_TASK_LOGGER)
    return attempt.log if is_the_bodys else None


def _has_workers_level(logger: logging.Logger, level: int) -> bool:
    """Whether only the worker's level could silence the line. A level that the app has set on a logger stands."""
    if logger.disabled or level <= logger.manager.disable:
        return False
    while not logger.level and logger.parent is not None:
        logger = logger.parent
    return logger.name in _WORKERS_LOGGERS


def _keep(log: AttemptLog, record: logging.LogRecord) -> None:
    workflow = ambient.workflow()
    if not log.is_open or (workflow is not None and workflow.is_repeating):
        return
    try:
        writer.add(log, Line.of(float(record.created), str(record.levelname), str(record.name), _text(record)))
    except Exception as error:
        time_limits.reraise(error)


def _text(record: logging.LogRecord) -> str:
    """The message, its traceback and its stack. `Formatter.format` would change the record for the handlers."""
    try:
        pieces = [record.getMessage(), record.exc_text, record.stack_info]
        if record.exc_info and not record.exc_text:
            pieces[1] = _formatter.formatException(record.exc_info)
        return "\n".join(filter(None, pieces))
    except Exception as error:
        time_limits.reraise(error)
        template = record.msg if isinstance(record.msg, str) else type(record.msg).__name__
        return f"{template} [cannot be formatted: {type(error).__name__}, at {record.filename}:{record.lineno}]"
