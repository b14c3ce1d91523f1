"""Finds the carried call that a new call stands for, unless a guess could double an effect or drop one."""

from vega_celery.lifecycle.offers import THEN, Catch, Offer
from vega_celery.lifecycle.workflows import TAKEN, THEN_DIGEST, WORK, Answer, Call, CallKind, Ruling, branch_digests
from vega_celery.runtime.workflows import sites
from vega_celery.runtime.workflows.carried import Carried
from vega_celery.runtime.workflows.mismatches import describe
from vega_celery.runtime.workflows.record import Asked

SITES = ""
"""The name of the doubt whose check gives the carried calls the sites that they have in today's code."""


class InDoubt(Exception):
    def __init__(self, why: str, may_reuse: bool = True, left_out: str = "") -> None:
        self.why = why
        self.may_reuse = may_reuse
        self.left_out = left_out  # the key of the kept call that the body seems to have left out, if that is why


class SitesUnknown(Exception):
    """A deploy may have moved the lines that made the carried calls. A check tells."""


def matched(call: Call, asked: Asked, carried: Carried) -> Call:
    """The new call, with the answer or the task of the carried call that it stands for. Raises either exception."""
    same = carried.same_as(call)
    holder = carried.with_given_id(call.given_id)
    if holder is not None and (same is None or same.number != holder.number):
        call = call._replace(given_id=None)  # with the id, the start would get that task
    if same is not None and not _is_of_another_line(call, asked, same, carried):
        call = _as_before(call, asked, same, carried)
    elif same is not None or call.kind not in WORK or asked.is_reopening:
        call = carried.with_own_key(call)
    else:
        call = _as_changed(carried.with_own_key(call), asked, holder, carried)
    if asked.is_reopening:
        return call._replace(ruling=Ruling.PASSED.value)  # a later attempt may need no stand-in
    if call.kind not in (CallKind.ADD, CallKind.BORROW) or not call.has_succeeded:
        return call
    # A closed join has the branch already. Any other must be given it.
    return call.answered()._replace(took=0.0) if asked.is_for_closed_join else call._replace(answer=Answer.NONE.value)


def require_no_branch_left_out(join_id: str, call: Call, carried: Carried) -> None:
    """`call` is to end a block that has fewer branches than an earlier attempt gave that join."""
    left_out = carried.next_kept
    is_branch = left_out is not None and left_out.kind == CallKind.ADD and left_out.detail == join_id.encode()
    if left_out is not None and is_branch and carried.ruling_on(call) != Ruling.REPEAT:
        raise _out_of_place(call, left_out)


def may_run_beside_holder(call: Call, carried: Carried) -> bool:
    """A part of the changed `call` has the `task_id` of a task that has not failed. False if it is to get that task."""
    if (ruling := carried.ruling_on(call)) is None:
        raise InDoubt(f"an earlier attempt gave a task_id in {describe(call)} to a call with other arguments")
    return ruling == Ruling.REPEAT


def require_may_share(call: Call, carried: Carried) -> None:
    """The join `call` has an undo, and is to reuse a branch or a part of a join that owes one."""
    if carried.ruling_on(call) is None:
        why = f"{describe(call)} shares a task with an earlier attempt's, so if the run fails both undos will get it"
        raise InDoubt(why, may_reuse=False)


def may_reuse_branch(call: Call, number: int, join: Call, is_given_undone_value: bool, carried: Carried) -> bool:
    """That branch of the changed `call` is like one that succeeded in the carried `join`, which has a doubt."""
    if not (is_given_undone_value or join.went_to_clean_up):
        return True
    if (ruling := carried.ruling_on(call)) is None:
        raise InDoubt(f"an earlier attempt ran branch {number} of {call.name}, and {join.doubt}")
    return ruling != Ruling.REPEAT


def may_take(call: Call, offer: Offer, is_given_undone_value: bool, carried: Carried) -> bool | None:
    """Whether a part of the changed `call` may take an offer that is not clear. None leaves the offer as it is."""
    ruling = carried.ruling_on(call)
    why = f"{describe(call)} shares a task with a call of an earlier attempt"
    if offer.fed is None:
        if ruling != Ruling.REPEAT:
            raise InDoubt(f"{why}, and that call is yet to run it", may_reuse=False)
        return False
    if offer.catch == Catch.OWES_UNDO:
        require_may_share(call, carried)
        # A join that shares an undone task runs again whole, so one with no undo of its own does not share.
        return True if call.undo is not None or call.kind == CallKind.ADD else None
    if offer.catch == Catch.GIVEN_UNDONE and not is_given_undone_value:
        return None
    if ruling is None and offer.catch == Catch.CLEANED_UP:
        raise InDoubt(f"{why}, and that call's value went to clean-up, which may have reversed it")
    if ruling is None:
        raise InDoubt(f"{why}, where it was given the value of a call whose undo may have reversed it too")
    return ruling == Ruling.REUSE


def may_cross_contexts(call: Call, carried: Carried) -> bool:
    """A part of the changed `call` is on offer, but with other headers. They may name another customer."""
    if (ruling := carried.ruling_on(call)) is None:
        raise InDoubt(f"{describe(call)} shares a task with a call of an earlier attempt, which gave it other headers")
    return ruling == Ruling.REUSE


def _is_of_another_line(call: Call, asked: Asked, same: Call, carried: Carried) -> bool:
    """After a new answer, a line may run that did not run before. It must not take the key of a later one."""
    if same.site == call.site or asked.is_reopening or same.ruling is None or not same.is_of_its_line:
        return False
    if same.ruling != Ruling.PASSED and (SITES, sites.body_of(call.site)) not in carried.doubts:
        raise SitesUnknown
    is_apart = sites.are_apart(call.site, same.site)
    has_effect = call.kind in WORK and (call.kind != CallKind.OPEN or asked.then is not None)
    if not has_effect and (is_apart or call.kind != CallKind.NOW):
        return is_apart
    if not is_apart and not (same.ruling != Ruling.CHECKED and carried.is_at_several_sites(same)):
        return False
    if (ruling := carried.ruling_on(call)) is None:
        raise InDoubt(f"an earlier attempt made {describe(call)} from what may be another line")
    return ruling == Ruling.REPEAT


def _as_before(call: Call, asked: Asked, same: Call, carried: Carried) -> Call:
    if set(asked.broken) - {THEN} or (asked.branches and TAKEN in branch_digests(same.detail)):
        return _as_taken_apart(call, asked, same, carried)
    if asked.broken or same.only_lends:
        return carried.with_own_key(call)._replace(replaces=same.number)  # the new call takes what is still on offer
    ruling = carried.ruling_on(call)
    doubt = same.doubt
    if not (call.closure or "").startswith(carried.today(same.closure or "")):
        doubt = "what it takes from variables or objects, and not from plain arguments, has changed since"
    if doubt is None or not same.is_kept or ruling == Ruling.REUSE:
        return _taken_over(call, same)
    if ruling == Ruling.REPEAT or (same.ruling == Ruling.PASSED and same.doubt is None):
        # It gets a new key, as if it had been undone. The earlier call stays in the record for its undo or its id.
        call = call._replace(key=same.own_key, generation=same.generation + 1, given_id=None)
        stays = same.undo is not None or same.given_id is not None
        return call._replace(replaces=same.number) if stays else call._replace(source=same.number)
    raise InDoubt(f"an earlier attempt made {describe(call)}, and {doubt}")


def _as_taken_apart(call: Call, asked: Asked, same: Call, carried: Carried) -> Call:
    """Another join has taken a branch of `same`. A new join reuses the rest, and may give `then` another value."""
    ruling = carried.ruling_on(call)
    if asked.then is None or not (same.has_succeeded or same.has_worked_in_then) or ruling == Ruling.REPEAT:
        return carried.with_own_key(call)._replace(replaces=same.number)
    worked = branch_digests(same.value)[:-1]
    may_reuse = same.has_succeeded or len(worked) == len(asked.branches or ())  # or its branches' order is lost
    if ruling is None or not may_reuse:
        why = f"an earlier attempt made {describe(call)}, and a call with other arguments has taken one of its branches"
        raise InDoubt(why, may_reuse)
    return _taken_over(call, same if same.has_succeeded else same._replace(detail=b"".join(worked)))


def _as_changed(call: Call, asked: Asked, holder: Call | None, carried: Carried) -> Call:
    """No carried call is the same. `holder` is the one whose task has the id that this one asks for."""
    ruling = carried.ruling_on(call)
    namesake = carried.namesake_of(call)
    if holder is not None and holder.is_kept:
        is_namesake = carried.name_of(holder) == (call.kind, call.name)
        if ruling == Ruling.REPEAT:
            return call._replace(replaces=holder.number)
        if ruling == Ruling.REUSE and is_namesake:
            return _taken_over(call, holder)._replace(given_id=holder.given_id)
        why = f"an earlier attempt gave the task_id of {describe(call)} to a call with other arguments"
        raise InDoubt(why, may_reuse=is_namesake)
    if asked.takes_reused_key and carried.has_success_like(call) and ruling != Ruling.REPEAT:
        if ruling == Ruling.REUSE and namesake is not None:
            return _taken_over(call, namesake)
        why = f"{describe(call)} has other arguments than in an earlier attempt, and is given a key from that attempt"
        raise InDoubt(why, may_reuse=namesake is not None)
    left_out = carried.next_kept
    if namesake is not None and _drops_work(asked, namesake, carried):
        left_out = namesake
    elif namesake is not None and left_out is not None and left_out.number >= namesake.number:
        left_out = None  # a call that failed or was undone may change
    # Made again, it might succeed beside the fallback that its failure led to.
    had_fallback = (
        left_out is not None and (left_out.has_error or left_out.saw_failure) and carried.has_success_after(left_out)
    )
    if left_out is None or (left_out.ruling == Ruling.CHECKED and not had_fallback) or ruling == Ruling.REPEAT:
        return call if namesake is None else call._replace(replaces=namesake.number)
    if left_out is not namesake:
        raise _out_of_place(call, left_out)
    if ruling == Ruling.REUSE and not namesake.only_lends:
        return _taken_over(call, namesake)
    why = f"an earlier attempt made {describe(call)} with other arguments"
    if had_fallback:
        raise InDoubt(f"{why}, and went on from its failure")
    raise InDoubt(why, may_reuse=not namesake.only_lends, left_out=namesake.own_key)


def _out_of_place(call: Call, left_out: Call) -> InDoubt:
    made = "another call of that name" if describe(left_out) == describe(call) else describe(left_out)
    why = f"{describe(call)} comes where an earlier attempt made {made}"
    return InDoubt(why, may_reuse=False, left_out=left_out.own_key)


def _taken_over(call: Call, carried: Call) -> Call:
    call = call._replace(
        key=carried.own_key,
        generation=carried.generation,
        target=carried.target,
        detail=carried.detail,
        undo=None if carried.answer == Answer.AGAIN else carried.undo,  # that of a failure was for other work
        saw=carried.saw,
        source=carried.number,
    )
    if carried.answer == Answer.AGAIN:
        return call
    return call._replace(answer=carried.answer, value=carried.value, took=0.0)


def _drops_work(asked: Asked, earlier: Call, carried: Carried) -> bool:
    """Whether what the earlier call did would go unused, and so might be done twice."""
    if asked.branches is not None and earlier.answer == Answer.AGAIN and not earlier.has_succeeded:
        branches = {*asked.branches, THEN_DIGEST}
        if earlier.has_worked_in_then and asked.then != carried.today(earlier.closure):
            return True
        has_new_branch = not set(asked.branches).issubset(carried.branches(earlier.detail))
        return has_new_branch and not branches.issuperset(carried.branches(earlier.value))
    return earlier.is_kept
