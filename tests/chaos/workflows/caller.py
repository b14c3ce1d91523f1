"""Starts workflows, decides their promises, cancels some as they run, and resumes what has failed."""

import time
from contextlib import suppress
from functools import partial

from sqlalchemy import NullPool

from tests.chaos import flow
from tests.chaos.workflows import bodies, workload
from vega_celery import NotResumable
from vega_celery.runtime.outages import through_outage

MOST_RESUMES = 2


class WorkflowCaller:
    def __init__(self, site, random):
        self.site, self.random = site, random
        self.roots = {}  # by path, which is the id of the first run
        self.runs = {}  # by a root's path, the ids of its runs
        self.cancels = {}  # by a run's id, when the call had returned
        self.decisions = {}  # by a promise's name, when the first decision had returned
        self.second_winners = []  # the promises that a later decision claimed to have decided
        self.followed = {}  # by a run's id, its spec: the runs that may yet be cancelled or resumed
        self._undecided = {}
        self._engine = site.engine(poolclass=NullPool)

    def top_up(self, count):
        """Starts workflows until that many are under way."""
        while len(self.followed) < count:
            self._start()

    def _start(self):
        path = f"w{len(self.roots)}"
        spec = workload.root(self.random, path, len(self.roots))
        for promise in (it for it in workload.walk(spec) if it["kind"] == "promise"):
            self._undecided[promise["path"]] = promise
            if promise["is_early"]:
                self._decide(promise["path"])
        options = {"task_id": path, "key": spec["key"], **flow.for_workflow(self.random)}
        through_outage(lambda: bodies.signature(spec).apply_async(**options))
        self.roots[path], self.runs[path], self.followed[path] = spec, [path], spec

    def attend(self):
        """A promise gets its row just before it is waited for, so its decision races the park and the timeout."""
        for (name,) in self._sql("SELECT label FROM vega_tasks WHERE name = 'vega.promise' AND finished_at IS NULL"):
            if (name := bytes(name).decode()) in self._undecided:
                self._decide(name)
        failed = "SELECT id FROM vega_tasks WHERE name = :name AND state = 'error' AND resumed_id IS NULL"
        for (undo_id,) in self._sql(failed, name=bodies.as_undo.name):
            self._resume(undo_id)
        for run in self._sql("SELECT id, state, calls FROM vega_tasks WHERE id = ANY(:ids)", ids=list(self.followed)):
            self._follow(run, self.followed[run.id])

    def _follow(self, run, spec):
        """A resume is tried at once, while the undos are still under way."""
        runs = self.runs[spec["path"]]
        if run.state == "success" or (run.state in ("error", "cancelled") and len(runs) > MOST_RESUMES):
            del self.followed[run.id]
        elif run.state in ("error", "cancelled"):
            with suppress(NotResumable):
                runs.append(self._resume(run.id))
                self.followed[runs[-1]] = self.followed.pop(run.id)
        elif spec["cancel_at"] and (run.calls or 0) >= spec["cancel_at"] and self.cancels.keys().isdisjoint(runs):
            through_outage(lambda: self.site.vega.handle(run.id).cancel())
            self.cancels[run.id] = time.time()

    def _resume(self, task_id):
        return through_outage(lambda: self.site.vega.handle(task_id).resume()).id

    def _decide(self, name):
        """One decision is rolled back before the one that counts, and one comes too late."""
        spec = self._undecided.pop(name)

        def decide():
            promise = self.site.vega.promise(name)
            return promise.reject(bodies.Broken(name)) if spec["rejects"] else promise.resolve([name])

        def rival():
            return self.site.vega.promise(name).resolve(["a rival"])

        if spec["in_transaction"]:
            through_outage(partial(self._in_transaction, rival, commits=False))
            through_outage(partial(self._in_transaction, decide, commits=True))
        else:
            through_outage(decide)
        self.decisions[name] = time.time()
        if self.random.random() < 0.3 and through_outage(rival):
            self.second_winners.append(name)

    def _in_transaction(self, decide, commits):
        with self._engine.connect() as connection, connection.begin() as transaction:
            with self.site.vega.transaction(connection):
                decide()
            if not commits:
                transaction.rollback()

    def _sql(self, statement, **parameters):
        return through_outage(lambda: self.site.sql(statement, **parameters))
