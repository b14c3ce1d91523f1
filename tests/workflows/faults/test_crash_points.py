"""A workflow's process is killed before, during and after each kind of write."""

import pytest

from tests.conftest import BACKENDS, open_site
from tests.support import PATIENCE
from tests.workflows.faults import mishaps, runs

pytestmark = pytest.mark.timeout(10 * PATIENCE)  # the first test plays all the runs
MODULES = ["tests.workflows.faults.runs"]
CONF = {"vega_lease_seconds": 1}
EVERY_RUN = runs.named(*runs.SENDING)
# A kill before a transaction leaves what a kill during it does.
RUNS = [run for run in EVERY_RUN if ", before" not in run or run.replace(", before", ", during") not in EVERY_RUN]


@pytest.fixture(scope="module", params=BACKENDS)
def played(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("site"), request.param) as site:
        site.start_worker(concurrency=4, prelude=mishaps.dying)
        yield site, runs.start(site, RUNS, at_once=20)
        assert site.vega.check() == []


@pytest.mark.parametrize("run", RUNS)
def test_a_run_outlives_its_process(played, run):
    site, handles = played
    runs.check(site, run, handles[run], lost_its_process=True)
    assert mishaps.struck(run)
