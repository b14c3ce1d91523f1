"""What a caller asks for, checked and serialised, before it is written."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from vega_celery.lifecycle import search
from vega_celery.lifecycle.columns import DEFAULTS, SET_BY_A_CALL, CallColumns
from vega_celery.lifecycle.states import Word
from vega_celery.lifecycle.values import from_json_field, to_json, to_json_field


class Kind(Word):
    TASK = "task"
    JOIN = "join"
    SCOPE = "scope"


class Role(Word):
    """What a row is to its parent."""

    CHILD = "child"
    BRANCH = "branch"
    CHAIN_STEP = "step"  # an earlier step of a chain whose last step is the branch
    THEN = "then"  # a step of a `then` that cannot run as the join's own row
    UNDO = "undo"  # a step of a compensation, or a workflow's undo


BRANCH_ROLES = (Role.BRANCH, Role.CHAIN_STEP)


class Phase(Word):
    """How far a join has got."""

    GATED = "gated"  # its branches may not start yet
    WAITING = "waiting"  # for its branches to end
    DECIDED = "decided"  # a branch that ends now changes nothing


class Merge(Word):
    """How a join makes one value out of its branches' values."""

    LIST = "list"
    DICT = "dict"
    FLAT = "flat"
    NONE = "none"
    ONE = "one"


class Policy(Word):
    """What a call does when its key is held."""

    QUEUE = "queue"
    DROP = "drop"
    REPLACE = "replace"
    LATEST = "latest"
    SHARE = "share"
    RAISE = "raise"


# The caller must learn at once whether the key is held: it gets the holder's handle, or an error.
ANSWERED_AT_THE_CALL = (Policy.SHARE, Policy.RAISE)


@dataclass(frozen=True)
class Plan:
    """A join's rule, stored as JSON."""

    merge: str | None = None  # None: a list or a dict, as the branches are given
    need: int | None = None  # how many successes fire the join; None waits for all
    tolerate: int | None = 0  # how many branches may fail; None tolerates all
    cancel_rest: bool = False
    deadline: float | None = None
    backup_after: float | None = None
    max_parallel: int | None = None
    is_fed: bool = False  # as a step of a chain, the join hands a value to its branches
    runs_then: bool = False  # the join's own row runs as `then`
    has_then_steps: bool = False  # `then` runs as a chain of the join's children instead
    then_delay: float | None = None
    then_takes_value: bool = False

    def dump(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if value != getattr(Plan, name)})

    @staticmethod
    @lru_cache(maxsize=256)
    def load(stored: str) -> Plan:
        return Plan(**{name: value for name, value in json.loads(stored).items() if name in Plan.__dataclass_fields__})


@dataclass
class Draft(CallColumns):
    """A task or join to be written: its columns, and what else the settle step must know of the call."""

    after: tuple[str, ...] = ()
    app: str | None = None  # the app of an earlier run; if None, the row belongs to the app that writes it
    has_new_id: bool = False  # the id was just made, so it need not be looked up
    has_given_id: bool = False  # by the caller, or by Celery's canvas
    is_frozen: bool = False  # Celery's canvas has handed out a result with its id
    continues: bool = False  # it has links, a chain or a chord
    has_next_step: bool = False  # it has a chain or a chord
    sequel: str = ""  # a digest of its links, chain and chord
    former_sequels: tuple[str, ...] = ()  # that digest, with the other names of their tasks
    aliases: tuple[str, ...] = ()  # under the policy `share`: the other names of the task to share
    ignores_result: bool = False
    replaces: frozenset[str] = frozenset()  # of a retry: the options of flow control that it was given
    decides: str | None = None  # the promise that it is a decision on
    follows: str | None = None  # the task whose outcome it takes, in place of running
    branches: Iterable[Entry] = ()
    then: list[Draft] = field(default_factory=list)
    reused: bytes | None = None  # the result of an earlier run
    reused_from: float | None = None  # when the earlier run ended, which decides which branch came first
    leftovers: list[Draft] = field(default_factory=list)  # what was cut short below a reused task

    @property
    def starts_at_once(self) -> bool:
        """Whether the draft is a task with no dependency, key or time to wait for."""
        waits = self.after or self.key is not None or self.delay is not None or self.due_at is not None
        return self.kind == Kind.TASK and not waits

    @property
    def is_flow_controlled(self) -> bool:
        return self.fair_key is not None or self.throttle_key is not None

    def but(self, **changes: Any) -> Draft:
        """A copy with these changes. `dataclasses.replace` takes twenty times as long, with this many fields."""
        copy = object.__new__(Draft)
        vars(copy).update(vars(self), **changes)
        return copy

    def in_memory(self) -> Draft:
        """A copy that can be written after the call has returned, when its branches can no longer be read."""
        return self.but(branches=list(self.branches))

    def given(self) -> dict[str, object]:
        """The columns that the call has set to other than their defaults."""
        given = vars(self)
        return {name: given[name] for name in SET_BY_A_CALL if given[name] != DEFAULTS[name]}

    def columns(self) -> dict[str, object]:
        """What is written to a new row."""
        text = search.text_of(self.name, self.id, self.key, self.label)
        return self.given() if text is None else {**self.given(), "search": text}


@dataclass
class Branch:
    """One branch: a task, a join, or the steps of a chain."""

    name: str | None  # JSON
    steps: list[Draft]


@dataclass
class Borrowed:
    """A branch that is a task which was started elsewhere."""

    name: str | None
    task_id: str


@dataclass
class Series:
    """Many branches that differ only in their arguments and headers, written by one statement."""

    template: Draft
    payloads: list[bytes]
    names: list[str | None]
    shown: list[bytes | None]
    rides: bool  # the branches travel in parcels
    # `ids` and `options` are empty unless each branch was composed by itself.
    ids: list[str] = field(default_factory=list)
    options: list[bytes] = field(default_factory=list)
    likenesses: list[str] = field(default_factory=list)  # empty unless a workflow's body makes the join

    @property
    def call(self) -> str | None:
        """The column `call` of its rows, which tells that they can share a parcel though their options differ."""
        return self.ids[0] if self.ids else None

    def branches(self, may_ride: bool = False) -> Iterator[Branch]:
        template = self.template.but(may_ride=True, call=self.call) if may_ride and self.rides else self.template
        for index, (name, payload, shown) in enumerate(zip(self.names, self.payloads, self.shown, strict=True)):
            draft = template.but(payload=payload, shown=shown)
            if self.ids:
                draft.id = self.ids[index]
                draft.has_new_id = True
                draft.options = self.options[index]
            if self.likenesses:
                draft.likeness = self.likenesses[index]
            yield Branch(name, [draft])


Entry = Branch | Borrowed | Series

_CALL_NAMESPACE = uuid.UUID("6f0d6c0e-5a0b-4d55-9d0c-3b8f2f6f7a11")


RERUNS = "rerun:"
"""The prefix of the `call` column of a task that is run again when another call has its id."""


def dump_drafts(drafts: Iterable[Draft]) -> bytes:
    """The stored form of a compensation or an undo. It gets rows only when it is needed, so success leaves no trace."""
    return to_json([{name: to_json_field(value) for name, value in draft.given().items()} for draft in drafts])


def load_drafts(stored: bytes) -> list[Draft]:
    return [
        Draft(**{name: from_json_field(draft[name]) for name in SET_BY_A_CALL if name in draft})
        for draft in json.loads(stored)
    ]


def new_id() -> str:
    return str(uuid.uuid4())


def call_id(caller_id: str, retries: int, call: str) -> str:
    """The id for a call from a body. A recovered attempt gets the same id, and so finds the child that it started."""
    return str(uuid.uuid5(_CALL_NAMESPACE, f"{caller_id}\n{retries}\n{call}"))


def successor_ids(stored: str | None, run: str) -> list[str]:
    """The ids of a task's links, the next step of its chain, and its chord's body.

    The column `successors` is a JSON list. An entry is an id or, in a list of one, the place that the id is made from.
    """
    return [call_id(run, 0, it[0]) if isinstance(it, list) else str(it) for it in json.loads(stored or "[]")]


def lineage(stored: str | None, task_id: str, created_at: float) -> str:
    """What a task shares with the runs that resume it. The time tells it from a task that once had the same id."""
    return stored or f"{task_id} {created_at!r}"


def retired_id(task_id: str, call: str | None) -> str:
    """The id under which the run that `call` started is kept, once `task_id` names a later run."""
    return call_id(task_id, 0, f"retired {call}")


def compensation_id(join_id: str, step: int) -> str:
    return call_id(join_id, 0, f"compensation {step}")
