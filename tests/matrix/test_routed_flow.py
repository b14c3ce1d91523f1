"""Flow control, where an exchange gives a message to another queue than its row names."""

from kombu import Exchange, Queue

from tests.support import PATIENCE, app, probe, reaches, vega
from tests.support.stock import record

HELD = "parked:coordinator"


def test_a_worker_of_two_queues_holds_only_what_comes_from_the_paused_one(on_both):
    site, added = on_both, f"{on_both.queue}-added"
    exchange = Exchange(f"{site.queue}-events", type="topic")
    site.start_worker(concurrency=1)
    assert app.control.add_consumer(added, reply=True, limit=1, timeout=PATIENCE)
    with app.connection_for_write() as connection:
        for queue in (site.queue, added):
            Queue(queue, exchange, f"to.{queue}")(connection.default_channel).declare()

    for paused, other in ((site.queue, added), (added, site.queue)):
        vega.pause(paused)
        held, free = (record.apply_async([it], exchange=exchange, routing_key=f"to.{it}") for it in (paused, other))
        assert free.get(PATIENCE) == other
        reaches(held, HELD)
        assert (held.snapshot().queue, held.snapshot().attempt) == (paused, 0)
        vega.unpause(paused)
        assert held.get(PATIENCE) == paused
    assert probe.notes("record") == [added, site.queue, site.queue, added]


def test_a_worker_releases_the_tasks_of_a_queue_that_has_none_and_whose_messages_reach_its_own(on_rabbitmq):
    site, unserved = on_rabbitmq, f"{on_rabbitmq.queue}-unserved"
    exchange = Exchange(f"{site.queue}-events", type="topic")
    site.configure(task_queues=[Queue(unserved, exchange, "order.*"), Queue(site.queue, exchange, "#")])
    site.start_worker("--queues", site.queue, concurrency=1)
    route = {"queue": unserved, "exchange": exchange, "routing_key": "order.paid"}
    handles = [
        record.apply_async([number], **route, **options)
        for options in ({"throttle": "1/100ms"}, {"fair_key": "acme"})
        for number in range(5)
    ]
    assert [handle.get(PATIENCE) for handle in handles] == [*range(5)] * 2
    assert {handle.snapshot().queue for handle in handles} == {unserved}
