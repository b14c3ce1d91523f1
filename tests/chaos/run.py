"""Starts servers and workers on loopback, feeds them under faults, lets them finish, and judges the result."""

import logging
import random
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass

from tests.chaos import bodies, workload
from tests.chaos.faults import Saboteur
from tests.chaos.verdict import Verdict
from tests.support import servers
from tests.support.sites import Site, served_conf
from vega_celery import NotResumable
from vega_celery.runtime.persisting import persist

MOST_OPEN_TASKS = 4000
UNFINISHED = "FROM vega_tasks WHERE finished_at IS NULL"


@dataclass
class Report:
    problems: list
    states: Counter
    faults: Counter
    runs: int
    recovered: int
    cancels: int
    resumes: int
    seconds: float


def run(folder, *, seed, tasks, faults, pause=1.5, lease=4, limit=3600, quiet_limit=120, mutant=None, say=print):
    """Goes on until there have been `tasks` tasks and `faults` faults, for `limit` seconds at most."""
    logging.getLogger("vega_celery").setLevel(logging.ERROR)
    began = time.monotonic()
    with ExitStack() as stack:
        postgres = stack.enter_context(closing(servers.Postgres())).start()
        redis = stack.enter_context(closing(servers.Redis())).start()
        conf = {**served_conf(postgres.url, redis.url), "vega_lease_seconds": lease}
        site = stack.enter_context(closing(Site(folder, [bodies.__name__], conf)))
        site.postgres, site.redis = postgres, redis
        site.activate()
        site.vega.migrate()
        saboteur, caller = Saboteur(site, random.Random(-seed), pause, mutant), Caller(site, random.Random(seed), lease)
        saboteur.start()
        try:
            written = said = 0
            while (written < tasks or len(saboteur.faults) < faults) and saboteur.is_alive():
                if time.monotonic() - began > limit:
                    break
                written, unfinished = caller.look()
                if unfinished < min(MOST_OPEN_TASKS, tasks / 3):
                    caller.act()
                else:
                    time.sleep(0.2)
                if time.monotonic() - said > 20:
                    said = time.monotonic()
                    say(f"{said - began:5.0f} s: {written} tasks, {unfinished} open, {len(saboteur.faults)} faults")
        finally:
            saboteur.finish()
        _let_finish(caller, saboteur, quiet_limit)
        verdict = Verdict(site, caller.roots, caller.cancels, saboteur.faults + saboteur.exits)
        problems = list(verdict.problems())
        if len(verdict.rows) < tasks or len(saboteur.faults) < faults:
            problems.append(f"the time ran out after {len(verdict.rows)} tasks and {len(saboteur.faults)} faults")
        return Report(
            problems,
            Counter(row.state for row in verdict.rows.values()),
            Counter(fault.kind for fault in saboteur.faults),
            sum(map(len, verdict.runs.values())),
            sum(event.reason in ("recovered", "requeued") for events in verdict.events.values() for event in events),
            len(caller.cancels),
            len(caller.resumed),
            time.monotonic() - began,
        )


def _let_finish(caller, saboteur, quiet_limit):
    """Until all has ended, or nothing has changed for `quiet_limit` seconds."""
    last, changed_at = None, time.monotonic()
    while (now := caller.look())[1] and time.monotonic() - changed_at < quiet_limit:
        if now != last:
            last, changed_at = now, time.monotonic()
        saboteur.replace_exited()
        time.sleep(0.5)


class Caller:
    """Like an application: it tries again, under the same id, when the database is down."""

    def __init__(self, site, random, lease):
        self.site, self.random, self.lease = site, random, lease
        self.roots, self.cancels, self.resumed = {}, {}, set()

    def look(self):
        return persist(lambda: self.site.sql(f"SELECT count(*), (SELECT count(*) {UNFINISHED}) FROM vega_tasks"))[0]

    def act(self):
        for _ in range(20):
            spec = workload.root(self.random, len(self.roots), self.lease)
            persist(lambda spec=spec: bodies.signature(spec).apply_async(task_id=spec["path"]))
            self.roots[spec["path"]] = spec
        for task_id in self.random.sample(list(self.roots)[-60:], 2):
            persist(lambda task_id=task_id: self.site.vega.handle(task_id).cancel())
            self.cancels.setdefault(task_id, time.time())
        for task_id in self.random.sample(list(self.roots)[-300:], 5):
            try:
                persist(lambda task_id=task_id: self.site.vega.handle(task_id).resume())
            except NotResumable:
                continue
            self.resumed.add(task_id)
        time.sleep(0.3)
