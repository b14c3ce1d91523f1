"""Finds the carried call that a new call stands for, unless a guess could double an effect or drop one."""

from vega_celery.lifecycle.workflows import WORK, Answer, Call, Ruling, branch_digests
from vega_celery.runtime.workflows.carried import Carried
from vega_celery.runtime.workflows.mismatches import describe
from vega_celery.runtime.workflows.record import Asked


class InDoubt(Exception):
    def __init__(self, why: str, may_reuse: bool = True, left_out: str = "") -> None:
        self.why = why
        self.may_reuse = may_reuse
        self.left_out = left_out  # the digest of the kept call that the body seems to have left out, if that is why


def matched(call: Call, asked: Asked, carried: Carried) -> Call:
    """The new call, with the answer or the task of the carried call that it stands for. Raises `InDoubt`."""
    ruling = carried.ruling_on(call.name)
    if (same := carried.same_as(call)) is not None:
        return _as_before(call, same, ruling)
    call = carried.with_own_key(call)
    if call.kind not in WORK:
        return call
    namesake = carried.namesake_of(call)
    left_out = carried.next_kept
    if namesake is not None and _drops_work(asked, namesake):
        left_out = namesake
    elif namesake is not None and left_out is not None and left_out.number >= namesake.number:
        left_out = None  # a call that failed or was undone may change
    if left_out is None or left_out.ruling == Ruling.CHECKED or ruling == Ruling.REPEAT:
        return call if namesake is None else call._replace(replaces=namesake.number)
    if left_out is not namesake:
        why = f"{describe(call)} comes where an earlier attempt made {describe(left_out)}"
        raise InDoubt(why, may_reuse=False, left_out=left_out.digest)
    if ruling == Ruling.REUSE:
        return _taken_over(call, namesake)
    raise InDoubt(f"an earlier attempt made {describe(call)} with other arguments", left_out=namesake.digest)


def _as_before(call: Call, same: Call, ruling: str | None) -> Call:
    doubt = same.doubt
    if not (call.closure or "").startswith(same.closure or ""):
        doubt = "what it takes from variables or objects, and not from plain arguments, has changed since"
    if doubt is None or not same.is_kept or ruling == Ruling.REUSE:
        return _taken_over(call, same)
    if ruling == Ruling.REPEAT or (same.ruling == Ruling.PASSED and same.doubt is None):
        # It gets a new key, as if it had been undone. A call that owes an undo stays in the record for that.
        call = call._replace(key=same.key or same.digest, generation=same.generation + 1)
        return call._replace(source=same.number) if same.undo is None else call._replace(replaces=same.number)
    raise InDoubt(f"an earlier attempt made {describe(call)}, and {doubt}")


def _taken_over(call: Call, carried: Call) -> Call:
    call = call._replace(
        key=carried.key or carried.digest,
        generation=carried.generation,
        target=carried.target,
        detail=carried.detail,
        undo=carried.undo,
        source=carried.number,
    )
    if carried.answer == Answer.AGAIN:
        return call
    return call._replace(answer=carried.answer, value=carried.value, saw=carried.saw, took=0.0)


def _drops_work(asked: Asked, earlier: Call) -> bool:
    """Whether what the earlier call did would go unused, and so might be done twice."""
    if asked.branches is not None and earlier.answer == Answer.AGAIN and not earlier.has_succeeded:
        branches = set(asked.branches)
        has_new_branch = not branches.issubset(branch_digests(earlier.detail))
        return has_new_branch and not branches.issuperset(branch_digests(earlier.value))
    return earlier.is_kept
