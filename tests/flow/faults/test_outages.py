"""A killed worker, a flushed broker or a restarted database leaks no place, stalls no key and lets no burst through."""

from tests.flow.floor import HELD, assert_within, claim_times, state
from tests.support import PATIENCE, faults, probe, reaches, until, vega
from tests.support.joined import WIDE
from tests.support.stock import die, echo, gated, record

CONF = {"vega_lease_seconds": 1}
COUNT, PERIOD = 4, 0.3
LIMIT = {"throttle": "4/300ms", "throttle_key": "limit"}


def backlogs(gate="gate"):
    """Two tenants under one throttle, and one with none. Every task waits for the gate."""
    options = [{**LIMIT, "fair_key": "a"}, {**LIMIT, "fair_key": "b"}, {"fair_key": "c"}]
    return [vega.wait_all([gated.s(gate)] * 8, **it) for it in options]


def assert_worked_off(site, joins):
    assert [len(join.get(PATIENCE)) for join in joins] == [8] * 3
    assert_within(claim_times(site, "limit"), COUNT, PERIOD)


def assert_all_places_are_free(processes):
    """With more tasks than one worker can prefetch."""
    join = vega.wait_all([gated.s("places")] * 6 * processes, fair_key="c")
    probe.noted("places", processes)
    probe.release("places")
    join.get(PATIENCE)


def test_a_worker_is_killed_with_tasks_and_messages_and_two_others_go_on(bare):
    doomed = bare.start_worker(concurrency=2)
    joins = backlogs()
    probe.noted("gate", 2)
    until(lambda: bare.sql("SELECT 1 FROM vega_tasks WHERE state = 'queued' AND worker_id IS NOT NULL"))
    doomed.kill()
    probe.release("gate")
    others = [bare.start_worker(concurrency=1, wait=False) for _ in range(2)]
    assert_worked_off(bare, joins)
    assert bare.sql("SELECT count(*) FROM vega_events WHERE reason = 'recovered'") == [(2,)]
    for worker in others:
        worker.wait_until_ready()
    assert_all_places_are_free(2)


def test_work_goes_on_within_the_limit_after_flushes_of_the_broker_and_killed_processes(bare):
    joins = backlogs()
    assert len(bare.take_messages()) == 1
    throttled = [record.apply_async([number], **LIMIT) for number in range(6)]
    bare.take_messages()
    bare.start_worker(concurrency=2, prelude=faults.instrument)
    probe.noted("gate", 2)
    bare.take_messages()
    dying = die.apply_async(["die", 2], **LIMIT, fair_key="a")
    probe.release("gate")
    assert [handle.get(PATIENCE) for handle in (*throttled, dying)] == [*range(6), "die"]
    assert_worked_off(bare, joins)
    assert (len(claim_times(bare, "limit")), len(probe.notes("gate"))) == (16 + 6 + 3, 24)
    assert_all_places_are_free(2)


def test_a_pause_holds_a_worker_that_starts_later_and_what_it_recovers_or_sends_again(bare):
    doomed = bare.start_worker(concurrency=1)
    lost = gated.delay("gate")
    probe.noted("gate")
    doomed.kill()
    with faults.losing_messages(bare):
        flushed, flushed_map = record.delay("flushed"), vega.map(record, range(WIDE))
    sent = record.delay("sent")
    vega.pause("celery")
    bare.start_worker(concurrency=2)
    reaches(lost, HELD), reaches(sent, HELD)
    faults.leases_pass(bare, 1)
    assert (probe.notes("record"), probe.notes("gate")) == ([], [1])
    probe.release("gate")
    vega.unpause("celery")
    assert [it.get(PATIENCE) for it in (lost, flushed, sent, flushed_map)] == [
        "gate",
        "flushed",
        "sent",
        [*range(WIDE)],
    ]
    assert len(probe.notes("record")) == WIDE + 2


def test_the_database_is_restarted_and_the_broker_is_flushed_meanwhile(own_servers):
    site = own_servers
    site.start_worker("--queues", "celery,other", concurrency=2)
    echo.apply_async(throttle="1/h").get(PATIENCE)
    vega.pause("other")
    throttled, paused = echo.apply_async(throttle="1/h"), echo.apply_async(queue="other")
    joins = backlogs()
    probe.noted("gate", 2)
    site.postgres.stop()
    with site.redis.client() as redis:
        redis.flushall()
    probe.release("gate")
    site.postgres.start()
    assert_worked_off(site, joins)
    assert (state(throttled), state(paused)) == (HELD, HELD)
    vega.unpause("other")
    paused.get(PATIENCE)
    assert_all_places_are_free(2)


def test_a_busy_worker_that_has_prefetched_a_throttles_messages_does_not_stall_it(bare):
    # The heartbeat's own look at prefetched messages comes after the test has given up.
    bare.configure(vega_lease_seconds=600)
    bare.start_worker(concurrency=1)
    gated.delay("long")
    probe.noted("long")
    handles = [echo.apply_async([number], throttle="1/100ms") for number in range(8)]
    until(lambda: bare.sql("SELECT 1 FROM vega_tasks WHERE id = :id AND worker_id IS NOT NULL", id=handles[0].id))
    bare.start_worker(concurrency=1)
    until(lambda: sum(handle.ready() for handle in handles) >= 3, "those that the busy worker has no room for")
    probe.release("long")
    assert [handle.get(PATIENCE) for handle in handles] == list(range(8))
