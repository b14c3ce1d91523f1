"""What differs between Celery's result backends."""

from typing import Any

from celery.backends.base import DisabledBackend

from vega_celery.runtime import codec


def has_backend(owner: Any) -> bool:
    """`owner` is an app, a task or a result."""
    return not isinstance(owner.backend, DisabledBackend)


def for_backend(backend: Any, result: Any) -> Any:
    """The result in a form that the backend's serialiser can encode."""
    return result if backend.serializer in ("json", "pickle") else codec.mark_failures(result)


def chord_reads_stored_results(backend: Any) -> bool:
    """Only Redis keeps a chord's parts apart from its members' own results."""
    from celery.backends.redis import RedisBackend

    return not isinstance(backend, RedisBackend)
