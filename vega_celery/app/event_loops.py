"""Runs `async def` bodies. A thread keeps its event loop, since connections belong to the loop that made them."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any

from vega_celery.app import greenlets

# The idle loops, by process and system thread. A green pool's thread has a loop for each body that runs at once.
_idle: dict[tuple[int, int], list[asyncio.AbstractEventLoop]] = {}


def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    greenlets.keep_loops_apart()
    idle = _idle.setdefault((os.getpid(), threading.get_native_id()), [])
    loop = idle.pop() if idle else _new_loop()
    task = loop.create_task(coroutine)
    try:
        return loop.run_until_complete(task)
    finally:
        try:
            # A time limit or an exit can leave the loop with the body unfinished.
            if task.cancel():
                loop.run_until_complete(asyncio.wait([task]))
        finally:
            idle.append(loop)


def _new_loop() -> asyncio.AbstractEventLoop:
    """Also closes the loops of threads that have ended. A forked child leaves its parent's loops alone."""
    alive = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    for pid, thread in list(_idle):
        if pid == os.getpid() and thread not in alive:
            for loop in _idle.pop((pid, thread), ()):
                loop.close()
    return asyncio.new_event_loop()
