"""A site in which the test is the broker, the workers and the clock."""

from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from celery import Celery
from kombu import Producer

from tests.support import by_hand, vega
from vega_celery.calls import pausing
from vega_celery.lifecycle.drafts import Draft, new_id
from vega_celery.runtime import codec
from vega_celery.runtime.broker.messages import VegaHeader
from vega_celery.settle import attempts
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import parcels, schema, workers
from vega_celery.store.claims import Claimant
from vega_celery.worker import adopting, claiming
from vega_celery.worker.upkeep import flow

HOUR = 3601
"""Seconds after which a rate such as "3/h" has its whole count again."""
HELD = "parked:coordinator"
FLOW_TABLES = ("pauses", "waiters", "lines", "turns", "throttles", "passes", "claim_log", "last_claims")


class Message(NamedTuple):
    id: str
    queue: str
    headers: dict[str, Any]
    body: Any

    @property
    def stamp(self):
        return VegaHeader.of(self.headers)


def ids(handles):
    return [handle.id for handle in handles]


def flat(lists):
    return [item for items in lists for item in items]


def state(handle):
    return str(handle.snapshot().state)


def retry(claimed, countdown=None):
    return by_hand.end(claimed, Ending(How.RETRIES, retry=Draft("", claimed.id, delay=countdown)))


def lose(claimed):
    """As upkeep does for the claim of a process that has died."""
    return by_hand.end(claimed, Ending(How.LOST, codec.encode_error(OSError("lost"), "json"), by_body=False))


class Floor:
    def __init__(self, site):
        self.site = site
        self.messages = []
        self.queues = ()
        self.bindings = {}
        self.is_postgres, self.sql = site.is_postgres, site.sql

    @contextmanager
    def as_broker(self):
        """Keeps what is published in `messages`. No parcel is under way, so a pause need not wait for one."""

        def publish(producer, body, headers=None, routing_key=None, **options):
            if "task" in (headers or ()):
                self.messages.append(Message(headers["id"], self.bindings.get(routing_key, routing_key), headers, body))

        with mock.patch.object(Producer, "publish", publish), mock.patch.object(pausing, "PARCEL_SECONDS", 0):
            yield self

    def staff(self, processes=1, queues=("celery",), name=by_hand.WORKER_ID):
        """Enters a worker whose lease does not run out during a test. `upkeep` serves its queues."""
        self.queues = (*queues, "")
        workers.beat(vega.runtime.database, name, name, queues, size=processes)
        self.sql("UPDATE vega_workers SET expires_at = expires_at + 86400 WHERE id = :name", name=name)

    @property
    def out(self):
        """The ids of the messages in the broker, oldest first."""
        return [message.id for message in self.messages]

    def take(self, handle=None):
        """Removes the task's message from the broker, or else the oldest."""
        return self.messages.pop(0 if handle is None else self.out.index(handle.id))

    def deliver(self, message):
        """What a pool process does with the message. Gives the claims that it gets."""
        runtime, stamp = vega.runtime, message.stamp
        by = Claimant(f"{new_id()}/1", by_hand.WORKER_ID, by_hand.WORKER_ID, queue=message.queue)
        if stamp is None:
            args, kwargs, _ = message.body
            delivery = {"exchange": "", "routing_key": message.queue}
            request = {**message.headers, "args": args, "kwargs": kwargs, "delivery_info": delivery, "properties": {}}
            adopted = adopting.adopt(runtime, runtime.app.tasks[request["task"]], request, new_id())
            claimed = claiming._claim_adopted(runtime, message.id, adopted, by)
        elif stamp.join:
            return [claimed for claimed, _ in parcels.claim(runtime.database, message.id, stamp.stripe, 10**6, by)[0]]
        elif stamp.carries:
            claimed = runtime.apply(lambda work: attempts.claim_backup(work, message.id, by), [stamp.stripe])
        else:
            claimed = claiming._claim(runtime, message.id, stamp, by)
        return [claimed] if claimed else []

    def route(self, routing_key, queue):
        """As an exchange does, by a binding that the app does not know."""
        self.bindings[routing_key] = queue

    def claim(self, handle=None):
        [claimed] = self.deliver(self.take(handle))
        return claimed

    def is_refused(self, handle=None):
        return self.deliver(self.take(handle)) == []

    def upkeep(self, has_room=True):
        """Runs a worker's release job until it rests."""
        main = SimpleNamespace(runtime=vega.runtime, queues=self.queues, overlapping_queues=set(), has_room=has_room)
        releases = flow.Releases(main, roster=None)
        assert any(releases.release_due() != flow._SHORTEST_REST for _ in range(200)), "the release job never rests"

    def work(self, most=None):
        """Lets all that may begin succeed, in the broker's order. Gives the ids, in the order of their claims."""
        begun = []
        while most is None or len(begun) < most:
            if not self._served():
                self.upkeep()
            if not (served := self._served()):
                break
            self.messages.remove(served[0])
            for claimed in self.deliver(served[0]):
                begun.append(claimed.id)
                by_hand.succeed(claimed)
        return begun

    def _served(self):
        return [message for message in self.messages if message.queue in self.queues]

    def later(self, seconds=HOUR):
        """Lets time pass for the throttles, and for nothing else."""
        for table in ("vega_claim_log", "vega_last_claims"):
            self.sql(f"UPDATE {table} SET at = at - :seconds, until = until - :seconds", seconds=seconds)
        for table in ("vega_throttles", "vega_passes"):
            self.sql(f"UPDATE {table} SET at = at - :seconds", seconds=seconds)
        return self

    def hours(self, count):
        """What begins now, and after each of the next hours."""
        return [self.work(), *(self.later().work() for _ in range(count - 1))]

    def send_task(self, name, *args, **options):
        """Sends a message with no row, as a program without vega-celery does."""
        with Celery(broker="memory://", set_as_current=False) as plain:
            return plain.send_task(name, args, **options).id

    def column(self, name, task_ids):
        found = dict(self.sql(f"SELECT id, {name} FROM vega_tasks"))
        return [found[getattr(it, "id", it)] for it in task_ids]

    def states(self, handles):
        return self.column("state", handles)

    def branches(self, join):
        statement = "SELECT id FROM vega_tasks WHERE parent_id = :id AND branch IS NOT NULL ORDER BY branch"
        return [task_id for (task_id,) in self.sql(statement, id=join.id)]

    def leftovers(self):
        """The tables of flow control that have rows, and how many."""
        counts = {name: self.sql(f"SELECT count(*) FROM vega_{name}")[0][0] for name in FLOW_TABLES}
        return {name: count for name, count in counts.items() if count}

    def assert_lines_are_whole(self):
        """Each waiter is a parked task, and can be reached from a turn or a throttle."""
        lost = self.sql(
            "SELECT w.task_id FROM vega_waiters w WHERE NOT EXISTS ("
            " SELECT 1 FROM vega_tasks t, vega_lines l WHERE t.id = w.task_id AND t.state = :held"
            " AND l.id = w.line_id AND l.head <= w.seq"
            " AND l.waits_for IN (SELECT id FROM vega_turns UNION ALL SELECT id FROM vega_throttles))",
            held=HELD,
        )
        assert lost == []

    def empty(self):
        def delete(connection):
            for table in reversed(schema.metadata.sorted_tables):
                if table not in (schema.identity, schema.apps):
                    connection.execute(table.delete())

        vega.runtime.database.run(delete)


def claim_times(site, key):
    statement = (
        "SELECT e.at FROM vega_events e, vega_tasks t"
        " WHERE t.id = e.task_id AND t.throttle_key = :key AND e.what = 'running' ORDER BY e.at"
    )
    return [at for (at,) in site.sql(statement, key=key)]


def assert_within(times, count, period):
    assert min(later - earlier for earlier, later in zip(times, times[count:], strict=False)) >= period
