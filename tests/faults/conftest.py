"""A worker that tests may kill. Its successor serves the next test, so each kill costs one start."""

import pytest

from tests.conftest import BACKENDS, open_site
from tests.support import faults


class Fleet:
    def __init__(self, site, arguments):
        self.site, self._arguments = site, arguments

    @property
    def alive(self):
        return [worker for worker in self.site.workers if worker.container.status == "running"]

    @property
    def worker(self):
        return self.site.workers[-1]

    def add(self, wait=True):
        return self.site.start_worker(*self._arguments, concurrency=2, prelude=faults.instrument, wait=wait)

    def replace(self):
        self.worker.kill()
        return self.add()

    def keep_one(self):
        for worker in self.alive[:-1]:
            worker.kill()
        if self.worker not in self.alive:
            self.add()


@pytest.fixture(scope="module", params=BACKENDS)
def _fleet(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("fleet"), request.param) as site:
        fleet = Fleet(site, getattr(request.module, "WORKER", ()))
        fleet.add()
        yield fleet


@pytest.fixture
def fleet(_fleet):
    """One live, instrumented worker of two processes, and the means to start more."""
    _fleet.site.activate()
    yield _fleet
    _fleet.keep_one()
    _fleet.site.settle_down()


@pytest.fixture
def site(fleet):
    return fleet.site
