"""From a call of a join to its draft."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

from celery import Signature
from celery.canvas import _chain
from celery.result import AsyncResult

from vega_celery.lifecycle.drafts import Borrowed, Draft, Entry, Kind, Lane, Run
from vega_celery.runtime import ambient, checks, drafting, keying, routing
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.drafting import Drafter, is_tracked
from vega_celery.runtime.join_call import JoinCall, JoinSignature
from vega_celery.runtime.spool import Spool
from vega_celery.settle import compensation
from vega_celery.settle.building import ANSWERED_AT_THE_CALL

MAX_WIDTH = 10_000_000
_SHORTEST_RUN, _LONGEST_RUN, _RUN_BYTES = 64, 5000, 4 << 20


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
        self._handed_down = {
            name: value for name, value in call.options.items() if name not in (*drafting.OWN_OPTIONS, "parent")
        }
        self._digest = hashlib.sha256()
        self._width = 0
        self.plan = replace(call.plan(), is_fed=is_fed)

    @property
    def digest(self) -> bytes:
        """Stands for what the join runs. A borrowed task counts by its call, since a resumed run has other ids."""
        return self._digest.digest()

    def draft(self, spool: Spool | None = None) -> Draft:
        call, runtime = self._call, self._runtime
        node, then = self._node()
        entries = self._entries()
        branches = list(entries) if spool is None else spool.fill(entries)
        if self.plan.need is not None and self._width < self.plan.need:
            raise ValueError(f"{call.kind} needs {self.plan.need} successes, and has only {self._width} branches")
        undo = None if call.compensate is None else self.steps(call.compensate, "compensate", is_fed=True)
        if undo and any(step.kind != Kind.TASK or step.after or step.id for step in undo):
            raise ValueError("compensate takes a task or a chain of tasks, with no join, after= or task_id")
        for step in (*then, *(undo or ())):
            if step.key_policy in ANSWERED_AT_THE_CALL:
                raise ValueError(
                    f"on_conflict={step.key_policy!r} is answered at the call, and {step.name} starts later"
                )
        options = call.options
        if options.get("key") is None and (options.get("on_conflict") or options.get("key_limit")):
            raise ValueError("on_conflict and key_limit need a key, and the join was given none")
        return replace(
            node,
            kind=(Kind.SCOPE if call.kind == "scope" else Kind.JOIN).value,
            plan=self.plan.dump(),
            named=call.is_named,
            takes_input=self._is_fed,
            undo=(undo and compensation.dump(undo)) or None,
            branches=branches,
            then=then,
            **drafting.node_columns(runtime, options, runtime.app.conf.task_serializer),
            **keying.columns(options.get("key"), options.get("on_conflict"), options.get("key_limit")),
        )

    def single(self, name: str | None, branch: Any) -> Lane | Borrowed:
        if isinstance(branch, AsyncResult):
            task_id, attempt = drafting.task_id_of("a branch", branch), ambient.current().attempt
            self._digest.update((attempt.call_of.get(task_id, task_id) if attempt else task_id).encode())
            return Borrowed(name, task_id)
        return Lane(name, self.steps(branch, "a branch", self._is_fed, self._fed))

    def _item(self, name: str | None, item: Any) -> Lane:
        return Lane(name, self.steps(self._call.task, "map's task", self._is_fed, (*self._fed, item)))

    def steps(self, given: Any, what: str, is_fed: bool, fed: tuple[Any, ...] = ()) -> list[Draft]:
        """The drafts of a signature, or of each step of a chain."""
        drafts = []
        for step in self._unchained(self._signature(given, what)):
            takes = not step.immutable
            if isinstance(step, JoinSignature):
                call = step.call(self._handed_down)
                nested = JoinDrafter(
                    self._runtime, call, (*(fed if takes else ()), *step.args), is_fed and takes, is_branch=True
                )
                drafts.append(nested.draft())
                self._digest.update(nested.digest)
            else:
                drafter = self._drafter(step, what, is_fed and takes)
                drafts.append(drafter.draft((*fed, *step.args) if takes else step.args, step.kwargs))
                self._digest.update(b"%b %b" % (step.task.encode(), drafts[-1].payload or b""))
            is_fed, fed = True, ()
        return drafts

    def _node(self) -> tuple[Draft, list[Draft]]:
        """The join's own node, which is `then` itself wherever one row can be both."""
        runtime = self._runtime
        plain = Draft(f"vega.{self._call.kind}", reports=runtime.reports_events or drafting.has_backend(runtime.app))
        if self._call.then is None:
            return plain, []
        steps = self.steps(self._call.then, "then", is_fed=True)
        then = steps[0]
        if len(steps) > 1 or then.id or then.continues or not replace(then, delay=None).starts_at_once:
            self.plan = replace(self.plan, has_then_steps=True)
            return plain, steps
        self.plan = replace(self.plan, runs_then=True, then_delay=then.delay, then_takes_value=then.takes_input)
        ignores_result = routing.load(then.options).get("ignore_result")
        return replace(then, delay=None, keeps_result=self._is_branch or not ignores_result), []

    def _entries(self) -> Iterator[Entry]:
        run: Run | None = None
        size = 0
        for name, drafter, template, branch in self._branches():
            if run is not None and (
                template is not run.template or len(run.payloads) == _LONGEST_RUN or size > _RUN_BYTES
            ):
                yield from self._close(run)
                run = None
            if drafter is None or template is None:
                yield self.single(name, branch) if self._call.task is None else self._item(name, branch)
                continue
            if run is None:
                rides = self.plan.max_parallel is None and template.max_recoveries > 0 and not drafter.task.rate_limit
                rides &= not self._runtime.is_inline
                run, size = Run(template, [], [], [], rides), 0
            run.payloads.append(drafter.payload(*branch))
            run.names.append(name)
            run.shown.append(drafter.shown(*branch))
            size += len(run.payloads[-1])
        if run is not None:
            yield from self._close(run)

    def _close(self, run: Run) -> Iterator[Entry]:
        self._digest.update(b"%b %b" % (run.template.name.encode(), b"\0".join(run.payloads)))
        if len(run.payloads) >= _SHORTEST_RUN:
            yield run
        else:
            yield from run.lanes()

    def _branches(self) -> Iterator[tuple[str | None, Drafter | None, Draft | None, Any]]:
        """Each branch. Those that differ only in their arguments share a template, and come as (args, kwargs)."""
        each = None if self._call.task is None else self._signature(self._call.task, "map's task")
        if each is not None and (each.immutable or each.options.get("task_id")):
            raise ValueError("map gives each item to its task, so that cannot be immutable or have a task_id")
        if type(each) is Signature:
            self._drafter(each, "map's task", self._is_fed)  # refused even if there are no items
        previous: Any = None
        drafter = template = None
        for name, branch in self._named():
            step = each if each is not None else branch
            if type(step) is not Signature:
                yield name, None, None, branch
                continue
            args = step.args if each is None else (branch, *step.args)
            whole = args if step.immutable else (*self._fed, *args)
            if step is not previous and (previous is None or not _is_alike(step, previous)):
                previous, drafter = step, self._drafter(step, "a branch", self._is_fed and not step.immutable)
                template = _template(drafter, whole, step.kwargs)
            if template is None:
                yield name, None, None, branch
            else:
                yield name, drafter, template, (whole, step.kwargs)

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
        task = step._type or self._runtime.app.tasks.get(step.task)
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
        if not isinstance(given, _chain):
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
    return bool(
        one["task"] == other["task"] and one["options"] == other["options"] and one["immutable"] == other["immutable"]
    )


def _template(drafter: Drafter, args: Any, kwargs: Any) -> Draft | None:
    if not drafter.is_uniform:
        return None
    draft = drafter.draft(args, kwargs)
    is_plain = draft.starts_at_once and draft.id is None and not draft.continues
    return replace(draft, payload=None, shown=None) if is_plain else None


def _require_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"a join takes at most {MAX_WIDTH:,} branches, and this one has more")
