"""Writes a join's branches, and lets them start if its gate is open."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any, NoReturn

from vega_celery.lifecycle.batches import Batches
from vega_celery.lifecycle.drafts import (
    ANSWERED_AT_THE_CALL,
    Borrowed,
    Branch,
    Draft,
    Entry,
    Kind,
    Phase,
    Policy,
    Role,
    Series,
    new_id,
)
from vega_celery.lifecycle.errors import KeyHeld, UnknownTask
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import admission, cascade, key_policies, placeholders, waiting, writing
from vega_celery.settle.joins import compensation, joining
from vega_celery.settle.step import drain
from vega_celery.store import branches, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork


def build(work: UnitOfWork, row: Row, draft: Draft, admit: bool) -> None:
    """Completes a row that was just written. A join is admitted first, so that branches are written queued."""
    work.building.add(row.id)
    if admit:
        _admit_now(work, [row])
    if draft.reused is not None:
        for leftover in draft.leftovers:
            row.has_children = True
            build(work, writing.write(work, leftover, row), leftover, admit=True)
    elif draft.kind != Kind.TASK:
        # What is held as possible clean-up must not look like an open block.
        batches = _in_batches(work, row, draft) if admit or row.role != Role.CHILD else None
        for entry in draft.branches if batches is None else batches.first:
            add(work, row, entry)
        if draft.then:
            for step in draft.then:
                _require_unused_id(work, step)
            # A resume may have to give the steps a new value, and run them again.
            steps = writing.write_chain(work, draft.then, row, Role.THEN, keeps_payload=True)
            _build_nested(work, steps, draft.then)
        if row.doom_id is not None:
            cascade.sweep(work, row, row.doom_id)
        if batches is None:
            joining.widen(work, row, row.rule.max_parallel or 0)
        else:
            _defer_writing(work, row, batches)
    work.building.discard(row.id)
    joining.evaluate(work, row)


def add(work: UnitOfWork, join: Row, entry: Entry) -> str | None:
    """Adds branches at the end. Returns the id that stands for a single one."""
    starts = _starts_branches(join)
    if isinstance(entry, Series):
        join.has_children = True
        common = {**writing.position(join.id, join), **_inherited(join), "role": Role.BRANCH.value, "app": join.app}
        branches.write_series(work, join, entry, common, queued=starts)
        join.total += len(entry.payloads)
        return None
    if isinstance(entry, Branch) and (existing := _existing(work, entry.steps[-1])):
        entry = Borrowed(entry.name, existing.id)  # as when a task is started again under its id
    is_answered = isinstance(entry, Branch) and entry.steps[0].key_policy in ANSWERED_AT_THE_CALL
    if isinstance(entry, Branch) and is_answered:
        entry = _answer(work, join, entry, starts)
    branch, join.total = join.total, join.total + 1
    if isinstance(entry, Borrowed):
        _require_lenders(work, join, [work.row(entry.task_id, "branch").id])
        join.borrows = True
        wait = waits.add(work, join, WaitKind.BRANCH, entry.task_id, branch, entry.name)
        if join.phase != Phase.GATED:
            waiting.arm(work, join, [wait])
        return entry.task_id
    for step in entry.steps[:-1]:
        _require_unused_id(work, step)
    rows = writing.write_chain(
        work, entry.steps, join, Role.BRANCH, branch=branch, branch_name=entry.name, **_inherited(join)
    )
    _build_nested(work, rows, entry.steps)
    if starts and is_answered:
        _admit_now(work, rows)  # the next branch's answer depends on it
    elif starts:
        work.to_admit += rows
    drain(work)
    return rows[-1].id


def add_batch(work: UnitOfWork, join: Row, entries: Iterable[Entry]) -> str | None:
    """To a join that exists, and may have been decided. Returns the id that stands for the last branch."""
    task_id, first = None, join.total
    work.building.add(join.id)
    for entry in entries:
        task_id = add(work, join, entry)
    work.building.discard(join.id)
    if join.doom_id is not None or (join.phase == Phase.DECIDED and not joining.lets_branches_start(join)):
        cascade.sweep(work, join, join.doom_id or join.id, losers_only=True, from_branch=first)
    joining.evaluate(work, join)
    return task_id


def seal(work: UnitOfWork, join: Row) -> None:
    """The last batch is written."""
    join.is_open = False
    if joining.is_waiting(join):
        joining.start_clock(work, join)
        joining.widen(work, join, 0 if join.next_branch else join.rule.max_parallel or 0)
        joining.evaluate(work, join)


def answer_conflict(work: UnitOfWork, draft: Draft, parent: Row | None) -> Draft | Row:
    """For `share` and `raise`: the task to share, or the draft, which now only queues."""
    key, shares = draft.key or "", draft.key_policy == Policy.SHARE
    other = key_policies.rival(work, key, parent, draft.name if shares else None)
    if other is None:
        return replace(draft, key_policy=Policy.QUEUE.value)
    if not shares:
        raise KeyHeld(key, other.id)
    return other


def require_dependencies(work: UnitOfWork, draft: Draft) -> None:
    known = work.rows(draft.after) if len(draft.after) <= FEW else branches.existing(work, draft.after)
    _require_all(draft.after, known, "dependency")


def _require_all(ids: Iterable[str], known: Container[str], role: str) -> None:
    if unknown := next((task_id for task_id in ids if task_id not in known), None):
        raise UnknownTask(unknown, role)


def _require_lenders(work: UnitOfWork, join: Row, ids: list[str]) -> None:
    found = branches.existing(work, ids)
    _require_all(ids, found, "branch")
    for task_id, lender in found.items():
        if lender.is_forgotten:
            raise ValueError(f"task {task_id} cannot be a branch, since its result was forgotten")
        if not lender.keeps_result and (joining.takes_values(work, join) or compensation.takes_values(work, join)):
            raise ValueError(
                f"task {task_id} cannot be a branch, since it keeps no result: start it with ignore_result=False, "
                "give the join its signature, or use merge='none'"
            )


def _admit_now(work: UnitOfWork, rows: list[Row]) -> None:
    """Whatever the step has cost so far."""
    for row in rows:
        drain(work)
        admission.admit(work, row)
    drain(work)


def _starts_branches(join: Row) -> bool:
    return joining.lets_branches_start(join) and join.rule.max_parallel is None


def _in_batches(work: UnitOfWork, join: Row, draft: Draft) -> Batches | None:
    """None if all branches are to be written now. Raises whatever a later batch would, while nothing has begun."""
    batches = draft.branches
    if not (work.is_bounded and isinstance(batches, Batches) and batches.later):
        return None
    needs = batches.needs
    if needs.is_refused or (needs.has_answers and not _starts_branches(join)):
        return None
    _require_all(needs.dependencies, branches.existing(work, needs.dependencies), "dependency")
    existing = branches.existing(work, needs.given_ids)
    _require_lenders(work, join, [*needs.lenders, *existing])
    key_policies.require_free(work, [key for key, task_id in needs.free_keys if task_id not in existing], join)
    for task_id in branches.existing(work, needs.unused_ids):
        _refuse_used_id(task_id)
    return batches


def _defer_writing(work: UnitOfWork, join: Row, batches: Batches) -> None:
    """Until it is sealed it is open, so it neither completes nor is resumed, and its deadline has not begun."""
    join.is_open = True
    if joining.is_waiting(join):
        join.wake_at = None
    for batch in batches.later:
        work.defer(Job.WRITE, join, data=batch)
    work.defer(Job.SEAL, join)


def _answer(work: UnitOfWork, join: Row, lane: Branch, starts: bool) -> Branch | Borrowed:
    draft = lane.steps[0]
    if len(lane.steps) > 1 or (not starts and join.doom_id is None and join.phase != Phase.DECIDED):
        raise ValueError(
            f"on_conflict={draft.key_policy!r} is answered at the call, so {draft.name} must be able to start "
            "then: it cannot be in a chain, a nested join, or a join that waits to start"
        )
    if not starts:
        return Branch(lane.name, [replace(draft, key_policy=Policy.QUEUE.value)])
    try:
        answer = answer_conflict(work, draft, join)
    except KeyHeld:
        if work.caller_waits:
            raise
        # It was taken after the call had found it free, and earlier branches have begun.
        return Branch(lane.name, [replace(draft, key_policy=Policy.DROP.value)])
    if isinstance(answer, Draft) and draft.key_policy == Policy.RAISE:
        return Branch(lane.name, [answer])
    if isinstance(answer, Draft):
        shared = replace(answer, id=answer.id or new_id())
        answer = writing.write(work, shared, None, app=join.app)
        work.transaction.lock([answer.stripe])
        build(work, answer, shared, admit=True)
    elif draft.continues:
        return Branch(lane.name, [placeholders.follower(draft, answer, draft.id)])
    return Borrowed(lane.name, answer.id)


def _existing(work: UnitOfWork, step: Draft) -> Row | None:
    row = None if step.has_new_id else work.find(step.id)
    if row is not None and row.is_new:
        raise ValueError(f"task_id {step.id!r} is given twice in this join")
    return row


def _require_unused_id(work: UnitOfWork, step: Draft) -> None:
    if _existing(work, step) is not None:
        _refuse_used_id(step.id)


def _refuse_used_id(task_id: str | None) -> NoReturn:
    raise ValueError(f"task_id {task_id!r} exists, so it cannot be given to a step of a new join")


def _inherited(join: Row) -> dict[str, Any]:
    return {"backup_after": join.rule.backup_after, "keeps_payload": join.keeps_payload or join.compensates}


def _build_nested(work: UnitOfWork, rows: list[Row], drafts: list[Draft]) -> None:
    for row, draft in zip(rows, drafts, strict=True):
        require_dependencies(work, draft)
        if row.kind != Kind.TASK or row.state is State.SUCCESS:
            build(work, row, draft, admit=False)
