"""A workflow's scopes and open joins.

A retry or a resumed run keeps an open join that has ended, or still runs, for as long as the block adds the same
branches. From the first difference on, a new join stands in for it, and borrows the branches so far. One whose `then`
has failed is kept too, and is resumed as the block ends.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from celery.result import AsyncResult

from vega_celery.calls import starter
from vega_celery.calls.joins.call import JoinCall
from vega_celery.calls.joins.workflows import decide_on_ids, shape_of, start_join
from vega_celery.calls.workflows import start, undo_of
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import Call, CallKind, branch_digests
from vega_celery.runtime import aliases
from vega_celery.runtime.workflows import matching
from vega_celery.runtime.workflows.record import Asked
from vega_celery.runtime.workflows.workflow import OpenCall, Workflow
from vega_celery.settle import starting
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

Add = Callable[[str, Any, Any], str]
"""Adds a branch, given the join's id, the branch and its name."""


class RecordedBlock:
    def __init__(self, workflow: Workflow, call: JoinCall, make: Callable[[JoinCall], Any], add: Add) -> None:
        self.workflow = workflow
        self._call = call
        self._make = make
        self._add = add
        self._open(call, None)
        self._first = workflow.record.last

    def add(self, branch: Any, name: Any) -> str:
        while self._earlier is not None and self._differs(self._asked(branch, name), name is not None):
            self._reopen()

        def make(opened: OpenCall) -> None:
            earlier_join_id = (opened.call.detail or b"").decode()
            opened.call = opened.call._replace(detail=self.id.encode())
            if opened.call.is_reused:
                self._require_may_share(earlier_join_id)
                self._add(self.id, self._handle(opened.call.target or ""), name)
            else:
                decide_on_ids(opened, [branch])
                self._add(self.id, branch, name)

        task_id = start(self.workflow, self._asked(branch, name), None, make) or ""
        self._added.append((branch if isinstance(branch, AsyncResult) else self._handle(task_id), name))
        return task_id

    def close(self, close: Callable[[UnitOfWork, str], None], failed: bool) -> None:
        def make(work: UnitOfWork, _: Row, call: Call) -> Call:
            close(work, self.id)
            return call.answered()._replace(saw=(State.CANCELLED if failed else State.SUCCESS).value)

        workflow = self.workflow
        while not failed and self._earlier is not None and self._differs(self._end(failed)):
            self._reopen()
        workflow.open_blocks.discard(self.id)
        if not failed and self._has_failed_then:
            self._resume()
        with workflow.calling(self._end(failed), self.id) as opened:
            if opened.is_due:
                workflow.change(opened, make)
        workflow.answer(opened.call)

    def _open(self, call: JoinCall, reopens: str | None) -> None:
        self.id = start_join(self.workflow, call, (), self._make, is_open=True, reopens=reopens)
        self.workflow.open_blocks.add(self.id)
        opened = self.workflow.record.last
        # If the join is closed already, its branches.
        self._earlier = branch_digests(opened.detail) if opened.is_reused and call.kind != "scope" else None
        self._carried_number = opened.source
        self._has_failed_then = opened.is_reused and opened.value is not None
        self._added: list[tuple[Any, Any]] = []

    def _reopen(self) -> None:
        added = self._added
        if added and self.workflow.record.next is None:
            self._require_may_share(self.id)
        self.workflow.open_blocks.discard(self.id)
        self._open(replace(self._call, options={**self._call.options, "task_id": None}), self.id)
        for handle, name in added:
            self.add(handle, name)

    def _require_may_share(self, join_id: str) -> None:
        """This block is to borrow a branch of that join."""
        record = self.workflow.record
        if self._first.undo is not None:
            joins = chain(record.carried.open_joins(), (call for call in record.calls if call.kind == CallKind.OPEN))
            if any(join.target == join_id and join.owes_undo for join in joins):
                with self.workflow.stopping_in_doubt(self._first):
                    matching.require_may_share(self._first, record.carried)

    def _resume(self) -> None:
        workflow = self.workflow

        def make(opened: OpenCall) -> None:
            opened.call = opened.call._replace(target=self.id)
            origin = starter.place(workflow.runtime, starter.ANY_BRANCH, None, self._call.options, tuple).origin
            starter.commit_recorded(partial(starting.restart, task_id=self.id, origin=origin))

        digest = workflow.digests.of("resume", workflow.digests.of_task(self.id))
        asked = Asked(CallKind.START.value, workflow.name_of(self.id), digest, is_reopening=True)
        self.id = start(workflow, asked, undo_of(workflow, dict(self._call.options), None), make) or ""

    def _differs(self, asked: Asked, is_named: bool = False) -> bool:
        """Whether the closed join did not get this branch, or did not end, at this point, or has lent its `then`.

        A name may come anywhere.
        """
        workflow = self.workflow
        if (recorded := workflow.record.next) is not None:
            return recorded.kind == CallKind.OPEN
        earlier, count = self._earlier or [], len(self._added)
        call = workflow.foresee(asked)
        if asked.kind != CallKind.CLOSE:
            expected = earlier if is_named else earlier[count : count + 1]
            return not call.has_error and not (call.is_answered and call.short_identity in expected)
        if count < len(earlier):
            with workflow.stopping_in_doubt(call):
                matching.require_no_branch_left_out(self.id, call, workflow.record.carried)
            return True
        has_then = self._call.then is not None
        return has_then and self._carried_number is not None and bool(workflow.take_back(self._carried_number))

    def _asked(self, branch: Any, name: Any) -> Asked:
        """A branch counts without its join, since a loop may give it to another. A borrowed task does nothing twice."""
        workflow, digests = self.workflow, self.workflow.digests
        if isinstance(branch, AsyncResult):
            digest = digests.of("borrow", digests.of_task(self.id), name, branch)
            asked = Asked(CallKind.BORROW.value, workflow.name_of(branch.id), digest)
        else:
            task_name = str(getattr(branch, "task", "of a join"))
            task = workflow.runtime.app.tasks.get(task_name)
            asked = Asked(
                CallKind.ADD.value,
                task_name if task is None else task.name,
                digests.spelled("add", name, shape_of(workflow, branch)),
                (name, branch),
                aliases=aliases.of(task),
            )
        return asked._replace(is_for_closed_join=self._earlier is not None)

    def _end(self, failed: bool) -> Asked:
        digests = self.workflow.digests
        digest = digests.of("close", digests.of_task(self.id), failed)
        return Asked(CallKind.CLOSE.value, self.workflow.name_of(self.id), digest)

    def _handle(self, task_id: str) -> Handle[Any]:
        return Handle(task_id, app=self.workflow.runtime.app)
