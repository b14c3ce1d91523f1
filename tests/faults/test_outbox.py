"""Messages that were never sent, or were lost, are sent again. Those that are only waiting are not."""

from unittest import mock

from tests.support import PATIENCE, current, faults, probe, reaches, task, until, vega
from tests.support.faults import WIDE
from tests.support.stock import echo, gated, record

CONF = {"vega_lease_seconds": 2, "worker_prefetch_multiplier": 3}
WORKER = ("--concurrency", "1", "--queues", "celery,side")


@task(bind=True)
def shows_its_delivery(self):
    return [self.request.headers["tenant"], self.request.delivery_info["routing_key"], self.request.timelimit[0]]


@task
def newly_deployed():
    return "ran"


def without_the_new_task():
    faults.instrument()
    current.site.app.tasks.unregister(newly_deployed.name)


def occupy_the_worker():
    gated.delay("busy")
    probe.noted("busy")


def test_a_message_that_could_not_be_published_is_sent_by_a_worker_with_its_options(site):
    with mock.patch("kombu.Producer.publish", side_effect=ConnectionResetError):
        handle = shows_its_delivery.apply_async(headers={"tenant": "t1"}, queue="side", time_limit=77)
    assert handle.get(PATIENCE) == ["t1", "side", 77]
    assert probe.notes("sent") == [handle.id]
    until(lambda: not vega.runtime.broker.is_resting)


def test_an_emptied_broker_is_refilled_so_a_purge_is_no_cancel(site):
    occupy_the_worker()
    singles = [record.delay(number) for number in range(20)]
    join = vega.map(record, range(20, 20 + WIDE))
    assert site.take_messages()
    if site.redis:
        site.redis.client().flushall()
    probe.release("busy")
    assert [handle.get(PATIENCE) for handle in singles] + join.get(PATIENCE) == list(range(20 + WIDE))
    assert sorted(probe.notes("record")) == list(range(20 + WIDE))


def test_a_long_backlog_is_not_sent_again_while_the_worker_creeps_through_it(site):
    occupy_the_worker()
    early = [record.delay(number) for number in range(5)]
    faults.leases_pass(site, 0.4)
    gated.delay("half way")
    late = [record.delay(number) for number in range(5, 50)]
    probe.release("busy")
    probe.noted("half way")
    lost = faults.round_of_resending(site, "side")
    assert probe.notes("sent") == [lost.id]
    assert 40 <= site.queue_length() <= 45
    probe.release("half way")
    assert [handle.get(PATIENCE) for handle in early + late] == probe.notes("record") == list(range(50))


def test_a_prefetched_message_is_not_sent_again_though_the_queue_is_empty(site):
    occupy_the_worker()
    prefetched = record.delay(1)
    until(lambda: site.queue_length() == 0)
    lost = faults.round_of_resending(site, "celery")
    assert probe.notes("sent") == [lost.id]
    assert prefetched.snapshot().state == "queued"


def test_one_lost_message_is_sent_again_though_the_queue_is_never_empty(site):
    occupy_the_worker()
    for number in range(10):
        echo.delay(number)
    with faults.losing_messages(site):
        lost = record.delay("lost")
    faults.leases_pass(site, 0.4)
    gated.delay("later")
    for number in range(10):
        echo.delay(number)
    probe.release("busy")
    assert probe.noted("sent") == [lost.id]
    assert site.queue_length() > 1
    probe.release("later")
    assert lost.get(PATIENCE) == "lost"


def test_nothing_is_sent_again_until_a_live_worker_tracks_the_task_and_serves_its_queue(bare):
    bare.start_worker(concurrency=1, prelude=without_the_new_task)
    with faults.losing_messages(bare):
        unknown, unserved = newly_deployed.delay(), echo.apply_async([1], queue="reports")
    lost = faults.round_of_resending(bare, "celery")
    reaches(lost, "success")
    assert probe.notes("sent") == [lost.id]
    assert bare.queue_length("reports") == 0
    bare.workers[0].kill()
    bare.start_worker("--queues", "celery,reports", concurrency=1)
    assert (unknown.get(PATIENCE), unserved.get(PATIENCE)) == ("ran", 1)
