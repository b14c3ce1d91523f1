"""Ends a prefork worker whose cold shutdown hangs.

Celery stops the pool inside the signal's handler, which may have interrupted a message to or from a pool process. The
pool then waits on that pipe for good. The heartbeat would go on, so no other worker would get what this one holds.

The interrupted code may hold any lock. So the threads here are those of `_thread`, which take none to start.
"""

import _thread
import logging
import os
import signal
import threading
from contextlib import suppress

from billiard.process import active_children
from celery.platforms import EX_FAILURE

logger = logging.getLogger("vega_celery")

_POOL_SECONDS = 30
_EXIT_SECONDS = 15  # Celery waits 5 s for the broker, and the worker 10 s for the store
_WARNING = "The cold shutdown has taken %s s, so the worker kills its processes, and exits within %s s"


def start(has_shut_down: threading.Event) -> None:
    """Call as the worker cuts off its tasks."""
    _thread.start_new_thread(_watch, (has_shut_down,))


def _watch(has_shut_down: threading.Event) -> None:
    """With its processes dead, the pool mostly lets the shutdown go on, which gives the broker its messages back."""
    if has_shut_down.wait(_POOL_SECONDS):
        return
    _thread.start_new_thread(logger.warning, (_WARNING, _POOL_SECONDS, _EXIT_SECONDS))
    for pid in filter(None, (process.pid for process in active_children())):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    if not has_shut_down.wait(_EXIT_SECONDS):
        os._exit(EX_FAILURE)  # to the store this is a kill during a shutdown, which uses no recovery
