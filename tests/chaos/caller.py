"""Starts, cancels and resumes the work."""

import time
from contextlib import suppress
from random import Random

from celery.result import denied_join_result

from tests.chaos import bodies, flow, workload
from tests.chaos.workflows.caller import WorkflowCaller
from vega_celery import NotResumable, UnknownTask
from vega_celery.runtime.outages import through_outage

UNFINISHED = "finished_at IS NULL"
OWING = f"{UNFINISHED} OR report_at IS NOT NULL OR (compensates AND state <> 'success')"
_UNSTARTED = "(sent_at IS NOT NULL OR id IN (SELECT task_id FROM vega_waiters))"
_FLOW_TABLES = ("vega_waiters", "vega_lines", "vega_turns", "vega_throttles")


class Caller:
    """Like an application: it tries again, under the same id, when the database is down."""

    def __init__(self, site, random, lease):
        self.site, self.random, self.lease = site, random, lease
        self.roots, self.canvases, self.resumed = {}, {}, set()
        self.cancels = {}  # by id, when the call had returned
        self._to_cancel_midway = []
        self._seed = random.random()
        self.workflows = WorkflowCaller(site, Random(self._seed))

    def look(self, open_if=UNFINISHED):
        """How many tasks there are, and how many of them are open."""
        return self._sql(f"SELECT count(*), count(*) FILTER (WHERE {open_if}) FROM vega_tasks")[0]

    def is_backing_off(self):
        """Whether a message that was lost again and again is not yet due to be sent once more."""
        waits = "SELECT 1 FROM {} WHERE sent_at + backoff > date_part('epoch', clock_timestamp())"
        return any(self._sql(waits.format(table)) for table in ("vega_tasks", "vega_parcels"))

    def flow_left(self):
        """How many rows each of flow control's tables has, if any."""
        sizes = {table: self._sql(f"SELECT count(*) FROM {table}")[0][0] for table in _FLOW_TABLES}
        return {table: size for table, size in sizes.items() if size}

    def unstarted_roots(self):
        return self._sql(f"SELECT count(*) FROM vega_tasks WHERE {_UNSTARTED} AND parent_id IS NULL")[0][0]

    def act(self):
        for _ in range(20):
            self._start(workload.root(self.random, len(self.roots) + len(self.canvases), self.lease))
        # A large map that is cancelled at once is never written.
        recent = [it for it in list(self.roots)[-60:] if "is_cancelled_midway" not in self.roots[it]]
        for task_id in self.random.sample(recent, 2):
            self._cancel(task_id)
        if self.random.random() < 0.5:
            stages = self.random.choice(list(self.canvases.values())[-6:])["stages"]
            with suppress(UnknownTask):
                self._cancel(self.random.choice(self.random.choice(stages))["path"])
        for task_id in self.random.sample(list(self.roots)[-300:], 5):
            with suppress(NotResumable):
                through_outage(lambda task_id=task_id: self.site.vega.handle(task_id).resume())
                self.resumed.add(task_id)

    def attend(self):
        """Attends to the workflows, and cancels the large maps that ask for it as soon as their join is seen."""
        self.workflows.attend()
        for task_id in list(self._to_cancel_midway):
            if self._sql("SELECT 1 FROM vega_tasks WHERE parent_id = :id", id=task_id):
                self._cancel(task_id)
                self._to_cancel_midway.remove(task_id)

    def _start(self, spec):
        path = spec["path"]
        flow.add_to_tree(Random(f"{self._seed} {path}"), spec)
        # This keeps Celery from subscribing to each result, which nobody would read.
        with denied_join_result():
            if "stages" in spec:
                through_outage(lambda: bodies.native_canvas(spec).apply_async())
            else:
                through_outage(lambda: bodies.signature(spec).apply_async(task_id=path, **spec.get("flow", {})))
        (self.canvases if "stages" in spec else self.roots)[path] = spec
        if spec.get("is_cancelled_midway"):
            self._to_cancel_midway.append(path)

    def _cancel(self, task_id):
        through_outage(lambda: self.site.vega.handle(task_id).cancel())
        self.cancels.setdefault(task_id, time.time())

    def _sql(self, statement, **parameters):
        return through_outage(lambda: self.site.sql(statement, **parameters))
