"""Real threads and waits, in a process that gevent or eventlet has patched."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def unpatched(module: str, name: str) -> Any:
    """The attribute of a standard module, as it was before gevent or eventlet patched it."""
    if "gevent.monkey" in sys.modules:
        return sys.modules["gevent.monkey"].get_original(module, name)
    if "eventlet.patcher" in sys.modules:
        return getattr(sys.modules["eventlet.patcher"].original(module), name)
    return getattr(import_module(module), name)


def in_thread(job: Callable[[], None]) -> None:
    """Starts `job` in a real thread."""

    def run() -> None:
        try:
            job()
        finally:
            if "gevent.monkey" in sys.modules:
                sys.modules["gevent"].get_hub().destroy(destroy_loop=True)  # this thread's hub holds descriptors

    unpatched("_thread", "start_new_thread")(run, ())
