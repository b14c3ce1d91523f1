"""The id on an app's rows, made from its name, broker, backend and default queue. Credentials are left out."""

from __future__ import annotations

import hashlib
from typing import Any
from urllib.parse import urlsplit

from celery import Celery

from vega_celery.lifecycle.apps import Traits

_SCHEME_ALIASES = {"pyamqp": "amqp", "librabbitmq": "amqp", "amqps": "amqp", "rediss": "redis"}
_DEFAULT_PORTS_AND_PATH = {"amqp": (("5671", "5672"), ""), "redis": (("6379",), "0")}
# Transport options that tell apart the queues, or the results, of two apps on one server.
_ADDRESS_OPTIONS = ("global_keyprefix", "master_name", "queue_name_prefix", "region", "data_folder_out")


def of(app: Celery[Any]) -> str:
    hosts, rest = _address(app.conf.broker_write_url or "amqp://", app.conf.broker_transport_options)
    backend = app.backend_cls or app.conf.result_backend or "disabled"
    if not isinstance(backend, str):
        backend = getattr(backend, "__name__", type(backend).__name__)
    if backend.startswith("rpc"):
        backend_address = (hosts, rest)  # its results travel through the broker
    else:
        backend_address = _address(backend, app.conf.result_backend_transport_options)
    traits = Traits(
        name=_hash(app.main),
        host=_hash(hosts),
        broker=_hash(rest),
        backend="" if backend == "disabled" else _hash(backend_address),
        queue=_hash(app.conf.task_default_queue),
    )
    return ".".join(traits)


def _address(urls: Any, options: Any) -> tuple[list[str], list[str]]:
    """The hosts, and all else that tells one server's queues or results from another's."""
    if isinstance(urls, str):
        urls = urls.split(";")
    parts = [_split_url(url) for url in urls if url]
    given_options = [f"{name}={options[name]}" for name in _ADDRESS_OPTIONS if (options or {}).get(name)]
    return sorted({host for host, _ in parts}), [*sorted({rest for _, rest in parts}), *given_options]


def _split_url(url: Any) -> tuple[str, str]:
    """The host, and the rest as `scheme:port/path`. A default gives the same text whether or not it is written."""
    scheme, _, after = str(url).partition("://")
    scheme = _SCHEME_ALIASES.get(scheme, scheme)
    default_ports, default_path = _DEFAULT_PORTS_AND_PATH.get(scheme, ((), ""))
    try:
        parts = urlsplit(f"//{after.rpartition('@')[2]}")
        host, port = parts.hostname, str(parts.port or "")
    except ValueError:
        return "", scheme
    if port in default_ports:
        port = ""
    path = parts.path.strip("/") or default_path
    return host or "localhost", f"{scheme}:{port}/{path}"


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode("utf-8", "backslashreplace")).hexdigest()[:6]
