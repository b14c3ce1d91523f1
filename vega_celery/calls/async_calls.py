"""`adelay` and `aapply_async`: where a coroutine's call is made, so that it keeps its context and its loop goes on."""

from collections.abc import Callable
from typing import TypeVar

from celery import current_task
from sqlalchemy.util import greenlet_spawn

from vega_celery.calls.async_transaction import AsyncWrites
from vega_celery.runtime import ambient, django_link, offloading

T = TypeVar("T")


async def make(call: Callable[[], T]) -> T:
    writes = ambient.transaction()
    if isinstance(writes, AsyncWrites):
        return await writes.run(offloading.while_handling(call))
    if writes is not None or ambient.workflow() is not None:
        # A plain connection belongs to this thread, and a workflow's calls must keep their order in every replay.
        return call()
    call = offloading.while_handling(call)
    if ambient.current().attempt is not None or current_task:
        # Celery's request, and whatever `task_prerun` has set up, belong to this thread. Only the write leaves it.
        return await greenlet_spawn(call)
    if django_link.default_connection() is not None:
        return await django_link.on_thread_of_request(call)
    return await offloading.write(call)
