"""Calls that a retry or a resumed run can neither reuse nor make again without a guess.

A call that differs from the earlier attempt's may do so for a new answer, or for a deploy. A check tells which: one
stretch replays the earlier attempt's record, and does nothing.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile

from vega_celery.lifecycle.workflows import CARRIED, CLEANED_UP, EARLIER, Answer, Call, CallKind, Ruling
from vega_celery.settle import runs
from vega_celery.store import workflows
from vega_celery.store.claims import Claim
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def noted(calls: list[Call]) -> Iterator[Call]:
    """The calls of a record that is about to be carried over, with their doubts. They lose their ties by number."""
    by_number = {call.number: call for call in calls}
    inputs = {call.number: json.loads(call.inputs) for call in calls if call.inputs}
    takers = defaultdict(list)
    for number, sources in inputs.items():
        for source in sources:
            takers[source].append(by_number[number])
    replaced = {call.replaces for call in calls}
    last_reached = max((call.source or call.replaces or 0 for call in calls), default=0)
    for call in calls:
        doubt = call.doubt
        undone = (by_number[source] for source in inputs.get(call.number, ()) if by_number[source].undo_id is not None)
        if source := next(undone, None):
            doubt = f"it was given the value of {source.name}, whose undo may have reversed it too"
        # A value that the work itself also needs, such as an order that was looked up, is no receipt for a refund.
        given_to = takers[call.number]
        if given_to and not call.ended_run and all(taker.ended_run and not taker.has_error for taker in given_to):
            doubt = f"{CLEANED_UP} {given_to[0].name}, which may have reversed it"
        was_skipped = call.ruling == Ruling.CHECKED and call.number < last_reached
        is_passed = call.ruling == Ruling.PASSED or call.ended_run or call.number in replaced or was_skipped
        call = call._replace(is_recent=call.number < CARRIED and not call.ended_run)
        yield call._replace(doubt=doubt, ruling=Ruling.PASSED.value if is_passed else None, inputs=None, replaces=None)


def prepared(work: UnitOfWork, earlier: Row, calls: list[Call], carried: list[Call]) -> list[Call]:
    """The `carried` calls and, if one that is kept comes after one that will answer anew, the record for a check."""
    answers_anew = (call for call in carried if call.answer == Answer.AGAIN and not call.has_succeeded)
    first_anew = next((call.number for call in answers_anew), EARLIER)
    # Until then the objects that a step is given cannot have changed in a way that matters.
    carried = [
        call._replace(closure=call.closure.partition(".")[0])
        if call.closure and call.number < first_anew and call.ruling != Ruling.PASSED
        else call
        for call in carried
    ]
    expected = [call for call in carried if call.ruling != Ruling.PASSED]
    kept = {
        call.own_key: call.number for call in expected if call.is_of_its_line or (call.is_expected and call.is_kept)
    }
    if max(kept.values(), default=0) < first_anew:
        return carried
    carried = [
        call._replace(ruling=Ruling.UNCHECKED.value) if call.number > first_anew and call.ruling is None else call
        for call in carried
    ]
    made = list(takewhile(lambda call: call.number < CARRIED and call.is_answered, calls))
    if not kept.keys() <= {call.own_key for call in made}:
        made = workflows.earlier(work, earlier) or made  # that attempt did not come as far as the one before it
    length = max((call.number + 1 for call in made if call.own_key in kept), default=0)
    # A reused task has a new id, which is no new answer. With another id here too, a call that takes it differs.
    renamed = {call.own_key for call in carried if _is_reused_under_a_new_id(call)}
    made = [call._replace(target=f"{call.target}'") if call.own_key in renamed else call for call in made[:length]]
    return carried + [
        call._replace(number=EARLIER + call.number, undo=None, undo_id=None, replaces=None, ruling=None)
        for call in made
    ]


def _is_reused_under_a_new_id(call: Call) -> bool:
    is_reused = call.has_succeeded or (call.kind == CallKind.OPEN and not call.generation)
    return call.answer == Answer.AGAIN and is_reused and call.given_id is None


def ask(work: UnitOfWork, claim: Claim, doubt: Call) -> bool:
    """Stores the doubt. True if a check may dispel it, since a check would come to the call that it names.

    One with no name asks only for the sites, which any check gives.
    """
    row = runs.claimed(work, claim)
    is_checked = any(not doubt.name or call.own_key == doubt.digest for call in workflows.earlier(work, row))
    workflows.remove(work, row, doubt.number)
    workflows.write(work, row, (doubt if is_checked else doubt.answered())._replace(at=work.now))
    return is_checked


def record_to_check(work: UnitOfWork, claim: Claim) -> list[Call]:
    return workflows.earlier(work, runs.claimed(work, claim))


def end_check(work: UnitOfWork, claim: Claim, doubt: Call, sites: Mapping[str, str]) -> None:
    """`sites` has, by its key, the site of each call that the check has come to."""
    row = runs.claimed(work, claim)
    workflows.answer(work, row, doubt.answered())
    workflows.mark_checked(work, row, sites)
