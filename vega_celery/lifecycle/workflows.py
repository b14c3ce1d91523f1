"""A workflow's record: the calls that its body has made, each with its answer."""

import hashlib
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from vega_celery.lifecycle.states import State, Word

MOST_CALLS = 10_000
MOST_PARKS = 1_000

CARRIED = 1_000_000
"""Calls that a retry or a resume has carried over are numbered from here, until the body makes them again."""

DOUBTS = 2 * CARRIED
"""The doubts of an attempt are numbered from here."""

EARLIER = 3 * CARRIED
"""From here on lies a copy of the earlier attempt's record, for a check. A replay does not read it."""

NO_CALL = -1
"""The `parked_on` of a workflow that waits for something which its record does not show."""


class CallKind(Word):
    STEP = "step"
    START = "start"  # of a task or a join
    OPEN = "open"  # of a scope or an open join
    ADD = "add"  # of a branch to an open join
    BORROW = "borrow"  # adds a task that was started elsewhere
    CLOSE = "close"
    WAIT = "wait"
    SLEEP = "sleep"
    NOW = "now"
    PATCH = "patch"
    LOOK = "look"  # reads a task, as `ready()` does
    ACT = "act"  # changes a task, as `cancel()` does
    DOUBT = "doubt"  # no call, but the question whether to make one. While it has no answer, a check is due.


STARTS = (CallKind.START, CallKind.OPEN, CallKind.ADD, CallKind.BORROW)
TASK_WORK = (CallKind.START, CallKind.OPEN, CallKind.ADD)
WORK = (CallKind.STEP, *TASK_WORK)
"""The calls that run the user's code."""
BRANCH_DIGEST = 8
"""The bytes of each branch's digest, in the record of a join's start."""
TAKEN = bytes(BRANCH_DIGEST)
"""In a carried join, stands for the digest of a branch that another join has taken."""
THEN_DIGEST = b"t" * BRANCH_DIGEST
"""In the value of a carried join that failed, comes last if its `then` has done work."""
CLEANED_UP = "its value went to the clean-up"
"""How that kind of a carried call's `doubt` begins."""
_WITHOUT_EFFECT = (CallKind.SLEEP, CallKind.NOW, CallKind.LOOK, CallKind.CLOSE)


class Answer(Word):
    NONE = "none"  # a wait is not over, or a step has begun and may have been cut short
    VALUE = "value"
    ERROR = "error"
    UNSTORED = "unstored"  # a step returned a value that cannot be stored, and fails with that error
    AGAIN = "again"  # only of a carried call: it is to be made again


class Ruling(Word):
    # Of a doubt:
    REPEAT = "repeat"
    REUSE = "reuse"
    # Of a carried call:
    UNCHECKED = "unchecked"  # it comes after a call that answers anew, and no check has come to it
    CHECKED = "checked"  # given the earlier answers the body still makes it, so any difference comes from new ones
    PASSED = "passed"  # the body is not expected to make it again, so a call that differs from it is no surprise


class Call(NamedTuple):
    """A row of `vega_steps`, without its task's id."""

    number: int  # its place in the record
    kind: str  # a `CallKind`
    name: str
    digest: str  # of its kind, name and arguments; then "#", and how often the body has made that same call
    generation: int = 0  # how often it has been undone in earlier runs
    answer: str = Answer.NONE.value
    # The value or the error. Of a start that is to be made again: the digests of those parts of it that succeeded.
    # Of an open join: set if its `then` is to be resumed.
    value: bytes | None = None
    target: str | None = None  # the task that it started, waited for, read or changed
    saw: str | None = None  # the final state in which it found or left its target
    # A step: the ids that it started, as JSON. A join: its branches' digests. An added branch: its join's id.
    # An open join that an earlier attempt has closed: the `short_identity` of each of its branches.
    detail: bytes | None = None
    undo: bytes | None = None  # a draft
    undo_id: str | None = None  # set when the undo starts
    until: float | None = None  # the end of a sleep, or a wait's timeout
    source: int | None = None  # the carried call that it has taken the place of
    ended_run: bool = False  # its error ended the run, or it was clean-up for that error
    at: float | None = None  # when the body first came to it
    took: float | None = None  # seconds until its answer
    given_id: str | None = None  # the `task_id` of a start, unless an earlier attempt's task has that
    site: str | None = None  # the code and the lines from which the body made it
    key: str | None = None  # stands for the digest in its identity, since its count among like calls may change
    inputs: bytes | None = None  # as JSON, the numbers of the calls whose values it was given
    # Of a step: a digest of its function's plain variables; then ".", and one of what its objects hold.
    # Of a join: a digest of its `then`.
    closure: str | None = None
    replaces: int | None = None  # the carried call that it was made instead of, which stays in the record
    doubt: str | None = None  # of a carried call: why its effect may be gone. Of a doubt: the message.
    ruling: str | None = None  # a `Ruling`
    is_recent: bool = False  # of a carried call: the latest attempt made it, and not as clean-up

    @property
    def is_answered(self) -> bool:
        return self.answer != Answer.NONE

    @property
    def likeness(self) -> str:
        """The same for all calls of one kind, name and arguments."""
        return self.digest.partition("#")[0]

    @property
    def is_progress(self) -> bool:
        """False for the mere beginning of a step, which may be what kills the process each time."""
        return self.is_answered or self.kind != CallKind.STEP

    @property
    def is_reused(self) -> bool:
        """Whether its answer was carried over."""
        return self.source is not None and self.took == 0

    @property
    def has_succeeded(self) -> bool:
        """Of a carried call. A task that is still under way counts."""
        return self.answer == Answer.VALUE or self.saw == State.SUCCESS

    @property
    def owes_undo(self) -> bool:
        """Of a join of an earlier attempt: whether it has an undo, and has not failed."""
        return self.undo is not None and self.answer == Answer.VALUE and self.value is None and not self.saw_failure

    @property
    def has_worked_in_then(self) -> bool:
        """Of a carried join that failed."""
        return branch_digests(self.value)[-1:] == [THEN_DIGEST]

    @property
    def only_lends(self) -> bool:
        """Of a carried open join: whether a new one takes its place, and finds its `then` among the offers."""
        return self.kind == CallKind.OPEN and self.has_worked_in_then

    @property
    def went_to_clean_up(self) -> bool:
        return self.doubt is not None and self.doubt.startswith(CLEANED_UP)

    @property
    def is_kept(self) -> bool:
        """Of a carried call: whether all or part of it is not to happen again."""
        return self.answer != Answer.AGAIN or self.has_succeeded or self.value is not None

    @property
    def is_expected(self) -> bool:
        """Of a carried call: whether it is work that the body should come to again."""
        return self.kind in WORK and self.ruling != Ruling.PASSED

    @property
    def has_error(self) -> bool:
        return self.answer in (Answer.ERROR, Answer.UNSTORED)

    @property
    def saw_failure(self) -> bool:
        return self.saw in (State.ERROR, State.CANCELLED)

    @property
    def is_of_its_line(self) -> bool:
        """Of a carried call: whether its answer, such as a key or a time, may be wrong for a like call elsewhere."""
        if self.kind in (CallKind.NOW, CallKind.SLEEP):
            return True
        if self.kind == CallKind.STEP:
            return self.value is not None
        return self.kind in WORK and self.is_kept

    @property
    def own_key(self) -> str:
        """Tells it from the workflow's other calls, also from those of other attempts."""
        return self.key or self.digest

    @property
    def identity(self) -> str:
        """The same in every run of a workflow, until the call is undone."""
        return f"{self.own_key}/{self.generation}"

    @property
    def short_identity(self) -> bytes:
        return hashlib.blake2b(self.identity.encode(), digest_size=BRANCH_DIGEST).digest()

    def answered(self, value: bytes | None = None) -> "Call":
        return self._replace(answer=Answer.VALUE.value, value=value)

    def failed(self, error: bytes | None) -> "Call":
        return self._replace(answer=Answer.ERROR.value, value=error)


def branch_digests(joined: bytes | None) -> list[bytes]:
    return [joined[at : at + BRANCH_DIGEST] for at in range(0, len(joined), BRANCH_DIGEST)] if joined else []


def last_failures(calls: Sequence[Call]) -> set[int]:
    """The failures after which nothing else was done, as when a loop of tries gives up, and the calls among them."""

    def has_failed(call: Call) -> bool:
        # A failure that was carried over has been gone on from before, perhaps by a call that is yet to be reused.
        return not call.is_reused and (call.has_error or (call.saw_failure and call.kind == CallKind.LOOK))

    tail = list(takewhile(lambda call: has_failed(call) or call.kind in _WITHOUT_EFFECT, reversed(calls)))
    first = min((call.number for call in tail if has_failed(call)), default=None)
    return set() if first is None else {call.number for call in tail if call.number >= first}
