"""Starts tasks and joins, and adds branches to an open join or closes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from vega_celery.lifecycle.drafts import (
    ANSWERED_AT_THE_CALL,
    Borrowed,
    Branch,
    Draft,
    Entry,
    Kind,
    Merge,
    Policy,
    Role,
    call_id,
    new_id,
)
from vega_celery.lifecycle.events import Detail
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import building, cascade, placeholders, restoring, reusing, runs, successors, used_ids, writing
from vega_celery.settle.joins import joining
from vega_celery.store import tree, waits
from vega_celery.store.claims import Claim
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork


@dataclass(frozen=True)
class Origin:
    """Who makes a call, and where its task goes."""

    parent_id: str | None = None
    claim: Claim | None = None  # the attempt whose body calls
    call: str | None = None  # names the call within that body
    # The names that the call had before its tasks were renamed, by the id that each would have given its task.
    formerly: Mapping[str, str] = field(default_factory=dict)
    spared: bool = False  # the new task is clean-up
    unwinding: bool = False  # an exception is being handled, so the new task may turn out to be clean-up
    process_id: str | None = None  # outside a task, the process whose life keeps an open block alive
    may_repeat: bool = False  # the call comes from a recovered body, a report that is made again, or a redelivery
    is_successor: bool = False  # Celery's canvas starts it, after another child of its parent
    may_follow: bool = False  # the body may return the new task's handle
    is_wanted: bool = False  # what the body returns goes to a join, or to the next step of a chain
    is_recorded: bool = False  # a workflow's body makes the call, and knows itself which task it takes over from
    resumes: str | None = None  # that task
    pairs: Mapping[int, tuple[str, int]] | None = None  # or, by number, the join and branch that each branch resumes
    renews_ids: bool = False  # a part whose `task_id` is in use gets another


def start(work: UnitOfWork, draft: Draft, origin: Origin) -> str:
    """Writes and admits a task or a join. Returns the id of the task that does the work, which may have existed."""
    work.caller_waits = True
    found = _look_up(work, draft, origin)
    if isinstance(found, Row):
        _add_follower(work, draft, origin, found, start)
        placeholders.take_over(work, found, draft)
        return found.id
    draft, parent, caller = found
    if draft.key_policy in ANSWERED_AT_THE_CALL:
        answer = building.answer_conflict(work, draft, parent)
        if isinstance(answer, Row):
            if draft.is_frozen or draft.continues:
                start(work, placeholders.follower(draft, answer, draft.id), replace(origin, call=None, formerly={}))
            return answer.id
        if draft.key_policy == Policy.SHARE:
            answer, parent = writing.detached(answer, parent), None
        draft = answer
    in_held_scope = parent is not None and parent.kind == Kind.SCOPE and parent.state is State.IDLE
    is_in_cancelled_tree = parent is not None and (parent.doom_id is not None or in_held_scope) and not origin.spared
    # A task that may be clean-up is held: it stays idle, as a child of the caller, until the caller's attempt ends.
    is_held = is_in_cancelled_tree and origin.unwinding and caller is not None
    row = writing.write(work, draft, caller if is_held else parent, spared=origin.spared)
    work.transaction.lock([row.stripe])
    if is_held and caller is not None:
        caller.has_children = True
    elif parent is not None:
        _attach(work, row, parent)
    if row.placeholder is Placeholder.REPLACEMENT and row.state is State.IDLE:
        work.move(row, State.PARKED_DEPS)
    elif (draft.is_open or is_held) and caller is not None:
        waits.watch(work, row, WaitKind.OWNER, caller)
    elif draft.is_open and not row.is_final:
        row.worker_id = origin.process_id
    building.build(work, row, draft, admit=not is_held)
    return row.id


def restart(work: UnitOfWork, task_id: str, origin: Origin) -> str:
    """Starts the run that resumes a task of the caller's earlier attempt, unless one is under way. Returns its id."""
    work.caller_waits = True
    earlier = runs.latest(work, work.row(task_id))
    if not earlier.is_final:
        return earlier.id
    draft = reusing.next_run(work, earlier)
    parent = work.find(origin.parent_id)
    row = writing.write(work, draft, parent, spared=origin.spared)
    work.transaction.lock([row.stripe])
    if parent is not None:
        _attach(work, row, parent)
    building.build(work, row, draft, admit=True)
    return row.id


def stage(work: UnitOfWork, draft: Draft, origin: Origin) -> str:
    """Writes the task as idle, in the caller's own database transaction. Its timer activates it after the commit."""
    found = _look_up(work, draft, origin)
    if isinstance(found, Row):
        _add_follower(work, draft, origin, found, stage)
        return found.id
    draft, parent, _ = found
    row = writing.write(work, draft, parent, spared=origin.spared)
    building.build(work, row, draft, admit=False)
    if row.state is State.IDLE:
        row.set_timer(Timer.ADMISSION, work.now)
    work.flush()
    work.flush_events()
    return row.id


def activate(work: UnitOfWork, row: Row) -> None:
    """Attaches a staged row to its parent, and queues it for admission."""
    row.wake_at = None
    if parent := work.find(row.parent_id):
        _attach(work, row, parent)
    work.to_admit.append(row)


def add_branch(work: UnitOfWork, join_id: str, entry: Branch | Borrowed, origin: Origin, add_id: str) -> str:
    """Adds a branch to an open join, and returns the branch's task id.

    `add_id` is the same when the call is repeated, by a recovered body or after a lost reply.
    """
    work.caller_waits = True
    caller = _live_caller(work, origin)
    join = work.row(join_id)
    if former_id := _former_id(work, origin, join):
        if isinstance(entry, Branch) and entry.steps[-1].id == add_id:
            entry = Branch(entry.name, [*entry.steps[:-1], replace(entry.steps[-1], id=former_id)])
        add_id = former_id
    added = waits.borrowed_by(work, join, add_id) or _unless_added(work, join, entry, origin, caller)
    if isinstance(added, str):
        return added
    if not join.is_open:
        raise ValueError(f"join {join_id} is closed: add branches inside its `with` block")
    if join.total and join.named != (entry.name is not None) and join.rule.merge != Merge.FLAT:
        raise ValueError("give every branch of an open join a name, or none of them")
    join.named = entry.name is not None
    task_id = building.add_batch(work, join, [added])
    if join.borrows:
        waits.add(work, join, WaitKind.ADDED, add_id, name=task_id)
    return task_id or join.id


def _unless_added(
    work: UnitOfWork, join: Row, entry: Branch | Borrowed, origin: Origin, caller: Row | None
) -> Entry | str:
    """The branch to add, or its id if an earlier attempt or run of the body has added it."""
    is_resumed = origin.resumes is not None or (caller is not None and caller.origin_id is not None)
    if isinstance(entry, Branch):
        if origin.renews_ids:
            return Branch(entry.name, [reusing.without_used_ids(work, step) for step in entry.steps])
        existing = work.find(entry.steps[-1].id)
        earlier = work.find(origin.resumes) or existing or _earlier_task(work, caller, origin)
        if earlier is None:
            return entry
        latest = runs.latest(work, earlier)
        if earlier.parent_id == join.id:
            return earlier.id
        if latest.parent_id == join.id:
            return latest.id
        if is_resumed and earlier.role == Role.BRANCH:
            return reusing.inherit_branch(work, entry, restoring.rows_of_branch(work, earlier))
        if existing is None and not reusing.is_reusable(earlier):
            return entry
        entry = Borrowed(entry.name, earlier.id)
    return entry.task_id if join.state is State.SUCCESS and is_resumed else entry


def close(work: UnitOfWork, join_id: str, origin: Origin, failed: bool, clean_up: list[str]) -> None:
    """Ends the `with` block of an open join or a scope."""
    _live_caller(work, origin)
    join = work.row(join_id)
    if join.kind == Kind.SCOPE:
        # Children that were staged in a caller's transaction may be committed, and not yet counted by the scope.
        join.has_children = True
        for row in tree.idle_children(work, join, [Role.CHILD]):
            activate(work, row)
    was_open = join.is_open
    join.is_open = False
    if join.attempt == 0:
        join.worker_id = None
    if not failed:
        joining.evaluate(work, join)
    elif was_open:
        for row in work.rows(clean_up).values():
            if row.parent_id == join.id and join.kind == Kind.SCOPE:
                row.spared = row.doom_id is None
        reason = CancelReason.ABORT if join.kind == Kind.SCOPE else CancelReason.ORPHANED_INTENT
        if join.verdict is None:
            cascade.stop(work, join, reason, join.id)
            work.describe(join, Detail(block_raised=True))
        cascade.cancel_descendants(work, join, join.id)


def _add_follower(
    work: UnitOfWork, draft: Draft, origin: Origin, existing: Row, write: Callable[[UnitOfWork, Draft, Origin], str]
) -> None:
    """If another call has used the id of `existing`, writes a placeholder for whatever was to follow that call."""
    is_another = used_ids.is_another_call(work, draft, existing, origin.may_repeat)
    if is_another and (follower := used_ids.follower(draft, existing)):
        write(work, follower, replace(origin, call=None, formerly={}))


def _look_up(work: UnitOfWork, draft: Draft, origin: Origin) -> Row | tuple[Draft, Row | None, Row | None]:
    """The task if it exists. Otherwise the draft to write, its parent, and the caller's row."""
    caller_id = None if origin.claim is None else origin.claim.id
    # One statement reads the rows that are looked at below.
    work.rows(filter(None, [draft.id, origin.parent_id, caller_id, *draft.after[:FEW]]))
    caller = _live_caller(work, origin)
    if not draft.has_given_id and (former_id := _former_id(work, origin)):
        draft, origin = draft.but(id=former_id), replace(origin, call=origin.formerly[former_id])
    existing = work.find(draft.id)
    is_own_block = existing is not None and draft.is_open and origin.is_recorded
    if is_own_block and caller is not None and (caller.retries or caller.origin_id):
        # The block of an earlier attempt has ended, so its row takes no more.
        earlier = None
        draft = draft.but(id=call_id(caller.id, caller.retries, origin.call or ""))
    elif existing is None:
        earlier = _earlier_task(work, caller, origin)
    elif caller is not None and (origin.resumes or (caller.origin_id and existing.root_id != caller.root_id)):
        # A resumed body names a task of the earlier run by its id.
        earlier = work.find(origin.resumes) or existing
        draft = draft.but(id=call_id(caller.id, caller.retries, origin.call or ""))
    elif used_ids.runs_again(draft, existing) and used_ids.is_another_call(work, draft, existing, origin.may_repeat):
        earlier = None
        draft = used_ids.retire(work, existing, draft)
        if origin.parent_id == draft.id:
            origin = replace(origin, parent_id=existing.id)  # the parent is the ended run, which now has another id
    elif origin.is_successor and successors.was_left_behind(work, existing, work.find(origin.parent_id)):
        earlier = existing
        draft = draft.but(id=new_id())
    else:
        return existing
    if origin.is_recorded:
        draft = draft.but(is_wanted=True, keeps_result=True)
    elif caller is not None and origin.may_follow and (origin.is_wanted or caller.is_wanted):
        # The task may end before its handle is returned, so it keeps its value in case.
        hides_result = None if draft.keeps_result else True
        draft = draft.but(is_wanted=True, keeps_result=True, hides_result=hides_result)
    if origin.renews_ids:
        draft = reusing.without_used_ids(work, draft)
    if origin.pairs:
        draft = reusing.inherit_alike(work, draft, origin.pairs, work.find(origin.resumes))
    elif earlier is not None and not (origin.is_recorded and draft.key_policy == Policy.SHARE):
        earlier = runs.latest(work, earlier)
        # The body goes on to add to an open join, so an open join that succeeded is itself the answer.
        is_open_join = draft.is_open and draft.kind == Kind.JOIN
        is_kept = (earlier is existing or is_open_join) and reusing.is_reusable(earlier)
        if is_kept and not is_open_join and earlier.call in (draft.call, *draft.former_sequels):
            # Another call's links and chain get a follower. This call's need a row that reuses the task.
            is_kept = not (successors.were_withheld(earlier) or any(successors.undone(work, earlier)))
        if not earlier.is_final or earlier.id == draft.id or is_kept:
            return earlier
        draft = reusing.inherit(work, draft, earlier)
    building.require_dependencies(work, draft)
    if draft.delay is not None:
        draft = draft.but(due_at=work.now + draft.delay, delay=None)
    parent = None if origin.parent_id is None else work.row(origin.parent_id, "parent")
    return draft, parent, caller


def _former_id(work: UnitOfWork, origin: Origin, join: Row | None = None) -> str | None:
    """The id under which the call was made before a rename, if it was. `join` is the open join that it adds to."""
    if not origin.formerly:
        return None
    found = work.rows(origin.formerly)
    return next((it for it in origin.formerly if it in found or (join and waits.borrowed_by(work, join, it))), None)


def _live_caller(work: UnitOfWork, origin: Origin) -> Row | None:
    """The caller's row, or None outside a body. Raises `ClaimLost` if the calling attempt may no longer write."""
    return None if origin.claim is None else runs.claimed(work, origin.claim)


def _earlier_task(work: UnitOfWork, caller: Row | None, origin: Origin) -> Row | None:
    """The task that the same call started in an earlier run of the caller."""
    if origin.is_recorded:
        return work.find(origin.resumes)
    calls = (origin.call, *origin.formerly.values())
    return next(filter(None, (reusing.counterpart(work, caller, call) for call in calls)), None)


def _attach(work: UnitOfWork, row: Row, parent: Row) -> None:
    """Records a new child on its parent. A cancelled parent cancels it, and a scope counts it as a branch."""
    parent.has_children = True
    if parent.doom_id is not None and not row.spared:
        cascade.cancel(work, row, CancelReason.PARENT, parent.doom_id)
    elif parent.kind == Kind.SCOPE and joining.is_waiting(parent):
        row.role = Role.BRANCH.value
        row.branch = parent.total
        parent.total += 1
        joining.evaluate(work, parent)
