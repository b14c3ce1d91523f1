"""Finds the branches of a join that has changed among those of the carried joins. Each is taken once."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vega_celery.lifecycle.workflows import TAKEN, Call, CallKind, branch_digests
from vega_celery.runtime.workflows.matching import may_reuse_branch, require_may_share
from vega_celery.runtime.workflows.record import Record


class Pairs(NamedTuple):
    origins: dict[int, tuple[str, int]]  # by a branch's number: the id of an earlier join, and its number there
    joins: list[Call]  # those joins, with these branches marked as taken


def paired(call: Call, digests: Sequence[bytes], record: Record, is_from_undone_call: Callable[[int], bool]) -> Pairs:
    """`is_from_undone_call` tells whether a branch was given such a call's value. Raises `InDoubt`."""
    # A call with a carried join's key has been told to repeat that join.
    joins = {number: join for number, join in record.carried.joins.items() if join.own_key != call.own_key}
    if record.carried.is_in_its_place(call):  # it leaves their branches to the joins that are yet to come
        joins = {number: join for number, join in joins.items() if not (join.is_expected or join.is_recent)}
    if not joins:
        return Pairs({}, [])
    wanted = set(digests)
    branches_in = record.carried.branches
    own: dict[bytes, deque[tuple[int, int]]] = defaultdict(deque)
    others: dict[bytes, deque[tuple[int, int]]] = defaultdict(deque)
    # The join that is most alike comes first, so that a branch which all of a loop's joins have is taken from it.
    for join in sorted(joins.values(), key=lambda join: -len(wanted.intersection(branches_in(join.detail)))):
        if join.site == call.site or not join.owes_undo:
            for number, digest in enumerate(branches_in(join.detail)):
                if digest in wanted:
                    (own if join.site == call.site else others)[digest].append((join.number, number))
    # A loop that has grown takes no branch of another line, if it has had such a branch itself.
    for made in record.calls:
        if made.kind == CallKind.START and made.site == call.site:
            own.update({digest: deque() for digest in branches_in(made.detail) if digest not in own})

    origins: dict[int, tuple[str, int]] = {}
    left: dict[int, list[bytes]] = {}
    successes: dict[int, set[bytes]] = {}
    for number, digest in enumerate(digests):
        if not (alike := own.get(digest, others.get(digest))):
            continue
        join_number, earlier = alike.popleft()
        join = joins[join_number]
        if join_number not in left:
            left[join_number] = branch_digests(join.detail)
            successes[join_number] = set(branches_in(join.detail if join.has_succeeded else join.value))
        if join.owes_undo:
            require_may_share(call, record.carried)
        left[join_number][earlier] = TAKEN
        is_in_doubt = join.doubt is not None and digest in successes[join_number]
        if not is_in_doubt or may_reuse_branch(call, number, join, is_from_undone_call(number), record.carried):
            origins[number] = (join.target or "", earlier)
    return Pairs(origins, [joins[number]._replace(detail=b"".join(rest)) for number, rest in left.items()])


def aligned(join_id: str, earlier: Sequence[bytes], digests: Sequence[bytes]) -> Pairs:
    """For a changed join that is to reuse a failed one: the branches that are alike, and then the rest in order."""
    alike: dict[bytes, deque[int]] = defaultdict(deque)
    for number, digest in enumerate(earlier):
        alike[digest].append(number)
    pairs = {number: alike[digest].popleft() for number, digest in enumerate(digests) if alike.get(digest)}
    left = sorted(number for numbers in alike.values() for number in numbers if earlier[number] != TAKEN)
    pairs.update(zip([number for number in range(len(digests)) if number not in pairs], left, strict=False))
    return Pairs({new: (join_id, old) for new, old in pairs.items()}, [])
