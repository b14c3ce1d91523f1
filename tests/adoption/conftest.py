import pytest

from tests.adoption.apps import site_with_backend
from tests.support import faults


@pytest.fixture(scope="module")
def _backed(request, tmp_path_factory):
    with site_with_backend(request, tmp_path_factory.mktemp("backed")) as site:
        site.start_worker(*getattr(request.module, "WORKER", ()), concurrency=3, prelude=faults.instrument)
        yield site


@pytest.fixture
def backed(_backed):
    """The module's site with the Redis result backend, and one instrumented worker of three processes."""
    _backed.activate()
    yield _backed
    _backed.settle_down()
