"""A join as the caller described it, and the same as a signature."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from celery import Celery, Signature, group
from celery.result import AsyncResult

from vega_celery.calls import options
from vega_celery.handles.handle import Handle, expected
from vega_celery.lifecycle.drafts import Merge, Plan
from vega_celery.runtime import celery_private, checks

_MERGES = {
    "array": Merge.LIST,
    "named": Merge.DICT,
    "list": Merge.LIST,
    "dict": Merge.DICT,
    "flat": Merge.FLAT,
    "none": Merge.NONE,
}


@dataclass
class JoinCall:
    kind: str  # the name of the method of `Vega`
    branches: Any  # for `map`, the items
    then: Any = None
    task: Any = None  # only for `map`
    need: int | None = None  # the successes that `wait_one` or `wait_n` waits for
    rule: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, kind: str, branches: Any, then: Any, given: Mapping[str, Any], **more: Any) -> JoinCall:
        """Sorts the keyword arguments into the join's rule and the options of any task."""
        allowed = options.JOIN_RULES[kind]
        for name in given:
            if name in options.OF_A_RULE and name not in allowed:
                raise TypeError(f"{kind} has no option {name!r}")
        if isinstance(branches, group):
            branches = branches.tasks
        is_single = isinstance(branches, str | bytes | Signature | AsyncResult)
        if is_single or not isinstance(branches, Iterable):
            noun = "items" if kind == "map" else "branches"
            raise TypeError(f"{noun} must be a list, another iterable or a dict, not {checks.brief(branches)}")
        rule = {name: value for name, value in given.items() if name in allowed}
        rest = {name: value for name, value in given.items() if name not in allowed}
        return cls(kind, branches, then, rule=rule, options=rest, **more)

    @property
    def compensate(self) -> Any:
        return self.rule.get("compensate")

    @property
    def is_named(self) -> bool:
        """Whether the branches have names, and the merge does not drop them."""
        return isinstance(self.branches, Mapping) and _MERGES.get(self.rule.get("merge") or "") is not Merge.LIST

    def plan(self) -> Plan:
        """Checks the options, and gives the rule in the form that is stored."""
        options.refuse_at_join(self.kind, self.options)
        rule = self.rule
        merge = None if rule.get("merge") is None else _MERGES[checks.word("merge", rule["merge"], _MERGES)]
        if merge is Merge.DICT and not isinstance(self.branches, Mapping) and self.kind != "open_join":
            raise ValueError(f"merge={rule['merge']!r} needs the branches as a dict")
        tolerate = rule.get("tolerate", 0)
        if isinstance(tolerate, str):
            checks.word("tolerate", tolerate, ["all"])

        def optional(name: str, check: Callable[..., Any], *limits: int) -> Any:
            return None if rule.get(name) is None else check(name, rule[name], *limits)

        if self.kind == "wait_one":
            merge = Merge.ONE
        return Plan(
            merge=None if merge is None else merge.value,
            need=checks.count("n", self.need, 1) if self.kind in ("wait_one", "wait_n") else None,
            tolerate=None if tolerate == "all" else checks.count("tolerate", tolerate),
            cancel_rest=checks.flag("cancel_rest", rule.get("cancel_rest", False)),
            deadline=optional("deadline", checks.seconds),
            backup_after=optional("backup_after", checks.seconds),
            max_parallel=optional("max_parallel", checks.count, 1),
        )


if TYPE_CHECKING:
    _Signature = Signature[Any]
else:
    _Signature = Signature


@Signature.register_type(name="vega_join")
class JoinSignature(celery_private.Signature, _Signature):
    """A join that has not started. As a step of a chain, it gives the previous result to each branch."""

    @classmethod
    def of(cls, app: Celery[Any], call: JoinCall) -> JoinSignature:
        call.plan()  # raises for a wrong option
        named = isinstance(call.branches, Mapping)
        branches = list(call.branches.values() if named else call.branches)
        if call.task is None:
            branches = [{"borrow": branch.id} if isinstance(branch, AsyncResult) else branch for branch in branches]
        described = {
            "kind": call.kind,
            "need": call.need,
            "branches": branches,
            "names": list(call.branches) if named else None,
            "task": _as_signature(call.task),
            "then": _as_signature(call.then),
            "rule": {**call.rule, "compensate": _as_signature(call.compensate), **_in_seconds(call.rule)},
        }
        return cls(f"vega.{call.kind}", (), described, call.options, subtask_type="vega_join", app=app)

    @classmethod
    def from_dict(cls, d: Any, app: Celery[Any] | None = None) -> JoinSignature:
        return cls(d, app=app)

    def call(self, defaults: Mapping[str, Any]) -> JoinCall:
        """The join that this signature describes. The signature's own options take the place of `defaults`."""
        described = self.kwargs
        branches = described["branches"]
        if described["task"] is None:
            branches = [self._restored(branch) for branch in branches]
        if described["names"] is not None:
            branches = dict(zip(described["names"], branches, strict=True))
        return JoinCall(
            kind=described["kind"],
            branches=branches,
            then=described["then"],
            task=described["task"],
            need=described["need"],
            rule=described["rule"],
            options={**defaults, **self.options},
        )

    def _restored(self, branch: Any) -> Any:
        """A borrowed task is a handle again. Any other branch stays as it is."""
        is_borrowed = isinstance(branch, dict) and "borrow" in branch
        return Handle(branch["borrow"], app=self.app) if is_borrowed else branch

    def AsyncResult(self, task_id: str) -> Handle[Any]:  # type: ignore[override]
        return expected(self.app, task_id)

    def start(self, args: Any, given: dict[str, Any]) -> Any:
        """Starts the join. `Signature.apply_async` ends here, with the merged arguments and options."""
        call = self.call({})
        call.options = given
        return self.app.vega.start_join(call, tuple(args))  # type: ignore[attr-defined]

    def apply(self, args: Any = None, kwargs: Any = None, **given: Any) -> Any:
        """Celery's eager canvas calls this to run a step."""
        return self.apply_async(args, kwargs, **given)

    def __repr__(self) -> str:
        return f"{self.task}({len(self.kwargs['branches'])} branches)"


def _as_signature(given: Any) -> Any:
    """Turns a task into its signature, and leaves anything else as it is."""
    return given.s() if hasattr(given, "apply_async") and not isinstance(given, Signature) else given


def _in_seconds(rule: Mapping[str, Any]) -> dict[str, float]:
    return {name: checks.seconds(name, rule[name]) for name in options.SPANS_OF_TIME if rule.get(name) is not None}
