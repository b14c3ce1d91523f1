"""A whole worker is killed or frozen, with a run standing at each kind of write."""

import pytest

from tests.conftest import BACKENDS, open_site
from tests.support import PATIENCE, faults, probe
from tests.workflows.faults import mishaps, runs

pytestmark = pytest.mark.timeout(10 * PATIENCE)  # the first test plays all the runs
MODULES = ["tests.workflows.faults.runs"]
CONF = {"vega_lease_seconds": 2}
KILLED = runs.named("committed")
FROZEN = runs.named("before")


def stalled(site, names):
    worker = mishaps.stalling_worker(site, names)
    handles = runs.start(site, names)
    mishaps.all_stalled(site, names)
    return worker, handles


@pytest.fixture(scope="module", params=BACKENDS)
def killed(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("site"), request.param) as site:
        worker, handles = stalled(site, KILLED)
        worker.kill()
        site.start_worker()
        yield site, handles
        assert site.vega.check() == []


@pytest.mark.parametrize("run", KILLED)
def test_a_run_outlives_its_worker(killed, run):
    site, handles = killed
    runs.check(site, run, handles[run], lost_its_process=True)


def test_a_frozen_worker_that_thaws_beside_its_heirs_records_nothing(bare):
    zombie, handles = stalled(bare, FROZEN)
    faults.freeze(bare, zombie.pid)
    for run in FROZEN:
        mishaps.arm_again(run)

    def stored():
        tables = ("vega_steps", "vega_waits", "vega_tasks")
        return {table: sorted(map(repr, bare.sql(f"SELECT * FROM {table}"))) for table in tables}

    # Each heir stalls at the write at which its zombie stands, so only their claims tell them apart.
    mishaps.stalling_worker(bare, FROZEN, "heirs")
    mishaps.all_stalled(bare, FROZEN)
    before = stored()
    probe.release("stall")
    zombie.thaw()
    zombie.stop()
    assert stored() == before

    probe.release("heirs")
    for run, handle in handles.items():
        runs.check(bare, run, handle, lost_its_process=True)
