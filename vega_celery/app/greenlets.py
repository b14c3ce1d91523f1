"""Lets each greenlet of a gevent or eventlet pool run an asyncio loop of its own.

asyncio notes the running loop by thread, and a green pool has one thread. So while one `async def` body waited,
every other task would find itself inside that body's loop.
"""

import asyncio
import sys
from typing import Any


def keep_loops_apart() -> None:
    """In a green pool, installs a trace function that saves and restores the running loop at each switch."""
    greenlet = sys.modules.get("greenlet")
    if greenlet is None or greenlet.getcurrent().parent is None or hasattr(greenlet.gettrace(), "keeps_loops_apart"):
        return
    earlier_trace = greenlet.gettrace()

    def on_switch(event: str, pair: tuple[Any, Any]) -> None:
        origin, target = pair
        origin.vega_loop = asyncio._get_running_loop()
        # A new greenlet is in its parent's loop: none under the hub, the body's for SQLAlchemy's asyncio bridge.
        while target is not None and not hasattr(target, "vega_loop"):
            target = target.parent
        asyncio._set_running_loop(None if target is None else target.vega_loop)
        if earlier_trace is not None:
            earlier_trace(event, pair)

    on_switch.keeps_loops_apart = True  # type: ignore[attr-defined]
    greenlet.settrace(on_switch)
