"""Writes a join's branches, and lets them start if its gate is open."""

from dataclasses import replace
from typing import Any

from vega_celery.keys import policies
from vega_celery.lifecycle.drafts import Borrowed, Draft, Entry, Kind, Lane, Phase, Policy, Role, Run, new_id
from vega_celery.lifecycle.errors import KeyHeld
from vega_celery.lifecycle.states import State
from vega_celery.settle import arming, forgetting, joining, stand_ins, writing
from vega_celery.settle.consequences import drain
from vega_celery.settle.work import Work
from vega_celery.signals import cascade
from vega_celery.store import branches, waits
from vega_celery.store.rows import Row
from vega_celery.store.waits import Why

ANSWERED_AT_THE_CALL = (Policy.SHARE, Policy.RAISE)


def build(work: Work, row: Row, draft: Draft, admit: bool) -> None:
    """Completes a row that was just written. A join is admitted first, so that branches are written queued."""
    work.building.add(row.id)
    if admit:
        work.to_admit.append(row)
        drain(work)
    if draft.reused is not None:
        for leftover in draft.leftovers:
            row.has_children = True
            build(work, writing.write(work, leftover, row), leftover, admit=True)
    elif draft.kind != Kind.TASK:
        for entry in draft.branches:
            add(work, row, entry)
        if draft.then:
            for step in draft.then:
                _require_unused_id(work, step)
            # A resume may have to give the steps a new value, and run them again.
            steps = writing.write_chain(work, draft.then, row, Role.THEN, keeps_payload=True)
            _build_nested(work, steps, draft.then)
        if row.doom_id is not None:
            cascade.sweep(work, row, row.doom_id)
        joining.widen(work, row, row.rule.max_parallel or 0)
    work.building.discard(row.id)
    joining.evaluate(work, row)


def add(work: Work, join: Row, entry: Entry) -> str | None:
    """Adds branches at the end. Returns the id that stands for a single one."""
    starts = joining.is_waiting(join) and join.rule.max_parallel is None
    if isinstance(entry, Run):
        join.has_children = True
        common = {**writing.position(join.id, join), **_inherited(join), "role": Role.BRANCH.value}
        branches.write_run(work, join, entry, common, queued=starts)
        join.total += len(entry.payloads)
        return None
    if isinstance(entry, Lane) and (existing := _existing(work, entry.steps[-1])):
        entry = Borrowed(entry.name, existing.id)  # as when a task is started again under its id
    if isinstance(entry, Lane) and entry.steps[0].key_policy in ANSWERED_AT_THE_CALL:
        entry = _answer(work, join, entry, starts)
    branch, join.total = join.total, join.total + 1
    if isinstance(entry, Borrowed):
        if forgetting.is_forgotten(work, work.row(entry.task_id, "branch")):
            raise ValueError(f"task {entry.task_id} cannot be a branch, since its result was forgotten")
        join.borrows = True
        wait = waits.add(work, join, Why.BRANCH, entry.task_id, branch, entry.name)
        if join.phase != Phase.GATED:
            arming.arm(work, join, [wait])
        return entry.task_id
    for step in entry.steps[:-1]:
        _require_unused_id(work, step)
    rows = writing.write_chain(
        work, entry.steps, join, Role.BRANCH, branch=branch, branch_name=entry.name, **_inherited(join)
    )
    _build_nested(work, rows, entry.steps)
    if starts:
        work.to_admit += rows
    drain(work)
    return rows[-1].id


def answer_conflict(work: Work, draft: Draft, parent: Row | None) -> Draft | Row:
    """For `share` and `raise`: the task to share, or the draft, which now only queues."""
    key, shares = draft.key or "", draft.key_policy == Policy.SHARE
    other = policies.rival(work, key, "", parent, draft.name if shares else None)
    if other is None:
        return replace(draft, key_policy=Policy.QUEUE.value)
    if not shares:
        raise KeyHeld(key, other.id)
    return other


def require_dependencies(work: Work, draft: Draft) -> None:
    known = work.rows(draft.after)
    for task_id in draft.after:
        if task_id not in known:
            work.row(task_id, "dependency")


def _answer(work: Work, join: Row, lane: Lane, starts: bool) -> Lane | Borrowed:
    draft = lane.steps[0]
    if len(lane.steps) > 1 or (not starts and join.doom_id is None):
        raise ValueError(
            f"on_conflict={draft.key_policy!r} is answered at the call, so {draft.name} must be able to start "
            "then: it cannot be in a chain, a nested join, or a join that waits to start"
        )
    if not starts:
        return Lane(lane.name, [replace(draft, key_policy=Policy.QUEUE.value)])
    answer = answer_conflict(work, draft, join)
    if isinstance(answer, Draft) and draft.key_policy == Policy.RAISE:
        return Lane(lane.name, [answer])
    if isinstance(answer, Draft):
        shared = replace(answer, id=answer.id or new_id())
        answer = writing.write(work, shared, None)
        work.transaction.lock([answer.stripe])
        build(work, answer, shared, admit=True)
    elif draft.continues:
        return Lane(lane.name, [stand_ins.follower(draft, answer, draft.id)])
    return Borrowed(lane.name, answer.id)


def _existing(work: Work, step: Draft) -> Row | None:
    row = None if step.has_new_id else work.find(step.id)
    if row is not None and row.is_new:
        raise ValueError(f"task_id {step.id!r} is given twice in this join")
    return row


def _require_unused_id(work: Work, step: Draft) -> None:
    if _existing(work, step) is not None:
        raise ValueError(f"task_id {step.id!r} exists, so it cannot be given to a step of a new join")


def _inherited(join: Row) -> dict[str, Any]:
    return {"backup_after": join.rule.backup_after, "keeps_payload": join.keeps_payload or join.compensates}


def _build_nested(work: Work, rows: list[Row], drafts: list[Draft]) -> None:
    for row, draft in zip(rows, drafts, strict=True):
        require_dependencies(work, draft)
        if row.kind != Kind.TASK or row.state is State.SUCCESS:
            build(work, row, draft, admit=False)
