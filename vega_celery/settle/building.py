"""Writes a join's branches, and lets them start if its gate is open."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any, NoReturn

from vega_celery.lifecycle.batches import Batches, Inherited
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
from vega_celery.store import branches, keys, rules, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, STRIPE_COST, UnitOfWork


def build(work: UnitOfWork, row: Row, draft: Draft, admit: bool) -> None:
    """Completes a row that was just written: admits it if `admit`, and writes its branches and `then` steps.

    A join is admitted before its branches are written, so that they can be written as queued.
    """
    work.building.add(row.id)
    if admit:
        _admit_now(work, [row])
    if draft.reused is not None:
        for leftover in draft.leftovers:
            row.has_children = True
            build(work, writing.write(work, leftover, row), leftover, admit=True)
    elif draft.kind != Kind.TASK:
        # Writing in batches leaves a join open, and a join held as possible clean-up must not look like an open block.
        may_defer = admit or row.role != Role.CHILD
        batches = _batches_to_defer(work, row, draft) if may_defer else None
        _add_all(work, row, draft.branches if batches is None else batches.first)
        if draft.then:
            for step in draft.then:
                _require_unused_id(work, step)
            # The steps keep their arguments, since a resume may have to give them a new value and run them again.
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


def _add_all(work: UnitOfWork, join: Row, entries: Iterable[Entry]) -> str | None:
    """Returns what `_add` did for the last entry."""
    task_id = None
    riders: list[Row] = []
    wanted = _keys_to_take(join, entries)
    if wanted:
        keys.look_ahead(work, wanted)
    for entry in entries:
        task_id = _add(work, join, entry, riders)
    work.budget_left -= STRIPE_COST * len(wanted)  # only now, so that no branch of this batch is deferred for it
    if riders:
        work.to_admit += branches.queue_riders(work, join, [row for row in riders if row.state is State.IDLE])
        drain(work)
    return task_id


def _keys_to_take(join: Row, entries: Iterable[Entry]) -> set[str]:
    """The keys that one batch of branches asks for as it is written, if there are enough to look them up together."""
    batch = entries.first if isinstance(entries, Batches) else entries if isinstance(entries, list) else []
    firsts = (entry.steps[0] for entry in batch if isinstance(entry, Branch))
    wanted = {step.key for step in firsts if step.key is not None and not step.after and step.reused is None}
    return wanted if len(wanted) > 1 and _starts_branches(join) else set()


def _add(work: UnitOfWork, join: Row, entry: Entry, riders: list[Row]) -> str | None:
    """Adds a branch or a series after the join's last branch. Returns the branch's task id, or None for a series.

    A resumed branch that is to start, and can travel in a parcel, is left idle in `riders`.
    """
    starts = _starts_branches(join)
    if isinstance(entry, Series):
        join.has_children = True
        common = {
            **writing.position(join.id, join),
            **_inherited_columns(join),
            "role": Role.BRANCH.value,
            "app": join.app,
        }
        branches.write_series(work, join, entry, common, queued=starts)
        join.total += len(entry.payloads)
        return None
    if isinstance(entry, Branch) and (existing := _existing_row(work, entry.steps[-1])):
        entry = Borrowed(entry.name, existing.id)  # as when a task is started again under its id
    is_answered = isinstance(entry, Branch) and entry.steps[0].key_policy in ANSWERED_AT_THE_CALL
    if isinstance(entry, Branch) and is_answered:
        entry = _answer_branch(work, join, entry, starts)
    number = join.total
    join.total += 1
    if isinstance(entry, Borrowed):
        _require_borrowable(work, join, [work.row(entry.task_id, "branch").id])
        join.borrows = True
        wait = waits.add(work, join, WaitKind.BRANCH, entry.task_id, number, entry.name)
        if join.phase != Phase.GATED:
            waiting.arm(work, join, [wait])
        return entry.task_id
    for step in entry.steps[:-1]:
        _require_unused_id(work, step)
    rows = writing.write_chain(
        work, entry.steps, join, Role.BRANCH, branch=number, branch_name=entry.name, **_inherited_columns(join)
    )
    _build_nested(work, rows, entry.steps)
    if _can_ride(rows[0]):
        rows[0].rides = not starts
        riders += rows if starts else []
    elif starts and is_answered:
        _admit_now(work, rows)  # the next branch's answer depends on whether this branch has taken the key
    elif starts:
        work.to_admit += rows
    drain(work)
    return rows[-1].id


def add_batch(work: UnitOfWork, join: Row, entries: Iterable[Entry]) -> str | None:
    """Adds branches to a join that exists, and may have been decided. Returns what `_add` did for the last entry."""
    first_added = join.total
    work.building.add(join.id)
    task_id = _add_all(work, join, entries)
    work.building.discard(join.id)
    if join.doom_id is not None or (join.phase == Phase.DECIDED and not joining.lets_branches_start(join)):
        cascade.sweep(work, join, join.doom_id or join.id, losers_only=True, from_branch=first_added)
    joining.evaluate(work, join)
    return task_id


def seal(work: UnitOfWork, join: Row) -> None:
    """Closes a join whose last batch of branches has been written."""
    join.is_open = False
    if joining.is_waiting(join):
        joining.start_clock(work, join)
        if not join.next_branch:
            joining.widen(work, join, join.rule.max_parallel or 0)
        joining.evaluate(work, join)


def answer_conflict(work: UnitOfWork, draft: Draft, parent: Row | None) -> Draft | Row:
    """Applies the policy `share` or `raise`. Returns the task to share or, with no rival, the draft under `queue`."""
    key = draft.key or ""
    shares = draft.key_policy == Policy.SHARE
    other = key_policies.rival(work, key, parent, (draft.name, *draft.aliases) if shares else ())
    if other is None:
        return draft.but(key_policy=Policy.QUEUE.value)
    if not shares:
        raise KeyHeld(key, other.id)
    return other


def require_dependencies(work: UnitOfWork, draft: Draft) -> None:
    known = work.rows(draft.after) if len(draft.after) <= FEW else branches.existing(work, draft.after)
    _require_all(draft.after, known, "dependency")


def _require_all(ids: Iterable[str], known: Container[str], role: str) -> None:
    if unknown := next((task_id for task_id in ids if task_id not in known), None):
        raise UnknownTask(unknown, role)


def _require_borrowable(work: UnitOfWork, join: Row, ids: list[str]) -> None:
    """Raises unless each task exists, and keeps its result if the join needs that."""
    found = branches.existing(work, ids)
    _require_all(ids, found, "branch")
    for task_id, task in found.items():
        if task.is_forgotten:
            raise ValueError(f"task {task_id} cannot be a branch, since its result was forgotten")
        if not task.keeps_result and (joining.takes_values(work, join) or compensation.takes_values(work, join)):
            raise ValueError(
                f"task {task_id} cannot be a branch, since it keeps no result: start it with ignore_result=False, "
                "give the join its signature, or use merge='none'"
            )


def _admit_now(work: UnitOfWork, rows: list[Row]) -> None:
    """Admits the rows in this transaction, even if it is over budget."""
    for row in rows:
        drain(work)
        admission.admit(work, row)
    drain(work)


def _can_ride(row: Row) -> bool:
    return bool(row.may_ride and row.state is State.IDLE and row.offered_by is None and not rules.needs_pass(row))


def _starts_branches(join: Row) -> bool:
    """Whether a branch that is added now starts at once."""
    return joining.lets_branches_start(join) and join.rule.max_parallel is None


def _batches_to_defer(work: UnitOfWork, join: Row, draft: Draft) -> Batches | None:
    """The draft's batches, or None if all its branches are to be written now.

    Raises whatever writing a later batch would raise, so that the call is refused before any branch has begun.
    """
    batches = draft.branches
    if not (work.is_bounded and isinstance(batches, Batches) and batches.later):
        return None
    needs = batches.needs
    if needs.is_refused or (needs.has_answers and not _starts_branches(join)):
        return None
    _require_all(needs.dependencies, branches.existing(work, needs.dependencies), "dependency")
    existing = branches.existing(work, needs.given_ids)
    _require_borrowable(work, join, [*needs.lenders, *existing])
    key_policies.require_free(work, [key for key, task_id in needs.free_keys if task_id not in existing], join)
    for task_id in branches.existing(work, needs.unused_ids):
        _refuse_used_id(task_id)
    return batches


def _defer_writing(work: UnitOfWork, join: Row, batches: Batches) -> None:
    """Leaves the later batches to deferred jobs.

    The join is open until it is sealed, so it neither completes nor is resumed, and its deadline has not begun.
    """
    join.is_open = True
    if joining.is_waiting(join):
        join.wake_at = None
    resumes = {}
    if isinstance(batches, Inherited):
        resumes = {"other_id": batches.origin_id, "detail": "may differ" if batches.may_differ else None}
    for batch in batches.later:
        work.defer(Job.WRITE, join, data=batch, **resumes)
    work.defer(Job.SEAL, join)


def _answer_branch(work: UnitOfWork, join: Row, branch: Branch, starts: bool) -> Branch | Borrowed:
    """Applies a branch's policy `share` or `raise`, and returns the entry to add in its place."""
    draft = branch.steps[0]
    starts_later = not starts and join.doom_id is None and join.phase != Phase.DECIDED
    if len(branch.steps) > 1 or starts_later:
        raise ValueError(
            f"on_conflict={draft.key_policy!r} is answered at the call, so {draft.name} must be able to start "
            "then: it cannot be in a chain, a nested join, or a join that waits to start"
        )
    if not starts:
        return Branch(branch.name, [draft.but(key_policy=Policy.QUEUE.value)])
    try:
        answer = answer_conflict(work, draft, join)
    except KeyHeld:
        if work.caller_waits:
            raise
        # The key was taken after the call had found it free, and earlier branches have begun.
        return Branch(branch.name, [draft.but(key_policy=Policy.DROP.value)])
    if isinstance(answer, Draft) and draft.key_policy == Policy.RAISE:
        return Branch(branch.name, [answer])
    if isinstance(answer, Draft):
        # There is no task to share yet. It is started as the root of its own tree, and the join borrows it.
        shared = replace(writing.detached(answer, join), id=answer.id or new_id())
        answer = writing.write(work, shared, None, app=join.app)
        work.transaction.lock([answer.stripe])
        build(work, answer, shared, admit=True)
    elif draft.continues:
        return Branch(branch.name, [placeholders.follower(draft, answer, draft.id)])
    return Borrowed(branch.name, answer.id)


def _existing_row(work: UnitOfWork, step: Draft) -> Row | None:
    """The stored task that has the step's id, if any. Raises if this same transaction wrote it."""
    row = None if step.has_new_id else work.find(step.id)
    if row is not None and row.is_new:
        raise ValueError(f"task_id {step.id!r} is given twice in this join")
    return row


def _require_unused_id(work: UnitOfWork, step: Draft) -> None:
    if _existing_row(work, step) is not None:
        _refuse_used_id(step.id)


def _refuse_used_id(task_id: str | None) -> NoReturn:
    raise ValueError(f"task_id {task_id!r} exists, so it cannot be given to a step of a new join")


def _inherited_columns(join: Row) -> dict[str, Any]:
    return {"backup_after": join.rule.backup_after, "keeps_payload": join.keeps_payload or join.compensates}


def _build_nested(work: UnitOfWork, rows: list[Row], drafts: list[Draft]) -> None:
    """Checks the dependencies of a chain's new rows, and builds those that are joins or reuse a result."""
    for row, draft in zip(rows, drafts, strict=True):
        require_dependencies(work, draft)
        if row.kind != Kind.TASK or row.state is State.SUCCESS:
            build(work, row, draft, admit=False)
