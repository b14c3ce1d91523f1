"""The id on an app's rows, made from its name, broker, backend and default queue. Credentials are left out."""

import hashlib
from typing import Any
from urllib.parse import urlsplit

from vega_celery.lifecycle.apps import Traits

_SCHEMES = {"pyamqp": "amqp", "librabbitmq": "amqp", "amqps": "amqp", "rediss": "redis"}
_DEFAULTS = {"amqp": (("5671", "5672"), ""), "redis": (("6379",), "0")}
_IN_THE_ADDRESS = ("global_keyprefix", "master_name", "queue_name_prefix", "region", "data_folder_out")


def of(app: Any) -> str:
    hosts, rest = _address(app.conf.broker_write_url or "amqp://", app.conf.broker_transport_options)
    backend = app.backend_cls or app.conf.result_backend or "disabled"
    backend = backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)
    place = (hosts, rest) if backend.startswith("rpc") else _address(backend, app.conf.result_backend_transport_options)
    results = "" if backend == "disabled" else _hash(place)
    return ".".join(Traits(_hash(app.main), _hash(hosts), _hash(rest), results, _hash(app.conf.task_default_queue)))


def _address(urls: Any, options: Any) -> tuple[list[str], list[str]]:
    """The hosts, and all else that tells one server's queues or results from another's."""
    parts = [_split(url) for url in (urls.split(";") if isinstance(urls, str) else urls) if url]
    given = [f"{name}={options[name]}" for name in _IN_THE_ADDRESS if (options or {}).get(name)]
    return sorted({host for host, _ in parts}), [*sorted({rest for _, rest in parts}), *given]


def _split(url: Any) -> tuple[str, str]:
    scheme, _, after = str(url).partition("://")
    scheme = _SCHEMES.get(scheme, scheme)
    ports, path = _DEFAULTS.get(scheme, ((), ""))
    try:
        parts = urlsplit(f"//{after.rpartition('@')[2]}")
        host, port = parts.hostname, str(parts.port or "")
    except ValueError:
        return "", scheme
    return host or "localhost", f"{scheme}:{'' if port in ports else port}/{parts.path.strip('/') or path}"


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode("utf-8", "backslashreplace")).hexdigest()[:6]
