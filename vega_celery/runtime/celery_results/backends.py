"""What differs between Celery's result backends."""

from typing import Any

from celery.backends.base import Backend, DisabledBackend

from vega_celery.runtime import codec
from vega_celery.runtime.mode import BackendOwner


def has_backend(owner: BackendOwner) -> bool:
    return not isinstance(owner.backend, DisabledBackend)


def for_backend(backend: Backend, result: Any) -> Any:
    """The result in a form that the backend's serialiser can encode."""
    return result if backend.serializer in ("json", "pickle") else codec.mark_failures(result)  # type: ignore[attr-defined]


def chord_reads_stored_results(backend: Backend) -> bool:
    """Whether a chord reads its members' stored results. Only Redis keeps a separate copy for the chord."""
    from celery.backends.redis import RedisBackend

    return not isinstance(backend, RedisBackend)
