"""Pauses and unpauses a queue."""

import time
from functools import partial
from typing import Any

from vega_celery.runtime import ambient, checks
from vega_celery.runtime.broker.messages import PARCEL_SECONDS
from vega_celery.runtime.core import Runtime
from vega_celery.store.flow import pauses

_RELEASE_SECONDS = 2  # after which `unpause` leaves the rest to the workers


def pause(runtime: Runtime, queue: Any) -> bool:
    ambient.refuse_in_workflow("vega.pause", "call it with ctx.step")
    is_new = runtime.apply(partial(pauses.add, queue=_name(queue)))
    # A claim that began before the commit has not seen the pause, and a parcel's branches begin after their claim.
    runtime.database.wait_for_writers()
    if runtime.mode.has_parcels:
        time.sleep(PARCEL_SECONDS)
    return is_new


def unpause(runtime: Runtime, queue: Any) -> bool:
    ambient.refuse_in_workflow("vega.unpause", "call it with ctx.step")
    name = _name(queue)
    was_paused = runtime.apply(partial(pauses.remove, queue=name))
    runtime.release_all(name, _RELEASE_SECONDS)
    runtime.mode.after_call()
    return was_paused


def _name(queue: Any) -> str:
    """Takes a name, or kombu's `Queue`."""
    return checks.identifier("queue", getattr(queue, "name", queue))
