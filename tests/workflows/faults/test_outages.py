"""At each kind of write the connection is lost, the reply to the commit is lost, or the database restarts."""

import pytest

from tests.conftest import BACKENDS, open_site
from tests.support import PATIENCE, faults, probe, until
from tests.workflows.faults import mishaps, runs

pytestmark = pytest.mark.timeout(10 * PATIENCE)  # the first test plays all the runs
MODULES = ["tests.workflows.faults.runs"]
CONF = {"vega_lease_seconds": 2}
CUT_OFF = runs.named("committed") + [
    run for run in runs.named("during") if run.startswith(("a_start", "a_wait", "a_retry"))
]
RESTARTED = runs.named("before")


@pytest.fixture(scope="module", params=BACKENDS)
def cut_off(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("site"), request.param) as site:
        site.start_worker(prelude=mishaps.losing_connections)
        yield site, runs.start(site, CUT_OFF, at_once=20)
        assert site.vega.check() == []


@pytest.mark.parametrize("run", CUT_OFF)
def test_a_write_that_is_repeated_counts_once(cut_off, run):
    site, handles = cut_off
    runs.check(site, run, handles[run], lost_its_process=False)
    assert mishaps.struck(run)
    assert faults.recoveries(handles[run]) == []


def test_runs_wait_for_a_database_that_restarts(own_servers):
    site = own_servers
    worker = mishaps.stalling_worker(site, RESTARTED)
    handles = runs.start(site, RESTARTED)
    mishaps.all_stalled(site, RESTARTED)
    site.postgres.stop()
    probe.release("stall")
    until(lambda: worker.logs().count("The database cannot be reached; waiting") >= len(RESTARTED), worker.logs)
    site.postgres.start()
    for run, handle in handles.items():
        runs.check(site, run, handle, lost_its_process=False)
        assert faults.recoveries(handle) == []
