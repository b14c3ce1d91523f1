"""Scopes and open joins: rows that take new tasks for as long as a `with` block lasts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from vega_celery.calls import drafting, starter
from vega_celery.calls.joins.call import JoinCall
from vega_celery.calls.joins.drafter import JoinDrafter, branch_name
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle.drafts import Branch
from vega_celery.runtime import ambient, presence
from vega_celery.runtime.attempt import Unwinding
from vega_celery.runtime.core import Runtime
from vega_celery.settle import starting
from vega_celery.settle.starting import Origin


class Block(Handle[Any]):
    """The handle that a `with` block gives. It is pickled as a plain `Handle`."""

    unwinding: Unwinding
    _call: JoinCall
    _digest: bytes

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
        if ambient.current().transaction is not None:
            raise ValueError("a branch cannot be added inside vega.transaction: add its handle after the commit")
        if stored_name in self._names:
            raise ValueError(f"the join already has a branch named {name!r}")
        drafter = JoinDrafter(runtime, self._call)
        placer = starter.Placer(runtime, {}, lambda: (self._digest, repr(name).encode(), drafter.digest))
        entry = drafter.single(stored_name, branch, placer)
        origin = placer.place.origin
        add = partial(starting.add_branch, join_id=self.id, entry=entry, origin=origin, add_id=placer.place.task_id)
        stripes = starter.stripes_for(self.id, replace(origin, parent_id=None))
        task_id = starter.write_as_caller(runtime, lambda: runtime.apply(add, stripes))
        if isinstance(entry, Branch):
            starter.note_call(runtime, origin, task_id)
        if stored_name is not None:
            self._names.add(stored_name)
        runtime.mode.after_call(task_id)
        return Handle(task_id, app=self.app)


B = TypeVar("B", bound=Block)


@contextmanager
def scope(runtime: Runtime, options: dict[str, Any]) -> Iterator[Scope]:
    gates = [name for name in ("after", "key", "countdown", "eta") if options.get(name) is not None]
    if gates:
        raise TypeError(f"a scope has no option {gates[0]!r}: open_join can wait for one")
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
    if ambient.current().transaction is not None:
        raise ValueError(f"open the {call.kind} outside vega.transaction, since it lives on after the commit")
    attempt = starter.own_attempt(runtime)
    origin = Origin(claim=attempt.claim) if attempt is not None and attempt.in_body else Origin()
    drafter = JoinDrafter(runtime, call)
    label = drafting.node_columns(runtime, call.options).get("label", b"")
    draft, place = drafter.placed(salt=label)
    with ExitStack() as stack:
        # Inside a body, the caller's row owns the block. Elsewhere this process must show that it is still alive.
        process_id = None if origin.claim else stack.enter_context(presence.present(runtime.database))
        place = place._replace(origin=replace(place.origin, process_id=process_id))
        block = handle_class(starter.start(runtime, replace(draft, is_open=True), place), app=runtime.app)
        block.unwinding = Unwinding()
        block._call = call
        block._digest = drafter.digest + label

        def close(error: BaseException | None) -> None:
            clean_up = list(block.unwinding.clean_up_for(error))
            end = partial(starting.close, join_id=block.id, origin=origin, failed=error is not None, clean_up=clean_up)
            starter.write_as_caller(runtime, lambda: runtime.apply(end, starter.stripes_for(block.id, origin)))
            runtime.mode.after_call(block.id)

        try:
            yield block
        except BaseException as error:
            # When a worker's process is told to exit, the task is recovered and its next attempt continues the block.
            if origin.claim is None or not isinstance(error, SystemExit | KeyboardInterrupt):
                close(error)
            raise
        close(None)
