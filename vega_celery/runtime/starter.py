"""Places a draft by what surrounds the call, and writes it."""

import asyncio
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from vega_celery.lifecycle.drafts import Draft, call_id, new_id
from vega_celery.lifecycle.errors import Aborted, ClaimLost, KeyHeld
from vega_celery.lifecycle.states import CancelReason
from vega_celery.runtime import ambient, drafting, transaction
from vega_celery.runtime.context import Attempt, exceptions_behind
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.handle import Handle
from vega_celery.runtime.persisting import persist
from vega_celery.settle import small_joins, starting
from vega_celery.settle.building import ANSWERED_AT_THE_CALL
from vega_celery.settle.starting import Origin
from vega_celery.settle.work import Work
from vega_celery.store import fast
from vega_celery.store.database import stripe_of
from vega_celery.store.step import Effects

T = TypeVar("T")


def start(runtime: Runtime, draft: Draft, options: Mapping[str, Any], digest: bytes, **block: Any) -> str:
    """`options` may hold `parent`, and the `producer` to send with. `digest` stands for the call's arguments."""
    around = ambient.current()
    if draft.key_policy in ANSWERED_AT_THE_CALL and (draft.after or around.transaction):
        raise ValueError(
            f"on_conflict={draft.key_policy!r} is answered at the call, "
            "so it works neither with after= nor inside vega.transaction"
        )
    origin, task_id = locate(runtime, draft.id, draft.name.encode(), digest)
    if "parent" in options:
        parent = options["parent"]
        origin = replace(origin, parent_id=None if parent is None else drafting.task_id_of("parent", parent))
    draft, origin = (
        replace(draft, id=task_id, has_new_id=draft.id is None and origin.claim is None),
        replace(origin, **block),
    )
    may_be_staged = not draft.is_open and draft.key_policy not in ANSWERED_AT_THE_CALL
    if writes := around.transaction or (may_be_staged and transaction.implied(runtime)):
        task_id = fenced(runtime, partial(writes.stage, draft, origin), may_wait=False)
    else:
        task_id = fenced(runtime, partial(_commit, runtime, draft, origin, options))
    note_call(runtime, origin, task_id)
    handling = sys.exc_info()[1]
    if handling is not None:
        for holder in filter(None, (own_attempt(runtime), around.scope)):
            holder.unwinding.note(handling, task_id)
    runtime.run_if_eager(task_id)
    return task_id


def note_call(runtime: Runtime, origin: Origin, task_id: str) -> None:
    if origin.call is not None and (attempt := own_attempt(runtime)):
        attempt.call_of.setdefault(task_id, origin.call)


def own_attempt(runtime: Runtime) -> Attempt | None:
    attempt = ambient.current().attempt
    if attempt is None or (attempt.runtime is not runtime and attempt.runtime.database.id != runtime.database.id):
        return None
    return attempt


def locate(runtime: Runtime, given_id: str | None, *call_parts: bytes) -> tuple[Origin, str]:
    """Where the call comes from, and the id of its task."""
    around, attempt = ambient.current(), own_attempt(runtime)
    if attempt is None:
        return Origin(None if around.attempt else around.parent_id), given_id or new_id()
    if not attempt.in_body:
        return Origin(around.parent_id, spared=True), given_id or new_id()
    handling = sys.exc_info()[1]
    stops: tuple[type[BaseException], ...] = (Aborted, asyncio.CancelledError) if attempt.signal.seen else (Aborted,)
    spared = any(isinstance(error, stops) for error in exceptions_behind(handling))
    # Clean-up is counted apart, so that a later attempt does not take it for one of its ordinary calls.
    call = f"id {given_id}" if given_id else attempt.name_call(*call_parts, b"!" * spared)
    origin = Origin(around.parent_id, attempt.claim, call, spared, handling is not None)
    return origin, given_id or call_id(attempt.claim.id, attempt.claim.retries, call)


def fenced(runtime: Runtime, write: Callable[[], T], may_wait: bool = True) -> T:
    """A caller's write. In a task it waits out an outage, which would otherwise fail every task that starts another."""
    try:
        return persist(write, in_body=True) if may_wait and own_attempt(runtime) else write()
    except ClaimLost:
        if attempt := ambient.current().attempt:
            attempt.signal.seen = attempt.signal.seen or CancelReason.DEDUPE
        raise Aborted(CancelReason.DEDUPE) from None
    except KeyHeld as held:
        held.holder = Handle(held.holder_id, app=runtime.app)
        raise


def stripes_for(draft_id: str, origin: Origin) -> list[int]:
    """A guess at the locks that a start needs. A wrong one costs a statement or two."""
    if origin.claim is not None:
        return [origin.claim.stripe]
    return [stripe_of(origin.parent_id or draft_id)]


def _start_with_one_statement(runtime: Runtime, draft: Draft) -> Effects | None:
    database = runtime.database
    if letter := fast.start(database, draft.id or "", draft):
        return Effects(letters=[letter])
    return small_joins.start(database, draft) if runtime.has_broker else None


def _commit(runtime: Runtime, draft: Draft, origin: Origin, options: Mapping[str, Any]) -> str:
    task_id = draft.id or ""
    producer = options.get("producer") or options.get("publisher")
    if options.get("connection") is not None:
        producer = runtime.app.amqp.Producer(options["connection"], auto_declare=False)
    if origin == Origin() and (effects := _start_with_one_statement(runtime, draft)):
        runtime.follow_up(effects, producer)
        return task_id
    stripes = stripes_for(task_id, origin) + ([stripe_of(draft.key)] if draft.key else [])
    unseen = [task_id] if draft.has_new_id else []

    def write(work: Work) -> str:
        # A random id needs no look-up, unless an earlier try committed and its reply was lost.
        work.absent.update(unseen)
        unseen.clear()
        return starting.start(work, draft, origin)

    return runtime.apply(write, stripes, producer)
