"""Turns drafts into `idle` rows. Nothing here changes, or locks, a row that exists."""

from collections.abc import Sequence
from typing import Any

from vega_celery.lifecycle.drafts import Draft, Kind, Phase, Role, new_id
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.store import waits
from vega_celery.store.database import stripe_of
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_LONG_ID = 512  # bytes. An id up to this long can be indexed together with any other id.


def position(task_id: str, parent: Row | None) -> dict[str, Any]:
    """The columns that place a new row in its tree."""
    if parent is None:
        return {"root_id": task_id, "stripe": stripe_of(task_id)}
    return {"parent_id": parent.id, "root_id": parent.root_id, "stripe": parent.stripe}


def fair_key(draft: Draft, parent: Row | None) -> str | None:
    """A task's own, or else the one that it inherits."""
    return draft.fair_key or (parent.fair_key if parent else None)


def detached(draft: Draft, caller: Row | None) -> Draft:
    """The draft of a task that `caller` starts as the root of a tree, for others to share."""
    return draft.but(fair_key=fair_key(draft, caller))


def write(work: UnitOfWork, draft: Draft, parent: Row | None, fed_by: Row | None = None, **columns: Any) -> Row:
    """Writes the draft's row and its unarmed waits. `fed_by` is the step before it in a chain."""
    task_id = draft.id or new_id()
    columns.setdefault("app", draft.app or work.transaction.database.app.id)
    if key := fair_key(draft, parent):
        columns.setdefault("fair_key", key)
    if draft.decides is not None:  # the promise is not read, since a caller's transaction may not see it
        columns |= {"parent_id": draft.decides, **position(draft.decides, None)}
    row = work.create({**draft.columns(), "id": task_id, **position(task_id, parent), **columns})
    if len(task_id.encode()) > _LONG_ID:
        _reserve_waits(work, row, parent)
    if draft.reused is not None:
        work.succeed(row, draft.reused, "reused")
        row.finished_at = draft.reused_from
        return row
    if draft.kind != Kind.TASK:
        row.phase = Phase.GATED.value
        row.compensates = draft.undo is not None
    for target_id in draft.after:
        waits.add(work, row, WaitKind.AFTER, target_id)
    if fed_by is not None:
        waits.add(work, row, WaitKind.FEED, fed_by.id)
    if draft.follows is not None:
        waits.add(work, row, WaitKind.RESULT, draft.follows)
    row.has_gates = bool(draft.after) or fed_by is not None or draft.follows is not None
    return row


def _reserve_waits(work: UnitOfWork, row: Row, ancestor: Row | None) -> None:
    """Writes now a wait like each that a later cancel could need between an ancestor and this row.

    PostgreSQL cannot index a wait between two very long ids. This way it refuses the call, and not the cancel.
    """
    while ancestor is not None:
        if ancestor.key is not None or ancestor.compensates:
            waits.add(work, ancestor, WaitKind.RELEASE, row.id, branch=-1)  # never armed
        ancestor = work.find(ancestor.parent_id)


def write_chain(work: UnitOfWork, steps: Sequence[Draft], parent: Row, role: Role, **columns: Any) -> list[Row]:
    """Writes the steps as children of `parent`, each of which feeds the next."""
    parent.has_children = True
    rows: list[Row] = []
    for draft in steps:
        is_earlier_step = role is Role.BRANCH and draft is not steps[-1]
        own_role = Role.CHAIN_STEP if is_earlier_step else role
        previous = rows[-1] if rows else None
        rows.append(write(work, draft, parent, fed_by=previous, role=own_role.value, app=parent.app, **columns))
    return rows
