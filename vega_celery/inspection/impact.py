"""How many tasks a cancel or a resume would touch, as things stand."""

from dataclasses import dataclass

from vega_celery.lifecycle.states import ACTIVE, FINAL, State
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import causes


@dataclass(frozen=True)
class Cancel:
    running: int
    waiting: int
    dependents: int
    """Tasks outside the subtree that wait directly for one inside it."""


@dataclass(frozen=True)
class Resume:
    again: int
    reused: int
    unfinished: int


def of_cancel(runtime: Runtime, task_id: str) -> Cancel:
    groups = causes.subtree_tally(runtime.database, task_id, spared=False)
    live = [it for it in groups if it.state not in FINAL and it.reason is None]
    running = sum(it.tasks for it in live if it.state in ACTIVE)
    linked = {it.id for it in live if it.id is not None}
    dependents = causes.waiters(runtime.database, linked) - linked
    return Cancel(running, sum(it.tasks for it in live) - running, len(dependents))


def of_resume(runtime: Runtime, task_id: str) -> Resume:
    groups = causes.subtree_tally(runtime.database, task_id, spared=True)
    reused = sum(it.tasks for it in groups if it.state == State.SUCCESS and not it.spent)
    unfinished = sum(it.tasks for it in groups if it.state not in FINAL)
    return Resume(sum(it.tasks for it in groups) - reused - unfinished, reused, unfinished)
