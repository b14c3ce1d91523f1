"""A worker whose heartbeat does not get through, while its pool's connections work."""

import pytest

from tests.support import PATIENCE, faults, probe, until, vega
from tests.support.faults import WIDE
from tests.support.stock import echo, gated
from vega_celery.store import workers

CONF = {"vega_lease_seconds": 2}


def with_a_heartbeat_that_hangs():
    beat = workers.beat

    def hanging(*args, **kwargs):
        if probe.notes("silence"):
            probe.hold("heartbeat", heed=False)
        return beat(*args, **kwargs)

    workers.beat = hanging


def start_one_that_can_fall_silent(site, **options):
    worker = site.start_worker(prelude=with_a_heartbeat_that_hangs, **options)
    assert echo.delay(1).get(PATIENCE) == 1
    return worker


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_it_claims_nothing_until_it_has_reported_and_says_so(bare, pool):
    worker = start_one_that_can_fall_silent(bare, pool=pool)
    probe.note("silence")
    until(lambda: not workers.alive(vega.runtime.database))
    single, wide = echo.delay(2), vega.map(echo, range(WIDE))
    plain = bare.app.send_task(echo.name, [3])
    until(lambda: worker.logs().count("has run out, so it starts no task") >= 3, worker.logs)
    assert bare.sql("SELECT count(*) FROM vega_tasks WHERE attempt > 0") == [(1,)]
    probe.release("heartbeat")
    assert (single.get(PATIENCE), wide.get(PATIENCE)) == (2, list(range(WIDE)))
    until(lambda: bare.sql("SELECT 1 FROM vega_tasks WHERE id = :id AND state = 'success'", id=plain.id))


def test_a_task_that_was_taken_from_it_is_not_lost_there_again(bare):
    worker = start_one_that_can_fall_silent(bare)
    handle = gated.delay("a")
    probe.noted("a")
    bare.start_worker("--queues", "other", concurrency=1)
    probe.note("silence")
    worker.logged("has run out")
    faults.leases_pass(bare, 1.5)
    assert (len(faults.recoveries(handle)), probe.notes("a")) == (1, [1])
    bare.start_worker(concurrency=1)
    assert probe.noted("a", 2) == [1, 2]
    probe.release("a")
    assert handle.get(PATIENCE) == "a"


def test_it_can_still_be_stopped_and_leaves_its_messages_to_others(bare):
    worker = start_one_that_can_fall_silent(bare)
    probe.note("silence")
    until(lambda: not workers.alive(vega.runtime.database))
    single, plain = echo.delay(2), bare.app.send_task(echo.name, [3])
    until(lambda: worker.logs().count("has run out, so it starts no task") >= 2, worker.logs)
    worker.stop(wait=False)
    until(lambda: len(bare.sql("SELECT 1 FROM vega_tasks WHERE state = 'queued'")) == 2)
    probe.release("heartbeat")
    worker.wait_for_exit()
    bare.start_worker(concurrency=1)
    assert [vega.handle(it.id).get(PATIENCE) for it in (single, plain)] == [2, 3]
