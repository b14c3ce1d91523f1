import pytest

from tests.conftest import BACKENDS, open_site
from tests.flow.floor import Floor
from tests.support import vega


@pytest.fixture(scope="module", params=BACKENDS)
def _site_without_workers(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("floor"), request.param) as site:
        yield site


@pytest.fixture
def floor(_site_without_workers):
    """An empty store, and a worker of one process that the test plays. The store is checked after each test."""
    _site_without_workers.activate()
    with Floor(_site_without_workers).as_broker() as floor:
        floor.staff()
        try:
            yield floor
            _site_without_workers.activate()
            floor.assert_lines_are_whole()
            assert vega.check() == []
        finally:
            floor.empty()
