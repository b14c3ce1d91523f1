"""What one task can wait for in another."""

from typing import NamedTuple

from vega_celery.lifecycle.states import Word


class WaitKind(Word):
    AFTER = "after"
    FEED = "feed"  # the next step of a chain, which takes the target's result
    RESULT = "result"  # a returned handle
    BRANCH = "branch"  # a borrowed branch
    STOP = "stop"  # a compensation or an undo waits until the target has really ended
    RELEASE = "release"  # a task that cancelled the target keeps its key until the target has really ended
    OWNER = "owner"  # an open block, or what may be clean-up, in the target's body
    AWAIT = "await"  # a parked workflow; `branch` is the epoch of the stretch that parked
    USES = "uses"  # never armed: a workflow has the target's handle, so the target is not pruned
    ADDED = "added"  # never armed: the `add` with this id borrowed the task in `branch_name`


# These keep the waiter from starting.
GATES = (WaitKind.AFTER, WaitKind.FEED)
# Delivered as soon as the target has ended or its cancel is accepted.
ON_VERDICT = (WaitKind.AFTER, WaitKind.FEED, WaitKind.RESULT, WaitKind.BRANCH)
# Delivered when the target has really ended; `OWNER` also when its body returns a handle or retries.
ON_END = (WaitKind.STOP, WaitKind.RELEASE, WaitKind.OWNER, WaitKind.AWAIT)


class Wait(NamedTuple):
    waiter_id: str
    kind: str
    target_id: str
    branch: int
    branch_name: str | None
    pending: bool  # armed, and not yet delivered


class Wanted(Word):
    """What a caller who waits for a task is to be woken by."""

    END = "end"
    CHANGE = "change"  # of its state or its progress
