"""Loaded by every pytest run where the package is installed, so it imports the rest only on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from vega_celery.testing import VegaRuntime


@pytest.fixture
def vega_runtime() -> "Iterator[VegaRuntime]":
    """An isolated store for tracked tasks. `drain()` runs what is due, and `advance(seconds)` moves time on."""
    from vega_celery.testing import isolated

    with isolated() as runtime:
        yield runtime
