"""Whether a report failed because the database, the broker or the result backend is down."""

from contextlib import suppress
from typing import Any, cast

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu.exceptions import ContentDisallowed, OperationalError, SerializationError

from vega_celery.lifecycle.drafts import new_id
from vega_celery.lifecycle.errors import KeyHeld
from vega_celery.store.connections import errors

WILL_NEVER_WORK = (
    *(SerializationError, ContentDisallowed, KeyHeld),
    *(TypeError, ValueError, LookupError, NotImplementedError),
)


def is_outage(error: Exception, backend: Any) -> bool:
    if isinstance(error, WILL_NEVER_WORK):
        return False
    lost = (OperationalError, ConnectionError, TimeoutError, *getattr(backend, "connection_errors", ()))
    return errors.is_outage(error) or isinstance(error, lost) or _is_down(backend, error)


def _is_down(backend: Any, error: Exception) -> bool:
    """Each backend has errors of its own, and one that is full still reads. So it is asked to store something."""
    if backend is None or isinstance(backend, DisabledBackend):
        return False
    if isinstance(backend, RPCBackend):
        with cast(Any, backend).app.connection_for_write() as connection:
            return isinstance(error, connection.connection_errors)
    probe = f"vega-probe-{new_id()}"
    try:
        backend.store_result(probe, None, states.SUCCESS)
    except Exception:
        return True
    with suppress(Exception):
        backend.forget(probe)
    return False
