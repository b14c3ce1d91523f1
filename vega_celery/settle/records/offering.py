"""Makes a workflow's offers as its record is carried over, and takes back those that the body comes to itself."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from vega_celery.lifecycle.offers import LENT, Catch, Likeness, Offer
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.workflows import Call, CallKind
from vega_celery.settle import runs
from vega_celery.settle.records import parts, starts
from vega_celery.store import offers
from vega_celery.store.claims import Claim
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


class Unclear(NamedTuple):
    seq: int
    offer: Offer
    takers: list[Likeness]


def make(work: UnitOfWork, workflow: Row, carried: Sequence[Call]) -> None:
    open_joins = {call.target: call for call in carried if call.kind == CallKind.OPEN}
    made = []
    for call in carried:
        whole = open_joins.get((call.detail or b"").decode(), call) if call.kind == CallKind.ADD else call
        catch = _catch_of(call, whole)
        for branch, part, fed_catch in parts.of_call(work, call):
            is_accepted = call.saw_failure and part.state != State.SUCCESS  # the body has gone on from its failure
            if part.likeness == LENT or part.state not in FINAL or (parts.has_begun(part) and not is_accepted):
                has_stopped = part.state in FINAL and not part.has_children and not part.calls
                fed = parts.input_of(part) if part.state == State.SUCCESS or has_stopped else None
                likeness = Likeness.load(part.likeness)
                own, context, form = likeness.calls[0], likeness.context, likeness.forms[0]
                found = fed_catch if fed_catch is not None and catch in (None, Catch.GIVEN_UNDONE) else catch
                made.append(Offer(part.id, call.number, branch, own, context, form, fed, found and found.value))
    offers.remove_all(work, workflow)
    offers.write(work, workflow, made)


def take_back(work: UnitOfWork, claim: Claim, number: int, even_if_broken: bool = False) -> set[int]:
    """The body makes that carried call again. Returns its branches that have lent a part; if any, the offers stay."""
    workflow = runs.claimed(work, claim)
    broken = offers.broken_branches(work, workflow, number)
    if even_if_broken or not broken:
        offers.remove_call(work, workflow, number)
    return broken


def take_back_branches(work: UnitOfWork, claim: Claim, wanted: Mapping[int, set[int]]) -> dict[int, set[int]]:
    """Likewise for these branches, by their calls' numbers."""
    workflow = runs.claimed(work, claim)
    broken = {number: offers.broken_branches(work, workflow, number) for number in wanted}
    for number, branches in wanted.items():
        offers.remove_branches(work, workflow, number, branches - broken[number])
    return broken


def unclear(work: UnitOfWork, claim: Claim, wanted: Collection[Likeness]) -> tuple[list[Unclear], list[Likeness]]:
    """Brings the offers for these parts up to date.

    Returns those that have a catch or may yet be fed, and the parts that are on offer only in another context.
    """
    workflow = runs.claimed(work, claim)
    by_call = defaultdict(list)
    for likeness in wanted:
        for call in likeness.calls:
            by_call[call].append(likeness)
    left = []
    for seq, offer in offers.unclear(work, workflow, list(by_call)).items():
        takers = [it for it in by_call[offer.call] if it.context == offer.context and it.may_take(offer.form)]
        if not takers:
            continue
        fed = offer.fed
        if fed is None:
            part = runs.latest(work, work.row(offer.part_id))
            starts.require_stopped(work, part)
            if part.is_final and not parts.has_begun(part):
                offers.remove(work, seq)
                continue
            fed = parts.input_of(part) if parts.has_begun(part) or parts.was_admitted(part) else None
            offers.change(work, seq, fed=fed)
        if fed is None or offer.catch is not None:
            left.append(Unclear(seq, offer._replace(fed=fed), takers))
    contexts = defaultdict(set)
    for offered in offers.contexts(work, workflow, list(by_call)):
        for taker in (it for it in by_call[offered.call] if it.may_take(offered.form)):
            contexts[taker].add(offered.context)
    return left, [taker for taker, on_offer in contexts.items() if taker.context not in on_offer]


def decide(work: UnitOfWork, claim: Claim, may_be_taken: Mapping[int, bool], moved: Collection[Likeness]) -> None:
    """By its `seq`, each offer loses its catch or is withdrawn. The `moved` parts get their calls' offers."""
    workflow = runs.claimed(work, claim)
    for likeness in moved:
        offers.set_context(work, workflow, likeness)
    for seq, stays in may_be_taken.items():
        if stays:
            offers.change(work, seq, catch=None)
        else:
            offers.remove(work, seq)


def _catch_of(call: Call, whole: Call) -> Catch | None:
    """`whole` is the open join that `call` has added a branch to, or else `call` itself."""
    if whole.went_to_clean_up or call.went_to_clean_up:
        return Catch.CLEANED_UP
    if whole.owes_undo:
        return Catch.OWES_UNDO
    return None if call.doubt is None else Catch.GIVEN_UNDONE
