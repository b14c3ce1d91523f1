"""A workflow's joins. They are matched with its record by what they run, before anything is composed."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

from celery.canvas import Signature, maybe_signature

from vega_celery.calls.joins.call import JoinCall, JoinSignature
from vega_celery.calls.workflows import given_id_in, start, undo_of, without_used_id
from vega_celery.lifecycle.workflows import BRANCH_DIGEST, CallKind
from vega_celery.runtime import aliases, celery_private, spellings
from vega_celery.runtime.tracked import is_tracked
from vega_celery.runtime.workflows import branches, given_ids
from vega_celery.runtime.workflows.parts import without_broken_branches
from vega_celery.runtime.workflows.record import Asked
from vega_celery.runtime.workflows.workflow import OpenCall, Workflow


def start_join(
    workflow: Workflow,
    call: JoinCall,
    fed: Any,
    make: Callable[[JoinCall], Any],
    is_open: bool = False,
    reopens: str | None = None,
) -> str:
    """`make` starts the join, and returns its handle. `reopens` is the id of a closed join that it stands in for."""
    if not isinstance(call.branches, Mapping):
        call = replace(call, branches=list(call.branches))  # they are read twice
    call = replace(call, options=dict(call.options))
    undo = undo_of(workflow, call.options, None)
    digests = workflow.digests
    spelled = [spellings.combined(_shortened, digests.spelled(fed, it)) for it in _branch_shapes(workflow, call)]
    parts = [spellings.today(part) for part in spelled]
    given = spellings.combined(partial(_joined, list(call.branches) if call.is_named else None), *spelled)
    then = shape_of(workflow, call.then)
    then_digest = None if call.then is None else digests.spelled(then)
    whole = digests.spelled("start", [call.kind, call.need, then], given)
    shapes = cache(lambda: list(_branch_shapes(workflow, call)))

    def is_from_undone_call(number: int) -> bool:
        return workflow.inputs.is_from_undone_call((fed, shapes()[number]))

    def make_join(opened: OpenCall) -> Any:
        nonlocal call, parts
        earlier = workflow.record.carried.branches(opened.call.detail)
        if opened.call.target is None and parts:
            with workflow.stopping_in_doubt(opened.call):
                opened.pairs = branches.paired(opened.call, parts, workflow.record, is_from_undone_call)
            if opened.pairs is not None and opened.pairs.origins:
                opened.pairs = without_broken_branches(opened, opened.pairs)
        elif opened.call.has_succeeded:
            parts = earlier  # it is reused whole, so its branches stay the earlier ones
        elif call.is_named and sorted(earlier) == sorted(parts):
            call, parts = _in_order_of(earlier, call, parts), earlier
        elif opened.call.target is not None and earlier != parts:
            opened.pairs = branches.aligned(opened.call.target, earlier, parts)
        opened.call = opened.call._replace(detail=b"".join(parts))
        paired = () if opened.pairs is None else opened.pairs.origins
        unpaired = (part for number, part in enumerate(_signatures_of(call)) if number not in paired)
        decide_on_ids(opened, chain(unpaired, [call.then]))
        return make(call if is_open else replace(call, options=without_used_id(opened, call.options)))

    asked = Asked(
        (CallKind.OPEN if is_open else CallKind.START).value,
        f"vega.{call.kind}",
        whole if reopens is None else digests.of("reopen", digests.of_task(reopens)),
        (fed, call.task, call.branches, call.then),
        branches=parts,
        then=None if then_digest is None else spellings.today(then_digest),
        spelled_parts=spelled if then_digest is None else [*spelled, then_digest],
        given_id=None if is_open else given_id_in(call.options),
        is_reopening=reopens is not None,
    )
    return start(workflow, asked, undo, make_join) or ""


def _shortened(digest: str) -> bytes:
    return bytes.fromhex(digest)[:BRANCH_DIGEST]


def _joined(names: list[Any] | None, *parts: bytes) -> Any:
    """The order in which a dict was filled does not count, as in any call's arguments."""
    return b"".join(parts).hex() if names is None else dict(zip(names, map(bytes.hex, parts), strict=True))


def _in_order_of(earlier: list[bytes], call: JoinCall, parts: list[bytes]) -> JoinCall:
    """A join's branches take over from the earlier join's by their numbers."""
    named: dict[bytes, deque[tuple[Any, Any]]] = defaultdict(deque)
    for part, branch in zip(parts, dict(call.branches).items(), strict=True):
        named[part].append(branch)
    return replace(call, branches=dict(named[part].popleft() for part in earlier))


def decide_on_ids(opened: OpenCall, parts: Iterable[Any]) -> None:
    """A call that takes over from a task inherits its parts, whatever their ids."""
    if opened.call.target is None:
        ids = [task_id for part in parts for task_id in _given_ids(opened.workflow, part)]
        opened.renews_ids = given_ids.must_renew(opened, ids)


def _as_signature(workflow: Workflow, part: Any) -> Any:
    return maybe_signature(part, app=workflow.runtime.app) if isinstance(part, dict) and "task" in part else part


def _given_ids(workflow: Workflow, part: Any) -> Iterator[str]:
    part = _as_signature(workflow, part)
    if isinstance(part, Signature) and (task_id := given_id_in(part.options)):
        yield task_id
    inner = part.tasks if isinstance(part, celery_private.Chain) else ()
    if isinstance(part, JoinSignature):
        call = part.call({})
        inner = [*_signatures_of(call), call.then]
    for each in inner:
        yield from _given_ids(workflow, each)


def _signatures_of(call: JoinCall) -> Iterable[Any]:
    """The join's branches. A map has only items."""
    if call.task is not None:
        return ()
    return call.branches.values() if isinstance(call.branches, Mapping) else call.branches


def shape_of(workflow: Workflow, part: Any) -> Any:
    """What a part of a join runs, without its options, which may hold ids and times that differ in each replay."""
    if is_tracked(part):
        return [aliases.spelled(part), (), {}]
    part = _as_signature(workflow, part)
    if isinstance(part, JoinSignature):
        call = part.call({})
        names = list(call.branches) if call.is_named else None
        return [
            call.kind,
            call.need,
            names,
            shape_of(workflow, call.then),
            part.args,
            [*_branch_shapes(workflow, call)],
        ]
    if isinstance(part, celery_private.Chain):
        return [part.args, [shape_of(workflow, step) for step in part.tasks]]
    if isinstance(part, Signature):
        return [aliases.spelled_name(workflow.runtime.app, part.task), part.args, part.kwargs]
    return part


def _branch_shapes(workflow: Workflow, call: JoinCall) -> Any:
    branches = call.branches.values() if isinstance(call.branches, Mapping) else call.branches
    if call.task is None:
        return (shape_of(workflow, branch) for branch in branches)
    task = shape_of(workflow, call.task)
    return ([task, item] for item in branches)
