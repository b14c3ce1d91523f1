"""Finds the carried call that a new call stands for, or holds the run if a guess could double or drop its effect."""

from vega_celery.lifecycle import values
from vega_celery.lifecycle.workflows import WORK, Answer, Call, CallKind, Ruling, branch_digests
from vega_celery.runtime.workflows import mismatches
from vega_celery.runtime.workflows.digests import Digests
from vega_celery.runtime.workflows.flow import Flow
from vega_celery.runtime.workflows.record import Asked, Record
from vega_celery.runtime.workflows.stops import Held


def new_call(asked: Asked, record: Record, flow: Flow, digests: Digests) -> Call:
    """The call to add to the record. It has its answer already if that was carried over. Raises `Held`."""
    call = record.new(asked)
    if asked.kind in WORK:
        sources, unseen = flow.inputs(asked.arguments, asked.function)
        closure = digests.of(unseen) if unseen and asked.kind == CallKind.STEP else None
        call = call._replace(inputs=values.to_json(sources) if sources else None, closure=closure)
    if (same := record.carried.with_digest(call.digest)) is not None:
        return _as_before(call, same)
    earlier = record.carried.expected_as(asked.kind, asked.name) or _renamed(asked, record, digests)
    if earlier is None:
        return call
    if not _drops_work(asked, earlier) or earlier.ruling == Ruling.REPEAT or flow.has_new_value(asked.arguments):
        return call._replace(replaces=earlier.number)
    if earlier.ruling == Ruling.REUSE:
        return _taken_over(call, earlier)
    now = "it with other arguments" if earlier.name == asked.name else f"{mismatches.describe(asked)} in its place"
    raise Held(mismatches.in_doubt(earlier, f"the body now makes {now}"))


def _as_before(call: Call, same: Call) -> Call:
    doubt = same.doubt
    if same.closure != call.closure:
        doubt = "the variables that its function closes over, or the values in its objects, have changed since"
    if doubt is None or not same.is_kept or same.ruling == Ruling.REUSE:
        return _taken_over(call, same)
    if same.ruling == Ruling.REPEAT or (same.ruling == Ruling.PASSED and same.doubt is None):
        # It gets a new key, as if it had been undone. A call that owes an undo stays in the record for that.
        place = {"source" if same.undo is None else "replaces": same.number}
        return call._replace(generation=same.generation + 1, **place)  # type: ignore[arg-type]
    raise Held(mismatches.in_doubt(same, doubt))


def _taken_over(call: Call, carried: Call) -> Call:
    call = call._replace(
        generation=carried.generation,
        target=carried.target,
        detail=carried.detail,
        undo=carried.undo,
        source=carried.number,
    )
    if carried.answer == Answer.AGAIN:
        return call._replace(took=0.0) if carried.has_succeeded else call
    return call._replace(answer=carried.answer, value=carried.value, saw=carried.saw, took=0.0)


def _renamed(asked: Asked, record: Record, digests: Digests) -> Call | None:
    """The carried call that is next in turn, if it differs from this step or task in its name alone."""
    earlier = record.carried.next_expected
    if earlier is None or earlier.kind != asked.kind or asked.branches is not None:
        return None
    return earlier if earlier.digest.startswith(digests.of(asked.kind, earlier.name, *asked.arguments)) else None


def _drops_work(asked: Asked, earlier: Call) -> bool:
    """Whether what the earlier call did would go unused, and so might be done twice."""
    if asked.branches is not None and earlier.answer == Answer.AGAIN and not earlier.has_succeeded:
        branches = set(asked.branches)
        has_new_branch = not branches.issubset(branch_digests(earlier.detail))
        return has_new_branch and not branches.issuperset(branch_digests(earlier.value))
    return earlier.is_kept
