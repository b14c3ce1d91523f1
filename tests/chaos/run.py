"""Starts servers and workers on loopback, feeds them under faults, lets them finish, and judges the result."""

import logging
import random
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass

from tests.chaos import bodies, verdict
from tests.chaos.caller import OWING, Caller
from tests.chaos.faults import Saboteur
from tests.chaos.flow import Pauser
from tests.chaos.record import Record
from tests.chaos.workflows import bodies as workflow_bodies
from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.sites import Site, served_conf

MOST_OPEN_TASKS = 4000
MOST_UNSTARTED_ROOTS = 150
"""Each stands for tens of tasks that are not yet counted."""


@dataclass
class Report:
    problems: list
    states: Counter
    faults: Counter
    work: dict
    workflows: dict
    runs: int
    recovered: int
    cancels: int
    resumes: int
    seconds: float

    def summary(self):
        """The first few problems of each rule, and how many each has."""
        counts, lines = Counter(), []
        for problem in self.problems:
            rule = problem.partition(":")[0]
            counts[rule] += 1
            lines += [problem] * (counts[rule] <= 3)
        return "\n".join([*lines, f"{len(self.problems)} problems {dict(counts) or ''}"])


def run(
    folder,
    *,
    seed,
    tasks,
    faults,
    workflows=30,
    only_workflows=False,
    pause=1.5,
    lease=4,
    limit=3600,
    quiet_limit=120,
    mutant=None,
    say=print,
):
    """Goes on until there have been `tasks` tasks and `faults` faults, of every kind, for `limit` seconds at most."""
    logging.getLogger("vega_celery").setLevel(logging.ERROR)
    began = time.monotonic()
    with ExitStack() as stack:
        site = _open_site(stack, folder, lease)
        proxy = stack.enter_context(closing(Proxy(site.postgres.port)))
        saboteur = Saboteur(site, proxy, random.Random(-seed), pause, mutant)
        caller = Caller(site, random.Random(seed), lease)
        pauser = Pauser(site, random.Random(seed))
        saboteur.start()
        pauser.start()
        try:
            written = said = 0
            while (written < tasks or len(saboteur.faults) < faults or saboteur.unmet) and saboteur.is_alive():
                if time.monotonic() - began > limit:
                    break
                written, unfinished = caller.look()
                has_room = not only_workflows and unfinished < min(MOST_OPEN_TASKS, tasks / 3)
                if has_room and caller.unstarted_roots() < MOST_UNSTARTED_ROOTS:
                    caller.act()
                caller.workflows.top_up(workflows)
                caller.attend()
                time.sleep(0.3)
                if time.monotonic() - said > 20:
                    said = time.monotonic()
                    say(f"{said - began:5.0f} s: {written} tasks, {unfinished} open, {len(saboteur.faults)} faults")
        finally:
            pauser.done.set()
            saboteur.finish()
        pauser.finish()
        _let_finish(caller, saboteur, quiet_limit)
        record = Record(site, caller, saboteur.faults + saboteur.exits, pauser.pauses)
        problems = [*saboteur.problems, *verdict.problems(record)]
        if len(record.rows) < tasks or len(saboteur.faults) < faults or saboteur.unmet:
            done = f"{len(record.rows)} tasks and {len(saboteur.faults)} faults"
            problems.append(f"size: the time ran out after {done}; kinds not met: {sorted(saboteur.unmet)}")
        if problems:
            record.save(problems)
        return Report(
            problems,
            Counter(row.state for row in record.rows.values()),
            Counter(fault.kind for fault in saboteur.faults),
            verdict.work_met(record),
            verdict.workflows_met(record),
            sum(map(len, record.runs.values())),
            sum(row.recoveries for row in record.rows.values()),
            len(caller.cancels),
            len(caller.resumed),
            time.monotonic() - began,
        )


def _open_site(stack, folder, lease):
    """The result backend has a Redis of its own, which no fault touches: Celery counts a chord's members there."""
    kinds = servers.Postgres, servers.Redis, servers.Redis
    postgres, redis, results = (stack.enter_context(closing(kind())).start() for kind in kinds)
    conf = {**served_conf(postgres.url, redis.url), "result_backend": results.url, "vega_lease_seconds": lease}
    site = stack.enter_context(closing(Site(folder, [bodies.__name__, workflow_bodies.__name__], conf)))
    site.postgres, site.redis = postgres, redis
    site.activate()
    site.vega.migrate()
    return site


def _let_finish(caller, saboteur, quiet_limit):
    """Until all has ended and nothing is owed, or nothing has changed for `quiet_limit` seconds past any back-off."""
    last, changed_at = None, time.monotonic()
    while time.monotonic() - changed_at < quiet_limit:
        if not (now := caller.look(OWING))[1] and not caller.workflows.followed and not caller.flow_left():
            break
        if now != last or caller.is_backing_off():
            last, changed_at = now, time.monotonic()
        caller.attend()
        saboteur.supervise()
        time.sleep(0.5)
