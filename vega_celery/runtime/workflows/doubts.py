"""Ends a stretch over a call in doubt, and makes a check of the stretch that follows. See `settle.records.doubts`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vega_celery.lifecycle.workflows import DOUBTS, NO_CALL, Call, CallKind
from vega_celery.runtime.workflows import mismatches
from vega_celery.runtime.workflows.matching import InDoubt
from vega_celery.runtime.workflows.record import Record
from vega_celery.runtime.workflows.stops import Held, Parked
from vega_celery.settle.records import doubts
from vega_celery.store.claims import Claim
from vega_celery.store.unit_of_work import UnitOfWork

Commit = Callable[[Callable[[UnitOfWork], Any]], Any]

AT_ONCE = Call(NO_CALL, CallKind.WAIT.value, "", "", until=0.0)
"""A park on this is over as soon as it is committed."""


def ask(commit: Commit, claim: Claim, record: Record, name: str, in_doubt: InDoubt) -> Parked | Held:
    """Stores the doubt. The run parks for a check if that may dispel it, and is held otherwise."""
    asked = record.carried.doubts
    message = mismatches.in_doubt(claim.id, name, in_doubt.why, in_doubt.may_reuse)
    number = asked[name].number if name in asked else DOUBTS + len(asked)
    doubt = Call(number, CallKind.DOUBT.value, name, in_doubt.left_out, doubt=message)
    return Parked(AT_ONCE) if commit(partial(doubts.ask, claim=claim, doubt=doubt)) else Held(message)


def to_check(record: Record) -> Call | None:
    return next((doubt for doubt in record.carried.doubts.values() if not doubt.is_answered), None)


def record_for_check(commit: Commit, claim: Claim) -> Record:
    return Record(commit(partial(doubts.record_to_check, claim=claim)))


def end_check(commit: Commit, claim: Claim, record: Record, doubt: Call) -> Parked | Held:
    """Whatever has ended the body, the earlier calls that it has made again are checked."""
    passed = record.passed
    commit(partial(doubts.end_check, claim=claim, doubt=doubt, reached=passed[-1].number + 1 if passed else 0))
    return Parked(AT_ONCE) if any(call.digest == doubt.digest for call in passed) else Held(doubt.doubt or "")
