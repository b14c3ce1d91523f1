"""A pause holds what an exchange routes by a binding that only the broker knows."""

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
