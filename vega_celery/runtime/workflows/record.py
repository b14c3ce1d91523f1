"""A workflow's record in memory, and how far the body has got in it."""

from collections.abc import Iterable
from typing import NamedTuple

from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import CARRIED, STARTS, Answer, Call, CallKind


class Asked(NamedTuple):
    """A call as the body makes it."""

    kind: str
    name: str
    digest: str


class Record:
    def __init__(self, stored: Iterable[Call]) -> None:
        self.calls: list[Call] = []  # without the patches, which a body may pass in any order, or not at all
        self._patches: dict[str, bool] = {}
        self._carried: dict[str, Call] = {}  # by digest, in order
        self._carried_digests: dict[int, str] = {}  # by number
        self._last_taken = 0  # the highest number among the carried calls that the body has made again
        self.length = 0
        self.targets: set[str | None] = set()
        self._position = 0
        self._counts: dict[str, int] = {}
        for call in stored:
            if call.number >= CARRIED:
                self._carried[call.digest] = call
                self._carried_digests[call.number] = call.digest
            else:
                self._append(call)

    @property
    def next(self) -> Call | None:
        """The call that the body must make next. None once it is past its record."""
        return self.calls[self._position] if self._position < len(self.calls) else None

    @property
    def passed(self) -> list[Call]:
        return self.calls[: self._position]

    @property
    def next_owing(self) -> Call | None:
        """In a retry, the next call of the earlier attempts that owes an undo, and that the body has not come to."""
        return next((call for call in self._to_come() if call.undo is not None), None)

    def replay(self, asked: Asked) -> Call | None:
        """The next call, which the body has now made again. None if the body has made another."""
        call = self.calls[self._position]
        if call.digest != self._numbered(asked.digest):
            return None
        self._pass(asked.digest)
        return call

    def new(self, asked: Asked) -> Call:
        """The call to add to the record. It has its answer already if that was carried over."""
        digest = self._numbered(asked.digest)
        carried = self._carried.get(digest)
        if carried is None:
            return Call(self.length, asked.kind, asked.name, digest)
        call = carried._replace(number=self.length, source=carried.number, at=None)
        if call.answer == Answer.AGAIN:
            return call._replace(answer=Answer.NONE.value, saw=None, until=None, took=None)
        return call._replace(until=None, took=0.0)

    def joins_to_come(self, name: str) -> Iterable[Call]:
        """The carried joins of this kind, beyond the last carried call that was made again, that owe no undo."""
        for call in self._to_come():
            if call.name == name and call.target is not None and (call.undo is None or call.answer == Answer.AGAIN):
                yield call

    def add(self, call: Call) -> None:
        """Takes a call that has been stored: a new one, or one that now has its answer."""
        if call.number == self.length:
            self._append(call)
            if call.kind != CallKind.PATCH:
                self._pass(call.digest.partition("#")[0])
        elif self.calls[self._position - 1].number == call.number:
            self.calls[self._position - 1] = call

    def is_patched(self, name: str) -> bool | None:
        """None if the run comes to this patch for the first time, and must record it."""
        if name in self._patches:
            return self._patches[name]
        was_patched = any(call.kind == CallKind.PATCH and call.name == name for call in self._carried.values())
        # After a retry or a resume, work that was done and has yet to be reused lies beyond this line too.
        if self.next is not None or (not was_patched and any(map(_is_done_work, self._to_come()))):
            self._patches[name] = False
        return self._patches.get(name)

    def _to_come(self) -> Iterable[Call]:
        return (call for call in self._carried.values() if call.number > self._last_taken)

    def _append(self, call: Call) -> None:
        self.length += 1
        self.targets.add(call.target)
        if call.kind == CallKind.PATCH:
            self._patches[call.name] = True
        else:
            self.calls.append(call)
        if call.source is not None:
            self._last_taken = max(self._last_taken, call.source)
            self._carried.pop(self._carried_digests.get(call.source, ""), None)

    def _numbered(self, digest: str) -> str:
        return f"{digest}#{self._counts.get(digest, 0) + 1}"

    def _pass(self, digest: str) -> None:
        self._position += 1
        self._counts[digest] = self._counts.get(digest, 0) + 1


def _is_done_work(call: Call) -> bool:
    is_work = call.kind == CallKind.STEP or call.kind in STARTS
    return is_work and (call.answer == Answer.VALUE or call.saw == State.SUCCESS)
