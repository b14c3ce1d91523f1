"""A worker that has lost its connection to the broker."""

import threading
from contextlib import closing
from urllib.parse import urlsplit

from kombu.common import QoS

from tests.support import PATIENCE, probe, until
from tests.support.proxy import Proxy
from tests.support.stock import echo, gated


def note_who_sets_the_prefetch_count():
    original = QoS.set

    def noting(qos, count):
        probe.note("prefetch", [count, threading.current_thread() is threading.main_thread()])
        return original(qos, count)

    QoS.set = noting


def test_only_the_consumers_thread_restores_the_prefetch_count_of_a_threads_pool(on_rabbitmq):
    """A second thread on the consumer's socket can stop the worker for good."""
    url = on_rabbitmq.conf["broker_url"]
    port = urlsplit(url).port
    with closing(Proxy(port)) as proxy:
        both = f"{url.replace(f':{port}', f':{proxy.port}')};{url}"
        on_rabbitmq.start_worker(
            pool="threads", concurrency=2, prelude=note_who_sets_the_prefetch_count, broker_url=both
        )
        running = gated.delay("gate")
        probe.noted("gate")

    def counts():
        return [count for count, _ in probe.notes("prefetch")]

    until(lambda: 4 in counts(), "the reduced count")
    until(lambda: echo.delay(True).get(PATIENCE) and counts()[-1] == 8, "the restored count")
    probe.release("gate")
    running.get(PATIENCE)
    assert all(is_main for _, is_main in probe.notes("prefetch"))
