"""Whether a report failed because the database, the broker or the result backend is down."""

from contextlib import suppress

from celery import states
from celery.backends.base import Backend, DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu.exceptions import ContentDisallowed, OperationalError, SerializationError

from vega_celery.lifecycle.drafts import new_id
from vega_celery.lifecycle.errors import KeyHeld
from vega_celery.store.connections import errors

# Errors that another try of the report would meet again.
WILL_NEVER_WORK = (
    SerializationError,
    ContentDisallowed,
    KeyHeld,
    TypeError,
    ValueError,
    LookupError,
    NotImplementedError,
)


def is_outage(error: Exception, backend: Backend | None) -> bool:
    if isinstance(error, WILL_NEVER_WORK):
        return False
    connection_errors = (OperationalError, ConnectionError, TimeoutError, *getattr(backend, "connection_errors", ()))
    return errors.is_outage(error) or isinstance(error, connection_errors) or _is_down(backend, error)


def _is_down(backend: Backend | None, error: Exception) -> bool:
    """Whether the result backend is down, which is tested by storing a result in it.

    The error alone does not tell, since each backend has its own errors. Nor does a read, since a full backend still
    reads.
    """
    if backend is None or isinstance(backend, DisabledBackend):
        return False
    if isinstance(backend, RPCBackend):
        with backend.app.connection_for_write() as connection:  # type: ignore[attr-defined]
            return isinstance(error, connection.connection_errors)
    probe = f"vega-probe-{new_id()}"
    try:
        backend.store_result(probe, None, states.SUCCESS)
    except Exception:
        return True
    with suppress(Exception):
        backend.forget(probe)
    return False
