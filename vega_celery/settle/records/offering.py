"""Makes a workflow's offers as its record is carried over, and takes back those that the body comes to itself."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, Role
from vega_celery.lifecycle.offers import LENT, THEN, Catch, Likeness, Offer
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.workflows import Call, CallKind
from vega_celery.settle import resuming, runs
from vega_celery.settle.records import starts
from vega_celery.store import offers, waits
from vega_celery.store.claims import Claim
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def make(work: UnitOfWork, workflow: Row, carried: Sequence[Call]) -> None:
    open_joins = {call.target: call for call in carried if call.kind == CallKind.OPEN}
    made = []
    for call in carried:
        whole = open_joins.get((call.detail or b"").decode(), call) if call.kind == CallKind.ADD else call
        catch = _catch_of(call, whole)
        for branch, part, fed_catch in _parts_of_call(work, call):
            if part.likeness == LENT or part.state not in FINAL or _has_begun(part):
                fed = _input_of(part) if part.state == State.SUCCESS else None
                own, context, _ = Likeness.load(part.likeness)
                found = fed_catch if fed_catch is not None and catch in (None, Catch.GIVEN_UNDONE) else catch
                made.append(Offer(part.id, call.number, branch, own, context, fed, found and found.value))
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


def unclear(work: UnitOfWork, claim: Claim, wanted: Collection[Likeness]) -> tuple[dict[int, Offer], list[Likeness]]:
    """Brings the offers for these parts up to date.

    Returns those that have a catch or may yet be fed, and the parts that are on offer only in another context.
    """
    workflow = runs.claimed(work, claim)
    calls = list({likeness.call for likeness in wanted})
    left = {}
    for seq, offer in offers.unclear(work, workflow, calls).items():
        if Likeness(offer.call, offer.context) not in wanted:
            continue
        fed = offer.fed
        if fed is None:
            part = runs.latest(work, work.row(offer.part_id))
            starts.require_stopped(work, part)
            if part.is_final and not _has_begun(part):
                offers.remove(work, seq)
                continue
            fed = _input_of(part) if _has_begun(part) or _was_admitted(part) else None
            offers.change(work, seq, fed=fed)
        if fed is None or offer.catch is not None:
            left[seq] = offer._replace(fed=fed)
    on_offer = offers.contexts(work, workflow, calls)
    known = {likeness.call for likeness in on_offer}
    return left, [likeness for likeness in wanted if likeness.call in known and likeness not in on_offer]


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


def _has_begun(part: Any) -> bool:
    """Whether it has an outcome or an idempotency key to pass on."""
    return bool(part.state == State.SUCCESS or part.attempt or (part.lineage and _was_admitted(part)))


def _was_admitted(part: Any) -> bool:
    return Likeness.load(part.likeness).fed is not None


def _input_of(part: Any) -> str:
    """A part that takes no value, and travelled in a parcel, was never admitted."""
    return Likeness.load(part.likeness).fed or ""


def _parts_of_call(work: UnitOfWork, call: Call) -> Iterator[tuple[int, Any, Catch | None]]:
    """Each part with its branch's number. An open join's branches belong to the calls that added them."""
    is_join = call.kind == CallKind.OPEN or (call.kind == CallKind.START and call.detail is not None)
    row = work.find(call.target) if is_join or call.kind == CallKind.ADD else None
    if row is None or (row.likeness is None and row.kind != Kind.JOIN):
        return
    if is_join:
        yield from _parts_of_join(work, runs.latest(work, row), with_branches=call.kind == CallKind.START)
    else:
        for step in resuming.rows_of_branch(work, row) if row.role == Role.BRANCH else ():
            yield from ((0, part, catch) for _, part, catch in _parts_in(work, runs.latest(work, step)))


def _parts_in(work: UnitOfWork, found: Any) -> Iterator[tuple[int, Any, Catch | None]]:
    if found.kind == Kind.JOIN:
        yield from _parts_of_join(work, work.row(found.id))
    elif found.likeness is not None and not found.spent:
        yield THEN, found, None


def _parts_of_join(work: UnitOfWork, join: Row, with_branches: bool = True) -> Iterator[tuple[int, Any, Catch | None]]:
    built = join
    while built.phase is None and (origin := work.find(built.origin_id)):
        built = origin  # a reused join has no children of its own
    if join.spent:
        return
    is_compensated = built.verdict not in (None, State.SUCCESS) and work.blob(built, "undo") is not None
    fed_catch = Catch.FED_UNDONE if _was_fed_undone_value(work, built) else None
    if join.likeness is not None:
        yield THEN, join, fed_catch if _input_of(join) else None
        fed_catch = None
    for child in offers.parts_of(work, built):
        is_then = child.role == Role.THEN
        latest = child if child.resumed_id is None else runs.latest(work, work.row(child.id))
        is_in_later_join = latest.id != child.id and latest.role != Role.CHILD
        if (not is_compensated if is_then else with_branches) and not is_in_later_join:
            for _, part, catch in _parts_in(work, latest):
                is_fed = is_then and _input_of(part)
                yield THEN if is_then else child.branch, part, catch or (fed_catch if is_fed else None)
        fed_catch = None if is_then else fed_catch


def _was_fed_undone_value(work: UnitOfWork, join: Row) -> bool:
    borrowed = work.rows(waits.succeeded_borrowed(work, join)).values() if join.borrows else ()
    return any(row.spent and (work.blob(row, "result") or values.NONE) != values.NONE for row in borrowed)
