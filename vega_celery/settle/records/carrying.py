"""Carries a workflow's record over to a retry or a resumed run, which takes calls from it by their digests."""

from collections import defaultdict, deque
from collections.abc import Iterator

from vega_celery.lifecycle.drafts import Kind, Phase
from vega_celery.lifecycle.offers import THEN
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import (
    CARRIED,
    STARTS,
    THEN_DIGEST,
    Answer,
    Call,
    CallKind,
    branch_digests,
    last_failures,
)
from vega_celery.settle import resuming, reusing, runs
from vega_celery.settle.joins import compensation
from vega_celery.settle.records import doubts, offering, parts, starts
from vega_celery.store import offers, pruning, waits, workflows
from vega_celery.store.claims import Claim
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_SOME_PART = b"*"


def carry_over(work: UnitOfWork, claim: Claim) -> list[Call]:
    """Begins the record of a retry or a resumed run, and returns it. Raises `NotYet`."""
    row = runs.claimed(work, claim)
    calls = workflows.of(work, row)
    if row.calls is not None:
        return calls  # this was committed before, and the reply was lost
    earlier, calls, carried = carried_from(work, row, calls)
    is_resume = earlier is not row
    calls = doubts.prepared(work, earlier, calls, carried)
    workflows.replace_all(work, row, calls)
    calls = calls[: len(carried)]
    offering.make(work, row, calls)
    row.calls = 0
    row.is_workflow = True
    if is_resume:
        offers.remove_all(work, earlier)
        for call in calls:
            resuming.restart_below(work, reusing.leftovers_of_step(work, call), row)
        # No lock is needed, since the earlier run keeps these tasks meanwhile.
        targets = {call.target for call in calls if call.target is not None}
        for target_id in targets - {wait.target_id for wait in waits.of(work, row, [WaitKind.USES])}:
            waits.add(work, row, WaitKind.USES, target_id)
    return calls


def carried_from(
    work: UnitOfWork, row: Row, calls: list[Call], is_resume: bool = False
) -> tuple[Row, list[Call], list[Call]]:
    """The run whose record is carried over, its calls, and what becomes of them. `calls` are the row's own.

    With `is_resume`, they are carried to a run that resumes the row.
    """
    earlier = row
    # A run that was cancelled before it began has no record, and passes on that of the run before it.
    while not calls and (origin := work.find(earlier.origin_id)):
        earlier = origin
        calls = workflows.of(work, earlier)
    calls = [call for call in calls if call.kind != CallKind.DOUBT]
    is_resume = is_resume or earlier is not row
    for join in work.rows(call.target for call in calls if call.kind == CallKind.OPEN and call.target).values():
        if compensation.has_run_or_will(work, join):
            starts.require_stopped(work, join)  # until then it is not known which of its branches are spent
    if is_resume and earlier.calls is not None and (earlier.reason is not None or earlier.settled_epoch is None):
        # The run was cancelled or lost, so its last failures may never have reached the body.
        unseen = last_failures([call for call in calls if call.number < CARRIED and not call.ended_run])
        calls = [call._replace(ended_run=True) if call.number in unseen else call for call in calls]
    if is_resume and earlier.retries and any(call.undo_id is not None for call in calls if call.kind in STARTS):
        parts.spend_shared(work, earlier)
    carried = [
        call._replace(number=CARRIED + index, source=None, ended_run=False)
        for index, call in enumerate(_Carrier(work, list(doubts.noted(_in_order(calls))), is_resume).carried())
    ]
    return earlier, calls, carried


def _in_order(calls: list[Call]) -> list[Call]:
    """Puts each carried call that the attempt went past back in its place among those that it made."""
    left = deque(call for call in calls if call.number >= CARRIED)
    ordered = []
    for call in calls[: len(calls) - len(left)]:
        while left and left[0].number < (call.source or 0):
            ordered.append(left.popleft())
        ordered.append(call)
    return [*ordered, *left]


class _Carrier:
    """Decides, for each call, whether its answer stands, it is made again, or it is dropped."""

    def __init__(self, work: UnitOfWork, calls: list[Call], is_resume: bool) -> None:
        self._work = work
        self._is_resume = is_resume
        # A resumed run owes no undo for the earlier run: those have all succeeded.
        self._calls = [call._replace(undo=None) for call in calls] if is_resume else calls
        self._started = work.rows(call.target for call in calls if call.kind in STARTS and call.target)
        self._accepted = self._accepted_failures()
        self._restarted: set[str] = set()
        self._undone_joins = {call.target for call in calls if call.kind == CallKind.OPEN and self._is_undone(call)}
        # A join that stands in for a closed one has borrowed its branches, and has undone them.
        borrows = (call for call in calls if call.kind == CallKind.BORROW)
        self._undone_branches = {call.target for call in borrows if _join_of(call) in self._undone_joins}
        self._added: dict[str, list[bytes]] = defaultdict(list)  # by an open join's id
        for call in calls:
            if call.kind in (CallKind.ADD, CallKind.BORROW) and call.answer == Answer.VALUE and call.target:
                self._added[_join_of(call)].append(call.short_identity)

    def carried(self) -> Iterator[Call]:
        # A call that an attempt has left behind may come before the start of its task, or of its join.
        starts = {}
        for kinds in ((CallKind.START, CallKind.OPEN), (CallKind.ADD,)):
            for call in (call for call in self._calls if call.kind in kinds):
                starts[call.number] = self._start(call)
                if starts[call.number].answer == Answer.AGAIN and call.target is not None:
                    self._restarted.add(call.target)
        for call in self._calls:
            if call.kind == CallKind.STEP:
                yield self._step(call)
            elif call.kind == CallKind.BORROW:
                if _join_of(call) not in self._restarted and self._stands(call):
                    yield call
            elif call.kind in STARTS:
                yield starts[call.number]
            elif self._stands(call):
                yield call

    def _accepted_failures(self) -> set[str | None]:
        """The tasks whose failure or cancel the body has seen, or caused, and has gone on from.

        It may have done their work in another way since, so they are not started again.
        """
        seen = [call for call in self._calls if call.saw_failure and call.kind not in STARTS]
        accepted = {call.target for call in seen if not call.ended_run}
        failed_ids = [row.id for row in self._started.values() if row.verdict not in (None, State.SUCCESS)]
        for wait in pruning.waits_on(self._work, failed_ids):
            join = self._work.find(wait.waiter_id) if wait.kind == WaitKind.BRANCH else None
            if join is not None and join.state is State.SUCCESS and self._work.row(wait.target_id).state is State.ERROR:
                accepted.add(wait.target_id)
        return accepted - {call.target for call in seen if call.ended_run and call.kind == CallKind.WAIT}

    def _stands(self, call: Call) -> bool:
        is_outdated = call.saw is not None and call.target in self._restarted
        return call.is_answered and not is_outdated and (not call.ended_run or call.kind == CallKind.PATCH)

    def _step(self, call: Call) -> Call:
        if call.undo_id is not None:
            return _undone(call)
        # What has been done, and not undone, is not done again by a retry, which nobody has looked at.
        has_effect = call.answer == Answer.UNSTORED or (call.answer == Answer.VALUE and call.undo is not None)
        if call.is_answered and (not call.ended_run or (has_effect and not self._is_resume)):
            return call
        return _again(call)._replace(undo=None)

    def _start(self, call: Call) -> Call:
        """A start that is made again keeps its target, so that the new task takes over from the earlier one."""
        row = self._started.get(call.target or "")
        join_id = _join_of(call) if call.kind == CallKind.ADD else ""
        # A branch that was reused is still the child of the join that first ran it.
        joins = {join_id} if row is None else {join_id, row.parent_id}
        is_undone_branch = bool(join_id) and (bool(joins & self._undone_joins) or call.target in self._undone_branches)
        if self._is_undone(call) or is_undone_branch or (join_id and row is not None and row.spent):
            return _undone(call)
        if call.answer == Answer.AGAIN or call.has_error:
            return _again(call) if call.ended_run else call
        if call.ended_run and call.undo is None:
            return _again(call)._replace(target=None)  # each run that fails needs its own clean-up
        if call.kind == CallKind.ADD:
            is_made_again = join_id in self._restarted
        else:
            is_made_again = row is not None and row.id not in self._accepted and self._is_made_again(call, row)
        if not is_made_again:
            return self._kept(call, row)
        if call.kind == CallKind.OPEN and row is not None:
            return self._open_again(call, row)
        if row is None or row.spent:
            return _again(call)
        if row.state is State.SUCCESS:
            return _again(call)._replace(saw=State.SUCCESS.value)
        return _again(call)._replace(value=self._parts_that_succeeded(call, row))

    def _is_undone(self, call: Call) -> bool:
        """An open join also is if the run that resumed it was."""
        row = self._started.get(call.target or "") if call.kind == CallKind.OPEN else None
        return call.undo_id is not None or (row is not None and runs.latest(self._work, row).spent)

    def _open_again(self, call: Call, row: Row) -> Call:
        """What the block holds is carried over call by call, unless only its `then` is left to run."""
        work = self._work
        has_failed = row.verdict not in (None, State.SUCCESS)
        if _has_then(row) and has_failed and row.phase == Phase.DECIDED and not row.is_open:
            has_same_value = row.succeeded == row.total or reusing.failures_stand(work, row)
            if row.state is State.SUCCESS or (has_same_value and not compensation.has_run_or_will(work, row)):
                return self._kept(call, row)._replace(value=_SOME_PART)
            if any(parts.has_begun(part) for _, part, _ in parts.of_call(work, call)):
                return _again(call)._replace(value=THEN_DIGEST, detail=None)
        return _again(call)._replace(target=None, detail=None)

    def _kept(self, call: Call, row: Row | None) -> Call:
        if row is not None and row.id in self._accepted and row.verdict is not None:
            call = call._replace(saw=row.verdict.value)
        if row is not None and call.kind == CallKind.OPEN and not call.detail:
            call = call._replace(detail=b"".join(self._added[row.id]))
        return call

    def _parts_that_succeeded(self, call: Call, failed: Row) -> bytes | None:
        numbers = parts.branches_that_worked(self._work, call)
        if call.kind == CallKind.START and failed.kind == Kind.JOIN:
            digests = dict(enumerate(branch_digests(call.detail))) | {THEN: THEN_DIGEST}
            return b"".join(digest for number, digest in digests.items() if number in numbers) or None
        return _SOME_PART if numbers or failed.calls or failed.has_children else None

    def _is_made_again(self, call: Call, row: Row) -> bool:
        if row.verdict not in (None, State.SUCCESS):
            return True
        # A resumed run has a tree of its own, in which each success gets a row that reuses it.
        if not self._is_resume or row.parent_id is None:
            return False
        if call.kind != CallKind.OPEN or row.kind != Kind.JOIN:
            return True
        # A new open join would run `then` and the failures that were tolerated again.
        return not (_has_then(row) or row.succeeded < row.total)


def _join_of(branch: Call) -> str:
    return (branch.detail or b"").decode()


def _has_then(row: Row) -> bool:
    return row.kind == Kind.JOIN and (row.rule.runs_then or row.rule.has_then_steps)


def _again(call: Call) -> Call:
    return call._replace(answer=Answer.AGAIN.value, value=None, saw=None)


def _undone(call: Call) -> Call:
    return _again(call)._replace(generation=call.generation + 1, target=None, undo_id=None)
