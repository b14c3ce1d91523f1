"""A message that has a row never runs without claiming it."""

import pytest

from tests.support import PATIENCE, path, probe, task


@task(bind=True, tracked=False)
def charge(self):
    probe.note("charge", self.request.hostname)
    return "charged"


@task(tracked=False)
def marker():
    probe.note("marker")


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_worker_that_does_not_track_the_task_leaves_it_to_one_that_does(on_both, pool):
    on_both.configure(vega_track=[charge.name])
    behind = on_both.start_worker(concurrency=1, pool=pool, vega_track=[])
    handle = charge.delay()
    marker.delay()
    probe.noted("marker")
    assert (probe.notes("charge"), handle.snapshot().state) == ([], "queued")

    behind.stop()
    tracking = on_both.start_worker(concurrency=1, pool=pool)
    assert handle.get(PATIENCE) == "charged"
    assert (probe.notes("charge"), path(handle)) == ([tracking.hostname()], ["idle", "queued", "running", "success"])
