"""A join's branches, cut into batches that one transaction each can write. All but the first are held serialised."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from vega_celery.lifecycle.drafts import ANSWERED_AT_THE_CALL, Borrowed, Branch, Draft, Entry, Policy, Series

WEIGHT = 2000
"""The most that one batch may weigh. `_weight` adds up the weights below."""
_SERIES_BRANCH_WEIGHT = 2
_PLAIN_TASK_WEIGHT = 4
_OTHER_WEIGHT = 40
_BYTES_PER_UNIT = 4096
_DEFAULTS = vars(Draft(name=""))


class Shelf(Protocol):
    """Where the serialised later batches are kept until they are written."""

    def append(self, batch: bytes, /) -> None: ...
    def __iter__(self) -> Iterator[bytes]: ...
    def __len__(self) -> int: ...


@dataclass
class Needs:
    """What the later batches ask of the store, so that a call is refused before any branch has begun."""

    dependencies: list[str] = field(default_factory=list)  # ids that must exist
    lenders: list[str] = field(default_factory=list)  # the ids of the tasks that the join borrows
    given_ids: list[str] = field(default_factory=list)  # of branches; if a task has such an id, the join borrows it
    unused_ids: list[str] = field(default_factory=list)  # given ids that no task may have
    free_keys: list[list[str]] = field(default_factory=list)  # under `raise`: each key, and its branch's given id
    has_answers: bool = False  # a branch has the key policy `share` or `raise`
    is_refused: bool = False  # such a branch is nested or is a chain, so it cannot start at the call


@dataclass
class Batches:
    first: list[Entry]
    later: Shelf
    needs: Needs

    @classmethod
    def of(cls, entries: Iterable[Entry], shelf: Shelf) -> "Batches":
        batches = cls([], shelf, Needs())
        given: set[str] = set()
        for number, batch in enumerate(_cut(entries)):
            for entry in batch:
                _add_needs(entry, batches.needs, given, is_nested=False)
            if number > 0:
                shelf.append(dump(batch))
            else:
                batches.first = batch
        return batches

    def __iter__(self) -> Iterator[Entry]:
        yield from self.first
        for batch in self.later:
            yield from load(batch)


@dataclass
class Inherited(Batches):
    """The batches of a join that resumes another. Each later one takes over from that join's branches as it is written.

    A later batch that is empty stands for the next branches of that join.
    """

    origin_id: str
    may_differ: bool
    rest: Iterator[Entry]  # the later batches once they have taken over, for a transaction that writes them all

    def __iter__(self) -> Iterator[Entry]:
        yield from self.first
        yield from self.rest


def dump(batch: list[Entry]) -> bytes:
    return zlib.compress(json.dumps(batch, default=_as_json, separators=(",", ":")).encode(), 1)


def load(stored: bytes) -> list[Entry]:
    batch: list[Entry] = json.loads(zlib.decompress(stored), object_hook=_from_json)
    return batch


_STORED_NAMES = {
    Draft: "Draft",
    Branch: "Lane",
    Borrowed: "Borrowed",
    Series: "Run",
    Batches: "Batches",
    Needs: "Needs",
}
_KINDS: dict[str, Any] = {name: kind for kind, name in _STORED_NAMES.items()}


def _as_json(value: Any) -> dict[str, Any]:
    """Bytes go under the empty key. A dataclass has its stored name under "is"; a draft leaves out its defaults."""
    if isinstance(value, bytes):
        return {"": base64.b64encode(value).decode()}
    defaults = _DEFAULTS if isinstance(value, Draft) else {}
    fields = {
        name: attribute
        for name, attribute in vars(value).items()
        if name not in defaults or attribute != defaults[name]
    }
    return {"is": _STORED_NAMES[type(value)], **fields}


def _from_json(stored: dict[str, Any]) -> Any:
    """The reverse of `_as_json`. Fields that only a later release knows are ignored."""
    if "" in stored:
        return base64.b64decode(stored[""])
    kind = _KINDS[stored["is"]]
    return kind(**{name: value for name, value in stored.items() if name in kind.__dataclass_fields__})


def _cut(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    weight_left = WEIGHT
    for entry in (piece for whole in entries for piece in _pieces(whole)):
        weight = _weight(entry)
        if batch and weight > weight_left:
            yield batch
            batch = []
            weight_left = WEIGHT
        batch.append(entry)
        weight_left -= weight
    yield batch


def _pieces(entry: Entry) -> Iterator[Entry]:
    """Splits a long series into shorter ones. Any other entry stays whole."""
    if not isinstance(entry, Series):
        yield entry
        return
    size = max(1, WEIGHT // _SERIES_BRANCH_WEIGHT)
    for start in range(0, len(entry.payloads), size):
        sliced = {
            name: column[start : start + size] for name, column in vars(entry).items() if isinstance(column, list)
        }
        yield replace(entry, **sliced)  # type: ignore[arg-type]


def _weight(entry: Entry) -> int:
    if isinstance(entry, Series):
        return len(entry.payloads) * _SERIES_BRANCH_WEIGHT + sum(map(len, entry.payloads)) // _BYTES_PER_UNIT
    if isinstance(entry, Borrowed):
        return _OTHER_WEIGHT
    is_plain = len(entry.steps) == 1 and entry.steps[0].starts_at_once and not _given_id(entry.steps[0])
    weight = 0
    for step in entry.steps:
        nested = step.branches.first if isinstance(step.branches, Batches) else step.branches
        weight += (_PLAIN_TASK_WEIGHT if is_plain else _OTHER_WEIGHT) + sum(map(_weight, nested))
        weight += len(step.payload or b"") // _BYTES_PER_UNIT
    return weight


def _given_id(step: Draft) -> str | None:
    return None if step.has_new_id else step.id


def _add_needs(entry: Entry, needs: Needs, given: set[str], is_nested: bool) -> None:
    """Adds to `needs` what the entry asks of the store. `given` collects the ids that are given within the join."""
    if isinstance(entry, Borrowed):
        if entry.task_id in given:
            return
        if is_nested:
            needs.dependencies.append(entry.task_id)
        else:
            needs.lenders.append(entry.task_id)
    if not isinstance(entry, Branch):
        return
    first = entry.steps[0]
    if first.key_policy in ANSWERED_AT_THE_CALL:
        needs.has_answers = True
        needs.is_refused |= is_nested or len(entry.steps) > 1
    if first.key_policy == Policy.RAISE:
        needs.free_keys.append([first.key or "", _given_id(first) or ""])
    for step in entry.steps:
        _add_needs_of_step(step, needs, given, may_exist=step is entry.steps[-1])


def _add_needs_of_step(step: Draft, needs: Needs, given: set[str], may_exist: bool) -> None:
    needs.dependencies += [task_id for task_id in step.after if task_id not in given]
    if task_id := _given_id(step):
        if task_id in given:
            raise ValueError(f"task_id {task_id!r} is given twice in this join")
        given.add(task_id)
        if may_exist:
            needs.given_ids.append(task_id)
        else:
            needs.unused_ids.append(task_id)
    for entry in step.branches:
        _add_needs(entry, needs, given, is_nested=True)
    for then in step.then:
        _add_needs_of_step(then, needs, given, may_exist=False)
