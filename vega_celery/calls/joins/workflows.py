"""A workflow's joins and blocks. They are matched with its record by what they run, before anything is composed."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from celery.canvas import Signature, maybe_signature
from celery.result import AsyncResult

from vega_celery.calls.joins.call import JoinCall, JoinSignature
from vega_celery.calls.workflows import start, undo_of
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import BRANCH_DIGEST, Call, CallKind, Ruling, branch_digests
from vega_celery.runtime import celery_private
from vega_celery.runtime.tracked import is_tracked
from vega_celery.runtime.workflows.matching import InDoubt
from vega_celery.runtime.workflows.record import Asked
from vega_celery.runtime.workflows.workflow import OpenCall, Workflow
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def start_join(
    workflow: Workflow, call: JoinCall, fed: Any, make: Callable[[JoinCall], Any], is_open: bool = False
) -> str:
    """`make` starts the join, and returns its handle."""
    if not isinstance(call.branches, Mapping):
        call = replace(call, branches=list(call.branches))  # they are read twice
    call = replace(call, options=dict(call.options))
    undo = undo_of(workflow, call.options, None)
    digests = workflow.digests
    name = f"vega.{call.kind}"
    parts = [bytes.fromhex(digests.of(fed, shape))[:BRANCH_DIGEST] for shape in _branch_shapes(workflow, call)]
    whole = digests.of("start", _own_shape(workflow, call), b"".join(parts).hex())

    def make_join(opened: OpenCall) -> Any:
        opened.call = opened.call._replace(detail=b"".join(parts))
        if opened.call.source is None:
            _pair_with_carried_join(opened, parts, ((fed, it) for it in _branch_shapes(workflow, call)))
        return make(call)

    kind = CallKind.OPEN if is_open else CallKind.START
    arguments = (fed, call.task, call.branches, call.then)
    return start(workflow, Asked(kind.value, name, whole, arguments, branches=parts), undo, make_join) or ""


def add_branch(workflow: Workflow, join_id: str, branch: Any, name: Any, add: Callable[[], str]) -> str:
    digest = workflow.digests.of("add", workflow.digests.of_task(join_id), name, _shape(workflow, branch))
    is_borrowed = isinstance(branch, AsyncResult)
    branch_name = workflow.name_of(branch.id) if is_borrowed else str(getattr(branch, "task", "of a join"))

    def make(opened: OpenCall) -> None:
        opened.call = opened.call._replace(detail=join_id.encode())
        add()

    kind = CallKind.BORROW if is_borrowed else CallKind.ADD
    return start(workflow, Asked(kind.value, branch_name, digest, (name, branch)), None, make) or ""


def close_block(workflow: Workflow, block_id: str, close: Callable[[UnitOfWork], None], failed: bool) -> None:
    def make(work: UnitOfWork, _: Row, call: Call) -> Call:
        close(work)
        return call.answered()._replace(saw=(State.CANCELLED if failed else State.SUCCESS).value)

    workflow.open_blocks.discard(block_id)
    digest = workflow.digests.of("close", workflow.digests.of_task(block_id), failed)
    with workflow.calling(Asked(CallKind.CLOSE.value, workflow.name_of(block_id), digest), block_id) as opened:
        if opened.is_due:
            workflow.change(opened, make)
    workflow.answer(opened.call)


def _pair_with_carried_join(opened: OpenCall, parts: list[bytes], shapes: Iterable[Any]) -> None:
    """In a retry or a resumed run a join may differ from the earlier run's. The branches that are alike are reused."""
    for carried in opened.workflow.record.carried.joins_to_come(opened.call):
        numbers: dict[bytes, deque[int]] = defaultdict(deque)
        for number, digest in enumerate(branch_digests(carried.detail)):
            numbers[digest].append(number)
        if pairs := {number: numbers[part].popleft() for number, part in enumerate(parts) if numbers.get(part)}:
            for number in _to_repeat(opened, carried, pairs, shapes) if carried.doubt else ():
                del pairs[number]
            opened.call = opened.call._replace(target=carried.target, source=carried.number)
            opened.pairs = pairs
            return


def _to_repeat(opened: OpenCall, carried: Call, pairs: dict[int, int], shapes: Iterable[Any]) -> list[int]:
    """Of a join that is in doubt, the branches that look the same and succeeded with the value of an undone call."""
    workflow, earlier = opened.workflow, branch_digests(carried.detail)
    succeeded = set(earlier if carried.has_succeeded else branch_digests(carried.value))
    in_doubt = [
        number
        for number, shape in enumerate(shapes)
        if number in pairs and earlier[pairs[number]] in succeeded and workflow.inputs.is_from_undone_call(shape)
    ]
    ruling = workflow.record.carried.ruling_on(carried.name)
    if in_doubt and ruling is None:
        why = f"an earlier attempt ran branch {in_doubt[0]} of {carried.name}, and {carried.doubt}"
        workflow.stop_in_doubt(opened.call, InDoubt(why))
    return [] if ruling == Ruling.REUSE else in_doubt


def _shape(workflow: Workflow, part: Any) -> Any:
    """What a part of a join runs, without its options, which may hold ids and times that differ in each replay."""
    if is_tracked(part):
        return [part.name, (), {}]
    if isinstance(part, dict) and "task" in part:
        part = maybe_signature(part, app=workflow.runtime.app)
    if isinstance(part, JoinSignature):
        call = part.call({})
        return [_own_shape(workflow, call), part.args, list(_branch_shapes(workflow, call))]
    if isinstance(part, celery_private.Chain):
        return [part.args, [_shape(workflow, step) for step in part.tasks]]
    return [part.task, part.args, part.kwargs] if isinstance(part, Signature) else part


def _own_shape(workflow: Workflow, call: JoinCall) -> Any:
    names = list(call.branches) if isinstance(call.branches, Mapping) else None
    return [call.kind, call.need, names, _shape(workflow, call.then)]


def _branch_shapes(workflow: Workflow, call: JoinCall) -> Any:
    branches = call.branches.values() if isinstance(call.branches, Mapping) else call.branches
    if call.task is None:
        return (_shape(workflow, branch) for branch in branches)
    task = _shape(workflow, call.task)
    return ([task, item] for item in branches)
