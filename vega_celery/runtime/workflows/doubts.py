"""Ends a stretch over a call in doubt, and makes a check of the stretch that follows. See `settle.records.doubts`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vega_celery.lifecycle.workflows import DOUBTS, NO_CALL, Call, CallKind
from vega_celery.runtime.workflows import mismatches, sites
from vega_celery.runtime.workflows.matching import SITES, InDoubt, SitesUnknown
from vega_celery.runtime.workflows.record import Record
from vega_celery.runtime.workflows.stops import Held, Parked
from vega_celery.settle.records import doubts
from vega_celery.store.claims import Claim
from vega_celery.store.unit_of_work import UnitOfWork

Commit = Callable[[Callable[[UnitOfWork], Any]], Any]

AT_ONCE = Call(NO_CALL, CallKind.WAIT.value, "", "", until=0.0)
"""A park on this is over as soon as it is committed."""


def ask(commit: Commit, claim: Claim, record: Record, call: Call, why: InDoubt | SitesUnknown) -> Parked | Held:
    """Stores the doubt. The run parks for a check if that may dispel it, and is held otherwise."""
    number = max((asked.number + 1 for asked in record.carried.doubts.values()), default=DOUBTS)
    if isinstance(why, SitesUnknown):
        doubt = Call(number, CallKind.DOUBT.value, SITES, "", site=sites.body_of(call.site))
    else:
        message = mismatches.in_doubt(claim.id, call.name, why.why, why.may_reuse)
        doubt = Call(number, CallKind.DOUBT.value, call.name, why.left_out, site=call.site, doubt=message)
    return _stop(doubt, commit(partial(doubts.ask, claim=claim, doubt=doubt)))


class Check:
    """A stretch that replays the earlier attempt's record, and does nothing."""

    def __init__(self, commit: Commit, claim: Claim, doubt: Call) -> None:
        self._commit = commit
        self._claim = claim
        self._doubt = doubt
        self.record = Record(commit(partial(doubts.record_to_check, claim=claim)))
        self.sites: dict[str, str] = {}  # by its key, from where the body has made each call

    def end(self) -> Parked | Held:
        """Whatever has ended the body, the earlier calls that it has made again are checked."""
        self._commit(partial(doubts.end_check, claim=self._claim, doubt=self._doubt, sites=self.sites))
        return _stop(self._doubt, self._doubt.digest in self.sites)


def check_if_due(commit: Commit, claim: Claim, record: Record) -> Check | None:
    return next((Check(commit, claim, it) for it in record.carried.doubts.values() if not it.is_answered), None)


def _stop(doubt: Call, goes_on: bool) -> Parked | Held:
    return Parked(AT_ONCE) if goes_on or doubt.doubt is None else Held(doubt.doubt)
