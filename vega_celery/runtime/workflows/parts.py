"""Marks the parts of the call that the body is making, and settles which offers they may take."""

import json
from functools import partial
from typing import Any

from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.offers import SEPARATOR, Form, Likeness
from vega_celery.runtime import aliases, spellings
from vega_celery.runtime.broker import messages
from vega_celery.runtime.spellings import Text
from vega_celery.runtime.workflows import matching
from vega_celery.runtime.workflows.branches import Pairs
from vega_celery.runtime.workflows.workflow import OpenCall
from vega_celery.settle.records import offering

# How the names of the headers begin that tracing and logging packages make anew for each message.
_TRACING = ("traceparent", "tracestate", "baggage", "sentry-", "headers", "__django_structlog__")


def offered_by(opened: OpenCall) -> str | None:
    """The `offered_by` of the call's parts. While every call is the same as before, each keeps to its own parts."""
    workflow, carried = opened.workflow, opened.workflow.record.carried
    has_changed = carried.has_passed_start or not carried.is_in_its_place(opened.call)
    return workflow.claim.id if workflow.has_earlier_attempt and has_changed and not workflow.signal.aborted else None


def likeness(opened: OpenCall, form: Form, draft: Draft, args: Any, kwargs: Any) -> str:
    """`draft` has the part's name and headers."""
    workflow = opened.workflow
    headers = messages.custom_headers(json.loads(draft.options or b"{}").get("headers") or {})
    context = {name: value for name, value in headers.items() if not name.lower().startswith(_TRACING)}
    name = aliases.spelled_name(workflow.runtime.app, draft.name)
    call = workflow.digests.spelled("part", workflow.claim.key_for(""), name, args or (), kwargs or {})
    known_as = _listed(opened.digest, form.value) if form is Form.ADDED else form.value
    found = Likeness(_listed(call), workflow.digests.of(context) if context else "", known_as)
    if offered_by(opened) is not None:
        opened.parts[found] = opened.parts.get(found) or workflow.inputs.is_from_undone_call((args, kwargs))
    return found.dump()


def _listed(digest: Text, prefix: str = "") -> str:
    return SEPARATOR.join(prefix + it for it in spellings.every(digest))


def marked(opened: OpenCall, form: Form, draft: Draft, args: Any, kwargs: Any) -> Draft:
    draft.likeness = likeness(opened, form, draft, args, kwargs)
    draft.offered_by = offered_by(opened)
    return draft


def without_broken_branches(opened: OpenCall, pairs: Pairs) -> Pairs:
    """A branch that has lent a part is made anew, and finds its other parts among the offers."""
    numbers = {join.target: join.number for join in pairs.joins}
    wanted: dict[int, set[int]] = {number: set() for number in numbers.values()}
    for join_id, branch in pairs.origins.values():
        wanted[numbers[join_id]].add(branch)
    workflow = opened.workflow
    broken = workflow.commit(partial(offering.take_back_branches, claim=workflow.claim, wanted=wanted))
    whole = {new: old for new, old in pairs.origins.items() if old[1] not in broken[numbers[old[0]]]}
    return pairs._replace(origins=whole)


def require_clear_offers(opened: OpenCall) -> None:
    """It may stop the run in doubt, and raises `NotYet` while an earlier part is stopping."""
    if not opened.parts:
        return
    workflow, call = opened.workflow, opened.call
    carried = workflow.record.carried
    unclear, strangers = workflow.commit(partial(offering.unclear, claim=workflow.claim, wanted=opened.parts))
    decided, moved = {}, []
    with workflow.stopping_in_doubt(call):
        for seq, offer, takers in unclear:
            stays = matching.may_take(call, offer, any(opened.parts[taker] for taker in takers), carried)
            if stays is not None:
                decided[seq] = stays
        if strangers and matching.may_cross_contexts(call, carried):
            moved = strangers
    if decided or moved:
        workflow.commit(partial(offering.decide, claim=workflow.claim, may_be_taken=decided, moved=moved))
    if moved:
        require_clear_offers(opened)
