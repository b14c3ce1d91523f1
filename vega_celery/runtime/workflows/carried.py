"""The calls that a retry or a resumed run has carried over, and that its body has yet to make."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator

from vega_celery.lifecycle.workflows import DOUBTS, WORK, Answer, Call, CallKind


class Carried:
    def __init__(self, calls: list[Call]) -> None:
        self.doubts = {call.name: call for call in calls if call.number >= DOUBTS}
        calls = [call for call in calls if call.number < DOUBTS]
        self._calls = {call.number: call for call in calls}
        # A call that was repeated and owes an undo stays behind the repeat, which has the same digest.
        self._numbers = {call.digest: call.number for call in reversed(calls)}
        self._last_taken = 0  # the highest number among those that the body has made again, or replaced
        self._expected = {call.number: call for call in calls if call.is_expected}
        self._kept = deque(call for call in self._expected.values() if call.is_kept and call.ruling is None)
        self._expected_by_name: dict[tuple[str, str], OrderedDict[int, Call]] = defaultdict(OrderedDict)
        for call in self._expected.values():
            self._expected_by_name[call.kind, call.name][call.number] = call

    @property
    def next_kept(self) -> Call | None:
        """The next piece of work that is not to happen again, and that neither the body nor a check has come to."""
        while self._kept and self._kept[0].number <= self._last_taken:
            self._kept.popleft()
        return self._kept[0] if self._kept else None

    @property
    def next_owing(self) -> Call | None:
        """In a retry, the next call of the earlier attempts that owes an undo, and that the body has not come to."""
        return next((call for call in self._to_come() if call.undo is not None), None)

    def with_digest(self, digest: str) -> Call | None:
        return self._calls.get(self._numbers.get(digest, -1))

    def expected_as(self, kind: str, name: str) -> Call | None:
        """The first piece of work of that name that the body has neither made again nor replaced."""
        return next(iter(self._expected_by_name.get((kind, name), {}).values()), None)

    def joins_to_come(self, name: str) -> Iterator[Call]:
        """The joins of this kind, beyond the last call that was made again, that owe no undo."""
        for call in self._to_come():
            if call.name == name and call.target is not None and (call.undo is None or call.answer == Answer.AGAIN):
                yield call

    def predates(self, patch: str) -> bool:
        """Whether an earlier attempt did work beyond this point, and knew nothing of the patch."""
        if any(call.kind == CallKind.PATCH and call.name == patch for call in self._calls.values()):
            return False
        return any(call.kind in (*WORK, CallKind.BORROW) and call.has_succeeded for call in self._to_come())

    def note(self, made: Call) -> None:
        """Takes out the call that `made` has taken the place of."""
        for number in filter(None, (made.source, made.replaces)):
            self._last_taken = max(self._last_taken, number)
            if (call := self._expected.pop(number, None)) is not None:
                del self._expected_by_name[call.kind, call.name][number]
        if made.source is not None:
            self._calls.pop(made.source, None)

    def _to_come(self) -> Iterator[Call]:
        return (call for call in self._calls.values() if call.number > self._last_taken)
