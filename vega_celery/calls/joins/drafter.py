"""Makes the draft of a join, with its branches, its `then` and its compensation.

A body that runs again finds its join by the digest. So the bytes that go into the digest, and their order, must never
change from one release to the next.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any, NamedTuple

from celery import Signature
from celery.result import AsyncResult

from vega_celery.calls import drafting, flow, keys, parts, starter
from vega_celery.calls.drafting import Drafter
from vega_celery.calls.joins.call import JoinCall, JoinSignature
from vega_celery.calls.joins.series import KeyedBranches, SeriesBuilder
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
    dump_drafts,
    new_id,
)
from vega_celery.lifecycle.offers import Form
from vega_celery.runtime import ambient, celery_private, checks, spellings
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import reporter
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.spellings import Bytes
from vega_celery.runtime.tracked import is_tracked
from vega_celery.runtime.workflows import parts as workflow_parts
from vega_celery.runtime.workflows.workflow import OpenCall

MAX_WIDTH = 10_000_000

IdChooser = Callable[[str | None], str]
"""Takes the id that was given, if any, and returns the id to use. It is called once the digest is complete."""


class _PreparedTask(NamedTuple):
    """A call of a task that is in the digest already, and has yet to be composed."""

    drafter: Drafter
    args: Any
    kwargs: Any


class JoinDrafter:
    """Drafts one join. In its methods, `what` names the part of the join for an error's message."""

    def __init__(
        self,
        runtime: Runtime,
        call: JoinCall,
        fed: tuple[Any, ...] = (),
        is_fed: bool = False,
        is_part: bool = False,
        opened: OpenCall | None = None,
    ) -> None:
        """`fed` goes in front of the branches' arguments. With `is_fed`, their first argument comes later.

        `opened` is the workflow's call that makes the join around this one.
        """
        self._runtime = runtime
        self._call = call
        self._is_fed = is_fed
        self._fed = fed
        self._is_part = is_part
        self._opened = opened or starter.start_being_made()
        self._form = Form.INNER if is_part else Form.ADDED if call.kind == "open_join" else Form.BRANCH
        self._handed_down = {name: value for name, value in call.options.items() if name not in drafting.OWN_OPTIONS}
        self._digest = spellings.Hash()
        self._width = 0
        self._name = f"vega.{call.kind}"
        self._name_in_call: Bytes = self._name.encode()
        self.plan = replace(call.plan(), is_fed=is_fed)

    @property
    def digest(self) -> Bytes:
        """Identifies what the join runs. A borrowed task counts by its call, since a resumed run has other ids."""
        return self._digest.digest()

    def placed(self, spool: Spool | None = None, salt: bytes = b"") -> tuple[Draft, Place]:
        """The draft and the place of a join that is not part of another. `salt` is appended to the digest."""

        def call_parts() -> tuple[Bytes, Bytes]:
            return self._name_in_call, spellings.combined(bytes.__add__, self.digest, salt)

        placer = starter.Placer(self._runtime, self._name, self._call.options, call_parts)
        return self.draft(placer, spool), placer.place

    def draft(self, choose_id: IdChooser, spool: Spool | None = None) -> Draft:
        call = self._call
        runtime = self._runtime
        options = call.options
        if options.get("key") is None and (options.get("on_conflict") or options.get("key_limit")):
            raise ValueError("on_conflict and key_limit need a key, and the join was given none")
        columns = drafting.node_columns(runtime, options)
        columns |= keys.columns(options.get("key"), options.get("on_conflict"), options.get("key_limit"))
        fair_key = flow.stored_key("fair_key", options.get("fair_key"))
        if fair_key is not None and runtime.mode.controls_flow:
            columns["fair_key"] = fair_key
        given_id = columns.pop("id", None)

        # Everything goes into the digest first. A single task as `then`, and the compensation, are only prepared
        # here, and composed below: their ids come from the join's id.
        then = [] if call.then is None else self._unchained(self._signature(call.then, "then"))
        is_one_task = len(then) == 1 and not isinstance(then[0], JoinSignature)
        then_task = self._prepared(then[0], "then", is_fed=True) if is_one_task else None
        steps = self.steps(call.then, "then", is_fed=True) if then and not is_one_task else []
        branches = Batches.of(self._entries(), list[bytes]() if spool is None else spool)
        if self.plan.need is not None and self._width < self.plan.need:
            raise ValueError(f"{call.kind} needs {self.plan.need} successes, and has only {self._width} branches")
        undo_tasks = self._compensation()
        if then_task is not None and _may_be_own_row(then_task.drafter):
            self._name_in_call = starter.name_in_call(runtime, then_task.drafter.task)

        join_id = choose_id(given_id)
        join_row, steps, headers = self._own_row(join_id, then_task, steps)
        undo = [
            Part(drafter, compensation_id(join_id, index)).call(args, kwargs)
            for index, (drafter, args, kwargs) in enumerate(undo_tasks)
        ]
        for step in (*steps, *undo):
            if step.key_policy in ANSWERED_AT_THE_CALL:
                raise ValueError(
                    f"on_conflict={step.key_policy!r} is answered at the call, and {step.name} starts later"
                )
        if any(options.get(name) for name in messages.CONTINUATIONS) and headers is None:
            headers = parts.headers_of_join(runtime, join_row.name, join_id, options)
        serializer = runtime.app.conf.task_serializer
        return join_row.but(
            id=join_id,
            kind=(Kind.SCOPE if call.kind == "scope" else Kind.JOIN).value,
            plan=self.plan.dump(),
            named=call.is_named,
            takes_input=self._is_fed,
            undo=dump_drafts([step.but(id=None) for step in undo]) if undo else None,
            branches=branches,
            then=steps,
            **columns,
            **drafting.canvas_columns(runtime, {**options, "headers": headers}, serializer, given_id),
        )

    def single(self, name: str | None, branch: Any, choose_id: IdChooser | None = None) -> Branch | Borrowed:
        """The entry for one branch that is not in a series: a signature, or the handle of a task to borrow."""
        if isinstance(branch, AsyncResult):
            task_id = drafting.task_id_of("a branch", branch)
            attempt = ambient.current().attempt
            self._digest.update(
                spellings.encoded(attempt.call_by_task_id.get(task_id, task_id) if attempt else task_id)
            )
            if choose_id is not None:
                choose_id(None)
            return Borrowed(name, task_id)
        return self._branch(name, branch, "a branch", self._fed, choose_id)

    def _branch(
        self, name: str | None, given: Any, what: str, fed: tuple[Any, ...], choose_id: IdChooser | None = None
    ) -> Branch | Borrowed:
        """Drafts a signature as a branch. If an override answers it with an existing task, borrows that task."""
        try:
            return Branch(name, self.steps(given, what, self._is_fed, fed, choose_id))
        except parts.Answered as answered:
            if len(self._unchained(self._signature(given, what))) > 1:
                raise
            return Borrowed(name, answered.task_id)

    def steps(
        self, given: Any, what: str, is_fed: bool, fed: tuple[Any, ...] = (), choose_last_id: IdChooser | None = None
    ) -> list[Draft]:
        """The drafts of a signature, or of each step of a chain."""
        drafts = []
        steps = self._unchained(self._signature(given, what))
        for number, step in enumerate(steps, 1):
            choose_id = choose_last_id if number == len(steps) else None
            if isinstance(step, JoinSignature):
                drafts.append(self._nested(step, is_fed, fed, choose_id))
            else:
                drafter, args, kwargs = self._prepared(step, what, is_fed, fed)
                task_id = choose_id(drafter.given_id) if choose_id else drafter.given_id
                draft = Part(drafter, task_id).call(args, kwargs)
                drafts.append(self._marked(self._form if len(steps) == 1 else Form.INNER, draft, args, kwargs))
            # Each later step gets the result of the step before it, and nothing else.
            is_fed = True
            fed = ()
        return drafts

    def _nested(self, step: JoinSignature, is_fed: bool, fed: tuple[Any, ...], choose_id: IdChooser | None) -> Draft:
        """The draft of a join that is a step or a branch of this one."""
        takes_input = not step.immutable
        fed = (*fed, *step.args) if takes_input else tuple(step.args)
        call = step.call(self._handed_down)
        nested = JoinDrafter(self._runtime, call, fed, is_fed=is_fed and takes_input, is_part=True, opened=self._opened)

        def choose_nested_id(given_id: str | None) -> str:
            self._digest.update(nested.digest)
            if choose_id:
                return choose_id(given_id)
            return given_id or new_id()

        draft = nested.draft(choose_nested_id)
        draft.has_new_id = choose_id is None and step.options.get("task_id") is None
        return draft

    def _marked(self, form: Form, draft: Draft, args: Any, kwargs: Any) -> Draft:
        return draft if self._opened is None else workflow_parts.marked(self._opened, form, draft, args, kwargs)

    def _prepared(self, step: Any, what: str, is_fed: bool, fed: tuple[Any, ...] = ()) -> _PreparedTask:
        """Checks the signature of a task. Inside an attempt, also adds its name and arguments to the digest."""
        return self._digested(self._drafter(step, what, is_fed and not step.immutable), step, fed)

    def _digested(self, drafter: Drafter, step: Any, fed: tuple[Any, ...]) -> _PreparedTask:
        args = step.args if step.immutable else (*fed, *step.args)
        if ambient.current().attempt is not None:
            name = starter.name_in_call(self._runtime, drafter.task, step.task)
            self._digest.update(name, b" ", drafter.digest(args, step.kwargs))
        return _PreparedTask(drafter, args, step.kwargs)

    def _compensation(self) -> list[_PreparedTask]:
        given = self._call.compensate
        steps = [] if given is None else self._unchained(self._signature(given, "compensate"))
        for step in steps:
            if isinstance(step, JoinSignature) or step.options.get("after") or step.options.get("task_id"):
                raise ValueError("compensate takes a task or a chain of tasks, with no join, after= or task_id")
        return [self._prepared(step, "compensate", is_fed=True) for step in steps]

    def _own_row(
        self, join_id: str, then_task: _PreparedTask | None, steps: list[Draft]
    ) -> tuple[Draft, list[Draft], dict[str, Any] | None]:
        """The draft of the join's own row, the drafts of the steps of `then`, and the row's custom headers.

        Wherever one row can be both, the join's row is `then` itself. Only such a row has a message, and so headers.
        """
        runtime = self._runtime
        if then_task is not None:
            drafter, args, kwargs = then_task
            part = Part(drafter, join_id if _may_be_own_row(drafter) else drafter.given_id)
            then = self._marked(Form.INNER, part.call(args, kwargs), args, kwargs)
            if then.id == join_id and not then.continues and then.but(delay=None).starts_at_once:
                self.plan = replace(self.plan, runs_then=True, then_delay=then.delay, then_takes_value=then.takes_input)
                options = self._call.options
                is_result_used = self._is_part or any(options.get(name) for name in drafting.TAKE_THE_RESULT)
                join_row = then.but(delay=None, keeps_result=is_result_used or not then.ignores_result)
                return join_row, [], part.headers
            steps = [then.but(id=None) if then.id == join_id else then]  # an override gave it a gate
        self.plan = replace(self.plan, has_then_steps=bool(steps))
        reports = reporter.is_needed(runtime, runtime.app)
        return Draft(f"vega.{self._call.kind}", reports=reports), steps, None

    def _entries(self) -> Iterator[Entry]:
        """Drafts the branches in order, and gathers alike neighbours into series."""
        map_task = None if self._call.task is None else self._signature(self._call.task, "map's task")
        if map_task is not None and (map_task.immutable or map_task.options.get("task_id")):
            raise ValueError("map gives each item to its task, so that cannot be immutable or have a task_id")
        if type(map_task) is Signature:
            self._drafter(map_task, "map's task", self._is_fed)  # refused even if there are no items
        previous: Any = None
        builder: SeriesBuilder | KeyedBranches | None = None
        for name, branch in self._named_branches():
            step = branch if map_task is None else map_task
            if step is not previous and not _is_alike(step, previous):
                if isinstance(builder, SeriesBuilder):
                    yield from builder.close()
                previous = step
                builder = self._builder(step)
            if isinstance(builder, SeriesBuilder):
                args = step.args if map_task is None else (branch, *step.args)
                yield from builder.add(name, args if step.immutable else (*self._fed, *args), step.kwargs)
            elif builder is not None:
                yield self._keyed_branch(name, builder, step, self._fed if map_task is None else (*self._fed, branch))
            elif map_task is None:
                yield self.single(name, branch)
            else:
                yield self._branch(name, map_task, "map's task", (*self._fed, branch))
        if isinstance(builder, SeriesBuilder):
            yield from builder.close()

    def _keyed_branch(self, name: str | None, alike: KeyedBranches, step: Any, fed: tuple[Any, ...]) -> Entry:
        _, args, kwargs = self._digested(alike.drafter, step, fed)
        try:
            return Branch(name, [self._marked(self._form, alike.draft(args, kwargs), args, kwargs)])
        except parts.Answered as answered:
            return Borrowed(name, answered.task_id)

    def _builder(self, step: Any) -> SeriesBuilder | KeyedBranches | None:
        """A builder for branches like this one, or None if each must be drafted by itself."""
        if type(step) is not Signature:
            return None
        drafter = self._drafter(step, "a branch", self._is_fed and not step.immutable)
        if not drafter.is_uniform:
            return None
        if drafter.may_have_key:
            return KeyedBranches(drafter)
        return SeriesBuilder(drafter, self.plan.max_parallel is None, self._digest.update, self._opened, self._form)

    def _named_branches(self) -> Iterator[tuple[str | None, Any]]:
        """Each branch or item with its stored name, if it has one. Counts them in `_width`."""
        given = self._call.branches
        if isinstance(given, Sized):
            _require_width(len(given))
        pairs = given.items() if isinstance(given, Mapping) else ((None, branch) for branch in given)
        for name, branch in pairs:
            self._width += 1
            _require_width(self._width)
            yield (branch_name(name) if isinstance(given, Mapping) else None), branch

    def _drafter(self, step: Signature[Any], what: str, is_fed: bool) -> Drafter:
        task = celery_private.task_of(step) or self._runtime.app.tasks.get(step.task)  # type: ignore[arg-type]
        if type(step) is not Signature:
            raise TypeError(f"{what} cannot be a {step.subtask_type}: nest a join with vega.wait_all.s(...)")
        if not is_tracked(task):
            raise TypeError(f"{what} must be a tracked task, and {step.task!r} is not: decorate it with @vega.task")
        if "parent" in step.options:
            raise ValueError(f"{what} is a child of its join, so {step.task} cannot be given a parent")
        return Drafter(self._runtime, task, {**self._handed_down, **step.options}, is_part=True, is_fed=is_fed)

    def _signature(self, given: Any, what: str) -> Any:
        """Takes a signature, its form as a dict or, except as a branch, a task."""
        if isinstance(given, Signature):
            return given
        if isinstance(given, dict) and "task" in given:
            return self._runtime.app.signature(given)
        if what != "a branch" and hasattr(given, "apply_async"):
            return given.s()
        hint = f": write {given.__name__}.s(...)" if hasattr(given, "apply_async") else ""
        expected = "a signature or a handle" if what == "a branch" else "a signature"
        raise TypeError(f"{what} must be {expected}, not {checks.brief(given)}{hint}")

    def _unchained(self, given: Any) -> list[Any]:
        """The steps of a chain, flattened, with the chain's own arguments and options. Else just the signature."""
        if not isinstance(given, celery_private.Chain):
            return [given]
        steps = []
        for step in given.unchain_tasks():
            steps.extend(self._unchained(self._signature(step, "a step")))
        if not steps:
            raise ValueError("an empty chain has nothing to run")
        for_first = {name: value for name, value in given.options.items() if name not in ("link", "link_error")}
        for_last = {name: for_first.pop(name) for name in ("task_id", "label") if name in for_first}
        steps[0] = steps[0].clone(given.args, **for_first)
        steps[-1] = steps[-1].clone(**for_last)
        return steps


def branch_name(name: Any) -> str:
    """The name as it is stored, which is JSON."""
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise TypeError(f"a branch's name must be a string or an integer, not {checks.brief(name)}")
    return json.dumps(name)


def _may_be_own_row(then: Drafter) -> bool:
    """Whether the join's row can run as `then`.

    A workflow parks and undoes, and needs a row of its own for that. A fair key would pass on to the branches.
    """
    return then.stands_alone and not then.is_workflow and not then.flow.has_fair_key


def _is_alike(one: Any, other: Any) -> bool:
    are_tasks = type(one) is Signature and type(other) is Signature
    return are_tasks and all(one[part] == other[part] for part in ("task", "options", "immutable"))


def _require_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"a join takes at most {MAX_WIDTH:,} branches, and this one has more")
