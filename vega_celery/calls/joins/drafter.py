"""From a call of a join to its draft.

A body that runs again finds its join by the digest, which therefore never changes from one release to the next.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

from celery import Signature
from celery.result import AsyncResult

from vega_celery.calls import drafting, keys, parts, starter
from vega_celery.calls.drafting import Drafter
from vega_celery.calls.joins.call import JoinCall, JoinSignature
from vega_celery.calls.joins.series import SeriesBuilder
from vega_celery.calls.joins.spool import Spool
from vega_celery.calls.parts import Part
from vega_celery.calls.starter import Place
from vega_celery.lifecycle.batches import Batches
from vega_celery.lifecycle.drafts import (
    ANSWERED_AT_THE_CALL,
    Borrowed,
    Branch,
    Draft,
    Entry,
    Kind,
    compensation_id,
    new_id,
)
from vega_celery.runtime import ambient, celery_private, checks
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import reporter
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import is_tracked
from vega_celery.settle.joins import compensation

MAX_WIDTH = 10_000_000

Namer = Callable[[str | None], str]
"""From the id that was given, if any, to the one that is used. It is called once the digest is whole."""


class JoinDrafter:
    def __init__(
        self,
        runtime: Runtime,
        call: JoinCall,
        fed: tuple[Any, ...] = (),
        is_fed: bool = False,
        is_branch: bool = False,
    ) -> None:
        """With `is_fed`, a value comes later for the branches' first argument. With `fed`, it is here."""
        self._runtime, self._call, self._is_fed, self._fed = runtime, call, is_fed, fed
        self._is_branch = is_branch
        self._handed_down = {name: value for name, value in call.options.items() if name not in drafting.OWN_OPTIONS}
        self._digest = hashlib.sha256()
        self._width = 0
        self._name = f"vega.{call.kind}"
        self.plan = replace(call.plan(), is_fed=is_fed)

    @property
    def digest(self) -> bytes:
        """Stands for what the join runs. A borrowed task counts by its call, since a resumed run has other ids."""
        return self._digest.digest()

    def placed(self, spool: Spool | None = None, salt: bytes = b"") -> tuple[Draft, Place]:
        """The draft of a join that is not part of another."""
        placer = starter.Placer(self._runtime, self._call.options, lambda: (self._name.encode(), self.digest + salt))
        return self.draft(placer, spool), placer.place

    def draft(self, name_it: Namer, spool: Spool | None = None) -> Draft:
        call, runtime, options = self._call, self._runtime, self._call.options
        if options.get("key") is None and (options.get("on_conflict") or options.get("key_limit")):
            raise ValueError("on_conflict and key_limit need a key, and the join was given none")
        columns = drafting.node_columns(runtime, options)
        columns |= keys.columns(options.get("key"), options.get("on_conflict"), options.get("key_limit"))
        given_id = columns.pop("id", None)
        # One task as `then`, and the compensation, are composed last: their ids come from the join's.
        then = [] if call.then is None else self._unchained(self._signature(call.then, "then"))
        is_one_task = len(then) == 1 and not isinstance(then[0], JoinSignature)
        own_then = self._prepared(then[0], "then", is_fed=True) if is_one_task else None
        steps = self.steps(call.then, "then", is_fed=True) if then and not is_one_task else []
        branches = Batches.of(self._entries(), list[bytes]() if spool is None else spool)
        if self.plan.need is not None and self._width < self.plan.need:
            raise ValueError(f"{call.kind} needs {self.plan.need} successes, and has only {self._width} branches")
        undoers = self._compensation()
        if own_then is not None and own_then[0].stands_alone:
            self._name = own_then[0].task.name
        join_id = name_it(given_id)
        node, steps, headers = self._node(join_id, own_then, steps)
        undo = [Part(it, compensation_id(join_id, at)).call(*rest) for at, (it, *rest) in enumerate(undoers)]
        for step in (*steps, *undo):
            if step.key_policy in ANSWERED_AT_THE_CALL:
                raise ValueError(
                    f"on_conflict={step.key_policy!r} is answered at the call, and {step.name} starts later"
                )
        if any(options.get(name) for name in messages.CONTINUATIONS) and headers is None:
            headers = parts.headers_of_join(runtime, node.name, join_id, options)
        serializer = runtime.app.conf.task_serializer
        return replace(
            node,
            id=join_id,
            kind=(Kind.SCOPE if call.kind == "scope" else Kind.JOIN).value,
            plan=self.plan.dump(),
            named=call.is_named,
            takes_input=self._is_fed,
            undo=compensation.dump([replace(step, id=None) for step in undo]) if undo else None,
            branches=branches,
            then=steps,
            **columns,
            **drafting.canvas_columns(runtime, {**options, "headers": headers}, serializer, given_id),
        )

    def single(self, name: str | None, branch: Any, name_it: Namer | None = None) -> Branch | Borrowed:
        if isinstance(branch, AsyncResult):
            task_id, attempt = drafting.task_id_of("a branch", branch), ambient.current().attempt
            self._digest.update((attempt.call_of.get(task_id, task_id) if attempt else task_id).encode())
            if name_it is not None:
                name_it(None)
            return Borrowed(name, task_id)
        return self._lane(name, branch, "a branch", self._fed, name_it)

    def _lane(
        self, name: str | None, given: Any, what: str, fed: tuple[Any, ...], name_it: Namer | None = None
    ) -> Branch | Borrowed:
        try:
            return Branch(name, self.steps(given, what, self._is_fed, fed, name_it))
        except parts.Answered as answered:
            if len(self._unchained(self._signature(given, what))) > 1:
                raise
            return Borrowed(name, answered.task_id)

    def steps(
        self, given: Any, what: str, is_fed: bool, fed: tuple[Any, ...] = (), name_last: Namer | None = None
    ) -> list[Draft]:
        """The drafts of a signature, or of each step of a chain."""
        drafts, steps = [], self._unchained(self._signature(given, what))
        for at, step in enumerate(steps, 1):
            name_it = name_last if at == len(steps) else None
            if isinstance(step, JoinSignature):
                drafts.append(self._nested(step, is_fed, fed, name_it))
            else:
                drafter, args, kwargs = self._prepared(step, what, is_fed, fed)
                task_id = name_it(drafter.given_id) if name_it else drafter.given_id
                drafts.append(Part(drafter, task_id).call(args, kwargs))
            is_fed, fed = True, ()
        return drafts

    def _nested(self, step: JoinSignature, is_fed: bool, fed: tuple[Any, ...], name_it: Namer | None) -> Draft:
        takes = not step.immutable
        fed = (*(fed if takes else ()), *step.args)
        nested = JoinDrafter(self._runtime, step.call(self._handed_down), fed, is_fed and takes, is_branch=True)

        def name(given_id: str | None) -> str:
            self._digest.update(nested.digest)
            return name_it(given_id) if name_it else given_id or new_id()

        draft = nested.draft(name)
        draft.has_new_id = name_it is None and step.options.get("task_id") is None
        return draft

    def _prepared(self, step: Any, what: str, is_fed: bool, fed: tuple[Any, ...] = ()) -> tuple[Drafter, Any, Any]:
        """A task's drafter and arguments, which are now part of the digest."""
        drafter = self._drafter(step, what, is_fed and not step.immutable)
        args = step.args if step.immutable else (*fed, *step.args)
        if ambient.current().attempt is not None:
            self._digest.update(b"%b %b" % (step.task.encode(), drafter.digest(args, step.kwargs)))
        return drafter, args, step.kwargs

    def _compensation(self) -> list[tuple[Drafter, Any, Any]]:
        given = self._call.compensate
        steps = [] if given is None else self._unchained(self._signature(given, "compensate"))
        if any(isinstance(it, JoinSignature) or it.options.get("after") or it.options.get("task_id") for it in steps):
            raise ValueError("compensate takes a task or a chain of tasks, with no join, after= or task_id")
        return [self._prepared(step, "compensate", is_fed=True) for step in steps]

    def _node(
        self, join_id: str, own_then: tuple[Drafter, Any, Any] | None, steps: list[Draft]
    ) -> tuple[Draft, list[Draft], dict[str, Any] | None]:
        """The join's own node, which is `then` itself wherever one row can be both. Then it has custom headers."""
        runtime = self._runtime
        if own_then is not None:
            drafter, args, kwargs = own_then
            part = Part(drafter, join_id if drafter.stands_alone else drafter.given_id)
            then = part.call(args, kwargs)
            if then.id == join_id and not then.continues and replace(then, delay=None).starts_at_once:
                self.plan = replace(self.plan, runs_then=True, then_delay=then.delay, then_takes_value=then.takes_input)
                is_taken = self._is_branch or any(self._call.options.get(it) for it in drafting.TAKE_THE_RESULT)
                node = replace(then, delay=None, keeps_result=is_taken or not then.ignores_result)
                return node, [], part.headers
            steps = [replace(then, id=None) if then.id == join_id else then]  # an override gave it a gate
        self.plan = replace(self.plan, has_then_steps=bool(steps))
        reports = reporter.is_needed(runtime, runtime.app)
        return Draft(f"vega.{self._call.kind}", reports=reports), steps, None

    def _entries(self) -> Iterator[Entry]:
        each = None if self._call.task is None else self._signature(self._call.task, "map's task")
        if each is not None and (each.immutable or each.options.get("task_id")):
            raise ValueError("map gives each item to its task, so that cannot be immutable or have a task_id")
        if type(each) is Signature:
            self._drafter(each, "map's task", self._is_fed)  # refused even if there are no items
        previous: Any = None
        alike: SeriesBuilder | None = None
        for name, branch in self._named():
            step = branch if each is None else each
            if step is not previous and not _is_alike(step, previous):
                yield from alike.close() if alike else ()
                previous, alike = step, self._alike(step)
            if alike is not None:
                args = step.args if each is None else (branch, *step.args)
                yield from alike.add(name, args if step.immutable else (*self._fed, *args), step.kwargs)
            elif each is None:
                yield self.single(name, branch)
            else:
                yield self._lane(name, each, "map's task", (*self._fed, branch))
        yield from alike.close() if alike else ()

    def _alike(self, step: Any) -> SeriesBuilder | None:
        if type(step) is not Signature:
            return None
        drafter = self._drafter(step, "a branch", self._is_fed and not step.immutable)
        return (
            SeriesBuilder(drafter, self.plan.max_parallel is None, self._digest.update) if drafter.is_uniform else None
        )

    def _named(self) -> Iterator[tuple[str | None, Any]]:
        given = self._call.branches
        if isinstance(given, Sized):
            _require_width(len(given))
        pairs = given.items() if isinstance(given, Mapping) else ((None, branch) for branch in given)
        for name, branch in pairs:
            self._width += 1
            _require_width(self._width)
            yield (branch_name(name) if isinstance(given, Mapping) else None), branch

    def _drafter(self, step: Any, what: str, is_fed: bool) -> Drafter:
        task = celery_private.task_of(step) or self._runtime.app.tasks.get(step.task)
        if type(step) is not Signature:
            raise TypeError(f"{what} cannot be a {step.subtask_type}: nest a join with vega.wait_all.s(...)")
        if not is_tracked(task):
            raise TypeError(f"{what} must be a tracked task, and {step.task!r} is not: decorate it with @vega.task")
        if "parent" in step.options:
            raise ValueError(f"{what} is a child of its join, so {step.task} cannot be given a parent")
        return Drafter(self._runtime, task, {**self._handed_down, **step.options}, True, is_fed)

    def _signature(self, given: Any, what: str) -> Any:
        if isinstance(given, Signature):
            return given
        if isinstance(given, dict) and "task" in given:
            return self._runtime.app.signature(given)
        if what != "a branch" and hasattr(given, "apply_async"):
            return given.s()
        hint = f": write {given.__name__}.s(...)" if hasattr(given, "apply_async") else ""
        raise TypeError(
            f"{what} must be a signature{' or a handle' * (what == 'a branch')}, not {checks.brief(given)}{hint}"
        )

    def _unchained(self, given: Any) -> list[Any]:
        if not isinstance(given, celery_private.Chain):
            return [given]
        steps = [step for one in given.unchain_tasks() for step in self._unchained(self._signature(one, "a step"))]
        if not steps:
            raise ValueError("an empty chain has nothing to run")
        own = {name: value for name, value in given.options.items() if name not in ("link", "link_error")}
        last = {name: own.pop(name) for name in ("task_id", "label") if name in own}
        steps[0] = steps[0].clone(given.args, **own)
        steps[-1] = steps[-1].clone(**last)
        return steps


def branch_name(name: Any) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise TypeError(f"a branch's name must be a string or an integer, not {checks.brief(name)}")
    return json.dumps(name)


def _is_alike(one: Any, other: Any) -> bool:
    are_tasks = type(one) is Signature and type(other) is Signature
    return are_tasks and all(one[part] == other[part] for part in ("task", "options", "immutable"))


def _require_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"a join takes at most {MAX_WIDTH:,} branches, and this one has more")
