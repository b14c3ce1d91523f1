"""Gives a call its id and its place in a tree, from the attempt, scope and transaction around it, and writes it."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kombu import Producer

from vega_celery.calls import composing, drafting, revoking, transaction
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle.drafts import ANSWERED_AT_THE_CALL, BRANCH_ROLES, RERUNS, Draft, Role, call_id, new_id
from vega_celery.lifecycle.errors import Aborted, ClaimLost, KeyHeld
from vega_celery.lifecycle.states import CancelReason
from vega_celery.lifecycle.workflows import STARTS
from vega_celery.runtime import aliases, ambient, offloading, spellings, time_limits
from vega_celery.runtime.attempt import Attempt, exceptions_behind
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.spellings import Bytes, Text
from vega_celery.runtime.tracked import Tracked
from vega_celery.runtime.workflows import parts
from vega_celery.runtime.workflows.stops import Parked
from vega_celery.runtime.workflows.workflow import OpenCall, Workflow
from vega_celery.settle import new_trees, starting
from vega_celery.settle.records import starts
from vega_celery.settle.starting import Origin
from vega_celery.store import stopwatch
from vega_celery.store.database import stripe_of
from vega_celery.store.flow.lines import stripe_of_queue
from vega_celery.store.unit_of_work import Effects, UnitOfWork

T = TypeVar("T")

ANY_BRANCH = ""
"""The name under which a branch that is added to an open join is placed."""

CallParts = Callable[[], Iterable[Bytes]]
_Located = tuple[Origin, str, Text | None]

_naming = threading.Lock()
_PLAIN_ROOTS = (Origin(), Origin(may_repeat=True))


class Place(NamedTuple):
    """Where a call comes from, and the id of its task. Both are known before its message is composed."""

    origin: Origin
    task_id: str
    has_given_id: bool
    is_frozen: bool  # Celery's canvas has handed out a result with this id
    call: Text | None  # `origin.call`, in each spelling


def place(
    runtime: Runtime,
    name: str,
    given_id: str | None,
    options: Mapping[str, Any],
    call_parts: CallParts,
) -> Place:
    """Finds the call's origin and its task's id. `name` is the task's or the join's, and `options` may hold `parent`.

    `call_parts` gives the bytes that identify the call, so that a body that runs again finds the same task.
    """
    origin, task_id, call = _locate(runtime, name, given_id, call_parts)
    if "parent" in options:
        parent = options["parent"]
        origin = replace(origin, parent_id=None if parent is None else drafting.task_id_of("parent", parent))
    has_given_id = given_id is not None
    is_frozen = has_given_id and "reply_to" in options  # `Signature.freeze` sets both the id and `reply_to`
    return Place(origin, task_id, has_given_id=has_given_id, is_frozen=is_frozen, call=call)


def name_in_call(runtime: Runtime, task: Tracked, written: str | None = None) -> Bytes:
    """The task's name among the `call_parts`. Its aliases count only if another attempt may have made the call.

    `written` is the name in its signature.
    """
    if not task.vega_options.aliases:
        return (written or task.name).encode()
    if (attempt := own_attempt(runtime)) is not None:
        claim = attempt.claim
        # A branch may have a backup beside its first attempt.
        if claim.attempt > 1 or claim.retries or claim.origin_id is not None or claim.role in BRANCH_ROLES:
            return spellings.encoded(aliases.spelled(task))
    return task.name.encode()


class Placer:
    """Called for a draft's id once the draft's digest is complete. Keeps the place that goes with that id."""

    place: Place

    def __init__(self, runtime: Runtime, name: str, options: Mapping[str, Any], call_parts: CallParts) -> None:
        self._runtime = runtime
        self._name = name
        self._options = options
        self._call_parts = call_parts

    def __call__(self, given_id: str | None) -> str:
        self.place = place(self._runtime, self._name, given_id, self._options, self._call_parts)
        return self.place.task_id


def start(runtime: Runtime, draft: Draft, at: Place, producer: Producer | None = None, reruns: bool = False) -> str:
    """Writes the draft, and returns the id of the task that answers the call.

    With `reruns`, another call with this id runs the task again once it has ended.
    """
    around = ambient.current()
    origin = at.origin
    writes = ambient.transaction()
    if draft.key_policy in ANSWERED_AT_THE_CALL and (draft.after or writes):
        raise ValueError(
            f"on_conflict={draft.key_policy!r} is answered at the call, "
            "so it works neither with after= nor inside vega.transaction"
        )
    draft.id = draft.id or at.task_id
    draft.is_frozen = at.is_frozen
    draft.has_given_id = at.has_given_id or draft.id != at.task_id
    draft.has_new_id = not draft.has_given_id and origin.claim is None
    # `call` lets the settle step tell a repeat of this call from another call with the same id.
    if reruns:
        draft.call = RERUNS + (_name_of_call(runtime, draft, origin) if draft.has_given_id else "")
    else:
        draft.call = draft.sequel
    runtime.mode.expect_reply()
    is_later_step = at.is_frozen and origin.claim is None and (around.predecessor or runtime.app.current_worker_task)
    if is_later_step:
        write_as_caller(runtime, partial(revoking.cancel_if_revoked, runtime, draft.id))
    may_be_staged = not draft.is_open and draft.key_policy not in ANSWERED_AT_THE_CALL
    if origin.is_recorded:
        stripes = [stripe_of(draft.key)] if draft.key else []
        return commit_recorded(lambda work: starting.start(work, draft, origin), stripes, producer)
    if writes is None and may_be_staged:
        writes = transaction.implied(runtime)
    if writes is not None:
        task_id = write_as_caller(runtime, partial(stopwatch.paused(writes.stage), draft, origin), may_wait=False)
    else:
        task_id = write_as_caller(runtime, partial(_commit, runtime, draft, origin, producer))
    note_call(runtime, at.call, task_id)
    note_unwinding(runtime, task_id)
    runtime.mode.after_call(task_id)
    return task_id


def commit_recorded(
    write: Callable[[UnitOfWork], str], stripes: Iterable[int] = (), producer: Producer | None = None
) -> str:
    """Commits the start that a workflow's body is making, together with its record. `write` returns the task's id."""
    workflow = ambient.workflow()
    assert workflow is not None and workflow.inside is not None
    opened = workflow.inside
    joins = [] if opened.pairs is None else opened.pairs.joins
    try:
        parts.require_clear_offers(opened)
        workflow.change(opened, partial(starts.start, write=write, joins=joins), stripes, producer)
    except starts.NotYet as not_yet:
        workflow.stop(Parked(not_yet.wait))
    workflow.record.carried.update(joins)
    workflow.runtime.mode.after_call(opened.call.target)
    return opened.call.target or ""


def start_being_made() -> OpenCall | None:
    """The start that a workflow's body is making, until that has its own task."""
    workflow = ambient.workflow()
    opened = None if workflow is None else workflow.inside
    return opened if opened is not None and opened.call.kind in STARTS and not opened.is_placed else None


def note_unwinding(runtime: Runtime, task_id: str) -> None:
    """If an exception is being handled, the new task is clean-up once that exception ends the body or the scope."""
    handling = sys.exc_info()[1]
    if handling is not None:
        if attempt := own_attempt(runtime):
            attempt.unwinding.note(handling, task_id)
        if (scope_unwinding := ambient.current().scope_unwinding) is not None:
            scope_unwinding.note(handling, task_id)


def producer_in(runtime: Runtime, options: Mapping[str, Any]) -> Producer | None:
    """The producer that the caller wants its message sent with, if any."""
    if options.get("connection") is not None:
        on_connection: Producer = runtime.app.amqp.Producer(options["connection"], auto_declare=False)
        return on_connection
    producer = options.get("producer") or options.get("publisher")
    return None if isinstance(producer, composing.Recorder) else producer


def _name_of_call(runtime: Runtime, draft: Draft, origin: Origin) -> str:
    """A name for the call that stays the same when a recovered body, or a repeated report, makes the call again."""
    predecessor = ambient.current().predecessor
    attempt = own_attempt(runtime)
    if attempt is not None and origin.claim is not None:
        return call_id(attempt.run, origin.claim.retries, attempt.name_call(b"id", (draft.id or "").encode()))
    return new_id() if predecessor is None else predecessor.call


def note_call(runtime: Runtime, call: Text | None, task_id: str) -> None:
    """Tells the running attempt which of its calls gave this task."""
    if call is not None and (attempt := own_attempt(runtime)):
        attempt.call_by_task_id.setdefault(task_id, call)
        if attempt.workflow is not None and attempt.workflow.inside is not None:
            attempt.workflow.inside.started.append(task_id)


def own_attempt(runtime: Runtime) -> Attempt | None:
    """The attempt that is running here, unless it belongs to another store."""
    attempt = ambient.current().attempt
    if attempt is None or (attempt.runtime is not runtime and attempt.runtime.database.id != runtime.database.id):
        return None
    return attempt


def _locate(runtime: Runtime, name: str, given_id: str | None, call_parts: CallParts) -> _Located:
    """The call's origin, its task's id, and its name. In a body, the id is made from that name unless one is given."""
    around = ambient.current()
    attempt = own_attempt(runtime)
    if attempt is None:
        parent_id = None if around.attempt else around.parent_id  # such an attempt belongs to another store
        is_late = around.predecessor is not None and around.predecessor.headers is not None
        is_successor = around.predecessor is not None and parent_id is not None
        return Origin(parent_id, may_repeat=is_late, is_successor=is_successor), given_id or new_id(), None
    if not attempt.in_body:
        return Origin(around.parent_id, spared=True), given_id or new_id(), None
    handling = sys.exc_info()[1]
    aborts: tuple[type[BaseException], ...] = (Aborted, asyncio.CancelledError) if attempt.signal.seen else (Aborted,)
    is_clean_up = any(isinstance(error, aborts) for error in exceptions_behind(handling))
    # Clean-up is counted apart, so that a later attempt does not take it for one of its ordinary calls.
    clean_up_mark = b"!" if is_clean_up else b""
    claim = attempt.claim
    if attempt.workflow is not None:
        origin = Origin(around.parent_id, claim, spared=is_clean_up, may_repeat=claim.attempt > 1, may_follow=True)
        return _locate_in_workflow(attempt, attempt.workflow, origin, name, given_id, call_parts)
    call = f"id {given_id}" if given_id else _name_call(attempt, *call_parts(), clean_up_mark)
    origin = Origin(
        parent_id=around.parent_id,
        claim=claim,
        spared=is_clean_up,
        unwinding=handling is not None,
        may_repeat=claim.attempt > 1,
        may_follow=not attempt.task.vega_options.by_name,
        is_wanted=claim.keeps_result and (claim.role != Role.CHILD or attempt.continues),
    )
    return _with_call(origin, call, given_id, partial(call_id, attempt.run, claim.retries))


def _name_call(attempt: Attempt, *call_parts: Bytes) -> Text:
    call = spellings.combined(attempt.name_call, *call_parts)
    # The call must get one number in all its spellings, though another thread makes the same call.
    with nullcontext() if isinstance(call, str) else _naming:
        spellings.every(call)
    return call


def _with_call(origin: Origin, call: Text, given_id: str | None, id_of: Callable[[str], str]) -> _Located:
    name = spellings.today(call)
    formerly = {id_of(former): former for former in spellings.formerly(call)}
    return replace(origin, call=name, formerly=formerly), given_id or id_of(name), call


def _locate_in_workflow(
    attempt: Attempt,
    workflow: Workflow,
    origin: Origin,
    name: str,
    given_id: str | None,
    call_parts: CallParts,
) -> _Located:
    """The task is the one that the body asked for, or else it belongs to the step or the start that it is inside."""
    opened = workflow.inside
    assert opened is not None, "each way to start a task in a workflow's body opens a call first"
    key = attempt.claim.key_for(opened.call.identity)
    if opened.call.kind in STARTS and name in (opened.call.name, ANY_BRANCH) and not opened.is_placed:
        opened.is_placed = True
        pairs = None if opened.pairs is None else opened.pairs.origins
        origin = replace(origin, call=key, is_recorded=True, resumes=opened.call.target)
        origin = replace(origin, pairs=pairs, renews_ids=opened.renews_ids)
        return origin, given_id or call_id(attempt.run, attempt.claim.retries, key), key
    # A retry that runs the step again finds the tasks that it has started, as a recovery does.
    call = f"id {given_id}" if given_id else _name_call(attempt, key.encode(), *call_parts())
    return _with_call(origin, call, given_id, partial(call_id, attempt.run, 0))


def write_as_caller(runtime: Runtime, write: Callable[[], T], may_wait: bool = True) -> T:
    """Runs a caller's write, and raises `Aborted` if the caller's attempt has lost its claim.

    In a task the write waits out an outage, which would otherwise fail every task that starts another.
    """
    try:
        if not may_wait:
            return write()
        if ambient.current().starts_chord:
            write = partial(through_outage, write)
        elif own_attempt(runtime):
            write = partial(through_outage, write, in_body=True)
        return offloading.blocking(write)
    except ClaimLost:
        if attempt := ambient.current().attempt:
            attempt.signal.seen = attempt.signal.seen or CancelReason.DEDUPE
        raise Aborted(CancelReason.DEDUPE) from None
    except KeyHeld as held:
        held.holder = Handle(held.holder_id, app=runtime.app)
        raise
    except Exception as error:
        time_limits.reraise(error)
        raise


def stripes_for(draft_id: str, origin: Origin) -> list[int]:
    """A guess at the locks that a start needs. A wrong guess costs a statement or two."""
    if origin.claim is not None:
        return [origin.claim.stripe]
    return [stripe_of(origin.parent_id or draft_id)]


def _start_by_shortcut(runtime: Runtime, draft: Draft) -> Effects | None:
    """None if the shortcut does not apply, and then no task is written."""
    database = runtime.database
    if not database.is_postgres:
        return None
    runtime.task_names.store(database)
    return new_trees.start(database, draft, runtime.mode.publishes)


def _commit(runtime: Runtime, draft: Draft, origin: Origin, producer: Producer | None) -> str:
    task_id = draft.id or ""
    if origin in _PLAIN_ROOTS and (effects := _start_by_shortcut(runtime, draft)):
        runtime.follow_up(effects, producer)
        return task_id
    stripes = stripes_for(task_id, origin)
    if draft.key:
        stripes.append(stripe_of(draft.key))
    if draft.is_flow_controlled and draft.starts_at_once:
        stripes.append(stripe_of_queue(draft.queue))
    known_absent = [task_id] if draft.has_new_id else []

    def write(work: UnitOfWork) -> str:
        # A random id needs no look-up, unless an earlier try committed and its reply was lost.
        work.absent.update(known_absent)
        known_absent.clear()
        return starting.start(work, draft, origin)

    return runtime.apply(write, stripes, producer)
