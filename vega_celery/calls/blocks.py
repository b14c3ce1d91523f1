"""Scopes and open joins: rows that take new tasks for as long as a `with` block lasts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from vega_celery.calls import drafting, starter
from vega_celery.calls.joins.call import JoinCall
from vega_celery.calls.joins.drafter import JoinDrafter, branch_name
from vega_celery.calls.joins.recorded_blocks import Add, RecordedBlock
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle.drafts import Branch
from vega_celery.runtime import ambient, presence, spellings
from vega_celery.runtime.attempt import Unwinding
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.exits import cut_off_by
from vega_celery.runtime.spellings import Bytes
from vega_celery.settle import starting
from vega_celery.settle.starting import Origin
from vega_celery.store.unit_of_work import UnitOfWork


class Block(Handle[Any]):
    """The handle that a `with` block gives. It is pickled as a plain `Handle`."""

    unwinding: Unwinding
    _add: Add
    _recorded: RecordedBlock | None = None

    def __reduce__(self) -> Any:
        return Handle, self.__reduce_args__()


class Scope(Block):
    """The handle of a scope's row, which is the parent of the tasks that are started in the block."""


class OpenJoin(Block):
    """The handle of a join that takes branches until its block ends."""

    _names: set[str]

    def add(self, branch: Any, name: str | int | None = None) -> Handle[Any]:
        """Starts a signature as a branch, or borrows a handle. With names, the merged value is a dict."""
        runtime = self._runtime
        stored_name = None if name is None else branch_name(name)
        if ambient.transaction() is not None:
            raise ValueError("a branch cannot be added inside vega.transaction: add its handle after the commit")
        if stored_name in self._names:
            raise ValueError(f"the join already has a branch named {name!r}")
        if self._recorded is not None and ambient.workflow() is self._recorded.workflow:
            task_id = self._recorded.add(branch, name)
            self.id = self._recorded.id
        else:
            ambient.refuse_in_workflow("a branch of a join that was opened in a step", "add it in that step")
            task_id = self._add(self.id, branch, name)
        if stored_name is not None:
            self._names.add(stored_name)
        runtime.mode.after_call(task_id)
        return Handle(task_id, app=self.app)


def _add(runtime: Runtime, call: JoinCall, digest: Bytes, join_id: str, branch: Any, name: str | int | None) -> str:
    drafter = JoinDrafter(runtime, call)
    placer = starter.Placer(runtime, starter.ANY_BRANCH, {}, lambda: (digest, repr(name).encode(), drafter.digest))
    entry = drafter.single(None if name is None else branch_name(name), branch, placer)
    origin = placer.place.origin
    add_id = origin.call if origin.is_recorded and origin.call else placer.place.task_id
    add = partial(starting.add_branch, join_id=join_id, entry=entry, origin=origin, add_id=add_id)
    if origin.is_recorded:
        return starter.commit_recorded(add)
    stripes = starter.stripes_for(join_id, replace(origin, parent_id=None))
    task_id = starter.write_as_caller(runtime, lambda: runtime.apply(add, stripes))
    if isinstance(entry, Branch):
        starter.note_call(runtime, placer.place.call, task_id)
    return task_id


B = TypeVar("B", bound=Block)


@contextmanager
def scope(runtime: Runtime, options: dict[str, Any]) -> Iterator[Scope]:
    gates = [name for name in ("after", "key", "countdown", "eta") if options.get(name) is not None]
    if gates:
        raise TypeError(f"a scope has no option {gates[0]!r}: open_join can wait for one")
    if options.get("undo") is not None:
        raise TypeError("a scope has no option 'undo': give it to the calls in the block")
    call = JoinCall.of("scope", [], None, {**options, "merge": "none", "tolerate": "all"})
    with (
        _block(runtime, Scope, call) as opened,
        ambient.within(ambient.current()._replace(parent_id=opened.id, scope_unwinding=opened.unwinding)),
    ):
        yield opened


@contextmanager
def open_join(runtime: Runtime, then: Any, options: dict[str, Any]) -> Iterator[OpenJoin]:
    if options.get("on_conflict") == "share":
        raise ValueError("an open join cannot be shared, since each caller adds its own branches")
    with _block(runtime, OpenJoin, JoinCall.of("open_join", [], then, options)) as opened:
        opened._names = set()
        yield opened


@contextmanager
def _block(runtime: Runtime, handle_class: type[B], call: JoinCall) -> Iterator[B]:
    """Writes an open row as the block begins, and closes the row as the block ends."""
    if ambient.transaction() is not None:
        raise ValueError(f"open the {call.kind} outside vega.transaction, since it lives on after the commit")
    attempt = starter.own_attempt(runtime)
    origin = Origin(claim=attempt.claim) if attempt is not None and attempt.in_body else Origin()
    workflow = ambient.recorder(runtime)
    with ExitStack() as stack:
        # Inside a body, the caller's row owns the block. Elsewhere this process must show that it is still alive.
        process_id = None if origin.claim else stack.enter_context(presence.present(runtime.database))
        for_branches = replace(call, options={name: value for name, value in call.options.items() if name != "undo"})
        recorded = None
        if workflow is None:
            block_id, digest = _open(runtime, call, process_id)
        else:
            add = partial(_add, runtime, for_branches, b"")
            recorded = RecordedBlock(workflow, call, lambda call: _open(runtime, call, None), add)
            block_id, digest = recorded.id, workflow.digests.of_task(recorded.id).encode()
        block = handle_class(block_id, app=runtime.app)
        block.unwinding = Unwinding()
        block._add = partial(_add, runtime, for_branches, digest)
        block._recorded = recorded

        def close(error: BaseException | None) -> None:
            clean_up = list(block.unwinding.clean_up_for(error))

            def end(work: UnitOfWork, block_id: str = block.id) -> None:
                starting.close(work, block_id, origin, failed=error is not None, clean_up=clean_up)

            if recorded is None:
                starter.write_as_caller(runtime, lambda: runtime.apply(end, starter.stripes_for(block.id, origin)))
            else:
                recorded.close(end, failed=error is not None)  # not while it parks
                block.id = recorded.id
            runtime.mode.after_call(block.id)

        try:
            yield block
        except BaseException as error:
            # When a worker's process is told to exit, the task is recovered and its next attempt continues the block.
            if origin.claim is None or not (isinstance(error, SystemExit | KeyboardInterrupt) or cut_off_by(error)):
                close(error)
            raise
        close(None)


def _open(runtime: Runtime, call: JoinCall, process_id: str | None) -> tuple[str, Bytes]:
    """Writes the block's row. Returns its id, and its digest."""
    drafter = JoinDrafter(runtime, call)
    label = drafting.node_columns(runtime, call.options).get("label", b"")
    draft, place = drafter.placed(salt=label)
    place = place._replace(origin=replace(place.origin, process_id=process_id))
    return starter.start(runtime, draft.but(is_open=True), place), spellings.combined(
        bytes.__add__, drafter.digest, label
    )
