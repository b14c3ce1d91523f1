"""A message for every worker has no row, since a row is claimed by one."""

import pytest
from kombu import Exchange, Queue
from kombu.common import Broadcast

from tests.matrix.conftest import site_on, together
from tests.support import app, probe, task, until, vega
from tests.support.stock import echo

NEWS = "news"


@task(bind=True)
def reload(self, name):
    probe.note(name, self.request.hostname)


@task(bind=True)
def routed(self, name):
    probe.note(name, self.request.hostname)


@task(bind=True, tracked=False)
def by_name(self, name):
    probe.note(name, self.request.hostname)


@task(bind=True, tracked=False)
def plain(self):
    probe.note("listening", self.request.hostname)


@task(key="reload")
def keyed():
    pass


def queues(site):
    """Celery does not declare a `Broadcast` when it sends, and on Redis it then reaches nobody, tracked or not.

    There, any queue of a fanout exchange is heard by all of its workers.
    """
    news = Queue(NEWS, Exchange(NEWS, type="fanout")) if site.redis else Broadcast(NEWS)
    return [Queue(site.queue, Exchange(site.queue), site.queue), news]


@pytest.fixture(scope="module", params=[together(NEWS, it, value=it) for it in ("redis", "rabbitmq")])
def _shared_site(request, tmp_path_factory):
    with site_on(request.param, request, tmp_path_factory.mktemp(NEWS)) as site:
        site.configure(task_queues=queues(site), task_routes={routed.name: {"queue": NEWS}}, vega_track=[by_name.name])
        for _ in range(2):
            site.start_worker(concurrency=1, task_queues=queues(site))
        # On Redis a worker subscribes a moment after it says that it is ready.
        until(lambda: plain.apply_async(queue=NEWS) and len(set(probe.notes("listening"))) == 2)
        yield site


def rows():
    return {it.id for it in vega.find(limit=None)}


class Aside:
    def route(self, options, *_):
        return {**options, "queue": Broadcast("aside")}


CALLS = {
    "queue": lambda name: reload.apply_async([name], queue=NEWS),
    "route": lambda name: routed.delay(name),
    "vega_track": lambda name: by_name.apply_async([name], queue=NEWS),
    "countdown": lambda name: reload.apply_async([name], queue=NEWS, countdown=0.2),
    "send_task": lambda name: app.send_task(reload.name, [name], queue=NEWS),
    "send_task with a countdown": lambda name: app.send_task(routed.name, [name], countdown=0.2),
}
REFUSED = {
    "key": lambda: reload.apply_async(["refused"], queue=NEWS, key="one"),
    "key, with a router's own queue": lambda: reload.apply_async(["refused"], router=Aside(), key="one"),
    "key, with the call's own queue": lambda: reload.apply_async(["refused"], queue=Broadcast("aside"), key="one"),
    "the decorator's key": lambda: keyed.apply_async(queue=NEWS),
    "branch": lambda: vega.wait_all([echo.s(), reload.s("refused").set(queue=NEWS)]),
    "routed branch": lambda: vega.wait_all([echo.s(), routed.s("refused")]),
    "branch that a router sends to a queue of its own": lambda: vega.wait_all(
        [reload.s("refused").set(router=Aside())]
    ),
    "wide map": lambda: vega.map(routed, ["refused"] * 200),
}


@pytest.mark.parametrize("how", CALLS)
def test_it_runs_on_every_worker_and_has_no_row(site, how):
    before = rows()
    CALLS[how](how)
    assert sorted(probe.noted(how, times=2)) == [it.hostname() for it in site.workers]
    assert rows() == before


@pytest.mark.parametrize("what", REFUSED)
def test_what_needs_a_row_is_refused(site, what):
    before = rows()
    with pytest.raises(ValueError, match=r"(?i)broadcast"):
        REFUSED[what]()
    assert rows() == before


def test_after_is_refused(site):
    first = echo.delay()
    before = rows()
    with pytest.raises(ValueError, match=r"(?i)broadcast"):
        reload.apply_async(["refused"], queue=NEWS, after=first)
    assert rows() == before
