"""Every column of a task's row, with its type and its default.

The table (`store/schema.py`), the row in memory (`store/rows.py`) and the draft are all made from these classes.
A new column needs a line here, and one in the newest migration. Times are seconds since 1970 by the database's clock.
"""

from dataclasses import dataclass, fields
from typing import Any, get_type_hints

from vega_celery.lifecycle.states import State


@dataclass(eq=False)
class CallColumns:
    """The columns that a call sets."""

    name: str
    id: str | None = None
    kind: str = "task"  # a `Kind`
    label: bytes | None = None
    meta: bytes | None = None

    # In the comments below, "it" is the row's task or join.

    # Its message.
    payload: bytes | None = None  # the arguments
    options: bytes | None = None  # the headers and the route
    canvas: bytes | None = None  # links, chain and chord
    successors: str | None = None  # finds what its success starts, once `canvas` is erased. See `successor_ids`.
    shown: bytes | None = None  # the arguments as text, under `vega_show_arguments`
    takes_input: bool = False  # a join or a chain gives its first argument
    input: bytes | None = None  # that argument
    queue: str | None = None
    priority: int | None = None
    delay: float | None = None  # a countdown that begins once its dependencies are met
    due_at: float | None = None

    # Its attempts, and its end.
    epoch: int = 0  # the last epoch that was given to an attempt
    retries: int = 0
    max_recoveries: int = 0
    cascades: bool = True  # its failure cancels its descendants
    reports: bool = False  # Celery is to be told of its end
    keeps_result: bool = True
    is_wanted: bool | None = None  # its value may become another task's input
    hides_result: bool | None = None  # the value is kept only to be another task's input

    key: str | None = None
    key_policy: str | None = None  # a `Policy`
    key_limit: int | None = None

    # Flow control. See `lifecycle/flow.py`.
    fair_key: str | None = None  # its own, or else its parent's
    throttle_key: str | None = None  # set if it has a throttle
    throttle_claims: int | None = None
    throttle_period: float | None = None

    is_workflow: bool | None = None

    # As a part of a workflow's call. See `lifecycle/offers.py`.
    likeness: str | None = None
    offered_by: str | None = None  # the workflow among whose offers it looks before it runs

    may_ride: bool | None = None  # as a branch, it can travel in a parcel

    # As a join.
    plan: str | None = None  # a `Plan`, as JSON
    undo: bytes | None = None  # the drafts of its compensation
    is_open: bool = False  # it may get more branches
    named: bool = False  # its branches have names

    # Runs under one id, and resumed runs.
    origin_id: str | None = None  # the run that this one resumes
    lineage: str | None = None  # of a resumed run: see `lineage` in `lifecycle/drafts.py`
    call: str | None = None  # tells a repeat of the call that wrote the row from another call with its id
    run: str | None = None  # the ids of the tasks that it starts are made from this; if empty, from its own id
    known_as: str | None = None  # the id that Celery knows it by, if that is not its own


class TaskColumns(CallColumns):
    """All the columns."""

    seq: int  # rises in the order of writing
    id: str
    app: str | None = None  # whose broker and result backend it uses
    state: State
    reason: str | None = None  # set when a cancel is accepted, and kept even if the body goes on to its real outcome
    cause_id: str | None = None
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None
    result: bytes | None = None
    error: bytes | None = None
    progress: bytes | None = None
    states: bytes | None = None  # the latest of its custom states and retries
    keeps_payload: bool = False  # it keeps its arguments after a success, since a resume may run it again
    report_at: float | None = None  # when upkeep is to report its end to Celery; empty if no report is owed

    # What it is found by. See `lifecycle/search.py`.
    search: bytes | None = None
    error_text: bytes | None = None
    error_group: bytes | None = None
    error_source: str | None = None  # the task that raised its error, if that is another
    failed_at: float | None = None  # when it failed, or was held

    # Its place in the tree.
    parent_id: str | None = None
    root_id: str
    stripe: int  # the lock of its tree
    role: str = "child"  # a `Role`
    has_children: bool = False
    doom_id: str | None = None  # the cause with which its descendants are cancelled, also those still to be written
    spared: bool = False  # it is clean-up, which no cancel from above reaches
    is_pruned: bool = False  # some of its children have been pruned

    # Waits.
    watched: bool = False  # others may be waiting for it
    notifies: str | None = None  # a `Wanted`: what PostgreSQL tells listeners of, since a caller has waited for it
    has_gates: bool = False  # it waits for others before it starts
    blockers: int = 0  # how many tasks it still waits for

    # Delivery.
    wake_at: float | None = None  # see `lifecycle/timers.py`
    sent_at: float | None = None  # see `lifecycle/sending.py`
    rides: bool = False  # it travels in a parcel, and has no message of its own
    backoff: float | None = None  # how much longer its message must be missing before it is sent again
    redelivered: bool | None = None

    # Attempts. Only an attempt whose epoch is `live_epoch` or `twin_epoch` may write.
    attempt: int = 0
    live_epoch: int | None = None
    settled_epoch: int | None = None  # of the attempt whose outcome was recorded
    claim: str | None = None  # the token of the delivery that claimed it
    worker_id: str | None = None  # who holds its claim, its message or its open block
    worker: str | None = None  # the hostname
    is_monitored: bool | None = None  # a worker has sent Celery's events of it, so its end needs an event too
    backup_after: float | None = None
    twin_epoch: int | None = None  # the `twin_*` columns describe a backup that runs beside the attempt
    twin_claim: str | None = None
    twin_worker_id: str | None = None
    recoveries: int = 0
    shared_losses: int | None = None  # how often it was lost together with other tasks, and used up no recovery
    was_likeliest: bool | None = None  # it was the likeliest cause of the last shared loss

    key_turn: int | None = None  # set while it holds its key or waits for it: its place in line
    key_slot: int | None = None  # set while it holds its key

    # As a branch.
    branch: int | None = None
    branch_name: str | None = None  # JSON
    windowed: bool = False  # it has one of its join's `max_parallel` places
    spent: bool = False  # its result was handed to a compensation, so no resume may reuse it

    # As a join.
    phase: str | None = None  # a `Phase`
    borrows: bool = False  # some branches are tasks that were started elsewhere
    compensates: bool = False  # it has a compensation that has not started, or undos that have not all ended
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    slack: int = 0  # how many more successes are sure to decide nothing
    next_branch: int = 0  # the first branch that `max_parallel` still holds back

    resumed_id: str | None = None  # the run that resumes this one
    is_resumed_above: bool | None = None  # a task in its unbroken line of unsuccessful ancestors has been resumed

    # As a workflow. Its calls are in `vega_steps`.
    calls: int | None = None  # how many it has recorded; empty until a new run or a retry has begun its record
    parks: int | None = None
    parked_on: int | None = None  # the number of the call whose answer it waits for
    is_waking: bool | None = None  # its next claim goes on with the attempt that parked
    is_held: bool | None = None  # it cannot be replayed, or is a workflow's task that no worker knows; `error` says why
    undone_from: int | None = None  # once its undos have begun: no call from this number on is owed one

    # As a promise, or an undo that failed: until this is set, it is not pruned.
    is_received: bool | None = None  # a waiter has had the promise's outcome, or `forget()` was called


TYPES: dict[str, Any] = get_type_hints(TaskColumns)
DEFAULTS: dict[str, Any] = {name: getattr(TaskColumns, name, None) for name in TYPES}
SET_BY_A_CALL = tuple(field.name for field in fields(CallColumns))
BLOBS = tuple(name for name, kind in TYPES.items() if kind == bytes | None)
"""The large columns, which are read only on request."""
