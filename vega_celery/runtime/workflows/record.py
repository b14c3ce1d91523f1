"""A workflow's record in memory, and how far the body has got in it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from vega_celery.lifecycle.workflows import CARRIED, Call, CallKind
from vega_celery.runtime import spellings
from vega_celery.runtime.spellings import Bytes, Text
from vega_celery.runtime.workflows.carried import Carried


class Asked(NamedTuple):
    """A call as the body makes it."""

    kind: str
    name: str
    digest: Text
    arguments: tuple[Any, ...] = ()  # of a step or a task: its args and its kwargs
    function: Callable[..., Any] | None = None  # of a step
    branches: Sequence[bytes] | None = None  # of a join: their digests
    then: str | None = None  # of a join: a digest of its `then`
    broken: Collection[int] = ()  # the branches of the carried call that it is the same as, which have lent a part
    given_id: str | None = None  # the `task_id` of a start
    takes_reused_key: bool = False  # it is given the value of a step that made a key in an earlier attempt
    is_reopening: bool = False  # the join stands in for an open one that an earlier attempt has closed
    is_for_closed_join: bool = False  # the branch is added to such a one
    aliases: tuple[str, ...] = ()  # of its name
    spelled_parts: Sequence[Bytes | Text] = ()  # `branches` and `then`, in each spelling
    first_digest: str | None = None  # of a step: its digest before any rename


class Record:
    def __init__(self, stored: Sequence[Call]) -> None:
        self.calls: list[Call] = []  # without the patches, which a body may pass in any order, or not at all
        self.carried = Carried([call for call in stored if call.number >= CARRIED])
        self._patches: dict[str, bool] = {}
        self.length = 0
        self.targets: set[str | None] = set()
        self._position = 0
        self._counts: dict[str, int] = {}
        for call in stored:
            if call.number < CARRIED:
                self._append(call)

    @property
    def next(self) -> Call | None:
        """The call that the body must make next. None once it is past its record."""
        return self.calls[self._position] if self._position < len(self.calls) else None

    @property
    def passed(self) -> list[Call]:
        return self.calls[: self._position]

    @property
    def last(self) -> Call:
        """The call that the body has just made."""
        return self.calls[self._position - 1]

    def replay(self, asked: Asked) -> Call | None:
        """The next call, which the body has now made again. None if the body has made another."""
        call = self.calls[self._position]
        likeness = spellings.today(asked.digest)
        if call.likeness != likeness and call.likeness not in spellings.formerly(asked.digest):
            return None
        self._pass(likeness)
        return call

    def new(self, asked: Asked, site: str, inputs: bytes | None, closure: str | None) -> Call:
        """The call to add to the record."""
        digest, given_id = self._numbered(spellings.today(asked.digest)), asked.given_id
        return Call(
            self.length, asked.kind, asked.name, digest, given_id=given_id, site=site, inputs=inputs, closure=closure
        )

    def respell(self, asked: Asked) -> None:
        """Lets the call be matched with those that earlier attempts made when its tasks had other names."""
        self.carried.respell(asked.kind, asked.name, asked.aliases, asked.digest, asked.spelled_parts)

    def add(self, call: Call) -> None:
        """Takes a call that has been stored: a new one, or one that now has its answer."""
        if call.number == self.length:
            self._append(call)
            if call.kind != CallKind.PATCH:
                self._pass(call.likeness)
        elif self.last.number == call.number:
            self.calls[self._position - 1] = call

    def is_patched(self, name: str) -> bool | None:
        """None if the run comes to this patch for the first time, and must record it."""
        if name not in self._patches and (self.next is not None or self.carried.predates(name)):
            self._patches[name] = False
        return self._patches.get(name)

    def _append(self, call: Call) -> None:
        self.length += 1
        self.targets.add(call.target)
        if call.kind == CallKind.PATCH:
            self._patches[call.name] = True
        else:
            self.calls.append(call)
        if call.source is not None or call.replaces is not None:
            self.carried.note(call)

    def _numbered(self, digest: str) -> str:
        return f"{digest}#{self._counts.get(digest, 0) + 1}"

    def _pass(self, digest: str) -> None:
        self._position += 1
        self._counts[digest] = self._counts.get(digest, 0) + 1
