"""Keeps an OpenTelemetry trace whole.

Celery's instrumentation takes a message's trace from whatever is current when it is published. Here that can be
much later and in another process, so the caller's trace is stored in the headers, and made current again.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any


def is_on() -> bool:
    return "opentelemetry.instrumentation.celery" in sys.modules


def current_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    import_module("opentelemetry.propagate").inject(headers)
    return headers


@contextmanager
def resumed(headers: Mapping[str, Any]) -> Iterator[None]:
    context = import_module("opentelemetry.context")
    token = context.attach(import_module("opentelemetry.propagate").extract(headers, context.Context()))
    try:
        yield
    finally:
        context.detach(token)
