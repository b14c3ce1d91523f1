"""What one task can wait for in another."""

from typing import NamedTuple

from vega_celery.lifecycle.states import Word


class WaitKind(Word):
    AFTER = "after"
    FEED = "feed"  # the next step of a chain, which takes the target's result
    RESULT = "result"  # a returned handle
    BRANCH = "branch"  # a borrowed branch
    STOP = "stop"  # a compensation waits until the target has really ended
    RELEASE = "release"  # so does the key of a task that cancelled the target
    OWNER = "owner"  # an open block, or what may be clean-up, in the target's body
    ADDED = "added"  # never armed: the `add` with this id borrowed the task in `branch_name`


GATES = (WaitKind.AFTER, WaitKind.FEED)
ON_VERDICT = (WaitKind.AFTER, WaitKind.FEED, WaitKind.RESULT, WaitKind.BRANCH)
ON_END = (WaitKind.STOP, WaitKind.RELEASE, WaitKind.OWNER)


class Wait(NamedTuple):
    waiter_id: str
    kind: str
    target_id: str
    branch: int
    branch_name: str | None
    pending: bool
