"""Starting tasks and joins, and adding to or closing an open one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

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
)
from vega_celery.lifecycle.errors import ClaimLost
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import building, cascade, placeholders, resuming, used_ids, writing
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
    spared: bool = False
    unwinding: bool = False  # an exception is being handled, so this may turn out to be clean-up
    process_id: str | None = None  # keeps an open block alive outside a task
    may_repeat: bool = False  # it comes from a recovered body, a report that is made again, or a redelivery
    may_follow: bool = False  # the body may return the new task's handle
    is_wanted: bool = False  # what the body returns goes to a join, or to the next step of a chain


def start(work: UnitOfWork, draft: Draft, origin: Origin) -> str:
    """Returns the id of the task that does the work, which may have existed."""
    work.caller_waits = True
    found = _look_up(work, draft, origin)
    if isinstance(found, Row):
        _follow(work, draft, origin, found, start)
        placeholders.take_over(work, found, draft)
        return found.id
    draft, parent, starter = found
    if draft.key_policy in ANSWERED_AT_THE_CALL:
        answer = building.answer_conflict(work, draft, parent)
        if isinstance(answer, Row):
            if draft.is_frozen or draft.continues:
                start(work, placeholders.follower(draft, answer, draft.id), replace(origin, call=None))
            return answer.id
        draft, parent = answer, None if draft.key_policy == Policy.SHARE else parent
    in_held_scope = parent is not None and parent.kind == Kind.SCOPE and parent.state is State.IDLE
    is_doomed = parent is not None and (parent.doom_id is not None or in_held_scope) and not origin.spared
    is_held = is_doomed and origin.unwinding and starter is not None
    row = writing.write(work, draft, starter if is_held else parent, spared=origin.spared)
    work.transaction.lock([row.stripe])
    if is_held and starter is not None:
        starter.has_children = True
    elif parent is not None:
        _attach(work, row, parent)
    if row.placeholder is Placeholder.REPLACEMENT and row.state is State.IDLE:
        work.move(row, State.PARKED_DEPS)
    elif (draft.is_open or is_held) and starter is not None:
        waits.watch(work, row, WaitKind.OWNER, starter)
    elif draft.is_open and not row.is_final:
        row.worker_id = origin.process_id
    building.build(work, row, draft, admit=not is_held)
    return row.id


def stage(work: UnitOfWork, draft: Draft, origin: Origin) -> str:
    """Writes the task idle, in the caller's transaction. Its timer activates it once it can be seen."""
    found = _look_up(work, draft, origin)
    if isinstance(found, Row):
        _follow(work, draft, origin, found, stage)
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
    row.wake_at = None
    if parent := work.find(row.parent_id):
        _attach(work, row, parent)
    work.to_admit.append(row)


def add_branch(work: UnitOfWork, join_id: str, entry: Branch | Borrowed, origin: Origin, add_id: str) -> str:
    """`add_id` is the same when the call is repeated, by a recovered body or after a lost reply."""
    work.caller_waits = True
    starter = _fence(work, origin)
    join = work.row(join_id)
    added = waits.borrowed_by(work, join, add_id) or _unless_added(work, join, entry, origin, starter)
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
    work: UnitOfWork, join: Row, entry: Branch | Borrowed, origin: Origin, starter: Row | None
) -> Entry | str:
    """The branch to add, or its id if an earlier attempt or run of the body has added it."""
    is_resumed = starter is not None and starter.origin_id is not None
    if isinstance(entry, Branch):
        existing = work.find(entry.steps[-1].id)
        earlier = existing or resuming.counterpart(work, starter, origin.call)
        if earlier is not None and join.id in (earlier.parent_id, resuming.latest(work, earlier).parent_id):
            return earlier.id if earlier.parent_id == join.id else resuming.latest(work, earlier).id
        if earlier is not None and is_resumed and earlier.role == Role.BRANCH:
            return resuming.inherit_branch(work, entry, resuming.rows_of_branch(work, earlier))
        if earlier is not None and (existing or resuming.is_reusable(earlier)):
            entry = Borrowed(entry.name, earlier.id)
        else:
            return entry
    return entry.task_id if join.state is State.SUCCESS and is_resumed else entry


def close(work: UnitOfWork, join_id: str, origin: Origin, failed: bool, clean_up: list[str]) -> None:
    """Ends the `with` block of an open join or a scope."""
    _fence(work, origin)
    join = work.row(join_id)
    if join.kind == Kind.SCOPE:
        # Committed in a caller's transaction, and not yet counted.
        join.has_children = True
        for row in tree.idle_children(work, join, [Role.CHILD]):
            activate(work, row)
    was_open, join.is_open = join.is_open, False
    if join.attempt == 0:
        join.worker_id = None
    if not failed:
        joining.evaluate(work, join)
    elif was_open:
        for row in work.rows(clean_up).values():
            if row.parent_id == join.id and join.kind == Kind.SCOPE:
                row.spared = row.doom_id is None
        reason = CancelReason.ABORT if join.kind == Kind.SCOPE else CancelReason.ORPHANED_INTENT
        cascade.cancel(work, join, reason, join.id)


def _follow(
    work: UnitOfWork, draft: Draft, origin: Origin, existing: Row, write: Callable[[UnitOfWork, Draft, Origin], str]
) -> None:
    is_another = used_ids.is_another_call(work, draft, existing, origin.may_repeat)
    if is_another and (follower := used_ids.follower(draft, existing)):
        write(work, follower, replace(origin, call=None))


def _look_up(work: UnitOfWork, draft: Draft, origin: Origin) -> Row | tuple[Draft, Row | None, Row | None]:
    """The task if it exists; else the draft to write, its parent and the task whose body calls."""
    claim = origin.claim
    work.rows(filter(None, [draft.id, origin.parent_id, claim and claim.id, *draft.after[:FEW]]))
    starter = _fence(work, origin)
    existing = work.find(draft.id)
    if existing is None:
        earlier = resuming.counterpart(work, starter, origin.call)
    elif starter is not None and starter.origin_id is not None and existing.root_id != starter.root_id:
        # A resumed body names a task of the earlier run by its id.
        earlier, draft = existing, replace(draft, id=call_id(starter.id, starter.retries, origin.call or ""))
    elif used_ids.runs_again(draft, existing) and used_ids.is_another_call(work, draft, existing, origin.may_repeat):
        earlier, draft = None, used_ids.retire(work, existing, draft)
        origin = replace(origin, parent_id=existing.id) if origin.parent_id == draft.id else origin
    else:
        return existing
    if starter is not None and origin.may_follow and (origin.is_wanted or starter.is_wanted):
        # The task may end before its handle is returned, so it keeps its value in case.
        draft = replace(draft, is_wanted=True, keeps_result=True, hides_result=not draft.keeps_result or None)
    if earlier is not None:
        earlier = resuming.latest(work, earlier)
        # The body goes on to add to an open join, so one that succeeded is itself the answer.
        is_kept = (earlier is existing or (draft.is_open and draft.kind == Kind.JOIN)) and resuming.is_reusable(earlier)
        if not earlier.is_final or earlier.id == draft.id or is_kept:
            return earlier
        draft = resuming.inherit(work, draft, earlier)
    building.require_dependencies(work, draft)
    if draft.delay is not None:
        draft = replace(draft, due_at=work.now + draft.delay, delay=None)
    return draft, None if origin.parent_id is None else work.row(origin.parent_id, "parent"), starter


def _fence(work: UnitOfWork, origin: Origin) -> Row | None:
    if origin.claim is None:
        return None
    starter = work.find(origin.claim.id)
    if starter is None or not starter.is_live(origin.claim.epoch):
        raise ClaimLost(origin.claim.id)
    return starter


def _attach(work: UnitOfWork, row: Row, parent: Row) -> None:
    parent.has_children = True
    if parent.doom_id is not None and not row.spared:
        cascade.cancel(work, row, CancelReason.PARENT, parent.doom_id)
    elif parent.kind == Kind.SCOPE and joining.is_waiting(parent):
        row.role, row.branch = Role.BRANCH.value, parent.total
        parent.total += 1
        joining.evaluate(work, parent)
